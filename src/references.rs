//! Turns what the user typed into a hash, and says so when that may not be the one they meant.

use rockrun_record::{Run, runs_of};
use rockrun_registry::{Area, Digest, Fetcher, Stored, Tag, remote::Remote};
use rockrun_runner::{Error, Result};

use crate::{command_names::is_close, terminal};

/// It names the local store's latest run, unless a tag has this name.
const LAST: &str = "last";

/// The tag that a reference is the name of, whether or not that exists.
pub fn as_tag(fetcher: &Fetcher, reference: &str) -> Option<Tag> {
    let tag = reference.parse().ok()?;
    if reference == LAST
        && matches!(
            fetcher.history(&tag),
            Err(rockrun_registry::Error::Missing { .. })
        )
    {
        return None;
    }
    Some(tag)
}

fn latest_run(fetcher: &Fetcher) -> Result<Digest> {
    let mut runs = Vec::new();
    for object in fetcher.store.objects()? {
        if object.format == Run::FORMAT
            && let Ok(run) = fetcher.get::<Run>(object.digest)
        {
            runs.push((run.summary.started, object.digest));
        }
    }
    // Of those that started in one second, this takes the one that was stored last.
    let latest = runs.into_iter().max_by_key(|(started, _)| *started);
    latest.map(|(_, digest)| digest).ok_or_else(|| {
        Error::cannot_run("`last` names the latest run, and the local store has none")
    })
}

/// `TAG~N`.
fn earlier_target(fetcher: &Fetcher, tag: &str, steps: &str) -> Result<Digest> {
    let Ok(steps) = steps.parse::<usize>() else {
        return Err(Error::input(format!(
            "write a number after the ~, as in {tag}~1"
        )));
    };
    let history = fetcher.history(&tag.parse()?)?;
    match history.iter().rev().nth(steps) {
        Some(entry) => Ok(entry.digest),
        None => Err(Error::cannot_run(format!(
            "the oldest target of `{tag}` is {tag}~{}",
            history.len() - 1
        ))),
    }
}

pub fn resolve(fetcher: &Fetcher, reference: &str) -> Result<Digest> {
    if let Some((tag, steps)) = reference.split_once('~') {
        return earlier_target(fetcher, tag, steps);
    }
    if reference == LAST && as_tag(fetcher, reference).is_none() {
        return latest_run(fetcher);
    }
    let digest = fetcher.resolve(reference).map_err(|cause| {
        let is_missing = matches!(cause, rockrun_registry::Error::Missing { .. });
        let mut error = Error::from(cause);
        if is_missing && let Some(hint) = meant_by(fetcher, reference) {
            error.hint = Some(hint);
        }
        error
    })?;
    if let Ok(tag) = reference.parse::<Tag>()
        && let Some(remote) = fetcher.remote
    {
        note_disagreement(fetcher.store.registry(), remote, &tag, digest)?;
    }
    Ok(digest)
}

/// Says which side was chosen, if the local store and the registry disagree about `tag`.
fn note_disagreement(
    store: &dyn Remote,
    remote: &dyn Remote,
    tag: &Tag,
    chosen: Digest,
) -> Result<()> {
    let key = Area::Tags.named(tag);
    let Some(local) = store.history(&key)?.pop() else {
        return Ok(());
    };
    if local.digest == chosen {
        match remote.history(&key)?.pop() {
            Some(published) if published.digest == chosen => {}
            Some(_) => terminal::note(format_args!(
                "using the `{tag}` that was packed here, which is newer than the registry's"
            )),
            None => terminal::note(format_args!(
                "using the `{tag}` that was packed here; {remote} has none"
            )),
        }
    } else if !remote.has(&Area::Objects.key(local.digest))? {
        let short = local.digest.short();
        terminal::note(format_args!(
            "using the registry's `{tag}`, which is newer; the local one, {short}, is not pushed"
        ));
    }
    Ok(())
}

/// What a name that is no tag may have been meant for.
fn meant_by(fetcher: &Fetcher, name: &str) -> Option<String> {
    let names = |area| {
        fetcher
            .sources()
            .flat_map(move |source| source.list(area, "").unwrap_or_default())
    };
    if names(Area::Groups).any(|group| group.key.name() == name) {
        return Some(format!(
            "that is a group: `rockrun merge --group {name}` makes a run of it"
        ));
    }
    let tag = names(Area::Tags).find(|tag| is_close(tag.key.name(), name))?;
    Some(format!("did you mean `{}`?", tag.key.name()))
}

/// Names the newest runs of a bundle that was given in place of one.
pub fn runs_hint(fetcher: &Fetcher, bundle: Digest) -> Option<String> {
    const NAMED: usize = 10;
    let source = fetcher.sources().next_back()?;
    let mut lines = Vec::new();
    for entry in source
        .history(&runs_of(bundle))
        .ok()?
        .iter()
        .rev()
        .take(NAMED)
    {
        let Ok(Some(object)) = source.object(entry.digest) else {
            continue;
        };
        let summary = object.decode::<Run>().ok()?.summary;
        let mut words = vec![entry.digest.short(), terminal::date(summary.started)];
        if !summary.target.is_empty() {
            words.push(summary.target.clone());
        }
        words.extend(summary.shard.map(|shard| format!("shard {shard}")));
        if summary.is_replay {
            words.push("replay".into());
        }
        lines.push(format!("\n  {}: {}", words.join(" "), summary.counts()));
    }
    if lines.is_empty() {
        return None;
    }
    Some(format!(
        "it is a bundle, and its newest runs are:{}",
        lines.concat()
    ))
}
