//! Places that hold a registry. A new kind is one file behind [`Remote`].

mod folder;
mod http;
mod key;
mod log;
mod oci;
mod s3;
mod tag;

use std::{
    any::Any,
    fmt::Display,
    ops::Range,
    path::Path,
    sync::LazyLock,
    thread,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
pub use key::{Area, Key};
pub use log::{TagEntry, now};
use rockrun_base::{Digest, Error, Object, Result, parallel::workers};
pub use tag::Tag;

pub use self::{
    folder::{Durability, FolderRegistry},
    http::{LISTING, download, is_loopback},
    oci::Image,
};

/// One stored item, as a listing shows it.
#[derive(Clone, Debug)]
pub struct Item {
    pub key: Key,
    pub size: u64,
    pub modified: SystemTime,
}

/// Storage by key. Nothing that it returns is trusted. Its `Display` never shows a credential.
pub trait Remote: Display + Send + Sync {
    /// A whole item of at most [`MAX_BYTES`](rockrun_base::codec::MAX_BYTES).
    fn get(&self, key: &Key) -> Result<Option<Bytes>>;

    /// A range of an item, or less if the item ends sooner.
    fn get_range(&self, key: &Key, range: Range<u64>) -> Result<Bytes>;

    fn size(&self, key: &Key) -> Result<Option<u64>>;

    /// Readers see the whole item or none of it.
    fn put(&self, key: &Key, bytes: Bytes) -> Result<()>;

    /// Adds a line to a log. Racing writers lose no line.
    fn append(&self, key: &Key, line: &str) -> Result<()>;

    fn list(&self, area: Area, prefix: &str) -> Result<Vec<Item>>;

    /// A whole item that never changes, if it can be had without copying.
    fn map(&self, _key: &Key) -> Option<Bytes> {
        None
    }

    /// Keeps clean-up away until the result is dropped.
    fn hold(&self) -> Result<Box<dyn Any>> {
        Ok(Box::new(()))
    }

    /// Waits for all who [`hold`](Self::hold) it, and keeps them away. Only clean-up does this.
    fn hold_alone(&self) -> Result<Box<dyn Any>> {
        Err(cannot_clean(self))
    }

    fn delete(&self, _key: &Key) -> Result<()> {
        Err(cannot_clean(self))
    }

    /// Removes what writers that died longer ago than this left half written.
    fn clear_drafts(&self, _age: Duration) {}

    /// Whether it is known that nothing has ever been published there.
    fn is_absent(&self) -> bool {
        false
    }

    /// The folder that this is, if it is one. Reading a folder costs no download.
    fn as_folder(&self) -> Option<&FolderRegistry> {
        None
    }

    /// Whether it checks the frames of each index that it is sent, and can make them from deltas.
    fn checks_uploads(&self) -> bool {
        false
    }

    /// Stores an index, once it has made the frames that the index leaves to it.
    fn complete_index(&self, key: &Key, _draft: Bytes) -> Result<()> {
        Err(Error::Refused(format!("{self} cannot complete {key}")))
    }

    /// Reports that an item is damaged, and returns whether it now counts as absent.
    fn passes_over(&self, _key: &Key, _damage: &Error) -> bool {
        false
    }

    /// How many requests are worth having in flight; 1 where no network is crossed.
    fn connections(&self) -> usize {
        16
    }
}

/// What a client needs besides the address.
#[derive(Clone, Default)]
pub struct Credentials {
    pub token: Option<String>,
    pub read_token: Option<String>,
    /// The `AWS_*` variables.
    pub aws: Vec<(String, String)>,
    pub login: Option<FindLogin>,
}

/// Finds the login for an OCI registry's host.
pub type FindLogin = fn(&str) -> Option<Login>;

pub enum Login {
    Password(String, String),
    /// An OAuth2 refresh token.
    IdentityToken(String),
}

/// A download that delivers nothing for this long has stalled.
const STALL: Duration = Duration::from_secs(20);

/// An upload gets this long, which allows 64 MiB at under 1 Mbit/s.
const UPLOAD: Duration = Duration::from_secs(15 * 60);

/// Opens a folder, or an `http(s)://`, `s3://` or `oci://` address.
pub fn open(address: &str, access: &Credentials) -> Result<Box<dyn Remote>> {
    let Some((scheme, location)) = address.split_once("://") else {
        let looks_like_server = address
            .split('/')
            .next()
            .is_some_and(|first| first.contains(':'));
        if looks_like_server && !Path::new(address).is_dir() {
            return Err(Error::Invalid(
                "the registry looks like a server, but does not start with \
                 http://, https://, s3:// or oci://; for a folder, start with ./"
                    .into(),
            ));
        }
        return Ok(Box::new(FolderRegistry::shared(address.into())));
    };
    match scheme {
        "file" => Ok(Box::new(FolderRegistry::shared(location.into()))),
        "http" | "https" => Ok(Box::new(http::Http::new(address, access)?)),
        "s3" => Ok(Box::new(s3::S3::new(location, access)?)),
        "oci" => Ok(Box::new(oci::Oci::new(location, access)?)),
        _ => Err(Error::Invalid(format!(
            "`{scheme}://` is not a kind of registry; use a folder, http(s)://, s3:// or oci://"
        ))),
    }
}

/// Drives the S3 client, which is async. Its callers' threads do the waiting.
fn runtime() -> &'static tokio::runtime::Runtime {
    static RUNTIME: LazyLock<tokio::runtime::Runtime> = LazyLock::new(|| {
        let threads = workers().min(8);
        tokio::runtime::Builder::new_multi_thread()
            .worker_threads(threads)
            .enable_all()
            .build()
            .expect("threads can be started")
    });
    &RUNTIME
}

