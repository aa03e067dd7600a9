//! The search box, and every case packed small for `page.js` to read.

use std::{
    collections::BTreeMap,
    io::{self, BufWriter, Write},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use flate2::{Compression, write::GzEncoder};
use maud::{Html, html};
use rockrun_record::Status;

use super::{
    layout::{command, tone},
    links::Venue,
};
use crate::{
    Subject,
    failures::{OutputBudget, excerpt},
    printable,
    text::reason,
};

/// The bytes of output that can be searched: in all, and of one case.
const OUTPUT: usize = 32 << 20;
const OUTPUT_PER_CASE: usize = 64 << 10;

/// A line for each case, in gzip. `printable` leaves no tab or newline in a field.
pub(crate) fn packed(subject: &Subject) -> io::Result<Vec<u8>> {
    let record = subject.record;
    let budget = OutputBudget::new(record, OUTPUT, OUTPUT_PER_CASE);
    let mut lines =
        BufWriter::with_capacity(1 << 16, GzEncoder::new(Vec::new(), Compression::new(2)));
    for case in record.cases() {
        let mut why = String::new();
        let mut output = String::new();
        if case.status != Status::Passed {
            let account = record.account_of(&case);
            why = reason(&case, &account);
            output = excerpt(&account, budget.of(&case)).replace(['\n', '\t'], " ");
        }
        let mut replay = String::new();
        if case.is_notable() {
            replay = subject.replay_command(Some(&case));
        }
        let [suite, name, why, replay] =
            [case.suite, case.name, &why, &replay].map(|text| printable(text));
        let time = case.duration().as_millis();
        writeln!(
            lines,
            "{}.{:03}\t{replay}\t{}\t{suite}\t{name}\t{why}\t{output}",
            time / 1000,
            time % 1000,
            case.status,
        )?;
    }
    lines.into_inner()?.finish()
}

/// The end of a URL that opens a run's page with a search.
pub(crate) fn fragment(words: &str) -> String {
    let words = printable(words);
    let encoded = String::from_iter(form_urlencoded::byte_serialize(words.as_bytes()));
    format!("#{}", encoded.replace('+', "%20"))
}

pub(super) fn section(subject: &Subject, venue: Venue) -> io::Result<Html> {
    let tones = BTreeMap::from(Status::ALL.map(|status| (status.name(), tone(status))));
    Ok(html! {
        h2 { label for="query" { "Search" } }
        input #query type="search" data-tones=(serde_json::json!(tones))
            placeholder="Words of a case's name, suite, status, reason or output";
        p #tally .dim role="status" {}
        table { tbody #found {} }
        template #row {
            tr {
                td { span .chip data-field {} }
                td {
                    a { span .dim data-field {} " " code data-field {} }
                    div .dim data-field {}
                    div { code data-field {} }
                    (command(""))
                }
                td .dim.time data-field {}
            }
        }
        @match venue {
            Venue::File => script #cases type="text/plain" { (BASE64_STANDARD.encode(packed(subject)?)) },
            Venue::Server(run) => script #cases type="text/plain" data-run=(run) {},
        }
    })
}
