//! Names the paths that a failing process looked for in vain, and that the packing machine had.

use std::{collections::BTreeSet, ffi::OsStr, os::unix::ffi::OsStrExt, path::Path};

use bstr::ByteSlice;
use rockrun_bundler::{Alias, Base, SuiteId};
use rockrun_registry::Tree;
use rockrun_sandbox::{Place, Touch};

use crate::{Result, testbed::Testbed};

/// The most paths that one note names.
const MAX_PATHS: usize = 8;

/// Returns a note for each way in which the paths can be had.
pub(crate) fn lacking_paths(
    testbed: &Testbed,
    suite: SuiteId,
    touches: &[Touch],
) -> Result<Vec<String>> {
    let bundle = testbed.bundle();
    let Some(omissions) = &testbed.open.omissions else {
        return Ok(Vec::new());
    };
    let files = testbed.checkouts.files_of(suite)?;
    let no_base = Tree::default();
    let base = files.base.as_ref().map_or(&no_base, |base| &base.tree);

    let mut omitted = BTreeSet::new();
    let mut unused = BTreeSet::new();
    for touch in touches {
        let path = touch.path.trim_start_with(|c| c == '/');
        let is_missing = |path: &[u8]| match touch.place {
            Place::Host => Path::new("/")
                .join(OsStr::from_bytes(path))
                .symlink_metadata()
                .is_err(),
            Place::Base => base.get(path).is_none() && !base.has_folder(path),
            Place::Tree => false,
        };
        if touch.place == Place::Host && base.resolve(path).is_some() && is_missing(path) {
            unused.insert(format!("/{}", path.as_bstr()));
        } else if let Some(known) = omissions.find(path)
            && is_missing(known)
        {
            omitted.insert(format!("/{}", known.as_bstr()));
        }
    }
    omitted.retain(|path| !is_made_by_sandbox(path, &bundle.aliases));

    // Thousands of processes may lack the same.
    let mut named = testbed.named_paths.lock().unwrap();
    omitted.retain(|path| named.insert(path.clone()));
    unused.retain(|path| named.insert(path.clone()));

    let name = testbed.suite(suite).case_name();
    let mut notes = Vec::new();
    if !omitted.is_empty() {
        let paths = Vec::from_iter(omitted.into_iter().take(MAX_PATHS));
        let lines = lines_that_add(&paths, matches!(bundle.base, Base::Captured(_)));
        notes.push(format!(
            "{name} looked in vain for {}, which the packing machine had; to pack that, add to rockrun.toml: {lines}",
            paths.join(", ")
        ));
    }
    if !unused.is_empty() {
        let paths = Vec::from_iter(unused.into_iter().take(MAX_PATHS));
        notes.push(format!(
            "{name} looked in vain for {}, which the bundle has, but can show only in the namespace sandbox",
            paths.join(", ")
        ));
    }
    Ok(notes)
}

/// These are in no base, and are there all the same.
fn is_made_by_sandbox(path: &str, aliases: &[Alias]) -> bool {
    rockrun_sandbox::IDENTITY_FILES.contains(&path)
        || aliases
            .iter()
            .any(|alias| Path::new(&alias.outside).starts_with(path))
}

/// `tools` and `libraries` also bring what those link, but only to a base from the packing machine.
fn lines_that_add(paths: &[String], follows_links: bool) -> String {
    let mut tools = BTreeSet::new();
    let mut libraries = BTreeSet::new();
    let mut others = BTreeSet::new();
    for path in paths {
        let (folder, name) = path.rsplit_once('/').unwrap_or_default();
        if follows_links && folder.ends_with("bin") {
            tools.insert(name);
        } else if follows_links && name.starts_with("lib") && name.contains(".so") {
            libraries.insert(name);
        } else {
            others.insert(path.as_str());
        }
    }
    let mut lines = Vec::new();
    for (key, values) in [
        ("tools", tools),
        ("libraries", libraries),
        ("paths", others),
    ] {
        if !values.is_empty() {
            lines.push(format!("{key} = {:?}", Vec::from_iter(values)));
        }
    }
    lines.join(" and ")
}
