//! Stores a folder or an archive as an artifact.

use std::{io::Read, os::unix::ffi::OsStrExt, path::Path};

use bstr::{BString, ByteSlice};
use rockrun_policy::sdk::glob_matches;
use rockrun_registry::{IoResultExt, Progress, Scanned, Store, read_text, redate_bytecode, scan};

use crate::{
    Error, Result,
    archive::{Archive, Member},
    layers::Layer,
    source::{ArtifactSource, Source},
    tree_path::{file_name, join},
};

const MANIFEST: &str = "artifact_manifest.txt";
const MAX_MANIFEST_SIZE: u64 = 1 << 20;

/// TheRock's artifacts begin with a list of folders, whose contents together make the tree.
struct Manifest {
    folders: Vec<String>,
}

impl Manifest {
    fn parse(text: &str) -> Self {
        let lines = text.lines().map(|line| line.trim().trim_matches('/'));
        Self {
            folders: lines
                .filter(|line| !line.is_empty())
                .map(str::to_owned)
                .collect(),
        }
    }

    fn in_folder(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(MANIFEST);
        if !path.is_file() {
            return Ok(None);
        }
        Ok(Some(Self::parse(&read_text(&path)?)))
    }

    /// Takes the listed folder off the front of a path. Returns `None` for the manifest itself, and
    /// for the folders that lead to the listed ones.
    fn flatten<'p>(&self, path: &'p [u8]) -> Result<Option<&'p [u8]>> {
        for folder in &self.folders {
            if let Some([b'/', rest @ ..]) = path.strip_prefix(folder.as_bytes()) {
                return Ok(Some(rest));
            }
        }
        let leads_to =
            |folder: &String| matches!(folder.as_bytes().strip_prefix(path), Some([] | [b'/', ..]));
        if path == MANIFEST.as_bytes() || self.folders.iter().any(leads_to) {
            return Ok(None);
        }
        Err(Error::input(format!(
            "{:?} lies in none of the folders that its {MANIFEST} lists",
            path.as_bstr()
        )))
    }
}

/// A glob with a slash is matched against the whole path, and any other against the last name.
fn is_excluded(source: &ArtifactSource, path: &[u8]) -> bool {
    let matches = |glob: &String| {
        let subject = if glob.trim_end_matches('/').contains('/') {
            path
        } else {
            file_name(path)
        };
        glob_matches(glob.trim_matches('/'), &subject.to_str_lossy())
    };
    file_name(path) == b".git" || source.exclude.iter().any(matches)
}

/// Where a path of the source goes in the tree, or `None` if it is left out.
fn destination(
    source: &ArtifactSource,
    manifest: Option<&Manifest>,
    path: &[u8],
) -> Result<Option<BString>> {
    let flattened = match manifest {
        Some(manifest) => manifest.flatten(path)?,
        None => Some(path),
    };
    let Some(path) = flattened else {
        return Ok(None);
    };
    let mut folders = path.find_iter("/").map(|end| &path[..end]);
    if is_excluded(source, path) || folders.any(|folder| is_excluded(source, folder)) {
        return Ok(None);
    }
    Ok(Some(join(source.at.as_bytes(), path)))
}

pub(crate) fn store_artifact(
    store: &Store,
    progress: &dyn Progress,
    source: &ArtifactSource,
    notes: &mut Vec<String>,
) -> Result<Layer> {
    match &source.source {
        Source::Folder(path) => store_folder(store, progress, source, path, notes),
        Source::Archive(archive) => store_archive(store, progress, source, archive),
    }
}

fn store_folder(
    store: &Store,
    progress: &dyn Progress,
    source: &ArtifactSource,
    path: &Path,
    notes: &mut Vec<String>,
) -> Result<Layer> {
    let folder = path
        .canonicalize()
        .doing(|| format!("read {}", path.display()))?;
    let manifest = Manifest::in_folder(&folder)?;
    let own_store = store
        .path()
        .strip_prefix(&folder)
        .ok()
        .map(|path| path.as_os_str().as_bytes());
    // With a manifest, the globs are for flattened paths, so they cannot prune the scan.
    let is_wanted =
        |path: &[u8]| Some(path) != own_store && (manifest.is_some() || !is_excluded(source, path));
    let mut found = scan(&folder, &is_wanted)?;
    redate_bytecode(&mut found);
    for (path, item) in &found {
        if matches!(item, Scanned::Special) {
            notes.push(format!(
                "left out {path:?} of `{}`: it is a socket, FIFO or device",
                source.name
            ));
        }
    }

    let cache_key = [folder.as_os_str().as_bytes(), b"\0", source.at.as_bytes()].concat();
    let (digest, tree) = store.write_tree(Some(&cache_key), progress, |writer| -> Result<()> {
        for (path, item) in found {
            if let Some(path) = destination(source, manifest.as_ref(), &path)? {
                writer.scanned(path, item)?;
            }
        }
        Ok(())
    })?;
    // A flattened tree is no longer laid out as its folder is.
    let folder = if manifest.is_some() {
        None
    } else {
        Some(folder)
    };
    Ok(Layer {
        name: source.name.clone(),
        digest,
        tree,
        folder,
        at: source.at.clone(),
    })
}

fn store_archive(
    store: &Store,
    progress: &dyn Progress,
    source: &ArtifactSource,
    archive: &Archive,
) -> Result<Layer> {
    let mut manifest = None;
    let mut members_read = 0_u64;
    let written = store.write_tree(None, progress, |writer| {
        archive.read(&store.private("tmp")?, &mut |path, member| {
            members_read += 1;
            match member {
                Member::File { content, .. } if path == MANIFEST => {
                    let mut text = String::new();
                    content
                        .take(MAX_MANIFEST_SIZE)
                        .read_to_string(&mut text)
                        .map_err(Error::input)?;
                    if members_read > 1 {
                        return Err(Error::input(format!(
                            "its {MANIFEST} is not its first member"
                        )));
                    }
                    manifest = Some(Manifest::parse(&text));
                }
                member => {
                    if let Some(path) = destination(source, manifest.as_ref(), &path)? {
                        member.write(writer, path, |target| {
                            destination(source, manifest.as_ref(), target).ok()?
                        })?;
                    }
                }
            }
            Ok(())
        })
    });
    match written {
        Ok((digest, tree)) => Ok(Layer {
            name: source.name.clone(),
            digest,
            tree,
            folder: None,
            at: source.at.clone(),
        }),
        Err(Error::Registry(rockrun_registry::Error::Invalid(why))) => {
            Err(Error::input(format!("the archive {}: {why}", archive.stem)))
        }
        Err(other) => Err(other),
    }
}
