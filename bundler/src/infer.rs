//! A project from folders and archives alone, and the `rockrun.toml` that says the same.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use crate::{
    ArtifactId, Error, Kind, PolicySource, Project, ROOT, Result, Suite,
    ctest::{project_name, source_folder, test_folders},
    layers::Layers,
    project::SuiteSource,
    source::{ArtifactSource, Source},
    test_binaries::TestBinaries,
    tree_path::file_name,
};
use bstr::ByteSlice;

impl Project {
    /// Install trees and archives are laid over one another. A CMake build tree and the folders
    /// that come with it, such as its sources, each get a folder of their own.
    pub fn infer(inputs: &[String]) -> Result<Self> {
        let mut artifacts = Vec::new();
        for input in inputs {
            artifacts.push(ArtifactSource::whole(Source::at(input, Path::new(""))?));
        }
        let folders: Vec<PathBuf> = artifacts
            .iter()
            .filter_map(|artifact| artifact.source.real_folder())
            .collect();
        let name = folders
            .iter()
            .find_map(|folder| project_name(folder))
            .unwrap_or_else(|| artifacts[0].name.clone());

        let has_build_tree = folders.iter().any(|folder| source_folder(folder).is_some());
        if has_build_tree {
            // A build tree inside its source folder is packed with that.
            artifacts.retain(|artifact| !is_inside_another(&artifact.source, &folders));
        }
        number_repeated_names(&mut artifacts);
        let needs_own_folders = has_build_tree && artifacts.len() > 1;
        for artifact in &mut artifacts {
            // Python imports a package by the name of its folder.
            let is_package = artifact
                .source
                .real_folder()
                .is_some_and(|folder| folder.join("__init__.py").is_file());
            if needs_own_folders || is_package {
                artifact.at = artifact.name.clone();
            }
        }

        let quoted: Vec<_> = inputs
            .iter()
            .map(|input| shlex::try_quote(input).unwrap_or_default())
            .collect();
        Ok(Self {
            name,
            base: None,
            paths: Vec::new(),
            tools: Vec::new(),
            libraries: Vec::new(),
            variables: BTreeMap::new(),
            artifacts,
            suites: Vec::new(),
            policy: PolicySource::Rules(None),
            command: Some(format!("rockrun pack {}", quoted.join(" "))),
        })
    }

    /// A `rockrun.toml`, to be saved in the current folder. Its suites must have been found.
    pub(crate) fn to_toml(&self) -> String {
        let mut text = format!("name = {}\n", quote(&self.name));
        text.extend(self.artifacts.iter().map(artifact_toml));
        text.extend(self.suites.iter().map(suite_toml));
        text
    }
}

fn is_inside_another(source: &Source, folders: &[PathBuf]) -> bool {
    let Some(own) = source.real_folder() else {
        return false;
    };
    folders
        .iter()
        .any(|other| own.starts_with(other) && own != *other)
}

/// The second artifact named `build` becomes `build-2`.
fn number_repeated_names(artifacts: &mut [ArtifactSource]) {
    let mut counts = BTreeMap::<String, u32>::new();
    for artifact in artifacts {
        let count = counts.entry(artifact.name.clone()).or_default();
        *count += 1;
        if *count > 1 {
            artifact.name += &format!("-{count}");
        }
    }
}

fn quote(text: &str) -> String {
    toml::Value::from(text).to_string()
}

fn artifact_toml(artifact: &ArtifactSource) -> String {
    let path = match &artifact.source {
        Source::Folder(path) => quote(&path.to_string_lossy()),
        Source::Archive(archive) => quote(&archive.location),
    };
    let mut text = format!(
        "\n[[artifact]]\nname = {}\npath = {path}\n",
        quote(&artifact.name)
    );
    if !artifact.at.is_empty() {
        text += &format!("at = {}\n", quote(&artifact.at));
    }
    // Saving the file in a packed folder must not change the bundle's hash.
    if let Some(folder) = artifact.source.real_folder()
        && std::env::current_dir().is_ok_and(|current| current == folder)
    {
        text += "exclude = [\"/rockrun.toml\"]\n";
    }
    text
}

fn suite_toml(source: &SuiteSource) -> String {
    if source.ctest.is_some() {
        let comment = "# Every CTestTestfile.cmake of the tree; `path` narrows that to one folder.";
        return format!("\n{comment}\n[[suite]]\nkind = \"ctest\"\n");
    }
    let name = quote(&source.suite.name);
    let kind = source.suite.kind;
    let words: Vec<String> = source
        .suite
        .command
        .iter()
        .map(|word| quote(word))
        .collect();
    let command = words.join(", ");
    format!("\n[[suite]]\nname = {name}\nkind = \"{kind}\"\ncommand = [{command}]\n")
}

/// Whether pytest would find a file to collect, outside any environment that lies in the tree.
fn has_pytest_files(layers: &Layers) -> bool {
    layers.tree.entries().iter().any(|entry| {
        let name = file_name(&entry.path);
        let is_test =
            name.ends_with(b"_test.py") || (name.starts_with(b"test_") && name.ends_with(b".py"));
        is_test && !entry.path.contains_str("site-packages/")
    })
}

/// Finds the tree's CTest files. If it has none, finds the binaries that are built with a framework,
/// or else pytest's files, whose suite is called `name`.
pub(crate) fn find_suites(
    name: &str,
    layers: &Layers,
    binaries: &TestBinaries,
) -> Result<Vec<SuiteSource>> {
    let template = Suite {
        cwd: ROOT.into(),
        needs: ArtifactId::all(layers.layers.len()).collect(),
        ..Suite::default()
    };
    if !test_folders(layers).is_empty() {
        return Ok(vec![SuiteSource {
            suite: template,
            ctest: Some(String::new()),
            categories: None,
            location: None,
        }]);
    }
    let mut found: Vec<Suite> = binaries
        .of_project()
        .map(|(path, binary)| Suite {
            name: path.into(),
            kind: binary.kind,
            command: vec![format!("./{path}")],
            ..template.clone()
        })
        .collect();
    if found.is_empty() && has_pytest_files(layers) {
        found.push(Suite {
            name: name.to_owned(),
            kind: Kind::Pytest,
            command: ["python3", "-m", "pytest"].map(String::from).into(),
            ..template
        });
    }
    if found.is_empty() {
        let error =
            Error::input("found no CTest files, no gtest or Catch2 binaries, and no pytest files");
        return Err(error.hint("describe the suites in a rockrun.toml"));
    }
    let source_of = |suite| SuiteSource {
        suite,
        ctest: None,
        categories: None,
        location: None,
    };
    Ok(found.into_iter().map(source_of).collect())
}
