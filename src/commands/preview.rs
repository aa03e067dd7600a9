//! `rockrun list` and `explain`: what would run, and why.

use std::collections::HashMap;
use std::path::PathBuf;

use clap::Args;
use rockrun_bundler::Bundle;
use rockrun_policy::sdk::glob_matches;
use rockrun_record::{Action, CaseFlags, CaseId, Gpu, Plan, Record, Shard};
use rockrun_report::printable;
use rockrun_runner::{
    ChangedSince, Error, Reason, Result, plan,
    plan::{Anywhere, PlanOptions, Unlisted},
};

use super::run::ShardArgs;
use crate::{
    app::App,
    args::{HostArgs, SelectionArgs},
    exit::Exit,
    terminal::{self, count, out},
};

#[derive(Args)]
#[command(
    after_help = "Example:\n  rockrun list nightly --arch gfx94X --tier quick --cases-from RUN   preview another GPU"
)]
pub struct List {
    #[command(flatten)]
    preview: Preview,
    #[command(flatten)]
    shards: ShardArgs,
}

#[derive(Args)]
#[command(after_help = "Examples:
  rockrun explain nightly Scan.Large                on this host
  rockrun explain nightly 'Scan.*' --arch gfx115X   on another GPU")]
pub struct Explain {
    #[command(flatten)]
    preview: Preview,
    /// A case's name, or a glob
    case: String,
}

#[derive(Args)]
struct Preview {
    /// A bundle's hash, a unique prefix, or a tag
    #[arg(value_name = "REF")]
    reference: String,
    /// Plan for the host that `rockrun host --json` described
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
    /// Take the cases from an earlier run, and start no test binary
    #[arg(long, value_name = "RUN")]
    cases_from: Option<String>,
    /// Leave out the cases that the changes since this run cannot have reached
    #[arg(long, value_name = "RUN")]
    changed_since: Option<String>,
    #[command(flatten)]
    selection: SelectionArgs,
    #[command(flatten)]
    host: HostArgs,
}

fn read_profile(path: &std::path::Path) -> Result<Vec<Gpu>> {
    let invalid = |why: &dyn std::fmt::Display| {
        Error::input(format!("cannot read {}: {why}", path.display()))
            .hint("`rockrun host --json` writes a profile")
    };
    let text = rockrun_registry::read_text(path)?;
    let profile: serde_json::Value = serde_json::from_str(&text).map_err(|why| invalid(&why))?;
    serde_json::from_value(profile["gpus"].clone()).map_err(|why| invalid(&why))
}

struct Planned {
    bundle: Bundle,
    plan: Plan,
    /// Whether every suite could be listed.
    complete: bool,
    reasons: HashMap<CaseId, Reason>,
}

impl Preview {
    fn plan(&self, app: &App, shard: Shard, timings: Option<&Record>) -> Result<Planned> {
        let setup = app.setup(&self.host)?;
        let selection = self.selection.selection();
        let profile = self.profile.as_deref().map(read_profile).transpose()?;
        let earlier = app.optional_record(self.cases_from.as_ref())?;
        let arch = self.selection.arch.as_deref();
        let cases_from = earlier.as_ref().map(|(_, record)| record);
        let since = app.earlier_record(self.changed_since.as_ref())?;
        let options = PlanOptions {
            changed_since: since.as_ref().map(|(digest, record)| ChangedSince {
                digest: *digest,
                record,
                seed_matters: false,
            }),
            arch,
            profile: profile.as_deref(),
            cases_from,
            shard,
            timings,
            ..PlanOptions::new(&selection)
        };
        let plan::Preview {
            bundle,
            plan,
            unlisted: problems,
            notes,
            reasons,
        } = plan::preview(&setup, app.resolve(&self.reference)?, &options)?;
        app.display.clear();
        for note in &notes {
            terminal::note(note);
        }
        for Unlisted {
            suite,
            message,
            printed,
            ..
        } in &problems
        {
            let printed = String::from_utf8_lossy(printed);
            terminal::error(&Error::cannot_run(
                format!("{}: {message}\n{printed}", plan.suites[*suite].name).trim_end(),
            ));
        }
        Ok(Planned {
            bundle,
            plan,
            complete: problems.is_empty(),
            reasons,
        })
    }
}

