//! A registry in an OCI repository.
//!
//! Each item is a manifest with one layer, tagged `AREA-NAME`. OCI cannot replace a tag only if it
//! is unchanged, so each line of a log is a tag of its own, and racing writers lose nothing.

mod image;

use std::{collections::BTreeSet, fmt, ops::Range, sync::Mutex, time::UNIX_EPOCH};

use bytes::Bytes;
use foldhash::HashMap;
use futures_util::TryStreamExt;
use oci_client::{
    Client, Reference, RegistryOperation,
    client::{BlobResponse, ClientConfig, ClientProtocol},
    errors::{OciDistributionError, OciErrorCode},
    manifest::{OCI_IMAGE_MEDIA_TYPE, OciDescriptor, OciImageManifest},
    secrets::RegistryAuth,
};
use rockrun_base::{Digest, Error, Result, codec::MAX_BYTES};
use sha2::{Digest as _, Sha256};

pub use self::image::Image;
use super::{Credentials, Item, Remote, STALL, UPLOAD, oversized, runtime};
use crate::{Area, Key, TagEntry};

const ITEM: &str = "application/vnd.rockrun.item.v1";
const EMPTY: &str = "application/vnd.oci.empty.v1+json";

pub struct Oci {
    client: Client,
    /// A client with the longer timeout that an upload needs.
    uploads: Client,
    repository: Reference,
    auth: RegistryAuth,
    /// The blob behind each pack, which never changes.
    packs: Mutex<HashMap<String, OciDescriptor>>,
}

fn describe(media_type: &str, bytes: &[u8]) -> OciDescriptor {
    let hex: String = Sha256::digest(bytes)
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect();
    OciDescriptor {
        media_type: media_type.into(),
        digest: format!("sha256:{hex}"),
        size: bytes.len() as i64,
        ..OciDescriptor::default()
    }
}

fn tag_of(key: &Key) -> String {
    format!("{}-{}", key.area().name(), key.name())
}

/// What the tags of a log's lines start with.
fn log_prefix(key: &Key) -> String {
    format!(
        "log-{}-",
        &Digest::of(key.to_string().as_bytes()).to_string()[..20]
    )
}

impl Oci {
    pub fn new(location: &str, access: &Credentials) -> Result<Self> {
        let repository: Reference = location.parse().map_err(|why| {
            Error::Invalid(format!("`{location}` is not an OCI reference: {why}"))
        })?;
        let host = repository.resolve_registry().to_owned();
        // As with Docker, only loopback is spoken to in the clear.
        let name = host
            .rsplit_once(':')
            .map_or(host.as_str(), |(name, _)| name);
        let is_loopback = name == "localhost"
            || name
                .parse()
                .is_ok_and(|address: std::net::IpAddr| address.is_loopback());
        let protocol = if is_loopback {
            ClientProtocol::Http
        } else {
            ClientProtocol::Https
        };
        let client = |limit| {
            let config = ClientConfig {
                protocol: protocol.clone(),
                use_monolithic_push: true,
                read_timeout: Some(limit),
                connect_timeout: Some(STALL),
                ..ClientConfig::default()
            };
            Client::try_from(config)
                .map_err(|why| Error::Refused(format!("cannot set up HTTP: {why}")))
        };
        let auth = match access.login.and_then(|login| login(&host)) {
            Some((user, password)) => RegistryAuth::Basic(user, password),
            None => RegistryAuth::Anonymous,
        };
        let oci = Self {
            client: client(STALL)?,
            uploads: client(UPLOAD)?,
            repository,
            auth,
            packs: Mutex::default(),
        };
        runtime().block_on(oci.client.store_auth_if_needed(&host, &oci.auth));
        Ok(oci)
    }

    fn tagged(&self, tag: &str) -> Reference {
        Reference::with_tag(
            self.repository.registry().into(),
            self.repository.repository().into(),
            tag.into(),
        )
    }

