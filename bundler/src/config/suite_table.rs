//! One `[[suite]]` of `rockrun.toml`.

use std::ops::Range;

use serde::Deserialize;
use toml::Spanned;

use crate::{
    ArtifactId, EnvChange, Kind, Result, Schedule, Suite, framework,
    project::SuiteSource,
    source::ArtifactSource,
    suite::under_root,
    toml_file::{Strings, TomlFile, Variables},
    tree_path::is_plain,
};

/// This `kind` is not a framework. It stands for the tests that CTest files declare.
const CTEST: &str = "ctest";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SuiteTable {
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
    real_randomness: bool,
    #[serde(default)]
    serial: bool,
    caches: Option<Spanned<Strings>>,
}

pub(super) fn read_suite(
    file: &TomlFile,
    table: Spanned<SuiteTable>,
    artifacts: &[ArtifactSource],
) -> Result<SuiteSource> {
    let span = table.span();
    let table = table.into_inner();
    let is_ctest = table.kind.get_ref() == CTEST;
    let mut suite = Suite::default();
    if is_ctest {
        table.check_ctest_keys(file)?;
    } else {
        suite.kind = table.kind(file)?;
        table.check_program_keys(file, &suite, span.clone())?;
    }

    let folder = file.tree_folder(table.path.or(table.cwd))?;
    suite.name = table.name.map(Spanned::into_inner).unwrap_or_default();
    suite.command = table.command.map(Spanned::into_inner).unwrap_or_default();
    suite.cwd = under_root(&folder);
    suite.needs = match table.needs {
        Some(names) => artifacts_named(file, names, artifacts)?,
        None => ArtifactId::all(artifacts.len()).collect(),
    };
    for (name, value) in file.variables(&table.env)? {
        suite.env.push(EnvChange::set(name, value));
    }
    if let Some(timeout) = &table.timeout {
        suite.timeout = Some(file.duration(timeout)?);
    }
    if let Some(backend) = &table.backend {
        suite
            .backends
            .push(file.backend(backend.get_ref(), backend.span())?);
    }
    if let Some(folders) = table.caches {
        suite.caches = cache_folders(file, folders)?;
    }
    suite.labels = table.labels.into();
    suite.gpus = table.gpus;
    suite.targets = table.arch.into();
    suite.isolate = table.isolate;
    suite.real_randomness = table.real_randomness;
    suite.schedule = Schedule {
        serial: table.serial,
        ..Schedule::default()
    };

    Ok(SuiteSource {
        suite,
        ctest: if is_ctest { Some(folder) } else { None },
        categories: table.categories.map(|path| file.beside(path.get_ref())),
        location: Some(format!("{}:{}", file.path.display(), file.line(&span))),
    })
}

impl SuiteTable {
    fn kind(&self, file: &TomlFile) -> Result<Kind> {
        framework::kind_named(self.kind.get_ref()).ok_or_else(|| {
            // The plain command stays last, as the kind to fall back on.
            let mut names: Vec<&str> = framework::names().collect();
            names.insert(names.len() - 1, CTEST);
            file.error(self.kind.span(), "unknown kind")
                .hint(format!("the kinds are: {}", names.join(", ")))
        })
    }

    fn check_ctest_keys(&self, file: &TomlFile) -> Result<()> {
        if let Some(command) = &self.command {
            let error = file.error(command.span(), "a ctest suite has no command");
            return Err(
                error.hint("`path` names the folder of the tree that has its CTestTestfile.cmake")
            );
        }
        if let Some(cwd) = &self.cwd {
            let error = file.error(cwd.span(), "a ctest suite has no `cwd`");
            return Err(error.hint("`path` names the folder that has its CTestTestfile.cmake"));
        }
        Ok(())
    }

    fn check_program_keys(
        &self,
        file: &TomlFile,
        suite: &Suite,
        table_span: Range<usize>,
    ) -> Result<()> {
        if let Some(path) = &self.path {
            return Err(file
                .error(path.span(), "only a ctest suite has a `path`")
                .hint("did you mean `cwd`?"));
        }
        if let Some(categories) = &self.categories
            && suite.is_command()
        {
            return Err(file.error(
                categories.span(),
                "a command has no cases to put in categories",
            ));
        }
        let span = match &self.command {
            Some(command) if is_runnable(command.get_ref()) => return Ok(()),
            Some(command) => command.span(),
            None => table_span,
        };
        Err(file
            .error(span, "this is not a command")
            .hint("write command = [\"bin/tests\", \"--flag\"]"))
    }
}

fn cache_folders(file: &TomlFile, given: Spanned<Strings>) -> Result<Vec<String>> {
    let span = given.span();
    let mut folders = Vec::new();
    for text in Vec::from(given.into_inner()) {
        let folder = text
            .strip_prefix("~/")
            .unwrap_or(&text)
            .trim_end_matches('/');
        if !is_plain(folder) {
            let error = file.error(span, format!("{text:?} is not a folder within HOME"));
            return Err(error.hint("write caches = [\".cache\"]"));
        }
        folders.push(folder.to_owned());
    }
    Ok(folders)
}

fn is_runnable(command: &[String]) -> bool {
    let has_program = command.first().is_some_and(|program| !program.is_empty());
    has_program && command.iter().all(|word| !word.contains('\0'))
}

fn artifacts_named(
    file: &TomlFile,
    names: Spanned<Strings>,
    artifacts: &[ArtifactSource],
) -> Result<Vec<ArtifactId>> {
    let span = names.span();
    let mut found = Vec::new();
    for name in Vec::from(names.into_inner()) {
        let Some(position) = artifacts.iter().position(|artifact| artifact.name == name) else {
            let known: Vec<&str> = artifacts
                .iter()
                .map(|artifact| artifact.name.as_str())
                .collect();
            let error = file.error(span, format!("no artifact is named `{name}`"));
            return Err(error.hint(format!("the artifacts are: {}", known.join(", "))));
        };
        found.push(ArtifactId::at(position));
    }
    found.sort_unstable();
    found.dedup();
    Ok(found)
}
