//! Why a bundle could not be packed.

use std::fmt::Display;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Something in what the user gave is wrong.
    #[error("{message}")]
    Input {
        message: String,
        hint: Option<String>,
    },
    #[error(transparent)]
    Registry(#[from] rockrun_registry::Error),
}

impl Error {
    pub(crate) fn input(message: impl Display) -> Self {
        Self::Input {
            message: message.to_string(),
            hint: None,
        }
    }

    /// Says where in the user's input the mistake is.
    pub(crate) fn within(mut self, place: impl Display) -> Self {
        if let Self::Input { message, .. } = &mut self {
            *message = format!("{place}: {message}");
        }
        self
    }

    pub(crate) fn hint(mut self, text: impl Display) -> Self {
        if let Self::Input { hint, .. } = &mut self {
            *hint = Some(text.to_string());
        }
        self
    }
}
