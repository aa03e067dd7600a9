//! What a report is about.

use rockrun_record::{
    BundleDiff, Case, CaseId, CommitRange, Comparison, Difference, Expression, Header, Record,
    RunDiff, shell_word,
};
use rockrun_registry::{Digest, Fetcher};

use crate::failures::{Group, groups};

/// A run, with what a report may add to it.
pub struct Subject<'a> {
    /// `None` if it could not be stored.
    pub digest: Option<Digest>,
    pub record: &'a Record,
    /// How the results and the host compare with the original's, if this is a fresh replay.
    pub replay: Option<(&'a [Comparison], &'a [Difference])>,
    pub since: Option<Since<'a>>,
}

/// An earlier run, and what has changed since.
pub struct Since<'a> {
    pub digest: Digest,
    pub header: &'a Header,
    pub diff: RunDiff<'a>,
    /// `None` if the bundles are the same, or were not compared.
    pub bundles: Option<rockrun_record::Result<BundleDiff>>,
}

impl<'a> Since<'a> {
    pub fn new(digest: Digest, earlier: &'a Record, record: &'a Record) -> Self {
        Self {
            digest,
            header: earlier.header(),
            diff: RunDiff::new(earlier, record),
            bundles: None,
        }
    }

    pub fn compare_bundles(&mut self, fetcher: &Fetcher, record: &Record) {
        let earlier = self.header.bundle;
        if earlier != record.header().bundle {
            let failures = self.diff.new_failures.iter().copied();
            self.bundles = Some(BundleDiff::for_failures(fetcher, earlier, record, failures));
        }
    }
}

impl<'a> Subject<'a> {
    pub fn new(digest: Option<Digest>, record: &'a Record) -> Self {
        Self {
            digest,
            record,
            replay: None,
            since: None,
        }
    }

    /// The cases that did not fail in the earlier run.
    pub fn new_failures(&self) -> foldhash::HashSet<CaseId> {
        self.since
            .iter()
            .flat_map(|since| &since.diff.new_failures)
            .map(|case| case.id)
            .collect()
    }

    /// The commits since the earlier run.
    pub fn commits(&self) -> Option<CommitRange<'a>> {
        let before = self.since.as_ref()?.header.source.as_ref();
        CommitRange::new(before, self.record.header().source.as_ref())
    }

    /// What went wrong, by cause, with what is new first.
    pub fn failure_groups(&self) -> Vec<Group> {
        groups(self.record, &self.new_failures())
    }

    /// The command that replays a case, or with none, all that went wrong. The hash is whole, since
    /// not every registry can complete a prefix.
    pub fn replay_command(&self, case: Option<&Case>) -> String {
        let mut command = format!("rockrun replay {}", self.run_name());
        if let Some(case) = case {
            command += &keyword_option(case.name);
        }
        command
    }

    /// The run's hash; or, until it has been stored, the word that the manual has for one.
    pub fn run_name(&self) -> String {
        self.digest
            .map_or_else(|| "RUN".into(), |digest| digest.to_string())
    }
}

/// The option that picks a case, after a space.
pub(crate) fn keyword_option(name: &str) -> String {
    // Control characters cannot be typed. The longest piece between them still finds the case.
    let pieces = name.split(char::is_control);
    let keyword = pieces.max_by_key(|piece| piece.len()).unwrap_or_default();
    format!(" -k {}", shell_word(&Expression::quote(keyword)))
}
