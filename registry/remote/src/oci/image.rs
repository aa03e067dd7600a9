//! Container images, for use as a base.

use std::io::{Read, Write};

use rockrun_base::{Error, IoResultExt, Result};
use sha2::{Digest as _, Sha256};

use super::{
    distribution::{Descriptor, Manifest, digest_name},
    session::Session,
};
use crate::Credentials;

/// An image for this machine's platform.
pub struct Image {
    /// Its name, with the digest of its manifest.
    pub pinned: String,
    pub layers: Vec<Descriptor>,
    /// `NAME=VALUE`.
    pub env: Vec<String>,
    source: Session,
}

fn is_for_this_machine(manifest: &Descriptor) -> bool {
    let architecture = oci_spec::image::Arch::default().to_string();
    let platform = manifest.platform.as_ref();
    platform.is_some_and(|platform| platform.os == "linux" && platform.architecture == architecture)
}

fn find_manifest(source: &Session) -> Result<Option<(Manifest, String)>> {
    let reference = &source.repository;
    let name = reference.digest().or(reference.tag()).unwrap_or("latest");
    match source.manifest(name)? {
        Some((index, _)) if !index.manifests.is_empty() => {
            match index
                .manifests
                .iter()
                .find(|each| is_for_this_machine(each))
            {
                Some(own) => source.manifest(&own.digest),
                None => Ok(None),
            }
        }
        found => Ok(found),
    }
}

fn copy_blob(source: &Session, blob: &Descriptor, mut out: impl Write) -> Result<()> {
    let mut response = source.open_blob(blob)?.take(blob.size);
    let mut hash = Sha256::new();
    let mut buffer = vec![0; 1 << 20];
    loop {
        let len = response
            .read(&mut buffer)
            .map_err(|why| source.broken(why))?;
        if len == 0 {
            break;
        }
        hash.update(&buffer[..len]);
        out.write_all(&buffer[..len]).doing(|| "download a layer")?;
    }
    if digest_name(hash) != blob.digest {
        let what = format!("the blob {} in {source}", blob.digest);
        return Err(Error::corrupt(what, "its bytes do not match its digest"));
    }
    Ok(())
}

impl Image {
    pub fn open(reference: &str, access: &Credentials) -> Result<Self> {
        let source = Session::new(reference, access)?;
        let Some((
            Manifest {
                config: Some(config),
                layers,
                ..
            },
            digest,
        )) = find_manifest(&source)?
        else {
            return Err(Error::Invalid(format!(
                "there is no image {reference} for this machine"
            )));
        };
        let mut json = Vec::new();
        copy_blob(&source, &config, &mut json)?;
        let config: serde_json::Value = source.parse(&json, "an image's configuration")?;
        Ok(Self {
            pinned: format!(
                "{}/{}@{digest}",
                source.repository.registry(),
                source.repository.repository()
            ),
            layers,
            env: serde_json::from_value(config["config"]["Env"].clone()).unwrap_or_default(),
            source,
        })
    }

    /// Writes a layer to `out`, and checks it against its digest.
    pub fn download(&self, layer: &Descriptor, out: impl Write) -> Result<()> {
        copy_blob(&self.source, layer, out)
    }
}
