//! `--env` and `--env-file`: the variables that tests are given, and which of them are secrets.

use std::{collections::BTreeMap, path::Path};

use dotenv::{EnvLoader, EnvSequence};
use rockrun_record::is_maskable;
use rockrun_runner::{Error, Result, Variables};

use crate::{args::HostArgs, environment::TOKENS, terminal};

/// A value this long that another of the shell's variables has was surely copied from there.
const MIN_COPIED: usize = 16;

struct Given {
    value: String,
    is_secret: bool,
}

pub fn variables(args: &HostArgs, shell: &BTreeMap<String, String>) -> Result<Variables> {
    let mut given = BTreeMap::new();
    for path in &args.env_file {
        for (name, value) in read_env_file(path)? {
            given.insert(
                name,
                Given {
                    value,
                    is_secret: true,
                },
            );
        }
    }
    for word in &args.env {
        given.extend(from_option(word, shell)?);
    }
    for token in TOKENS {
        if given.remove(token).is_some() {
            terminal::note(format_args!("{token} is never given to tests"));
        }
    }

    let secrets = given
        .values()
        .filter(|each| each.is_secret && is_maskable(&each.value));
    let secrets: Vec<String> = secrets.map(|each| each.value.clone()).collect();
    let mut variables = Variables::default();
    for (name, Given { value, is_secret }) in given {
        let holds_secret = is_secret || secrets.iter().any(|secret| value.contains(secret));
        if holds_secret && !args.record_env {
            variables.passed.insert(name, value);
        } else {
            variables.recorded.insert(name, value);
        }
    }
    Ok(variables)
}

fn read_env_file(path: &Path) -> Result<dotenv::EnvMap> {
    let text = rockrun_registry::read_text(path)?;
    let loaded = EnvLoader::with_reader(text.as_bytes())
        .sequence(EnvSequence::InputOnly)
        .substitution(false)
        .load();
    // The parser's own message quotes the line, which may be a secret.
    loaded.map_err(|why| {
        let place = match why {
            dotenv::Error::Parse(why, _) => format!("{}:{}", path.display(), why.line()),
            _ => path.display().to_string(),
        };
        Error::input(format!("{place}: this is not NAME=VALUE"))
            .hint("put a value that has several lines in quotes, and close every quote")
    })
}

/// Reads `NAME` or `NAME=VALUE`.
fn from_option(word: &str, shell: &BTreeMap<String, String>) -> Result<Option<(String, Given)>> {
    let (name, value) = match word.split_once('=') {
        Some((name, value)) => (name, Some(value)),
        None => (word, None),
    };
    if name.is_empty() || name.contains(char::is_whitespace) {
        return Err(Error::input("--env: this is not NAME or NAME=VALUE"));
    }
    let inherited = shell.get(name).map(String::as_str);
    let Some(value) = value.or(inherited) else {
        terminal::note(format_args!(
            "--env: {name} is not set here, so tests will not get it"
        ));
        return Ok(None);
    };
    // `--env TOKEN=$TOKEN` passes a variable through just as `--env TOKEN` does.
    let is_copied = value.len() >= MIN_COPIED && shell.values().any(|known| known == value);
    Ok(Some((
        name.into(),
        Given {
            value: value.into(),
            is_secret: inherited == Some(value) || is_copied,
        },
    )))
}
