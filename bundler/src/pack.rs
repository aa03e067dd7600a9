//! From a project to a stored bundle.

use std::path::PathBuf;

use rockrun_registry::{Digest, Node, Progress, Store};

use crate::{
    Artifact, Base, Bundle, Entry, Error, Filter, PolicySource, Project, Result, Suite,
    arguments::take_filter,
    artifact::Layers,
    config::{BaseSource, SuiteSource},
    userland::{Capture, HostLibraries, Linker, Programs, TreeView},
};

pub struct Packer<'a> {
    pub store: &'a Store,
    pub progress: &'a dyn Progress,
    /// `PATH` and `LD_LIBRARY_PATH`, for the programs and libraries that are captured.
    pub search_path: Vec<PathBuf>,
    pub library_path: Vec<PathBuf>,
}

pub struct Packed {
    pub digest: Digest,
    pub bundle: Bundle,
    pub files: u64,
    pub bytes: u64,
    /// Decisions that the user should know of, a line each.
    pub notes: Vec<String>,
}

impl Packer<'_> {
    pub fn pack(&self, project: Project) -> Result<Packed> {
        let mut notes = Vec::new();
        let policy = project.policy.store(self.store)?;
        let layers = Layers::new(
            project.artifacts.iter().map(|source| self.folder(source, &mut notes)).collect::<Result<_>>()?,
        )?;

        let host = HostLibraries::new(self.library_path.clone());
        let aliases = layers.layers.iter().filter_map(|layer| layer.alias()).collect();
        let linker = Linker::new(
            TreeView { tree: &layers.tree, on_disk: Box::new(|path| layers.on_disk(path)), aliases },
            &host,
        );
        let capture = (project.base == BaseSource::Captured).then(|| Capture::new(&linker)).transpose()?;
        let mut programs = Programs::new(&layers, &linker, &self.search_path, capture);
        programs.add(&project.tools, &project.libraries)?;
        let suites =
            project.suites.into_iter().map(|source| declared(source, &mut programs)).collect::<Result<Vec<_>>>()?;
        for entry in layers.tree.entries() {
            if let Node::Symlink(target) = &entry.node {
                programs.aliases.extend(linker.place(target).1.cloned());
            }
        }

        let base = match &programs.capture {
            Some(capture) if !suites.iter().all(|suite| suite.host_userland) => {
                notes.push(format!(
                    "captured the loader, glibc, a shell with the core utilities, and {}",
                    capture.libraries().join(", ")
                ));
                Base::Captured(capture.store(self.store, self.progress)?)
            }
            _ => Base::Host,
        };
        if !programs.from_host.is_empty() {
            let (count, names) =
                (suites.iter().filter(|suite| suite.host_userland).count(), Vec::from_iter(programs.from_host));
            notes.push(format!(
                "{count} of {} suites will use the GPU host's userland, since {} cannot be captured",
                suites.len(),
                names.join(", ")
            ));
        }
        let bundle = Bundle {
            name: project.name,
            machine: programs.machine.to_owned(),
            variables: project.variables,
            artifacts: layers
                .layers
                .iter()
                .map(|layer| Artifact { name: layer.name.clone(), tree: layer.digest })
                .collect(),
            base,
            aliases: programs.aliases.into_iter().collect(),
            suites,
            policy,
        };
        let (files, bytes) = layers.tree.totals();
        Ok(Packed { digest: self.store.put(&bundle)?, bundle, files, bytes, notes })
    }

    /// The same bundle under another policy. No artifact is read.
    pub fn with_policy(&self, bundle: Bundle, policy: &PolicySource) -> Result<Digest> {
        Ok(self.store.put(&Bundle { policy: policy.store(self.store)?, ..bundle })?)
    }
}

fn declared(SuiteSource { mut suite, place }: SuiteSource, programs: &mut Programs) -> Result<Suite> {
    let filter = take_filter(suite.kind, &mut suite.command);
    if filter != Filter::All {
        suite.entries.push(Entry { filter, ..Entry::default() });
    }
    programs.examine(&mut suite).map_err(|error| match error {
        Error::Input { message, hint } => {
            Error::Input { message: format!("{place}: the suite `{}`: {message}", suite.name), hint }
        }
        other => other,
    })?;
    Ok(suite)
}
