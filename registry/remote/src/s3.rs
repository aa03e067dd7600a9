//! A registry in an S3 bucket.

use std::{
    any::Any,
    fmt,
    ops::Range,
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use futures_util::TryStreamExt;
use object_store::{
    ClientOptions, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, RetryConfig, UpdateVersion,
    aws::{AmazonS3, AmazonS3Builder},
    path::Path,
};
use rockrun_base::{Error, Result, codec::MAX_BYTES};

use super::{Credentials, Item, Remote, STALL, UPLOAD, oversized, runtime};
use crate::{Area, Key};

/// A lease is written again this often, and counts for nothing once it is three times as old.
const RENEWAL: Duration = Duration::from_secs(15);

pub struct S3 {
    store: Arc<AmazonS3>,
    /// A client for the same bucket, with the longer timeout that an upload needs.
    uploads: AmazonS3,
    /// A client that signs nothing.
    anonymous: AmazonS3,
    access: Mutex<Access>,
    prefix: Path,
    address: String,
}

/// How the bucket is read.
#[derive(Clone, Copy, PartialEq)]
enum Access {
    /// No credentials are set. The bucket may be public, or the machine may have a role.
    Untried,
    Public,
    Signed,
}

/// A variable whose name has one of these says where credentials come from.
const CREDENTIAL_VARIABLES: [&str; 3] =
    ["ACCESS_KEY", "WEB_IDENTITY_TOKEN", "CONTAINER_CREDENTIALS"];

/// A bucket has no locks, so pushes and clean-ups each leave a mark, and look for the other's.
struct Lease {
    store: Arc<AmazonS3>,
    path: Path,
    renewing: tokio::task::JoinHandle<()>,
}

#[derive(Clone, Copy, PartialEq)]
enum LeaseKind {
    Push,
    Gc,
}

impl LeaseKind {
    fn name(self) -> &'static str {
        match self {
            Self::Push => "push",
            Self::Gc => "gc",
        }
    }

    /// The kind of the lease at `path`, if its name is one that rockrun gives to leases.
    fn of(path: &Path) -> Option<Self> {
        let (name, id) = path.filename()?.split_once('-')?;
        if id.len() != 16 || !id.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return None;
        }
        [Self::Push, Self::Gc]
            .into_iter()
            .find(|kind| kind.name() == name)
    }
}

impl Lease {
    /// Keeps renewing a lease that has just been written, until the result is dropped.
    fn keep(store: Arc<AmazonS3>, path: Path) -> Self {
        let renewing = runtime().spawn(renew(store.clone(), path.clone()));
        Self {
            store,
            path,
            renewing,
        }
    }
}

async fn renew(store: Arc<AmazonS3>, path: Path) {
    loop {
        tokio::time::sleep(RENEWAL).await;
        // A lease outlasts one renewal that fails.
        let _ = store.put(&path, Bytes::new().into()).await;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.renewing.abort();
        // If this fails, the lease lapses by itself.
        let _ = runtime().block_on(self.store.delete(&self.path));
    }
}

impl S3 {
    /// `location` is `BUCKET[/PREFIX]`.
    pub fn new(location: &str, access: &Credentials) -> Result<Self> {
        let (bucket, prefix) = location.split_once('/').unwrap_or((location, ""));
        let is_plain = access
            .aws
            .iter()
            .any(|(name, value)| name.contains("ENDPOINT") && value.starts_with("http://"));
        let has_credentials = access.aws.iter().any(|(name, value)| {
            !value.is_empty() && CREDENTIAL_VARIABLES.iter().any(|part| name.contains(part))
        });
        let build = |limit, is_anonymous| {
            let options = ClientOptions::new()
                .with_timeout(limit)
                .with_allow_http(is_plain);
            let mut builder = AmazonS3Builder::new()
                .with_client_options(options)
                .with_skip_signature(is_anonymous);
            for (name, value) in &access.aws {
                if let Ok(key) = name.to_ascii_lowercase().parse() {
                    builder = builder.with_config(key, value);
                }
            }
            // Callers try again themselves.
            let built = builder
                .with_bucket_name(bucket)
                .with_retry(RetryConfig {
                    max_retries: 1,
                    ..RetryConfig::default()
                })
                .build();
            built.map_err(|why| Error::Invalid(format!("cannot use the bucket {bucket}: {why}")))
        };
        Ok(Self {
            store: Arc::new(build(4 * STALL, false)?),
            uploads: build(UPLOAD, false)?,
            anonymous: build(4 * STALL, true)?,
            access: Mutex::new(if has_credentials {
                Access::Signed
            } else {
                Access::Untried
            }),
            prefix: prefix.into(),
            address: format!("s3://{}", location.trim_end_matches('/')),
        })
    }

