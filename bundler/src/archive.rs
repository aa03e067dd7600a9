//! Streams archives into a tree, without unpacking them.

use std::{
    fs::File,
    io::{self, BufReader, Read, Seek},
    path::Path,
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

#[derive(Clone, Copy, Debug, PartialEq)]
enum Format {
    Tar(Compression),
    Zip,
}

const ENDINGS: [(&str, Format); 8] = [
    (".tar", Format::Tar(Compression::None)),
    (".tar.gz", Format::Tar(Compression::Gzip)),
    (".tgz", Format::Tar(Compression::Gzip)),
    (".tar.xz", Format::Tar(Compression::Xz)),
    (".txz", Format::Tar(Compression::Xz)),
    (".tar.zst", Format::Tar(Compression::Zstd)),
    (".tzst", Format::Tar(Compression::Zstd)),
    (".zip", Format::Zip),
];

const EXECUTE_BITS: u32 = 0o111;
const MAX_LINK_TARGET: u64 = 4096;

/// One member, under a path that stays inside the root.
pub(crate) enum Member<'a> {
    Folder,
    Symlink(BString),
    HardLink(BString),
    File {
        executable: bool,
        size: u64,
        content: &'a mut dyn Read,
    },
}

/// An archive's path or URL.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Archive {
    pub location: String,
    /// The file's name, without its ending.
    pub stem: String,
    format: Format,
}

pub(crate) fn is_url(location: &str) -> bool {
    location.starts_with("http://") || location.starts_with("https://")
}

/// A member's path without `.` or doubled slashes. The root's is empty.
fn member_path(path: &[u8]) -> io::Result<BString> {
    let names: Vec<&[u8]> = path
        .split_str("/")
        .filter(|name| !matches!(*name, b"" | b"."))
        .collect();
    if (path.starts_with(b"/") && !names.is_empty()) || names.contains(&b"..".as_slice()) {
        return Err(io::Error::other(format!(
            "its member {:?} escapes the root",
            path.as_bstr()
        )));
    }
    Ok(names.join(&b'/').into())
}

impl Member<'_> {
    /// `destination` says where a hard link's target went.
    pub fn write(
        self,
        writer: &mut TreeWriter,
        path: BString,
        destination: impl Fn(&[u8]) -> Option<BString>,
    ) -> Result<()> {
        Ok(match self {
            Self::Folder => writer.folder(path),
            Self::Symlink(target) => writer.symlink(path, target),
            Self::HardLink(target) => {
                writer.hard_link(path, &destination(&target).unwrap_or(target))
            }
            Self::File {
                executable,
                size,
                content,
            } => writer.stream(path, executable, size, content),
        }?)
    }
}

/// Is given each member of an archive, with its path.
type Visitor<'a> = dyn FnMut(BString, Member) -> Result<()> + 'a;

fn unreadable(why: io::Error) -> Error {
    Error::input(why)
}

fn decompress<'a>(
    source: impl Read + 'a,
    compression: Compression,
) -> io::Result<Box<dyn Read + 'a>> {
    let source = BufReader::with_capacity(1 << 20, source);
    Ok(match compression {
        Compression::None => Box::new(source),
        Compression::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(source)),
        Compression::Xz => Box::new(liblzma::bufread::XzDecoder::new_multi_decoder(source)),
        Compression::Zstd => {
            let mut decoder = zstd::Decoder::with_buffer(source)?;
            decoder.window_log_max(30)?;
            Box::new(decoder)
        }
    })
}

