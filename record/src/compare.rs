//! Says how like its record a replayed failure is.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::LazyLock,
};

use bstr::ByteSlice;
use regex::Regex;
use rockrun_registry::Digest;
use serde::Serialize;

use crate::{CaseId, Escape, Output, ProcessId, Verdict, record::Record};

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
    /// The likeness of the round that failed least like the record. It is `Passed` only if every
    /// round passed.
    pub likeness: Likeness,
    /// How many rounds came out each way.
    pub rounds: BTreeMap<Likeness, u32>,
    /// What differs in that round, a line each.
    pub details: Vec<String>,
    /// What was not pinned, in the run or in any round.
    pub escapes: Vec<Escape>,
}

/// What one process made of a target.
struct ProcessResult<'a> {
    record: &'a Record,
    process: ProcessId,
    /// `None` if all went well. Equal for what looks like the same failure.
    failure: Option<String>,
    outputs: Vec<LabelledOutput<'a>>,
}

struct LabelledOutput<'a> {
    /// What a message calls it.
    label: &'static str,
    output: Option<&'a Output>,
}

/// How one round of a replay came out.
struct Round {
    likeness: Likeness,
    details: Vec<String>,
}

impl<'a> ProcessResult<'a> {
    /// `None` if the process never came to the case.
    fn of(record: &'a Record, process: ProcessId, case: Option<CaseId>) -> Option<Self> {
        match case {
            Some(case) => Self::of_case(record, process, case),
            None => Some(Self::outside_cases(record, process)),
        }
    }

    fn of_case(record: &'a Record, process: ProcessId, case: CaseId) -> Option<Self> {
        let attempt = record
            .case(case)
            .attempts
            .iter()
            .find(|attempt| attempt.process == process)?;
        let (verdict, cause, site) = attempt.signature();
        let mut failure = None;
        if verdict != Verdict::Passed {
            let mut parts = vec![verdict.name(), cause, site];
            parts.retain(|part| !part.is_empty());
            failure = Some(parts.join(", "));
        }
        let mut outputs = vec![LabelledOutput {
            label: "its output",
            output: attempt.output(),
        }];
        if record
            .process(process)
            .end
            .as_ref()
            .is_some_and(|end| end.shared)
        {
            outputs.push(process_output(record, process));
        }
        Some(Self {
            record,
            process,
            failure,
            outputs,
        })
    }

    fn outside_cases(record: &'a Record, process: ProcessId) -> Self {
        let mut messages = Vec::new();
        let mut outputs = vec![process_output(record, process)];
        for problem in &record.problems {
            if problem.process == Some(process) {
                messages.push(problem.message.as_str());
                outputs.push(LabelledOutput {
                    label: "its messages",
                    output: problem.output.as_ref(),
                });
            }
        }
        let failure = if messages.is_empty() {
            None
        } else {
            Some(messages.join("; "))
        };
        Self {
            record,
            process,
            failure,
            outputs,
        }
    }

    /// Compares a replay's process with this, the recorded one.
    fn judge(&self, after: Option<Self>) -> Round {
        let Some(after) = after else {
            return Round {
                likeness: Likeness::DifferentFailure,
                details: vec!["its process ended before the case began".into()],
            };
        };
        let Some(failure) = &after.failure else {
            return Round {
                likeness: Likeness::Passed,
                details: Vec::new(),
            };
        };
        let mut details = self.output_differences(&after);
        details.extend(self.kept_file_differences(&after));
        let likeness = if after.failure != self.failure {
            let recorded = self.failure.as_deref().unwrap_or("passed");
            details.insert(0, format!("recorded: {recorded}; now: {failure}"));
            Likeness::DifferentFailure
        } else if details.is_empty() {
            Likeness::Identical
        } else {
            Likeness::SameFailure
        };
        Round { likeness, details }
    }

    fn output_differences(&self, after: &Self) -> Vec<String> {
        let mut details = Vec::new();
        let longer = if self.outputs.len() >= after.outputs.len() {
            &self.outputs
        } else {
            &after.outputs
        };
        for (at, LabelledOutput { label, .. }) in longer.iter().enumerate() {
            let old = self.outputs.get(at).and_then(|labelled| labelled.output);
            let new = after.outputs.get(at).and_then(|labelled| labelled.output);
            if old.map(|output| output.digest) != new.map(|output| output.digest) {
                let old = self.record.text(Some(self.process), old);
                let new = after.record.text(Some(after.process), new);
                details.extend(self.differing_lines(after, label, &old, &new));
            }
        }
        details
    }

