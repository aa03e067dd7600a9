//! pytest, through a small plugin that marks each case in the output.

use rockrun_pins::{Marker, MarkerPlace, MarkerRole};
use std::{io::BufRead, time::Duration};

use bstr::ByteSlice;
use rockrun_bundler::{Filter, ROOT, Suite};
use rockrun_record::{Capture, CaseFlags, Launch, Verdict};
use rockrun_sandbox::{Ending, IO, ProcessFolder, Stack};
use serde::Deserialize;

use super::{
    Finish, Follower, Framework, ListError, Lister, Listing, Member, Ticket, Tracker,
    expect_success, faulthandler,
    lines::{Input, Lines},
};

const PLUGIN: &str = include_str!("rockrun_pytest.py");

/// Starts each of the plugin's messages. From here to the end of its line, output is for rockrun
/// alone.
pub const MARK: &[u8] = b"\x1e\x1frockrun\x1f";

/// pytest's exit code when it collected nothing.
const NO_TESTS: i32 = 5;

pub(super) struct Pytest;

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Message {
    Start(String),
    End {
        verdict: Verdict,
        seconds: f64,
        site: String,
    },
    Done,
}

impl Framework for Pytest {
    fn prepare(&self, launch: &mut Launch, seed: u64) {
        launch.drop_variables(&["PYTEST_ADDOPTS"]);
        let path = launch
            .env
            .get("PYTHONPATH")
            .map_or_else(|| IO.into(), |own| format!("{own}:{IO}"));
        // Without a fixed hash seed, ids that come from sets would differ between processes.
        let variables = [
            ("PYTHONPATH", path),
            ("PYTHONHASHSEED", (seed as u32).to_string()),
            ("PYTHONDONTWRITEBYTECODE", "1".into()),
            ("PYTHONUNBUFFERED", "1".into()),
        ];
        launch
            .env
            .extend(variables.map(|(name, value)| (name.to_owned(), value)));
        // rockrun does the capturing, so that output survives a crash and costs bounded memory.
        launch.argv.extend(
            [
                "-p",
                "rockrun_pytest",
                "-p",
                "no:cacheprovider",
                "--capture=no",
                "--color=no",
            ]
            .map(String::from),
        );
        launch.argv.push(format!("--rootdir={ROOT}"));
        launch
            .files
            .push(("rockrun_pytest.py".into(), PLUGIN.into()));
    }

    fn list(
        &self,
        _: &Suite,
        mut launch: Launch,
        lister: &mut dyn Lister,
    ) -> Result<Listing, ListError> {
        launch
            .argv
            .extend(["--collect-only", "-qq"].map(String::from));
        let (ending, folder) = lister.run(&launch, &mut |_| false)?;
        if ending != Ending::Exit(NO_TESTS) {
            expect_success(&ending)?;
        }
        let mut listing = Listing::default();
        for line in folder.written("list")?.lines() {
            let (name, markers): (String, Vec<String>) =
                serde_json::from_str(&line?).map_err(std::io::Error::from)?;
            listing.push(&name, markers, CaseFlags::default());
        }
        Ok(listing)
    }

    fn select(&self, launch: &mut Launch, cases: &[Member], _: &Listing) {
        let names: Vec<&str> = cases
            .iter()
            .map(|case| case.flags.own_name(case.name))
            .collect();
        launch.files.push((
            "selection".into(),
            serde_json::to_vec(&names)
                .expect("strings always encode")
                .into(),
        ));
    }

    fn select_entry(&self, launch: &mut Launch, _: &Filter, excluded: &[&str]) {
        let names = serde_json::to_vec(excluded).expect("strings always encode");
        launch.files.push(("exclusion".into(), names.into()));
    }

    fn follower<'a>(&self, _: &'a Suite, _: &[Member]) -> Box<dyn Follower<'a> + 'a> {
        Box::new(Follow::default())
    }

    fn fixture<'n>(&self, name: &'n str) -> &'n str {
        name.split_once("::").map_or(name, |(module, _)| module)
    }

    fn has_tags(&self) -> bool {
        true
    }

    fn markers(&self) -> &'static [Marker] {
        &[Marker {
            text: b"\x1e\x1frockrun\x1f{\"start\": ",
            end: b'\n',
            place: MarkerPlace::StartOfWrite,
            role: MarkerRole::Case,
        }]
    }

    fn stack_signal(&self) -> Option<i32> {
        Some(faulthandler::SIGNAL)
    }

    fn interpreter_stacks(&self, folder: &ProcessFolder) -> Vec<Stack> {
        faulthandler::stacks(folder)
    }
}

#[derive(Default)]
struct Follow<'a> {
    lines: Lines,
    running: Option<Running<'a>>,
    done: bool,
}

struct Running<'a> {
    ticket: Ticket,
    output: Capture<'a>,
}

/// Splits a line into what the tests printed and the plugin's message, if it has one.
fn split_line(line: &[u8]) -> (&[u8], Option<Message>) {
    if let Some((text, json)) = line.split_once_str(MARK)
        && let Ok(message) = serde_json::from_slice(json)
    {
        (text, Some(message))
    } else {
        (line, None)
    }
}

impl<'a> Follow<'a> {
    fn read(&mut self, input: Input, tracker: &mut Tracker<'a>) {
        while let Some(line) = self.lines.peek(input) {
            let (text, message) = split_line(line);
            match &mut self.running {
                Some(case) => case.output.write(text),
                None => tracker.outside.write(text),
            }
            let len = line.len();
            self.lines.advance(len);
            if let Some(message) = message {
                self.handle(message, tracker);
            }
        }
    }

    fn handle(&mut self, message: Message, tracker: &mut Tracker<'a>) {
        match message {
            Message::Start(name) if self.running.is_none() => {
                self.running = Some(Running {
                    ticket: tracker.claim(&name),
                    output: tracker.capture(),
                });
            }
            Message::End {
                verdict,
                seconds,
                site,
            } => {
                let Some(Running { ticket, output }) = self.running.take() else {
                    return;
                };
                let duration = Duration::try_from_secs_f64(seconds).unwrap_or_default();
                tracker.end_with_output(ticket, verdict, duration, site, output);
            }
            Message::Done if self.running.is_none() => self.done = true,
            Message::Start(_) | Message::Done => {}
        }
    }
}

impl<'a> Follower<'a> for Follow<'a> {
    fn output(&mut self, bytes: &[u8], tracker: &mut Tracker<'a>) {
        self.lines.push(bytes);
        self.read(Input::Open, tracker);
    }

    fn finish(&mut self, ending: &Ending, _: &ProcessFolder, tracker: &mut Tracker<'a>) -> Finish {
        self.read(Input::Ended, tracker);
        if let Some(Running { ticket, output }) = self.running.take() {
            tracker.blame_ending(ticket, ending, output, String::new());
        }
        // A process whose cases were all skipped while they were collected has found no tests.
        let codes: &[i32] = if tracker.failures > 0 {
            &[1]
        } else {
            &[0, NO_TESTS]
        };
        Finish {
            clean: self.done && matches!(ending, Ending::Exit(code) if codes.contains(code)),
            complete: self.done,
            shared: false,
        }
    }
}
