//! The libraries of programs that cannot use the minimal base, since their suite needs the GPU
//! host's interpreter or launcher.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use rockrun_registry::{DiskFile, Progress, Scanned, Store};

use super::link::is_glibc;
use crate::{Artifact, ArtifactId, Result, Suite};

/// Where the libraries appear in the tree, and also the name of their artifact.
const FOLDER: &str = ".rockrun-libraries";

/// The distribution's own libraries lie within these. Copies of them would also be loaded by the
/// host's programs, which may need other versions, so they are left to the host.
const SYSTEM_FOLDERS: [&str; 4] = ["/usr/lib", "/usr/lib64", "/lib", "/lib64"];

#[derive(Default)]
pub(crate) struct LooseLibraries {
    /// From the name that a program asks for to the path here.
    packed: BTreeMap<String, PathBuf>,
    /// The names of those that the GPU host must have.
    pub left_to_host: BTreeSet<String>,
}

impl LooseLibraries {
    /// Adds the libraries that a suite's programs take from this machine, and lets it find them.
    pub fn add(&mut self, libraries: &BTreeMap<String, PathBuf>, suite: &mut Suite) {
        let mut packs_any = false;
        for (name, path) in libraries {
            if is_glibc(name) {
                continue;
            }
            // The loader searches no folder for a name that is a path.
            if name.contains('/') || SYSTEM_FOLDERS.iter().any(|folder| path.starts_with(folder)) {
                self.left_to_host.insert(name.clone());
            } else {
                self.packed.entry(name.clone()).or_insert(path.clone());
                packs_any = true;
            }
        }
        if packs_any {
            suite.library_path.push(FOLDER.into());
        }
    }

    pub fn packed_names(&self) -> Vec<&str> {
        self.packed.keys().map(String::as_str).collect()
    }

    /// Stores the libraries as one more artifact, and adds that to the needs of their suites.
    pub fn store(
        &self,
        store: &Store,
        progress: &dyn Progress,
        artifacts: &mut Vec<Artifact>,
        suites: &mut [Suite],
    ) -> Result<()> {
        if self.packed.is_empty() {
            return Ok(());
        }
        let files = DiskFile::all_at(self.packed.values().map(Path::new))?;
        let (tree, _) =
            store.write_tree(Some(FOLDER.as_bytes()), progress, |writer| -> Result<()> {
                for (name, file) in self.packed.keys().zip(files) {
                    writer.scanned(format!("{FOLDER}/{name}").into(), Scanned::File(file))?;
                }
                Ok(())
            })?;
        for suite in suites {
            if suite.library_path.iter().any(|folder| folder == FOLDER) {
                suite.needs.push(ArtifactId::at(artifacts.len()));
            }
        }
        artifacts.push(Artifact {
            name: FOLDER.into(),
            tree,
        });
        Ok(())
    }
}
