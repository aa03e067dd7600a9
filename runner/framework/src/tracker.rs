//! Keeps account of one process's cases, whatever its framework.
//!
//! A case passes only by being claimed and then ended here. One that is never mentioned gets no
//! verdict at all, and the dispatcher sees to it.

use std::{
    cell::OnceCell,
    io, mem,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use rockrun_bundler::SuiteId;
use rockrun_host::fault_messages;
use rockrun_record::{
    Attempt, Capture, CaseFlags, CaseId, Detail, Event, Importance, Log, Output, Plan, Problem,
    ProcessId, Secrets, Verdict,
};
use rockrun_sandbox::Ending;

use super::{Disobedience, Finish, Framework};

/// Work between cases, such as a suite's set-up, gets the limit of a case, but no less than this.
const MIN_BETWEEN: Duration = Duration::from_secs(10);

/// A case of a batch.
#[derive(Clone, Copy)]
pub struct Member<'a> {
    pub id: CaseId,
    pub name: &'a str,
    pub flags: CaseFlags,
    pub timeout: Duration,
}

impl<'a> Member<'a> {
    pub fn of(plan: &'a Plan, id: CaseId) -> Self {
        Self {
            id,
            name: plan.name(id),
            flags: plan.cases[id].flags,
            timeout: plan.decision(id).timeout,
        }
    }
}

/// One start of a case by the framework.
#[derive(Clone, Debug)]
pub enum Ticket {
    Member {
        at: u32,
        order: u32,
    },
    /// The framework ran something that was not asked for.
    Unrequested(Box<str>),
    /// The framework ran this as part of a whole entry.
    Found(Box<str>),
}

/// What came of a case.
pub struct Report {
    pub verdict: Verdict,
    pub duration: Duration,
    pub detail: Detail,
}

impl Report {
    pub fn into_attempt(
        self,
        case: CaseId,
        process: ProcessId,
        order: u32,
        secrets: &Secrets,
    ) -> Attempt {
        let Self {
            verdict,
            duration,
            mut detail,
        } = self;
        let has_detail =
            detail.output.is_some() || !detail.cause.is_empty() || !detail.site.is_empty();
        let detail = if has_detail {
            detail.cause = secrets.masked(detail.cause);
            detail.site = secrets.masked(detail.site);
            Some(Box::new(detail))
        } else {
            None
        };
        let microseconds = duration.as_micros() as u64;
        Attempt {
            case,
            process,
            order,
            verdict,
            microseconds,
            detail,
            void: false,
        }
    }
}

/// A case that came to light inside a command, or inside an entry that ran whole.
pub struct Found {
    pub name: String,
    pub report: Report,
}

/// The cases that ran inside a process's one planned case.
pub struct Inside {
    /// What came of the planned case. It is not among the events.
    pub whole: Attempt,
    pub cases: Vec<Found>,
    /// Nothing ended early, and nothing failed outside these cases.
    pub is_complete: bool,
}

/// What is known of a process once it has ended, beyond its events.
pub struct Closed {
    /// What it printed outside its cases.
    pub output: Option<Output>,
    /// That output belongs with its cases'.
    pub is_shared: bool,
    /// It leaked or ended badly after its last case, and nothing else is wrong outside its cases.
    pub has_bad_exit: bool,
    pub inside: Option<Inside>,
}

/// A case that waits this long for files may fail by a time limit of its own.
const LONG_WAIT: Duration = Duration::from_millis(500);

/// Times what is running now.
#[derive(Default)]
struct Clock {
    /// The running case's limit. There is none between cases.
    limit: Option<Duration>,
    /// When [`Tracker::overdue`] first looked at this clock.
    since: Option<Instant>,
    /// How long the process has waited for files since then.
    paused: Duration,
}

