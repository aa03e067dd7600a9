//! Serves a registry over HTTP. `docs/registry.md` lists the routes.

mod access;
mod derive;
mod read;
mod write;

use std::{convert::Infallible, net::TcpListener, path::Path, sync::Arc, time::Duration};

use bytes::Bytes;
use http_body_util::{BodyExt, Full, combinators::BoxBody};
use hyper::{
    Method, Request, StatusCode,
    body::Incoming,
    header::{self, HeaderValue},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::sync::Semaphore;
use tokio_rustls::rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

pub use self::access::Rules;
use crate::{Area, Error, IoResultExt, Result, Store, remote::Remote};

/// Connections served at once; others wait in the listener's queue.
const CONNECTIONS: usize = 4096;

const HANDSHAKE: Duration = Duration::from_secs(20);

/// Answers every read that is not of the registry's own items.
pub type Pages = Box<dyn Fn(&PageRequest) -> Page + Send + Sync>;

pub struct PageRequest {
    /// Without the first slash.
    pub path: String,
    pub query: String,
    /// The server's URL, as the client named it.
    pub origin: String,
}

pub struct Page {
    /// The HTTP status.
    pub status: u16,
    pub content_type: &'static str,
    pub body: Bytes,
}

pub struct Server {
    pub registry: Arc<dyn Remote>,
    /// Where files are rebuilt from deltas.
    pub store: Arc<Store>,
    pub rules: Rules,
    pub pages: Pages,
    pub tls: Option<Tls>,
}

#[derive(Clone)]
pub struct Tls(tokio_rustls::TlsAcceptor);

impl Tls {
    /// From a certificate chain and its key, both in PEM.
    pub fn read(chain: &Path, key: &Path) -> Result<Self> {
        let invalid = |path: &Path, why: &dyn std::fmt::Display| {
            Error::Invalid(format!("cannot use {}: {why}", path.display()))
        };
        let certificates = CertificateDer::pem_file_iter(chain)
            .and_then(Iterator::collect)
            .map_err(|why| invalid(chain, &why))?;
        let key = PrivateKeyDer::from_pem_file(key).map_err(|why| invalid(key, &why))?;
        let builder = ServerConfig::builder_with_provider(
            tokio_rustls::rustls::crypto::aws_lc_rs::default_provider().into(),
        );
        let config = builder
            .with_safe_default_protocol_versions()
            .and_then(|builder| {
                builder
                    .with_no_client_auth()
                    .with_single_cert(certificates, key)
            })
            .map_err(|why| invalid(chain, &why))?;
        Ok(Self(Arc::new(config).into()))
    }
}

struct Shared {
    server: Server,
    /// Bytes of uploads held in memory.
    upload_room: Semaphore,
}

type Response = hyper::Response<BoxBody<Bytes, Error>>;

/// A request that is answered with an error.
struct Refusal(StatusCode, String);

impl Refusal {
    fn into_response(self) -> Response {
        let Self(status, why) = self;
        let mut response = respond("text/plain; charset=utf-8", why + "\n");
        *response.status_mut() = status;
        if status == StatusCode::UNAUTHORIZED {
            let challenge = HeaderValue::from_static("Basic realm=\"rockrun\"");
            response
                .headers_mut()
                .insert(header::WWW_AUTHENTICATE, challenge);
        }
        response
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let status = match &error {
            Error::Invalid(_) | Error::Corrupt { .. } | Error::TooNew { .. } => {
                StatusCode::BAD_REQUEST
            }
            Error::Missing { .. } => StatusCode::CONFLICT,
            Error::Unavailable(_) | Error::Refused(_) | Error::Rejected(_) => {
                StatusCode::BAD_GATEWAY
            }
            Error::Io { cause, .. } if cause.kind() == std::io::ErrorKind::StorageFull => {
                StatusCode::INSUFFICIENT_STORAGE
            }
            Error::Io { .. } => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self(status, error.to_string())
    }
}

fn not_found() -> Refusal {
    Refusal(StatusCode::NOT_FOUND, "not found".into())
}

fn respond(kind: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(
        Full::new(body.into())
            .map_err(|never| match never {})
            .boxed(),
    );
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}

impl Server {
    /// Serves until the process ends.
    pub fn run(self, listener: TcpListener) -> Result<Infallible> {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .enable_all()
            .max_blocking_threads(64)
            .build();
        let shared = Arc::new(Shared {
            server: self,
            upload_room: Semaphore::new(write::UPLOAD_ROOM),
        });
        runtime
            .doing(|| "start the server")?
            .block_on(shared.listen(listener))
    }
}

impl Shared {
    async fn listen(self: Arc<Self>, listener: TcpListener) -> Result<Infallible> {
        listener.set_nonblocking(true).doing(|| "listen")?;
        let listener = tokio::net::TcpListener::from_std(listener).doing(|| "listen")?;
        let connections = Arc::new(Semaphore::new(CONNECTIONS));
        loop {
            let permit = connections.clone().acquire_owned().await;
            let Ok((stream, _)) = listener.accept().await else {
                // The process is most likely out of descriptors, until some connection ends.
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            let shared = self.clone();
            tokio::spawn(async move {
                let _held_until_closed = permit;
                shared.serve_connection(stream).await;
            });
        }
    }

    async fn serve_connection(self: Arc<Self>, stream: tokio::net::TcpStream) {
        let _ = stream.set_nodelay(true);
        let Some(Tls(acceptor)) = self.server.tls.clone() else {
            return self.serve_http(stream).await;
        };
        if let Ok(Ok(stream)) = tokio::time::timeout(HANDSHAKE, acceptor.accept(stream)).await {
            self.serve_http(stream).await;
        }
    }

    async fn serve_http(
        self: Arc<Self>,
        stream: impl tokio::io::AsyncRead + tokio::io::AsyncWrite + Unpin,
    ) {
        let service =
            service_fn(|request| async { Ok::<_, Infallible>(self.clone().answer(request).await) });
        // A connection that breaks is the client's to retry.
        let _ = http1::Builder::new()
            .timer(TokioTimer::new())
            .serve_connection(TokioIo::new(stream), service)
            .await;
    }

    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Response {
        let mut response = self
            .route(request)
            .await
            .unwrap_or_else(Refusal::into_response);
        response.headers_mut().insert(
            header::X_CONTENT_TYPE_OPTIONS,
            HeaderValue::from_static("nosniff"),
        );
        response
    }

    async fn route(self: Arc<Self>, request: Request<Incoming>) -> Result<Response, Refusal> {
        self.server.rules.admit(&request)?;
        let path = request.uri().path().trim_start_matches('/').to_owned();
        let stored = path
            .split_once('/')
            .and_then(|(area, name)| Some((Area::parse(area)?, name)));
        let key = || {
            stored
                .and_then(|(area, name)| area.checked(name))
                .ok_or_else(not_found)
        };
        match (request.method().clone(), stored) {
            (Method::GET, Some((area, ""))) => {
                self.list(area, request.uri().query().unwrap_or("").to_owned())
                    .await
            }
            (Method::GET | Method::HEAD, Some(_)) => self.item(key()?, &request).await,
            (Method::GET | Method::HEAD, None) => self.page(path, &request).await,
            (Method::PUT, Some((area, _))) if !area.is_log() => self.upload(key()?, request).await,
            (Method::POST, Some((area, _))) if area.is_log() || area == Area::Indexes => {
                self.upload(key()?, request).await
            }
            _ => Err(Refusal(
                StatusCode::METHOD_NOT_ALLOWED,
                "that method does not apply here".into(),
            )),
        }
    }

    /// Runs storage work off the network threads.
    async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Server) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let shared = self.clone();
        let done = tokio::task::spawn_blocking(move || work(&shared.server)).await;
        done.map_err(|why| Error::Unavailable(why.to_string()))?
    }
}
