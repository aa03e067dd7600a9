//! `rockrun gc`.

use std::time::Duration;

use bytesize::ByteSize;
use clap::Args;
use rockrun_registry::gc::{Retention, collect_registry, collect_store};
use rockrun_runner::Result;

use crate::{
    app::App,
    args,
    exit::Exit,
    terminal::{self, bytes, count, out},
};

#[derive(Args)]
#[command(after_help = "Examples:
  rockrun gc --max-size 50GB                               the local store
  rockrun gc --registry /srv/rockrun --keep 30 --older-than 90d   a registry")]
pub struct Gc {
    /// Shrink the local store to this size, by dropping what was used least recently [default:
    /// ROCKRUN_STORE_SIZE, or 20GB]
    #[arg(long, value_name = "SIZE", conflicts_with = "registry_rule")]
    max_size: Option<ByteSize>,
    /// Also drop local bundles and runs that the registry does not have; tags still keep theirs
    #[arg(long, conflicts_with = "registry_rule")]
    only_copies: bool,
    #[command(flatten)]
    rule: RegistryRule,
    /// Say what would go, and remove nothing
    #[arg(long)]
    dry_run: bool,
}

#[derive(Args)]
#[group(id = "registry_rule", multiple = true)]
struct RegistryRule {
    /// Clean the registry, keeping the newest N bundles of each tag, with their runs
    #[arg(long, value_name = "N")]
    keep: Option<usize>,
    /// Clean the registry, keeping what is younger than this, such as 90d
    #[arg(long, value_name = "TIME", value_parser = args::duration)]
    older_than: Option<Duration>,
}

impl Gc {
    pub fn run(self, app: &App) -> Result<Exit> {
        let max_size = self
            .max_size
            .map_or(app.store.max_size, |size| size.as_u64());
        let (freed, place) = match self.rule {
            RegistryRule {
                keep: None,
                older_than: None,
            } => {
                let freed =
                    collect_store(&app.fetcher(), max_size, self.only_copies, self.dry_run)?;
                (freed, "the local store".into())
            }
            RegistryRule { keep, older_than } => {
                let registry = app.registry()?;
                let retention = Retention {
                    count: keep,
                    age: older_than,
                };
                (
                    collect_registry(&app.fetcher(), registry, retention, self.dry_run)?,
                    registry.to_string(),
                )
            }
        };
        app.display.clear();
        let [removed, free] = if self.dry_run {
            ["would remove", "would free"]
        } else {
            ["removed", "freed"]
        };
        terminal::lines(freed.roots.iter().map(|root| format!("{removed} {root}")));
        if freed.archived > 0 {
            out(format_args!(
                "archived {} of older bundles as deltas",
                count(freed.archived as u64, "tree")
            ));
        }
        out(format_args!(
            "{free} {} in {place}, leaving {}",
            bytes(freed.bytes),
            bytes(freed.left)
        ));
        if freed.only_copies > 0 && freed.left > max_size {
            terminal::note(format_args!(
                "{} bundles and runs stay because no other copy is known; push them, or pass --only-copies",
                freed.only_copies
            ));
        }
        Ok(Exit::Success)
    }
}
