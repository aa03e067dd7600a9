//! A CTest test or a category, before it is folded into a suite.

use crate::{Entry, Kind, Suite};

#[derive(Clone, Debug)]
pub(crate) struct Test {
    pub entry: Entry,
    /// How it would run on its own.
    pub suite: Suite,
    pub origin: Origin,
    pub cases: Cases,
}

/// What declared a test, with the framework where the declaration names one.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Origin {
    /// CMake's `add_test`.
    AddTest,
    /// A script that would list a binary's cases just before ctest runs them, and make a test of
    /// each. CMake writes such a stub for `DISCOVERY_MODE PRE_TEST`.
    Stub(Kind),
    /// A category of a suite in `rockrun.toml`.
    Category(Kind),
}

/// Which of its command's cases a test stands for.
#[derive(Clone, Debug)]
pub(crate) enum Cases {
    /// All but these, which have tests of their own.
    AllExcept(Vec<String>),
    Only(String),
}

impl Test {
    pub fn new(name: String, suite: Suite, origin: Origin) -> Self {
        Self {
            entry: Entry {
                name,
                ..Entry::default()
            },
            suite,
            origin,
            cases: Cases::AllExcept(Vec::new()),
        }
    }

    /// Its framework, where that is declared and need not be guessed from the binary.
    pub fn declared_kind(&self) -> Option<Kind> {
        match self.origin {
            Origin::AddTest => None,
            Origin::Stub(kind) | Origin::Category(kind) => Some(kind),
        }
    }
}
