//! Reads the JUnit XML that a command leaves in `$XML_OUTPUT_FILE`.

use std::{
    io::{self, BufRead, BufReader, Cursor, Read},
    time::Duration,
};

use indexmap::{IndexMap, map::Entry};
use quick_xml::{
    Reader,
    events::{BytesStart, Event},
};
use rockrun_record::{Capture, Detail, Verdict};

use crate::{
    Report, Tracker,
    xml::{attribute, unescaped},
};

/// A longer file counts as cut short.
const MAX_LEN: u64 = 1 << 30;

/// The `testcase` element that is being read.
struct Case<'a> {
    name: String,
    duration: Duration,
    verdict: Verdict,
    cause: String,
    output: Capture<'a>,
    /// Whether text now belongs to its output.
    is_copying: bool,
}

impl<'a> Case<'a> {
    /// `None` for a disabled case, which GoogleTest reports too.
    fn new(tag: &BytesStart, tracker: &Tracker<'a>) -> Option<Self> {
        if attribute(tag, "status") == "notrun" {
            return None;
        }
        let class = attribute(tag, "classname");
        let mut name = attribute(tag, "name");
        if !class.is_empty() && class != name {
            name = format!("{class}.{name}");
        }
        let seconds = attribute(tag, "time").parse().unwrap_or(0.0);
        Some(Self {
            name,
            duration: Duration::try_from_secs_f64(seconds).unwrap_or_default(),
            verdict: Verdict::Passed,
            cause: String::new(),
            output: tracker.capture(),
            is_copying: false,
        })
    }

    fn open(&mut self, tag: &BytesStart) {
        let message = attribute(tag, "message");
        match tag.name().as_ref() {
            "failure" | "error" if self.verdict != Verdict::Failed => {
                self.verdict = Verdict::Failed;
                self.cause = message.lines().next().unwrap_or_default().into();
            }
            "skipped" if self.verdict == Verdict::Passed => {
                self.verdict = Verdict::Skipped;
                self.output.write(format!("{message}\n").as_bytes());
            }
            "failure" | "error" | "system-out" | "system-err" => {}
            _ => return,
        }
        self.is_copying = true;
    }

    fn text(&mut self, text: &str) {
        if self.is_copying {
            self.output.write(text.as_bytes());
        }
    }

    /// Of cases that share a name, the first that failed stands.
    fn close(self, cases: &mut IndexMap<String, Report>, tracker: &mut Tracker) {
        let entry = cases.entry(self.name);
        if let Entry::Occupied(known) = &entry
            && (known.get().verdict.is_bad() || self.verdict == Verdict::Skipped)
        {
            return;
        }
        let output = tracker.store(self.output, self.verdict.into());
        entry.insert_entry(Report {
            verdict: self.verdict,
            duration: self.duration,
            detail: Detail {
                cause: self.cause,
                site: String::new(),
                output,
            },
        });
    }
}

/// Frameworks copy a test's output into the file as it is, and the XML reader takes only UTF-8.
struct Utf8Lines<R> {
    file: R,
    line: Cursor<String>,
}

impl<R: BufRead> Read for Utf8Lines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.line.fill_buf()?.is_empty() {
            let mut bytes = Vec::new();
            self.file.read_until(b'\n', &mut bytes)?;
            self.line = Cursor::new(String::from_utf8_lossy(&bytes).into_owned());
        }
        self.line.read(buffer)
    }
}

/// The cases by name, or why the file is not whole.
pub(crate) fn read(
    file: impl BufRead,
    tracker: &mut Tracker,
) -> Result<IndexMap<String, Report>, String> {
    let mut reader = Reader::from_reader(BufReader::new(Utf8Lines {
        file: file.take(MAX_LEN),
        line: Cursor::default(),
    }));
    reader.config_mut().expand_empty_elements = true;
    let mut cases = IndexMap::new();
    let mut current: Option<Case> = None;
    let mut depth = 0;
    let mut buffer = Vec::new();
    loop {
        buffer.clear();
        let event = reader
            .read_event_into(&mut buffer)
            .map_err(|why| why.to_string())?;
        match event {
            Event::Start(_) => depth += 1,
            Event::End(_) => depth -= 1,
            Event::Eof if depth > 0 => return Err("it is cut short".into()),
            Event::Eof => return Ok(cases),
            _ => {}
        }
        match (event, &mut current) {
            (Event::Start(tag), None) if tag.name().as_ref() == "testcase" => {
                current = Case::new(&tag, tracker);
            }
            (Event::Start(tag), Some(case)) => case.open(&tag),
            (Event::Text(text), Some(case)) => case.text(&text),
            (Event::CData(text), Some(case)) => case.text(&text),
            (Event::GeneralRef(name), Some(case)) => {
                case.text(&unescaped(&["&", &*name, ";"].concat()))
            }
            (Event::End(tag), Some(_)) if tag.name().as_ref() == "testcase" => {
                current
                    .take()
                    .expect("just matched")
                    .close(&mut cases, tracker);
            }
            (Event::End(_), Some(case)) => case.is_copying = false,
            _ => {}
        }
    }
}
