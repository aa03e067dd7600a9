//! Catch2, versions 2 and 3, followed through its XML reporter.

use rockrun_bundler::{Entry, catch2_quote};
use rockrun_policy::sdk::glob_matches;
use rockrun_record::{CaseFlags, Channel, Launch};
use rockrun_sandbox::{Ending, IO};

use crate::framework::Coverage;
mod follow;
mod spec;
mod xml;

use std::io::{BufRead, Read};

use bstr::io::BufReadExt;
use rockrun_bundler::Suite;

use self::xml::{Token, Tokens};
use super::{FIFO, Follower, Framework, ListError, Lister, Listing, Member, expect_success};

const LIST: &str = "list.xml";

pub(super) struct Catch2;

impl Framework for Catch2 {
    fn prepare(&self, launch: &mut Launch, seed: u64) {
        launch.drop_variables(&[
            "BAZEL_TEST",
            "TEST_SHARD_INDEX",
            "TEST_TOTAL_SHARDS",
            "TESTBRIDGE_TEST_ONLY",
            "XML_OUTPUT_FILE",
        ]);
        launch.argv.extend(["--order".into(), "decl".into()]);
        if !launch.argv.iter().any(|argument| argument.starts_with("--rng-seed")) {
            launch.argv.extend(["--rng-seed".into(), (seed as u32).to_string()]);
        }
    }

    fn list(&self, _: &Suite, launch: Launch, lister: &mut dyn Lister) -> Result<Listing, ListError> {
        // Any pattern, even `*`, brings the hidden cases in.
        let with = |arguments: &[&str]| Launch {
            argv: launch.argv.iter().cloned().chain(arguments.iter().map(|&word| word.into())).collect(),
            ..launch.clone()
        };
        let (ending, folder) =
            lister.run(&with(&["--list-tests", "-r", "xml", "-o", &format!("{IO}/{LIST}"), "*"]), &mut |_| false)?;
        let mut xml = Vec::new();
        if folder.written(LIST).and_then(|mut file| file.read_to_end(&mut xml)).is_ok_and(|len| len > 0) {
            return expect_success(&ending).map(|()| from_xml(&xml));
        }
        // Version 2 ignores the reporter, wraps long names, and exits with the number of cases.
        let tags = version_2_tags(folder.printed()?)?;
        if ending != Ending::Exit(tags.len().min(255) as i32) {
            return Err(expect_success(&ending)
                .err()
                .unwrap_or_else(|| ListError::Suite("its list is not Catch2's".into())));
        }
        let (_, folder) = lister.run(&with(&["--list-test-names-only", "--verbosity", "high", "*"]), &mut |_| false)?;
        let mut names = Vec::new();
        for line in folder.printed()?.byte_lines() {
            let line = String::from_utf8_lossy(&line?).into_owned();
            let unquoted = |name: &str| {
                name.strip_prefix("\"#")
                    .and_then(|rest| rest.strip_suffix('"'))
                    .map_or(name.to_owned(), |rest| format!("#{rest}"))
            };
            names.extend(line.rsplit_once("\t@").map(|(name, _)| unquoted(name)));
        }
        if names.len() != tags.len() {
            return Err(ListError::Suite(format!("it lists {} cases one way and {} another", tags.len(), names.len())));
        }
        let mut listing = Listing::default();
        names.iter().zip(tags).for_each(|(name, tags)| add(&mut listing, name, &tags, CaseFlags::PICKED_BY_ANY_FILTER));
        Ok(listing)
    }

    fn select(&self, launch: &mut Launch, cases: &[Member], _: &Listing) {
        let mut specs = String::new();
        for case in cases {
            specs += &catch2_quote(case.flags.own_name(case.name));
            specs.push('\n');
        }
        launch.files.push(("cases".into(), specs.into()));
        launch.argv.extend(["--input-file".into(), format!("{IO}/cases")]);
    }

    fn ask_for_reports(&self, launch: &mut Launch, _: &[Member]) {
        launch.argv.extend(["-o", &format!("{IO}/{FIFO}"), "-r", "xml", "--durations", "yes"].map(String::from));
        launch.channel = Channel::Fifo;
    }

    fn follower<'a>(&self, _: &'a Suite) -> Box<dyn Follower<'a> + 'a> {
        Box::new(follow::Follow::default())
    }

    /// Catch2 tries every name against every case.
    fn max_batch(&self) -> usize {
        5_000
    }

    fn coverage(&self, entries: &[Entry]) -> Box<dyn Coverage> {
        Box::new(spec::Specifications::new(entries))
    }

    fn has_tags(&self) -> bool {
        true
    }

    /// Catch2 ignores case, and a star at either end is a wildcard even in quotes.
    fn also_selects(&self, asked: &str, other: &str) -> bool {
        glob_matches(&asked.to_lowercase(), &other.to_lowercase())
    }
}

/// `tags` is of the form `[a][b]`.
fn add(listing: &mut Listing, name: &str, tags: &str, flags: CaseFlags) {
    let mut tags: Vec<String> =
        tags.split(['[', ']']).map(str::trim).filter(|tag| !tag.is_empty()).map(Into::into).collect();
    let hidden = tags.iter().any(|tag| tag == "." || tag == "!hide" || tag == "!benchmark");
    tags.retain(|tag| tag != "!hide");
    listing.push(name.trim(), tags, flags.with(CaseFlags::HIDDEN, hidden));
}

fn from_xml(xml: &[u8]) -> Listing {
    let (mut listing, mut text, mut name, mut tags) = (Listing::default(), Vec::new(), String::new(), String::new());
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

/// Each case's tags, from a list in which names are indented by two, their continuations by four, and tags by six.
fn version_2_tags(text: impl BufRead) -> std::io::Result<Vec<String>> {
    let mut cases: Vec<String> = Vec::new();
    for line in
        text.byte_lines().skip_while(|line| line.as_ref().is_ok_and(|line| !line.ends_with(b"Matching test cases:")))
    {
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
