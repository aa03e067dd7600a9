//! What the dispatcher's inquiries add to a run's record.

use rockrun_bundler::SuiteId;
use rockrun_dispatch::Finding;
use rockrun_record::{CaseId, Event, Plan, some_of};

pub(crate) fn event_of(finding: Finding, plan: &Plan, suite: SuiteId) -> Event {
    let names = |cases: Vec<CaseId>| {
        some_of(&Vec::from_iter(
            cases.into_iter().map(|case| plan.name(case)),
        ))
    };
    let suite = &plan.suites[suite].name;
    match finding {
        Finding::Superseded(process) => Event::Superseded(process),
        Finding::Discounted { process, cases } => Event::Discounted { process, cases },
        Finding::Explained(process) => Event::Explained(process),
        Finding::FailsOnlyAfter { cases, after } => Event::Note(format!(
            "{suite} {} passed, as under ctest, but failed twice in one process after {}",
            names(cases),
            names(after)
        )),
        Finding::EndsBadlyTogether(cases) => Event::Note(format!(
            "{suite} ends badly only when these share a process, as they do not under ctest: {}",
            names(cases)
        )),
        Finding::LackedMemory(cases) => Event::Note(format!(
            "{suite} {} ran again alone, since memory ran out on a shared GPU",
            names(cases)
        )),
        Finding::BudgetSpent => Event::Note(format!(
            "{suite} has so many failures that the later ones were not tried alone"
        )),
    }
}
