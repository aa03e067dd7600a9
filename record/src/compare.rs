//! Says how like its record a replayed failure is.

use std::{collections::BTreeMap, fmt, sync::LazyLock};

use bstr::ByteSlice;
use regex::Regex;
use serde::Serialize;

use crate::{CaseId, Output, ProcessId, Verdict, record::Record};

/// How many lines of each side are shown from the first that differs.
const SHOWN: usize = 3;

/// The closest comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Likeness {
    Identical,
    SameFailure,
    DifferentFailure,
    Passed,
}

#[derive(Debug)]
pub struct Comparison {
    pub target: Target,
    /// Of the round that failed least like the record; `Passed` only if every round passed.
    pub likeness: Likeness,
    /// How many rounds came out each way.
    pub rounds: BTreeMap<Likeness, u32>,
    /// What differs in that round, a line each.
    pub details: Vec<String>,
}

/// What one process made of a target.
struct ProcessResult<'a> {
    record: &'a Record,
    process: ProcessId,
    /// `None` if all went well. Equal for what looks like the same failure.
    pub failure: Option<String>,
    outputs: Vec<(&'static str, Option<&'a Output>)>,
}

impl<'a> ProcessResult<'a> {
    /// `None` if the process never came to the case.
    pub fn of(record: &'a Record, process: ProcessId, case: Option<CaseId>) -> Option<Self> {
        let end = record.process(process).end.as_ref();
        let outside = ("the process's output", end.and_then(|end| end.output.as_ref()));
        let (failure, outputs) = match case {
            Some(case) => {
                let attempt = record.case(case).attempts.iter().find(|attempt| attempt.process == process)?;
                let (verdict, cause, site) = attempt.signature();
                let described = [verdict.name(), cause, site]
                    .into_iter()
                    .filter(|part| !part.is_empty())
                    .collect::<Vec<_>>()
                    .join(", ");
                let shared = end.is_some_and(|end| end.shared).then_some(outside);
                (
                    (verdict != Verdict::Passed).then_some(described),
                    [("its output", attempt.output())].into_iter().chain(shared).collect(),
                )
            }
            None => {
                let problems: Vec<_> =
                    record.problems.iter().filter(|problem| problem.process == Some(process)).collect();
                let messages: Vec<&str> = problems.iter().map(|problem| problem.message.as_str()).collect();
                let outputs = problems.iter().map(|problem| ("its messages", problem.output.as_ref()));
                ((!messages.is_empty()).then(|| messages.join("; ")), [outside].into_iter().chain(outputs).collect())
            }
        };
        Some(Self { record, process, failure, outputs })
    }

    fn differences(&self, after: &Self) -> Vec<String> {
        let mut details = Vec::new();
        for at in 0..self.outputs.len().max(after.outputs.len()) {
            let [old, new] = [self, after].map(|side| side.outputs.get(at).and_then(|(_, output)| *output));
            if old.map(|output| output.digest) != new.map(|output| output.digest) {
                let what = self.outputs.get(at).or(after.outputs.get(at)).map_or("", |(what, _)| what);
                let [old, new] =
                    [(self, old), (after, new)].map(|(side, output)| side.record.text(Some(side.process), output));
                details.extend(self.differing_lines(after, what, &old, &new));
            }
        }
        let [old, new] = [self, after].map(|side| {
            side.record
                .kept_files(side.process)
                .into_iter()
                .map(|file| (file.name, file.digest))
                .collect::<BTreeMap<_, _>>()
        });
        for name in old.keys().chain(new.keys().filter(|name| !old.contains_key(*name))) {
            let how = match (old.get(name), new.get(name)) {
                (a, b) if a == b => continue,
                (None, _) => "is new",
                (_, None) => "is missing",
                _ => "differs",
            };
            details.push(format!("the kept file {} {how}", name.as_bstr()));
        }
        details
    }

