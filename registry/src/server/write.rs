//! Uploads. Nothing is stored unless it matches its name and all that it refers to is here.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::{
    Method, Request, StatusCode,
    body::{Body, Incoming},
};

use super::{Refusal, Response, Server, Shared, derive::make_frames, respond};
use crate::{
    Area, Digest, Error, Key, Object, Result, Silent, TagEntry, Tree,
    codec::MAX_BYTES,
    pack::MAX_PACK,
    remote::Remote,
    stored::{Deltas, Index},
    verify::verify_frames,
};

/// Bytes of uploads in memory at once; further uploads wait.
pub(super) const UPLOAD_ROOM: usize = 512 << 20;

const STALL: Duration = Duration::from_secs(60);

impl Shared {
    pub(super) async fn upload(
        self: Arc<Self>,
        key: Key,
        request: Request<Incoming>,
    ) -> Result<Response, Refusal> {
        let limit = match key.area() {
            Area::Packs => MAX_PACK,
            area if area.is_log() => 16 << 10,
            _ => MAX_BYTES as u64,
        };
        let is_draft = key.area() == Area::Indexes && request.method() == Method::POST;
        let mut body = request.into_body();
        let len = body.size_hint().exact().ok_or(Refusal(
            StatusCode::LENGTH_REQUIRED,
            "give a Content-Length".into(),
        ))?;
        if len > limit {
            return Err(Refusal(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("the limit for {key} is {limit} bytes"),
            ));
        }
        let _room = self.upload_room.acquire_many(len as u32).await;
        let mut bytes = Vec::with_capacity(len as usize);
        let broken = || Refusal(StatusCode::REQUEST_TIMEOUT, "the upload broke off".into());
        while let Some(frame) = tokio::time::timeout(STALL, body.frame())
            .await
            .map_err(|_| broken())?
        {
            bytes.extend_from_slice(&frame.map_err(|_| broken())?.into_data().unwrap_or_default());
        }
        self.blocking(move |server| {
            let _not_collected = server.registry.hold()?;
            let bytes = if is_draft {
                complete(server, &key, &bytes)?
            } else {
                bytes
            };
            accept(&*server.registry, &key, bytes.into())
        })
        .await?;
        Ok(respond("text/plain", ""))
    }
}

/// An object is whole once it is stored, except a tree, which also needs its index.
fn require(registry: &dyn Remote, digest: Digest) -> Result<()> {
    let whole = registry.has(&Area::Indexes.key(digest))?
        || registry
            .object(digest)?
            .is_some_and(|object| !object.is::<Tree>());
    if whole {
        Ok(())
    } else {
        Err(Error::missing(format!("object {digest}"), "this registry"))
    }
}

fn checked_index(registry: &dyn Remote, digest: Digest, bytes: &[u8]) -> Result<(Tree, Index)> {
    let tree: Tree = registry
        .object(digest)?
        .ok_or_else(|| Error::missing(format!("object {digest}"), "this registry"))?
        .decode()?;
    let index = Index::decode(bytes, digest)?;
    index.check(&tree)?;
    Ok((tree, index))
}

/// Makes the frames that an index leaves to the server, and returns the index that names them.
fn complete(server: &Server, key: &Key, draft: &[u8]) -> Result<Vec<u8>> {
    let digest = key.digest().expect("an index is named by a hash");
    let (tree, mut index) = checked_index(&*server.registry, digest, draft)?;
    make_frames(&*server.registry, &server.store, &tree, &mut index)?;
    Ok(index.encode())
}

fn accept(registry: &dyn Remote, key: &Key, bytes: Bytes) -> Result<()> {
    if key.area().is_log() {
        return accept_line(registry, key, &bytes);
    }
    let digest = key.digest().expect("only logs have other names");
    match key.area() {
        Area::Packs if Digest::of(&bytes) != digest => {
            return Err(Error::corrupt(key, "its bytes do not match its hash"));
        }
        Area::Objects => {
            for &link in Object::verify(digest, bytes.clone())?.links() {
                require(registry, link)?;
            }
        }
        Area::Indexes => {
            let (tree, index) = checked_index(registry, digest, &bytes)?;
            verify_frames(registry, &tree, &index, &Silent)?;
        }
        Area::Deltas => {
            let deltas = Deltas::decode(&bytes, digest)?;
            let packs = deltas.packs.iter().map(|&pack| Area::Packs.key(pack));
            for needed in packs.chain([Area::Objects.key(digest)]) {
                if !registry.has(&needed)? {
                    return Err(Error::missing(needed, "this registry"));
                }
            }
        }
        _ => {}
    }
    registry.put(key, bytes)
}

/// Appends a line to a log, if the object that it is about is here.
fn accept_line(registry: &dyn Remote, key: &Key, bytes: &[u8]) -> Result<()> {
    let invalid = || Error::Invalid(format!("that is not a line of {key}"));
    let line = str::from_utf8(bytes).map_err(|_| invalid())?;
    if line.contains(char::is_control) {
        return Err(invalid());
    }
    let subject = match key.area() {
        area if area.is_attachment() => key.digest(),
        _ => TagEntry::parse(line).map(|entry| entry.digest),
    };
    require(registry, subject.ok_or_else(invalid)?)?;
    registry.append(key, line)
}
