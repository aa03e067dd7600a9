//! `rockrun push`, `pull` and `verify`.

use std::{path::PathBuf, time::Instant};

use clap::Args;
use rockrun_registry::{
    Area, Check, Digest, Fetcher, PushOptions, SigningKey, Tag, Verified, remote::Remote,
    verify_local, verify_remote,
};
use rockrun_runner::{Error, Result};

use crate::{
    app::App,
    args, environment,
    exit::Exit,
    terminal::{self, bytes, count, seconds},
};

#[derive(Args)]
#[command(
    after_help = "Example:\n  ROCKRUN_TOKEN=... rockrun push \"$(rockrun pack)\" --tag nightly --registry https://builds.example"
)]
pub struct Push {
    /// A hash, a unique prefix, or a local tag, which is then published too
    #[arg(value_name = "REF")]
    reference: String,
    /// Move this tag to it, once all of it has arrived
    #[arg(long, value_parser = args::tag)]
    tag: Option<Tag>,
    /// Make no deltas against the tag's previous bundle
    #[arg(long)]
    no_deltas: bool,
    /// Make deltas against this tag's bundle instead, as for a pull request's build
    #[arg(long, value_name = "TAG", conflicts_with = "no_deltas")]
    base: Option<Tag>,
    /// Read back what the registry already has of it, and send again what is damaged
    #[arg(long)]
    repair: bool,
    /// Sign it with this OpenSSH private key; the variable also signs what --publish sends
    #[arg(long, value_name = "KEY", env = SIGNING_KEY)]
    sign: Option<PathBuf>,
}

#[derive(Args)]
#[command(after_help = "Example:
  rockrun pull nightly --registry /srv/rockrun   fetch it before the GPU is booked")]
pub struct Pull {
    /// A hash, a unique prefix or a tag
    #[arg(value_name = "REF")]
    reference: String,
}

#[derive(Args)]
#[command(after_help = "Example:
  rockrun verify nightly --local")]
pub struct Verify {
    /// A hash, a unique prefix or a tag
    #[arg(value_name = "REF")]
    reference: String,
    /// Check the local store alone, even if there is a registry
    #[arg(long)]
    local: bool,
}

const SIGNING_KEY: &str = "ROCKRUN_SIGNING_KEY";

/// What `--publish` does.
pub fn publish(app: &App, digest: Digest, tag: Option<&Tag>) -> Result<()> {
    send(
        app,
        digest,
        PushOptions {
            tag,
            deltas: false,
            base: None,
            check: Check::NewTrees,
        },
        environment::variable(SIGNING_KEY).map(Into::into),
    )
}

fn send(app: &App, digest: Digest, options: PushOptions, key: Option<PathBuf>) -> Result<()> {
    let began = Instant::now();
    let registry = app.registry()?;
    let _pin = app.store.pin([digest])?;
    if let Some(key) = key {
        SigningKey::read(&key)?.sign(app.store.registry(), digest)?;
    }
    let pushed = rockrun_record::publish(&app.fetcher(), registry, digest, options)?;
    app.display.clear();
    if let Some(why) = &pushed.delta_failure {
        terminal::note(format_args!(
            "some deltas could not be made, so hosts will fetch those files whole: {why}"
        ));
    }
    if pushed.found_damage {
        terminal::note(
            "the registry had damaged content, which was sent again; `rockrun verify` checks older bundles",
        );
    }
    let tagged = options
        .tag
        .map(|tag| format!(" as {tag}"))
        .unwrap_or_default();
    let deltas = if pushed.delta_bytes > 0 {
        format!(", {} of it deltas,", bytes(pushed.delta_bytes))
    } else {
        String::new()
    };
    terminal::status(format_args!(
        "pushed {} to {registry}{tagged}: {} sent{deltas} in {}",
        digest.short(),
        bytes(pushed.bytes),
        seconds(began.elapsed())
    ));
    Ok(app.fetcher().make_room(0)?)
}

impl Push {
    pub fn run(self, app: &App) -> Result<Exit> {
        app.registry()?;
        // What is pushed is the local tag's bundle, wherever the registry's tag points.
        let digest = Fetcher {
            remote: None,
            ..app.fetcher()
        }
        .resolve(&self.reference)
        .or_else(|_| app.resolve(&self.reference))?;
        let tag = self.tag.or_else(|| app.as_tag(&self.reference));
        let check = if self.repair {
            Check::Everything
        } else {
            Check::WithoutDownload
        };
        send(
            app,
            digest,
            PushOptions {
                tag: tag.as_ref(),
                deltas: !self.no_deltas,
                base: self.base.as_ref(),
                check,
            },
            self.sign,
        )?;
        terminal::out(digest);
        Ok(Exit::Success)
    }
}

impl Pull {
    pub fn run(self, app: &App) -> Result<Exit> {
        let began = Instant::now();
        let digest = app.resolve(&self.reference)?;
        let _pin = app.store.pin([digest])?;
        app.fetcher().pull(digest)?;
        if let Some(tag) = app.as_tag(&self.reference) {
            (app.store.registry() as &dyn Remote).record(&Area::Tags.named(&tag), digest)?;
        }
        terminal::status(format_args!(
            "pulled {}: {} read in {}",
            digest.short(),
            bytes(app.display.clear()),
            seconds(began.elapsed())
        ));
        terminal::out(digest);
        Ok(Exit::Success)
    }
}

impl Verify {
    pub fn run(self, app: &App) -> Result<Exit> {
        let digest = app.resolve(&self.reference)?;
        let report = |place: &dyn std::fmt::Display, verified: &Verified| {
            app.display.clear();
            let partly = if verified.absent > 0 {
                "; the rest is not there"
            } else {
                ""
            };
            let objects = count(verified.objects, "object");
            let files = count(verified.files, "file");
            terminal::out(format_args!(
                "{place}: {objects} and {files} ({}) are sound{partly}",
                bytes(verified.bytes)
            ));
        };
        let here = verify_local(&app.store, digest, &app.display)?;
        if here.objects > 0 {
            report(&"the local store", &here);
        }
        let remote = if self.local {
            None
        } else {
            app.remote.as_deref()
        };
        match remote {
            Some(remote) if here.absent == 0 && !remote.has(&Area::Objects.key(digest))? => {
                terminal::out(format_args!("{remote}: it is not there"))
            }
            Some(remote) => report(
                &remote,
                &verify_remote(&app.store, remote, digest, &app.display)?,
            ),
            None if here.absent > 0 => {
                return Err(Error::cannot_run(format!(
                    "the local store does not hold all of {digest}"
                ))
                .hint("pull it first"));
            }
            None => {}
        }
        Ok(Exit::Success)
    }
}
