//! Why a record cannot be read, made or merged.

use rockrun_registry::{Conflict, Digest};

use crate::{Shard, text::some_of};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Registry(#[from] rockrun_registry::Error),
    #[error("the bundle's artifacts disagree on {:?}", .0.path)]
    Conflict(Conflict),
    #[error("{} is not a run", .0.short())]
    NotARun(Digest),
    #[error("{} is not a shard of a run", .0.short())]
    NotAShard(Digest),
    #[error("the cases' names take more than 2 GiB")]
    NamesTooLong,
    #[error("no run belongs to the group `{0}`")]
    EmptyGroup(String),
    #[error("missing shard {}; {} cases have no result: {}", some_of(shards), cases.len(), some_of(cases))]
    MissingShards {
        shards: Vec<String>,
        cases: Vec<String>,
    },
    #[error("shards {} and {} differ in {what}: {} and {}", shards[0], shards[1], values[0], values[1])]
    ShardsDiffer {
        shards: [Shard; 2],
        what: &'static str,
        values: [String; 2],
    },
    #[error("shards {} and {} do not have the same cases; only one has {}", shards[0], shards[1], some_of(cases))]
    CasesDiffer {
        shards: [Shard; 2],
        cases: Vec<String>,
    },
    #[error(
        "shards {} and {} do not have the same plan; they split or judge these differently: {}",
        shards[0],
        shards[1],
        some_of(cases)
    )]
    PlansDiffer {
        shards: [Shard; 2],
        cases: Vec<String>,
    },
}

impl From<Conflict> for Error {
    fn from(conflict: Conflict) -> Self {
        Self::Conflict(conflict)
    }
}

impl Error {
    pub fn hint(&self) -> Option<&'static str> {
        match self {
            Self::NotARun(_) => Some("`rockrun show` lists the runs in the local store"),
            Self::EmptyGroup(_) => Some("run the shards with --group and --publish"),
            Self::MissingShards { .. } => Some("run what is missing, and merge again"),
            Self::ShardsDiffer { .. } => Some(
                "run the shards again under a new --group, or merge the right runs by their hashes",
            ),
            Self::PlansDiffer { .. } => {
                Some("give every shard the same --timings and --repeat, and the same kind of GPU")
            }
            _ => None,
        }
    }
}
