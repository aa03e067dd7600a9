//! What a base adds to the host's userland, where that cannot be replaced.

use std::{collections::BTreeMap, path::Path};

use bstr::{BString, ByteSlice};
use rockrun_bundler::userland::{HostLibraries, is_glibc};
use rockrun_registry::{Checkout, Node, split_path};

/// The paths of the libraries and programs of `base` that this host lacks, by name. The paths have
/// no link in them.
pub fn missing_from_host(base: &Checkout) -> BTreeMap<String, BString> {
    let host = HostLibraries::new(Vec::new());
    let multiarch = format!("lib/{}-linux-gnu", std::env::consts::ARCH);
    let mut missing = BTreeMap::new();
    for folder in ["bin", "lib", "lib64", &multiarch] {
        for start in ["", "usr/"] {
            for (path, node) in base.tree.children(format!("{start}{folder}").as_bytes()) {
                let name = split_path(path).1.to_str_lossy();
                let is_wanted = folder == "bin"
                    || (name.starts_with("lib") && name.contains(".so") && !is_glibc(&name));
                if !is_wanted || *node == Node::Folder || Path::new(&format!("/{path}")).exists() {
                    continue;
                }
                if !host.candidates(&name).any(|path| path.exists())
                    && let Some(real) = base.tree.resolve(path)
                {
                    missing.insert(name.into_owned(), real);
                }
            }
        }
    }
    missing
}
