//! Turns files into a stored tree in one pass: each byte is read once, and only its compressed
//! form is written.

mod encode;
mod listing;
mod previous;
mod unchanged;

pub(crate) use self::encode::frame_compressor;
use std::{
    io::Read,
    mem, panic,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use bstr::BString;
use crossbeam_channel::{Receiver, Sender, bounded};
use rockrun_base::{
    disk::sync_files,
    parallel::{in_parallel, workers},
};

pub use self::unchanged::Written;
use self::{
    encode::{Encoded, Encoder, Input, Piece, Workspace},
    listing::{Listed, ListedFile, Listing},
    previous::Previous,
};
use crate::{
    Area, Digest, DiskFile, Error, IoResultExt, Node, Progress, Result, Scanned, Store, Tree,
    index::SEGMENT, pack::PackWriter, remote::Remote, stored::Index, tree::check_path,
};

/// A file changed this recently could change again within the same tick of a coarse file-system
/// clock, so its stamp proves nothing.
const TOO_FRESH: Duration = Duration::from_secs(2);

/// The most jobs that wait for a worker. Each can hold a segment in memory.
const QUEUED_JOBS: usize = 4;

/// Receives a tree's entries, in any order. See [`Store::write_tree`].
pub struct TreeWriter<'a> {
    encoder: &'a Encoder<'a>,
    jobs: Sender<Vec<Piece>>,
    group: Vec<Piece>,
    group_len: u64,
    listing: Listing,
}

impl TreeWriter<'_> {
    pub fn folder(&mut self, path: BString) -> Result<()> {
        self.list(path, Listed::Other(Node::Folder))
    }

    pub fn symlink(&mut self, path: BString, target: BString) -> Result<()> {
        self.list(path, Listed::Other(Node::Symlink(target)))
    }

    /// Gives an earlier entry a second path. A tree does not record that the two shared an inode.
    pub fn hard_link(&mut self, path: BString, existing: &BString) -> Result<()> {
        let missing = || {
            Error::Invalid(format!(
                "{path:?} is a hard link to {existing:?}, which does not come before it"
            ))
        };
        let listed = self
            .listing
            .entries
            .get(existing)
            .ok_or_else(missing)?
            .clone();
        self.list(path, listed)
    }

    pub fn file(&mut self, path: BString, file: DiskFile) -> Result<()> {
        let previous = &self.encoder.previous;
        let digest = previous.digest(&path, file.stamp);
        let listed = ListedFile {
            size: file.size(),
            executable: file.is_executable(),
            stamp: Some(file.stamp),
        };
        self.add(path, listed, |segment, _| {
            let known = match segment {
                None => digest,
                Some(number) => digest
                    .and_then(|digest| previous.chains.get(&digest)?.get(number as usize).copied()),
            };
            Ok((Input::Disk(file.clone()), known))
        })
    }

    /// Reads exactly `size` bytes from `content`.
    pub fn stream(
        &mut self,
        path: BString,
        executable: bool,
        size: u64,
        content: &mut dyn Read,
    ) -> Result<()> {
        self.add(
            path.clone(),
            ListedFile {
                size,
                executable,
                stamp: None,
            },
            |_, len| {
                let mut bytes = vec![0; len];
                content
                    .read_exact(&mut bytes)
                    .doing(|| format!("read {path:?}"))?;
                Ok((Input::Memory(bytes), None))
            },
        )
    }

    /// Adds what [`scan`](crate::scan) found. Special files are left out.
    pub fn scanned(&mut self, path: BString, item: Scanned) -> Result<()> {
        match item {
            Scanned::File(file) => self.file(path, file),
            Scanned::Symlink(target) => self.symlink(path, target),
            Scanned::Folder => self.folder(path),
            Scanned::Special => Ok(()),
        }
    }

    /// Takes back the entries that `unwanted` picks, as a later image layer does.
    pub fn remove(&mut self, unwanted: impl Fn(&[u8]) -> bool) {
        self.listing.entries.retain(|path, _| !unwanted(path));
    }

    /// Consumes the writer, which closes the queue and so lets the workers end.
    fn fill_and_close<E: From<Error>>(
        mut self,
        fill: impl FnOnce(&mut TreeWriter) -> Result<(), E>,
    ) -> Result<Listing, E> {
        fill(&mut self)?;
        self.flush()?;
        Ok(self.listing)
    }

    /// A path given twice keeps its last content.
    fn list(&mut self, path: BString, listed: Listed) -> Result<()> {
        check_path(&path).map_err(Error::Invalid)?;
        self.listing.entries.insert(path, listed);
        Ok(())
    }

    /// Lists a file and queues its pieces. Given a piece's segment number and length, `input`
    /// returns where its bytes come from, and its hash if that is known.
    fn add(
        &mut self,
        path: BString,
        listed: ListedFile,
        mut input: impl FnMut(Option<u32>, usize) -> Result<(Input, Option<Digest>)>,
    ) -> Result<()> {
        let file = self.listing.files.len() as u32;
        let size = listed.size;
        let starts_group = self.starts_group(&path, size);
        self.list(path, Listed::File { number: file })?;
        self.listing.files.push(listed);
        self.encoder.progress.expect(size);
        let mut piece = |segment, len: u64| -> Result<Piece> {
            let len = len as usize;
            let (input, known) = input(segment, len)?;
            Ok(Piece {
                file,
                segment,
                len,
                input,
                known,
            })
        };
        if size > SEGMENT {
            for number in 0..size.div_ceil(SEGMENT) {
                let len = (size - number * SEGMENT).min(SEGMENT);
                self.send(vec![piece(Some(number as u32), len)?])?;
            }
        } else if size > 0 {
            if starts_group {
                self.flush()?;
            }
            self.group.push(piece(None, size)?);
            self.group_len += size;
        }
        Ok(())
    }

    /// Whether a small file goes into a new frame. A frame that is half full also ends at one name
    /// in 64, which lets frames line up again after one file changes size.
    fn starts_group(&self, path: &[u8], size: u64) -> bool {
        if self.group_len + size > SEGMENT {
            return true;
        }
        self.group_len > SEGMENT / 2 && Digest::of(path).0[0] < 4
    }

    /// Ends the frame of small files, so that those before it can be fetched without those after.
    pub fn flush(&mut self) -> Result<()> {
        self.group_len = 0;
        let group = mem::take(&mut self.group);
        if group.is_empty() {
            Ok(())
        } else {
            self.send(group)
        }
    }

    fn send(&self, job: Vec<Piece>) -> Result<()> {
        // A worker's own error is reported in place of this one.
        self.jobs
            .send(job)
            .map_err(|_| Error::Invalid("the workers stopped".into()))
    }
}

