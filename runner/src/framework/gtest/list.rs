//! Lists a gtest binary's cases.

use std::{
    io::{self, BufRead, Seek, SeekFrom},
    mem,
};

use bstr::ByteSlice;

use super::{json, names};
use crate::{
    framework::{Flags, Folder, ListError, Lister, Listing, expect_success, lines::Lines},
    record::Launch,
    sandbox::{Ending, IO},
};

const LIST: &str = "list.json";

/// gtest prints the list first, and then takes five times as long to write it as JSON. That is not
/// waited for if the printed list is this long and nothing else is mixed into it.
const LONG: u64 = 32 << 10;

pub(super) fn list(mut launch: Launch, lister: &mut dyn Lister) -> Result<Listing, ListError> {
    launch.argv.extend(["--gtest_list_tests".into(), format!("--gtest_output=json:{IO}/{LIST}")]);
    let mut text = Text::default();
    let mut enough = |folder: &Folder| {
        let is_printed = folder.written(LIST).is_ok();
        text.catch_up(folder).is_ok() && is_printed && text.is_enough()
    };
    let (ending, folder) = lister.run(&launch, &mut enough)?;
    if ending == Ending::Stopped && text.is_enough() {
        return Ok(text.listing);
    }
    expect_success(&ending)?;
    // Before version 1.10 there is only the text.
    let Some(cases) = folder.written(LIST).ok().and_then(|file| json::read(file).ok()) else {
        text.catch_up(folder)?;
        return Ok(text.listing);
    };
    let mut listing = Listing::default();
    cases.for_each(|(name, _)| add(&mut listing, &name));
    Ok(listing)
}

fn add(listing: &mut Listing, name: &str) {
    listing.push(name, Vec::new(), Flags::default().with(Flags::DISABLED, names::is_disabled(name)));
}

/// The printed list, read as it comes: `Suite.` lines, each followed by indented names.
#[derive(Default)]
struct Text {
    listing: Listing,
    /// Something else was printed too.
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
    fn catch_up(&mut self, folder: &Folder) -> io::Result<()> {
        let (mut file, mut lines) = (folder.printed()?, mem::take(&mut self.lines));
        let end = file.seek(SeekFrom::End(0))?;
        file.seek(SeekFrom::Start(self.read))?;
        while self.read < end && !file.fill_buf()?.is_empty() {
            let len = file.buffer().len();
            lines.push(file.buffer());
            file.consume(len);
            self.read += len as u64;
            while let Some(line) = lines.peek(false) {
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
                && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'/' | b'<' | b'>'))
        };
        let comment =
            memchr::memchr_iter(b'#', line).find(|&at| line[..at].ends_with(b"  ") && line[at..].starts_with(b"# "));
        let line = &*comment.map_or(line, |at| &line[..at - 2]).to_str_lossy();
        match (line.strip_prefix("  "), line.strip_suffix('.')) {
            (Some(case), _) if self.suite_len > 0 && is_word(case) => {
                self.name.replace_range(self.suite_len.., case);
                add(&mut self.listing, &names::normalise(&self.name));
            }
            (None, Some(suite)) if is_word(suite) => (self.name, self.suite_len) = (line.to_owned(), line.len()),
            _ => self.is_mixed |= !self.listing.is_empty() || !line.starts_with("Running main() from "),
        }
    }
}
