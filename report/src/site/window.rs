//! The nights of one target that a page shows, and what each case came to on them.

use std::{
    cmp::Reverse,
    sync::{Arc, Mutex},
    time::Duration,
};

use foldhash::{HashMap, HashSet};
use maud::{Html, html};
use rockrun_record::{Status, is_much_slower};
use rockrun_registry::Digest;

use super::{
    Site,
    catalog::Published,
    index::{CaseName, RunIndex},
    nights::Night,
    trend::{Course, Mark, Trend},
};
use crate::{
    html::{layout::minute, links},
    seconds,
};

/// The columns of a grid.
pub(super) const NIGHTS: usize = 14;

/// Of each run before the newest night, this many failed cases are followed.
const FOLLOWED: usize = 2_000;

/// About this many rows are remembered.
const MAX_KNOWN_ROWS: usize = 250_000;

pub(super) struct Column<'a> {
    pub night: &'a Night,
    /// One for each run; `None` if it cannot be read.
    pub indexes: Vec<Option<Arc<RunIndex>>>,
}

#[derive(Clone, Copy)]
pub(super) struct Cell {
    pub mark: Mark,
    /// The run that the mark is from.
    pub run: Option<Digest>,
    pub duration: Option<Duration>,
}

pub(super) struct Row {
    pub case: CaseName,
    /// One for each column.
    pub cells: Vec<Cell>,
    pub course: Course,
}

impl Row {
    /// The case's page in the newest run in which it went wrong, or else in the newest that has it.
    pub fn page(&self) -> Option<String> {
        let went_wrong =
            |cell: &&Cell| cell.mark.is_failure() || cell.mark == Mark::Result(Status::Flaky);
        let cell = self.cells.iter().rfind(went_wrong);
        let cell = cell.or(self.cells.iter().rfind(|cell| cell.run.is_some()))?;
        Some(links::case_page(
            cell.run?,
            &self.case.suite,
            &self.case.name,
        ))
    }
}

/// The runs of each column, and whether each can be read.
type WindowKey = Vec<Vec<(Digest, bool)>>;

/// The rows that earlier requests have found. On a night when all fails, that takes long.
#[derive(Default)]
pub(super) struct KnownRows(Mutex<HashMap<WindowKey, Arc<[Row]>>>);

pub(super) struct Window<'a> {
    known: &'a KnownRows,
    /// Oldest first, as are the columns.
    older: &'a [Night],
    /// There may be nights before those.
    is_cut: bool,
    pub columns: Vec<Column<'a>>,
}

/// What a run's summary says of a case. It names only the first cases that went wrong.
fn summary_mark(run: &Published, case: &CaseName) -> Mark {
    let Some(suite) = run.summary.suites.get(&case.suite) else {
        return Mark::Absent;
    };
    let at = suite.notable.partition_point(|(name, _)| *name < case.name);
    if let Some((name, status)) = suite.notable.get(at)
        && *name == case.name
    {
        return Mark::Result(*status);
    }
    let notable = suite
        .counts
        .failures()
        .saturating_add(suite.counts.of(Status::Flaky));
    if notable > suite.notable.len() as u64 {
        Mark::Unknown
    } else if suite.counts.of(Status::NotRun) > 0 {
        Mark::Absent
    } else {
        // It may also have been skipped, but either ends a spell of failures.
        Mark::Result(Status::Passed)
    }
}

/// Of several runs' marks, the one that ranks first stands.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Failure(Status),
    Unknown,
    OtherResult(Status),
    NoResult,
}

fn rank(mark: Mark) -> Rank {
    match mark {
        Mark::Result(status) if status.is_failure() => Rank::Failure(status),
        Mark::Unknown => Rank::Unknown,
        Mark::Result(status) => Rank::OtherResult(status),
        Mark::Absent | Mark::NoRun => Rank::NoResult,
    }
}

impl Column<'_> {
    fn cell(&self, case: &CaseName) -> Cell {
        let cells = self
            .night
            .runs
            .iter()
            .zip(&self.indexes)
            .map(|(run, index)| {
                let result = index.as_ref().and_then(|index| index.result(case.key));
                let mark = match (index, result) {
                    (_, Some(result)) => Mark::Result(result.status),
                    (Some(_), None) => Mark::Absent,
                    (None, None) => match summary_mark(run, case) {
                        Mark::Result(Status::Passed) => Mark::Unknown,
                        mark => mark,
                    },
                };
                Cell {
                    mark,
                    run: (mark != Mark::Absent).then_some(run.digest),
                    duration: result.map(|result| result.duration),
                }
            });
        cells.min_by_key(|cell| rank(cell.mark)).unwrap_or(Cell {
            mark: Mark::NoRun,
            run: None,
            duration: None,
        })
    }
}

