//! Whatever a process writes, each of its cases gets at most one verdict.

use std::time::Duration;

use rockrun_bundler::{Kind, Suite, SuiteId};
use rockrun_record::{CaseFlags, CaseId, Event, Log, ProcessId, Secrets, Verdict};
use rockrun_sandbox::{Ending, ProcessFolder};

use super::{Member, Tracker};

/// Each has what a process sends on its channel, then `|`, and then what it prints.
const SEEDS: [(Kind, &str); 3] = [
    (
        Kind::Gtest,
        "gtest_streaming_protocol_version=1.0\nevent=TestProgramStart\nevent=TestIterationStart&iteration=0\n\
      event=TestCaseStart&name=A\nevent=TestStart&name=a\nevent=TestEnd&passed=1&elapsed_time=3ms\nevent=TestStart&name=b\n\
      event=TestPartResult&file=a.cc&line=7&message=Failed%0Ano\nevent=TestEnd&passed=0&elapsed_time=0ms\n\
      event=TestCaseEnd&passed=0&elapsed_time=3ms\nevent=TestIterationEnd&passed=0&elapsed_time=3ms\nevent=TestProgramEnd&passed=0\n\
      |[==========] Running 2 tests from 1 test suite.\n[ RUN      ] A.a\n[       OK ] A.a (3 ms)\n[ RUN      ] A.b\n\
      a.cc:7: Failure\nFailed\nno\n[  FAILED  ] A.b (0 ms)\n[==========] 2 tests from 1 test suite ran. (3 ms total)\n",
    ),
    (
        Kind::Catch2,
        r#"<?xml version="1.0"?><Catch2TestRun name="t"><TestCase name="A.a" filename="a.cc" line="1">
      <OverallResult success="true" skips="0" durationInSeconds="0.003"/></TestCase><TestCase name="A.b" filename="a.cc" line="5">
      <Expression success="false" type="CHECK" filename="a.cc" line="7"><Original>1 &lt; 0</Original></Expression>
      <OverallResult success="false" durationInSeconds="0"><StdOut>said</StdOut></OverallResult></TestCase>
      <OverallResults successes="1" failures="1"/></Catch2TestRun>|printed"#,
    ),
    (
        Kind::Pytest,
        "|\x1e\x1frockrun\x1f{\"start\": \"A.a\"}\n\
      \x1e\x1frockrun\x1f{\"end\": {\"verdict\": \"passed\", \"seconds\": 0.1, \"site\": \"\"}}\n\
      \x1e\x1frockrun\x1f{\"start\": \"A.b\"}\n\
      \x1e\x1frockrun\x1f{\"end\": {\"verdict\": \"failed\", \"seconds\": 0, \"site\": \"a.py:7\"}}\n\
      \x1e\x1frockrun\x1f\"done\"\n",
    ),
];

#[test]
fn followers_take_any_bytes_in_any_pieces() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = ProcessFolder::create(scratch.path().join("process")).unwrap();
    let log = Log::new(tempfile::tempfile().unwrap());
    let secrets = Secrets::new(&[("KEY".to_owned(), "said".to_owned())].into());
    let members = [(0, "A.a"), (1, "A.b")].map(|(id, name)| Member {
        id: CaseId(id),
        name,
        flags: CaseFlags::default(),
        timeout: Duration::from_secs(9),
    });
    for (kind, seed) in SEEDS {
        let suite = Suite {
            kind,
            ..Suite::default()
        };
        rockrun_fuzz::fuzz(5_000, &[seed], |bytes| {
            let framework = super::of(&suite);
            let mut tracker = Tracker::new(
                &members,
                framework,
                SuiteId(0),
                ProcessId(0),
                &log,
                &secrets,
            );
            let mut follower = framework.follower(&suite, &members);
            let (sent, printed) = bytes.split_at(
                bytes
                    .iter()
                    .position(|&byte| byte == b'|')
                    .unwrap_or(bytes.len()),
            );
            let size = 1 + bytes.len() % 97;
            for piece in printed.get(1..).unwrap_or_default().chunks(size) {
                follower.output(piece, &mut tracker);
            }
            for piece in sent.chunks(size) {
                follower.connection(0, piece, &mut tracker);
            }
            follower.caught_up(&mut tracker);
            follower.finish(&Ending::Exit(1), &folder, &mut tracker);
            let verdicts = |case| -> Vec<Verdict> {
                let of_case = |event: &Event| match event {
                    Event::Attempt(attempt) if attempt.case == CaseId(case) => {
                        Some(attempt.verdict)
                    }
                    _ => None,
                };
                tracker.events.iter().filter_map(of_case).collect()
            };
            assert!(verdicts(0).len() <= 1 && verdicts(1).len() <= 1);
            (verdicts(0), verdicts(1)) == (vec![Verdict::Passed], vec![Verdict::Failed])
        });
    }
}
