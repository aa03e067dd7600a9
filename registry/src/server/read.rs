//! Downloads, listings and pages.

use std::{fmt::Write, ops::Range, sync::Arc, time::UNIX_EPOCH};

use bytes::Bytes;
use futures_util::stream;
use http_body_util::{BodyExt, StreamBody, combinators::BoxBody};
use hyper::{
    Method, Request, StatusCode,
    body::{Frame, Incoming},
    header::{self, HeaderValue},
};

use super::{PageRequest, Refusal, Response, Shared, not_found, respond};
use crate::{Area, Error, Key, remote::LISTING};

const PIECE: u64 = 1 << 20;

const BINARY: &str = "application/octet-stream";

/// The single range that a request asks for. Any other form is answered with the whole item.
fn requested(request: &Request<Incoming>, size: u64) -> Option<Range<u64>> {
    let (first, last) = request
        .headers()
        .get(header::RANGE)?
        .to_str()
        .ok()?
        .strip_prefix("bytes=")?
        .split_once('-')?;
    let end = if last.is_empty() {
        size
    } else {
        last.parse::<u64>().ok()?.saturating_add(1).min(size)
    };
    Some(first.parse().ok()?..end)
}

impl Shared {
    pub(super) async fn item(
        self: Arc<Self>,
        key: Key,
        request: &Request<Incoming>,
    ) -> Result<Response, Refusal> {
        let wanted = key.clone();
        let is_get = request.method() == Method::GET;
        if is_get && !matches!(key.area(), Area::Packs | Area::Objects) {
            // Other items can be replaced at any time, so each is read in one piece.
            let bytes = self
                .blocking(move |server| server.registry.get(&wanted))
                .await?;
            return Ok(respond(BINARY, bytes.ok_or_else(not_found)?));
        }
        let mapped = if is_get {
            self.server.registry.map(&key)
        } else {
            None
        };
        let size = match &mapped {
            Some(bytes) => bytes.len() as u64,
            None => self
                .blocking(move |server| server.registry.size(&wanted))
                .await?
                .ok_or_else(not_found)?,
        };
        let mut response = respond(BINARY, "");
        let range = match requested(request, size) {
            None => 0..size,
            Some(range) if range.is_empty() => {
                return Err(Refusal(
                    StatusCode::RANGE_NOT_SATISFIABLE,
                    "no such bytes".into(),
                ));
            }
            Some(range) => {
                let shown = format!("bytes {}-{}/{size}", range.start, range.end - 1);
                response.headers_mut().insert(
                    header::CONTENT_RANGE,
                    shown.try_into().expect("plain ASCII"),
                );
                *response.status_mut() = StatusCode::PARTIAL_CONTENT;
                range
            }
        };
        response
            .headers_mut()
            .insert(header::CONTENT_LENGTH, (range.end - range.start).into());
        response
            .headers_mut()
            .insert(header::ACCEPT_RANGES, HeaderValue::from_static("bytes"));
        if let Some(bytes) = mapped {
            *response.body_mut() = respond(
                BINARY,
                bytes.slice(range.start as usize..range.end as usize),
            )
            .into_body();
        } else if is_get {
            *response.body_mut() = self.stream_item(key, range);
        }
        Ok(response)
    }

    /// Reads one piece at a time, as the client takes them, which bounds the memory of a download.
    fn stream_item(self: Arc<Self>, key: Key, range: Range<u64>) -> BoxBody<Bytes, Error> {
        let pieces = stream::try_unfold(range, move |range| {
            let shared = self.clone();
            let key = key.clone();
            async move {
                if range.is_empty() {
                    return Ok(None);
                }
                let piece = range.start..range.end.min(range.start + PIECE);
                let rest = piece.end..range.end;
                let bytes = shared
                    .blocking(move |server| server.registry.get_range(&key, piece))
                    .await?;
                Ok(Some((Frame::data(bytes), rest)))
            }
        });
        StreamBody::new(pieces).boxed()
    }

    pub(super) async fn list(
        self: Arc<Self>,
        area: Area,
        prefix: String,
    ) -> Result<Response, Refusal> {
        let mut lines = String::new();
        for item in self
            .blocking(move |server| server.registry.list(area, &prefix))
            .await?
        {
            let time = item
                .modified
                .duration_since(UNIX_EPOCH)
                .unwrap_or_default()
                .as_secs();
            let _ = writeln!(lines, "{} {} {time}", item.key.name(), item.size);
        }
        Ok(respond(LISTING, lines))
    }

    pub(super) async fn page(
        self: Arc<Self>,
        path: String,
        request: &Request<Incoming>,
    ) -> Result<Response, Refusal> {
        let scheme = if self.server.tls.is_some() {
            "https"
        } else {
            "http"
        };
        let host = request.headers().get(header::HOST);
        let host = host.and_then(|host| host.to_str().ok());
        let request = PageRequest {
            path,
            query: request.uri().query().unwrap_or_default().into(),
            origin: format!("{scheme}://{}", host.unwrap_or("localhost")),
        };
        let page = self
            .blocking(move |server| Ok((server.pages)(&request)))
            .await?;
        let mut response = respond(page.content_type, page.body);
        *response.status_mut() =
            StatusCode::from_u16(page.status).expect("pages know HTTP's codes");
        Ok(response)
    }
}
