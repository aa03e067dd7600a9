//! A registry in an OCI repository.
//!
//! Each item is a manifest with one layer, tagged `AREA-NAME`. OCI cannot replace a tag only if it
//! is unchanged, so each line of a log is a tag of its own, and racing writers lose nothing.

mod distribution;
mod image;
mod session;

use std::{fmt, ops::Range, sync::Mutex, time::UNIX_EPOCH};

use bytes::Bytes;
use foldhash::HashMap;
use rockrun_base::{Digest, Error, Result, codec::MAX_BYTES};

pub use self::image::Image;
use self::{
    distribution::{Descriptor, MANIFEST},
    session::Session,
};
use super::{Credentials, Item, Remote, oversized};
use crate::{Area, Key, TagEntry};

const ITEM: &str = "application/vnd.rockrun.item.v1";
const EMPTY: &str = "application/vnd.oci.empty.v1+json";

pub struct Oci {
    session: Session,
    /// The blob behind each pack, which never changes.
    packs: Mutex<HashMap<String, Descriptor>>,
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
        Ok(Self {
            session: Session::new(location, access)?,
            packs: Mutex::default(),
        })
    }

    fn blob(&self, tag: &str) -> Result<Option<Descriptor>> {
        if let Some(known) = self.packs.lock().unwrap().get(tag) {
            return Ok(Some(known.clone()));
        }
        let found = self.session.manifest(tag)?;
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

    fn read_whole(&self, key: &Key, tag: &str) -> Result<Option<Bytes>> {
        match self.blob(tag)? {
            Some(blob) if blob.size > MAX_BYTES as u64 => Err(oversized(key)),
            Some(blob) => self.session.read_blob(&blob, 0..MAX_BYTES as u64),
            None => Ok(None),
        }
    }

    fn write(&self, tag: &str, bytes: Bytes) -> Result<()> {
        let config = Descriptor::of(EMPTY, b"{}");
        let layer = Descriptor::of(ITEM, &bytes);
        self.session.put_blob(&config, Bytes::from_static(b"{}"))?;
        self.session.put_blob(&layer, bytes)?;
        let manifest = serde_json::json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "artifactType": ITEM,
            "config": config,
            "layers": [layer],
        });
        self.packs.lock().unwrap().remove(tag);
        self.session.put_manifest(tag, &manifest.to_string())
    }

    /// The repository's tags that start with `prefix`, in order.
    fn tags(&self, prefix: &str) -> Result<Vec<String>> {
        let all = self.session.tags()?.into_iter();
        Ok(all.filter(|tag| tag.starts_with(prefix)).collect())
    }
}

impl fmt::Display for Oci {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.session.fmt(f)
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
        self.session.read_blob(&blob, range)?.ok_or_else(missing)
    }

    fn size(&self, key: &Key) -> Result<Option<u64>> {
        Ok(self.blob(&tag_of(key))?.map(|blob| blob.size))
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
