//! How much of the host's memory tests may take.

use std::{fs, path::Path};

use super::sysfs::attribute;

/// The bytes that are available now, within the limits of this process's cgroups.
pub fn available_memory() -> u64 {
    available_under(Path::new("/"))
}

fn available_under(root: &Path) -> u64 {
    let info = fs::read_to_string(root.join("proc/meminfo")).unwrap_or_default();
    let kilobytes = info.lines().find_map(|line| {
        line.strip_prefix("MemAvailable:")?
            .split_whitespace()
            .next()?
            .parse::<u64>()
            .ok()
    });
    let mut least = kilobytes.map_or(u64::MAX, |number| number << 10);
    for line in attribute(root.join("proc/self/cgroup")).lines() {
        let (mount, file, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("sys/fs/cgroup", "memory.max", group),
            [_, "memory", group] => ("sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            _ => continue,
        };
        for folder in Path::new(group.trim_start_matches('/')).ancestors() {
            if let Ok(limit) = attribute(root.join(mount).join(folder).join(file)).parse() {
                least = least.min(limit);
            }
        }
    }
    least
}

#[test]
fn the_tightest_cgroup_counts() {
    let root = tempfile::tempdir().unwrap();
    let write = |path: &str, text: &str| {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
        available_under(root.path())
    };
    assert_eq!(
        write(
            "proc/meminfo",
            "MemTotal: 9000 kB\nMemAvailable:   8000 kB\n"
        ),
        8000 << 10
    );
    write("proc/self/cgroup", "4:memory:/old\n0::/job/step\n");
    assert_eq!(
        write("sys/fs/cgroup/job/step/memory.max", "max\n"),
        8000 << 10
    );
    assert_eq!(write("sys/fs/cgroup/job/memory.max", "5000\n"), 5000);
    assert_eq!(
        write("sys/fs/cgroup/memory/old/memory.limit_in_bytes", "300\n"),
        300
    );
}
