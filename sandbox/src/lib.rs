//! Confines one process. It is handed paths, and knows nothing of tests or GPUs.
//!
//! `docs/sandbox.md` says what each level guarantees.

mod calls;
mod child;
mod copied;
mod error;
mod extras;
mod folder;
mod forker;
mod guard;
mod handover;
mod helper;
mod host_files;
mod invocation;
mod landlock;
mod limits;
mod loopback;
mod memory;
mod mirror;
mod mounts;
mod namespaces;
mod network;
mod observe;
mod other_ids;
mod permissions;
mod placeholders;
mod preload;
mod processes;
mod program;
mod protocol;
mod provider;
mod randomness;
mod sandbox;
mod settings;
mod short_paths;
mod skeleton;
mod stacks;
mod stored;
mod supervision;
mod sys;

pub use child::{Child, Remains, signal_number};
pub use error::{Error, NAMESPACE_FIX};
pub use extras::missing_from_host;
pub use folder::ProcessFolder;
pub use forker::{HELPER_ARGUMENT, helper_main};
pub use invocation::{
    Devices, Files, Invocation, ReplacedFolder, Replacement, Stdio, View, Workspace, under,
};
pub use namespaces::{IDENTITY_FILES, TREE};
pub use observe::Observed;
pub use permissions::{Mount, Permissions};
pub use placeholders::{DRIVER, HOME, IO, OUTPUT, PORT, TMP};
pub use provider::Supply;
pub use sandbox::{Sandbox, can_fix_addresses};
pub use settings::Settings;
pub use stored::{Ending, Frame, Level, Limit, Place, Stack, Touch, Usage};

const USER_ID: u32 = 1000;
pub const USER_NAME: &str = "rockrun";
const HOST_NAME: &str = "rockrun";

/// Where a process on the terminal finds the host's own programs and libraries.
pub const HOST_ROOT: &str = "/rockrun/host";