    /// Waits for a request. Returns `None` if there is no such thing.
    fn call<T>(
        &self,
        request: impl Future<Output = Result<T, OciDistributionError>>,
    ) -> Result<Option<T>> {
        use OciDistributionError::*;
        let is_absent = |code: &OciErrorCode| {
            matches!(
                code,
                OciErrorCode::ManifestUnknown
                    | OciErrorCode::NameUnknown
                    | OciErrorCode::BlobUnknown
                    | OciErrorCode::NotFound
            )
        };
        match runtime().block_on(request) {
            Ok(found) => Ok(Some(found)),
            Err(RegistryError { envelope, .. })
                if envelope.errors.iter().any(|error| is_absent(&error.code)) =>
            {
                Ok(None)
            }
            Err(ImageManifestNotFoundError(_) | ServerError { code: 404, .. }) => Ok(None),
            Err(RequestError(why)) if why.status().is_some_and(|status| status == 404) => Ok(None),
            Err(
                why @ (AuthenticationFailure(_) | UnauthorizedError { .. } | RegistryError { .. }),
            ) => Err(Error::Refused(format!(
                "{self} refuses: {why}; `docker login` may help"
            ))),
            // After a redirect, the URL may hold a signature.
            Err(RequestError(why)) => Err(Error::Unavailable(format!(
                "cannot reach {self}: {}",
                super::http::causes(why)
            ))),
            Err(why) => Err(Error::Unavailable(format!("{self}: {why}"))),
        }
    }

    fn blob(&self, tag: &str) -> Result<Option<OciDescriptor>> {
        if let Some(known) = self.packs.lock().unwrap().get(tag) {
            return Ok(Some(known.clone()));
        }
        let found = self.call(
            self.client
                .pull_image_manifest(&self.tagged(tag), &self.auth),
        )?;
        let blob = found.and_then(|(mut manifest, _)| manifest.layers.pop());
        if let Some(blob) = &blob
            && tag.starts_with("packs-")
        {
            self.packs
                .lock()
                .unwrap()
                .insert(tag.to_owned(), blob.clone());
        }
        Ok(blob)
    }

    fn read(&self, blob: &OciDescriptor, range: Range<u64>) -> Result<Option<Bytes>> {
        let len = range.end.min(blob.size as u64).saturating_sub(range.start);
        if len == 0 {
            return Ok(Some(Bytes::new()));
        }
        self.call(async {
            // Answering a range is optional.
            let (mut stream, mut skip) = match self
                .client
                .pull_blob_stream_partial(&self.repository, blob, range.start, Some(len))
                .await?
            {
                BlobResponse::Partial(stream) => (stream, 0),
                BlobResponse::Full(stream) => (stream, range.start as usize),
            };
            let mut bytes = Vec::with_capacity(len as usize);
            while bytes.len() < len as usize {
                let Some(chunk) = stream.try_next().await? else {
                    break;
                };
                bytes.extend_from_slice(&chunk[skip.min(chunk.len())..]);
                skip = skip.saturating_sub(chunk.len());
            }
            bytes.truncate(len as usize);
            Ok(bytes.into())
        })
    }

    fn read_whole(&self, key: &Key, tag: &str) -> Result<Option<Bytes>> {
        match self.blob(tag)? {
            Some(blob) if blob.size as u64 > MAX_BYTES as u64 => Err(oversized(key)),
            Some(blob) => self.read(&blob, 0..MAX_BYTES as u64),
            None => Ok(None),
        }
    }

