//! Swaps files of this machine in for a bundle's.

use std::{collections::BTreeMap, path::PathBuf};

use bstr::BString;
use rockrun_bundler::Alias;
use rockrun_record::whole_tree;
use rockrun_registry::{Digest, DiskFile, Fetcher, Node, Scanned, Silent, Tree, scan, split_path};
use rockrun_sandbox::TREE;

use crate::{Error, Result, checkouts::Side, replay::OpenBundle};

/// A file of this machine that takes the place of one in the bundle.
#[derive(Clone)]
pub struct Swap {
    /// A relative path is in the tree; an absolute one is where a test would see the file.
    pub path: String,
    pub local: PathBuf,
}

/// Stores the bundle's patch with `swaps` added.
pub(super) fn with_swaps(
    fetcher: &Fetcher,
    open: &OpenBundle,
    swaps: &[Swap],
) -> Result<Option<Digest>> {
    if swaps.is_empty() {
        return Ok(open.patch);
    }
    let trees = Trees {
        aliases: &open.bundle.aliases,
        artifacts: whole_tree(fetcher, &open.bundle)?,
        base: open
            .bundle
            .base
            .tree()
            .map(|base| fetcher.get(base))
            .transpose()?
            .unwrap_or_default(),
    };
    let mut items = BTreeMap::<BString, Scanned>::new();
    if let Some(earlier) = open.patch {
        items.extend(scan(
            &fetcher.checkout(&fetcher.get(earlier)?, &[earlier])?,
            &|_| true,
        )?);
    }
    for swap in swaps {
        let in_patch = trees.locate(&swap.path)?;
        let file = DiskFile::all_at([swap.local.as_path()])
            .map_err(Error::input)?
            .remove(0);
        items.insert(in_patch, Scanned::File(file));
    }
    let (digest, _) = fetcher.store.write_tree(None, &Silent, |writer| {
        items
            .into_iter()
            .try_for_each(|(path, item)| writer.scanned(path, item))
    })?;
    Ok(Some(digest))
}

struct Trees<'a> {
    aliases: &'a [Alias],
    artifacts: Tree,
    base: Tree,
}

impl Trees<'_> {
    /// The path in a patch of the file that a swap names.
    fn locate(&self, path: &str) -> Result<BString> {
        let (side, tree, inside) = if let Some((_, inside)) =
            Alias::locate(self.aliases, path.as_ref())
        {
            (Side::Artifacts, &self.artifacts, inside)
        } else if let Some(inside) = path.strip_prefix(TREE).filter(|rest| rest.starts_with('/')) {
            (Side::Artifacts, &self.artifacts, inside.into())
        } else if path.starts_with('/') {
            (Side::Base, &self.base, path.into())
        } else {
            (Side::Artifacts, &self.artifacts, path.into())
        };
        // A library's symlinks are followed, to the file that the loader maps.
        match tree.resolve(&inside) {
            Some(real) if matches!(tree.get(&real), Some(Node::File { .. })) => {
                Ok([side.patch_folder().as_bytes(), b"/", &real]
                    .concat()
                    .into())
            }
            _ => {
                Err(Error::input(format!("the bundle has no file {path}")).hint(self.advice(path)))
            }
        }
    }

    fn advice(&self, missing: &str) -> String {
        let name = split_path(missing.as_bytes()).1;
        for (lead, tree) in [("", &self.artifacts), ("/", &self.base)] {
            if let Some(entry) = tree
                .entries()
                .iter()
                .find(|entry| split_path(&entry.path).1 == name)
            {
                return format!("did you mean {lead}{}?", entry.path);
            }
        }
        "`rockrun show --files` lists the bundle's files".into()
    }
}
