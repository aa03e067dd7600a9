//! `rockrun.toml`.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use serde::Deserialize;
use toml::Spanned;

use crate::{
    EnvChange, Kind, PolicySource, ROOT, Result, Schedule, Suite,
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
}

#[derive(Debug, PartialEq)]
pub(crate) enum BaseSource {
    Captured,
    Host,
}

#[derive(Debug)]
pub(crate) struct ArtifactSource {
    pub name: String,
    pub path: PathBuf,
    /// The folder of the tree that it goes in.
    pub at: String,
    /// Globs on paths to leave out.
    pub exclude: Vec<String>,
}

#[derive(Debug)]
pub(crate) struct SuiteSource {
    /// With its command as the user wrote it.
    pub suite: Suite,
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
    name: Spanned<String>,
    kind: Kind,
    command: Spanned<Vec<String>>,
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
        let base = match &file.base {
            None => BaseSource::Captured,
            Some(base) => match base.get_ref().as_str() {
                "captured" => BaseSource::Captured,
                "host" => BaseSource::Host,
                _ => return Err(source.error(base.span(), "unknown base").hint("use \"captured\" or \"host\"")),
            },
        };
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
            let name = &table.get_ref().name;
            if name.get_ref().is_empty()
                || name.get_ref().contains(char::is_control)
                || !names.insert(name.get_ref().clone())
            {
                return Err(source.error(name.span(), "each suite needs a name of its own, on one line"));
            }
            let place = format!("{}:{}", path.display(), source.line(&table.span()));
            suites.push(SuiteSource { suite: source.suite(table.into_inner(), &artifacts)?, place });
        }
        if suites.is_empty() {
            return Err(crate::Error::input(format!("{} has no [[suite]]", path.display()))
                .hint("a suite needs `name`, `kind` and `command`"));
        }
        Ok(Self {
            name: file.name.unwrap_or_else(|| suites[0].suite.name.clone()),
            base,
            tools: file.tools.into(),
            libraries: file.libraries.into(),
            variables: source.variables(&file.variables)?.into_iter().collect(),
            artifacts,
            suites,
            policy: file.policy.map_or(Ok(PolicySource::Rules(None)), |table| source.policy(table))?,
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

    fn artifact(&self, table: ArtifactTable) -> Result<ArtifactSource> {
        let path = self.beside(table.path.get_ref());
        if let Err(why) = path.metadata() {
            let error = self.error(table.path.span(), format!("cannot read {}: {why}", path.display()));
            return Err(error.hint("paths on disk are relative to this file"));
        }
        let name = table.name.unwrap_or_else(|| base_name(&path));
        Ok(ArtifactSource { name, path, at: self.inside(table.at)?, exclude: table.exclude.into() })
    }

    fn suite(&self, table: SuiteTable, artifacts: &[ArtifactSource]) -> Result<Suite> {
        let command = table.command.get_ref();
        if command.first().is_none_or(String::is_empty) || command.iter().any(|word| word.contains('\0')) {
            return Err(self
                .error(table.command.span(), "this is not a command")
                .hint("write command = [\"bin/tests\", \"--flag\"]"));
        }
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
        Ok(Suite {
            name: table.name.into_inner(),
            kind: table.kind,
            command: table.command.into_inner(),
            cwd: format!("{ROOT}/{}", self.inside(table.cwd)?).trim_end_matches('/').to_owned(),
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
        })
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
