//! `rockrun report`, `merge` and `export`: work on stored runs.

use std::path::PathBuf;

use clap::Args;
use rockrun_registry::Tag;
use rockrun_runner::Result;

use crate::{
    app::App,
    args::{self, ReportArgs},
    exit::Exit,
    reports::Reports,
    terminal::{self, count},
};

#[derive(Args)]
#[command(after_help = "Example:
  rockrun report RUN --html report.html --baseline OLD_RUN")]
pub struct Report {
    /// A run's hash, a unique prefix, or a tag
    #[arg(value_name = "RUN")]
    reference: String,
    #[command(flatten)]
    reports: ReportArgs,
}

#[derive(Args)]
#[command(
    after_help = "Example:\n  rockrun merge --group \"$CI_RUN\" --publish --junit results.xml"
)]
pub struct Merge {
    /// The shards' runs
    #[arg(value_name = "RUN", required_unless_present = "group")]
    pub runs: Vec<String>,
    /// Take the shards that ran with this --group, from the registry and the local store
    #[arg(long, value_name = "ID", value_parser = args::group)]
    pub group: Option<String>,
    /// Push the merged run to the registry
    #[arg(long)]
    pub publish: bool,
    /// Move this tag of the registry to the merged run, for tomorrow's --timings and --baseline
    #[arg(long, value_parser = args::tag, requires = "publish")]
    pub tag: Option<Tag>,
    #[command(flatten)]
    pub reports: ReportArgs,
}

#[derive(Args)]
#[command(after_help = "Example:
  rockrun export RUN kept   what tests left in $ROCKRUN_OUTPUT, such as coverage profiles")]
pub struct Export {
    /// A run's hash, a unique prefix, or a tag
    #[arg(value_name = "RUN")]
    reference: String,
    /// Where to write them, as SUITE/PROCESS/NAME
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

impl Report {
    pub fn run(self, app: &App) -> Result<Exit> {
        let (digest, record) = app.record(&self.reference)?;
        Reports::prepare(app, &self.reports)?.deliver(Some(digest), &record)?;
        Ok(Exit::Success)
    }
}

impl Merge {
    pub fn run(self, app: &App) -> Result<Exit> {
        let reports = Reports::prepare(app, &self.reports)?;
        let fetcher = app.fetcher();
        let mut runs = self
            .runs
            .iter()
            .map(|reference| app.resolve(reference))
            .collect::<Result<Vec<_>>>()?;
        if let Some(group) = &self.group {
            runs.extend(rockrun_record::group_members(&fetcher, group)?);
        }
        let (digest, record) = rockrun_record::merge(&fetcher, &runs)?;
        app.display.clear();
        reports.deliver(Some(digest), &record)?;
        if self.publish {
            super::transfer::publish(app, digest, self.tag.as_ref())?;
        }
        Ok(record.outcome().into())
    }
}

impl Export {
    pub fn run(self, app: &App) -> Result<Exit> {
        let (_, record) = app.record(&self.reference)?;
        let files = rockrun_report::export(&app.fetcher(), &record, &self.folder)?;
        terminal::status(format_args!(
            "wrote {} in {}",
            count(files, "file"),
            self.folder.display()
        ));
        Ok(Exit::Success)
    }
}