    fn path(&self, path: impl fmt::Display) -> Path {
        format!("{}/{path}", self.prefix).into()
    }

    /// Waits for a request. Returns `None` if there is no such item.
    fn call<T>(&self, request: impl Future<Output = object_store::Result<T>>) -> Result<Option<T>> {
        self.interpret(runtime().block_on(request))
    }

    /// Does what [`call`](Self::call) does for a request that reads, with credentials only if they
    /// are set or the bucket asks for them.
    fn call_to_read<T>(
        &self,
        request: impl AsyncFn(&AmazonS3) -> object_store::Result<T>,
    ) -> Result<Option<T>> {
        let access = *self.access.lock().unwrap();
        if access == Access::Signed {
            return self.call(request(&self.store));
        }
        match self.call(request(&self.anonymous)) {
            // A bucket that may not be listed gives this answer for what it lacks.
            Err(Error::Refused(_)) if access == Access::Public => Ok(None),
            Err(Error::Refused(_)) => {
                let found = self.call(request(&self.store)).map_err(|why| {
                    Error::Refused(format!(
                        "{self} refuses to be read without credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY ({why})"
                    ))
                })?;
                *self.access.lock().unwrap() = Access::Signed;
                Ok(found)
            }
            Ok(Some(found)) => {
                let mut access = self.access.lock().unwrap();
                if *access == Access::Untried {
                    *access = Access::Public;
                }
                Ok(Some(found))
            }
            other => other,
        }
    }

    fn interpret<T>(&self, answer: object_store::Result<T>) -> Result<Option<T>> {
        use object_store::Error::*;
        match answer {
            Ok(found) => Ok(Some(found)),
            Err(NotFound { .. }) => Ok(None),
            Err(why @ (PermissionDenied { .. } | Unauthenticated { .. })) => {
                Err(Error::Refused(format!("{self} refuses: {why}")))
            }
            Err(why) => Err(Error::Unavailable(format!("{self}: {why}"))),
        }
    }

    fn read(&self, key: &Key) -> Result<Option<(Bytes, UpdateVersion)>> {
        let Some(found) = self.call_to_read(async |store| store.get(&self.path(key)).await)? else {
            return Ok(None);
        };
        if found.meta.size > MAX_BYTES as u64 {
            return Err(oversized(key));
        }
        let version = UpdateVersion {
            e_tag: found.meta.e_tag.clone(),
            version: found.meta.version.clone(),
        };
        Ok(self.call(found.bytes())?.map(|bytes| (bytes, version)))
    }

    fn under(&self, folder: &str) -> Result<Vec<ObjectMeta>> {
        let path = self.path(folder);
        let list = |store: &AmazonS3| self.call(store.list(Some(&path)).try_collect());
        // A public bucket need not let everyone list it.
        if *self.access.lock().unwrap() != Access::Signed
            && let Ok(found) = list(&self.anonymous)
        {
            return Ok(found.unwrap_or_default());
        }
        Ok(list(&self.store)?.unwrap_or_default())
    }

    fn write(&self, path: &Path, bytes: Bytes) -> Result<()> {
        // A writer starts with its lease, and must not take a refusal for an absence.
        *self.access.lock().unwrap() = Access::Signed;
        match self.call(self.uploads.put(path, bytes.into()))? {
            Some(_) => Ok(()),
            None => Err(Error::Refused(format!("{self}: there is no such bucket"))),
        }
    }

