//! `rockrun serve`.

use std::{net::TcpListener, path::PathBuf, sync::Arc, thread};

use clap::Args;
use rockrun_registry::{
    IoResultExt, Store,
    remote::{self, Remote},
    server::{Rules, Server, Tls},
};
use rockrun_report::Site;
use rockrun_runner::{Error, Result};

use crate::{environment, exit::Exit, terminal};

#[derive(Args)]
#[command(
    after_help = "Writes need ROCKRUN_TOKEN. Reads need ROCKRUN_READ_TOKEN or the write token, unless the server is
--public, or listens on loopback and has no read token.

Example:
  ROCKRUN_TOKEN=... ROCKRUN_READ_TOKEN=... rockrun serve /srv/rockrun --listen 0.0.0.0:7625"
)]
pub struct Serve {
    /// The registry's folder, or an s3:// address
    #[arg(value_name = "DIR")]
    folder: String,
    /// With port 0, any free port is taken; the address is printed either way
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7625")]
    listen: String,
    /// Let anyone read
    #[arg(long)]
    public: bool,
    /// Speak HTTPS, with this certificate chain in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
}

impl Serve {
    pub fn run(self) -> Result<Exit> {
        let access = environment::credentials();
        let registry: Arc<dyn Remote> = remote::open(&self.folder, &access)?.into();
        let tls = match (&self.tls_cert, &self.tls_key) {
            (Some(chain), Some(key)) => Some(Tls::read(chain, key)?),
            _ => None,
        };
        let cannot_listen = |why| {
            Error::input(format!("cannot listen on {}: {why}", self.listen))
                .hint("give an address and a port, as in 127.0.0.1:7625")
        };
        let listener = TcpListener::bind(&self.listen).map_err(cannot_listen)?;
        let address = listener.local_addr().map_err(cannot_listen)?;
        let rules = Rules {
            public: self.public,
            loopback: address.ip().is_loopback(),
            access,
        };
        if rules.access.token.is_none() {
            terminal::note("ROCKRUN_TOKEN is not set, so nobody can push");
            if !rules.public && !rules.loopback && rules.access.read_token.is_none() {
                terminal::note("nor can anybody read: set ROCKRUN_READ_TOKEN, or pass --public");
            }
        }
        terminal::status(format_args!("serving {registry}"));
        terminal::out(format_args!(
            "{}://{address}",
            if tls.is_some() { "https" } else { "http" }
        ));
        terminal::check_stdout()?;
        let store = Arc::new(working_store()?);
        let site = Arc::new(Site::new(registry.clone(), store.clone()));
        let prepared = site.clone();
        thread::spawn(move || prepared.keep_prepared());
        let server = Server {
            registry,
            store,
            rules,
            tls,
            pages: Box::new(move |request| site.answer(request)),
        };
        match server.run(listener)? {}
    }
}

/// A service may have no home, and the server keeps nothing in its store that it cannot make again.
fn working_store() -> Result<Store> {
    if let Ok(store) = environment::store() {
        return Ok(store);
    }
    let folder = tempfile::tempdir().doing(|| "create a folder to work in")?;
    Ok(Store::open(&folder.keep())?)
}
