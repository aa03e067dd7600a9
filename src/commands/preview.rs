//! `rockrun list` and `explain`: what would run, and why.

use std::path::PathBuf;

use clap::Args;
use rockrun_bundler::Bundle;
use rockrun_policy::sdk::glob_matches;
use rockrun_record::{Action, CaseId, Gpu, Plan, Record, Shard};
use rockrun_report::printable;
use rockrun_runner::{
    Error, Result, plan,
    plan::{Anywhere, PlanOptions, Unlisted},
};

use super::run::ShardArgs;
use crate::{
    args::{HostArgs, SelectionArgs},
    context::Context,
    exit::Exit,
    terminal::{
        count, out, {self},
    },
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
    #[command(flatten)]
    selection: SelectionArgs,
    #[command(flatten)]
    host: HostArgs,
}

fn read_profile(path: &std::path::Path) -> Result<Vec<Gpu>> {
    let invalid = |why: &dyn std::fmt::Display| {
        Error::input(format!("cannot read {}: {why}", path.display())).hint("`rockrun host --json` writes a profile")
    };
    let text = rockrun_registry::read_text(path)?;
    let profile: serde_json::Value = serde_json::from_str(&text).map_err(|why| invalid(&why))?;
    serde_json::from_value(profile["gpus"].clone()).map_err(|why| invalid(&why))
}

impl Preview {
    /// The bundle, its plan, and whether every suite could be listed.
    fn plan(&self, context: &Context, shard: Shard, timings: Option<&Record>) -> Result<(Bundle, Plan, bool)> {
        let (setup, selection) = (context.setup(&self.host)?, self.selection.selection());
        let (profile, earlier) = (
            self.profile.as_deref().map(read_profile).transpose()?,
            context.optional_record(self.cases_from.as_ref())?,
        );
        let (arch, cases_from) = (self.selection.arch.as_deref(), earlier.as_ref().map(|(_, record)| record));
        let options = PlanOptions {
            arch,
            profile: profile.as_deref(),
            cases_from,
            shard,
            timings,
            ..PlanOptions::new(&selection)
        };
        let plan::Preview { bundle, plan, unlisted: problems, notes } =
            plan::preview(&setup, context.resolve(&self.reference)?, &options)?;
        context.display.clear();
        notes.iter().for_each(terminal::note);
        for Unlisted { suite, message, printed } in &problems {
            let printed = String::from_utf8_lossy(printed);
            terminal::error(&Error::cannot_run(
                format!("{}: {message}\n{printed}", plan.suites[*suite].name).trim_end(),
            ));
        }
        Ok((bundle, plan, problems.is_empty()))
    }
}

impl List {
    pub fn run(self, context: &Context) -> Result<Exit> {
        let timings = context.earlier_record(self.shards.timings.as_ref())?;
        let (_, plan, complete) =
            self.preview.plan(context, self.shards.shard, timings.as_ref().map(|(_, record)| record))?;
        let line = |id| {
            let (suite, name) = (printable(&plan.suite(id).name), printable(plan.name(id)));
            std::fmt::from_fn(move |f| write!(f, "{suite}\t{name}"))
        };
        terminal::lines(plan.runnable(self.shards.shard.index).map(line));
        match plan.ids().filter(|&id| plan.decision(id).excluded).count() {
            0 => {}
            excluded => {
                terminal::status(format_args!("{} excluded; `rockrun explain` says why", count(excluded, "case")))
            }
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
        Action::KnownFailure { crash, timeout, flaky } => {
            let allowed = [(crash, ", may crash"), (timeout, ", may time out"), (flaky, ", may pass")];
            allowed
                .into_iter()
                .filter(|(allowed, _)| **allowed)
                .fold("known-failure".to_owned(), |text, (_, more)| text + more)
        }
        Action::AllowFlaky => "flaky".into(),
        Action::Serial => "serial".into(),
        Action::ExclusiveGpu => "exclusive-gpu".into(),
        Action::Isolate => "isolate".into(),
        Action::Timeout { milliseconds } => {
            format!("timeout {}", humantime::format_duration(std::time::Duration::from_millis(*milliseconds)))
        }
        Action::Retries(retries) => format!("retries {retries}"),
        Action::Gpus(gpus) => format!("gpus {gpus}"),
        Action::Env { name, value } => format!("env {name}={value}"),
    }
}

impl Explain {
    pub fn run(self, context: &Context) -> Result<Exit> {
        let (bundle, plan, complete) = self.preview.plan(context, Shard::WHOLE, None)?;
        let mut anywhere = Anywhere::new(&bundle, &plan)?;
        let named =
            |matches: &dyn Fn(&str) -> bool| plan.ids().filter(|&id| matches(plan.name(id))).collect::<Vec<CaseId>>();
        let exact = named(&|name| name == self.case);
        let cases = if exact.is_empty() { named(&|name| glob_matches(&self.case, name)) } else { exact };
        for &id in &cases {
            let decision = plan.decision(id);
            let fate = if decision.excluded {
                "is excluded"
            } else if decision.known_failure().is_some() {
                "runs, as a known failure"
            } else {
                "runs"
            };
            out(format_args!("{} {} {fate}", plan.suite(id).name, printable(plan.name(id))));
            for ruling in &decision.rulings {
                let [source, link] = [&ruling.source, &ruling.link]
                    .map(|text| if text.is_empty() { String::new() } else { format!(" ({text})") });
                out(format_args!("  {}{source}: {}{link}", describe(&ruling.action), ruling.reason));
            }
            if decision.rulings.is_empty() {
                out("  no rule applies to it here");
            }
            for ruling in anywhere.rulings(id).iter().filter(|ruling| !decision.rulings.contains(ruling)) {
                out(format_args!(
                    "  not here, since its conditions do not hold: {} ({})",
                    describe(&ruling.action),
                    ruling.source
                ));
            }
        }
        if cases.is_empty() {
            let similar =
                named(&|name| name.to_lowercase().contains(&self.case.to_lowercase())).first().map(|&id| plan.name(id));
            let is_entry = bundle.suites.iter().flat_map(|suite| &suite.entries).any(|entry| entry.name == self.case);
            let otherwise = if is_entry {
                "that is CTest's name; `rockrun list -R` gives the case's own, which rules use too"
            } else {
                "`rockrun list` shows the names; a tier or label may also leave it out"
            };
            let hint = similar.map_or_else(|| otherwise.into(), |name| format!("did you mean {name}?"));
            terminal::error(&Error::input(format!("no selected case is named {}", self.case)).hint(hint));
            return Ok(if complete { Exit::NothingRan } else { Exit::CouldNotRun });
        }
        Ok(Exit::Success)
    }
}
