//! The trees on disk in which suites run. Each one's listing is fetched when it is first asked for.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
};

use foldhash::HashMap;
use rayon::prelude::*;
use rockrun_bundler::{ArtifactId, Base, SuiteId};
use rockrun_registry::{Checkout, Digest, Fetcher, Supplier, Tree, TreeEntry};
use rockrun_sandbox::{Files, Level, Sandbox, Workspace};

use crate::{Error, Result, open::OpenBundle};

/// The two trees that a process sees.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Side {
    Artifacts,
    Base,
}

impl Side {
    /// The folder of a patch that holds this side's files.
    pub fn patch_folder(self) -> &'static str {
        match self {
            Self::Artifacts => "tree",
            Self::Base => "base",
        }
    }
}

/// A side, and the stored trees that it is made of.
type Layers = (Side, Vec<Digest>);

pub(crate) struct Checkouts<'a> {
    fetcher: Fetcher<'a>,
    pub supplier: Supplier<'a>,
    open: Arc<OpenBundle>,
    sandbox: Arc<Sandbox>,
    /// The suites of a workspace share one tree, which has all that any of them needs.
    shared_needs: HashMap<Workspace, BTreeSet<ArtifactId>>,
    made: Mutex<HashMap<Layers, Arc<Checkout>>>,
}

impl<'a> Checkouts<'a> {
    pub fn new(
        fetcher: Fetcher<'a>,
        supplier: Supplier<'a>,
        open: Arc<OpenBundle>,
        sandbox: Arc<Sandbox>,
    ) -> Self {
        let mut shared_needs = HashMap::<Workspace, BTreeSet<ArtifactId>>::default();
        for (id, suite) in SuiteId::enumerate(&open.bundle.suites) {
            if let Some(workspace) = open.order.workspace[id] {
                shared_needs
                    .entry(workspace)
                    .or_default()
                    .extend(&suite.needs);
            }
        }
        Self {
            fetcher,
            supplier,
            open,
            sandbox,
            shared_needs,
            made: Mutex::default(),
        }
    }

    /// Fetches what these suites need before any test starts.
    pub fn fetch(&self, suites: &[SuiteId]) -> Result<()> {
        let machine = &self.open.bundle.machine;
        if !machine.is_empty() && machine != std::env::consts::ARCH {
            let message = format!(
                "the bundle is built for {machine}, and this host is {}",
                std::env::consts::ARCH
            );
            return Err(Error::cannot_run(message));
        }
        for &suite in suites {
            self.files_of(suite)?;
        }
        Ok(())
    }

    pub fn files_of(&self, id: SuiteId) -> Result<Files> {
        let bundle = &self.open.bundle;
        let suite = &bundle.suites[id];
        let tree_of = |&artifact: &ArtifactId| bundle.artifacts[artifact].tree;
        let layers = match self.open.order.workspace[id] {
            Some(workspace) => self.shared_needs[&workspace].iter().map(tree_of).collect(),
            None => suite.needs.iter().map(tree_of).collect(),
        };
        let tree = self.get((Side::Artifacts, layers))?;
        let base = match bundle.base {
            _ if suite.host_userland => None,
            Base::Host => None,
            Base::Image { .. } if self.sandbox.level() != Level::Namespaces => {
                return Err(self.sandbox.needs_namespaces("a base image").into());
            }
            Base::Captured(tree) | Base::Image { tree, .. } => {
                Some(self.get((Side::Base, vec![tree]))?)
            }
        };
        Ok(Files { tree, base })
    }

    fn get(&self, layers: Layers) -> Result<Arc<Checkout>> {
        let mut made = self.made.lock().unwrap();
        if let Some(checkout) = made.get(&layers) {
            return Ok(checkout.clone());
        }
        let checkout = Arc::new(self.check_out(layers.0, layers.1.clone())?);
        made.insert(layers, checkout.clone());
        Ok(checkout)
    }

    fn check_out(&self, side: Side, mut layers: Vec<Digest>) -> Result<Checkout> {
        let mut trees = layers
            .par_iter()
            .map(|&layer| self.fetcher.get(layer))
            .collect::<Result<Vec<Tree>, _>>()?;
        let mut tree = if trees.len() == 1 {
            trees.remove(0)
        } else {
            Tree::merge(&trees).map_err(rockrun_record::Error::Conflict)?
        };
        if let Some(patch) = self.open.patch {
            tree = patched(&tree, &self.fetcher.get(patch)?, side)?;
            layers.push(patch);
        }
        let checkout = self.supplier.open(tree, &layers)?;
        if self.sandbox.obstacle_to_observing().is_some() {
            self.supplier.supply_under(&checkout, b"")?;
        }
        Ok(checkout)
    }
}

fn patched(tree: &Tree, patch: &Tree, side: Side) -> Result<Tree> {
    let folder = side.patch_folder();
    let moved_up = |entry: &TreeEntry| TreeEntry {
        path: entry.path[folder.len() + 1..].into(),
        node: entry.node.clone(),
    };
    let swapped_in = Tree::new(
        patch
            .under(folder.as_bytes())
            .iter()
            .map(moved_up)
            .collect(),
    )?;
    let kept = tree
        .entries()
        .iter()
        .filter(|entry| swapped_in.get(&entry.path).is_none());
    Ok(Tree::new(
        kept.chain(swapped_in.entries()).cloned().collect(),
    )?)
}