pub struct Tracker<'a> {
    pub members: &'a [Member<'a>],
    /// What belongs to no case.
    pub outside: Capture<'a>,
    pub events: Vec<Event>,
    /// When the first case began.
    pub first_start: Option<Instant>,
    /// How many cases went wrong, unrequested ones included.
    pub failures: u32,
    pub has_problem: bool,
    /// Why output could not be stored.
    pub broken: Option<io::Error>,
    /// Whether its suite starts over if the program disobeys. A replay never does.
    pub can_start_over: bool,
    /// Whether a case that fails after a long wait for files is run again instead.
    pub can_repeat_cases: bool,
    /// Why the suite is to start over. From then on, nothing is reported.
    pub disobedience: Option<Disobedience>,
    /// The attempt at a process's only case, where what follows the case may change it.
    held: Option<Attempt>,
    found: Option<Vec<Found>>,
    found_all: bool,
    framework: &'static dyn Framework,
    suite: SuiteId,
    process: ProcessId,
    log: &'a Log,
    secrets: &'a Secrets,
    by_name: OnceCell<HashMap<&'a str, u32>>,
    claimed: Vec<bool>,
    claims: u32,
    /// Cases usually run in the order in which they were listed.
    expected: usize,
    repeats: HashMap<String, u32>,
    clock: Clock,
    /// How long each case has waited for files, by the order in which they started.
    waits: HashMap<u32, Duration>,
    /// The limit on work between cases.
    between: Duration,
    has_blamed_a_case: bool,
}

