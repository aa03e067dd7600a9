//! Reads one host's part of a run: its plan, journal and log.

use std::{borrow::Cow, fs::File, io::Read, sync::Arc};

use rockrun_registry::{self as registry, Digest, Fetcher, IoResultExt, Tree, codec};

use crate::{JOURNAL, PLAN, Plan, Record, Result};

pub(crate) struct ReadPart {
    pub record: Record,
    /// The journal in the current format, less any event that a kill cut short.
    pub journal: Vec<u8>,
}

/// The plan that was read last, with the hash of its file. The shards of a run mostly store the
/// same plan, and decoding it is most of the work of reading a shard.
#[derive(Default)]
pub(crate) struct LastPlan(Option<(Digest, Arc<Plan>)>);

impl LastPlan {
    fn decode(&mut self, bytes: &[u8], what: &str) -> registry::Result<Arc<Plan>> {
        let digest = Digest::of(bytes);
        if let Some((known, plan)) = &self.0
            && *known == digest
        {
            return Ok(Arc::clone(plan));
        }
        let plan: Plan = PLAN.unseal(bytes, what)?;
        plan.validate()
            .map_err(|why| registry::Error::corrupt(what, why))?;
        let plan = Arc::new(plan);
        self.0 = Some((digest, Arc::clone(&plan)));
        Ok(plan)
    }
}

/// Reads one part of a run from the files that `open` gives by name.
pub(crate) fn read(
    what: &str,
    last_plan: &mut LastPlan,
    open: impl Fn(&str) -> registry::Result<File>,
) -> registry::Result<ReadPart> {
    let read = |name: &str| {
        let mut bytes = Vec::new();
        open(name)?
            .read_to_end(&mut bytes)
            .doing(|| format!("read the {name} of {what}"))?;
        registry::Result::Ok(bytes)
    };
    let plan = last_plan.decode(&read("plan")?, what)?;
    let journal = read("journal")?;
    let body = JOURNAL.body(&journal, what)?;
    let mut rest = &*body;
    let header = codec::take(&mut rest, what)?
        .ok_or_else(|| registry::Error::corrupt(what, "its journal has no header"))?;
    let mut record = Record::new(plan, header, open("log")?);
    while let Some(event) = codec::take(&mut rest, what)? {
        record
            .apply(event)
            .ok_or_else(|| registry::Error::corrupt(what, "an event refers to nothing"))?;
    }
    record.settle();
    let unfinished = rest.len();
    let mut journal = match body {
        Cow::Borrowed(_) => journal,
        Cow::Owned(converted) => [JOURNAL.header(), converted].concat(),
    };
    journal.truncate(journal.len() - unfinished);
    Ok(ReadPart { record, journal })
}

/// Reads a stored part of a run. Its kept files are not fetched.
pub(crate) fn read_stored(
    fetcher: &Fetcher,
    digest: Digest,
    last_plan: &mut LastPlan,
) -> Result<Record> {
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
    let mut record = read(&what, last_plan, open)?.record;
    record.parts[0].files = Some((digest, tree));
    Ok(record)
}
