//! Reads one host's part of a run: its plan, journal and log.

use std::{fs::File, io::Read, sync::Arc};

use rockrun_registry::{self as registry, Digest, Fetcher, IoResultExt, Tree, codec};

use crate::{JOURNAL, PLAN, Plan, Record, Result};

pub(crate) struct ReadPart {
    pub record: Record,
    /// The journal in the current format, less any event that a kill cut short.
    pub journal: Vec<u8>,
}

/// Reads one part of a run from the files that `open` gives by name.
pub(crate) fn read(
    what: &str,
    open: impl Fn(&str) -> registry::Result<File>,
) -> registry::Result<ReadPart> {
    let read = |name: &str| {
        let mut bytes = Vec::new();
        open(name)?
            .read_to_end(&mut bytes)
            .doing(|| format!("read the {name} of {what}"))?;
        registry::Result::Ok(bytes)
    };
    let plan: Plan = PLAN.unseal(&read("plan")?, what)?;
    plan.validate()
        .map_err(|why| registry::Error::corrupt(what, why))?;
    let journal = read("journal")?;
    let body = JOURNAL.body(&journal, what)?;
    let mut rest = &*body;
    let header = codec::take(&mut rest, what)?
        .ok_or_else(|| registry::Error::corrupt(what, "its journal has no header"))?;
    let mut record = Record::new(Arc::new(plan), header, open("log")?);
    while let Some(event) = codec::take(&mut rest, what)? {
        record
            .apply(event)
            .ok_or_else(|| registry::Error::corrupt(what, "an event refers to nothing"))?;
    }
    record.settle();
    let whole_events = &body[..body.len() - rest.len()];
    Ok(ReadPart {
        record,
        journal: [&JOURNAL.header(), whole_events].concat(),
    })
}

/// Reads a stored part of a run. Its kept files are not fetched.
pub(crate) fn read_stored(fetcher: &Fetcher, digest: Digest) -> Result<Record> {
    let what = format!("the run's tree {digest}");
    let tree: Tree = fetcher.get(digest)?;
    if tree.entries().iter().any(|entry| entry.file().is_none()) {
        return Err(registry::Error::corrupt(what, "it holds more than files").into());
    }
    let file = |name: &str| tree.entries()[tree.position(name.as_bytes())?].file();
    let fetched = fetcher.files(
        digest,
        ["plan", "journal", "log"].into_iter().filter_map(file),
    )?;
    let open = |name: &str| match file(name) {
        Some(file) => fetched.open(file),
        None => Err(registry::Error::corrupt(&what, format!("it has no {name}"))),
    };
    let mut record = read(&what, open)?.record;
    record.parts[0].files = Some((digest, tree));
    Ok(record)
}
