//! A base from an OCI image: its layers, applied in order with their whiteouts.

use std::io::{Seek, SeekFrom};

use bstr::{BString, ByteSlice};
use foldhash::HashSet;
use rockrun_registry::{IoResultExt, remote::Image};

use crate::{
    Base, Error, Packer, Result,
    archive::{Compression, Member, read_tar},
    artifact::{file_name, join, parent},
};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";

impl Packer<'_> {
    pub(crate) fn image(&self, reference: &str) -> Result<Base> {
        let image = Image::open(reference, self.access)?;
        let (tree, _) = self.store.write_tree(None, self.progress, |writer| {
            for layer in &image.layers {
                let mut file = tempfile::tempfile_in(self.store.private("tmp")?).doing(|| "download a layer")?;
                image.download(layer, &file)?;
                file.seek(SeekFrom::Start(0)).doing(|| "download a layer")?;
                let compression = match layer.media_type.rsplit(['+', '.']).next() {
                    Some("gzip") => Compression::Gzip,
                    Some("zstd") => Compression::Zstd,
                    _ => Compression::None,
                };
                // A whiteout hides only what earlier layers put there, wherever in this one it comes.
                let (mut own, mut removed, mut emptied) =
                    (HashSet::<BString>::default(), HashSet::default(), HashSet::default());
                let read = read_tar(file, compression, &mut |path, member| {
                    match file_name(&path).strip_prefix(WHITEOUT) {
                        _ if file_name(&path) == OPAQUE => emptied.extend([BString::from(parent(&path))]),
                        Some(name) => removed.extend([join(parent(&path), name)]),
                        None => {
                            emptied.extend((!matches!(member, Member::Folder)).then(|| path.clone()));
                            own.insert(path.clone());
                            member.write(writer, path, |_| None)?;
                        }
                    }
                    Ok(())
                });
                read.map_err(|error: Error| error.within(format_args!("the layer {}", layer.digest)))?;
                writer.remove(|path| {
                    let mut folders = [0].into_iter().chain(path.find_iter("/")).map(|end| path[..end].as_bstr());
                    !own.contains(path.as_bstr())
                        && (removed.contains(path.as_bstr())
                            || folders.any(|folder| removed.contains(folder) || emptied.contains(folder)))
                });
            }
            Result::<()>::Ok(())
        })?;
        let env =
            image.env.iter().filter_map(|line| line.split_once('=')).map(|(name, value)| (name.into(), value.into()));
        Ok(Base::Image { tree, origin: image.pinned, env: env.collect() })
    }
}
