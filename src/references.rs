//! Turns what the user typed into a hash, and says so when that may not be the one they meant.

use rockrun_registry::{Area, Digest, Fetcher, Tag, remote::Remote};
use rockrun_runner::{Error, Result};

use crate::{command_names::is_close, terminal};

pub fn resolve(fetcher: &Fetcher, reference: &str) -> Result<Digest> {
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
