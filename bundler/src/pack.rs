//! From a project to a stored bundle.

use std::path::PathBuf;

use rockrun_registry::{
    Digest, Fetcher, Node, Progress, Store,
    remote::{Credentials, Image},
};

use crate::{
    Base, Bundle, Entry, Filter, Kind, PolicySource, Project, Result, Suite,
    arguments::take_filter,
    artifact::store_artifact,
    categories::Categories,
    ctest::{Import, build_aliases},
    image::store_image,
    infer::find_suites,
    layers::Layers,
    project::{BaseSource, SuiteSource},
    source::ArtifactSource,
    userland::{Capture, HostLibraries, Linker, Programs, TreeView},
};

pub struct Packer<'a> {
    pub store: &'a Store,
    pub progress: &'a dyn Progress,
    /// For pulling a base image.
    pub access: &'a Credentials,
    /// `PATH` and `LD_LIBRARY_PATH`, for the programs and libraries that are captured.
    pub search_path: Vec<PathBuf>,
    pub library_path: Vec<PathBuf>,
    /// Of a multi-configuration CMake build.
    pub configuration: Option<String>,
    /// CTest's scripts may run programs to find their tests.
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
            TreeView { tree: &layers.tree, on_disk: Box::new(|path| layers.on_disk(path)), aliases },
            &host,
        );
        let capture = (project.base == BaseSource::Captured).then(|| Capture::new(&linker)).transpose()?;
        let mut programs = Programs::new(&layers, &linker, &self.search_path, capture);
        programs.add(&project.tools, &project.libraries)?;
        let mut inferred = None;
        if project.suites.is_empty() {
            project.suites = find_suites(&layers, &programs)?;
            inferred = Some(project.to_toml());
        }
        let mut suites = Vec::new();
        for source in &project.suites {
            let mut import = Import {
                packer: self,
                layers: &layers,
                programs: &mut programs,
                command: project.command.as_deref(),
                notes: &mut notes,
            };
            let added = add_suites(source, &mut import, &mut suites);
            added.map_err(|error| match &source.location {
                Some(location) => error.within(location),
                None => error,
            })?;
        }
        for entry in layers.tree.entries() {
            if let Node::Symlink(target) = &entry.node {
                programs.aliases.extend(linker.place(target).1.cloned());
            }
        }

        let base = self.base(&project.base, &programs, &suites, &mut notes)?;
        let bundle = Bundle {
            name: project.name,
            machine: programs.machine.to_owned(),
            variables: project.variables,
            artifacts: layers.artifacts(),
            base,
            aliases: programs.aliases.into_iter().collect(),
            suites,
            policy,
        };
        let (files, bytes) = layers.tree.totals();
        Ok(Packed { digest: self.store.put(&bundle)?, bundle, files, bytes, notes, inferred })
    }

    fn store_layers(&self, sources: &[ArtifactSource], notes: &mut Vec<String>) -> Result<Layers> {
        let mut layers = Vec::new();
        for source in sources {
            layers.push(store_artifact(self.store, self.progress, source, notes)?);
        }
        Layers::merge(layers, &Fetcher::local(self.store, self.progress))
    }

    fn base(
        &self,
        source: &BaseSource,
        programs: &Programs,
        suites: &[Suite],
        notes: &mut Vec<String>,
    ) -> Result<Base> {
        if !programs.from_host.is_empty() {
            let count = suites.iter().filter(|suite| suite.host_userland && !suite.is_standby).count();
            let names = Vec::from_iter(programs.from_host.iter().map(String::as_str)).join(", ");
            notes.push(format!(
                "{names} cannot be captured, so the suites that need it ({count}) will use the GPU host's userland"
            ));
        }
        Ok(match (source, &programs.capture) {
            (BaseSource::Image(reference), _) => {
                store_image(self.store, self.progress, Image::open(reference, self.access)?)?
            }
            (BaseSource::Root(source), _) => {
                let root = store_artifact(self.store, self.progress, &ArtifactSource::whole(source.clone()), notes)?;
                Base::Image { tree: root.digest, origin: "a root file system".into(), env: Vec::new() }
            }
            (_, Some(capture)) if !suites.iter().all(|suite| suite.host_userland) => {
                notes.push(format!(
                    "captured the loader, glibc, a shell with the core utilities, and {}",
                    capture.libraries().join(", ")
                ));
                Base::Captured(capture.store(self.store, self.progress)?)
            }
            _ => Base::Host,
        })
    }

    /// The same bundle under another policy. No artifact is read.
    pub fn with_policy(&self, bundle: Bundle, policy: &PolicySource) -> Result<Digest> {
        Ok(self.store.put(&Bundle { policy: policy.store(self.store)?, ..bundle })?)
    }
}

/// Appends the suites that one `[[suite]]` stands for.
fn add_suites(source: &SuiteSource, import: &mut Import, suites: &mut Vec<Suite>) -> Result<()> {
    let categories = source.categories.as_deref().map(Categories::read).transpose()?;
    if let Some(folder) = &source.ctest {
        return import.ctest(folder, &source.suite, categories.as_ref(), suites);
    }
    let mut suite = Suite { component: source.suite.name.clone(), ..source.suite.clone() };
    import.programs.examine(&mut suite).map_err(|error| error.within(format_args!("the suite `{}`", suite.name)))?;
    match categories {
        Some(categories) if suite.kind == Kind::Pytest => suites.extend(categories.pytest_suites(&suite)?),
        Some(categories) => import.add(categories.tests(&suite)?, suites)?,
        None => {
            let filter = take_filter(suite.kind, &mut suite.command);
            suite.entries.extend((filter != Filter::All).then(|| Entry { filter, ..Entry::default() }));
            suites.push(suite);
        }
    }
    Ok(())
}
