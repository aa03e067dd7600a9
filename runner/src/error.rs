//! Why rockrun could not do what was asked. A failing test is a result, not an error.

use std::fmt::Display;

use rockrun_registry as registry;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The user's arguments or files are wrong.
    Input,
    /// Fetching, integrity, the host or the policy stood in the way.
    CannotRun,
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    pub hint: Option<String>,
}

impl Error {
    pub fn input(message: impl Display) -> Self {
        Self {
            kind: ErrorKind::Input,
            message: message.to_string(),
            hint: None,
        }
    }

    pub fn cannot_run(message: impl Display) -> Self {
        Self {
            kind: ErrorKind::CannotRun,
            ..Self::input(message)
        }
    }

    pub fn hint(self, hint: impl Display) -> Self {
        Self {
            hint: Some(hint.to_string()),
            ..self
        }
    }
}

impl From<registry::Error> for Error {
    fn from(error: registry::Error) -> Self {
        match error {
            // A fetch that fails under a sandbox comes back as that sandbox's error.
            registry::Error::Io { action, cause } => match cause.downcast::<registry::Error>() {
                Ok(of_fetch) => of_fetch.into(),
                Err(cause) => Self::cannot_run(registry::Error::Io { action, cause }),
            },
            registry::Error::Invalid(_) => Self::input(error),
            registry::Error::Corrupt { .. } => Self::cannot_run(error)
                .hint("pack it again, or `rockrun push --repair` it from a sound copy"),
            registry::Error::TooNew { .. } => Self::cannot_run(error).hint("upgrade rockrun"),
            _ => Self::cannot_run(error),
        }
    }
}

impl From<rockrun_bundler::Error> for Error {
    fn from(error: rockrun_bundler::Error) -> Self {
        match error {
            rockrun_bundler::Error::Input { message, hint } => Self {
                kind: ErrorKind::Input,
                message,
                hint,
            },
            rockrun_bundler::Error::Registry(error) => error.into(),
        }
    }
}

impl From<rockrun_policy::Error> for Error {
    fn from(error: rockrun_policy::Error) -> Self {
        Self::cannot_run(error).hint("`rockrun pack --from` gives the bundle another policy")
    }
}

impl From<rockrun_record::Error> for Error {
    fn from(error: rockrun_record::Error) -> Self {
        use rockrun_record::Error::{NotARun, NotAShard, Registry};

        let hint = error.hint().map(Into::into);
        match error {
            Registry(error) => error.into(),
            NotARun(_) | NotAShard(_) => Self {
                hint,
                ..Self::input(error)
            },
            _ => Self {
                hint,
                ..Self::cannot_run(error)
            },
        }
    }
}

impl From<rockrun_sandbox::Error> for Error {
    fn from(error: rockrun_sandbox::Error) -> Self {
        Self {
            hint: error.hint(),
            ..Self::cannot_run(error)
        }
    }
}

/// Runs `work`, and makes an error of a panic. The standard library also panics when it cannot
/// start a thread.
pub fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message = panic
            .downcast_ref::<String>()
            .map(String::as_str)
            .or(panic.downcast_ref::<&str>().copied());
        Err(Error::cannot_run(format!(
            "rockrun itself failed: {}",
            message.unwrap_or("a thread panicked")
        )))
    })
}
