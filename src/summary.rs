//! A run's results on a terminal.

use console::style;
use rockrun_record::{Case, CaseId, Outcome, Record, Status, Stop, Verdict};
use rockrun_report::{Since, Subject, printable};

use crate::terminal::{self, coloured, count, out, seconds, styled};

/// This many failures are shown with their output, and of that, this many lines from each end.
const DETAILED: usize = 30;
const LINES: usize = 40;

/// Further failures get a line and their replay command, up to this many.
const NAMED: usize = 500;

/// Where more cases than this have one cause, the first stands for all, and this many are named.
const ALIKE: usize = 5;

/// Prints the start and the end of some output.
pub fn excerpt(text: &str) {
    let lines: Vec<&str> = text.lines().collect();
    let cut = |lines: &[&str]| {
        lines
            .iter()
            .map(|line| line.chars().take(2000).chain(['\n']).collect::<String>())
            .collect::<String>()
    };
    if lines.len() <= 2 * LINES + 1 {
        return terminal::quoted(&cut(&lines));
    }
    terminal::quoted(&cut(&lines[..LINES]));
    styled(
        style(format!(
            "  ... {} more lines; `rockrun show RUN -k NAME` prints all that was kept",
            lines.len() - 2 * LINES
        ))
        .dim(),
    );
    terminal::quoted(&cut(&lines[lines.len() - LINES..]));
}

pub fn heading(case: &Case) {
    let explanation = case.explanation();
    let why = if explanation.is_empty() {
        String::new()
    } else {
        format!(" ({explanation})")
    };
    let rounds = case
        .attempts
        .iter()
        .filter(|attempt| !attempt.void && attempt.verdict != Verdict::Unclear);
    let bad = rounds
        .clone()
        .filter(|attempt| attempt.verdict.is_bad())
        .count();
    let all = rounds.count();
    let rate = if all > 1 {
        format!(" [{bad} of {all} attempts failed]")
    } else {
        String::new()
    };
    styled(format_args!(
        "{} {}{rate}",
        coloured(case.status, case.status),
        printable(&format!("{} {}{why}", case.suite, case.name))
    ));
}

fn print_alike(record: &Record, others: &[CaseId]) {
    let names: Vec<&str> = others
        .iter()
        .take(ALIKE)
        .map(|&id| record.plan.name(id))
        .collect();
    let more = if others.len() > names.len() {
        ", ..."
    } else {
        ""
    };
    let names = names.join(", ");
    out(format_args!(
        "  {} more with this cause: {}{more}",
        others.len(),
        printable(&names)
    ));
}

fn print_failures(subject: &Subject) {
    let record = subject.record;
    let groups = subject.failure_groups();
    // Each entry is a case, and the others for which it stands.
    let mut entries: Vec<(CaseId, &[CaseId])> = Vec::new();
    for group in &groups {
        if group.cases.len() > ALIKE {
            entries.push((group.cases[0], &group.cases[1..]));
        } else {
            entries.extend(group.cases.iter().map(|&id| (id, &[][..])));
        }
    }
    let new = subject.new_failures();
    entries.sort_by_key(|(id, _)| (!new.contains(id), *id));
    for (at, &(id, others)) in entries.iter().take(NAMED).enumerate() {
        let case = record.case(id);
        if at < DETAILED {
            out("");
        }
        heading(&case);
        if at < DETAILED
            && let Some(attempt) = case.deciding_attempt()
        {
            excerpt(&record.account(attempt));
        }
        if case.status == Status::UnexpectedPass {
            out(
                "  it passes, so remove the rule that says it fails, or give the rule `flaky = true`",
            );
        } else {
            out(format_args!("  {}", subject.replay_command(Some(&case))));
        }
        if !others.is_empty() {
            print_alike(record, others);
        }
    }
    match entries
        .iter()
        .skip(NAMED)
        .map(|(_, others)| 1 + others.len())
        .sum::<usize>()
    {
        0 => {}
        more => out(format_args!(
            "... and {more} more; --json, --junit and --html have them all"
        )),
    }
}

pub fn print(subject: &Subject) {
    let record = subject.record;
    print_failures(subject);
    for problem in record.problems.iter().take(DETAILED) {
        let text = record.problem_title(problem);
        styled(format_args!(
            "\n{} {}",
            coloured(Status::Failed, "error"),
            printable(&text)
        ));
        excerpt(&record.problem_account(problem));
        if problem.process.is_some() {
            out(format_args!("  {}", subject.replay_command(None)));
        }
    }
    out("");
    if let Some(Since { digest, diff, .. }) = &subject.since {
        out(format_args!(
            "since {}: {}, {} fixed",
            digest.short(),
            count(diff.new_failures.len(), "new failure"),
            diff.fixes.len()
        ));
    }
    if let Some(range) = subject.commits() {
        out(format_args!("commits: {}", printable(&range.to_string())));
    }
    conclude(subject);
}

/// The last lines: what the run comes to, and its hash.
pub fn conclude(subject: &Subject) {
    let record = subject.record;
    let counts = record.counts();
    for note in record.notes.iter().take(DETAILED) {
        out(format_args!("note: {note}"));
    }
    for change in &record.header().altered {
        out(format_args!("altered: {change}"));
    }
    if let Some(earlier) = record.header().changed_since {
        let unchanged = counts.of(Status::Unchanged);
        let to_run = counts.total() - unchanged - counts.of(Status::Excluded);
        out(format_args!(
            "since {}: {unchanged} unchanged, {to_run} to run",
            earlier.short()
        ));
    }
    match record.stop() {
        Some(Stop::FailFast) => out("stopped at the first failure"),
        Some(Stop::Interrupted) => out("interrupted"),
        Some(Stop::CannotRun(why)) => out(format_args!("stopped: {why}")),
        None if counts.total() > 0 && counts.total() == counts.of(Status::Excluded) => {
            let reasons: std::collections::BTreeSet<String> =
                record.cases().map(|case| case.explanation()).collect();
            out(format_args!(
                "every selected case is excluded: {}",
                reasons.into_iter().take(5).collect::<Vec<_>>().join("; ")
            ));
        }
        None => {}
    }
    let outcome = record.outcome();
    let word = if outcome == Outcome::NothingRan && counts.total() == 0 {
        "Nothing matched"
    } else {
        outcome.title()
    };
    let colour_of = match outcome {
        Outcome::Passed => Status::Passed,
        Outcome::Failed | Outcome::CouldNotRun => Status::Failed,
        Outcome::NothingRan => Status::NotRun,
    };
    let verdict = coloured(colour_of, word.to_uppercase()).bold();
    let errors = if record.problems.is_empty() {
        String::new()
    } else {
        format!(
            ", {} outside any case",
            count(record.problems.len(), "error")
        )
    };
    let duration = record.duration();
    styled(format_args!(
        "{verdict}: {counts}{errors} in {}",
        seconds(duration)
    ));
    if let Some(digest) = subject.digest {
        out(format_args!("run {digest}"));
    }
}
