//! Why a module gave no answer.

/// Its text continues a sentence that begins "the policy module".
#[derive(Debug, thiserror::Error)]
#[error("the policy module {0}")]
pub struct Error(pub(crate) String);

impl Error {
    pub(crate) fn malformed(why: &str) -> Self {
        Self(format!("gave a malformed answer: {why}"))
    }
}
