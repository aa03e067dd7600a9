//! Container images, for use as a base.

use std::fs::File;

use oci_client::manifest::OciDescriptor;
use rockrun_base::{Error, IoResultExt, Result};

use super::Oci;
use crate::Credentials;

/// An image for this machine's platform.
pub struct Image {
    /// Its name, with the digest of its manifest.
    pub pinned: String,
    pub layers: Vec<OciDescriptor>,
    /// `NAME=VALUE`.
    pub env: Vec<String>,
    source: Oci,
}

impl Image {
    pub fn open(reference: &str, access: &Credentials) -> Result<Self> {
        let source = Oci::new(reference, access)?;
        let found = source.call(
            source
                .client
                .pull_manifest_and_config(&source.repository, &source.auth),
        )?;
        let (manifest, digest, config) =
            found.ok_or_else(|| Error::Invalid(format!("there is no image {reference}")))?;
        let config: serde_json::Value = serde_json::from_str(&config)
            .map_err(|why| Error::corrupt(format!("the image {reference}"), why))?;
        let env = serde_json::from_value(config["config"]["Env"].clone()).unwrap_or_default();
        Ok(Self {
            pinned: format!(
                "{}/{}@{digest}",
                source.repository.registry(),
                source.repository.repository()
            ),
            layers: manifest.layers,
            env,
            source,
        })
    }

    /// Writes a layer to `file`, and checks it against its digest.
    pub fn download(&self, layer: &OciDescriptor, file: &File) -> Result<()> {
        let out = tokio::fs::File::from_std(file.try_clone().doing(|| "download a layer")?);
        let pulled = self.source.call(self.source.client.pull_blob(
            &self.source.repository,
            layer,
            out,
        ))?;
        pulled.ok_or_else(|| Error::missing(format!("the layer {}", layer.digest), &self.source))
    }
}
