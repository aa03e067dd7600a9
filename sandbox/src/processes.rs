//! Finds this process's relatives in `/proc`.

use std::fs;

use bstr::ByteSlice;
use rustix::process::{Pid, getpid};

/// The numbered entries of a folder of `/proc`, in order.
fn ids_in(folder: &str) -> Vec<Pid> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut ids: Vec<i32> = entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect();
    ids.sort_unstable();
    ids.into_iter().filter_map(Pid::from_raw).collect()
}

/// The first thread comes first.
pub(crate) fn threads_of(process: Pid) -> Vec<Pid> {
    let mut threads = ids_in(&format!("/proc/{process}/task"));
    threads.sort_by_key(|thread| *thread != process);
    threads
}

pub(crate) fn process_of(thread: Pid) -> Option<Pid> {
    let status = fs::read(format!("/proc/{thread}/status")).ok()?;
    let id = status
        .lines()
        .find_map(|line| line.strip_prefix(b"Tgid:"))?;
    Pid::from_raw(id.trim_ascii().to_str().ok()?.parse().ok()?)
}

fn parent_of(process: Pid) -> Option<Pid> {
    let stat = fs::read(format!("/proc/{process}/stat")).ok()?;
    let (_name, rest) = stat.rsplit_once_str(") ")?;
    Pid::from_raw(rest.split_str(" ").nth(1)?.to_str().ok()?.parse().ok()?)
}

/// This process's children, zombies included.
pub(crate) fn children() -> Vec<Pid> {
    let own = Some(getpid());
    ids_in("/proc")
        .into_iter()
        .filter(|&process| parent_of(process) == own)
        .collect()
}

/// All that descend from this process. Each comes after its parent.
pub(crate) fn descendants() -> Vec<Pid> {
    let all: Vec<(Pid, Option<Pid>)> = ids_in("/proc")
        .into_iter()
        .map(|process| (process, parent_of(process)))
        .collect();
    let mut found = vec![getpid()];
    let mut next = 0;
    // Ids that are used again while `/proc` is read could form a loop.
    while next < found.len() && found.len() <= all.len() {
        let parent = Some(found[next]);
        found.extend(
            all.iter()
                .filter(|(_, own)| *own == parent)
                .map(|(child, _)| *child),
        );
        next += 1;
    }
    found.split_off(1)
}
