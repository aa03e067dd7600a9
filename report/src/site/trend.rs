//! What a case's results over some nights come to.

use rockrun_record::Status;
use rockrun_registry::Digest;

/// A case that fails now is flaky only if it has flaked this often before, and has failed on fewer
/// nights in a row than [`STEADY_NIGHTS`].
const HABITUAL_FLAKES: usize = 2;
const STEADY_NIGHTS: usize = 3;

/// What is known of a case on one night.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mark {
    Result(Status),
    /// That night's runs do not have the case.
    Absent,
    /// A run that may have it cannot be read.
    Unknown,
    /// The night has no run.
    NoRun,
}

impl Mark {
    pub fn is_failure(self) -> bool {
        matches!(self, Self::Result(status) if status.is_failure())
    }

    pub fn has_passed(self) -> bool {
        matches!(
            self,
            Self::Result(Status::Passed | Status::Unchanged | Status::Flaky)
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Trend {
    /// It has not passed since it failed on the night at this position.
    FailingSince(usize),
    Flaky,
    /// It neither passed nor failed on the last night, for this reason.
    Unjudged(Mark),
    Fixed,
    Passing,
}

#[derive(Clone, Copy)]
pub(super) struct Course {
    pub trend: Trend,
    /// How often it passed on a retry, or on the night after it failed.
    pub flakes: usize,
}

impl Course {
    /// From each night's mark and bundle, oldest first.
    pub fn of(nights: impl Iterator<Item = (Mark, Digest)>) -> Self {
        let mut flakes = 0;
        let mut has_passed_unchanged = false;
        // The nights on which it has failed since it last passed.
        let mut spell: Vec<(usize, Digest)> = Vec::new();
        let mut latest = Mark::NoRun;
        for (position, (mark, bundle)) in nights.enumerate() {
            if mark.is_failure() {
                spell.push((position, bundle));
            } else if mark.has_passed() {
                let needed_retry = mark == Mark::Result(Status::Flaky);
                let is_same_bundle = spell.last().is_some_and(|(_, failed)| *failed == bundle);
                has_passed_unchanged |= needed_retry || is_same_bundle;
                if needed_retry || !spell.is_empty() {
                    flakes += 1;
                }
                spell.clear();
            }
            if mark != Mark::NoRun {
                latest = mark;
            }
        }
        let is_habitual = flakes >= HABITUAL_FLAKES;
        let trend = if latest.is_failure() {
            if is_habitual && spell.len() < STEADY_NIGHTS {
                Trend::Flaky
            } else {
                Trend::FailingSince(spell[0].0)
            }
        } else if !latest.has_passed() {
            Trend::Unjudged(latest)
        } else if is_habitual || has_passed_unchanged {
            Trend::Flaky
        } else if flakes > 0 {
            Trend::Fixed
        } else {
            Trend::Passing
        };
        Self { trend, flakes }
    }
}

#[test]
fn a_trend_never_looks_better_than_the_marks() {
    let mark = |symbol| match symbol {
        '.' => Mark::Result(Status::Passed),
        'x' => Mark::Result(Status::Failed),
        '~' => Mark::Result(Status::Flaky),
        'k' => Mark::Result(Status::KnownFailure),
        'e' => Mark::Result(Status::Excluded),
        '!' => Mark::Result(Status::NotRun),
        '-' => Mark::Absent,
        '?' => Mark::Unknown,
        _ => Mark::NoRun,
    };
    let of = |marks: &str| {
        let bundles = (0..).map(|night| Digest([night; 32]));
        Course::of(marks.chars().map(mark).zip(bundles)).trend
    };
    for (marks, since) in [
        ("..xx", 2),
        (".x!x", 1),
        ("x...x", 4),
        ("~.x ", 2),
        ("x.x.xxx", 4),
    ] {
        assert_eq!(of(marks), Trend::FailingSince(since), "{marks}");
    }
    for marks in [".~.", "x.x.", "x.x.x", "~~xx"] {
        assert_eq!(of(marks), Trend::Flaky, "{marks}");
    }
    for last in "ke!-?".chars() {
        assert_eq!(of(&format!(".x{last}")), Trend::Unjudged(mark(last)));
    }
    assert_eq!([".xx. ", "..."].map(of), [Trend::Fixed, Trend::Passing]);
    let one_bundle = "x.".chars().map(|symbol| (mark(symbol), Digest::default()));
    assert_eq!(Course::of(one_bundle).trend, Trend::Flaky);
}