impl List {
    pub fn run(self, app: &App) -> Result<Exit> {
        let timings = app.earlier_record(self.shards.timings.as_ref())?;
        let Planned { plan, complete, .. } = self.preview.plan(
            app,
            self.shards.shard,
            timings.as_ref().map(|(_, record)| record),
        )?;
        let line = |id| {
            let suite = printable(&plan.suite(id).name);
            let name = printable(plan.name(id));
            std::fmt::from_fn(move |f| write!(f, "{suite}\t{name}"))
        };
        terminal::lines(plan.runnable(self.shards.shard.index).map(line));
        match plan.ids().filter(|&id| plan.decision(id).excluded).count() {
            0 => {}
            excluded => terminal::status(format_args!(
                "{} excluded; `rockrun explain` says why",
                count(excluded, "case")
            )),
        }
        Ok(if !complete {
            Exit::CouldNotRun
        } else if plan.cases.is_empty() {
            Exit::NothingRan
        } else {
            Exit::Success
        })
    }
}

pub fn describe(action: &Action) -> String {
    match action {
        Action::Skip => "skip".into(),
        Action::KnownFailure {
            crash,
            timeout,
            flaky,
        } => {
            let mut text = "known-failure".to_owned();
            if *crash {
                text += ", may crash";
            }
            if *timeout {
                text += ", may time out";
            }
            if *flaky {
                text += ", may pass";
            }
            text
        }
        Action::AllowFlaky => "flaky".into(),
        Action::Serial => "serial".into(),
        Action::ExclusiveGpu => "exclusive-gpu".into(),
        Action::Isolate => "isolate".into(),
        Action::Timeout { milliseconds } => {
            format!(
                "timeout {}",
                humantime::format_duration(std::time::Duration::from_millis(*milliseconds))
            )
        }
        Action::Retries(retries) => format!("retries {retries}"),
        Action::Gpus(gpus) => format!("gpus {gpus}"),
        Action::Env { name, value } => format!("env {name}={value}"),
    }
}

fn explain_case(plan: &Plan, anywhere: &mut Anywhere, id: CaseId, reason: Option<&Reason>) {
    let decision = plan.decision(id);
    let fate = if decision.excluded {
        "is excluded"
    } else if plan.cases[id].flags.contains(CaseFlags::UNCHANGED) {
        "is unchanged"
    } else if decision.known_failure().is_some() {
        "runs, as a known failure"
    } else {
        "runs"
    };
    out(format_args!(
        "{} {} {fate}",
        plan.suite(id).name,
        printable(plan.name(id))
    ));
    if let Some(reason) = reason {
        out(format_args!(
            "  not unchanged: {}",
            printable(&reason.to_string())
        ));
    }
    for ruling in &decision.rulings {
        let [source, link] = [&ruling.source, &ruling.link].map(|text| {
            if text.is_empty() {
                String::new()
            } else {
                format!(" ({text})")
            }
        });
        out(format_args!(
            "  {}{source}: {}{link}",
            describe(&ruling.action),
            ruling.reason
        ));
    }
    if decision.rulings.is_empty() {
        out("  no rule applies to it here");
    }
    for ruling in anywhere
        .rulings(id)
        .iter()
        .filter(|ruling| !decision.rulings.contains(ruling))
    {
        out(format_args!(
            "  not here, since its conditions do not hold: {} ({})",
            describe(&ruling.action),
            ruling.source
        ));
    }
}

impl Explain {
    pub fn run(self, app: &App) -> Result<Exit> {
        let Planned {
            bundle,
            plan,
            complete,
            reasons,
        } = self.preview.plan(app, Shard::WHOLE, None)?;
        let mut anywhere = Anywhere::new(&bundle, &plan)?;
        let named = |matches: &dyn Fn(&str) -> bool| {
            plan.ids()
                .filter(|&id| matches(plan.name(id)))
                .collect::<Vec<CaseId>>()
        };
        let exact = named(&|name| name == self.case);
        let cases = if exact.is_empty() {
            named(&|name| glob_matches(&self.case, name))
        } else {
            exact
        };
        for &id in &cases {
            explain_case(&plan, &mut anywhere, id, reasons.get(&id));
        }
        if cases.is_empty() {
            let similar = named(&|name| name.to_lowercase().contains(&self.case.to_lowercase()))
                .first()
                .map(|&id| plan.name(id));
            let is_entry = bundle
                .suites
                .iter()
                .flat_map(|suite| &suite.entries)
                .any(|entry| entry.name == self.case);
            let otherwise = if is_entry {
                "that is CTest's name; `rockrun list -R` gives the case's own, which rules use too"
            } else {
                "`rockrun list` shows the names; a tier or label may also leave it out"
            };
            let hint =
                similar.map_or_else(|| otherwise.into(), |name| format!("did you mean {name}?"));
            terminal::error(
                &Error::input(format!("no selected case is named {}", self.case)).hint(hint),
            );
            return Ok(if complete {
                Exit::NothingRan
            } else {
                Exit::CouldNotRun
            });
        }
        Ok(Exit::Success)
    }
}
