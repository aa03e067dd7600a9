//! Lists a Catch2 binary's cases.

use std::io::{BufRead, Read};

use bstr::io::BufReadExt;
use rockrun_record::{CaseFlags, Launch};
use rockrun_sandbox::{Ending, IO};

use crate::xml::{Token, Tokens};
use crate::{ListError, Lister, Listing, expect_success};

const LIST: &str = "list.xml";

pub(super) fn list(launch: &Launch, lister: &mut dyn Lister) -> Result<Listing, ListError> {
    let as_xml = for_all_cases(
        launch,
        &["--list-tests", "-r", "xml", "-o", &format!("{IO}/{LIST}")],
    );
    let (ending, folder) = lister.run(&as_xml, &mut |_| false)?;
    let mut xml = Vec::new();
    if folder
        .written(LIST)
        .and_then(|mut file| file.read_to_end(&mut xml))
        .is_ok_and(|len| len > 0)
    {
        expect_success(&ending)?;
        return Ok(from_xml(&xml));
    }
    // Version 2 ignores the reporter, wraps long names, and exits with the number of cases.
    let tags = version_2_tags(folder.printed()?)?;
    if ending != Ending::Exit(tags.len().min(255) as i32) {
        expect_success(&ending)?;
        return Err(ListError::Suite("its list is not Catch2's".into()));
    }
    let names = version_2_names(launch, lister)?;
    if names.len() != tags.len() {
        return Err(ListError::Suite(format!(
            "it lists {} cases one way and {} another",
            tags.len(),
            names.len()
        )));
    }
    let mut listing = Listing::default();
    for (name, tags) in names.iter().zip(&tags) {
        add(&mut listing, name, tags, CaseFlags::PICKED_BY_ANY_FILTER);
    }
    Ok(listing)
}

/// Adds `arguments` and the pattern `*`, without which hidden cases are not listed.
fn for_all_cases(launch: &Launch, arguments: &[&str]) -> Launch {
    let mut launch = launch.clone();
    launch
        .argv
        .extend(arguments.iter().map(|&word| word.into()));
    launch.argv.push("*".into());
    launch
}

fn version_2_names(launch: &Launch, lister: &mut dyn Lister) -> Result<Vec<String>, ListError> {
    let names_only = for_all_cases(launch, &["--list-test-names-only", "--verbosity", "high"]);
    let (_, folder) = lister.run(&names_only, &mut |_| false)?;
    let mut names = Vec::new();
    for line in folder.printed()?.byte_lines() {
        let line = String::from_utf8_lossy(&line?).into_owned();
        let Some((name, _)) = line.rsplit_once("\t@") else {
            continue;
        };
        // A name that starts with `#` is printed in quotes.
        match name
            .strip_prefix("\"#")
            .and_then(|rest| rest.strip_suffix('"'))
        {
            Some(rest) => names.push(format!("#{rest}")),
            None => names.push(name.to_owned()),
        }
    }
    Ok(names)
}

/// `tags` is of the form `[a][b]`.
fn add(listing: &mut Listing, name: &str, tags: &str, flags: CaseFlags) {
    let mut tags: Vec<String> = tags
        .split(['[', ']'])
        .map(str::trim)
        .filter(|tag| !tag.is_empty())
        .map(Into::into)
        .collect();
    let hidden = tags
        .iter()
        .any(|tag| tag == "." || tag == "!hide" || tag == "!benchmark");
    tags.retain(|tag| tag != "!hide");
    listing.push(name.trim(), tags, flags.with(CaseFlags::HIDDEN, hidden));
}

fn from_xml(xml: &[u8]) -> Listing {
    let mut listing = Listing::default();
    let mut text = Vec::new();
    let mut name = String::new();
    let mut tags = String::new();
    Tokens::default().feed(xml, |token| match token {
        Token::Open(_) => text.clear(),
        Token::Text(more) => text.extend(more),
        Token::Close(b"Name") => name = String::from_utf8_lossy(&text).into_owned(),
        Token::Close(b"Tags") => tags = String::from_utf8_lossy(&text).into_owned(),
        Token::Close(b"TestCase") => add(&mut listing, &name, &tags, CaseFlags::default()),
        Token::Close(_) => {}
    });
    listing
}

/// Each case's tags, from a list in which names are indented by two, their continuations by four,
/// and tags by six.
fn version_2_tags(text: impl BufRead) -> std::io::Result<Vec<String>> {
    let mut cases: Vec<String> = Vec::new();
    for line in text.byte_lines().skip_while(|line| {
        line.as_ref()
            .is_ok_and(|line| !line.ends_with(b"Matching test cases:"))
    }) {
        let line = String::from_utf8_lossy(&line?).into_owned();
        match (line.len() - line.trim_start().len(), cases.last_mut()) {
            (2, _) => cases.push(String::new()),
            (6, Some(tags)) => *tags += line.trim(),
            (0, Some(_)) => break,
            _ => {}
        }
    }
    Ok(cases)
}
