//! A plain command, which is one case.

use super::{Categorized, Framework, Profile};
use crate::{Error, Result, Suite, categories::Categories};

pub(super) struct Command;

impl Framework for Command {
    fn profile(&self) -> &'static Profile {
        &Profile {
            name: "command",
            interpreter: None,
            signature: None,
            skip_signal: None,
        }
    }

    fn categorize(&self, _: &Suite, _: &Categories) -> Result<Categorized> {
        Err(Error::input("a command has no cases to put in categories"))
    }
}
