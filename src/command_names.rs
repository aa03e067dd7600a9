//! The names of the commands, for the code that must tell them from tags and misspellings.

/// The commands are built from code that needs their names, so the names are listed here too. A
/// test in `cli` keeps the list in step.
pub const COMMANDS: [&str; 21] = [
    "pack",
    "init",
    "push",
    "pull",
    "serve",
    "run",
    "list",
    "explain",
    "replay",
    "bisect",
    "diff",
    "merge",
    "slurm",
    "report",
    "export",
    "show",
    "verify",
    "host",
    "gc",
    "completions",
    "policy",
];

pub fn is_command(name: &str) -> bool {
    name == "help" || COMMANDS.contains(&name)
}

/// The command of which `word` may be a misspelling.
pub fn command_like(word: &str) -> Option<&'static str> {
    COMMANDS.into_iter().find(|command| is_close(command, word))
}

/// Whether `word` may be a misspelling of `known`.
pub fn is_close(known: &str, word: &str) -> bool {
    strsim::damerau_levenshtein(known, word) <= 1 + known.len() / 6
}
