//! `rockrun serve`, or any static web server in front of a folder registry.

use std::{
    error::Error as _,
    fmt,
    io::{self, Read},
    ops::Range,
    sync::OnceLock,
    time::{Duration, UNIX_EPOCH},
};

use bytes::Bytes;
use reqwest::{
    Method, StatusCode, Url,
    blocking::{Client, RequestBuilder, Response},
    header::{CONTENT_LENGTH, CONTENT_TYPE, LOCATION, RANGE},
    redirect::Policy,
};
use rockrun_base::{Error, Result, codec::MAX_BYTES};

use super::{Credentials, Item, Remote, STALL, UPLOAD, oversized};
use crate::{Area, Key};

/// The media type of a listing, which tells `rockrun serve` from other servers.
pub const LISTING: &str = "text/x-rockrun-listing";

const MAX_REDIRECTS: usize = 10;

pub struct Http {
    client: Client,
    /// It follows no redirect by itself, since that can turn a write into a read that succeeds.
    writer: OnceLock<Client>,
    base: Url,
    access: Credentials,
}

pub(super) fn client(redirects: Policy) -> Result<Client> {
    let client = Client::builder()
        .user_agent("rockrun")
        .redirect(redirects)
        .timeout(STALL)
        .build();
    client.map_err(|why| Error::Refused(format!("cannot set up HTTP: {}", causes(why))))
}

/// Starts to download any file. No token goes with the request.
pub fn download(url: &str) -> Result<impl Read + use<>> {
    let response = client(Policy::default())?
        .get(url)
        .send()
        .and_then(Response::error_for_status);
    let name = url
        .split(['?', '#'])
        .next()
        .and_then(|path| path.rsplit('/').next())
        .unwrap_or_default();
    response.map_err(|why| Error::Unavailable(format!("cannot download {name}: {}", causes(why))))
}

impl Http {
    pub fn new(address: &str, access: &Credentials) -> Result<Self> {
        let invalid = |why| Error::Invalid(format!("the registry's address is not a URL: {why}"));
        let base = Url::parse(&format!("{}/", address.trim_end_matches('/'))).map_err(invalid)?;
        Ok(Self {
            client: client(Policy::default())?,
            writer: OnceLock::new(),
            base,
            access: access.clone(),
        })
    }

    /// Starts a request that reads. The client drops the token if a redirect leads to another host.
    fn request(&self, method: Method, path: impl fmt::Display) -> RequestBuilder {
        let Credentials {
            token, read_token, ..
        } = &self.access;
        let token = read_token.as_ref().or(token.as_ref());
        let request = self.client.request(method, format!("{}{path}", self.base));
        match token {
            Some(token) => request.bearer_auth(token),
            None => request,
        }
    }

    /// Returns `None` if the answer is 404.
    fn send(&self, request: RequestBuilder, what: impl fmt::Display) -> Result<Option<Response>> {
        self.check_status(self.reach(request)?, what)
    }

    fn reach(&self, request: RequestBuilder) -> Result<Response> {
        request
            .send()
            .map_err(|why| Error::Unavailable(format!("cannot reach {self}: {}", causes(why))))
    }

    fn check_status(
        &self,
        response: Response,
        what: impl fmt::Display,
    ) -> Result<Option<Response>> {
        let status = response.status();
        if status.is_success() || status == StatusCode::RANGE_NOT_SATISFIABLE {
            return Ok(Some(response));
        }
        if status == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        let mut message = format!("{self} answered {status} for {what}");
        if response
            .headers()
            .get(CONTENT_TYPE)
            .is_some_and(|kind| kind.as_bytes().starts_with(b"text/plain"))
        {
            let detail = self.body(response, 500, &what).unwrap_or_default();
            message += &format!(
                ": {}",
                String::from_utf8_lossy(&detail)
                    .trim()
                    .replace(char::is_control, " ")
            );
        }
        Err(match status.as_u16() {
            400 => Error::Rejected(message),
            409 => Error::missing(format!("what {what} refers to"), self),
            408 | 429 | 500 | 502..=504 => Error::Unavailable(message),
            _ => Error::Refused(message),
        })
    }

