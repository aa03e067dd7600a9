//! Finds the files that a test's command names, and notices any that are not packed.

use std::path::Path;

use crate::{
    EnvChange, Error, Suite,
    suite::absolute_paths,
    tree_path::file_name,
    userland::{Linker, Place, is_uncapturable},
};

/// Tests may name anything within these folders, which are the sandbox's own or the base's.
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

/// Tests may name these folders themselves, but what lies in them here will not be there.
const ALWAYS_PRESENT: [&str; 4] = ["/", "/tmp", "/var/tmp", "/usr"];

/// Where the host's own programs are also found inside a sandbox.
const HOST_PROGRAMS: [&str; 2] = ["/usr", "/opt"];

/// These variables name folders that may well be absent.
const SEARCH_PATHS: [&str; 3] = ["PATH", "LD_LIBRARY_PATH", "HOME"];

/// ctest looks for a relative program from the test's working folder, and then on the `PATH`.
pub(super) fn resolve_program(suite: &mut Suite, linker: &Linker, configuration: Option<&str>) {
    let program = &suite.command[0];
    if program.starts_with(['/', '$']) {
        return;
    }
    let direct = format!("{}/{program}", suite.cwd);
    if is_file_in_tree(&direct, linker) {
        suite.command[0] = direct;
        return;
    }
    if let Some(configuration) = configuration {
        let (folder, name) = program.rsplit_once('/').unwrap_or((".", program));
        let configured = format!("{}/{folder}/{configuration}/{name}", suite.cwd);
        if is_file_in_tree(&configured, linker) {
            suite.command[0] = configured;
            return;
        }
    }
    // A path is never looked for on the `PATH`, and another test may yet make the file.
    if program.contains('/') {
        suite.command[0] = direct;
    }
}

fn is_file_in_tree(path: &str, linker: &Linker) -> bool {
    let (Place::Tree(path), _) = linker.place(path.as_bytes()) else {
        return false;
    };
    let tree = linker.view.tree;
    tree.resolve(&path)
        .is_some_and(|real| !tree.has_folder(&real))
}

pub(super) fn unpacked_path<'a>(
    suite: &'a Suite,
    linker: &Linker,
    is_taken: &dyn Fn(&Path) -> bool,
) -> Option<&'a Path> {
    let values = suite
        .env
        .iter()
        .filter(|change| !SEARCH_PATHS.contains(&change.name.as_str()))
        .filter_map(EnvChange::value);
    let texts = suite
        .command
        .iter()
        .chain([&suite.cwd])
        .chain(&suite.judge.required_files);
    texts
        .map(String::as_str)
        .chain(values)
        .flat_map(absolute_paths)
        .find(|path| is_unpacked(path, linker) && !is_taken(path.as_ref()))
        .map(Path::new)
}

fn is_unpacked(text: &str, linker: &Linker) -> bool {
    let (Place::Host(path), _) = linker.place(text.as_bytes()) else {
        return false;
    };
    let is_provided = SYSTEM.iter().any(|folder| path.starts_with(folder))
        || ALWAYS_PRESENT
            .iter()
            .any(|folder| path == Path::new(folder))
        || linker
            .view
            .aliases
            .iter()
            .any(|alias| alias.outside.starts_with(text))
        || (is_uncapturable(file_name(text.as_bytes()))
            && HOST_PROGRAMS.iter().any(|folder| path.starts_with(folder)));
    !is_provided && path.exists()
}

/// Names the folder that is missing, and the way to add it. `source` is the project's source
/// folder, if that is known.
pub(super) fn missing_folder_error(
    test: &str,
    path: &Path,
    source: Option<&Path>,
    pack_command: Option<&str>,
) -> Error {
    let folder = match source {
        Some(source) if path.starts_with(source) => source,
        _ if path.is_dir() => path,
        _ => path.parent().unwrap_or(path),
    };
    let folder = folder.to_string_lossy();
    let hint = match pack_command {
        Some(command) => format!(
            "pack that folder too: {command} {}",
            shlex::try_quote(&folder).unwrap_or_default()
        ),
        None => format!("add an [[artifact]] with path = {folder:?}, and an `at` of its own"),
    };
    Error::input(format!(
        "the test {test} needs {}, which is in none of the folders given",
        path.display()
    ))
    .hint(hint)
}
