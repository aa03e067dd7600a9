//! What a program needs in order to run, and the GPUs that a suite therefore asks for.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use bstr::BString;

use super::{
    gpu_code::{backend_of, embedded},
    link::{Closure, Linker, Place},
};
use crate::{Resource, Suite};

/// A file that mentions any of these may reach a GPU by a way that its libraries do not show.
const SIGNS_OF_LOADING: [&str; 4] = ["\0dlopen\0", "\0system\0", "\0popen\0", "libcuda.so"];

/// These load a driver at run time, which may be a GPU's or the processor's.
const GRAPHICS_LOADERS: [&str; 4] = ["libvulkan.so", "libEGL.so", "libGL.so", "libOpenGL.so"];

/// What is known of a program, whichever suites run it.
#[derive(Clone, Default)]
pub(super) struct Requirements {
    /// An interpreter that it needs, and that a minimal base cannot hold.
    pub uncapturable: Option<String>,
    pub library_path: Vec<String>,
    /// The files of the tree that it cannot start without.
    pub files: BTreeSet<BString>,
    /// The libraries that programs of the tree take from this machine, by name.
    pub host_libraries: BTreeMap<String, PathBuf>,
    backends: BTreeSet<&'static str>,
    targets: BTreeSet<String>,
    /// It is native code that loads nothing unseen, so having no backend means using no GPU.
    loads_nothing_unseen: bool,
}

impl Requirements {
    /// Looks for GPU runtimes and GPU code, in a binary and in its libraries from the tree.
    pub fn find_gpu_use(&mut self, linker: &Linker, binary: &Place, closure: &Closure) {
        self.backends = closure
            .names
            .iter()
            .filter_map(|name| backend_of(name))
            .collect();
        let is_loader = |name: &String| {
            GRAPHICS_LOADERS
                .iter()
                .any(|loader| name.starts_with(loader))
        };
        self.loads_nothing_unseen = matches!(binary, Place::Tree(_))
            && closure.missing.is_empty()
            && !closure.names.iter().any(is_loader);
        let libraries = closure.tree.iter().cloned().map(Place::Tree);
        for file in [binary.clone()].into_iter().chain(libraries) {
            let Some(elf) = linker.elf(&file) else {
                continue;
            };
            let Some(path) = linker.on_disk(&file) else {
                continue;
            };
            if let Some(code) = embedded(&elf, &path) {
                self.backends.insert(code.backend);
                if file == *binary {
                    self.targets = code.targets;
                }
            } else if self.loads_nothing_unseen && self.backends.is_empty() {
                self.loads_nothing_unseen = !elf.mentions(&path, &SIGNS_OF_LOADING).contains(&true);
            }
        }
    }

    /// The bundle has an OpenCL driver for the processor, so using OpenCL calls for no GPU.
    pub fn allow_cpu_opencl(&mut self) {
        if self.backends.remove("opencl") {
            self.loads_nothing_unseen = false;
        }
    }

    /// Adds what a program needs that this one starts.
    pub fn add_started(&mut self, started: &Self) {
        for folder in &started.library_path {
            if !self.library_path.contains(folder) {
                self.library_path.push(folder.clone());
            }
        }
        self.host_libraries.extend(started.host_libraries.clone());
        self.backends.extend(&started.backends);
        self.targets.extend(started.targets.iter().cloned());
        self.loads_nothing_unseen &= started.loads_nothing_unseen;
    }

    /// Fills in the backends, targets and number of GPUs, wherever the user has not given them.
    /// `kpack_targets` has each artifact's.
    pub fn fill_in_gpu_use(&self, suite: &mut Suite, kpack_targets: &[BTreeSet<String>]) {
        if suite.backends.is_empty() {
            suite.backends = self.backends.iter().map(|&name| name.to_owned()).collect();
        }
        if suite.targets.is_empty() {
            let mut targets = self.targets.clone();
            // ROCm may move a program's GPU code out of it, into `.kpack` files.
            if targets.is_empty() && self.backends.contains("hip") {
                for artifact in &suite.needs {
                    targets.extend(kpack_targets[artifact.index()].iter().cloned());
                }
            }
            suite.targets = targets.into_iter().collect();
        }
        if suite.gpus.is_none() {
            suite.gpus = self.gpu_count(suite);
        }
    }

    /// Returns `None` if it cannot be told whether the suite uses a GPU.
    fn gpu_count(&self, suite: &Suite) -> Option<u32> {
        let uses_gpu = !suite.backends.is_empty() || !suite.targets.is_empty();
        let gpu_groups = suite
            .schedule
            .resources
            .iter()
            .filter(|group| group.iter().any(Resource::is_gpu))
            .count();
        if uses_gpu {
            Some(gpu_groups.max(1) as u32)
        } else if gpu_groups == 0 && self.loads_nothing_unseen {
            Some(0)
        } else {
            None
        }
    }
}
