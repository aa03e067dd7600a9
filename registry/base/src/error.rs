//! What can go wrong with stored content.

use std::{fmt::Display, io};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The caller's input cannot be stored or understood.
    #[error("{0}")]
    Invalid(String),
    #[error("{what} is corrupt: {why}")]
    Corrupt { what: String, why: String },
    #[error("{what} is not in {place}")]
    Missing { what: String, place: String },
    /// A later release wrote it, with something that this one cannot do without understanding.
    #[error("{what} needs a newer rockrun, since it has {uses}")]
    TooNew { what: String, uses: String },
    /// A remote understood the request and said no.
    #[error("{0}")]
    Refused(String),
    /// A server checked an upload against what it holds, and found damage.
    #[error("{0}")]
    Rejected(String),
    /// A remote did not answer properly; trying again may work.
    #[error("{0}")]
    Unavailable(String),
    #[error("cannot {action}: {cause}")]
    Io { action: String, cause: io::Error },
}

impl Error {
    pub fn corrupt(what: impl Display, why: impl Display) -> Self {
        Self::Corrupt {
            what: what.to_string(),
            why: why.to_string(),
        }
    }

    pub fn missing(what: impl Display, place: impl Display) -> Self {
        Self::Missing {
            what: what.to_string(),
            place: place.to_string(),
        }
    }

    pub fn is_lack_of_space(&self) -> bool {
        use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
        matches!(self, Self::Io { cause, .. } if matches!(cause.kind(), StorageFull | QuotaExceeded | FileTooLarge))
    }
}

/// Says what was being done when I/O failed.
pub trait IoResultExt<T> {
    /// `action` completes the sentence "cannot …".
    fn doing<D: Display>(self, action: impl FnOnce() -> D) -> Result<T>;
}

impl<T, E: Into<io::Error>> IoResultExt<T> for Result<T, E> {
    fn doing<D: Display>(self, action: impl FnOnce() -> D) -> Result<T> {
        self.map_err(|cause| Error::Io {
            action: action().to_string(),
            cause: cause.into(),
        })
    }
}
