//! Why a sandbox cannot be had.

use std::io;

pub const NAMESPACE_FIX: &str = "on Ubuntu, allow user namespaces with `sysctl kernel.apparmor_restrict_unprivileged_userns=0` or an \
    AppArmor profile; in Docker, pass `--security-opt` with `seccomp=unconfined`, `apparmor=unconfined` and `systempaths=unconfined`";

/// A `refusal` says why the host refused namespaces, if they were tried.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot start the sandbox's helper: {0}")]
    NoHelper(io::Error),
    #[error("namespaces are refused: {0}")]
    NamespacesRefused(io::Error),
    #[error(
        "tests cannot be confined: this kernel has no Landlock{}",
        clause(", and namespaces are refused", refusal)
    )]
    NoLandlock { refusal: Option<String> },
    #[error(
        "{what} needs the namespace sandbox{}",
        clause(", which this host refuses", refusal)
    )]
    NeedsNamespaces {
        what: String,
        refusal: Option<String>,
    },
}

fn clause(start: &str, refusal: &Option<String>) -> String {
    match refusal {
        Some(why) => format!("{start} ({why})"),
        None => String::new(),
    }
}

impl Error {
    pub fn hint(&self) -> Option<String> {
        match self {
            Self::NoHelper(_) => None,
            Self::NoLandlock { .. } => Some(format!("{NAMESPACE_FIX}; or pass --no-sandbox")),
            Self::NamespacesRefused(_) | Self::NeedsNamespaces { .. } => Some(NAMESPACE_FIX.into()),
        }
    }
}
