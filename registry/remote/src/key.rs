//! Where things live in a registry. Folders, buckets and the server all use these paths.

use std::fmt;

use rockrun_base::Digest;

use crate::Tag;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Area {
    Objects,
    Packs,
    Indexes,
    Deltas,
    Tags,
    Groups,
    Runs,
    Signatures,
    Commits,
}

impl Area {
    pub const ALL: [Self; 9] = [
        Self::Objects,
        Self::Packs,
        Self::Indexes,
        Self::Deltas,
        Self::Tags,
        Self::Groups,
        Self::Runs,
        Self::Signatures,
        Self::Commits,
    ];

    /// The logs that say something about an object, and travel with it.
    pub const ATTACHMENTS: [Self; 2] = [Self::Signatures, Self::Commits];

    pub fn name(self) -> &'static str {
        match self {
            Self::Objects => "objects",
            Self::Packs => "packs",
            Self::Indexes => "indexes",
            Self::Deltas => "deltas",
            Self::Tags => "tags",
            Self::Groups => "groups",
            Self::Runs => "runs",
            Self::Signatures => "signatures",
            Self::Commits => "commits",
        }
    }

    pub fn parse(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|area| area.name() == name)
    }

    /// Logs grow by appended lines; everything else is written whole.
    pub fn is_log(self) -> bool {
        matches!(self, Self::Tags | Self::Groups | Self::Runs) || self.is_attachment()
    }

    pub fn is_attachment(self) -> bool {
        Self::ATTACHMENTS.contains(&self)
    }

    pub fn key(self, digest: Digest) -> Key {
        Key {
            area: self,
            name: digest.to_string(),
        }
    }

    pub fn named(self, name: &Tag) -> Key {
        Key {
            area: self,
            name: name.to_string(),
        }
    }

    /// The key for a name that came from outside, if it is one that this area can hold.
    pub fn checked(self, name: &str) -> Option<Key> {
        let key = match self {
            Self::Tags | Self::Groups => self.named(&Tag::any(name).ok()?),
            _ => self.key(name.parse().ok()?),
        };
        // A hash also parses from upper case, which would name another file.
        if key.name == name { Some(key) } else { None }
    }
}

/// A path of the form `area/name` that cannot leave the registry.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    area: Area,
    name: String,
}

impl Key {
    pub fn area(&self) -> Area {
        self.area
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn digest(&self) -> Option<Digest> {
        self.name.parse().ok()
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.area.name(), self.name)
    }
}
