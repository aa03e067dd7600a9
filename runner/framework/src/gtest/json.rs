//! gtest's JSON, which is both its list of cases and its report.

use std::io::Read;

use rockrun_record::Verdict;
use serde::{Deserialize, de::IgnoredAny};

use super::names;

#[derive(Deserialize)]
struct Document {
    testsuites: Vec<Group>,
}

#[derive(Deserialize)]
struct Group {
    name: String,
    #[serde(default)]
    testsuite: Vec<Test>,
}

#[derive(Deserialize)]
struct Test {
    name: String,
    status: Option<Word>,
    result: Option<Word>,
    failures: Option<IgnoredAny>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "UPPERCASE")]
enum Word {
    Notrun,
    Skipped,
    #[serde(other)]
    Other,
}

/// Where `char` is signed, gtest writes each byte of a non-ASCII character as a character of its
/// own.
fn repair(text: String) -> String {
    if text.is_ascii() {
        return text;
    }
    let bytes: Result<Vec<u8>, _> = text.chars().map(u8::try_from).collect();
    bytes.map_or(text, |bytes| String::from_utf8_lossy(&bytes).into_owned())
}

/// Every case, with its verdict if it ran.
pub(super) fn read(
    file: impl Read,
) -> serde_json::Result<impl Iterator<Item = (String, Option<Verdict>)>> {
    let document: Document = serde_json::from_reader(file)?;
    Ok(document.testsuites.into_iter().flat_map(|group| {
        let suite = repair(group.name);
        group.testsuite.into_iter().map(move |test| {
            let verdict = match test {
                Test {
                    failures: Some(_), ..
                } => Some(Verdict::Failed),
                Test {
                    status: Some(Word::Notrun) | None,
                    ..
                } => None,
                Test {
                    result: Some(Word::Skipped),
                    ..
                } => Some(Verdict::Skipped),
                _ => Some(Verdict::Passed),
            };
            (
                names::normalise(&format!("{suite}.{}", repair(test.name))).into_owned(),
                verdict,
            )
        })
    }))
}
