//! Stores artifacts, and lays them over one another.

use std::{
    ffi::OsStr,
    io::Read,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use bstr::{BString, ByteSlice};
use rockrun_policy::sdk::glob_matches;
use rockrun_registry::{Digest, Fetcher, IoResultExt, Scanned, Tree, read_text, scan, split_path};

use crate::{
    Alias, Error, Packer, Result,
    archive::{Archive, Member},
};

/// TheRock's artifacts begin with this list of folders, whose contents together make the tree.
const MANIFEST: &str = "artifact_manifest.txt";

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Source {
    Folder(PathBuf),
    Archive(Archive),
}

#[derive(Debug)]
pub(crate) struct ArtifactSource {
    pub name: String,
    pub source: Source,
    /// The folder of the tree that it goes in.
    pub at: String,
    /// Globs on paths to leave out.
    pub exclude: Vec<String>,
}

/// A stored artifact.
pub(crate) struct Layer {
    pub name: String,
    pub digest: Digest,
    pub tree: Tree,
    /// The folder on disk that holds just what lies under `at` in the tree, if there is one.
    pub folder: Option<PathBuf>,
    pub at: String,
}

/// Every artifact, and the one tree that they make.
pub(crate) struct Layers {
    pub layers: Vec<Layer>,
    pub tree: Tree,
    /// The whole tree on disk, if some artifact has no folder of its own.
    pub checkout: Option<PathBuf>,
}

/// Joins two paths in a tree, either of which may be empty.
pub(crate) fn join(folder: &[u8], path: &[u8]) -> BString {
    if folder.is_empty() || path.is_empty() {
        [folder, path].concat().into()
    } else {
        [folder, b"/", path].concat().into()
    }
}

pub(crate) fn parent(path: &[u8]) -> &[u8] {
    split_path(path).0
}

pub(crate) fn file_name(path: &[u8]) -> &[u8] {
    split_path(path).1
}

impl Source {
    /// A relative path is taken from `base`.
    pub fn at(location: &str, base: &Path) -> Result<Self> {
        let path = base.join(location);
        let not_archive = || {
            Error::input(format!("{location} is neither a folder nor an archive"))
                .hint("archives end in .tar, .tar.gz, .tar.xz, .tar.zst or .zip")
        };
        match path.metadata() {
            _ if crate::archive::is_url(location) => Archive::at(location).map(Self::Archive).ok_or_else(not_archive),
            Ok(metadata) if metadata.is_dir() => Ok(Self::Folder(path)),
            Ok(_) => Archive::at(&path.to_string_lossy()).map(Self::Archive).ok_or_else(not_archive),
            Err(why) => Err(Error::input(format!("cannot read {}: {why}", path.display()))),
        }
    }

    pub fn name(&self) -> String {
        match self {
            Self::Folder(path) => crate::config::base_name(path),
            Self::Archive(archive) => archive.stem.clone(),
        }
    }
}

impl ArtifactSource {
    pub fn whole(source: Source) -> Self {
        Self { name: source.name(), source, at: String::new(), exclude: Vec::new() }
    }

    /// A glob with a slash is matched against the whole path, and any other against the last name.
    fn keeps_name(&self, path: &[u8]) -> bool {
        let excludes = |glob: &String| {
            let subject = if glob.trim_end_matches('/').contains('/') { path } else { file_name(path) };
            glob_matches(glob.trim_matches('/'), &subject.to_str_lossy())
        };
        file_name(path) != b".git" && !self.exclude.iter().any(excludes)
    }

    /// Where a path goes in the tree, if anywhere. `stages` are a manifest's folders.
    fn place(&self, path: &[u8], stages: Option<&[String]>) -> Result<Option<BString>> {
        let within = |stage: &String| path.strip_prefix(stage.as_bytes())?.strip_prefix(b"/");
        let leads_to = |stage: &String| format!("{stage}/").as_bytes().starts_with(&[path, b"/"].concat());
        let flat = match stages.map(|stages| (stages.iter().find_map(within), stages)) {
            None => path,
            Some((Some(rest), _)) => rest,
            Some((None, stages)) if path == MANIFEST.as_bytes() || stages.iter().any(leads_to) => return Ok(None),
            Some(_) => {
                return Err(Error::input(format!(
                    "{:?} lies in none of the folders that its {MANIFEST} lists",
                    path.as_bstr()
                )));
            }
        };
        let kept = flat.find_iter("/").chain([flat.len()]).all(|end| self.keeps_name(&flat[..end]));
        Ok(kept.then(|| join(self.at.as_bytes(), flat)))
    }
}

fn stages(manifest: &str) -> Vec<String> {
    manifest.lines().map(|line| line.trim().trim_matches('/').to_owned()).filter(|line| !line.is_empty()).collect()
}

impl Packer<'_> {
    pub(crate) fn artifact(&self, source: &ArtifactSource, notes: &mut Vec<String>) -> Result<Layer> {
        let ((digest, tree), folder) = match &source.source {
            Source::Folder(path) => self.folder(source, path, notes)?,
            Source::Archive(archive) => (self.archive(source, archive)?, None),
        };
        Ok(Layer { name: source.name.clone(), digest, tree, folder, at: source.at.clone() })
    }

    fn folder(
        &self,
        source: &ArtifactSource,
        path: &Path,
        notes: &mut Vec<String>,
    ) -> Result<((Digest, Tree), Option<PathBuf>)> {
        let folder = path.canonicalize().doing(|| format!("read {}", path.display()))?;
        let manifest = Some(folder.join(MANIFEST)).filter(|path| path.is_file());
        let stages = manifest.map(|path| read_text(&path)).transpose()?.as_deref().map(stages);
        let own_store = self.store.path().strip_prefix(&folder).ok().map(|path| path.as_os_str().as_bytes());
        let found = scan(&folder, &|path| (stages.is_some() || source.keeps_name(path)) && Some(path) != own_store)?;
        for (path, _) in found.iter().filter(|(_, item)| matches!(item, Scanned::Special)) {
            notes.push(format!("left out {path:?} of `{}`: it is a socket, FIFO or device", source.name));
        }
        let key = [folder.as_os_str().as_bytes(), b"\0", source.at.as_bytes()].concat();
        let stored = self.store.write_tree(Some(&key), self.progress, |writer| {
            found.into_iter().try_for_each(|(path, item)| match source.place(&path, stages.as_deref())? {
                Some(path) => Ok::<_, Error>(writer.scanned(path, item)?),
                None => Ok(()),
            })
        })?;
        Ok((stored, stages.is_none().then_some(folder)))
    }

    fn archive(&self, source: &ArtifactSource, archive: &Archive) -> Result<(Digest, Tree)> {
        let (mut listed, mut first) = (None, true);
        let stored = self.store.write_tree(None, self.progress, |writer| {
            archive.read(&self.store.private("tmp")?, &mut |path, member| match (std::mem::take(&mut first), member) {
                (is_first, Member::File { content, .. }) if path == MANIFEST => {
                    let mut text = String::new();
                    content.take(1 << 20).read_to_string(&mut text).map_err(Error::input)?;
                    listed = Some(stages(&text));
                    if is_first { Ok(()) } else { Err(Error::input(format!("its {MANIFEST} is not its first member"))) }
                }
                (_, member) => match source.place(&path, listed.as_deref())? {
                    Some(path) => member.write(writer, path, |target| source.place(target, listed.as_deref()).ok()?),
                    None => Ok(()),
                },
            })
        });
        stored.map_err(|error: Error| match error {
            Error::Registry(rockrun_registry::Error::Invalid(why)) => {
                Error::input(format!("the archive {}: {why}", archive.stem))
            }
            other => other,
        })
    }

    /// Stores every artifact. Looking into programs and CTest files takes them on disk, so the tree
    /// is checked out if an archive is among them.
    pub(crate) fn layers(&self, sources: &[ArtifactSource], notes: &mut Vec<String>) -> Result<Layers> {
        let layers = sources.iter().map(|source| self.artifact(source, notes)).collect::<Result<Vec<_>>>()?;
        let tree = Tree::merge(layers.iter().map(|layer| &layer.tree)).map_err(|conflict| {
            let (first, second) = (&layers[conflict.layers.0].name, &layers[conflict.layers.1].name);
            let message = format!("the artifacts `{first}` and `{second}` disagree on {:?}", conflict.path);
            Error::input(message).hint("`exclude` it from one, or give one a folder of its own with `at`")
        })?;
        let digests: Vec<Digest> = layers.iter().map(|layer| layer.digest).collect();
        let fetcher = Fetcher::local(self.store, self.progress);
        let checkout =
            layers.iter().any(|layer| layer.folder.is_none()).then(|| fetcher.checkout(&tree, &digests)).transpose()?;
        Ok(Layers { layers, tree, checkout })
    }
}

impl Layer {
    pub fn alias(&self) -> Option<Alias> {
        let outside = self.folder.as_ref()?.to_str().filter(|outside| Alias::is_possible(outside))?;
        Some(Alias { outside: outside.to_owned(), inside: self.at.clone() })
    }
}

impl Layers {
    /// The positions of the artifacts that hold this entry.
    pub fn holders<'a>(&'a self, path: &'a [u8]) -> impl Iterator<Item = usize> + 'a {
        (0..self.layers.len()).filter(|&at| self.layers[at].tree.get(path).is_some())
    }

    /// Where an entry of the tree can be read.
    pub fn on_disk(&self, path: &[u8]) -> Option<PathBuf> {
        let layer = &self.layers[self.holders(path).next()?];
        match &layer.folder {
            Some(folder) => Some(folder.join(OsStr::from_bytes(path[layer.at.len()..].trim_start_with(|c| c == '/')))),
            None => Some(self.checkout.as_ref()?.join(OsStr::from_bytes(path))),
        }
    }
}
