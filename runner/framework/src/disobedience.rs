//! The ways in which a program does not do as it was asked.

use std::fmt;

/// Each is a reason to start its suite over, in a plainer way.
#[derive(Clone, Debug, PartialEq)]
pub enum Disobedience {
    /// It started this case unasked, or a second time.
    Unrequested(String),
    /// It ended well without starting this case.
    Missing(String),
    /// A forked child went on to report cases.
    Forked,
    /// It died for want of the connection that its framework was told to report on.
    NoChannel,
}

/// What follows "since".
impl fmt::Display for Disobedience {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unrequested(name) => write!(f, "it ran {name} unasked"),
            Self::Missing(name) => write!(f, "it did not run {name} when asked to"),
            Self::Forked => f.write_str("a forked child of it reports cases too"),
            Self::NoChannel => f.write_str("it cannot stream its results"),
        }
    }
}
