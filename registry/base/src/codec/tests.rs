//! One schema as an earlier and a later release would have it.

use std::{collections::BTreeMap, time::Duration};

use super::{Format, append, take};
use crate::Error;

const FORMAT: Format = Format(*b"test");

mod earlier {
    #[derive(Debug, PartialEq)]
    pub struct Job {
        pub name: String,
        pub steps: Vec<Step>,
    }
    crate::fields!(Job { 0: name, 1: steps });

    #[derive(Debug, PartialEq)]
    pub enum Step {
        Wait,
        Exit(i32),
    }
    crate::variants!(Step {
        0: Wait,
        1: Exit(code)
    });
}

mod later {
    use super::{BTreeMap, Duration};

    #[derive(Clone, Debug, Default, PartialEq)]
    pub struct Job {
        pub name: String,
        pub steps: Vec<Step>,
        pub times: BTreeMap<String, Option<Duration>>,
        pub user: Option<u32>,
    }
    crate::fields!(Job { 0: name, 1: steps, 2: times, 300: user required "a user" });

    #[derive(Clone, Debug, PartialEq)]
    pub enum Step {
        Wait { seconds: u64 },
        Exit(i32),
        Remark(String),
        Reboot,
    }
    crate::variants!(Step {
        0: Wait { 0: seconds required "a timed wait" },
        1: Exit(code),
        2: Remark(text),
        3: Reboot required "a reboot",
    });
}

fn as_earlier(job: &later::Job) -> crate::Result<earlier::Job> {
    FORMAT.decode(&FORMAT.encode(job), "the job")
}

#[test]
fn an_earlier_reader_skips_what_is_optional() {
    let job = later::Job {
        name: "n".into(),
        steps: vec![
            later::Step::Wait { seconds: 0 },
            later::Step::Remark("x".into()),
            later::Step::Exit(-3),
        ],
        times: [("a".into(), Some(Duration::MAX))].into(),
        user: None,
    };
    let expected = earlier::Job {
        name: "n".into(),
        steps: vec![earlier::Step::Wait, earlier::Step::Exit(-3)],
    };
    assert_eq!(as_earlier(&job).unwrap(), expected);
}

#[test]
fn an_earlier_reader_refuses_what_is_required_by_name() {
    let with_step = |step| later::Job {
        steps: vec![step],
        ..Default::default()
    };
    for (job, name) in [
        (
            later::Job {
                user: Some(0),
                ..Default::default()
            },
            "a user",
        ),
        (with_step(later::Step::Reboot), "a reboot"),
        (with_step(later::Step::Wait { seconds: 1 }), "a timed wait"),
    ] {
        assert!(
            matches!(as_earlier(&job), Err(Error::TooNew { uses, .. }) if uses == name),
            "{name}"
        );
    }
}

#[test]
fn a_field_that_is_not_used_changes_no_byte() {
    let old = earlier::Job {
        name: "n".into(),
        steps: vec![earlier::Step::Wait],
    };
    let new: later::Job = FORMAT.decode(&FORMAT.encode(&old), "the job").unwrap();
    assert_eq!(FORMAT.encode(&new), FORMAT.encode(&old));
    assert_eq!(
        FORMAT.encode(&old),
        b"RKRNtest\x02\x00\x00\x01n\x02\x02\x01\x00"
    );
}

#[test]
fn only_a_later_version_is_too_new() {
    let read = |version: u8| {
        FORMAT.decode::<earlier::Job>(&[b"RKRNtest", &[version, 0][..]].concat(), "the job")
    };
    assert!(matches!(
        [read(0), read(1)],
        [Err(Error::Corrupt { .. }), Err(Error::Corrupt { .. })]
    ));
    assert!(matches!(
        [read(2), read(3)],
        [Ok(_), Err(Error::TooNew { .. })]
    ));
}

#[test]
fn a_stream_cut_anywhere_gives_the_values_that_are_whole() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut stream = Vec::new();
    let mut written = Vec::new();
    for len in [0, 1, 246, 247, 248, 249, 250, 251, 252, 70_000] {
        let job = later::Job {
            name: "x".repeat(len),
            steps: vec![later::Step::Exit(rng.i32(..)); rng.usize(..2)],
            user: rng.bool().then(|| rng.u32(..)),
            ..Default::default()
        };
        append(&mut stream, &job);
        written.push((stream.len(), job));
    }
    for cut in (0..2_000).chain([stream.len() - 1, stream.len()]) {
        let mut rest = &stream[..cut];
        for (_, job) in written.iter().filter(|(end, _)| *end <= cut) {
            assert_eq!(take(&mut rest, "the stream").unwrap().as_ref(), Some(job));
        }
        assert_eq!(take::<later::Job>(&mut rest, "the stream").unwrap(), None);
    }
}

#[test]
fn a_stream_goes_on_past_an_optional_variant_and_not_past_a_required_one() {
    let mut stream = Vec::new();
    for step in [
        later::Step::Remark("x".into()),
        later::Step::Exit(1),
        later::Step::Reboot,
    ] {
        append(&mut stream, &step);
    }
    let mut rest = stream.as_slice();
    assert_eq!(
        take(&mut rest, "the stream").unwrap(),
        Some(earlier::Step::Exit(1))
    );
    assert!(matches!(
        take::<earlier::Step>(&mut rest, "the stream"),
        Err(Error::TooNew { .. })
    ));
}
