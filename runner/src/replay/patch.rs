//! Swaps files of this machine in for a bundle's.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use bstr::BString;
use rockrun_bundler::Alias;
use rockrun_record::{some_of, whole_tree};
use rockrun_registry::{
    Digest, DiskFile, Fetcher, Node, Scanned, Silent, Tree, TreeEntry, scan, split_path,
};
use rockrun_sandbox::TREE;

use crate::{Error, Result, checkouts::Side, replay::OpenBundle};

/// A file or a folder of this machine that takes the place of one in the bundle.
#[derive(Clone)]
pub struct Swap {
    /// A relative path is in the tree; an absolute one is where a test would see the file. With
    /// `None`, it is the folder of the tree that `local` is most like.
    pub path: Option<String>,
    pub local: PathBuf,
}

pub(super) struct Patch {
    pub tree: Option<Digest>,
    /// What each swap has done, in words.
    pub alterations: Vec<String>,
}

/// Stores the bundle's patch with `swaps` added.
pub(super) fn with_swaps(fetcher: &Fetcher, open: &OpenBundle, swaps: &[Swap]) -> Result<Patch> {
    let mut patch = Patch {
        tree: open.patch,
        alterations: Vec::new(),
    };
    if swaps.is_empty() {
        return Ok(patch);
    }
    let base = open.bundle.base.tree().map(|base| fetcher.get(base));
    let trees = Trees {
        aliases: &open.bundle.aliases,
        artifacts: whole_tree(fetcher, &open.bundle)?,
        base: base.transpose()?.unwrap_or_default(),
    };
    let mut items = BTreeMap::<BString, Scanned>::new();
    if let Some(earlier) = open.patch {
        items.extend(scan(
            &fetcher.checkout(&fetcher.get(earlier)?, &[earlier])?,
            &|_| true,
        )?);
    }
    for swap in swaps {
        let mut replacements = Vec::new();
        if swap.local.is_dir() {
            let (side, mut matches) = trees.matches_for(swap)?;
            let digests = fetcher
                .store
                .digests_of(matches.iter().map(|found| &found.local))?;
            let mut digests = digests.into_iter();
            matches.retain(|found| {
                let differs = digests.next() != found.entry.file().map(|(digest, _)| digest);
                differs || items.contains_key(&in_patch(side, &found.entry.path))
            });
            patch.alterations.push(describe(swap, &matches)?);
            for found in matches {
                replacements.push((in_patch(side, &found.entry.path), found.local));
            }
        } else if let Some(path) = &swap.path {
            patch.alterations.push(format!("{path} was replaced"));
            replacements.push((trees.file(path)?, swap.local.clone()));
        } else {
            return Err(
                Error::input(format!("{} is not a folder", swap.local.display()))
                    .hint("for one file, write PATH=LOCAL_FILE"),
            );
        }
        let local = replacements.iter().map(|(_, local)| local.as_path());
        let files = DiskFile::all_at(local).map_err(Error::input)?;
        for ((path, _), file) in replacements.into_iter().zip(files) {
            items.insert(path, Scanned::File(file));
        }
    }
    let (digest, _) = fetcher.store.write_tree(None, &Silent, |writer| {
        items
            .into_iter()
            .try_for_each(|(path, item)| writer.scanned(path, item))
    })?;
    patch.tree = Some(digest);
    Ok(patch)
}

fn in_patch(side: Side, path: &[u8]) -> BString {
    [side.patch_folder().as_bytes(), b"/", path].concat().into()
}

fn describe(swap: &Swap, changed: &[FileMatch]) -> Result<String> {
    let names = Vec::from_iter(changed.iter().map(|found| found.entry.path.to_string()));
    match &names[..] {
        [] => {
            let folder = swap.local.display();
            Err(
                Error::input(format!("no file in {folder} differs from the bundle's"))
                    .hint("build it again, or leave --with out"),
            )
        }
        [only] => Ok(format!("{only} was replaced")),
        _ => Ok(format!("{} were replaced", some_of(&names))),
    }
}

