//! Waits for a driver that is resetting a GPU, and checks whether a GPU still works.

use std::{
    path::Path,
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use super::{
    Device, DeviceId, Host,
    detect::{open_node, with_timeout},
};

/// A shared node that stays shut for longer than this is not waiting for a reset to end.
const OUTAGE_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Since when the node that all GPUs share has not opened. Processes have this in common, so a
/// driver that never comes back is waited for once, and not once for each of them.
#[derive(Clone, Default)]
pub(super) struct Outage(Arc<Mutex<Option<Instant>>>);

impl Outage {
    /// Tries `open` until it works, the outage has lasted for `timeout`, or the run is ending.
    fn wait(
        &self,
        timeout: Duration,
        open: &dyn Fn() -> Result<(), String>,
        should_stop: &dyn Fn() -> bool,
    ) -> Result<(), Shut> {
        loop {
            let Err(why) = open() else {
                *self.0.lock().unwrap() = None;
                return Ok(());
            };
            let since = *self.0.lock().unwrap().get_or_insert_with(Instant::now);
            if since.elapsed() >= timeout {
                return Err(Shut::ForGood(why));
            }
            if should_stop() {
                return Err(Shut::SoFar);
            }
            thread::sleep(POLL_INTERVAL);
        }
    }
}

/// How a wait ended with the node still shut.
#[derive(Debug, PartialEq)]
enum Shut {
    ForGood(String),
    SoFar,
}

/// Runs a check that may block in a driver.
fn ask_driver(check: impl FnOnce() -> Result<(), String> + Send + 'static) -> Result<(), String> {
    with_timeout(check).unwrap_or_else(|why| Err(format!("its driver {why}")))
}

fn check_node(root: &Path, node: &Path) -> Result<(), String> {
    match open_node(root, node) {
        Ok(_) => Ok(()),
        Err(why) => Err(format!("cannot open {}: {why}", node.display())),
    }
}

impl Host {
    /// Holds back a process that is to use these GPUs while their driver resets any GPU, since it
    /// would find none. If the driver does not come back, the check after that process says so.
    pub fn wait_for_driver(&self, ids: &[DeviceId], should_stop: &dyn Fn() -> bool) {
        if let Some(&id) = ids.first() {
            let _ = self.wait_for_shared_node(&self.devices[id], should_stop);
        }
    }

    /// Why the device is no longer fit for tests, if it is not.
    pub fn fault(&self, device: &Device, should_stop: &dyn Fn() -> bool) -> Option<String> {
        match self.wait_for_shared_node(device, should_stop) {
            Ok(()) => {}
            Err(Shut::ForGood(why)) => return Some(why),
            Err(Shut::SoFar) => return None,
        }
        let root = self.root.clone();
        let device = device.clone();
        let check = move || {
            // The next reset may have shut the shared node again, which says nothing of this GPU.
            let shared = device.vendor.node_shut_by_resets();
            for node in &device.nodes {
                if Some(node.as_path()) != shared {
                    check_node(&root, node)?;
                }
            }
            match device.vendor.fault(&root, &device) {
                Some(why) => Err(why),
                None => Ok(()),
            }
        };
        ask_driver(check).err()
    }

    fn wait_for_shared_node(
        &self,
        device: &Device,
        should_stop: &dyn Fn() -> bool,
    ) -> Result<(), Shut> {
        let Some(node) = device.vendor.node_shut_by_resets() else {
            return Ok(());
        };
        let open = || {
            let root = self.root.clone();
            ask_driver(move || check_node(&root, node))
        };
        self.outage.wait(OUTAGE_TIMEOUT, &open, should_stop)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    const TIMEOUT: Duration = Duration::from_millis(300);

    #[test]
    fn a_driver_that_stays_away_is_waited_for_once() {
        let outage = Outage::default();
        let tries = Cell::new(0);
        let shut = || {
            tries.set(tries.get() + 1);
            Err("shut".to_owned())
        };
        let for_good = Err(Shut::ForGood("shut".into()));

        let began = Instant::now();
        assert_eq!(outage.wait(TIMEOUT, &shut, &|| false), for_good);
        assert!(began.elapsed() >= TIMEOUT);

        tries.set(0);
        assert_eq!(outage.wait(TIMEOUT, &shut, &|| false), for_good);
        assert_eq!(tries.get(), 1);

        // Once it has been back, the next outage gets the whole time again.
        assert_eq!(outage.wait(TIMEOUT, &|| Ok(()), &|| false), Ok(()));
        let began = Instant::now();
        assert_eq!(outage.wait(TIMEOUT, &shut, &|| false), for_good);
        assert!(began.elapsed() >= TIMEOUT);
    }

    #[test]
    fn a_run_that_is_ending_does_not_wait() {
        let shut = || Err("shut".to_owned());
        assert_eq!(
            Outage::default().wait(OUTAGE_TIMEOUT, &shut, &|| true),
            Err(Shut::SoFar)
        );
    }
}
