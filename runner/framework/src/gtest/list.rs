//! Lists a gtest binary's cases.

use std::{
    io::{self, BufRead, Read, Seek, SeekFrom},
    mem,
};

use bstr::ByteSlice;
use foldhash::{HashMap, HashSet};
use rockrun_bundler::{Entry, Filter};
use rockrun_record::{CaseFlags, Launch};
use rockrun_sandbox::{Ending, IO, ProcessFolder};

use super::{filter_argument, json, names};
use crate::{
    ListError, Lister, Listing, expect_success,
    lines::{Input, Lines},
};

const LIST: &str = "list.json";

/// gtest prints the list first, and then takes five times as long to write it as JSON. That is not
/// waited for if the printed list is this long and nothing else is mixed into it.
const LONG: u64 = 32 << 10;

/// A `main` that is given no filter may set its own. So an entry with a filter can reach cases that
/// one without cannot, and those are listed as hidden.
pub(super) fn list(
    entries: &[Entry],
    launch: Launch,
    lister: &mut dyn Lister,
) -> Result<Listing, ListError> {
    let is_unfiltered = |entry: &Entry| entry.filter == Filter::All;
    if entries.iter().all(is_unfiltered) {
        return list_matching(None, launch, lister);
    }
    let all = list_matching(Some("*"), launch.clone(), lister)?;
    if !entries.iter().any(is_unfiltered) {
        return Ok(all);
    }
    let unasked = list_matching(None, launch, lister)?;
    let unasked: HashSet<&str> = unasked.iter().map(|case| case.name).collect();
    let mut listing = Listing::default();
    for case in all.iter() {
        let flags = case
            .flags
            .with(CaseFlags::HIDDEN, !unasked.contains(case.name));
        listing.push(case.name, Vec::new(), flags);
    }
    Ok(listing)
}

fn list_matching(
    filter: Option<&str>,
    mut launch: Launch,
    lister: &mut dyn Lister,
) -> Result<Listing, ListError> {
    launch
        .env
        .insert("GTEST_OUTPUT".into(), format!("json:{IO}/{LIST}"));
    launch.argv.push("--gtest_list_tests".into());
    let with_filter = |filter: Option<&str>| {
        let mut launch = launch.clone();
        launch.argv.extend(filter.map(filter_argument));
        launch
    };
    let mut text = Text::default();
    let mut enough = |folder: &ProcessFolder| {
        let is_printed = folder.written(LIST).is_ok();
        text.catch_up(folder).is_ok() && is_printed && text.is_enough()
    };
    let (ending, folder) = lister.run(&with_filter(filter), &mut enough)?;
    if ending == Ending::Stopped && text.is_enough() {
        return Ok(text.listing);
    }
    expect_success(&ending)?;
    // Before version 1.10, or where `main` chooses its own report, there is only the text.
    let Some(cases) = folder
        .written(LIST)
        .ok()
        .and_then(|file| json::read(file).ok())
    else {
        text.catch_up(folder)?;
        if !text.is_mixed && text.lines.len() == 0 {
            return Ok(text.listing);
        }
        let mixed = printed(folder)?;
        let (_, folder) = lister.run(&with_filter(Some("-*")), &mut |_| false)?;
        return Ok(from_mixed_text(&mixed, &printed(folder)?));
    };
    let mut listing = Listing::default();
    for (name, _) in cases {
        add(&mut listing, &name);
    }
    Ok(listing)
}

fn add(listing: &mut Listing, name: &str) {
    listing.push(
        name,
        Vec::new(),
        CaseFlags::default().with(CaseFlags::DISABLED, names::is_disabled(name)),
    );
}