/// A file of the bundle, and the local one that has its path.
struct FileMatch<'a> {
    entry: &'a TreeEntry,
    local: PathBuf,
}

fn matches_in<'a>(tree: &'a Tree, folder: &[u8], local: &Path) -> Vec<FileMatch<'a>> {
    let start = if folder.is_empty() {
        0
    } else {
        folder.len() + 1
    };
    let mut matches = Vec::new();
    for entry in tree.under(folder) {
        let local = local.join(OsStr::from_bytes(&entry.path[start..]));
        if entry.file().is_some() && local.is_file() {
            matches.push(FileMatch { entry, local });
        }
    }
    matches
}

struct Trees<'a> {
    aliases: &'a [Alias],
    artifacts: Tree,
    base: Tree,
}

impl Trees<'_> {
    /// The tree that a swap's path is in, and what it leads to there. A library's symlinks are
    /// followed, to the file that the loader maps.
    fn locate(&self, path: &str) -> (Side, &Tree, Option<BString>) {
        let (side, tree, inside) =
            if let Some((_, inside)) = Alias::locate(self.aliases, path.as_ref()) {
                (Side::Artifacts, &self.artifacts, inside)
            } else if let Ok(inside) = Path::new(path).strip_prefix(TREE) {
                (
                    Side::Artifacts,
                    &self.artifacts,
                    inside.as_os_str().as_bytes().into(),
                )
            } else if path.starts_with('/') {
                (Side::Base, &self.base, path.into())
            } else {
                (Side::Artifacts, &self.artifacts, path.into())
            };
        (side, tree, tree.resolve(&inside))
    }

    /// The path in a patch of the file that a swap names.
    fn file(&self, path: &str) -> Result<BString> {
        match self.locate(path) {
            (side, tree, Some(real)) if matches!(tree.get(&real), Some(Node::File { .. })) => {
                Ok(in_patch(side, &real))
            }
            _ => {
                Err(Error::input(format!("the bundle has no file {path}")).hint(self.advice(path)))
            }
        }
    }

    /// The files that a swap's folder has in common with the bundle. There is at least one.
    fn matches_for(&self, swap: &Swap) -> Result<(Side, Vec<FileMatch<'_>>)> {
        let (side, found) = match &swap.path {
            Some(path) => match self.locate(path) {
                (side, tree, Some(real)) if tree.has_folder(&real) => {
                    (side, matches_in(tree, &real, &swap.local))
                }
                _ => {
                    let error = Error::input(format!("the bundle has no folder {path}"));
                    return Err(error.hint(self.advice(path)));
                }
            },
            None => (
                Side::Artifacts,
                self.matches_in_likeliest_folder(&swap.local),
            ),
        };
        if found.is_empty() {
            let error = Error::input(format!(
                "{} has none of the bundle's files",
                swap.local.display()
            ));
            return Err(
                error.hint("say which of the bundle's folders it stands for, as in lib=build/lib")
            );
        }
        Ok((side, found))
    }

    /// Tries the root, the folders in it, and those that were packed from a build folder. It also tries
    /// the folders in `local` as the root, since an install tree often lies in the build tree.
    fn matches_in_likeliest_folder(&self, local: &Path) -> Vec<FileMatch<'_>> {
        let mut folders = BTreeSet::from([&b""[..]]);
        folders.extend(self.aliases.iter().map(|alias| alias.inside.as_bytes()));
        for (name, node) in self.artifacts.children(b"") {
            if *node == Node::Folder {
                folders.insert(name);
            }
        }
        let matches = folders
            .into_iter()
            .rev()
            .map(|folder| matches_in(&self.artifacts, folder, local));
        let mut inner = Vec::from_iter(
            local
                .read_dir()
                .into_iter()
                .flatten()
                .flatten()
                .map(|entry| entry.path()),
        );
        inner.retain(|path| path.is_dir());
        inner.sort();
        let inner_matches = inner
            .iter()
            .map(|inner| matches_in(&self.artifacts, b"", inner));
        // Of equal matches, this takes the last.
        inner_matches
            .chain(matches)
            .max_by_key(Vec::len)
            .unwrap_or_default()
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
