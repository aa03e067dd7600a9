//! A project from folders and archives alone, and the `rockrun.toml` that says the same.

use std::{
    collections::BTreeMap,
    fmt::Write,
    path::{Path, PathBuf},
};

use bstr::ByteSlice;
use rayon::prelude::*;
use rockrun_registry::Node;

use crate::{
    ArtifactId, Error, PolicySource, Project, ROOT, Result, Suite,
    artifact::{ArtifactSource, Layers, Source},
    config::{BaseSource, SuiteSource},
    ctest::{project_name, source_folder, test_folders},
    userland::Programs,
};

impl Project {
    /// Install trees and archives are laid over one another. A CMake build tree and the folders
    /// that come with it, such as its sources, each get a folder of their own.
    pub fn infer(inputs: &[String]) -> Result<Self> {
        let mut artifacts = inputs
            .iter()
            .map(|input| Source::at(input, "".as_ref()).map(ArtifactSource::whole))
            .collect::<Result<Vec<_>>>()?;

        let real = |artifact: &ArtifactSource| {
            if let Source::Folder(path) = &artifact.source { path.canonicalize().ok() } else { None }
        };
        let folders: Vec<PathBuf> = artifacts.iter().filter_map(real).collect();
        let name = folders.iter().find_map(|folder| project_name(folder)).unwrap_or_else(|| artifacts[0].name.clone());
        let has_build = folders.iter().any(|folder| source_folder(folder).is_some());
        // A build tree inside its source folder is packed with that.
        let is_inside = |own: PathBuf| folders.iter().any(|other| own.starts_with(other) && own != *other);
        artifacts.retain(|artifact| !has_build || !real(artifact).is_some_and(is_inside));
        let (apart, mut taken) = (has_build && artifacts.len() > 1, BTreeMap::<String, u32>::new());
        for artifact in &mut artifacts {
            let count = *taken.entry(artifact.name.clone()).and_modify(|count| *count += 1).or_insert(1);
            if count > 1 {
                artifact.name += &format!("-{count}");
            }
            if apart {
                artifact.at = artifact.name.clone();
            }
        }
        let quoted: Vec<_> = inputs.iter().map(|input| shlex::try_quote(input).unwrap_or_default()).collect();
        let (tools, libraries, variables, suites) = Default::default();
        let command = Some(format!("rockrun pack {}", quoted.join(" ")));
        Ok(Self {
            name,
            base: BaseSource::Captured,
            tools,
            libraries,
            variables,
            artifacts,
            suites,
            policy: PolicySource::Rules(None),
            command,
        })
    }

    /// A `rockrun.toml`, to be saved in the current folder. Its suites must have been found.
    pub(crate) fn to_toml(&self) -> String {
        let quote = |text: &str| toml::Value::from(text).to_string();
        let mut text = format!("name = {}\n", quote(&self.name));
        for ArtifactSource { name, source, at, .. } in &self.artifacts {
            let (path, own) = match source {
                Source::Folder(path) => {
                    (path.to_string_lossy(), std::env::current_dir().ok() == path.canonicalize().ok())
                }
                Source::Archive(archive) => (archive.location.as_str().into(), false),
            };
            let _ = write!(text, "\n[[artifact]]\nname = {}\npath = {}\n", quote(name), quote(&path));
            text.extend((!at.is_empty()).then(|| format!("at = {}\n", quote(at))));
            text.extend(own.then_some("exclude = [\"/rockrun.toml\"]\n"));
        }
        for SuiteSource { suite, ctest, .. } in &self.suites {
            text += &match ctest {
                Some(_) => "\n# Every CTestTestfile.cmake of the tree; `path` narrows that to one folder.\n[[suite]]\nkind = \"ctest\"\n".into(),
                None => format!("\n[[suite]]\nname = {}\nkind = \"{}\"\ncommand = [{}]\n", quote(&suite.name), suite.kind, quote(&suite.command[0])),
            };
        }
        text
    }
}

/// The tree's CTest files; or with none, its gtest and Catch2 binaries.
pub(crate) fn find_suites(layers: &Layers, programs: &Programs) -> Result<Vec<SuiteSource>> {
    let template =
        Suite { cwd: ROOT.into(), needs: ArtifactId::all(layers.layers.len()).collect(), ..Suite::default() };
    let source = |suite, ctest| SuiteSource { suite, ctest, categories: None, place: String::new() };
    if !test_folders(layers).is_empty() {
        return Ok(vec![source(template, Some(String::new()))]);
    }
    let suite = |entry: &rockrun_registry::TreeEntry| {
        let path = entry.path.to_str().ok().filter(|_| matches!(entry.node, Node::File { executable: true, .. }))?;
        let kind = programs
            .framework(&format!("{ROOT}/{path}"))
            .filter(|_| !Path::new(path).components().any(|name| name.as_os_str() == "CMakeFiles"))?;
        Some(source(Suite { name: path.into(), kind, command: vec![format!("./{path}")], ..template.clone() }, None))
    };
    let found: Vec<SuiteSource> = layers.tree.entries().par_iter().filter_map(suite).collect();
    let nothing = || {
        Error::input("found no CTest files, and no gtest or Catch2 binaries")
            .hint("describe the suites in a rockrun.toml")
    };
    if found.is_empty() { Err(nothing()) } else { Ok(found) }
}
