//! `rockrun.toml`.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use serde::Deserialize;
use toml::Spanned;

use crate::{
    ArtifactId, EnvChange, Kind, PolicySource, ROOT, Result, Schedule, Suite,
    artifact::{ArtifactSource, Source},
    toml_file::{Strings, TomlFile, Variables},
};

/// What to pack, as a `rockrun.toml` says or as inferred from folders.
#[derive(Debug)]
pub struct Project {
    pub(crate) name: String,
    pub(crate) base: BaseSource,
    pub(crate) tools: Vec<String>,
    pub(crate) libraries: Vec<String>,
    pub(crate) variables: BTreeMap<String, String>,
    pub(crate) artifacts: Vec<ArtifactSource>,
    pub(crate) suites: Vec<SuiteSource>,
    pub policy: PolicySource,
    /// The command that packs the same, if it was inferred.
    pub(crate) command: Option<String>,
}

#[derive(Debug, PartialEq)]
pub(crate) enum BaseSource {
    Captured,
    Host,
    Image(String),
    Root(Source),
}

#[derive(Debug)]
pub(crate) struct SuiteSource {
    /// With its command as the user wrote it.
    pub suite: Suite,
    /// The folder of the tree whose CTest files it stands for. `suite` is then a template for their tests.
    pub ctest: Option<String>,
    pub categories: Option<PathBuf>,
    /// File and line, for messages.
    pub place: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    name: Option<String>,
    base: Option<Spanned<String>>,
    #[serde(default)]
    tools: Strings,
    #[serde(default)]
    libraries: Strings,
    #[serde(default)]
    variables: Variables,
    #[serde(default)]
    artifact: Vec<Spanned<ArtifactTable>>,
    #[serde(default)]
    suite: Vec<Spanned<SuiteTable>>,
    policy: Option<Spanned<PolicyTable>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ArtifactTable {
    name: Option<String>,
    path: Spanned<String>,
    at: Option<Spanned<String>>,
    #[serde(default)]
    exclude: Strings,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SuiteTable {
    name: Option<Spanned<String>>,
    kind: Spanned<String>,
    command: Option<Spanned<Vec<String>>>,
    path: Option<Spanned<String>>,
    categories: Option<Spanned<String>>,
    cwd: Option<Spanned<String>>,
    #[serde(default)]
    env: Variables,
    needs: Option<Spanned<Strings>>,
    #[serde(default)]
    labels: Strings,
    timeout: Option<Spanned<toml::Value>>,
    gpus: Option<u32>,
    #[serde(default)]
    arch: Strings,
    backend: Option<Spanned<String>>,
    #[serde(default)]
    isolate: bool,
    #[serde(default)]
    serial: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PolicyTable {
    rules: Option<String>,
    module: Option<String>,
    settings: Option<String>,
}

/// The last name in a path, or in the folder that it means.
pub(crate) fn base_name(path: &Path) -> String {
    let real = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    path.file_name().or(real.file_name()).unwrap_or("root".as_ref()).to_string_lossy().into_owned()
}

impl Project {
    pub fn read(path: &Path) -> Result<Self> {
        let source = TomlFile::read(path)?;
        let file: File = source.parse()?;
        let base = file.base.map_or(Ok(BaseSource::Captured), |base| source.base(&base))?;
        let mut artifacts: Vec<ArtifactSource> = Vec::new();
        for table in file.artifact {
            let (span, artifact) = (table.span(), source.artifact(table.into_inner())?);
            if artifacts.iter().any(|known| known.name == artifact.name) {
                return Err(source
                    .error(span, format!("two artifacts are named `{}`", artifact.name))
                    .hint("give each a `name`"));
            }
            artifacts.push(artifact);
        }
        let (mut suites, mut names) = (Vec::new(), foldhash::HashSet::default());
        for table in file.suite {
            let (span, suite) = (table.span(), source.suite(table, &artifacts)?);
            let name = &suite.suite.name;
            if name.contains(char::is_control)
                || (if name.is_empty() { suite.ctest.is_none() } else { !names.insert(name.clone()) })
            {
                return Err(source.error(span, "each suite needs a `name` of its own, on one line"));
            }
            suites.push(suite);
        }
        if suites.is_empty() {
            return Err(crate::Error::input(format!("{} has no [[suite]]", path.display()))
                .hint("a suite needs `name`, `kind` and `command`"));
        }
        Ok(Self {
            name: file
                .name
                .or(artifacts.first().map(|artifact| artifact.name.clone()))
                .unwrap_or_else(|| suites[0].suite.name.clone()),
            base,
            tools: file.tools.into(),
            libraries: file.libraries.into(),
            variables: source.variables(&file.variables)?.into_iter().collect(),
            artifacts,
            suites,
            policy: file.policy.map_or(Ok(PolicySource::Rules(None)), |table| source.policy(table))?,
            command: None,
        })
    }
}

impl TomlFile {
    /// A folder of the tree, without `.` or a slash at either end.
    fn inside(&self, path: Option<Spanned<String>>) -> Result<String> {
        let Some(path) = path else { return Ok(String::new()) };
        let names: Vec<&str> = path.get_ref().split('/').filter(|name| !matches!(*name, "" | ".")).collect();
        if path.get_ref().starts_with('/') || names.contains(&"..") {
            return Err(self.error(path.span(), "this must be a relative path inside the tree"));
        }
        Ok(names.join("/"))
    }

    fn source(&self, location: &Spanned<String>) -> Result<Source> {
        let found = Source::at(location.get_ref(), &self.beside(""));
        found.map_err(|why| {
            self.error(location.span(), why)
                .hint("give a folder or an archive; paths on disk are relative to this file")
        })
    }

    fn base(&self, base: &Spanned<String>) -> Result<BaseSource> {
        let name = base.get_ref().as_str();
        let image = name.strip_prefix("oci://").or(name.strip_prefix("docker://"));
        let is_reference = name.contains([':', '@']) && !name.contains("://") && !self.beside(name).exists();
        let hint = "the base is \"captured\", \"host\", an image such as \"python:3.12\", or a root file system's folder or archive";
        match (name, image.or(is_reference.then_some(name))) {
            ("captured", _) => Ok(BaseSource::Captured),
            ("host", _) => Ok(BaseSource::Host),
            (_, Some(reference)) => Ok(BaseSource::Image(reference.into())),
            _ => self.source(base).map(BaseSource::Root).map_err(|error| error.hint(hint)),
        }
    }

    fn artifact(&self, table: ArtifactTable) -> Result<ArtifactSource> {
        let source = self.source(&table.path)?;
        Ok(ArtifactSource {
            name: table.name.unwrap_or_else(|| source.name()),
            source,
            at: self.inside(table.at)?,
            exclude: table.exclude.into(),
        })
    }

    fn suite(&self, table: Spanned<SuiteTable>, artifacts: &[ArtifactSource]) -> Result<SuiteSource> {
        let (span, table) = (table.span(), table.into_inner());
        let is_ctest = table.kind.get_ref() == "ctest";
        let kind = [Kind::Gtest, Kind::Catch2, Kind::Pytest, Kind::Command]
            .into_iter()
            .find(|kind| kind.to_string() == *table.kind.get_ref());
        let unknown = || {
            self.error(table.kind.span(), "unknown kind").hint("the kinds are: gtest, catch2, pytest, ctest, command")
        };
        let kind = kind.or(is_ctest.then_some(Kind::Command)).ok_or_else(unknown)?;
        let is_sound = |words: &[String]| {
            words.first().is_some_and(|word| !word.is_empty()) && words.iter().all(|word| !word.contains('\0'))
        };
        match (&table.command, &table.path, &table.categories) {
            (Some(command), ..) if is_ctest => {
                return Err(self
                    .error(command.span(), "a ctest suite has no command")
                    .hint("`path` names the folder of the tree that has its CTestTestfile.cmake"));
            }
            (_, Some(path), _) if !is_ctest => {
                return Err(self.error(path.span(), "only a ctest suite has a `path`").hint("did you mean `cwd`?"));
            }
            (.., Some(file)) if !is_ctest && kind == Kind::Command => {
                return Err(self.error(file.span(), "a command has no cases to put in categories"));
            }
            (command, ..) if !is_ctest && !command.as_ref().is_some_and(|command| is_sound(command.get_ref())) => {
                let span = command.as_ref().map_or(span, Spanned::span);
                return Err(self
                    .error(span, "this is not a command")
                    .hint("write command = [\"bin/tests\", \"--flag\"]"));
            }
            _ => {}
        }
        if let Some(cwd) = table.cwd.as_ref().filter(|_| is_ctest) {
            return Err(self
                .error(cwd.span(), "a ctest suite has no `cwd`")
                .hint("`path` names the folder that has its CTestTestfile.cmake"));
        }
        let folder = self.inside(table.path.or(table.cwd))?;
        let position = |name: &String, span| {
            let known = || artifacts.iter().map(|artifact| artifact.name.as_str()).collect::<Vec<_>>().join(", ");
            let unknown = || {
                self.error(span, format!("no artifact is named `{name}`"))
                    .hint(format!("the artifacts are: {}", known()))
            };
            artifacts.iter().position(|artifact| artifact.name == *name).map(|at| at as u32).ok_or_else(unknown)
        };
        let mut needs: Vec<u32> = match &table.needs {
            Some(needs) => Vec::from(needs.get_ref().clone())
                .iter()
                .map(|name| position(name, needs.span()))
                .collect::<Result<_>>()?,
            None => (0..artifacts.len() as u32).collect(),
        };
        needs.sort_unstable();
        needs.dedup();
        let needs = needs.into_iter().map(ArtifactId).collect();
        let suite = Suite {
            name: table.name.map(Spanned::into_inner).unwrap_or_default(),
            kind,
            command: table.command.map(Spanned::into_inner).unwrap_or_default(),
            cwd: format!("{ROOT}/{folder}").trim_end_matches('/').to_owned(),
            env: self.variables(&table.env)?.into_iter().map(|(name, value)| EnvChange::set(name, value)).collect(),
            needs,
            labels: table.labels.into(),
            timeout: table.timeout.map(|value| self.duration(&value)).transpose()?,
            gpus: table.gpus,
            backends: table
                .backend
                .map(|name| self.backend(name.get_ref(), name.span()))
                .into_iter()
                .collect::<Result<_>>()?,
            targets: table.arch.into(),
            isolate: table.isolate,
            schedule: Schedule { serial: table.serial, ..Schedule::default() },
            ..Suite::default()
        };
        let (categories, place) = (
            table.categories.map(|path| self.beside(path.get_ref())),
            format!("{}:{}", self.path.display(), self.line(&span)),
        );
        Ok(SuiteSource { suite, ctest: is_ctest.then_some(folder), categories, place })
    }

    fn policy(&self, table: Spanned<PolicyTable>) -> Result<PolicySource> {
        let span = table.span();
        match table.into_inner() {
            PolicyTable { rules, module: None, settings: None } => {
                Ok(PolicySource::Rules(rules.map(|path| self.beside(&path))))
            }
            PolicyTable { rules: None, module: Some(module), settings } => Ok(PolicySource::Module {
                module: self.beside(&module),
                settings: settings.map(|path| self.beside(&path)),
            }),
            _ => Err(self.error(span, "give either `rules`, or `module` with any `settings`")),
        }
    }
}
