//! Pieces of messages and commands.

/// The first few of some names, for a message.
pub fn some_of(names: &[impl AsRef<str>]) -> String {
    const SHOWN: usize = 10;
    let shown: Vec<&str> = names.iter().take(SHOWN).map(AsRef::as_ref).collect();
    if names.len() > SHOWN {
        format!("{}, and {} more", shown.join(", "), names.len() - SHOWN)
    } else {
        shown.join(", ")
    }
}

/// Quotes a word for a POSIX shell, if it needs that.
pub fn shell_word(word: &str) -> String {
    shlex::try_quote(&word.replace('\0', ""))
        .expect("only NUL cannot be quoted")
        .into_owned()
}
