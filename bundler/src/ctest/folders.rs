//! Finds the folders that have CTest files, and reads what CMake has recorded of them.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
};

use bstr::ByteSlice;

use crate::{
    Alias,
    layers::Layers,
    tree_path::{file_name, join, parent},
};

pub(super) const TEST_FILE: &str = "CTestTestfile.cmake";

/// The folders of the tree that have a test file, the shallowest first.
pub(crate) fn test_folders(layers: &Layers) -> Vec<String> {
    let files = layers
        .tree
        .entries()
        .iter()
        .filter(|file| file_name(&file.path) == TEST_FILE.as_bytes());
    let mut folders: Vec<String> = files
        .map(|file| parent(&file.path).to_str_lossy().into_owned())
        .collect();
    folders.sort_by_key(|folder| Path::new(folder).components().count());
    folders
}

/// Where one of the [`test_folders`] can be read.
pub(super) fn test_folder_on_disk(layers: &Layers, folder: &str) -> Option<PathBuf> {
    let file = layers.on_disk(&join(folder.as_bytes(), TEST_FILE.as_bytes()))?;
    Some(file.parent()?.to_owned())
}

/// Where a folder was when CMake wrote its test file, if CMake did.
pub(super) fn original_location(folder: &Path) -> Option<String> {
    let file = File::open(folder.join(TEST_FILE)).ok()?;
    let mut header = BufReader::new(file).lines().take(4).map_while(Result::ok);
    header.find_map(|line| Some(line.strip_prefix("# Build directory: ")?.to_owned()))
}

/// Where the tree's CMake build folders were made, and must appear again. A build folder's files
/// are full of its own path and its sources', so with one present every other folder appears too.
pub(crate) fn build_aliases(layers: &Layers) -> Vec<Alias> {
    let mut aliases: Vec<Alias> = Vec::new();
    for inside in test_folders(layers) {
        if aliases
            .iter()
            .any(|alias| Path::new(&inside).starts_with(&alias.inside))
        {
            continue;
        }
        if let Some(folder) = test_folder_on_disk(layers, &inside)
            && let Some(outside) = original_location(&folder)
            && Alias::is_possible(&outside)
        {
            aliases.push(Alias { outside, inside });
        }
    }
    if !aliases.is_empty() {
        aliases.extend(layers.aliases());
    }
    aliases.sort();
    aliases.dedup();
    aliases
}

/// The source folder that a build folder was configured from.
pub(crate) fn source_folder(build: &Path) -> Option<PathBuf> {
    Some(
        cache_value(build, "CMAKE_HOME_DIRECTORY:INTERNAL=")?
            .to_path()
            .ok()?
            .to_owned(),
    )
}

pub(crate) fn project_name(build: &Path) -> Option<String> {
    Some(
        cache_value(build, "CMAKE_PROJECT_NAME:STATIC=")?
            .to_str_lossy()
            .into_owned(),
    )
}

fn cache_value(build: &Path, key: &str) -> Option<Vec<u8>> {
    let cache = fs::read(build.join("CMakeCache.txt")).ok()?;
    Some(
        ByteSlice::lines(cache.as_slice())
            .find_map(|line| line.strip_prefix(key.as_bytes()))?
            .to_vec(),
    )
}
