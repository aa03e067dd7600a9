//! The supervisor's answer to what a process needs of the bundle.

use std::{
    io,
    sync::{Arc, Mutex},
};

use rockrun_registry::Checkout;

use crate::{Files, Place, Touch, Usage, mirror::Mirror, skeleton::Skeleton};

/// The most supplies that a new process is told of. The first ones are those that all need.
const MAX_COMMON: usize = 200;

/// Brings the parts of checkouts to this host.
pub trait Supply: Sync {
    /// Returns once `path` can be used in that way, with every byte verified.
    fn supply(
        &self,
        checkout: &Checkout,
        path: &[u8],
        usage: Usage,
    ) -> rockrun_registry::Result<()>;
}

/// What earlier processes with the same files were supplied with, and later ones need not ask for.
pub(crate) type Common = Arc<Mutex<Vec<Touch>>>;

/// All that stands between the checkouts and one process.
pub(crate) struct Provider<'a> {
    pub supply: Box<dyn Supply + 'a>,
    pub files: Files,
    pub stand_ins: StandIns,
    pub common: Common,
}

/// What has to keep step with the checkouts.
pub(crate) enum StandIns {
    Skeletons(Vec<Arc<Skeleton>>),
    Mirror(Arc<Mirror>),
}

impl Provider<'_> {
    pub fn provide(&self, need: &Touch) -> io::Result<()> {
        let checkout = match (need.place, &self.files.base) {
            (Place::Tree, _) => &self.files.tree,
            (Place::Base, Some(base)) => base,
            _ => return Ok(()),
        };
        self.supply
            .supply(checkout, &need.path, need.usage)
            .map_err(io::Error::other)?;
        match &self.stand_ins {
            StandIns::Skeletons(skeletons) => {
                let own = skeletons
                    .iter()
                    .find(|skeleton| Arc::ptr_eq(&skeleton.checkout, checkout));
                match (own, need.usage) {
                    (Some(skeleton), Usage::Whole) => skeleton.lay_out_under(&need.path)?,
                    (Some(skeleton), Usage::Lookup) => skeleton.lay_out(&need.path)?,
                    // A file's folder has been asked for before it.
                    _ => {}
                }
            }
            StandIns::Mirror(mirror)
                if need.place == Place::Tree && need.usage != Usage::Lookup =>
            {
                // The test may have put a file of its own where the tree has a folder.
                if need.usage == Usage::Whole || !checkout.tree.has_folder(&need.path) {
                    mirror.fill(&need.path)?;
                }
                // Each mirror has copies of its own, so this is not common.
                return Ok(());
            }
            StandIns::Mirror(_) => {}
        }
        let mut common = self.common.lock().unwrap();
        if common.len() < MAX_COMMON {
            common.push(need.clone());
        }
        Ok(())
    }
}
