//! This crate's part of the stored format. See [`fields!`](rockrun_registry::fields) before
//! changing it.

mod footprints;
mod journal;
mod plan;
mod run;

use rockrun_registry::codec::Format;

pub use self::{footprints::*, journal::*, plan::*, run::*};

pub(crate) const RUN: Format = Format(*b"run ");
pub(crate) const PLAN: Format = Format(*b"plan");
pub(crate) const JOURNAL: Format = Format(*b"jrnl");
pub const LAUNCH: Format = Format(*b"lnch");
pub(crate) const BACKTRACE: Format = Format(*b"stck");

pub(crate) const FOOTPRINTS: Format = Format(*b"foot");
