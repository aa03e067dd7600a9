//! Who may read and write.

use base64::{Engine, prelude::BASE64_STANDARD};
use bstr::ByteSlice;
use hyper::{Request, StatusCode, header, http::uri::Authority};

use super::Refusal;
use crate::remote::Credentials;

pub struct Rules {
    pub access: Credentials,
    /// Anyone may read.
    pub public: bool,
    /// The server listens on loopback alone.
    pub loopback: bool,
}

/// A bearer token, or the password that a browser asked its user for.
fn presented<B>(request: &Request<B>) -> Option<Vec<u8>> {
    let (scheme, value) = request
        .headers()
        .get(header::AUTHORIZATION)?
        .as_bytes()
        .split_once_str(" ")?;
    if scheme.eq_ignore_ascii_case(b"basic") {
        return Some(
            BASE64_STANDARD
                .decode(value)
                .ok()?
                .split_once_str(":")?
                .1
                .to_vec(),
        );
    }
    if scheme.eq_ignore_ascii_case(b"bearer") {
        Some(value.to_vec())
    } else {
        None
    }
}

/// False when a proxy, or a web page whose name has been pointed at loopback, made the request.
fn addressed_locally<B>(request: &Request<B>) -> bool {
    let authority = request
        .headers()
        .get(header::HOST)
        .and_then(|host| Authority::try_from(host.as_bytes()).ok());
    authority.is_none_or(|authority| crate::remote::is_loopback(authority.host()))
}

impl Rules {
    pub(super) fn admit<B>(&self, request: &Request<B>) -> Result<(), Refusal> {
        // Comparing BLAKE3 hashes takes constant time.
        let presented = presented(request).map(|token| blake3::hash(&token));
        let holds = |token: &Option<String>| {
            token
                .as_ref()
                .is_some_and(|token| presented == Some(blake3::hash(token.as_bytes())))
        };
        let Credentials {
            token, read_token, ..
        } = &self.access;
        if holds(token) {
            return Ok(());
        }
        let advice = if request.method().is_safe() {
            let is_local = self.loopback && read_token.is_none() && addressed_locally(request);
            if self.public || is_local || holds(read_token) {
                return Ok(());
            }
            "reading needs a token; set ROCKRUN_READ_TOKEN"
        } else if token.is_none() {
            let why = "this server takes no writes; start it with ROCKRUN_TOKEN set";
            return Err(Refusal(StatusCode::FORBIDDEN, why.into()));
        } else {
            "writing needs the server's token; set ROCKRUN_TOKEN"
        };
        if presented.is_some() && !holds(read_token) {
            let why =
                "this server does not know that token; check ROCKRUN_TOKEN and ROCKRUN_READ_TOKEN";
            return Err(Refusal(StatusCode::UNAUTHORIZED, why.into()));
        }
        Err(Refusal(StatusCode::UNAUTHORIZED, advice.into()))
    }
}
