//! Streams archives into a tree, without unpacking them.

use std::{
    fs::File,
    io::{self, BufReader, Read, Seek},
};

use bstr::{BString, ByteSlice};
use rockrun_registry::{TreeWriter, remote};

use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Compression {
    None,
    Gzip,
    Xz,
    Zstd,
}

/// `None` stands for zip.
const ENDINGS: [(&str, Option<Compression>); 8] = [
    (".tar", Some(Compression::None)),
    (".tar.gz", Some(Compression::Gzip)),
    (".tgz", Some(Compression::Gzip)),
    (".tar.xz", Some(Compression::Xz)),
    (".txz", Some(Compression::Xz)),
    (".tar.zst", Some(Compression::Zstd)),
    (".tzst", Some(Compression::Zstd)),
    (".zip", None),
];

/// One member, under a path that stays inside the root.
pub(crate) enum Member<'a> {
    Folder,
    Symlink(BString),
    HardLink(BString),
    File { executable: bool, size: u64, content: &'a mut dyn Read },
}

/// An archive's path or URL.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Archive {
    pub location: String,
    /// The file's name, without its ending.
    pub stem: String,
    compression: Option<Compression>,
}

pub(crate) fn is_url(location: &str) -> bool {
    location.starts_with("http://") || location.starts_with("https://")
}

/// A member's path without `.` or doubled slashes. The root's is empty.
fn inside(path: &[u8]) -> io::Result<BString> {
    let names: Vec<&[u8]> = path.split_str("/").filter(|name| !matches!(*name, b"" | b".")).collect();
    if (path.starts_with(b"/") && !names.is_empty()) || names.contains(&b"..".as_slice()) {
        return Err(io::Error::other(format!("its member {:?} escapes the root", path.as_bstr())));
    }
    Ok(names.join(&b'/').into())
}

impl Member<'_> {
    /// `place` says where a hard link's target went.
    pub fn write(self, writer: &mut TreeWriter, path: BString, place: impl Fn(&[u8]) -> Option<BString>) -> Result<()> {
        Ok(match self {
            Self::Folder => writer.folder(path),
            Self::Symlink(target) => writer.symlink(path, target),
            Self::HardLink(target) => writer.hard_link(path, &place(&target).unwrap_or(target)),
            Self::File { executable, size, content } => writer.stream(path, executable, size, content),
        }?)
    }
}

type Each<'a> = dyn FnMut(BString, Member) -> Result<()> + 'a;

fn unreadable(why: io::Error) -> Error {
    Error::input(why)
}

pub(crate) fn read_tar(source: impl Read, compression: Compression, each: &mut Each) -> Result<()> {
    let source = BufReader::with_capacity(1 << 20, source);
    let mut decoded: Box<dyn Read> = match compression {
        Compression::None => Box::new(source),
        Compression::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(source)),
        Compression::Xz => Box::new(liblzma::bufread::XzDecoder::new_multi_decoder(source)),
        Compression::Zstd => {
            let decoder =
                zstd::Decoder::with_buffer(source).and_then(|mut decoder| decoder.window_log_max(30).map(|()| decoder));
            Box::new(decoder.map_err(unreadable)?)
        }
    };
    for entry in tar::Archive::new(&mut decoded).entries().map_err(unreadable)? {
        let mut entry = entry.map_err(unreadable)?;
        let (kind, target) =
            (entry.header().entry_type(), BString::from(&*entry.link_name_bytes().unwrap_or_default()));
        let path = inside(&entry.path_bytes()).map_err(unreadable)?;
        let member = match kind {
            _ if path.is_empty() => continue,
            tar::EntryType::Directory => Member::Folder,
            tar::EntryType::Symlink => Member::Symlink(target),
            tar::EntryType::Link => Member::HardLink(inside(&target).map_err(unreadable)?),
            _ if path.contains_str("GNUSparseFile.") => {
                return Err(Error::input("it has sparse members in PAX form; make it without --sparse"));
            }
            tar::EntryType::Regular | tar::EntryType::Continuous | tar::EntryType::GNUSparse => Member::File {
                executable: entry.header().mode().map_err(unreadable)? & 0o111 != 0,
                size: entry.size(),
                content: &mut entry,
            },
            _ => continue,
        };
        each(path, member)?;
    }
    // Only reading to the end shows that a download was not cut short, and checks its checksum.
    match io::copy(&mut decoded, &mut io::sink()).map_err(unreadable)? {
        0 if compression == Compression::None => {
            Err(Error::input("it ends without its closing blocks, so has been cut short"))
        }
        _ => Ok(()),
    }
}

fn read_zip(file: impl Read + Seek, each: &mut Each) -> Result<()> {
    let mut archive = zip::ZipArchive::new(BufReader::new(file)).map_err(Error::input)?;
    for at in 0..archive.len() {
        let mut entry = archive.by_index(at).map_err(Error::input)?;
        let (path, size) = (inside(entry.name_raw()).map_err(unreadable)?, entry.size());
        let member = match (entry.is_dir(), entry.is_symlink()) {
            _ if path.is_empty() => continue,
            (true, _) => Member::Folder,
            (_, true) => {
                let mut target = Vec::new();
                entry.by_ref().take(4096).read_to_end(&mut target).map_err(unreadable)?;
                Member::Symlink(target.into())
            }
            _ => Member::File {
                executable: entry.unix_mode().is_some_and(|mode| mode & 0o111 != 0),
                size,
                content: &mut entry,
            },
        };
        each(path, member)?;
        // The checksum is checked at the member's end.
        io::copy(&mut entry, &mut io::sink()).map_err(unreadable)?;
    }
    Ok(())
}

impl Archive {
    /// `None` unless the name ends as an archive's does.
    pub fn at(location: &str) -> Option<Self> {
        let path = if is_url(location) { location.split(['?', '#']).next()? } else { location };
        let name = path.rsplit('/').next()?;
        let (stem, compression) =
            ENDINGS.iter().find_map(|(ending, compression)| Some((name.strip_suffix(ending)?, *compression)))?;
        Some(Self { location: location.into(), stem: stem.into(), compression })
    }

    /// Calls `each` with every member, in order. A downloaded zip goes through `scratch`, as it cannot be streamed.
    pub fn read(&self, scratch: &std::path::Path, each: &mut Each) -> Result<()> {
        let open = || File::open(&self.location).map_err(unreadable);
        let read = match (is_url(&self.location), self.compression) {
            (false, Some(compression)) => open().and_then(|file| read_tar(file, compression, each)),
            (false, None) => open().and_then(|file| read_zip(file, each)),
            (true, Some(compression)) => read_tar(remote::download(&self.location)?, compression, each),
            (true, None) => {
                let (mut download, mut file) =
                    (remote::download(&self.location)?, tempfile::tempfile_in(scratch).map_err(unreadable)?);
                io::copy(&mut download, &mut file).map_err(unreadable).and_then(|_| read_zip(file, each))
            }
        };
        // A URL may hold a signature, so only the name is shown.
        read.map_err(|error| error.within(format_args!("the archive {}", self.stem)))
    }
}
