//! Reads `rockrun.toml`.

mod suite_table;

use std::path::Path;

use foldhash::HashSet;
use serde::Deserialize;
use toml::Spanned;

use self::suite_table::{SuiteTable, read_suite};
use crate::{
    Error, PolicySource, Project, Result,
    project::{BaseSource, SuiteSource},
    source::{ArtifactSource, Source},
    toml_file::{Strings, TomlFile, Variables},
};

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
    paths: Strings,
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
struct PolicyTable {
    rules: Option<String>,
    module: Option<String>,
    settings: Option<String>,
}

impl Project {
    pub fn read(path: &Path) -> Result<Self> {
        let file = TomlFile::read(path)?;
        let top: File = file.parse()?;
        let base = top
            .base
            .as_ref()
            .map(|base| read_base(&file, base))
            .transpose()?;
        let artifacts = read_artifacts(&file, top.artifact)?;
        let suites = read_suites(&file, top.suite, &artifacts)?;
        let variables = file.variables(&top.variables)?.into_iter().collect();
        let policy = match top.policy {
            Some(table) => read_policy(&file, table)?,
            None => PolicySource::Rules(None),
        };
        let default_name = artifacts
            .first()
            .map_or(&suites[0].suite.name, |artifact| &artifact.name);
        Ok(Self {
            name: top.name.unwrap_or_else(|| default_name.clone()),
            base,
            tools: top.tools.into(),
            libraries: top.libraries.into(),
            paths: top.paths.into(),
            variables,
            artifacts,
            suites,
            policy,
            command: None,
        })
    }
}

fn read_source(file: &TomlFile, location: &Spanned<String>) -> Result<Source> {
    Source::at(location.get_ref(), &file.beside("")).map_err(|why| {
        file.error(location.span(), why)
            .hint("give a folder or an archive; paths on disk are relative to this file")
    })
}

fn read_base(file: &TomlFile, base: &Spanned<String>) -> Result<BaseSource> {
    BaseSource::parse(base.get_ref(), &file.beside(""))
        .map_err(|why| file.error(base.span(), why).hint(BaseSource::HINT))
}

fn read_artifacts(
    file: &TomlFile,
    tables: Vec<Spanned<ArtifactTable>>,
) -> Result<Vec<ArtifactSource>> {
    let mut artifacts: Vec<ArtifactSource> = Vec::new();
    for table in tables {
        let span = table.span();
        let table = table.into_inner();
        let source = read_source(file, &table.path)?;
        let name = table.name.unwrap_or_else(|| source.name());
        let at = file.tree_folder(table.at)?;
        if artifacts.iter().any(|earlier| earlier.name == name) {
            return Err(file
                .error(span, format!("two artifacts are named `{name}`"))
                .hint("give each a `name`"));
        }
        artifacts.push(ArtifactSource {
            name,
            source,
            at,
            exclude: table.exclude.into(),
        });
    }
    Ok(artifacts)
}

/// Returns at least one suite.
fn read_suites(
    file: &TomlFile,
    tables: Vec<Spanned<SuiteTable>>,
    artifacts: &[ArtifactSource],
) -> Result<Vec<SuiteSource>> {
    if tables.is_empty() {
        let error = Error::input(format!("{} has no [[suite]]", file.path.display()));
        return Err(error.hint("a suite needs `name`, `kind` and `command`"));
    }
    let mut suites = Vec::new();
    let mut names = HashSet::default();
    for table in tables {
        let span = table.span();
        let source = read_suite(file, table, artifacts)?;
        let name = &source.suite.name;
        // A ctest suite needs no name, because its tests can be named after their folders.
        let has_own_name = if name.is_empty() {
            source.ctest.is_some()
        } else {
            names.insert(name.clone())
        };
        if !has_own_name || name.contains(char::is_control) {
            return Err(file.error(span, "each suite needs a `name` of its own, on one line"));
        }
        suites.push(source);
    }
    Ok(suites)
}

fn read_policy(file: &TomlFile, table: Spanned<PolicyTable>) -> Result<PolicySource> {
    let span = table.span();
    match table.into_inner() {
        PolicyTable {
            rules,
            module: None,
            settings: None,
        } => Ok(PolicySource::Rules(rules.map(|path| file.beside(&path)))),
        PolicyTable {
            rules: None,
            module: Some(module),
            settings,
        } => Ok(PolicySource::Module {
            module: file.beside(&module),
            settings: settings.map(|path| file.beside(&path)),
        }),
        _ => Err(file.error(span, "give either `rules`, or `module` with any `settings`")),
    }
}
