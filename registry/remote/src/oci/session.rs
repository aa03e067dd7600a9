//! Requests to one repository of an OCI registry, with the login and the pauses that it asks for.

use std::{
    fmt,
    io::Read,
    sync::Mutex,
    thread,
    time::{Duration, Instant, SystemTime},
};

use oci_spec::distribution::Reference;
use reqwest::{
    Method, StatusCode, Url,
    blocking::{Client, RequestBuilder, Response},
    header::{RETRY_AFTER, WWW_AUTHENTICATE},
    redirect::Policy,
};
use rockrun_base::{Error, Result};
use serde::{Deserialize, de::DeserializeOwned};

use crate::{
    Credentials, Login,
    http::{causes, client},
};

/// A request waits no longer than this in all for a registry that limits its rate.
const MAX_WAIT: Duration = Duration::from_secs(600);

/// The largest manifest, page of tags or token that is read.
const MAX_DOCUMENT: u64 = 64 << 20;

pub(super) struct Session {
    client: Client,
    pub repository: Reference,
    /// It ends in `/v2/NAME/`.
    base: Url,
    login: Option<Login>,
    proof: Mutex<Proof>,
    /// No request starts before this, on any thread.
    resume_at: Mutex<Instant>,
}

/// What goes with each request.
#[derive(Clone, Default)]
enum Proof {
    #[default]
    None,
    Password,
    Token(Token),
}

#[derive(Clone)]
struct Token {
    value: String,
    may_write: bool,
    issuer: Issuer,
}

/// Where tokens come from.
#[derive(Clone)]
struct Issuer {
    realm: String,
    service: String,
}

#[derive(Deserialize)]
struct Grant {
    token: Option<String>,
    access_token: Option<String>,
}

/// As with Docker, only loopback is spoken to in the clear.
fn may_be_plain(url: &Url) -> bool {
    url.host_str().is_some_and(crate::is_loopback)
}

/// `Retry-After` has a number of seconds, or a date.
fn retry_after(response: &Response) -> Option<Duration> {
    let value = response.headers().get(RETRY_AFTER)?.to_str().ok()?;
    if let Ok(seconds) = value.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let date = httpdate::parse_http_date(value).ok()?;
    Some(date.duration_since(SystemTime::now()).unwrap_or_default())
}

impl Session {
    pub fn new(location: &str, access: &Credentials) -> Result<Self> {
        let invalid = |why: &dyn fmt::Display| {
            Error::Invalid(format!("`{location}` is not an OCI reference: {why}"))
        };
        let repository: Reference = location.parse().map_err(|why| invalid(&why))?;
        let host = repository.resolve_registry();
        let address = format!("https://{host}/v2/{}/", repository.repository());
        let mut base = Url::parse(&address).map_err(|why| invalid(&why))?;
        if may_be_plain(&base) {
            base.set_scheme("http").expect("both are web schemes");
        }
        Ok(Self {
            client: client(Policy::default())?,
            base,
            login: access.login.and_then(|find| find(host)),
            repository,
            proof: Mutex::default(),
            resume_at: Mutex::new(Instant::now()),
        })
    }

    /// `path` is relative to the repository.
    pub fn url(&self, path: &str) -> Result<Url> {
        self.base
            .join(path)
            .map_err(|why| Error::corrupt(format!("an address that {self} gave"), why))
    }

