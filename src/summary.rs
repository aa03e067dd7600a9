//! A run's results, on a terminal and in the files that were asked for.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    path::Path,
};

use console::style;
use rockrun_registry::Digest;
use rockrun_runner::{
    Error, Result,
    diff::RunDiff,
    record::{Case, Outcome, Record, Status, Stop, Verdict},
    report::{self, Subject, printable},
};

use crate::{
    args::ReportArgs,
    context::Context,
    terminal::{self, coloured, count, out, seconds, styled},
};

/// This many failures are shown with their output, and of that, this many lines from each end.
const DETAILED: usize = 30;
const LINES: usize = 40;

/// Further failures get a line and their replay command, up to this many.
const NAMED: usize = 500;

type Writer = fn(&Subject, &mut dyn Write) -> io::Result<()>;

/// Report files, checked before any test runs.
pub struct Reports<'a> {
    files: Vec<(&'a Path, Writer)>,
    /// Other steps write there too, so it is added to.
    step_summary: Option<&'a Path>,
    baseline: Option<(Digest, Record)>,
}

fn unwritable(path: &Path, why: io::Error) -> Error {
    Error::input(format!("cannot write {}: {why}", path.display()))
}

impl<'a> Reports<'a> {
    /// Empties each file, so that a run that cannot start leaves no earlier run's results there.
    pub fn prepare(context: &Context, args: &'a ReportArgs) -> Result<Self> {
        let wanted: [(_, Writer); 3] =
            [(&args.json, report::write_json), (&args.junit, report::write_junit), (&args.html, report::write_html)];
        let files: Vec<(&Path, Writer)> =
            wanted.into_iter().filter_map(|(path, writer)| Some((path.as_deref()?, writer))).collect();
        if let Some(at) = (1..files.len()).find(|&at| files[..at].iter().any(|(path, _)| *path == files[at].0)) {
            return Err(Error::input(format!("two reports cannot both go to {}", files[at].0.display())));
        }
        for (path, _) in files.iter().filter(|(path, _)| *path != "-") {
            let create = || path.parent().map_or(Ok(()), std::fs::create_dir_all).and_then(|()| File::create(path));
            create().map_err(|why| unwritable(path, why))?;
        }
        let step_summary = args.step_summary.as_deref().filter(|path| !path.is_empty()).map(Path::new);
        Ok(Self { files, step_summary, baseline: context.earlier_record(args.baseline.as_ref())? })
    }

    /// Whether stdout is free for people to read.
    pub fn leaves_stdout(&self) -> bool {
        self.files.iter().all(|(path, _)| *path != "-")
    }

    pub fn subject<'s>(&'s self, digest: Digest, record: &'s Record) -> Subject<'s> {
        Subject {
            since: self.baseline.as_ref().map(|(digest, baseline)| (*digest, RunDiff::new(baseline, record))),
            ..Subject::new(digest, record)
        }
    }

    pub fn write(&self, subject: &Subject) -> Result<()> {
        for (path, writer) in &self.files {
            let write = || {
                let file: Box<dyn Write> =
                    if *path == "-" { Box::new(io::stdout().lock()) } else { Box::new(File::create(path)?) };
                let mut file = BufWriter::with_capacity(1 << 16, file);
                writer(subject, &mut file).and_then(|()| file.flush())
            };
            write().or_else(|why| {
                if why.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(unwritable(path, why)) }
            })?;
        }
        self.step_summary.map_or(Ok(()), |path| {
            let file = File::options().create(true).append(true).open(path);
            file.and_then(|mut file| report::write_step_summary(subject, &mut file))
                .map_err(|why| unwritable(path, why))
        })
    }

    /// Prints the results, and writes the files.
    pub fn deliver(&self, digest: Digest, record: &Record) -> Result<()> {
        let subject = self.subject(digest, record);
        if self.leaves_stdout() {
            print(&subject);
        }
        self.write(&subject)
    }
}

