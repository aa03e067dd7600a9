//! Asks a Python interpreter where it is and where its modules are. Only it can tell: shims,
//! `.pth` files and editable installs all have a say.

use std::{
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use serde::Deserialize;

const QUESTION: &str = include_str!("describe_python.py");

#[derive(Deserialize)]
pub(super) struct Python {
    pub executable: PathBuf,
    /// The roots of its environment and of its installation.
    pub prefixes: Vec<PathBuf>,
    pub module_folders: Vec<PathBuf>,
    /// The value for `PYTHONUSERBASE`, if it has packages in the user's home.
    pub user_base: Option<String>,
}

pub(super) fn is_python(program: &Path) -> bool {
    let name = program.file_name().unwrap_or_default().to_string_lossy();
    let version = name.strip_prefix("python").or(name.strip_prefix("pypy"));
    version.is_some_and(|version| {
        version
            .chars()
            .all(|c| c.is_ascii_digit() || ".dt".contains(c))
    })
}

impl Python {
    /// Whether a folder of modules moves with the interpreter. The distribution's own is never moved.
    pub fn finds_beside_itself(&self, folder: &Path) -> bool {
        self.prefixes
            .iter()
            .any(|prefix| prefix != Path::new("/usr") && folder.starts_with(prefix))
    }
    /// `None` if the program is no working Python 3.
    pub fn ask(program: &Path) -> Option<Self> {
        // Tests inherit no variables, so those that Python reads are ignored here too.
        let output = Command::new(program)
            .args(["-B", "-E", "-c", QUESTION])
            .stdin(Stdio::null())
            .output()
            .ok()?;
        let last_line = output
            .stdout
            .trim_ascii_end()
            .rsplit(|&byte| byte == b'\n')
            .next()?;
        serde_json::from_slice(last_line).ok()
    }
}