    fn differing_lines(&self, after: &Self, what: &str, old: &[u8], new: &[u8]) -> Vec<String> {
        static ADDRESS: LazyLock<Regex> = LazyLock::new(|| Regex::new("0x[0-9a-fA-F]{6,}").expect("it is valid"));
        if old == new {
            return vec![format!("{what} differs in the part that was left out of the log")];
        }
        let same = old.lines_with_terminator().zip(new.lines_with_terminator()).take_while(|(a, b)| a == b).count();
        let mut details = vec![format!("{what} differs from line {}:", same + 1)];
        let changed = |at: &usize| old.lines().nth(*at) != new.lines().nth(*at) || *at == same;
        for (sign, text) in [('-', old), ('+', new)] {
            let lines = (same..same + SHOWN).take_while(changed).filter_map(|at| text.lines().nth(at));
            details.extend(lines.map(|line| format!("{sign} {}", line.chars().take(300).collect::<String>())));
        }
        let [old, new] = [old, new].map(|text| ADDRESS.replace_all(&text.to_str_lossy(), "").into_owned());
        if old == new {
            let [before, here] = [self, after].map(|side| &side.record.part_of(side.process).header.host);
            let cause = before.moves_addresses(here).unwrap_or_else(|| {
                "what is pinned is the same, so look to threads, the GPU or the variables passed".into()
            });
            details.push(format!("only addresses differ: {cause}"));
        }
        details
    }
}

pub fn compare(original: &Record, replayed: &Record, target: Target) -> Comparison {
    let before = ProcessResult::of(original, target.process, target.case).expect("a target is something that was seen");
    let judge = |process: ProcessId| {
        let Some(after) = ProcessResult::of(replayed, process, target.case) else {
            return (Likeness::DifferentFailure, vec!["its process ended before the case began".into()]);
        };
        let Some(failure) = &after.failure else { return (Likeness::Passed, Vec::new()) };
        let mut details = before.differences(&after);
        if after.failure != before.failure {
            details.insert(0, format!("recorded: {}; now: {failure}", before.failure.as_deref().unwrap_or("passed")));
            return (Likeness::DifferentFailure, details);
        }
        (if details.is_empty() { Likeness::Identical } else { Likeness::SameFailure }, details)
    };
    let repeats =
        replayed.process_ids().filter(|&process| replayed.process(process).start.origin == Some(target.process));
    let (mut rounds, mut worst) = (BTreeMap::new(), None::<(Likeness, Vec<String>)>);
    for (likeness, details) in repeats.map(judge) {
        *rounds.entry(likeness).or_default() += 1;
        let rank = |likeness| (likeness != Likeness::Passed, likeness);
        worst = worst.filter(|(known, _)| rank(*known) >= rank(likeness)).or(Some((likeness, details)));
    }
    let (likeness, details) = worst.unwrap_or((Likeness::DifferentFailure, vec!["its process was not started".into()]));
    Comparison { target, likeness, rounds, details }
}

impl Comparison {
    /// Whether every round came out at least this close. `Passed` asks for just that.
    pub fn meets(&self, expected: Likeness) -> bool {
        let close =
            |found: &Likeness| *found == expected || (*found, expected) == (Likeness::Identical, Likeness::SameFailure);
        !self.rounds.is_empty() && self.rounds.keys().all(close)
    }
}

impl Likeness {
    pub const ALL: [Self; 4] = [Self::Identical, Self::SameFailure, Self::DifferentFailure, Self::Passed];
}

impl fmt::Display for Likeness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Identical => "identical",
            Self::SameFailure => "same-failure",
            Self::DifferentFailure => "different-failure",
            Self::Passed => "passed",
        })
    }
}

/// What to bring back: a case, or a failure of the process itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    pub process: ProcessId,
    pub case: Option<CaseId>,
}

/// A description that is equal for what looks like the same failure. `None` if the target did not fail, or did not run.
pub fn failure_of(record: &Record, target: Target) -> Option<String> {
    ProcessResult::of(record, target.process, target.case)?.failure
}