fn printed(folder: &ProcessFolder) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    folder.printed()?.read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Reads a list that has unusual names or other output in it. A name may hold any character, so it
/// is told from other output by `chatter`: what the program prints when asked to list no case.
fn from_mixed_text(text: &[u8], chatter: &[u8]) -> Listing {
    // A program that ignores the filter prints the same both times.
    let chatter = if chatter == text { &[][..] } else { chatter };
    let mut expected = HashMap::<&[u8], usize>::default();
    for line in ByteSlice::lines(chatter) {
        *expected.entry(line).or_default() += 1;
    }
    // Output that does not end its line runs into the first suite's name.
    let mut unended = chatter
        .lines_with_terminator()
        .next_back()
        .filter(|line| !line.ends_with(b"\n"));
    let mut listing = Listing::default();
    let mut suite = None;
    for mut line in ByteSlice::lines(text) {
        if let Some(count @ 1..) = expected.get_mut(line) {
            *count -= 1;
            continue;
        }
        if let Some(rest) = unended.and_then(|start| line.strip_prefix(start)) {
            line = rest;
            unended = None;
        }
        let line = without_comment(line).to_str_lossy().into_owned();
        match (line.strip_prefix("  "), &suite) {
            (Some(case), Some(suite)) => {
                add(&mut listing, &names::normalise(&format!("{suite}{case}")))
            }
            (None, _) if line.ends_with('.') => suite = Some(line),
            _ => {}
        }
    }
    listing
}

/// A line of the list may end in `  # GetParam() = …`.
fn without_comment(line: &[u8]) -> &[u8] {
    let comment = memchr::memchr_iter(b'#', line)
        .find(|&at| line[..at].ends_with(b"  ") && line[at..].starts_with(b"# "));
    comment.map_or(line, |at| &line[..at - 2])
}

/// The printed list, read as it comes: `Suite.` lines, each followed by indented names.
#[derive(Default)]
struct Text {
    listing: Listing,
    /// Some line is not plainly a part of the list.
    is_mixed: bool,
    read: u64,
    lines: Lines,
    /// The latest case's name, of which this much is its suite's.
    name: String,
    suite_len: usize,
}

impl Text {
    fn is_enough(&self) -> bool {
        self.read > LONG && !self.is_mixed && self.lines.len() == 0
    }

    /// Reads what has been printed by now.
    fn catch_up(&mut self, folder: &ProcessFolder) -> io::Result<()> {
        let mut file = folder.printed()?;
        let mut lines = mem::take(&mut self.lines);
        let end = file.seek(SeekFrom::End(0))?;
        file.seek(SeekFrom::Start(self.read))?;
        while self.read < end && !file.fill_buf()?.is_empty() {
            let len = file.buffer().len();
            lines.push(file.buffer());
            file.consume(len);
            self.read += len as u64;
            while let Some(line) = lines.peek(Input::Open) {
                let len = line.len();
                self.line(line.strip_suffix(b"\n").unwrap_or(line));
                lines.advance(len);
            }
        }
        self.lines = lines;
        Ok(())
    }

    fn line(&mut self, line: &[u8]) {
        let is_word = |word: &str| {
            !word.is_empty()
                && word.bytes().all(|byte| {
                    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'/' | b'<' | b'>')
                })
        };
        let line = &*without_comment(line).to_str_lossy();
        match (line.strip_prefix("  "), line.strip_suffix('.')) {
            (Some(case), _) if self.suite_len > 0 && is_word(case) => {
                self.name.replace_range(self.suite_len.., case);
                add(&mut self.listing, &names::normalise(&self.name));
            }
            (None, Some(suite)) if is_word(suite) => {
                self.name = line.to_owned();
                self.suite_len = line.len();
            }
            _ => {
                self.is_mixed |=
                    !self.listing.is_empty() || !line.starts_with("Running main() from ")
            }
        }
    }
}

#[test]
fn any_name_is_read_and_other_output_is_not() {
    let chatter = "Devices.\n  gfx942\nloading...";
    let text = format!(
        "{chatter}Conv 2d.  # TypeParam = float\n  3x3-same\n  é/0  # GetParam() = 1\nA.\n  b\n"
    );
    let listing = from_mixed_text(text.as_bytes(), chatter.as_bytes());
    assert_eq!(
        listing.iter().map(|case| case.name).collect::<Vec<_>>(),
        ["Conv 2d.3x3-same", "Conv 2d.é/0", "A.b"]
    );
}
