//! `--junit`, in the form that Jenkins's schema and most CI services accept.

use std::{
    collections::BTreeMap,
    io::{
        Write, {self},
    },
    time::Duration,
};

use quick_xml::{
    Writer,
    events::{BytesDecl, BytesText, Event},
};
use rockrun_record::{Case, CaseId, Problem, Status};

use super::{Subject, printable, reason};
use crate::printable_lines;

type Xml<'a> = Writer<&'a mut dyn Write>;

#[derive(Default)]
struct Group<'a> {
    cases: Vec<CaseId>,
    problems: Vec<&'a Problem>,
    failures: usize,
    errors: usize,
    skipped: usize,
    time: Duration,
}

/// The element that gives a case's result, if it needs one.
fn result_element(case: &Case) -> Option<&'static str> {
    match case.status {
        Status::Crashed | Status::TimedOut | Status::NotRun => Some("error"),
        _ if case.fails => Some("failure"),
        Status::Skipped | Status::Excluded | Status::KnownFailure => Some("skipped"),
        _ => None,
    }
}

fn seconds(time: Duration) -> String {
    format!("{:.3}", time.as_secs_f64())
}

fn result(xml: &mut Xml, element: &str, kind: &str, message: &str, text: &str) -> io::Result<()> {
    let element = xml.create_element(element).with_attributes([("type", kind), ("message", &printable(message))]);
    element.write_text_content(BytesText::new(&printable_lines(text))).map(drop)
}

fn write_case(xml: &mut Xml, subject: &Subject, case: &Case) -> io::Result<()> {
    let attributes =
        [("name", &*printable(case.name)), ("classname", &printable(case.suite)), ("time", &seconds(case.duration()))];
    let element = xml.create_element("testcase").with_attributes(attributes);
    if case.status == Status::Passed {
        return element.write_empty().map(drop);
    }
    let output = subject.record.output_of(case);
    let replay = case
        .deciding_attempt()
        .filter(|_| case.status < Status::Passed)
        .map(|_| format!("\n{}\n", subject.replay_command(Some(case))));
    let message =
        Some(reason(case, &output)).filter(|text| !text.is_empty()).unwrap_or_else(|| case.status.to_string());
    let name = result_element(case).unwrap_or("flakyFailure");
    element
        .write_inner_content(|xml| {
            result(xml, name, case.status.name(), &message, &(output + &replay.unwrap_or_default()))
        })
        .map(drop)
}

pub fn write_junit(subject: &Subject, out: &mut dyn Write) -> io::Result<()> {
    let (record, mut groups) = (subject.record, BTreeMap::<&str, Group>::new());
    for case in record.cases() {
        let group = groups.entry(case.suite).or_default();
        group.cases.push(case.id);
        group.time = group.time.saturating_add(case.duration());
        match result_element(&case) {
            Some("failure") => group.failures += 1,
            Some("error") => group.errors += 1,
            Some(_) => group.skipped += 1,
            None => {}
        }
    }
    for problem in &record.problems {
        let group = groups.entry(&record.plan.suites[problem.suite].name).or_default();
        group.problems.push(problem);
        group.errors += 1;
    }
    let tests = |group: &Group| group.cases.len() + group.problems.len();
    let total = |count: &dyn Fn(&Group) -> usize| groups.values().map(count).sum::<usize>().to_string();
    let mut xml = Writer::new_with_indent(out, b' ', 2);
    xml.write_event(Event::Decl(BytesDecl::new("1.0", Some("UTF-8"), None)))?;
    let root = xml.create_element("testsuites").with_attributes([
        ("name", &*printable(&record.header().bundle_name)),
        ("tests", &total(&tests)),
        ("failures", &total(&|group| group.failures)),
        ("errors", &total(&|group| group.errors)),
        ("time", &seconds(record.duration())),
    ]);
    let write_group = |xml: &mut Xml, name: &str, group: &Group| {
        let name = printable(name);
        let counts = [
            ("tests", tests(group)),
            ("failures", group.failures),
            ("errors", group.errors),
            ("skipped", group.skipped),
        ];
        let counts = counts.map(|(key, count)| (key, count.to_string()));
        let element =
            xml.create_element("testsuite").with_attributes([("name", &*name), ("time", &seconds(group.time))]);
        element.with_attributes(counts.iter().map(|(key, count)| (*key, count.as_str()))).write_inner_content(
            |xml| {
                xml.create_element("properties").write_inner_content(|xml| {
                    let values =
                        [("rockrun.run", subject.run_name()), ("rockrun.bundle", record.header().bundle.to_string())];
                    values.iter().try_for_each(|(key, digest)| {
                        xml.create_element("property")
                            .with_attributes([("name", *key), ("value", &digest.to_string())])
                            .write_empty()
                            .map(drop)
                    })
                })?;
                group.cases.iter().try_for_each(|&id| write_case(xml, subject, &record.case(id)))?;
                group.problems.iter().zip(1..).try_for_each(|(problem, number)| {
                    let element = xml
                        .create_element("testcase")
                        .with_attributes([("name", &*format!("(outside any case, {number})")), ("classname", &name)]);
                    element
                        .write_inner_content(|xml| {
                            result(xml, "error", "error", &problem.message, &record.problem_output(problem))
                        })
                        .map(drop)
                })
            },
        )?;
        Ok(())
    };
    root.write_inner_content(|xml| groups.iter().try_for_each(|(name, group)| write_group(xml, name, group)))?;
    writeln!(xml.into_inner())
}
