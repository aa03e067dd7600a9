//! `--env` and `--env-file`: the variables that tests are given, and which of them are secrets.

use std::collections::BTreeMap;

use rockrun_runner::{Error, Result, Variables};

use crate::{args::HostArgs, context::TOKENS, terminal};

pub fn variables(args: &HostArgs, env: &BTreeMap<String, String>) -> Result<Variables> {
    let mut given = Vec::new();
    for path in &args.env_file {
        let text = rockrun_registry::read_text(path)?;
        let lines = text.lines().map(str::trim).zip(1..).filter(|(line, _)| !line.is_empty() && !line.starts_with('#'));
        given.extend(lines.map(|(line, number)| {
            (line.trim_start_matches("export ").to_owned(), format!("{}:{number}", path.display()), true)
        }));
    }
    given.extend(args.env.iter().map(|word| (word.clone(), "--env".into(), false)));
    let mut variables = Variables::default();
    for (text, place, from_file) in given {
        let (name, value) = text.split_once('=').map_or((text.as_str(), None), |(name, value)| (name, Some(value)));
        if name.is_empty() || name.contains(char::is_whitespace) || text.contains('\0') {
            return Err(Error::input(format!("{place}: this is not NAME or NAME=VALUE")));
        }
        let unquoted = |value| {
            ['"', '\'']
                .iter()
                .find_map(|&quote| str::strip_prefix(value, quote)?.strip_suffix(quote))
                .filter(|_| from_file)
                .unwrap_or(value)
        };
        let inherited = env.get(name).map(String::as_str);
        let Some(value) = value.map(unquoted).or(inherited) else {
            terminal::note(format_args!("{place}: {name} is not set here, so tests will not get it"));
            continue;
        };
        if TOKENS.contains(&name) {
            terminal::note(format_args!("{place}: {name} is never given to tests"));
            continue;
        }
        // `--env TOKEN=$TOKEN` passes a variable through just as `--env TOKEN` does.
        let is_secret = (from_file
            || env.values().any(|known| known == value && (inherited == Some(value) || value.len() >= 16)))
            && !args.record_env;
        let (into, other) = if is_secret {
            (&mut variables.passed, &mut variables.recorded)
        } else {
            (&mut variables.recorded, &mut variables.passed)
        };
        other.remove(name);
        into.insert(name.to_owned(), value.to_owned());
    }
    Ok(variables)
}
