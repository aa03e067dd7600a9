//! Watches a process's GPUs while it runs. That takes a thread of its own, since a driver can hang.

use std::{
    io,
    path::PathBuf,
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use crossbeam_channel::{RecvTimeoutError, Sender, bounded};
use rockrun_host::{Device, GpuUsage};
use rockrun_record::{Consumption, MemorySample};

const INTERVAL: Duration = Duration::from_millis(50);

/// A GPU counts as full when this percentage of its memory is in use.
const FULL: u64 = 95;

/// The GPUs of one process.
pub(crate) struct Gauges {
    pub root: PathBuf,
    pub devices: Vec<Device>,
    /// No other test uses them meanwhile, so all that changes there is its doing.
    pub is_alone: bool,
}

pub(super) struct Meter {
    readings: Arc<Mutex<Readings>>,
    /// Dropping it ends the thread.
    _running: Sender<()>,
}

#[derive(Default)]
struct Readings {
    ended_cases: u32,
    consumption: Consumption,
    total_load: u64,
    load_count: u64,
}

impl Meter {
    /// Watches the processes that descend from `ancestor`.
    pub fn start(gauges: Gauges, ancestor: u32) -> io::Result<Self> {
        let readings = Arc::<Mutex<Readings>>::default();
        let (running, stopped) = bounded(0);
        if !gauges.devices.is_empty() {
            let readings = readings.clone();
            thread::Builder::new().spawn(move || {
                let mut least_used = vec![u64::MAX; gauges.devices.len()];
                loop {
                    for (device, least) in gauges.devices.iter().zip(&mut least_used) {
                        let usage = device.usage(&gauges.root, ancestor);
                        readings.lock().unwrap().add(
                            usage,
                            device.gpu.memory,
                            gauges.is_alone,
                            least,
                        );
                    }
                    if stopped.recv_timeout(INTERVAL) != Err(RecvTimeoutError::Timeout) {
                        break;
                    }
                }
            })?;
        }
        Ok(Self {
            readings,
            _running: running,
        })
    }

    pub fn note_ended_cases(&self, count: usize) {
        self.readings.lock().unwrap().ended_cases += count as u32;
    }

    pub fn finish(self, cpu_time: Duration, host_memory: u64) -> Consumption {
        let readings = self.readings.lock().unwrap();
        Consumption {
            cpu_time,
            host_memory,
            gpu_load: readings
                .total_load
                .checked_div(readings.load_count)
                .map(|mean| mean as u32),
            ..readings.consumption.clone()
        }
    }
}

impl Readings {
    /// `least_used` is the least memory that has been seen in use on that GPU, which is others'.
    fn add(&mut self, usage: GpuUsage, total_memory: u64, is_alone: bool, least_used: &mut u64) {
        let mut bytes = usage.own_memory;
        if let Some(used) = usage.used_memory {
            *least_used = used.min(*least_used);
            self.consumption.gpu_was_full |= total_memory > 0 && used >= total_memory / 100 * FULL;
            if is_alone {
                bytes = bytes.or(Some(used - *least_used));
            }
        }
        if let Some(bytes) = bytes {
            self.consumption.add_sample(MemorySample {
                order: self.ended_cases,
                bytes,
            });
        }

        if is_alone && let Some(load) = usage.load {
            self.total_load += u64::from(load);
            self.load_count += 1;
        }
    }
}
