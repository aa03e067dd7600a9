//! A bundle that has been fetched, and may run here.

use rockrun_bundler::{Bundle, Omissions};
use rockrun_record::Run;
use rockrun_registry::{Digest, Fetcher, Pin};

use crate::{Error, Result, order::Order};

pub(crate) struct OpenBundle {
    pub digest: Digest,
    pub bundle: Bundle,
    pub order: Order,
    pub omissions: Option<Omissions>,
    /// A tree of files that stand in for the bundle's.
    pub patch: Option<Digest>,
    /// Keeps gc away from all of it.
    _pin: Pin,
}

impl OpenBundle {
    pub fn open(fetcher: &Fetcher, digest: Digest, patch: Option<Digest>) -> Result<Self> {
        let pin = fetcher.store.pin([digest].into_iter().chain(patch))?;
        let object = fetcher.object(digest)?;
        if !object.is::<Bundle>() {
            let hint = if object.is::<Run>() {
                "it is a run: try `rockrun replay`"
            } else {
                "`rockrun show` lists the bundles in the local store"
            };
            return Err(Error::input(format!("{} is not a bundle", digest.short())).hint(hint));
        }
        fetcher.require_signature(digest)?;
        let bundle: Bundle = object.decode()?;
        Ok(Self {
            digest,
            order: Order::new(&bundle.suites),
            omissions: bundle
                .omissions
                .map(|digest| fetcher.get(digest))
                .transpose()?,
            bundle,
            patch,
            _pin: pin,
        })
    }

    pub fn with_patch(self, patch: Option<Digest>) -> Self {
        Self { patch, ..self }
    }
}
