//! Files that are made from runs. A run never changes, so they are never out of date.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::SystemTime,
};

use bytes::Bytes;
use rockrun_record::Record;
use rockrun_registry::{
    Digest, Fetcher, IoResultExt, Silent, Store, Workshop, mapped, remote::Remote,
};

use super::{PageError, Result, index::RunIndex, memo::Memo};
use crate::{Subject, html::search};

/// Past this many bytes, the files that were used longest ago are removed.
const MAX_BYTES: u64 = 4 << 30;

/// This many indexes stay open.
const MAX_OPEN: usize = 1_000;

pub(super) struct Cache {
    registry: Arc<dyn Remote>,
    store: Arc<Store>,
    /// Files are made one at a time, since an open run takes much memory.
    making: Mutex<()>,
    indexes: Memo<Digest, Arc<RunIndex>, MAX_OPEN>,
}

impl Cache {
    pub fn new(registry: Arc<dyn Remote>, store: Arc<Store>) -> Self {
        Self {
            registry,
            store,
            making: Mutex::default(),
            indexes: Memo::default(),
        }
    }

    pub fn index(&self, run: Digest) -> Result<Arc<RunIndex>> {
        if let Some(index) = self.indexes.get(&run) {
            return Ok(index);
        }
        let name = format!("{run}.index");
        let bytes = self.file(&name, |fetcher| {
            let record = Record::open(fetcher, run)?;
            let subject = Subject::new(Some(run), &record);
            let (index, cases) =
                rayon::join(|| RunIndex::encode(&record), || search::packed(&subject));
            let path = self.path(&format!("{run}.cases"))?;
            cases
                .and_then(|cases| write(&path, &cases))
                .doing(|| "keep a page")?;
            Ok(index)
        })?;
        let Some(index) = RunIndex::decode(bytes) else {
            fs::remove_file(self.path(&name)?).doing(|| "remove a damaged page")?;
            return Err(PageError::Unreadable(
                "A cached file was damaged. Reload the page.".into(),
            ));
        };
        let index = Arc::new(index);
        self.indexes.insert(run, index.clone());
        Ok(index)
    }

    /// What the search on a run's page reads.
    pub fn searchable_cases(&self, run: Digest) -> Result<Bytes> {
        self.file(&format!("{run}.cases"), |fetcher| {
            let record = Record::open(fetcher, run)?;
            Ok(search::packed(&Subject::new(Some(run), &record)).doing(|| "list the cases")?)
        })
    }

    /// The file of this name. If there is none, `make` is given a fetcher that sees only the registry.
    pub fn file(
        &self,
        name: &str,
        make: impl FnOnce(&Fetcher) -> Result<Vec<u8>>,
    ) -> Result<Bytes> {
        let path = self.path(name)?;
        if let Ok(bytes) = read(&path) {
            return Ok(bytes);
        }
        // A lock that a panic has poisoned still keeps others out.
        let _alone = self.making.lock();
        if let Ok(bytes) = read(&path) {
            return Ok(bytes);
        }
        let workshop = Workshop::new(&self.store)?;
        let bytes = make(&workshop.fetcher(&*self.registry, &Silent))?;
        let kept = write(&path, &bytes).and_then(|()| read(&path));
        Ok(kept.doing(|| "keep a page")?)
    }

    /// Another release makes other files.
    fn path(&self, name: &str) -> Result<PathBuf> {
        let name = format!("{}-{name}", env!("CARGO_PKG_VERSION"));
        Ok(self.store.private("pages")?.join(name))
    }
}

fn read(path: &Path) -> io::Result<Bytes> {
    let file = File::open(path)?;
    file.set_modified(SystemTime::now())?;
    mapped::map(&file)
}

fn write(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let folder = path.parent().expect("it lies in the store");
    make_room(folder, bytes.len() as u64)?;
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    draft.write_all(bytes)?;
    draft.as_file().sync_data()?;
    draft.persist(path)?;
    Ok(())
}

fn make_room(folder: &Path, incoming: u64) -> io::Result<()> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)?.flatten() {
        // Another server may have just removed it.
        if let Ok(metadata) = entry.metadata() {
            files.push((metadata.modified()?, metadata.len(), entry.path()));
        }
    }
    files.sort();
    let mut total = incoming;
    for (_, size, path) in files.into_iter().rev() {
        total += size;
        if total > MAX_BYTES {
            let _ = fs::remove_file(path);
        }
    }
    Ok(())
}
