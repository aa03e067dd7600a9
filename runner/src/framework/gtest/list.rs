//! Lists a gtest binary's cases.

use std::io::BufRead;

use bstr::{ByteSlice, io::BufReadExt};

use super::{json, names};
use crate::{
    framework::{Flags, Folder, ListError, Lister, Listing, expect_success},
    record::Launch,
    sandbox::IO,
};

const LIST: &str = "list.json";

/// gtest prints the list first, and then takes five times as long to write it as JSON. That is not
/// waited for if the printed list is this long and nothing else is mixed into it.
const LONG: u64 = 32 << 10;

pub(super) fn list(mut launch: Launch, lister: &mut dyn Lister) -> Result<Listing, ListError> {
    launch.argv.extend(["--gtest_list_tests".into(), format!("--gtest_output=json:{IO}/{LIST}")]);
    let mut early = None;
    let mut enough = |folder: &Folder| {
        if early.is_none()
            && folder.written(LIST).is_ok()
            && folder.printed_path().metadata().is_ok_and(|printed| printed.len() > LONG)
        {
            early = Some(folder.printed().and_then(from_text).ok().filter(|(_, pure)| *pure));
        }
        matches!(early, Some(Some(_)))
    };
    let (ending, folder) = lister.run(&launch, &mut enough)?;
    if let Some(Some((listing, _))) = early {
        return Ok(listing);
    }
    expect_success(&ending)?;
    // Before version 1.10 there is only the text.
    let Some(cases) = folder.written(LIST).ok().and_then(|file| json::read(file).ok()) else {
        return Ok(from_text(folder.printed()?)?.0);
    };
    let mut listing = Listing::default();
    cases.for_each(|(name, _)| add(&mut listing, &name));
    Ok(listing)
}

fn add(listing: &mut Listing, name: &str) {
    listing.push(name, Vec::new(), Flags::default().with(Flags::DISABLED, names::is_disabled(name)));
}

/// Reads `Suite.` lines, each followed by indented names. Also says whether there was nothing else.
fn from_text(mut text: impl BufRead) -> std::io::Result<(Listing, bool)> {
    let (mut listing, mut pure) = (Listing::default(), true);
    let (mut name, mut suite_len) = (String::new(), 0);
    let is_word = |word: &str| {
        !word.is_empty()
            && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'/' | b'<' | b'>'))
    };
    text.for_byte_line(|line| {
        let comment =
            memchr::memchr_iter(b'#', line).find(|&at| line[..at].ends_with(b"  ") && line[at..].starts_with(b"# "));
        let line = &*comment.map_or(line, |at| &line[..at - 2]).to_str_lossy();
        match (line.strip_prefix("  "), line.strip_suffix('.')) {
            (Some(case), _) if suite_len > 0 && is_word(case) => {
                name.replace_range(suite_len.., case);
                add(&mut listing, &names::normalise(&name));
            }
            (None, Some(suite)) if is_word(suite) => (name, suite_len) = (line.to_owned(), line.len()),
            _ => pure &= listing.is_empty() && line.starts_with("Running main() from "),
        }
        Ok(true)
    })?;
    Ok((listing, pure))
}
