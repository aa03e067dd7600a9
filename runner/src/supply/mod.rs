//! Fetches each file when a process first needs it, and with it those that are likely to follow.

mod hints;
mod libraries;

use rockrun_bundler::SuiteId;
use rockrun_registry::{Checkout, Supplier};
use rockrun_sandbox::{Files, Place, Supply, Touch, Usage};

pub(crate) use self::{hints::Hints, libraries::Libraries};
use crate::{Result, testbed::Testbed, timings::suite_key};

/// Supplies the processes of one suite.
pub(crate) struct SuiteSupply<'a> {
    testbed: &'a Testbed<'a>,
    suite: SuiteId,
    pub files: Files,
}

impl<'a> SuiteSupply<'a> {
    pub fn new(testbed: &'a Testbed<'a>, suite: SuiteId) -> Result<Self> {
        Ok(Self {
            testbed,
            suite,
            files: testbed.checkouts.files_of(suite)?,
        })
    }

    fn supplier(&self) -> &Supplier<'a> {
        &self.testbed.checkouts.supplier
    }

    /// Fetches the files that were read, as far as the bundle has them. An error is left for the
    /// process that turns out to need the file.
    pub fn fetch_ahead(&self, touches: &[&Touch]) {
        for (place, checkout) in [
            (Place::Tree, Some(&self.files.tree)),
            (Place::Base, self.files.base.as_ref()),
        ] {
            if let Some(checkout) = checkout {
                let read = touches
                    .iter()
                    .filter(|touch| touch.place == place && touch.usage != Usage::Lookup);
                let _ = self
                    .supplier()
                    .fetch_ahead(checkout, read.map(|touch| &touch.path[..]));
            }
        }
    }

    fn supply_lacking(&self, checkout: &Checkout, path: &[u8]) -> rockrun_registry::Result<()> {
        let testbed = self.testbed;
        let hinted = testbed.hints.take(
            testbed.setup,
            testbed.open.digest,
            suite_key(testbed.suite(self.suite)),
        );
        self.fetch_ahead(&Vec::from_iter(&hinted));
        self.supplier().supply(checkout, path)?;
        testbed
            .libraries
            .fetch_linked(self.supplier(), &self.files, checkout, path);
        Ok(())
    }
}

impl Supply for SuiteSupply<'_> {
    fn supply(
        &self,
        checkout: &Checkout,
        path: &[u8],
        usage: Usage,
    ) -> rockrun_registry::Result<()> {
        match usage {
            Usage::Lookup => self.supplier().lay_out(checkout, path),
            Usage::Read if self.supplier().lacks(checkout, path) => {
                self.supply_lacking(checkout, path)
            }
            Usage::Read => self.supplier().supply(checkout, path),
            Usage::Whole => self.supplier().supply_under(checkout, path),
        }
    }
}
