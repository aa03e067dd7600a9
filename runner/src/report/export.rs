//! Copies out the files that tests left in `ROCKRUN_OUTPUT`.

use std::{fs::File, path::Path};

use bstr::ByteSlice;
use cap_std::{ambient_authority, fs::Dir};
use rockrun_registry::Context;

use crate::{Result, record::Record};

/// Writes each file as `SUITE/PROCESS/NAME` under `folder`, and says how many there were.
pub fn export(record: &Record, folder: &Path) -> Result<usize> {
    let writing = || format!("write in {}", folder.display());
    let root = Dir::create_ambient_dir_all(folder, ambient_authority())
        .and_then(|()| Dir::open_ambient_dir(folder, ambient_authority()));
    let (root, mut count) = (root.doing(writing)?, 0);
    for (process, number) in record.processes.iter().zip(0..) {
        let name = &record.plan.suites[process.start.suite as usize].name;
        let suite: String = name
            .trim_start_matches('.')
            .chars()
            .take(60)
            .map(|c| if c.is_alphanumeric() || "-.".contains(c) { c } else { '_' })
            .collect();
        for (name, _, source) in record.kept_files(number) {
            let path = Path::new(&suite).join(number.to_string()).join(name.to_path_lossy());
            let copy = || {
                root.create_dir_all(path.parent().unwrap_or(&path))?;
                std::io::copy(&mut File::open(&source)?, &mut root.create(&path)?.into_std())
            };
            copy().doing(writing)?;
            count += 1;
        }
    }
    Ok(count)
}
