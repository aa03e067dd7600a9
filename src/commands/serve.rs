//! `rockrun serve`.

use std::net::TcpListener;

use clap::Args;
use rockrun_registry::{
    remote,
    server::{Rules, Server},
};
use rockrun_runner::{Error, Result};

use crate::{context, exit::Exit, terminal};

#[derive(Args)]
#[command(
    after_help = "Writes need ROCKRUN_TOKEN. Reads need ROCKRUN_READ_TOKEN or the write token, unless the server is
--public, or listens on loopback and has no read token.

Example:
  ROCKRUN_TOKEN=... ROCKRUN_READ_TOKEN=... rockrun serve /srv/rockrun --listen 0.0.0.0:7625"
)]
pub struct Serve {
    /// The registry's folder
    #[arg(value_name = "DIR")]
    folder: String,
    /// With port 0, any free port is taken; the address is printed either way
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7625")]
    listen: String,
    /// Let anyone read
    #[arg(long)]
    public: bool,
}

impl Serve {
    pub fn run(self) -> Result<Exit> {
        let access = context::access();
        let registry = remote::open(&self.folder, &access)?;
        let cannot_listen = |why| Error::input(format!("cannot listen on {}: {why}", self.listen));
        let listener = TcpListener::bind(&self.listen).map_err(cannot_listen)?;
        let address = listener.local_addr().map_err(cannot_listen)?;
        let rules = Rules { public: self.public, loopback: address.ip().is_loopback(), access };
        if rules.access.token.is_none() {
            terminal::note("ROCKRUN_TOKEN is not set, so nobody can push");
            if !rules.public && !rules.loopback && rules.access.read_token.is_none() {
                terminal::note("nor can anybody read: set ROCKRUN_READ_TOKEN, or pass --public");
            }
        }
        terminal::status(format_args!("serving {registry}"));
        terminal::out(format_args!("http://{address}"));
        let server = Server { registry, rules, pages: Box::new(|_, _| Ok(None)) };
        match server.run(listener)? {}
    }
}
