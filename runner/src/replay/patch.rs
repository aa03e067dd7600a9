//! Swaps files of this machine in for a bundle's.

use std::{collections::BTreeMap, path::PathBuf};

use bstr::{BString, ByteSlice};
use rockrun_registry::{Digest, DiskFile, Node, Scanned, Silent, Tree, scan};

use crate::{Error, Result, Session, sandbox::TREE};

/// Stores the session's patch with `swaps` added, and describes each in `altered`.
///
/// A relative path is in the tree; an absolute one is where a test would see the file.
pub(super) fn apply(
    session: &Session,
    swaps: &[(String, PathBuf)],
    altered: &mut Vec<String>,
) -> Result<Option<Digest>> {
    if swaps.is_empty() {
        return Ok(session.patch);
    }
    let (fetcher, bundle) = (&session.fetcher, &session.bundle);
    let tree = crate::diff::whole_tree(fetcher, bundle)?;
    let base: Tree = bundle.base.tree().map(|base| fetcher.get(base)).transpose()?.unwrap_or_default();
    let mut items = BTreeMap::<BString, Scanned>::new();
    if let Some(earlier) = session.patch {
        items.extend(scan(&fetcher.checkout(&fetcher.get(earlier)?, &[earlier])?, &|_| true)?);
    }
    for (path, local) in swaps {
        let aliased =
            rockrun_bundler::Alias::locate(&bundle.aliases, path.as_ref()).map(|(_, inside)| inside.to_string());
        let (part, within, inside) = match (
            aliased.as_deref().or(path.strip_prefix(TREE).filter(|rest| rest.starts_with('/'))),
            path.starts_with('/'),
        ) {
            (Some(inside), _) => ("tree", &tree, inside),
            (None, false) => ("tree", &tree, path.as_str()),
            (None, true) => ("base", &base, path.as_str()),
        };
        // Through a library's symlinks, to the file that the loader maps.
        let Some(real) =
            within.resolve(inside.as_bytes()).filter(|real| matches!(within.get(real), Some(Node::File { .. })))
        else {
            let name = path.rsplit('/').next().unwrap_or_default();
            let mut similar = [("", &tree), ("/", &base)]
                .into_iter()
                .flat_map(|(lead, tree)| tree.entries().iter().map(move |entry| (lead, &entry.path)));
            let similar = similar.find(|(_, known)| known.rsplit_str("/").next() == Some(name.as_bytes()));
            let hint = similar.map_or_else(
                || "`rockrun show --files` lists the bundle's files".into(),
                |(lead, known)| format!("did you mean {lead}{known}?"),
            );
            return Err(Error::input(format!("the bundle has no file {path}")).hint(hint));
        };
        let file = DiskFile::all_at([local.as_path()]).map_err(Error::input)?.remove(0);
        items.insert(format!("{part}/").into_bytes().into_iter().chain(real.to_vec()).collect(), Scanned::File(file));
        altered.push(format!("{path} was replaced"));
    }
    let stored = fetcher.store.write_tree(None, &Silent, |writer| {
        items.into_iter().try_for_each(|(path, item)| writer.scanned(path, item))
    })?;
    Ok(Some(stored.0))
}
