//! Makes a test's paths mean the same on another machine.

use std::path::{Path, PathBuf};

use super::Test;
use crate::{
    Alias, EnvOp, Error, ROOT, Result,
    layers::Layers,
    replace_path,
    tree_path::file_name,
    userland::{Linker, Place, is_uncapturable},
};

/// What tests may name without its being packed: it is the sandbox's own, or the base's.
const SYSTEM: [&str; 12] = [
    "/dev",
    "/proc",
    "/sys",
    "/etc",
    "/bin",
    "/sbin",
    "/lib",
    "/lib64",
    "/usr/bin",
    "/usr/sbin",
    "/usr/lib",
    "/usr/local/bin",
];
const SCRATCH: [&str; 4] = ["/", "/tmp", "/var/tmp", "/usr"];

/// Lists of folders, of which some may well be absent.
const SEARCH_PATHS: [&str; 3] = ["PATH", "LD_LIBRARY_PATH", "HOME"];

/// From a folder on this machine to what tests know it by, the longest first.
pub(super) struct Relocation(Vec<(String, String)>);

impl Relocation {
    /// `aliases` are the places where build trees stay; every other folder is reached through the tree's root.
    pub fn new(layers: &Layers, aliases: &[Alias]) -> Self {
        let own = layers.layers.iter().filter_map(|layer| Some((layer.folder.as_ref()?, layer.at.as_str())));
        let mut moves: Vec<(String, String)> = Vec::new();
        for (folder, at) in own.chain(layers.checkout.iter().map(|folder| (folder, ""))) {
            let folder = folder.to_string_lossy();
            let below = aliases
                .iter()
                .filter_map(|alias| Some((Path::new(&alias.inside).strip_prefix(at).ok()?, &alias.outside)));
            moves.extend(below.map(|(rest, outside)| {
                (Path::new(&*folder).join(rest).to_string_lossy().trim_end_matches('/').into(), outside.clone())
            }));
            moves.push((folder.into_owned(), format!("{ROOT}/{at}").trim_end_matches('/').into()));
        }
        moves.sort_by_key(|(from, _)| std::cmp::Reverse(from.len()));
        moves.dedup_by(|later, earlier| later.0 == earlier.0);
        Self(moves)
    }

    pub fn apply(&self, text: &str) -> String {
        let moves = self.0.iter().filter(|(from, to)| from != to && text.contains(from));
        moves.fold(text.to_owned(), |text, (from, to)| replace_path(&text, from, to))
    }
}

/// The absolute paths in an argument or a value, such as `--data=/a` or `/a:/b`.
fn absolute_paths(text: &str) -> impl Iterator<Item = &str> {
    let whole = Some(text).filter(|text| text.starts_with('/') && text.contains([' ', ',']));
    whole.into_iter().chain(text.split(['=', ':', ' ', ',', ';', '"', '\'']).filter(|part| part.starts_with('/')))
}

impl Test {
    fn texts(&mut self) -> impl Iterator<Item = &mut String> {
        let suite = &mut self.suite;
        let values = suite.env.iter_mut().filter_map(|change| match &mut change.op {
            EnvOp::Set(value) | EnvOp::Append { value, .. } | EnvOp::Prepend { value, .. } => Some(value),
            EnvOp::Unset => None,
        });
        suite
            .command
            .iter_mut()
            .chain([&mut suite.cwd])
            .chain(values)
            .chain(&mut suite.judge.required_files)
            .chain(&mut suite.schedule.resource_file)
    }

    pub(super) fn relocate(&mut self, relocation: &Relocation, linker: &Linker, configuration: Option<&str>) {
        self.texts().filter(|text| text.contains('/')).for_each(|text| *text = relocation.apply(text));
        // ctest looks for a relative program from the test's working folder, and then on the PATH.
        let (word, cwd) = (&self.suite.command[0], &self.suite.cwd);
        if !word.starts_with(['/', '$']) {
            let (folder, name) = word.rsplit_once('/').unwrap_or((".", word));
            let candidates = [
                Some(format!("{cwd}/{word}")),
                configuration.map(|configuration| format!("{cwd}/{folder}/{configuration}/{name}")),
            ];
            let in_tree = |path: &String| matches!(linker.place(path.as_bytes()).0, Place::Tree(path) if linker.view.tree.resolve(&path).is_some_and(|path| !linker.view.tree.has_folder(&path)));
            let found = candidates
                .iter()
                .flatten()
                .find(|path| in_tree(path))
                .or(candidates[0].as_ref().filter(|_| word.contains('/')));
            self.suite.command[0] = found.unwrap_or(word).clone();
        }
    }

    /// A path that the test names, which exists here and would not exist on the GPU host.
    pub(super) fn outside_path(&self, linker: &Linker) -> Option<PathBuf> {
        let suite = &self.suite;
        let values =
            suite.env.iter().filter(|change| !SEARCH_PATHS.contains(&change.name.as_str())).filter_map(|change| {
                match &change.op {
                    EnvOp::Set(value) | EnvOp::Append { value, .. } | EnvOp::Prepend { value, .. } => Some(value),
                    EnvOp::Unset => None,
                }
            });
        let texts = suite.command.iter().chain([&suite.cwd]).chain(values).chain(&suite.judge.required_files);
        let is_outside = |path: &&str| {
            matches!(linker.place(path.as_bytes()).0, Place::Host(_))
                && !SYSTEM.iter().any(|folder| Path::new(path).starts_with(folder))
                && !SCRATCH.iter().any(|folder| Path::new(path) == Path::new(folder))
                && !linker.view.aliases.iter().any(|alias| alias.outside.starts_with(path))
                && !is_uncapturable(file_name(path.as_bytes()))
                && Path::new(path).exists()
        };
        texts.flat_map(|text| absolute_paths(text)).find(is_outside).map(PathBuf::from)
    }
}

/// Names the folder that is missing, and the way to add it. `source` is the project's source folder, if known.
pub(super) fn needs_folder(test: &Test, path: &Path, source: Option<&Path>, command: Option<&str>) -> Result<()> {
    let own = if path.is_dir() { path } else { path.parent().unwrap_or(path) };
    let folder = source.filter(|source| path.starts_with(source)).unwrap_or(own).to_string_lossy();
    let hint = match command {
        Some(command) => format!("pack that folder too: {command} {}", shlex::try_quote(&folder).unwrap_or_default()),
        None => format!("add an [[artifact]] with path = {folder:?}, and an `at` of its own"),
    };
    Err(Error::input(format!(
        "the test {} needs {}, which is in none of the folders given",
        test.entry.name,
        path.display()
    ))
    .hint(hint))
}
