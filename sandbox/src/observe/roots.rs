//! Says whose file lies at each path that a process can name.

use std::{os::unix::ffi::OsStrExt, path::Path};

use bstr::BString;
use serde::{Deserialize, Serialize};

use crate::{Place, Touch, Usage};

/// What a folder shows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Shows {
    /// Files that the sandbox or the kernel makes, which are no part of a footprint.
    Private,
    /// What lies at this path of that place.
    Files(Place, BString),
    /// The host's files, at their own paths. They can be looked up, and not read.
    HostNames,
}

/// Folders, each of which covers what earlier ones have at its path. The root's path is empty.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Roots(Vec<(BString, Shows)>);

/// What follows `folder` in `path`, from the slash on.
fn below<'a>(path: &'a [u8], folder: &[u8]) -> Option<&'a [u8]> {
    let rest = path.strip_prefix(folder)?;
    matches!(rest, [] | [b'/', ..]).then_some(rest)
}

impl Shows {
    pub fn all_of(place: Place) -> Self {
        Self::Files(place, BString::default())
    }

    pub fn host_files(source: &Path) -> Self {
        let real = source.canonicalize().unwrap_or_else(|_| source.to_owned());
        Self::Files(Place::Host, real.as_os_str().as_bytes().into())
    }
}

impl Roots {
    pub fn add(&mut self, folder: &[u8], shows: Shows) {
        let folder = folder.strip_suffix(b"/").unwrap_or(folder);
        self.0.push((folder.into(), shows));
    }

    /// What the folder that holds a path shows, and the rest of the path.
    fn find<'a>(&self, path: &'a [u8]) -> Option<(&Shows, &'a [u8])> {
        self.0
            .iter()
            .rev()
            .find_map(|(folder, shows)| Some((shows, below(path, folder)?)))
    }

    pub fn is_private(&self, path: &[u8]) -> bool {
        matches!(self.find(path), None | Some((Shows::Private, _)))
    }

    /// `None` if the path is private.
    pub fn touch(&self, path: &[u8], usage: Usage) -> Option<Touch> {
        match self.find(path)? {
            (Shows::Private, _) => None,
            (Shows::HostNames, _) => Some(Touch {
                place: Place::Host,
                path: path.into(),
                usage: Usage::Lookup,
            }),
            (&Shows::Files(place, ref start), mut rest) => {
                if place != Place::Host && start.is_empty() {
                    rest = rest.strip_prefix(b"/").unwrap_or(rest);
                }
                Some(Touch {
                    place,
                    path: [start, rest].concat().into(),
                    usage,
                })
            }
        }
    }

    /// Whether a path lies above one of the folders, and so is there on every host that has that.
    pub fn leads_to_one(&self, path: &[u8]) -> bool {
        self.0
            .iter()
            .any(|(folder, _)| below(folder, path).is_some_and(|rest| !rest.is_empty()))
    }
}