    fn kept_files(&self) -> BTreeMap<&'a [u8], Digest> {
        let files = self.record.kept_files(self.process);
        files
            .into_iter()
            .map(|file| (file.name, file.digest))
            .collect()
    }

    fn kept_file_differences(&self, after: &Self) -> Vec<String> {
        let old = self.kept_files();
        let new = after.kept_files();
        let mut details = Vec::new();
        for name in old
            .keys()
            .chain(new.keys().filter(|name| !old.contains_key(*name)))
        {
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
        if old == new {
            return vec![format!(
                "{what} differs in the part that was left out of the log"
            )];
        }
        let same = old
            .lines_with_terminator()
            .zip(new.lines_with_terminator())
            .take_while(|(a, b)| a == b)
            .count();
        let mut details = vec![format!("{what} differs from line {}:", same + 1)];
        let changed = |at: &usize| old.lines().nth(*at) != new.lines().nth(*at) || *at == same;
        for (sign, text) in [('-', old), ('+', new)] {
            let lines = (same..same + SHOWN)
                .take_while(changed)
                .filter_map(|at| text.lines().nth(at));
            details.extend(
                lines.map(|line| format!("{sign} {}", line.chars().take(300).collect::<String>())),
            );
        }
        if without_addresses(old) == without_addresses(new) {
            let before = &self.record.part_of(self.process).header.host;
            let here = &after.record.part_of(after.process).header.host;
            let cause = before.moves_addresses(here).unwrap_or_else(|| {
                "what is pinned is the same, so look to threads, the GPU or the variables passed".into()
            });
            details.push(format!("only addresses differ: {cause}"));
        }
        details
    }
}

fn process_output(record: &Record, process: ProcessId) -> LabelledOutput<'_> {
    let end = record.process(process).end.as_ref();
    LabelledOutput {
        label: "the process's output",
        output: end.and_then(|end| end.output.as_ref()),
    }
}

fn escapes_of(record: &Record, process: ProcessId) -> Vec<Escape> {
    match &record.process(process).end {
        Some(end) => end.escapes.clone(),
        None => Vec::new(),
    }
}

fn without_addresses(text: &[u8]) -> String {
    static ADDRESS: LazyLock<Regex> =
        LazyLock::new(|| Regex::new("0x[0-9a-fA-F]{6,}").expect("it is valid"));
    ADDRESS.replace_all(&text.to_str_lossy(), "").into_owned()
}

impl Round {
    /// Any failure is worse than a pass, and of two failures the one less like the record is worse.
    fn is_worse_than(&self, other: &Self) -> bool {
        match (self.likeness, other.likeness) {
            (Likeness::Passed, _) => false,
            (_, Likeness::Passed) => true,
            (own, other) => own > other,
        }
    }
}

pub fn compare(original: &Record, replayed: &Record, target: Target) -> Comparison {
    let before = ProcessResult::of(original, target.process, target.case)
        .expect("a target is something that was seen");
    let mut rounds = BTreeMap::new();
    let mut worst: Option<Round> = None;
    let mut escapes = BTreeSet::from_iter(escapes_of(original, target.process));
    for process in replayed.process_ids() {
        if replayed.process(process).start.origin != Some(target.process) {
            continue;
        }
        escapes.extend(escapes_of(replayed, process));
        let round = before.judge(ProcessResult::of(replayed, process, target.case));
        *rounds.entry(round.likeness).or_default() += 1;
        if worst
            .as_ref()
            .is_none_or(|worst| round.is_worse_than(worst))
        {
            worst = Some(round);
        }
    }
    let Round { likeness, details } = worst.unwrap_or_else(|| Round {
        likeness: Likeness::DifferentFailure,
        details: vec!["its process was not started".into()],
    });
    Comparison {
        target,
        likeness,
        rounds,
        details,
        escapes: Vec::from_iter(escapes),
    }
}

impl Comparison {
    /// Whether every round came out at least this close. `Passed` is met only if every round
    /// passed.
    pub fn meets(&self, expected: Likeness) -> bool {
        let close = |found: &Likeness| {
            *found == expected || (*found, expected) == (Likeness::Identical, Likeness::SameFailure)
        };
        !self.rounds.is_empty() && self.rounds.keys().all(close)
    }
}

impl Likeness {
    pub const ALL: [Self; 4] = [
        Self::Identical,
        Self::SameFailure,
        Self::DifferentFailure,
        Self::Passed,
    ];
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

/// A description that is equal for what looks like the same failure. `None` if the target did not
/// fail, or did not run.
pub fn failure_of(record: &Record, target: Target) -> Option<String> {
    ProcessResult::of(record, target.process, target.case)?.failure
}
