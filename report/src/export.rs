//! Copies out the files that tests left in `ROCKRUN_OUTPUT`.

use std::path::Path;

use bstr::ByteSlice;
use cap_std::{ambient_authority, fs::Dir};
use rockrun_record::{ProcessId, Record};
use rockrun_registry::{Fetcher, IoResultExt, Result};

/// Writes each file as `SUITE/PROCESS/NAME` under `folder`, and says how many there were.
pub fn export(fetcher: &Fetcher, record: &Record, folder: &Path) -> Result<usize> {
    let writing = || format!("write in {}", folder.display());
    Dir::create_ambient_dir_all(folder, ambient_authority()).doing(writing)?;
    let root = Dir::open_ambient_dir(folder, ambient_authority()).doing(writing)?;
    let mut fetched = Vec::new();
    for (digest, tree) in record.parts.iter().filter_map(|part| part.files.as_ref()) {
        fetched.push(
            fetcher.files(
                *digest,
                tree.under(b"output")
                    .iter()
                    .filter_map(|entry| entry.file()),
            )?,
        );
    }
    let mut count = 0;
    for (number, process) in ProcessId::enumerate(&record.processes) {
        let suite = folder_name(&record.plan.suites[process.start.suite].name);
        for file in record.kept_files(number) {
            let path = Path::new(&suite)
                .join(number.to_string())
                .join(file.name.to_path_lossy());
            let mut source = fetched[process.part].open((file.digest, file.size))?;
            let mut copy = || {
                root.create_dir_all(path.parent().unwrap_or(&path))?;
                std::io::copy(&mut source, &mut root.create(&path)?.into_std())
            };
            copy().doing(writing)?;
            count += 1;
        }
    }
    Ok(count)
}

/// A suite's name as one short path component that is not hidden.
fn folder_name(suite: &str) -> String {
    let safe = |c: char| {
        if c.is_alphanumeric() || "-.".contains(c) {
            c
        } else {
            '_'
        }
    };
    suite
        .trim_start_matches('.')
        .chars()
        .take(60)
        .map(safe)
        .collect()
}