impl Store {
    /// Stores the tree that `fill` describes. `source` names where it comes from: files that are
    /// unchanged since the last tree of that source are not read again.
    pub fn write_tree<E: From<Error>>(
        &self,
        source: Option<&[u8]>,
        progress: &dyn Progress,
        fill: impl FnOnce(&mut TreeWriter) -> Result<(), E>,
    ) -> Result<(Digest, Tree), E> {
        let settled = settled_before();
        let encoder = Encoder {
            previous: source
                .and_then(|source| Previous::load(self, source))
                .unwrap_or_default(),
            packs: PackWriter::new(self.registry()),
            progress,
            written: Mutex::default(),
        };
        let (listing, encoded) = encode_all(&encoder, fill)?;
        let digests = listing.digests(&encoded);
        let tree = listing.tree(&digests)?;
        let frames = listing.frames(self, &encoder, &tree, &digests, encoded)?;
        let packs = encoder.packs.finish()?;
        let names: Vec<String> = packs.iter().map(Digest::to_string).collect();
        let folder = self.path().join(Area::Packs.name());
        sync_files(&folder, &names).doing(|| format!("write {}", folder.display()))?;
        let index = Index {
            tree: self.put(&tree)?,
            packs,
            frames,
        };
        self.registry()
            .put(&Area::Indexes.key(index.tree), index.encode().into())?;
        if let Some(source) = source {
            Previous::save(self, source, &index, listing.stamps(&tree, settled))?;
        }
        Ok((index.tree, tree))
    }
}

/// A stamp counts if its ctime is before this.
fn settled_before() -> i64 {
    (SystemTime::now() - TOO_FRESH)
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default()
        .as_nanos() as i64
}

/// Runs `fill` on this thread, while workers encode what it adds. The queue between them is short,
/// so a stream of any length takes little memory.
fn encode_all<E: From<Error>>(
    encoder: &Encoder,
    fill: impl FnOnce(&mut TreeWriter) -> Result<(), E>,
) -> Result<(Listing, Vec<Encoded>), E> {
    let (jobs, queue) = bounded(QUEUED_JOBS);
    let threads = workers();
    thread::scope(|scope| {
        let encoding = thread::Builder::new()
            .spawn_scoped(scope, move || encode_queue(encoder, queue, threads))
            .doing(|| "start a thread")?;
        let writer = TreeWriter {
            encoder,
            jobs,
            group: Vec::new(),
            group_len: 0,
            listing: Listing::default(),
        };
        let listing = writer.fill_and_close(fill);
        // A worker's error comes first, since it also makes `fill` fail.
        let encoded = encoding
            .join()
            .unwrap_or_else(|payload| panic::resume_unwind(payload))?;
        Ok((listing?, encoded))
    })
}

/// Encodes jobs until the queue is closed, and returns the frames in the order of their files.
///
/// The workers cannot be rayon's: they wait for the producer, which may itself need rayon.
fn encode_queue(
    encoder: &Encoder,
    queue: Receiver<Vec<Piece>>,
    threads: usize,
) -> Result<Vec<Encoded>> {
    let encoded = Mutex::new(Vec::new());
    let failed = AtomicBool::new(false);
    // Each worker owns a receiver. After a failure they all leave, and that stops the producer.
    in_parallel(vec![queue; threads], threads, |queue| {
        let mut workspace = None;
        for job in queue {
            if failed.load(Ordering::Relaxed) {
                break;
            }
            match encoder.encode(&job, workspace.get_or_insert_with(Workspace::new)) {
                Ok(frame) => encoded.lock().unwrap().push(frame),
                Err(error) => {
                    failed.store(true, Ordering::Relaxed);
                    return Err(error);
                }
            }
        }
        Ok(())
    })?;
    let mut encoded = encoded.into_inner().unwrap();
    encoded.sort_by_key(|frame| frame.pieces[0]);
    Ok(encoded)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Silent;

    #[test]
    fn a_failing_worker_stops_the_producer_and_its_error_is_reported() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(&folder.path().join("store")).unwrap();
        let path = folder.path().join("file");
        std::fs::File::create(&path)
            .unwrap()
            .set_len(2 * SEGMENT)
            .unwrap();
        let file = DiskFile::all_at([path.as_path()]).unwrap().remove(0);
        std::fs::remove_file(&path).unwrap();
        let written = store.write_tree(None, &Silent, |writer| -> Result<()> {
            loop {
                writer.file("file".into(), file.clone())?;
            }
        });
        assert!(matches!(written, Err(Error::Io { .. })));
    }
}
