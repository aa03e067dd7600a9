//! A base from an OCI image: its layers, applied in order with their whiteouts.

use std::{fs::File, io::Seek};

use bstr::{BString, ByteSlice};
use foldhash::HashSet;
use rockrun_registry::{IoResultExt, Progress, Store, TreeWriter, remote::Image};

use crate::{
    Base, Result,
    archive::{Compression, Member, read_tar},
    tree_path::{file_name, join, parent},
};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";

pub(crate) fn store_image(store: &Store, progress: &dyn Progress, image: Image) -> Result<Base> {
    let (tree, _) = store.write_tree(None, progress, |writer| -> Result<()> {
        for layer in &image.layers {
            let mut file =
                tempfile::tempfile_in(store.private("tmp")?).doing(|| "download a layer")?;
            image.download(layer, &file)?;
            file.rewind().doing(|| "download a layer")?;
            apply_layer(writer, file, compression(&layer.media_type))
                .map_err(|error| error.within(format_args!("the layer {}", layer.digest)))?;
        }
        Ok(())
    })?;
    let assignments = image.env.iter().filter_map(|line| line.split_once('='));
    let env = assignments
        .map(|(name, value)| (name.into(), value.into()))
        .collect();
    Ok(Base::Image {
        tree,
        origin: image.pinned,
        env,
    })
}

fn compression(media_type: &str) -> Compression {
    match media_type.rsplit(['+', '.']).next() {
        Some("gzip") => Compression::Gzip,
        Some("zstd") => Compression::Zstd,
        _ => Compression::None,
    }
}

fn apply_layer(writer: &mut TreeWriter, file: File, compression: Compression) -> Result<()> {
    let mut changes = LayerChanges::default();
    read_tar(file, compression, &mut |path, member| {
        let name = file_name(&path);
        if name == OPAQUE {
            changes.emptied.insert(parent(&path).into());
        } else if let Some(hidden) = name.strip_prefix(WHITEOUT) {
            changes.removed.insert(join(parent(&path), hidden));
        } else {
            // A file or link that replaces a folder also replaces what was in the folder.
            if !matches!(member, Member::Folder) {
                changes.emptied.insert(path.clone());
            }
            changes.added.insert(path.clone());
            member.write(writer, path, |_| None)?;
        }
        Ok(())
    })?;
    writer.remove(|path| changes.hides(path));
    Ok(())
}

/// What one layer does to the paths of earlier ones.
#[derive(Default)]
struct LayerChanges {
    added: HashSet<BString>,
    removed: HashSet<BString>,
    /// Folders that lose their earlier contents.
    emptied: HashSet<BString>,
}

impl LayerChanges {
    /// A whiteout hides only what earlier layers put there, wherever in this one it comes.
    fn hides(&self, path: &[u8]) -> bool {
        if self.added.contains(path.as_bstr()) {
            return false;
        }
        let mut folders = [0]
            .into_iter()
            .chain(path.find_iter("/"))
            .map(|end| path[..end].as_bstr());
        self.removed.contains(path.as_bstr())
            || folders.any(|folder| self.removed.contains(folder) || self.emptied.contains(folder))
    }
}
