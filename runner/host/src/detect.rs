//! Asks the drivers which GPUs there are.

use std::{fs::File, io, path::Path, sync::mpsc, thread, time::Duration};

use rockrun_sandbox::under;

use super::{Host, Obstacle, Surroundings, VENDORS};

/// A driver that takes longer than this to answer has hung.
const DRIVER_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) fn open_node(root: &Path, node: &Path) -> io::Result<File> {
    File::options()
        .read(true)
        .write(true)
        .open(under(root, node))
}

/// Runs `work`, giving up on it if it blocks in a driver. The error completes "the driver …".
pub(super) fn with_timeout<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, String> {
    let (sender, receiver) = mpsc::channel();
    let started = thread::Builder::new().spawn(move || sender.send(work()));
    started.map_err(|why| format!("cannot be asked, for lack of a thread: {why}"))?;
    receiver
        .recv_timeout(DRIVER_TIMEOUT)
        .map_err(|_| "does not answer".into())
}

impl Host {
    pub fn detect(surroundings: &Surroundings) -> Self {
        let mut host = Self::without_gpus(&surroundings.root);
        for vendor in VENDORS {
            let surroundings = surroundings.clone();
            let mut next = host.clone();
            let find = move || {
                vendor.find(&surroundings, &mut next);
                next
            };
            match with_timeout(find) {
                Ok(next) => host = next,
                Err(why) => host.obstruct(
                    format!("a GPU driver {why}"),
                    "look in the kernel's log; the machine may need a reset",
                ),
            }
        }
        host
    }

    pub(super) fn obstruct(&mut self, problem: impl Into<String>, fix: impl Into<String>) {
        self.obstacles.push(Obstacle {
            problem: problem.into(),
            fix: fix.into(),
        });
    }

    /// Opens a node, as only that shows what a device cgroup allows.
    pub(super) fn can_open(&mut self, node: &Path) -> bool {
        let Err(cause) = open_node(&self.root, node) else {
            return true;
        };
        let fix = match cause.raw_os_error() {
            Some(libc::EACCES) => "join the group that owns it, usually `render` or `video`",
            Some(libc::ENOENT) => "load the driver, or pass the device into this container",
            _ => "none is needed if it belongs to another job",
        };
        self.obstruct(format!("cannot open {}: {cause}", node.display()), fix);
        false
    }

    /// Keeps the devices that `variable` lists, in its order. As in the runtimes, a word that names
    /// no device ends the list.
    pub(super) fn allocate<T: Clone>(
        &mut self,
        devices: Vec<T>,
        variable: &str,
        list: &str,
        named: impl Fn(&str) -> Option<usize>,
    ) -> Vec<T> {
        let mut chosen = Vec::new();
        for word in list.split(',').map(str::trim) {
            match word.parse().ok().or_else(|| named(word)) {
                Some(at) if at < devices.len() && !chosen.contains(&at) => chosen.push(at),
                _ => break,
            }
        }
        if chosen.len() < devices.len() {
            let problem = format!(
                "{variable}={list} leaves out {} of {} GPUs",
                devices.len() - chosen.len(),
                devices.len()
            );
            self.obstruct(problem, "none is needed if that is the allocation");
        }
        chosen.into_iter().map(|at| devices[at].clone()).collect()
    }
}
