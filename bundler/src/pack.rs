//! From a project to a stored bundle.

use std::path::PathBuf;

use rockrun_registry::{
    Digest, Fetcher, Progress, Store,
    remote::{Credentials, Image},
};

use crate::{
    ArtifactId, Base, Bundle, Environment, Omissions, PolicySource, Project, Result, Suite,
    artifact::store_artifact,
    categories::Categories,
    ctest::{Evaluator, Importer, build_aliases},
    image::store_image,
    infer::find_suites,
    layers::{Layers, size_in_words},
    project::{BaseSource, SuiteSource},
    source::ArtifactSource,
    suite_list::SuiteList,
    test_binaries::TestBinaries,
    userland::{HostLibraries, Linker, Machine, Programs, TreeView, system},
};

pub struct Packer<'a> {
    pub store: &'a Store,
    pub progress: &'a dyn Progress,
    /// The credentials for pulling a base image.
    pub access: &'a Credentials,
    /// `PATH` and `LD_LIBRARY_PATH`, for the programs and libraries that are captured.
    pub search_path: Vec<PathBuf>,
    pub library_path: Vec<PathBuf>,
    /// The user's home folder and the local store, which are never taken whole.
    pub private: Vec<PathBuf>,
    /// The configuration to pack, of a CMake build that has several.
    pub configuration: Option<String>,
    /// Whether CTest's scripts may run programs to find their tests.
    pub run_discovery: bool,
}

pub struct Packed {
    pub digest: Digest,
    pub bundle: Bundle,
    pub files: u64,
    pub bytes: u64,
    /// Decisions that the user should know of, a line each.
    pub notes: Vec<String>,
    /// A `rockrun.toml` that says what was inferred, if the project was.
    pub inferred: Option<String>,
}