    /// Takes a lease, and waits until no live one of the other kind is left.
    fn lease(&self, kind: LeaseKind) -> Result<Box<dyn Any>> {
        let path = self.path(format_args!(
            "locks/{}-{:016x}",
            kind.name(),
            fastrand::u64(..)
        ));
        let mut held = None;
        loop {
            self.write(&path, Bytes::new())?;
            let lease = held
                .take()
                .unwrap_or_else(|| Lease::keep(self.store.clone(), path.clone()));
            let mut leases = self.under("locks")?;
            leases.retain(|lease| LeaseKind::of(&lease.location).is_some());
            // Ages go by the bucket's own clock.
            let now = leases
                .iter()
                .map(|lease| lease.last_modified)
                .max()
                .unwrap_or_default();
            let (live, lapsed): (Vec<_>, Vec<_>) = leases
                .iter()
                .partition(|lease| lease.last_modified + 3 * RENEWAL > now);
            if live
                .iter()
                .all(|lease| LeaseKind::of(&lease.location) == Some(kind))
            {
                for lapsed in lapsed {
                    // A lapsed lease that cannot be deleted holds nobody up.
                    let _ = self.call(self.store.delete(&lapsed.location));
                }
                return Ok(Box::new(lease));
            }
            // A push gives up its lease while it waits, or it and a clean-up would wait for each
            // other.
            match kind {
                LeaseKind::Push => drop(lease),
                LeaseKind::Gc => held = Some(lease),
            }
            std::thread::sleep(Duration::from_millis(500));
        }
    }
}

impl fmt::Display for S3 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.address)
    }
}

impl Remote for S3 {
    fn get(&self, key: &Key) -> Result<Option<Bytes>> {
        Ok(self.read(key)?.map(|(bytes, _)| bytes))
    }

    fn get_range(&self, key: &Key, range: Range<u64>) -> Result<Bytes> {
        match self.call_to_read(async |store| store.get_range(&self.path(key), range.clone()).await)
        {
            Err(_)
                if self
                    .size(key)
                    .is_ok_and(|size| size.is_some_and(|size| size <= range.start)) =>
            {
                Ok(Bytes::new())
            }
            found => found?.ok_or_else(|| Error::missing(key, self)),
        }
    }

    fn size(&self, key: &Key) -> Result<Option<u64>> {
        Ok(self
            .call_to_read(async |store| store.head(&self.path(key)).await)?
            .map(|meta| meta.size))
    }

    fn put(&self, key: &Key, bytes: Bytes) -> Result<()> {
        self.write(&self.path(key), bytes)
    }

    fn append(&self, key: &Key, line: &str) -> Result<()> {
        for attempt in 1..200 {
            let (old, mode) = match self.read(key)? {
                Some((old, version)) => (old, PutMode::Update(version)),
                None => (Bytes::new(), PutMode::Create),
            };
            let new = [&old, line.as_bytes(), b"\n"].concat();
            match runtime().block_on(
                self.store
                    .put_opts(&self.path(key), new.into(), mode.into()),
            ) {
                Err(
                    object_store::Error::AlreadyExists { .. }
                    | object_store::Error::Precondition { .. },
                ) => {
                    std::thread::sleep(Duration::from_millis(fastrand::u64(
                        ..10 * attempt.min(50),
                    )));
                }
                other => {
                    self.interpret(other)?;
                    return Ok(());
                }
            }
        }
        Err(Error::Unavailable(format!(
            "{key} in {self} keeps changing"
        )))
    }

    fn list(&self, area: Area, prefix: &str) -> Result<Vec<Item>> {
        let item = |meta: ObjectMeta| {
            let key = area.checked(
                meta.location
                    .filename()
                    .filter(|name| name.starts_with(prefix))?,
            )?;
            Some(Item {
                key,
                size: meta.size,
                modified: meta.last_modified.into(),
            })
        };
        Ok(self
            .under(area.name())?
            .into_iter()
            .filter_map(item)
            .collect())
    }

    fn delete(&self, key: &Key) -> Result<()> {
        self.call(self.store.delete(&self.path(key)))?;
        Ok(())
    }

    fn hold(&self) -> Result<Box<dyn Any>> {
        self.lease(LeaseKind::Push)
    }

    fn hold_alone(&self) -> Result<Box<dyn Any>> {
        self.lease(LeaseKind::Gc)
    }
}
