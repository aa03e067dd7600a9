//! `rockrun policy`.

use clap::{Args, Subcommand};
use rockrun_runner::{
    Result,
    plan::{Finding, check_policy},
};

use crate::{
    app::App,
    args::HostArgs,
    exit::Exit,
    terminal::{self, count, out},
};

#[derive(Subcommand)]
#[command(after_help = "Example:
  rockrun policy check nightly --cases-from RUN")]
pub enum Policy {
    /// Report rules that match nothing or have expired, and tiers that select nothing on some GPU
    Check(Check),
}

#[derive(Args)]
#[command(after_help = "Example:
  rockrun policy check nightly --cases-from RUN   with no GPU, from the cases that a run listed")]
pub struct Check {
    /// A bundle's hash, a unique prefix, or a tag
    #[arg(value_name = "REF")]
    reference: String,
    /// Take the cases from an earlier run, and start no test binary
    #[arg(long, value_name = "RUN")]
    cases_from: Option<String>,
    /// A GPU target or family to check, besides those that the bundle names
    #[arg(long)]
    arch: Option<String>,
    #[command(flatten)]
    host: HostArgs,
}

impl Policy {
    pub fn run(self, app: &App) -> Result<Exit> {
        let Self::Check(check) = self;
        let setup = app.setup(&check.host)?;
        let earlier = app.optional_record(check.cases_from.as_ref())?;

        let today = terminal::date(rockrun_registry::now());
        let findings = check_policy(
            &setup,
            app.resolve(&check.reference)?,
            earlier.as_ref().map(|(_, record)| record),
            check.arch.as_deref(),
            &today[..10],
        )?;
        app.display.clear();
        for finding in &findings {
            out(match finding {
                Finding::MatchesNothing { source } => format!("{source}: the rule matches no case"),
                Finding::StaleGlob { source, glob } => {
                    format!("{source}: {glob:?} matches no case")
                }
                Finding::Expired { source, date } => {
                    format!("{source}: the rule expired on {date}")
                }
                Finding::SelectsNothing { tier, arch } => {
                    let what = if tier.is_empty() {
                        "a run".into()
                    } else {
                        format!("the tier {tier}")
                    };
                    format!(
                        "{what} selects nothing on {}",
                        if arch.is_empty() { "this host" } else { arch }
                    )
                }
            });
        }
        terminal::status(count(findings.len(), "finding"));
        Ok(if findings.is_empty() {
            Exit::Success
        } else {
            Exit::Failed
        })
    }
}
