//! `rules.toml`, turned into the built-in module's settings; or a module of the user's own.

mod conditions;
mod rule_table;

use std::{
    fs,
    path::{Path, PathBuf},
};

use rockrun_policy::{RULES_MODULE, sdk::wire};
use rockrun_registry::Store;

use self::rule_table::read_rules;
use crate::{Error, Module, PolicyRef, Result};

#[derive(Debug)]
pub enum PolicySource {
    Rules(Option<PathBuf>),
    Module {
        module: PathBuf,
        settings: Option<PathBuf>,
    },
}

impl PolicySource {
    /// Stores the module, and returns it with its settings.
    pub(crate) fn store(&self, store: &Store) -> Result<PolicyRef> {
        let wasm = self.wasm()?;
        let settings = self.settings()?;
        Ok(PolicyRef {
            module: store.put(&Module { wasm: wasm.into() })?,
            settings: settings.into(),
            built_in: matches!(self, Self::Rules(_)),
        })
    }

    fn wasm(&self) -> Result<Vec<u8>> {
        let Self::Module { module, .. } = self else {
            return Ok(RULES_MODULE.to_vec());
        };
        let wasm = read(module)?;
        if !wasm.starts_with(b"\0asm") {
            return Err(Error::input(format!(
                "{} is not a WebAssembly module",
                module.display()
            )));
        }
        Ok(wasm)
    }

    fn settings(&self) -> Result<Vec<u8>> {
        match self {
            Self::Rules(path) => {
                let rules = match path {
                    Some(path) => read_rules(path)?,
                    None => Vec::new(),
                };
                Ok(wire::encode(&rules))
            }
            Self::Module {
                settings: Some(path),
                ..
            } => read(path),
            Self::Module { settings: None, .. } => Ok(Vec::new()),
        }
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).map_err(|why| Error::input(format!("cannot read {}: {why}", path.display())))
}
