//! `--junit`, in the form that Jenkins's schema and most CI services accept.
//!
//! The XML is streamed. The `quick-junit` crate builds a whole report in memory, which for a
//! million cases costs about 370 MB and 0.9 s more.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    time::Duration,
};

use quick_xml::{
    Writer,
    events::{BytesDecl, BytesEnd, BytesStart, BytesText, Event},
};
use rockrun_record::{Case, CaseId, Problem, Record, Source, Status};

use crate::{
    Subject,
    text::{printable, printable_lines, reason},
};

type Xml<'a> = Writer<&'a mut dyn Write>;

/// One `<testsuite>`. Its counts are attributes, so they are needed before its first case is
/// written.
#[derive(Default)]
struct TestSuite<'a> {
    cases: Vec<CaseId>,
    problems: Vec<&'a Problem>,
    failures: usize,
    errors: usize,
    skipped: usize,
    time: Duration,
}

impl TestSuite<'_> {
    fn tests(&self) -> usize {
        self.cases.len() + self.problems.len()
    }
}

/// The element that gives the result of a case that did not simply pass.
#[derive(Clone, Copy)]
enum ResultElement {
    Failure,
    Error,
    Skipped,
    FlakyFailure,
}

impl ResultElement {
    fn of(case: &Case) -> Option<Self> {
        match case.status {
            Status::Passed => None,
            Status::Crashed | Status::TimedOut | Status::NotRun => Some(Self::Error),
            _ if case.fails => Some(Self::Failure),
            Status::Unchanged | Status::Skipped | Status::Excluded | Status::KnownFailure => {
                Some(Self::Skipped)
            }
            _ => Some(Self::FlakyFailure),
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Failure => "failure",
            Self::Error => "error",
            Self::Skipped => "skipped",
            Self::FlakyFailure => "flakyFailure",
        }
    }
}

pub fn write_junit(subject: &Subject, out: &mut dyn Write) -> io::Result<()> {
    let record = subject.record;
    let suites = test_suites(record);
    let tests: usize = suites.values().map(TestSuite::tests).sum();
    let failures: usize = suites.values().map(|suite| suite.failures).sum();
    let errors: usize = suites.values().map(|suite| suite.errors).sum();

    let mut xml = Writer::new_with_indent(out, ' ', 2);
    xml.write_event(Event::Decl(BytesDecl::new("1.0", Some("UTF-8"), None)))?;
    open(
        &mut xml,
        "testsuites",
        &[
            ("name", &printable(&record.header().bundle_name)),
            ("tests", &tests.to_string()),
            ("failures", &failures.to_string()),
            ("errors", &errors.to_string()),
            ("time", &seconds(record.duration())),
        ],
    )?;
    for (name, suite) in &suites {
        write_suite(&mut xml, subject, &printable(name), suite)?;
    }
    close(&mut xml, "testsuites")?;
    writeln!(xml.into_inner())
}

fn test_suites(record: &Record) -> BTreeMap<&str, TestSuite<'_>> {
    let mut suites = BTreeMap::<&str, TestSuite>::new();
    for case in record.cases() {
        let suite = suites.entry(case.suite).or_default();
        suite.cases.push(case.id);
        suite.time = suite.time.saturating_add(case.duration());
        match ResultElement::of(&case) {
            Some(ResultElement::Failure) => suite.failures += 1,
            Some(ResultElement::Error) => suite.errors += 1,
            Some(ResultElement::Skipped) => suite.skipped += 1,
            Some(ResultElement::FlakyFailure) | None => {}
        }
    }
    for problem in &record.problems {
        let suite = suites
            .entry(&record.plan.suites[problem.suite].name)
            .or_default();
        suite.problems.push(problem);
        suite.errors += 1;
    }
    suites
}

fn write_suite(xml: &mut Xml, subject: &Subject, name: &str, suite: &TestSuite) -> io::Result<()> {
    let record = subject.record;
    open(
        xml,
        "testsuite",
        &[
            ("name", name),
            ("time", &seconds(suite.time)),
            ("tests", &suite.tests().to_string()),
            ("failures", &suite.failures.to_string()),
            ("errors", &suite.errors.to_string()),
            ("skipped", &suite.skipped.to_string()),
        ],
    )?;
    open(xml, "properties", &[])?;
    write_property(xml, "rockrun.run", &subject.run_name())?;
    write_property(xml, "rockrun.bundle", &record.header().bundle.to_string())?;
    for (name, value) in record.header().source.iter().flat_map(Source::fields) {
        write_property(xml, &format!("rockrun.{name}"), &printable(value))?;
    }
    close(xml, "properties")?;
    for &id in &suite.cases {
        write_case(xml, subject, &record.case(id))?;
    }
    for (problem, number) in suite.problems.iter().zip(1..) {
        let title = format!("(outside any case, {number})");
        let output = record.problem_account(problem);
        open(xml, "testcase", &[("name", &title), ("classname", name)])?;
        write_result(
            xml,
            ResultElement::Error,
            "error",
            &problem.message,
            &output,
        )?;
        close(xml, "testcase")?;
    }
    close(xml, "testsuite")
}

fn write_property(xml: &mut Xml, name: &str, value: &str) -> io::Result<()> {
    xml.create_element("property")
        .with_attributes([("name", name), ("value", value)])
        .write_empty()?;
    Ok(())
}

fn write_case(xml: &mut Xml, subject: &Subject, case: &Case) -> io::Result<()> {
    let attributes = [
        ("name", &*printable(case.name)),
        ("classname", &printable(case.suite)),
        ("time", &seconds(case.duration())),
    ];
    let Some(element) = ResultElement::of(case) else {
        xml.create_element("testcase")
            .with_attributes(attributes)
            .write_empty()?;
        return Ok(());
    };
    let mut text = subject.record.account_of(case);
    let mut message = reason(case, &text);
    if message.is_empty() {
        message = case.status.to_string();
    }
    if case.status < Status::Passed && case.deciding_attempt().is_some() {
        text += &format!("\n{}\n", subject.replay_command(Some(case)));
    }
    open(xml, "testcase", &attributes)?;
    write_result(xml, element, case.status.name(), &message, &text)?;
    close(xml, "testcase")
}

fn write_result(
    xml: &mut Xml,
    element: ResultElement,
    kind: &str,
    message: &str,
    text: &str,
) -> io::Result<()> {
    xml.create_element(element.name())
        .with_attributes([("type", kind), ("message", &printable(message))])
        .write_text_content(BytesText::new(&printable_lines(text)))?;
    Ok(())
}

fn open(xml: &mut Xml, name: &str, attributes: &[(&str, &str)]) -> io::Result<()> {
    let start = BytesStart::new(name).with_attributes(attributes.iter().copied());
    xml.write_event(Event::Start(start))
}

fn close(xml: &mut Xml, name: &str) -> io::Result<()> {
    xml.write_event(Event::End(BytesEnd::new(name)))
}

fn seconds(time: Duration) -> String {
    format!("{:.3}", time.as_secs_f64())
}