/// Prints the start and the end of some output.
pub fn excerpt(text: &str) {
    let lines: Vec<&str> = text.lines().collect();
    let cut = |lines: &[&str]| {
        lines.iter().map(|line| line.chars().take(2000).chain(['\n']).collect::<String>()).collect::<String>()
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
    let why = Some(case.explanation()).filter(|why| !why.is_empty()).map(|why| format!(" ({why})")).unwrap_or_default();
    let rounds = case.attempts.iter().filter(|attempt| !attempt.void && attempt.verdict != Verdict::Unclear);
    let (bad, all) = (rounds.clone().filter(|attempt| attempt.verdict.is_bad()).count(), rounds.count());
    let rate = if all > 1 { format!(" [{bad} of {all} attempts failed]") } else { String::new() };
    styled(format_args!(
        "{} {}{rate}",
        coloured(case.status, case.status),
        printable(&format!("{} {}{why}", case.suite, case.name), false)
    ));
}

pub fn print(subject: &Subject) {
    let record = subject.record;
    let mut failures = record.cases().filter(Case::is_notable);
    for (at, case) in failures.by_ref().take(NAMED).enumerate() {
        if at < DETAILED {
            out("");
        }
        heading(&case);
        case.telling().iter().filter(|_| at < DETAILED).for_each(|attempt| excerpt(&record.output(attempt)));
        out(format_args!("  {}", subject.replay_command(Some(&case))));
    }
    match failures.count() {
        0 => {}
        more => out(format_args!("... and {more} more; --json, --junit and --html have them all")),
    }
    for problem in record.problems.iter().take(DETAILED) {
        let text = record.problem_title(problem);
        styled(format_args!("\n{} {}", coloured(Status::Failed, "error"), printable(&text, false)));
        excerpt(&record.problem_output(problem));
        problem.process.iter().for_each(|_| out(format_args!("  {}", subject.replay_command(None))));
    }
    out("");
    if let Some((digest, diff)) = &subject.since {
        out(format_args!(
            "since {}: {}, {} fixed",
            digest.short(),
            count(diff.new_failures.len(), "new failure"),
            diff.fixes.len()
        ));
    }
    conclude(subject);
}

/// The last lines: what the run comes to, and its hash.
pub fn conclude(subject: &Subject) {
    let (record, counts) = (subject.record, subject.record.counts());
    record.notes.iter().take(DETAILED).for_each(|note| out(format_args!("note: {note}")));
    record.header().altered.iter().for_each(|change| out(format_args!("altered: {change}")));
    match record.stop() {
        Some(Stop::FailFast) => out("stopped at the first failure"),
        Some(Stop::Interrupted) => out("interrupted"),
        Some(Stop::CannotRun(why)) => out(format_args!("stopped: {why}")),
        None if counts.total() > 0 && counts.total() == counts.of(Status::Excluded) => {
            let reasons: std::collections::BTreeSet<String> = record.cases().map(|case| case.explanation()).collect();
            out(format_args!(
                "every selected case is excluded: {}",
                reasons.into_iter().take(5).collect::<Vec<_>>().join("; ")
            ));
        }
        None => {}
    }
    let outcome = record.outcome();
    let word = if outcome == Outcome::NothingRan && counts.total() == 0 { "Nothing matched" } else { outcome.title() };
    let like = match outcome {
        Outcome::Passed => Status::Passed,
        Outcome::Failed | Outcome::CouldNotRun => Status::Failed,
        Outcome::NothingRan => Status::NotRun,
    };
    let verdict = coloured(like, word.to_uppercase()).bold();
    let errors = if record.problems.is_empty() {
        String::new()
    } else {
        format!(", {} outside any case", count(record.problems.len(), "error"))
    };
    let duration = record.duration();
    styled(format_args!("{verdict}: {counts}{errors} in {}", seconds(duration)));
    out(format_args!("run {}", subject.digest));
}