impl<'a> Tracker<'a> {
    pub fn new(
        members: &'a [Member<'a>],
        framework: &'static dyn Framework,
        suite: SuiteId,
        process: ProcessId,
        log: &'a Log,
        secrets: &'a Secrets,
    ) -> Self {
        Self {
            members,
            outside: Capture::new(secrets),
            events: Vec::new(),
            first_start: None,
            failures: 0,
            has_problem: false,
            broken: None,
            can_start_over: false,
            can_repeat_cases: false,
            waits: HashMap::default(),
            disobedience: None,
            held: None,
            found: None,
            found_all: false,
            framework,
            suite,
            process,
            log,
            secrets,
            by_name: OnceCell::new(),
            claimed: vec![false; members.len()],
            claims: 0,
            expected: 0,
            repeats: HashMap::default(),
            clock: Clock::default(),
            between: members
                .iter()
                .map(|member| member.timeout)
                .max()
                .unwrap_or_default()
                .max(MIN_BETWEEN),
            has_blamed_a_case: false,
        }
    }

    fn position(&self, name: &str) -> Option<usize> {
        if self
            .members
            .get(self.expected)
            .is_some_and(|member| member.name == name)
        {
            return Some(self.expected);
        }
        let by_name = self.by_name.get_or_init(|| {
            self.members
                .iter()
                .map(|member| member.name)
                .zip(0..)
                .collect()
        });
        by_name.get(name).map(|&at| at as usize)
    }

    /// Whether the batch has a case of this name that has not started.
    pub fn awaits(&self, name: &str) -> bool {
        self.position(name).is_some_and(|at| !self.claimed[at])
    }

    pub fn awaited(&self) -> Vec<&'a str> {
        self.members
            .iter()
            .zip(&self.claimed)
            .filter(|(_, claimed)| !**claimed)
            .map(|(member, _)| member.name)
            .collect()
    }

    /// The position of the case that a start under this name stands for. A repeated name stands for
    /// the next of its numbered twins.
    fn position_to_claim(&mut self, name: &str) -> Option<usize> {
        let first = self.position(name);
        if let Some(at) = first
            && !self.claimed[at]
        {
            return Some(at);
        }
        let earlier_starts = if first.is_some() { 1 } else { 0 };
        let starts = self
            .repeats
            .entry(name.to_owned())
            .or_insert(earlier_starts);
        *starts += 1;
        let twin = format!("{name} #{starts}");
        self.position(&twin)
            .filter(|&at| !self.claimed[at] && self.members[at].flags.contains(CaseFlags::NUMBERED))
    }

    /// Notes that the framework has started a case, and starts its clock.
    pub fn claim(&mut self, name: &str) -> Ticket {
        let at = self.position_to_claim(name);
        self.first_start.get_or_insert_with(Instant::now);
        if at.is_none() && self.runs_whole() {
            self.restart_clock(Some(self.members[0].timeout));
            return match self.repeats[name] {
                1 => Ticket::Found(name.into()),
                number => Ticket::Found(format!("{name} #{number}").into()),
            };
        }
        self.restart_clock(at.map(|at| self.members[at].timeout));
        let Some(at) = at else {
            if self.can_start_over && !self.came_along(name) {
                self.disobeyed(Disobedience::Unrequested(name.into()));
            }
            return Ticket::Unrequested(name.into());
        };
        let order = self.claims;
        self.claims += 1;
        self.claimed[at] = true;
        self.expected = at + 1;
        Ticket::Member {
            at: at as u32,
            order,
        }
    }

    fn set_aside(&mut self, attempt: Attempt, member: u32) {
        let name = self.members[member as usize].name;
        self.note(format!(
            "{name} ran again, since it failed after waiting for files"
        ));
        self.events.push(Event::Attempt(Attempt {
            void: true,
            ..attempt
        }));
    }

    fn runs_whole(&self) -> bool {
        self.members[0].flags.contains(CaseFlags::WHOLE)
    }

    /// Whether its one case answers for how the process ends.
    fn is_one_cases_process(&self) -> bool {
        matches!(self.members, [only] if only.flags.is_judged_alone())
    }

    /// The first reason stands.
    pub fn disobeyed(&mut self, how: Disobedience) {
        if self.can_start_over {
            self.disobedience.get_or_insert(how);
        }
    }

    /// Takes the cases that ran inside the process's one case, before that ends.
    pub fn found(&mut self, cases: Vec<Found>, is_complete: bool) {
        let failed = cases.iter().filter(|case| case.report.verdict.is_bad());
        self.failures += failed.count() as u32;
        self.found = Some(cases);
        self.found_all = is_complete;
    }

    pub fn note(&mut self, text: String) {
        self.events.push(Event::Note(self.secrets.masked(text)));
    }

    /// Restarts the clock: for a case with this limit, or for what lies between cases.
    pub fn restart_clock(&mut self, limit: Option<Duration>) {
        self.clock = Clock {
            limit,
            ..Clock::default()
        };
    }

    /// Takes time in which the process waited for files off every clock.
    pub fn pause(&mut self, waited: Duration) {
        if self.clock.since.is_some() {
            self.clock.paused += waited;
        }
        if let Some(first) = &mut self.first_start {
            *first += waited;
        }
        if let Some(order) = self.claims.checked_sub(1) {
            *self.waits.entry(order).or_default() += waited;
        }
    }

    /// Why the process has taken too long, if it has. Reading the time here, and not for each case,
    /// keeps cases cheap.
    pub fn overdue(&mut self, began: Instant, startup: Duration) -> Option<String> {
        let shown = humantime::format_duration;
        let elapsed = self
            .clock
            .since
            .get_or_insert_with(Instant::now)
            .elapsed()
            .saturating_sub(self.clock.paused);
        if self.first_start.is_none() {
            if began.elapsed() > startup {
                return Some(format!("started no case within {}", shown(startup)));
            }
            return None;
        }
        match self.clock.limit {
            Some(limit) if elapsed > limit => Some(format!("timed out after {}", shown(limit))),
            None if elapsed > self.between => {
                Some(format!("hung for {} outside any case", shown(self.between)))
            }
            _ => None,
        }
    }

    pub fn capture(&self) -> Capture<'a> {
        Capture::new(self.secrets)
    }

    /// Moves output to the log.
    pub fn store(&mut self, capture: Capture, importance: Importance) -> Option<Output> {
        match capture.store(self.log, importance) {
            Ok(output) => output,
            Err(why) => {
                self.broken = Some(why);
                None
            }
        }
    }

    /// Gives a case its verdict.
    pub fn end(&mut self, ticket: Ticket, mut report: Report) {
        if self.disobedience.is_some() {
            return;
        }
        let is_bad = report.verdict.is_bad();
        self.failures += u32::from(is_bad);
        match ticket {
            Ticket::Member { at, order } => {
                let case = self.members[at as usize].id;
                let waited = self.waits.get(&order).copied().unwrap_or_default();
                report.duration = report.duration.saturating_sub(waited);
                let attempt = report.into_attempt(case, self.process, order, self.secrets);
                if self.can_repeat_cases
                    && waited > LONG_WAIT
                    && matches!(attempt.verdict, Verdict::Failed | Verdict::Crashed)
                {
                    self.set_aside(attempt, at);
                } else if self.found.is_some() || self.is_one_cases_process() {
                    self.held = Some(attempt);
                } else {
                    self.events.push(Event::Attempt(attempt));
                }
            }
            Ticket::Found(name) => {
                let name = name.into();
                self.found
                    .get_or_insert_default()
                    .push(Found { name, report });
            }
            Ticket::Unrequested(name) if is_bad && !self.came_along(&name) => {
                self.problem(
                    format!("{name} failed, having run unasked or a second time"),
                    report.detail.output,
                );
            }
            Ticket::Unrequested(_) => {}
        }
    }

    /// Ends the running case of a framework that says all there is to say of it at once.
    pub fn end_with_output(
        &mut self,
        ticket: Ticket,
        verdict: Verdict,
        duration: Duration,
        mut site: String,
        output: Capture,
    ) {
        if !verdict.is_bad() {
            site.clear();
        }
        let output = self.store(output, verdict.into());
        let detail = Detail {
            cause: String::new(),
            site,
            output,
        };
        self.end(
            ticket,
            Report {
                verdict,
                duration,
                detail,
            },
        );
        self.restart_clock(None);
    }

    /// Whether the framework cannot tell this name from one that was asked for. Such a case gets
    /// its own verdict elsewhere, if it is planned at all.
    fn came_along(&self, name: &str) -> bool {
        self.members.iter().any(|member| {
            let asked = member.flags.own_name(member.name);
            if asked == name {
                member.flags.contains(CaseFlags::SHARES_NAME)
            } else {
                self.framework.also_selects(asked, name)
            }
        })
    }

    /// Blames the end of the process on a case that was running.
    pub fn blame_ending(&mut self, ticket: Ticket, ending: &Ending, output: Capture, site: String) {
        if *ending == Ending::Stopped {
            return;
        }
        let fault = fault_messages()
            .find(|(printed, _)| output.mentions(printed) || self.outside.mentions(printed));
        let cause = match (fault, ending) {
            (Some((_, fault)), _) => format!("{fault}, {ending}"),
            (None, Ending::Exit(_)) => format!("{ending} in the middle of the case"),
            (None, _) => ending.to_string(),
        };
        let verdict = match ending {
            Ending::TimedOut(_) => Verdict::TimedOut,
            Ending::NotStarted(_) => Verdict::Failed,
            _ => Verdict::Crashed,
        };
        self.has_blamed_a_case |= matches!(ticket, Ticket::Member { .. });
        let duration = self
            .clock
            .since
            .map(|since| since.elapsed())
            .unwrap_or_default();
        let output = self.store(output, Importance::Failure);
        self.end(
            ticket,
            Report {
                verdict,
                duration,
                detail: Detail {
                    cause,
                    site,
                    output,
                },
            },
        );
    }

    /// Records a failure that is no case's.
    pub fn problem(&mut self, message: String, output: Option<Output>) {
        if self.disobedience.is_some() {
            return;
        }
        self.has_problem = true;
        let message = self.secrets.masked(message);
        self.events.push(Event::Problem(Problem {
            suite: self.suite,
            process: Some(self.process),
            message,
            output,
        }));
    }

    /// What went wrong with the process that no case or earlier problem accounts for.
    fn unexplained_failure(&self, ending: &Ending, finish: &Finish) -> Option<String> {
        if *ending == Ending::Stopped || self.has_blamed_a_case {
            return None;
        }
        // A failed case would otherwise explain the exit code that a sanitizer's report also gives.
        let leaked = *ending != Ending::Exit(0) && self.outside.mentions("ERROR: LeakSanitizer");
        let how = match ending {
            Ending::Exit(_) | Ending::Signal(_) => format!("the process ended with {ending}"),
            Ending::TimedOut(why) => format!("the process {why}"),
            _ => ending.to_string(),
        };
        if self.claims == 0 && self.found.is_none() && !self.has_problem {
            let unreported = self.awaited();
            Some(format!(
                "{how}, and reported none of its {} cases, such as {}",
                unreported.len(),
                unreported[0]
            ))
        } else if leaked {
            Some(format!("a leak was reported at exit, and {how}"))
        } else if finish.clean || self.has_problem {
            None
        } else if self.runs_whole() {
            Some(how)
        } else if self.is_one_cases_process() {
            Some(format!("{how}, after the case"))
        } else {
            Some(format!("{how}, and no case accounts for that"))
        }
    }

    /// Notices a process that had no reason to leave a case out, and did.
    fn check_for_missing_cases(&mut self, ending: &Ending, finish: &Finish) {
        let ended_well = match ending {
            Ending::Exit(code) => finish.complete || (*code == 0 && self.claims == 0),
            _ => false,
        };
        let is_excused = self.failures > 0 || self.has_problem || self.runs_whole();
        if ended_well
            && !is_excused
            && let Some(at) = self.claimed.iter().position(|claimed| !claimed)
        {
            self.disobeyed(Disobedience::Missing(self.members[at].name.into()));
        }
    }

    /// Ends an entry that ran whole, and whose follower knew only of the cases inside it.
    fn end_whole(&mut self, ending: &Ending, failure: Option<String>) {
        let ticket = self.claim(self.members[0].name);
        self.found_all = failure.is_none();
        let verdict = if self.found_all {
            Verdict::Passed
        } else {
            Verdict::Failed
        };
        let detail = Detail {
            cause: failure.unwrap_or_default(),
            ..Detail::default()
        };
        if *ending != Ending::Stopped {
            self.end(
                ticket,
                Report {
                    verdict,
                    duration: Duration::ZERO,
                    detail,
                },
            );
        }
    }

    /// Judges the process itself.
    pub fn close(&mut self, ending: &Ending, finish: &Finish) -> Closed {
        self.check_for_missing_cases(ending, finish);
        let failure = self.unexplained_failure(ending, finish);
        let has_bad_exit = failure.is_some() && self.claims > 0 && !self.has_problem;
        let mut is_shared = finish.shared;
        if self.runs_whole() && self.claims == 0 {
            is_shared |= failure.is_some();
            self.end_whole(ending, failure);
        } else if let Some(message) = failure {
            match &mut self.held {
                Some(attempt) if !attempt.verdict.is_bad() => {
                    attempt.verdict = Verdict::Failed;
                    attempt.detail.get_or_insert_default().cause = message;
                    self.failures += 1;
                    is_shared = true;
                }
                // A checker's exit code takes the place of the framework's own.
                Some(_) if self.members[0].flags.contains(CaseFlags::CHECKED) => is_shared = true,
                _ => self.problem(message, None),
            }
        }
        let mut inside = None;
        match (self.held.take(), self.found.take()) {
            (Some(whole), Some(cases)) => {
                inside = Some(Inside {
                    whole,
                    cases,
                    is_complete: self.found_all,
                })
            }
            (held, _) => self.events.extend(held.map(Event::Attempt)),
        }
        let outside = mem::replace(&mut self.outside, Capture::new(self.secrets));
        let importance = if self.failures > 0 || self.has_problem {
            Importance::Failure
        } else {
            Importance::Routine
        };
        Closed {
            output: self.store(outside, importance),
            is_shared,
            has_bad_exit,
            inside,
        }
    }
}