    fn write(&self, tag: &str, bytes: Bytes) -> Result<()> {
        let config = describe(EMPTY, b"{}");
        let layer = describe(ITEM, &bytes);
        let target = self.tagged(tag);
        let written = self.call(async {
            self.uploads
                .auth(&target, &self.auth, RegistryOperation::Push)
                .await?;
            for (blob, bytes) in [(&config, Bytes::from_static(b"{}")), (&layer, bytes)] {
                if !self
                    .uploads
                    .blob_exists(&target, &blob.digest)
                    .await
                    .unwrap_or(false)
                {
                    self.uploads.push_blob(&target, bytes, &blob.digest).await?;
                }
            }
            let manifest = OciImageManifest {
                media_type: Some(OCI_IMAGE_MEDIA_TYPE.into()),
                artifact_type: Some(ITEM.into()),
                config,
                layers: vec![layer],
                ..Default::default()
            };
            self.uploads.push_manifest(&target, &manifest.into()).await
        })?;
        self.packs.lock().unwrap().remove(tag);
        match written {
            Some(_) => Ok(()),
            None => Err(Error::Unavailable(format!("{self} lost an upload"))),
        }
    }

    /// The repository's tags that start with `prefix`, in order.
    fn tags(&self, prefix: &str) -> Result<Vec<String>> {
        let mut all = BTreeSet::new();
        let mut last = None;
        while let Some(page) = self.call(self.client.list_tags(
            &self.repository,
            &self.auth,
            Some(1000),
            last.as_deref(),
        ))? {
            let known = all.len();
            last = page.tags.last().cloned();
            all.extend(page.tags);
            // Some registries ignore paging, and give everything each time.
            if all.len() == known {
                break;
            }
        }
        Ok(all
            .into_iter()
            .filter(|tag| tag.starts_with(prefix))
            .collect())
    }
}

impl fmt::Display for Oci {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "oci://{}/{}",
            self.repository.registry(),
            self.repository.repository()
        )
    }
}

impl Remote for Oci {
    fn get(&self, key: &Key) -> Result<Option<Bytes>> {
        if !key.area().is_log() {
            return self.read_whole(key, &tag_of(key));
        }
        let mut log = Vec::new();
        for tag in self.tags(&log_prefix(key))? {
            // A tag's entry fits in the name, which saves a request for each.
            match tag.split('-').collect::<Vec<_>>()[..] {
                [_, _, _, digest, time] => log.extend(format!("{digest} {time}").bytes()),
                _ => log.extend(self.read_whole(key, &tag)?.unwrap_or_default()),
            }
            log.push(b'\n');
        }
        if log.is_empty() {
            Ok(None)
        } else {
            Ok(Some(log.into()))
        }
    }

    fn get_range(&self, key: &Key, range: Range<u64>) -> Result<Bytes> {
        let missing = || Error::missing(key, self);
        let blob = self.blob(&tag_of(key))?.ok_or_else(missing)?;
        self.read(&blob, range)?.ok_or_else(missing)
    }

    fn size(&self, key: &Key) -> Result<Option<u64>> {
        Ok(self.blob(&tag_of(key))?.map(|blob| blob.size as u64))
    }

    fn put(&self, key: &Key, bytes: Bytes) -> Result<()> {
        self.write(&tag_of(key), bytes)
    }

    fn append(&self, key: &Key, line: &str) -> Result<()> {
        let prefix = log_prefix(key);
        let bytes = Bytes::copy_from_slice(line.as_bytes());
        let name = match TagEntry::parse(line) {
            Some(entry) => format!("{}-{}", entry.digest, entry.time),
            None => Digest::of(&bytes).to_string(),
        };
        let position = self.tags(&prefix)?.len();
        self.write(&format!("{prefix}{position:08}-{name}"), bytes.clone())?;
        // The item under the log's own key is never read. It makes the log show in listings.
        self.put(key, bytes)
    }

    fn list(&self, area: Area, prefix: &str) -> Result<Vec<Item>> {
        let tags = self.tags(&format!("{}-{prefix}", area.name()))?;
        Ok(tags
            .iter()
            .filter_map(|tag| {
                Some(Item {
                    key: area.checked(tag.split_once('-')?.1)?,
                    size: 0,
                    modified: UNIX_EPOCH,
                })
            })
            .collect())
    }
}
