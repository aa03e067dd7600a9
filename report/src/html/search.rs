//! The search box, and every case packed small for `page.js` to read.

use std::{
    collections::BTreeMap,
    io::{self, BufWriter, Write},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use flate2::{Compression, write::GzEncoder};
use maud::{Html, html};
use rockrun_record::Status;

use super::layout::tone;
use crate::{Subject, printable};

/// A line for each case, in gzip and base64. `printable` leaves no tab or newline in a field.
fn packed(subject: &Subject) -> io::Result<String> {
    let mut lines =
        BufWriter::with_capacity(1 << 16, GzEncoder::new(Vec::new(), Compression::new(2)));
    for case in subject.record.cases() {
        let why = if case.status == Status::Passed {
            String::new()
        } else {
            case.explanation()
        };
        let replay = if case.is_notable() {
            subject.replay_command(Some(&case))
        } else {
            String::new()
        };
        let [suite, name, why, replay] =
            [case.suite, case.name, &why, &replay].map(|text| printable(text));
        let time = case.duration().as_millis();
        writeln!(
            lines,
            "{}\t{suite}\t{name}\t{}.{:03}\t{why}\t{replay}",
            case.status,
            time / 1000,
            time % 1000
        )?;
    }
    Ok(BASE64_STANDARD.encode(lines.into_inner()?.finish()?))
}

pub(super) fn section(subject: &Subject) -> io::Result<Html> {
    let tones = BTreeMap::from(Status::ALL.map(|status| (status.name(), tone(status))));
    Ok(html! {
        h2 { "Search" }
        input #query type="search" aria-label="Search" data-tones=(serde_json::json!(tones))
            placeholder="Words of a case's name, suite, status or reason";
        p #tally .dim {}
        table { tbody #found {} }
        template #row {
            tr {
                td { span .chip data-field {} }
                td {
                    span .dim data-field {} " " code data-field {}
                    div .dim data-field {}
                    div .command { code data-field {} button { "Copy" } }
                }
                td .dim data-field style="white-space: nowrap" {}
            }
        }
        script #cases type="text/plain" { (packed(subject)?) }
    })
}
