//! Makes a test's paths mean the same on another machine.

use std::{cmp::Reverse, path::Path};

use crate::{Alias, EnvOp, Suite, layers::Layers, replace_path, suite::under_root};

/// The moves, ordered so that a folder comes before any that contains it.
pub(super) struct Relocation(Vec<Move>);

/// From a folder on this machine to the path by which tests know it.
struct Move {
    from: String,
    to: String,
}

impl Relocation {
    /// Build trees stay at their `aliases`. Every other folder is reached through the tree's root.
    pub fn new(layers: &Layers, aliases: &[Alias]) -> Self {
        let mut moves = Vec::new();
        for layer in &layers.layers {
            if let Some(folder) = &layer.folder {
                moves.extend(moves_within(folder, &layer.at, aliases));
            }
        }
        if let Some(checkout) = &layers.checkout {
            moves.extend(moves_within(checkout, "", aliases));
        }
        moves.sort_by_key(|each| Reverse(each.from.len()));
        moves.dedup_by(|later, earlier| later.from == earlier.from);
        Self(moves)
    }

    pub fn apply(&self, text: &str) -> String {
        let mut moved = text.to_owned();
        for Move { from, to } in &self.0 {
            if from != to && text.contains(from) {
                moved = replace_path(&moved, from, to);
            }
        }
        moved
    }

    /// Rewrites every text of a suite that may hold a path.
    pub fn apply_to_suite(&self, suite: &mut Suite) {
        let values = suite
            .env
            .iter_mut()
            .filter_map(|change| match &mut change.op {
                EnvOp::Set(value) | EnvOp::Append { value, .. } | EnvOp::Prepend { value, .. } => {
                    Some(value)
                }
                EnvOp::Unset => None,
            });
        let texts = suite
            .command
            .iter_mut()
            .chain([&mut suite.cwd])
            .chain(values)
            .chain(&mut suite.judge.required_files)
            .chain(&mut suite.schedule.resource_file);
        for text in texts {
            if text.contains('/') {
                *text = self.apply(text);
            }
        }
    }
}

/// The moves for a folder on this machine that lies at `at` in the tree.
fn moves_within(folder: &Path, at: &str, aliases: &[Alias]) -> Vec<Move> {
    let mut moves = Vec::new();
    for alias in aliases {
        if let Ok(below) = Path::new(&alias.inside).strip_prefix(at) {
            let from = folder
                .join(below)
                .to_string_lossy()
                .trim_end_matches('/')
                .to_owned();
            moves.push(Move {
                from,
                to: alias.outside.clone(),
            });
        }
    }
    moves.push(Move {
        from: folder.to_string_lossy().into_owned(),
        to: under_root(at),
    });
    moves
}