pub(crate) fn read_tar(
    source: impl Read,
    compression: Compression,
    visit: &mut Visitor,
) -> Result<()> {
    let mut decoded = decompress(source, compression).map_err(unreadable)?;
    for stored in tar::Archive::new(&mut decoded)
        .entries()
        .map_err(unreadable)?
    {
        let mut stored = stored.map_err(unreadable)?;
        let path = member_path(&stored.path_bytes()).map_err(unreadable)?;
        if path.is_empty() {
            continue;
        }
        let target = BString::from(&*stored.link_name_bytes().unwrap_or_default());
        let member = match stored.header().entry_type() {
            tar::EntryType::Directory => Member::Folder,
            tar::EntryType::Symlink => Member::Symlink(target),
            tar::EntryType::Link => Member::HardLink(member_path(&target).map_err(unreadable)?),
            _ if path.contains_str("GNUSparseFile.") => {
                return Err(Error::input(
                    "it has sparse members in PAX form; make it without --sparse",
                ));
            }
            tar::EntryType::Regular | tar::EntryType::Continuous | tar::EntryType::GNUSparse => {
                Member::File {
                    executable: stored.header().mode().map_err(unreadable)? & EXECUTE_BITS != 0,
                    size: stored.size(),
                    content: &mut stored,
                }
            }
            _ => continue,
        };
        visit(path, member)?;
    }
    // Only reading to the end shows that a download was not cut short, and checks its checksum.
    let trailing_bytes = io::copy(&mut decoded, &mut io::sink()).map_err(unreadable)?;
    if trailing_bytes == 0 && compression == Compression::None {
        return Err(Error::input(
            "it ends without its closing blocks, so has been cut short",
        ));
    }
    Ok(())
}

fn read_zip(file: impl Read + Seek, visit: &mut Visitor) -> Result<()> {
    let mut archive = zip::ZipArchive::new(BufReader::new(file)).map_err(Error::input)?;
    for index in 0..archive.len() {
        let mut stored = archive.by_index(index).map_err(Error::input)?;
        let path = member_path(stored.name_raw()).map_err(unreadable)?;
        if path.is_empty() {
            continue;
        }
        let member = if stored.is_dir() {
            Member::Folder
        } else if stored.is_symlink() {
            let mut target = Vec::new();
            stored
                .by_ref()
                .take(MAX_LINK_TARGET)
                .read_to_end(&mut target)
                .map_err(unreadable)?;
            Member::Symlink(target.into())
        } else {
            Member::File {
                executable: stored
                    .unix_mode()
                    .is_some_and(|mode| mode & EXECUTE_BITS != 0),
                size: stored.size(),
                content: &mut stored,
            }
        };
        visit(path, member)?;
        // The checksum is checked at the member's end.
        io::copy(&mut stored, &mut io::sink()).map_err(unreadable)?;
    }
    Ok(())
}

impl Archive {
    /// Returns `None` unless the name ends as an archive's does.
    pub fn at(location: &str) -> Option<Self> {
        let path = if is_url(location) {
            location.split(['?', '#']).next()?
        } else {
            location
        };
        let name = path.rsplit('/').next()?;
        for (ending, format) in ENDINGS {
            if let Some(stem) = name.strip_suffix(ending) {
                return Some(Self {
                    location: location.into(),
                    stem: stem.into(),
                    format,
                });
            }
        }
        None
    }

    /// Visits every member, in order. A zip cannot be streamed, so it is downloaded to `scratch`.
    pub fn read(&self, scratch: &Path, visit: &mut Visitor) -> Result<()> {
        let read = if is_url(&self.location) {
            let mut download = remote::download(&self.location)?;
            match self.format {
                Format::Tar(compression) => read_tar(download, compression, visit),
                Format::Zip => {
                    let mut file = tempfile::tempfile_in(scratch).map_err(unreadable)?;
                    io::copy(&mut download, &mut file)
                        .map_err(unreadable)
                        .and_then(|_| read_zip(file, visit))
                }
            }
        } else {
            self.read_file(visit)
        };
        // A URL may hold a signature, so only the name is shown.
        read.map_err(|error| error.within(format_args!("the archive {}", self.stem)))
    }

    fn read_file(&self, visit: &mut Visitor) -> Result<()> {
        let file = File::open(&self.location).map_err(unreadable)?;
        match self.format {
            Format::Tar(compression) => read_tar(file, compression, visit),
            Format::Zip => read_zip(file, visit),
        }
    }
}
