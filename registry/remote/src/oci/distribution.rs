//! Manifests, blobs and tags, as the OCI distribution specification has them.

use std::{collections::BTreeSet, io::Read, ops::Range};

use bytes::Bytes;
use reqwest::{
    Method, Url,
    blocking::Response,
    header::{ACCEPT, CONTENT_LENGTH, CONTENT_TYPE, LINK, LOCATION, RANGE},
};
use rockrun_base::{Error, Result};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use super::session::Session;
use crate::{UPLOAD, http::skip_to};

pub(super) const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

const TAGS_PER_PAGE: usize = 1_000;

const MANIFEST_TYPES: [&str; 4] = [
    MANIFEST,
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
];

#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    pub media_type: String,
    pub digest: String,
    pub size: u64,
    #[serde(skip_serializing)]
    pub(super) platform: Option<Platform>,
}

#[derive(Clone, Deserialize)]
pub(super) struct Platform {
    pub os: String,
    pub architecture: String,
}

/// An image's manifest, or an index with one for each platform.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Manifest {
    pub config: Option<Descriptor>,
    pub layers: Vec<Descriptor>,
    pub manifests: Vec<Descriptor>,
}

#[derive(Deserialize)]
struct TagPage {
    tags: Option<Vec<String>>,
}

pub(super) fn digest_name(hash: Sha256) -> String {
    let hex: String = hash
        .finalize()
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect();
    format!("sha256:{hex}")
}

impl Descriptor {
    pub(super) fn of(media_type: &str, bytes: &[u8]) -> Self {
        Self {
            media_type: media_type.into(),
            digest: digest_name(Sha256::new_with_prefix(bytes)),
            size: bytes.len() as u64,
            platform: None,
        }
    }
}

/// The target of a `Link: <URL>; rel="next"` header.
fn next_page(response: &Response) -> Option<Url> {
    let headers = response.headers().get_all(LINK).iter();
    let links = headers
        .filter_map(|header| header.to_str().ok())
        .flat_map(|header| header.split('<'));
    for (target, parameters) in links.filter_map(|link| link.split_once('>')) {
        let is_next = |parameter: &str| parameter.replace(['"', ' '], "") == "rel=next";
        if parameters.split([';', ',']).any(is_next) {
            return response.url().join(target).ok();
        }
    }
    None
}

impl Session {
    /// A manifest by tag or digest, with its digest.
    pub fn manifest(&self, name: &str) -> Result<Option<(Manifest, String)>> {
        let url = self.url(&format!("manifests/{name}"))?;
        let accepted = MANIFEST_TYPES.join(", ");
        let Some(response) = self.send(Method::GET, &url, |request| {
            request.header(ACCEPT, &accepted)
        })?
        else {
            return Ok(None);
        };
        let bytes = self.body(response)?;
        let digest = digest_name(Sha256::new_with_prefix(&bytes));
        if name.contains(':') && name != digest {
            let what = format!("the manifest {name} in {self}");
            return Err(Error::corrupt(what, "its bytes do not match its digest"));
        }
        Ok(Some((self.parse(&bytes, "a manifest")?, digest)))
    }

    pub fn put_manifest(&self, tag: &str, json: &str) -> Result<()> {
        let url = self.url(&format!("manifests/{tag}"))?;
        let sent = self.send(Method::PUT, &url, |request| {
            request.header(CONTENT_TYPE, MANIFEST).body(json.to_owned())
        })?;
        self.arrived(sent).map(drop)
    }

    fn arrived(&self, response: Option<Response>) -> Result<Response> {
        response.ok_or_else(|| Error::Unavailable(format!("{self} lost an upload")))
    }

    fn blob_url(&self, blob: &Descriptor) -> Result<Url> {
        self.url(&format!("blobs/{}", blob.digest))
    }

    pub fn open_blob(&self, blob: &Descriptor) -> Result<Response> {
        self.send(Method::GET, &self.blob_url(blob)?, |request| request)?
            .ok_or_else(|| Error::missing(format!("the blob {}", blob.digest), self))
    }

    /// A range of a blob, or less if the blob ends sooner.
    pub fn read_blob(&self, blob: &Descriptor, range: Range<u64>) -> Result<Option<Bytes>> {
        let len = range.end.min(blob.size).saturating_sub(range.start);
        if len == 0 {
            return Ok(Some(Bytes::new()));
        }
        let wanted = format!("bytes={}-{}", range.start, range.start + len - 1);
        let found = self.send(Method::GET, &self.blob_url(blob)?, |request| {
            request.header(RANGE, &wanted)
        })?;
        let Some(mut response) = found else {
            return Ok(None);
        };
        skip_to(range.start, &mut response).map_err(|why| self.broken(why))?;
        let mut bytes = Vec::with_capacity(len as usize);
        response
            .take(len)
            .read_to_end(&mut bytes)
            .map_err(|why| self.broken(why))?;
        Ok(Some(bytes.into()))
    }

    pub fn put_blob(&self, blob: &Descriptor, bytes: Bytes) -> Result<()> {
        // Some registries refuse to say, for a repository that does not exist yet.
        if let Ok(Some(_)) = self.send(Method::HEAD, &self.blob_url(blob)?, |request| request) {
            return Ok(());
        }
        let opened = self.send(Method::POST, &self.url("blobs/uploads/")?, |request| {
            request.header(CONTENT_LENGTH, 0)
        })?;
        let opened = self.arrived(opened)?;
        let location = opened
            .headers()
            .get(LOCATION)
            .and_then(|location| location.to_str().ok());
        let Some(mut url) = location.and_then(|location| opened.url().join(location).ok()) else {
            return Err(Error::Refused(format!(
                "{self} does not say where an upload goes"
            )));
        };
        url.query_pairs_mut().append_pair("digest", &blob.digest);
        let sent = self.send(Method::PUT, &url, |request| {
            request
                .header(CONTENT_TYPE, "application/octet-stream")
                .timeout(UPLOAD)
                .body(bytes.clone())
        })?;
        self.arrived(sent).map(drop)
    }

    /// The repository's tags, in order.
    pub fn tags(&self) -> Result<BTreeSet<String>> {
        let mut all = BTreeSet::new();
        let mut seen = BTreeSet::new();
        let first_page = self.url(&format!("tags/list?n={TAGS_PER_PAGE}"))?;
        let mut url = first_page.clone();
        while seen.insert(url.clone()) {
            let Some(response) = self.send(Method::GET, &url, |request| request)? else {
                if seen.len() == 1 {
                    return Ok(all);
                }
                break;
            };
            let next = next_page(&response);
            let page: TagPage = self.parse(&self.body(response)?, "a list of tags")?;
            let tags = page.tags.unwrap_or_default();
            let last = tags.last().cloned();
            let known = all.len();
            all.extend(tags);
            match (next, last) {
                (Some(next), _) => url = next,
                // Before version 1.1 of the specification, only a short page marked the end.
                (None, Some(last)) if all.len() - known == TAGS_PER_PAGE => {
                    url = first_page.clone();
                    url.query_pairs_mut().append_pair("last", &last);
                }
                _ => return Ok(all),
            }
        }
        // With a part of the list, a tag could seem to name an older bundle.
        Err(Error::Unavailable(format!(
            "{self} does not give all of its tags"
        )))
    }
}