impl<'a> Window<'a> {
    /// The last of `nights`.
    pub fn new(site: &'a Site, nights: &'a [Night], is_cut: bool) -> Self {
        let (older, shown) = nights.split_at(nights.len().saturating_sub(NIGHTS));
        let column = |night: &'a Night| Column {
            night,
            indexes: night
                .runs
                .iter()
                .map(|run| site.cache.index(run.digest).ok())
                .collect(),
        };
        Self {
            known: &site.rows,
            older,
            is_cut,
            columns: shown.iter().map(column).collect(),
        }
    }

    /// The position of the newest column that has runs.
    pub fn latest(&self) -> Option<usize> {
        self.columns
            .iter()
            .rposition(|column| !column.night.runs.is_empty())
    }

    pub fn row(&self, case: CaseName) -> Row {
        let cells = Vec::from_iter(self.columns.iter().map(|column| column.cell(&case)));
        let bundles = self.columns.iter().map(|column| column.night.bundle);
        let course = Course::of(cells.iter().map(|cell| cell.mark).zip(bundles));
        Row {
            case,
            cells,
            course,
        }
    }

    /// A row for each case that went wrong on some night. What fails now comes first, and of that
    /// what began to fail last.
    pub fn notable_rows(&self) -> Arc<[Row]> {
        let key = Vec::from_iter(self.columns.iter().map(|column| {
            let runs = column.night.runs.iter().zip(&column.indexes);
            runs.map(|(run, index)| (run.digest, index.is_some()))
                .collect()
        }));
        if let Some(rows) = self.known.0.lock().unwrap().get(&key) {
            return rows.clone();
        }
        let rows: Arc<[Row]> = self.find_notable_rows().into();
        let mut known = self.known.0.lock().unwrap();
        // An entry with no rows takes room too.
        if known
            .values()
            .map(|rows| rows.len() + NIGHTS)
            .sum::<usize>()
            > MAX_KNOWN_ROWS
        {
            known.clear();
        }
        known.insert(key, rows.clone());
        rows
    }

    fn find_notable_rows(&self) -> Vec<Row> {
        let latest = self.latest();
        let mut seen = HashSet::default();
        let mut rows = Vec::new();
        for (position, column) in self.columns.iter().enumerate().rev() {
            let limit = if Some(position) == latest {
                usize::MAX
            } else {
                FOLLOWED
            };
            for (run, index) in column.night.runs.iter().zip(&column.indexes) {
                let named;
                let cases = match index {
                    Some(index) => &index.overview.notable,
                    None => {
                        named = named_in_summary(run);
                        &named
                    }
                };
                for case in cases.iter().take(limit) {
                    if seen.insert(case.key) {
                        rows.push(self.row(case.clone()));
                    }
                }
            }
        }
        rows.sort_by_key(|row| {
            let fails_now = latest.is_some_and(|latest| row.cells[latest].mark.is_failure());
            let order = match row.course.trend {
                Trend::FailingSince(position) => (0, Reverse(position)),
                Trend::Unjudged(_) => (1, Reverse(0)),
                Trend::Flaky => (2, Reverse(row.course.flakes)),
                Trend::Fixed | Trend::Passing => (3, Reverse(0)),
            };
            (!fails_now, order)
        });
        rows
    }

    /// Whether a case began to fail on the newest night, which is not the first.
    pub fn is_new(&self, row: &Row) -> bool {
        let Trend::FailingSince(position) = row.course.trend else {
            return false;
        };
        position > 0 && Some(position) == self.latest()
    }

    /// The night on which a spell of failures began, and whether it may have begun earlier.
    fn start_of_spell(&self, row: &Row, position: usize) -> (&Night, bool) {
        let mut first = self.columns[position].night;
        let shown = self.columns.iter().zip(&row.cells).take(position);
        let shown = shown.map(|(column, cell)| (column.night, cell.mark));
        let older = self.older.iter().map(|night| {
            let marks = night.runs.iter().map(|run| summary_mark(run, &row.case));
            (
                night,
                marks.min_by_key(|mark| rank(*mark)).unwrap_or(Mark::NoRun),
            )
        });
        let mut is_unsure = false;
        for (night, mark) in older.chain(shown).rev() {
            if mark.has_passed() {
                return (first, is_unsure);
            } else if mark.is_failure() {
                first = night;
                is_unsure = false;
            } else if mark == Mark::Unknown {
                is_unsure = true;
            }
        }
        (first, is_unsure || self.is_cut)
    }

    /// Says so if a case passed on its last two nights, and each time took much longer than it usually
    /// did before. One slow night may be chance, or the cost of coming first in a process.
    pub fn slowdown(&self, row: &Row) -> Option<Html> {
        let passes = row
            .cells
            .iter()
            .filter(|cell| cell.mark == Mark::Result(Status::Passed));
        let mut earlier = Vec::from_iter(passes.filter_map(|cell| cell.duration));
        let now = earlier.pop()?.min(earlier.pop()?);
        earlier.sort();
        let usual = *earlier.get(earlier.len() / 2)?;
        is_much_slower(usual, now)
            .then(|| html! { span .chip.warn { "slower: it took " (seconds(usual)) } })
    }

    pub fn trend_in_words(&self, row: &Row) -> Html {
        html! { @match row.course.trend {
            Trend::FailingSince(position) => {
                @let (first, is_unsure) = self.start_of_spell(row, position);
                @if self.is_new(row) { span .chip.bad { "new" } " " }
                "failing since " (minute(first.time)) @if is_unsure { " or earlier" }
            },
            Trend::Flaky => span .chip.warn { "flaky" },
            Trend::Unjudged(Mark::Result(status)) => { "now " (status) },
            Trend::Unjudged(Mark::Unknown) => "its newest run cannot be read",
            Trend::Unjudged(_) => "not in the newest run",
            Trend::Fixed => "no longer failing",
            Trend::Passing => "passing",
        } }
    }
}

fn named_in_summary(run: &Published) -> Vec<CaseName> {
    let mut cases = Vec::new();
    for (suite, summary) in &run.summary.suites {
        cases.extend(
            summary
                .notable
                .iter()
                .map(|(name, _)| CaseName::new(suite, name)),
        );
    }
    cases
}