    fn body(&self, response: Response, limit: u64, what: impl fmt::Display) -> Result<Bytes> {
        let mut bytes =
            Vec::with_capacity(response.content_length().unwrap_or(0).min(limit) as usize);
        response
            .take(limit)
            .read_to_end(&mut bytes)
            .map_err(|why| self.broken(what, &why))?;
        Ok(bytes.into())
    }

    fn broken(&self, what: impl fmt::Display, why: &io::Error) -> Error {
        Error::Unavailable(format!(
            "the transfer of {what} from {self} broke off: {why}"
        ))
    }

    /// Asks in two ways, since a server may know neither lengths nor ranges.
    fn is_longer(&self, key: &Key, len: u64) -> Result<bool> {
        Ok(self.size(key)?.unwrap_or(0) > len || !self.get_range(key, len..len + 1)?.is_empty())
    }

    /// Follows redirects with the same method and body.
    fn write(&self, method: Method, key: &Key, bytes: Bytes) -> Result<()> {
        let writer = match self.writer.get() {
            Some(writer) => writer,
            None => {
                let new = client(Policy::none())?;
                self.writer.get_or_init(|| new)
            }
        };
        let mut url = self
            .base
            .join(&key.to_string())
            .expect("a key is a plain path");
        for _ in 0..MAX_REDIRECTS {
            let mut request = writer
                .request(method.clone(), url.clone())
                .timeout(UPLOAD)
                .body(bytes.clone());
            if let Some(token) = &self.access.token
                && self.may_have_token(&url)
            {
                request = request.bearer_auth(token);
            }
            let response = self.reach(request)?;
            match redirect_of(&response) {
                Some(target) => url = target,
                None if self.check_status(response, key)?.is_some() => return Ok(()),
                None => return Err(Error::Refused(format!("{self} takes no writes"))),
            }
        }
        Err(Error::Refused(format!(
            "{self} redirects {key} more than {MAX_REDIRECTS} times"
        )))
    }

    /// Whether `url` is at the registry's own server, or at that host's usual port for HTTPS.
    fn may_have_token(&self, url: &Url) -> bool {
        let is_upgrade =
            url.scheme() == "https" && url.port().is_none() && self.base.port().is_none();
        url.origin() == self.base.origin() || (is_upgrade && url.host() == self.base.host())
    }
}

/// An error with its causes, and without the URL, which may hold a password or a signature.
pub(super) fn causes(error: reqwest::Error) -> String {
    let error = error.without_url();
    let chain = std::iter::successors(error.source(), |&cause| cause.source());
    chain
        .last()
        .map_or_else(|| error.to_string(), ToString::to_string)
}

/// Where a response says to repeat its request.
fn redirect_of(response: &Response) -> Option<Url> {
    if !matches!(response.status().as_u16(), 301 | 302 | 307 | 308) {
        return None;
    }
    response
        .url()
        .join(response.headers().get(LOCATION)?.to_str().ok()?)
        .ok()
}

impl fmt::Display for Http {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}{}",
            self.base.origin().ascii_serialization(),
            self.base.path().trim_end_matches('/')
        )
    }
}

impl Remote for Http {
    fn checks_uploads(&self) -> bool {
        true
    }

    fn get(&self, key: &Key) -> Result<Option<Bytes>> {
        let Some(response) = self.send(self.request(Method::GET, key), key)? else {
            return Ok(None);
        };
        if response
            .content_length()
            .is_some_and(|len| len > MAX_BYTES as u64)
        {
            return Err(oversized(key));
        }
        let states_length =
            response.status() == StatusCode::OK && response.content_length().is_some();
        let bytes = self.body(response, MAX_BYTES as u64 + 1, key)?;
        if bytes.len() > MAX_BYTES {
            return Err(oversized(key));
        }
        // All else has a hash or a checksum. A log that ends early reads like an older one.
        if key.area().is_log() && !states_length && self.is_longer(key, bytes.len() as u64)? {
            return Err(self.broken(key, &io::ErrorKind::UnexpectedEof.into()));
        }
        Ok(Some(bytes))
    }

