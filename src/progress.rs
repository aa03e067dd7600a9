//! Progress on stderr: bars on a terminal, and plain lines now and then anywhere else.

use rockrun_record::Problem;
use std::{
    io::{IsTerminal, Write},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use indicatif::{ProgressBar, ProgressStyle};
use rockrun_record::{Event, Record, Status, Verdict};
use rockrun_registry::Progress;
use rockrun_report::printable;
use rockrun_runner::Observer;
use rockrun_sandbox::Level;

use crate::terminal::{self, bytes, coloured, count};

/// Work that is over sooner than this shows no bar.
const BAR_AFTER: Duration = Duration::from_millis(200);
const LINE_EVERY: Duration = Duration::from_secs(15);

/// Failures beyond this many are only counted until the end.
const LIVE_FAILURES: u64 = 200;

pub struct Display {
    task: Mutex<Option<Task>>,
    /// No test is running, so nothing is lost by leaving at once.
    pub idle: Arc<AtomicBool>,
    /// A signal has asked the run to end.
    pub interrupt: Arc<AtomicBool>,
    /// Shows neither a run's heading nor its failures as they happen.
    pub brief: AtomicBool,
    /// Shows what tests print, as they print it.
    pub verbose: AtomicBool,
}

/// What a task counts.
#[derive(Clone, Copy, PartialEq)]
enum Unit {
    Bytes,
    Cases,
}

struct Task {
    unit: Unit,
    done: u64,
    total: u64,
    failed: u64,
    /// The bytes that have been fetched while cases run.
    fetched: u64,
    reported: Instant,
    bar: Option<ProgressBar>,
}

impl Default for Display {
    fn default() -> Self {
        Self {
            task: Mutex::default(),
            idle: Arc::new(true.into()),
            interrupt: Arc::default(),
            brief: false.into(),
            verbose: false.into(),
        }
    }
}

impl Task {
    fn new(unit: Unit, total: u64) -> Self {
        Self {
            unit,
            done: 0,
            total,
            failed: 0,
            fetched: 0,
            reported: Instant::now(),
            bar: None,
        }
    }

    fn show(&mut self) {
        let is_terminal = || std::io::stderr().is_terminal();
        if self.bar.is_none()
            && (self.unit == Unit::Cases || self.reported.elapsed() > BAR_AFTER)
            && is_terminal()
        {
            let amounts = if self.unit == Unit::Cases {
                "{human_pos}/{human_len} cases{prefix} {msg:.red}"
            } else {
                "{decimal_bytes}/{decimal_total_bytes} {decimal_bytes_per_sec}"
            };
            let style = ProgressStyle::with_template(&format!(
                "{{elapsed_precise}} [{{bar:32}}] {amounts}"
            ))
            .expect("the template is valid");
            let bar = ProgressBar::new(self.total).with_style(style.progress_chars("=> "));
            bar.enable_steady_tick(Duration::from_millis(250));
            self.bar = Some(bar);
        }
        let fetched = || match self.fetched {
            0 => String::new(),
            total => format!(", {} fetched", bytes(total)),
        };
        if let Some(bar) = &self.bar {
            bar.set_prefix(fetched());
            bar.set_length(self.total.max(self.done));
            bar.set_position(self.done);
            bar.set_message(if self.failed > 0 {
                format!("{} failed", self.failed)
            } else {
                String::new()
            });
        } else if self.reported.elapsed() > LINE_EVERY {
            self.reported = Instant::now();
            terminal::status(match self.unit {
                Unit::Cases => format!(
                    "{} of {} cases, {} failed{}",
                    self.done,
                    self.total.max(self.done),
                    self.failed,
                    fetched()
                ),
                Unit::Bytes => format!("{} of {}", bytes(self.done), bytes(self.total)),
            });
        }
    }

    fn say(&self, line: String) {
        let print = || drop(writeln!(std::io::stderr(), "{line}"));
        match &self.bar {
            Some(bar) => bar.suspend(print),
            None => print(),
        }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        if let Some(bar) = &self.bar {
            bar.finish_and_clear();
        }
    }
}

impl Display {
    /// Ends the current task, and says how many bytes or cases it got through.
    pub fn clear(&self) -> u64 {
        self.task.lock().unwrap().take().map_or(0, |task| task.done)
    }

    fn report_fetch(&self) {
        let fetched = match self.task.lock().unwrap().take() {
            Some(task) if task.unit == Unit::Cases => task.fetched,
            Some(task) => task.done,
            None => 0,
        };
        if fetched > 100_000_000 {
            terminal::status(format_args!("fetched and verified {}", bytes(fetched)));
        }
    }
}

impl Progress for Display {
    fn expect(&self, bytes: u64) {
        let mut task = self.task.lock().unwrap();
        let task = task.get_or_insert_with(|| Task::new(Unit::Bytes, 0));
        if task.unit == Unit::Bytes {
            task.total += bytes;
        }
    }

    fn advance(&self, bytes: u64) {
        if let Some(task) = &mut *self.task.lock().unwrap() {
            match task.unit {
                Unit::Bytes => task.done += bytes,
                Unit::Cases => task.fetched += bytes,
            }
            task.show();
        }
    }

    fn is_cancelled(&self) -> bool {
        self.interrupt.load(Ordering::Relaxed) && !self.idle.load(Ordering::Relaxed)
    }
}

/// Whether an error may yet be laid on a case.
fn may_be_traced(record: &Record, problem: &Problem) -> bool {
    let Some(process) = problem.process else {
        return false;
    };
    let first = record.process(process).start.cases[0];
    record.plan.cases[first].flags.is_judged_alone()
}

impl Observer for Display {
    fn listing(&self, _: usize) {
        self.report_fetch();
    }

    fn begin(&self, record: &Record, cases: u64) {
        self.report_fetch();
        self.idle.store(false, Ordering::Relaxed);
        let header = record.header();
        if let Some(original) = header.replay_of {
            terminal::status(format_args!(
                "replaying {} of {}, seed {}, sandbox {}",
                original.short(),
                header.bundle_name,
                header.seed,
                header.host.level
            ));
        } else if !self.brief.load(Ordering::Relaxed) {
            let gpus = header.host.gpus_in_words();
            let shard = if header.shard.total > 1 {
                format!(", shard {}", header.shard)
            } else {
                String::new()
            };
            let name = &header.bundle_name;
            let bundle = header.bundle.short();
            let seed = header.seed;
            let level = header.host.level;
            terminal::status(format_args!(
                "{name} {bundle}: {} to run{shard}, seed {seed}, {gpus}, sandbox {level}",
                count(cases, "case")
            ));
            if level == Level::Landlock {
                terminal::note(
                    "without namespaces, tests use this host's userland and replay pins less; see `rockrun host`",
                );
            }
        }
        self.task
            .lock()
            .unwrap()
            .insert(Task::new(Unit::Cases, cases))
            .show();
    }

    fn events(&self, record: &Record, events: &[Event]) {
        let Some(task) = &mut *self.task.lock().unwrap() else {
            return;
        };
        let shows_failures =
            !self.brief.load(Ordering::Relaxed) && record.header().replay_of.is_none();
        for event in events {
            let (status, label, text) = match event {
                Event::Attempt(attempt) if !attempt.void => {
                    task.done += 1;
                    let status =
                        Status::of_verdict(attempt.verdict, record.plan.decision(attempt.case));
                    let is_unsettled = attempt.verdict == Verdict::Unclear
                        || attempt.may_be_tried_alone(&record.plan);
                    if !status.is_failure()
                        || is_unsettled
                        || record.plan.decision(attempt.case).excluded
                    {
                        continue;
                    }
                    task.failed += 1;
                    (
                        status,
                        status.name(),
                        format!(
                            "{} {}",
                            record.plan.suite(attempt.case).name,
                            record.plan.name(attempt.case)
                        ),
                    )
                }
                Event::Problem(problem) if may_be_traced(record, problem) => continue,
                Event::Problem(problem) => (Status::Failed, "error", record.problem_title(problem)),
                Event::DeviceLost { device, why, .. } => {
                    (Status::Failed, "retired", format!("{device}: {why}"))
                }
                _ => continue,
            };
            if shows_failures && task.failed <= LIVE_FAILURES {
                task.say(format!(
                    "{:>9} {}",
                    coloured(status, label).for_stderr(),
                    printable(&text)
                ));
            }
        }
        task.show();
    }

    fn wants_output(&self) -> bool {
        self.verbose.load(Ordering::Relaxed)
    }

    fn output(&self, suite: &str, lines: &str) {
        if let Some(task) = &*self.task.lock().unwrap() {
            for line in terminal::barred(lines) {
                task.say(format!("  {}{line}", printable(suite)));
            }
        }
    }

    fn end(&self) {
        self.report_fetch();
    }
}