fn cannot_clean(remote: impl Display) -> Error {
    Error::Invalid(format!(
        "{remote} cannot be cleaned from here: only a folder or a bucket can"
    ))
}

/// Repeats `attempt`, with growing pauses, while a network might be at fault.
pub fn retrying<T>(remote: &dyn Remote, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    const PAUSES_MS: [u64; 5] = [50, 200, 800, 2000, 4000];
    // Damage that comes back this often is in the stored copy, and not in the transfer.
    const RETRIES_AFTER_DAMAGE: usize = 3;

    let crosses_network = remote.connections() > 1;
    let mut retries = 0;
    loop {
        let result = attempt();
        let allowed = match &result {
            Err(Error::Unavailable(_)) if crosses_network => PAUSES_MS.len(),
            Err(Error::Corrupt { .. }) if crosses_network => RETRIES_AFTER_DAMAGE,
            _ => 0,
        };
        if retries >= allowed {
            return result;
        }
        thread::sleep(Duration::from_millis(PAUSES_MS[retries]));
        retries += 1;
    }
}

impl dyn Remote + '_ {
    pub fn has(&self, key: &Key) -> Result<bool> {
        Ok(retrying(self, || self.size(key))?.is_some())
    }

    /// Gets and checks an item, again if it may have been damaged on the way.
    pub fn read<T>(&self, key: &Key, check: impl Fn(Bytes) -> Result<T>) -> Result<Option<T>> {
        match retrying(self, || self.get(key)?.map(&check).transpose()) {
            Err(Error::Corrupt { what, why }) => {
                let damage = Error::corrupt(format!("{what} in {self}"), why);
                if self.passes_over(key, &damage) {
                    Ok(None)
                } else {
                    Err(damage)
                }
            }
            other => other,
        }
    }

    pub fn object(&self, digest: Digest) -> Result<Option<Object>> {
        self.read(&Area::Objects.key(digest), |bytes| {
            Object::verify(digest, bytes)
        })
    }

    /// Every entry of a tag or group, oldest first; none if it does not exist.
    pub fn history(&self, key: &Key) -> Result<Vec<TagEntry>> {
        Ok(self
            .read(key, |bytes| TagEntry::parse_log(key, &bytes))?
            .unwrap_or_default())
    }

    /// Points a tag at `digest`, or adds it to a group. Racing writers all get their line.
    pub fn record(&self, key: &Key, digest: Digest) -> Result<()> {
        let entry = TagEntry {
            digest,
            time: now(),
        };
        retrying(self, || {
            if self
                .history(key)?
                .last()
                .is_some_and(|last| last.digest == digest)
            {
                return Ok(());
            }
            self.append(key, &format!("{digest} {}", entry.time))?;
            // Something between here and the registry may answer in its place.
            if self.as_folder().is_none() && !self.history(key)?.contains(&entry) {
                return Err(Error::Unavailable(format!(
                    "{self} accepted a line for {key}, and does not show it"
                )));
            }
            Ok(())
        })
    }
}

fn oversized(key: &Key) -> Error {
    Error::Refused(format!(
        "{key} is larger than the limit of {} MiB",
        rockrun_base::codec::MAX_BYTES >> 20
    ))
}