impl Packer<'_> {
    pub fn pack(&self, mut project: Project) -> Result<Packed> {
        let mut notes = Vec::new();
        let policy = project.policy.store(self.store)?;
        let layers = self.store_layers(&project.artifacts, &mut notes)?;

        let host = HostLibraries::new(self.library_path.clone());
        let aliases = layers.aliases().chain(build_aliases(&layers)).collect();
        let linker = Linker::new(
            TreeView {
                tree: &layers.tree,
                on_disk: Box::new(|path| layers.on_disk(path)),
                aliases,
            },
            &host,
        );
        let base_source = project.base.take().unwrap_or(BaseSource::Captured);
        let machine = self.machine(&layers);
        let mut programs = Programs::new(&layers, &linker, &machine, &base_source)?;
        for path in &project.paths {
            programs.prefixes.add_declared(path.as_ref())?;
        }
        programs.add_tools(&project.tools)?;
        programs.add_libraries(&project.libraries)?;

        let binaries = TestBinaries::find(&linker, self.store, &project.name);
        let mut inferred = None;
        if project.suites.is_empty() {
            project.suites = find_suites(&project.name, &layers, &binaries)?;
            inferred = Some(project.to_toml());
        }
        let mut suites = self.suites(&project, &layers, &binaries, &mut programs, &mut notes)?;
        programs.follow_symlinks()?;

        let mut artifacts = layers.artifacts();
        programs
            .loose_libraries
            .store(self.store, self.progress, &mut artifacts, &mut suites)?;
        let base = self.base(&base_source, &programs, &suites, &mut notes)?;
        let omissions = Omissions::of_this_machine(programs.prefixes.has_system)?;
        let (prefixes, environment) = programs.prefixes.store(
            self.store,
            self.progress,
            &mut programs.aliases,
            &mut notes,
        )?;
        for prefix in prefixes {
            for suite in &mut suites {
                suite.needs.push(ArtifactId::at(artifacts.len()));
            }
            artifacts.push(prefix);
        }
        let bundle = Bundle {
            name: project.name,
            machine: programs.processor.to_owned(),
            variables: project.variables,
            artifacts,
            base,
            aliases: programs.aliases.into_iter().collect(),
            suites,
            policy,
            environment: Some(environment).filter(|own| *own != Environment::default()),
            omissions: Some(self.store.put(&omissions)?),
        };
        let (files, bytes) = layers.tree.totals();
        Ok(Packed {
            digest: self.store.put(&bundle)?,
            bundle,
            files,
            bytes,
            notes,
            inferred,
        })
    }

    fn machine(&self, layers: &Layers) -> Machine {
        let mut search_path = self.search_path.clone();
        search_path.retain(|folder| folder.is_absolute());
        search_path.extend(["/usr/bin", "/bin"].map(PathBuf::from));
        Machine {
            search_path,
            library_path: self.library_path.clone(),
            private: self.private.clone(),
            artifacts: layers
                .layers
                .iter()
                .filter_map(|layer| layer.folder.clone())
                .collect(),
        }
    }

    fn store_layers(&self, sources: &[ArtifactSource], notes: &mut Vec<String>) -> Result<Layers> {
        let mut layers = Vec::new();
        for source in sources {
            layers.push(store_artifact(self.store, self.progress, source, notes)?);
        }
        Layers::merge(layers, &Fetcher::local(self.store, self.progress))
    }

    fn suites(
        &self,
        project: &Project,
        layers: &Layers,
        binaries: &TestBinaries,
        programs: &mut Programs,
        notes: &mut Vec<String>,
    ) -> Result<Vec<Suite>> {
        let evaluator = Evaluator {
            store: self.store,
            configuration: self.configuration.as_deref(),
            run_discovery: self.run_discovery,
        };
        let importer = Importer {
            evaluator,
            layers,
            linker: programs.linker,
            machine: programs.prefixes.has_system.then_some(programs.machine),
            pack_command: project.command.as_deref(),
        };
        let mut list = SuiteList::new(programs, binaries, notes);
        for source in &project.suites {
            add_suites(source, &importer, &mut list).map_err(|error| match &source.location {
                Some(location) => error.within(location),
                None => error,
            })?;
        }
        let imported_folders: Vec<&str> = project
            .suites
            .iter()
            .filter_map(|source| source.ctest.as_deref())
            .collect();
        list.note_unused_binaries(&imported_folders);
        Ok(list.suites)
    }

    fn base(
        &self,
        source: &BaseSource,
        programs: &Programs,
        suites: &[Suite],
        notes: &mut Vec<String>,
    ) -> Result<Base> {
        match source {
            BaseSource::Host => Ok(Base::Host),
            BaseSource::Minimal => self.minimal_base(programs, suites, notes),
            BaseSource::Captured => {
                let written = system::store(
                    self.store,
                    self.progress,
                    programs.linker.host,
                    &self.private,
                )?;
                notes.push(format!(
                    "captured this machine's userland: {}",
                    size_in_words(&written)
                ));
                Ok(Base::Captured(written.tree))
            }
            BaseSource::Image(reference) => store_image(
                self.store,
                self.progress,
                Image::open(reference, self.access)?,
            ),
            BaseSource::Root(source) => {
                let root = store_artifact(
                    self.store,
                    self.progress,
                    &ArtifactSource::whole(source.0.clone()),
                    notes,
                )?;
                Ok(Base::Image {
                    tree: root.digest,
                    origin: "a root file system".into(),
                    env: Vec::new(),
                })
            }
        }
    }

    /// Nothing is stored if every suite must use the host's userland anyway.
    fn minimal_base(
        &self,
        programs: &Programs,
        suites: &[Suite],
        notes: &mut Vec<String>,
    ) -> Result<Base> {
        if !programs.host_interpreters.is_empty() {
            let count = suites
                .iter()
                .filter(|suite| suite.host_userland && !suite.is_standby)
                .count();
            let names =
                Vec::from_iter(programs.host_interpreters.iter().map(String::as_str)).join(", ");
            notes.push(format!(
                "{names} cannot be captured in a minimal base, so the suites that need it ({count}) will use the GPU host's userland"
            ));
        }
        let packed = programs.loose_libraries.packed_names();
        if !packed.is_empty() {
            notes.push(format!("for those suites, packed {}", packed.join(", ")));
        }
        let left_to_host = Vec::from_iter(programs.loose_libraries.left_to_host.iter().cloned());
        if !left_to_host.is_empty() {
            notes.push(format!(
                "for those suites, the GPU host must have {}",
                left_to_host.join(", ")
            ));
        }
        match &programs.minimal {
            Some(minimal) if suites.iter().any(|suite| !suite.host_userland) => {
                let libraries = minimal.libraries().join(", ");
                notes.push(format!(
                    "captured the loader, glibc, a shell with the core utilities, and {libraries}"
                ));
                Ok(Base::Captured(minimal.store(self.store, self.progress)?))
            }
            _ => Ok(Base::Host),
        }
    }

    /// The same bundle under another policy. No artifact is read.
    pub fn with_policy(&self, bundle: Bundle, policy: &PolicySource) -> Result<Digest> {
        Ok(self.store.put(&Bundle {
            policy: policy.store(self.store)?,
            ..bundle
        })?)
    }
}

/// Adds the suites that one `[[suite]]` stands for.
fn add_suites(source: &SuiteSource, importer: &Importer, list: &mut SuiteList) -> Result<()> {
    let categories = source
        .categories
        .as_deref()
        .map(Categories::read)
        .transpose()?;
    match &source.ctest {
        Some(folder) => importer.import(folder, &source.suite, categories.as_ref(), list),
        None => list.add_program(&source.suite, categories.as_ref()),
    }
}