    /// Returns `None` if there is no such thing. `complete` adds headers and a body.
    pub fn send(
        &self,
        method: Method,
        url: &Url,
        complete: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<Option<Response>> {
        // An upload may go to another host, which gets no credentials.
        let is_own = url.origin() == self.base.origin();
        let attempt = |proof: &Proof| {
            self.patiently(|| {
                let request = complete(self.client.request(method.clone(), url.clone()));
                match (proof, &self.login) {
                    (Proof::Token(token), _) if is_own => request.bearer_auth(&token.value),
                    (Proof::Password, Some(Login::Password(user, password))) if is_own => {
                        request.basic_auth(user, Some(password))
                    }
                    _ => request,
                }
            })
        };
        let is_write = !method.is_safe();
        let mut proof = self.proof.lock().unwrap().clone();
        // A registry may refuse a token for reading outright, and not ask for a better one.
        if let Proof::Token(token) = &proof
            && is_write
            && !token.may_write
        {
            proof = self.keep(Proof::Token(self.token(token.issuer.clone(), true)?));
        }
        let mut response = attempt(&proof)?;
        if response.status() == StatusCode::UNAUTHORIZED
            && response.url().origin() == self.base.origin()
        {
            response = attempt(&self.answer(&response, is_write)?)?;
        }
        match response.status() {
            StatusCode::NOT_FOUND => Ok(None),
            status if status.is_success() => Ok(Some(response)),
            _ => Err(self.failure(response)),
        }
    }

    /// Repeats a request for as long as the registry says to come back later.
    fn patiently(&self, request: impl Fn() -> RequestBuilder) -> Result<Response> {
        let began = Instant::now();
        let mut backoff = Duration::from_millis(250);
        loop {
            let resume_at = *self.resume_at.lock().unwrap();
            thread::sleep(resume_at.saturating_duration_since(Instant::now()));
            let response = request().send().map_err(|why| {
                Error::Unavailable(format!("cannot reach {self}: {}", causes(why)))
            })?;
            let pause = match (response.status(), retry_after(&response)) {
                (StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE, Some(pause)) => {
                    pause.max(backoff)
                }
                (StatusCode::TOO_MANY_REQUESTS, None) => backoff,
                _ => return Ok(response),
            };
            if began.elapsed().saturating_add(pause) > MAX_WAIT {
                return Err(Error::Refused(format!(
                    "{self} limits the rate of requests, and asks to wait {} s more",
                    pause.as_secs()
                )));
            }
            let mut resume_at = self.resume_at.lock().unwrap();
            *resume_at = (Instant::now() + pause).max(*resume_at);
            backoff = (2 * backoff).min(Duration::from_secs(30));
        }
    }

    /// Gets what a challenge asks for, and keeps it for later requests.
    fn answer(&self, refusal: &Response, is_write: bool) -> Result<Proof> {
        let headers = refusal.headers().get_all(WWW_AUTHENTICATE).iter();
        let bearer = headers
            .filter_map(|header| http_auth::parse_challenges(header.to_str().ok()?).ok())
            .flatten()
            .find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"));
        let proof = match bearer {
            Some(challenge) => {
                let parameter = |wanted: &str| {
                    let found = challenge
                        .params
                        .iter()
                        .find(|(name, _)| name.eq_ignore_ascii_case(wanted));
                    found
                        .map(|(_, value)| value.to_unescaped())
                        .unwrap_or_default()
                };
                let issuer = Issuer {
                    realm: parameter("realm"),
                    service: parameter("service"),
                };
                Proof::Token(self.token(issuer, is_write)?)
            }
            None => Proof::Password,
        };
        Ok(self.keep(proof))
    }

    fn keep(&self, proof: Proof) -> Proof {
        *self.proof.lock().unwrap() = proof.clone();
        proof
    }

    fn token(&self, issuer: Issuer, may_write: bool) -> Result<Token> {
        let realm = self.url(&issuer.realm)?;
        if realm.scheme() != "https" && !may_be_plain(&self.base) {
            return Err(Error::Refused(format!(
                "{self} asks for a login without HTTPS"
            )));
        }
        let actions = if may_write { "pull,push" } else { "pull" };
        let scope = format!("repository:{}:{actions}", self.repository.repository());
        let wish = [("service", issuer.service.as_str()), ("scope", &scope)];
        let response = self.patiently(|| match &self.login {
            Some(Login::IdentityToken(token)) => {
                let grant = [
                    ("grant_type", "refresh_token"),
                    ("refresh_token", token),
                    ("client_id", "rockrun"),
                ];
                self.client
                    .post(realm.clone())
                    .form(&[&grant[..], &wish].concat())
            }
            Some(Login::Password(user, password)) => self
                .client
                .get(realm.clone())
                .query(&wish)
                .basic_auth(user, Some(password)),
            None => self.client.get(realm.clone()).query(&wish),
        })?;
        if !response.status().is_success() {
            return Err(self.failure(response));
        }
        let grant: Grant = self.parse(&self.body(response)?, "a token")?;
        match grant.token.or(grant.access_token) {
            Some(value) => Ok(Token {
                value,
                may_write,
                issuer,
            }),
            None => Err(Error::Refused(format!("{self} gave no token"))),
        }
    }

    fn failure(&self, response: Response) -> Error {
        let status = response.status();
        let body = self.body(response).unwrap_or_default();
        let body: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
        let detail = body["errors"][0]["message"].as_str().unwrap_or_default();
        let said = format!("{status} {}", detail.escape_debug());
        let said = said.trim_end();
        match status.as_u16() {
            401 | 403 => Error::Refused(format!("{self} refuses: {said}; `docker login` may help")),
            408 | 500.. => Error::Unavailable(format!("{self} answered {said}")),
            _ => Error::Refused(format!("{self} answered {said}")),
        }
    }

    pub fn broken(&self, why: std::io::Error) -> Error {
        Error::Unavailable(format!("a transfer from {self} broke off: {why}"))
    }

    pub fn body(&self, response: Response) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let read = response.take(MAX_DOCUMENT).read_to_end(&mut bytes);
        read.map_err(|why| self.broken(why))?;
        Ok(bytes)
    }

    pub fn parse<T: DeserializeOwned>(&self, json: &[u8], what: &str) -> Result<T> {
        serde_json::from_slice(json)
            .map_err(|why| Error::corrupt(format!("{what} from {self}"), why))
    }
}

impl fmt::Display for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "oci://{}/{}",
            self.repository.registry(),
            self.repository.repository()
        )
    }
}