    fn get_range(&self, key: &Key, range: Range<u64>) -> Result<Bytes> {
        let request = self
            .request(Method::GET, key)
            .header(RANGE, format!("bytes={}-{}", range.start, range.end - 1));
        let mut response = self
            .send(request, key)?
            .ok_or_else(|| Error::missing(key, self))?;
        if response.status() == StatusCode::RANGE_NOT_SATISFIABLE {
            return Ok(Bytes::new());
        }
        skip_to(range.start, &mut response).map_err(|why| self.broken(key, &why))?;
        self.body(response, range.end - range.start, key)
    }

    fn size(&self, key: &Key) -> Result<Option<u64>> {
        let length = |response: Response| {
            response
                .headers()
                .get(CONTENT_LENGTH)?
                .to_str()
                .ok()?
                .parse()
                .ok()
        };
        Ok(self
            .send(self.request(Method::HEAD, key), key)?
            .map(|response| length(response).unwrap_or(0)))
    }

    fn put(&self, key: &Key, bytes: Bytes) -> Result<()> {
        self.write(Method::PUT, key, bytes)
    }

    fn complete_index(&self, key: &Key, draft: Bytes) -> Result<()> {
        self.write(Method::POST, key, draft)
    }

    fn append(&self, key: &Key, line: &str) -> Result<()> {
        self.write(Method::POST, key, Bytes::copy_from_slice(line.as_bytes()))
    }

    fn list(&self, area: Area, prefix: &str) -> Result<Vec<Item>> {
        let request = self.request(Method::GET, format!("{}/?{prefix}", area.name()));
        let is_listing = |response: &Response| {
            response
                .headers()
                .get(CONTENT_TYPE)
                .is_some_and(|kind| kind == LISTING)
        };
        let response = match self.send(request, "a listing") {
            Ok(Some(response)) if is_listing(&response) => response,
            Ok(_) => {
                return Err(Error::Refused(format!(
                    "{self} cannot list; give a whole hash or a tag"
                )));
            }
            // A static server may forbid reading its folders.
            Err(Error::Refused(why)) => {
                return Err(Error::Refused(format!(
                    "{why}; if it cannot list, give a whole hash or a tag"
                )));
            }
            Err(error) => return Err(error),
        };
        let body = self.body(response, MAX_BYTES as u64, "a listing")?;
        Ok(String::from_utf8_lossy(&body)
            .lines()
            .filter_map(|line| parse_listed(area, line))
            .collect())
    }
}

/// Parses a line of a listing, which is `NAME SIZE TIME`.
fn parse_listed(area: Area, line: &str) -> Option<Item> {
    let mut fields = line.split(' ');
    let key = area.checked(fields.next()?)?;
    let size = fields.next()?.parse().ok()?;
    let seconds = fields.next()?.parse().ok()?;
    let modified = UNIX_EPOCH.checked_add(Duration::from_secs(seconds))?;
    Some(Item {
        key,
        size,
        modified,
    })
}

/// Reads up to the start of the range that was asked for, if the server has sent the whole item.
pub(crate) fn skip_to(start: u64, response: &mut Response) -> io::Result<()> {
    if response.status() != StatusCode::PARTIAL_CONTENT {
        io::copy(&mut response.take(start), &mut io::sink())?;
    }
    Ok(())
}

/// Whether the host of a URL is this machine.
pub fn is_loopback(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<std::net::IpAddr>();
    host == "localhost" || address.is_ok_and(|address| address.is_loopback())
}
