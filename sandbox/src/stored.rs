//! This crate's part of the stored format: what a run records of a sandbox. See [`fields!`] before
//! changing it.

use bstr::BString;
use rockrun_registry::{fields, variants};
use serde::{Deserialize, Serialize};

/// Weakest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    None,
    Landlock,
    Namespaces,
}

variants!(Level {
    0: None,
    1: Landlock,
    2: Namespaces
});

/// How a test's process ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    Exit(i32),
    Signal(i32),
    NotStarted(String),
    /// rockrun killed it, for the reason given.
    TimedOut(String),
    /// rockrun killed it because the run was over.
    Stopped,
}

variants!(Ending {
    0: Exit(code),
    1: Signal(number),
    2: NotStarted(why),
    3: TimedOut(why),
    4: Stopped
});

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limit {
    pub name: String,
    pub soft: Option<u64>,
    pub hard: Option<u64>,
}

fields!(Limit {
    0: name,
    1: soft,
    2: hard
});

/// Where one thread was.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stack {
    /// The thread's name.
    pub thread: String,
    /// Which of the test's processes it belongs to, from 0.
    pub process: u32,
    pub has_crashed: bool,
    /// Its frames are an interpreter's, and not the machine's.
    pub is_interpreted: bool,
    /// The innermost comes first.
    pub frames: Vec<Frame>,
}
fields!(Stack {
    0: thread,
    1: process,
    2: has_crashed,
    3: is_interpreted,
    4: frames
});

/// What is not known of it is empty or zero.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Frame {
    pub function: String,
    pub file: String,
    pub line: u32,
    /// The name of the program or library, and the address that the code has in that file.
    pub module: String,
    pub address: u64,
}
fields!(Frame {
    0: function,
    1: file,
    2: line,
    3: module,
    4: address
});

/// Whose file a path is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Place {
    Tree,
    Base,
    Host,
}
variants!(Place {
    0: Tree,
    1: Base,
    2: Host
});

/// How much of a path a process depends on. Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Usage {
    /// What `stat` and `readlink` say, or that nothing is there.
    Lookup,
    /// A file's content, or a folder's names.
    Read,
    /// All that lies below it too.
    Whole,
}
variants!(Usage {
    0: Lookup,
    1: Read,
    2: Whole
});

/// One use of one path, in which no symlink remains but the last name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Touch {
    pub place: Place,
    /// It is absolute on the host, and otherwise relative to the tree or the base.
    pub path: BString,
    pub usage: Usage,
}
fields!(Touch {
    0: place,
    1: path,
    2: usage
});
