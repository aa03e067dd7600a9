//! `--under`: a command that each test process is started under.

use std::{
    path::{Path, PathBuf},
    str::FromStr,
};

use rockrun_sandbox::Mount;

use crate::Setup;

/// What a checker needs in order to fail a process for a finding, and for nothing else. Each option
/// is added unless the user gives it. No framework exits with 99.
const DEFAULTS: [(&str, &[(&str, &str)]); 2] = [
    ("valgrind", &[("--error-exitcode", "99")]),
    (
        "compute-sanitizer",
        &[("--error-exitcode", "99"), ("--require-cuda-init", "no")],
    ),
];

#[derive(Clone)]
pub struct Checker {
    program: String,
    arguments: Vec<String>,
}

impl FromStr for Checker {
    type Err = &'static str;

    fn from_str(line: &str) -> Result<Self, Self::Err> {
        let words = shlex::split(line).ok_or("its quotes do not match")?;
        let (program, arguments) = words.split_first().ok_or("it names no program")?;
        Ok(Self {
            program: program.clone(),
            arguments: arguments.to_vec(),
        })
    }
}

impl Checker {
    /// Where the user's shell would find the program.
    fn on_host(&self, setup: &Setup) -> Option<PathBuf> {
        if self.program.contains('/') {
            return std::path::absolute(&self.program)
                .ok()
                .filter(|path| path.is_file());
        }
        let folders = std::env::split_paths(setup.surroundings.env.get("PATH")?);
        folders
            .map(|folder| folder.join(&self.program))
            .find(|path| path.is_absolute() && path.is_file())
    }

    /// A program that the host lacks may be the bundle's.
    pub fn apply(&self, setup: &mut Setup) {
        let mut words = vec![self.program.clone()];
        if let Some(path) = self.on_host(setup) {
            words[0] = path.display().to_string();
            if !["/usr", "/bin", "/opt"]
                .iter()
                .any(|shown| path.starts_with(shown))
            {
                setup.permissions.mounts.push(Mount {
                    source: path.clone(),
                    target: path,
                    writable: false,
                });
            }
        }
        for (name, options) in DEFAULTS {
            if !Path::new(&self.program).ends_with(name) {
                continue;
            }
            for (option, value) in options {
                if !self.arguments.iter().any(|given| given.starts_with(option)) {
                    words.push(format!("{option}={value}"));
                }
            }
        }
        words.extend(self.arguments.iter().cloned());
        setup.under = words;
    }
}
