//! A framework's cases under CTest's conditions for passing and skipping, as `PRE_TEST` discovery
//! sets them.
//!
//! The conditions are about the output and the exit code of one case's process. So each case gets a
//! process, with the framework's ordinary output, which is judged as a plain command is.

use rockrun_bundler::{Entry, Filter, Suite};
use rockrun_record::Launch;

use super::{Coverage, Follower, Framework, ListError, Lister, Listing, Member, command};

pub(super) struct Judged<F>(pub F);

impl<F: Framework> Framework for Judged<F> {
    fn prepare(&self, launch: &mut Launch, seed: u64) {
        self.0.prepare(launch, seed);
    }

    fn list(
        &self,
        suite: &Suite,
        launch: Launch,
        lister: &mut dyn Lister,
    ) -> Result<Listing, ListError> {
        self.0.list(suite, launch, lister)
    }

    fn select(&self, launch: &mut Launch, cases: &[Member], listed: &Listing) {
        self.0.select(launch, cases, listed);
    }

    fn select_entry(&self, launch: &mut Launch, filter: &Filter, excluded: &[&str]) {
        self.0.select_entry(launch, filter, excluded);
    }

    fn follower<'a>(&self, suite: &'a Suite, _: &[Member]) -> Box<dyn Follower<'a> + 'a> {
        Box::new(command::Follow::new(suite, None))
    }

    fn max_batch(&self) -> usize {
        1
    }

    fn coverage(&self, entries: &[Entry]) -> Box<dyn Coverage> {
        self.0.coverage(entries)
    }

    fn has_tags(&self) -> bool {
        self.0.has_tags()
    }

    fn why_disabled(&self, suite: &Suite) -> Option<&'static str> {
        self.0.why_disabled(suite)
    }

    fn selects_with_listing(&self, listed: &Listing) -> bool {
        self.0.selects_with_listing(listed)
    }
}
