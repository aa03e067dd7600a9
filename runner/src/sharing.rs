//! What each case took of a GPU before, and how many such cases can therefore share one.

use std::time::Duration;

use foldhash::HashMap;
use rockrun_bundler::Bundle;
use rockrun_record::{CONTEXT_TIME, CaseId, End, Plan, Record, Status};
use rockrun_registry::{Digest, Store, positional::NoteFormat};
use serde::{Deserialize, Serialize};

use crate::{Result, timings::case_key};

const FORMAT: NoteFormat = NoteFormat {
    kind: *b"gpus",
    version: 1,
};

/// Cases that share take at most one part in this many of the memory that there is.
const MARGIN: u64 = 2;

/// Short work gets fewer, since a driver sets up their contexts in turn.
const MAX_SHARERS: u32 = 16;

/// The numbers of sharers that are used. They are few, since each one costs a suite some processes.
const STEPS: [u32; 5] = [1, 2, 4, 8, MAX_SHARERS];

/// What the loads of a GPU's sharers may add up to, in percent. Twice the load that would just keep
/// it at work leaves it few gaps.
const TARGET_LOAD: u32 = 200;

/// Cases that keep a GPU at work for more than this percentage of their time gain nothing by sharing it.
const SATURATED: u32 = 70;

/// A case is forgotten once it has not run for this many days.
const MAX_AGE: u32 = 60;

/// For all bundles of one name, by the key of each case.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Demands(HashMap<u64, Demand>);

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Demand {
    gpu_megabytes: u32,
    host_megabytes: u32,
    /// These two are its process's, from when that last had the GPU to itself.
    gpu_load: u32,
    cores: u32,
    milliseconds: u32,
    pub skips: bool,
    /// When it last ran, in days since 1970.
    day: u32,
}

/// What there is for the processes of one GPU. Memory is in bytes.
#[derive(Clone, Copy)]
pub(crate) struct Room {
    pub gpu_memory: u64,
    pub host_memory: u64,
    pub cores: u32,
}

fn megabytes(bytes: u64) -> u32 {
    bytes.div_ceil(1 << 20) as u32
}

fn note(bundle: &Bundle) -> String {
    format!("timings/{}-gpu", Digest::of(bundle.name.as_bytes()))
}

fn key_of(plan: &Plan, case: CaseId) -> u64 {
    case_key(&plan.suite(case).name, plan.name(case))
}

impl Demand {
    pub fn uses_gpu(&self) -> bool {
        self.gpu_megabytes > 0
    }

    /// How many such cases are to run on a GPU at once, when each may take `timeout`.
    pub fn sharers(&self, room: Room, timeout: Duration) -> u32 {
        if self.gpu_load > SATURATED || room.gpu_memory == 0 {
            return 1;
        }
        let fitting = |bytes: u64, each: u32| (bytes >> 20) / MARGIN / u64::from(each.max(1));
        let time = Duration::from_millis(self.milliseconds.into()) + CONTEXT_TIME;
        let mut limits = vec![
            fitting(room.gpu_memory, self.gpu_megabytes),
            fitting(room.host_memory, self.host_megabytes),
            u64::from(room.cores / self.cores.max(1)),
            // At worst it takes as many times longer as there are sharers.
            timeout.div_duration_f64(time) as u64 / MARGIN,
        ];
        if self.uses_gpu() {
            let filling = TARGET_LOAD / self.gpu_load.max(1);
            limits.push(filling.min(MAX_SHARERS).into());
        }
        let most = limits.into_iter().min().unwrap_or(1);
        // Where only the cores are short, all of them are used.
        if most == u64::from(room.cores) {
            return room.cores.max(1);
        }
        STEPS
            .into_iter()
            .rfind(|&step| u64::from(step) <= most)
            .unwrap_or(1)
    }

    /// `None` if nothing is known of the case yet, and this process tells too little.
    fn after(known: Option<&Self>, end: &End, gpu_memory: Option<u64>) -> Option<Self> {
        let consumption = end.consumption.as_ref()?;
        let mut demand = match (consumption.gpu_load, gpu_memory) {
            (Some(gpu_load), Some(_)) => Self {
                gpu_load,
                cores: consumption.cpu_time.div_duration_f64(end.duration).round() as u32,
                ..Self::default()
            },
            _ => *known?,
        };
        if let Some(bytes) = gpu_memory {
            demand.gpu_megabytes = megabytes(bytes);
        }
        demand.host_megabytes = megabytes(consumption.host_memory);
        Some(demand)
    }
}

impl Demands {
    pub fn load(store: &Store, bundle: &Bundle) -> Self {
        store.read_note(&note(bundle), FORMAT).unwrap_or_default()
    }

    pub fn of(&self, plan: &Plan, case: CaseId) -> Option<&Demand> {
        if self.0.is_empty() {
            return None;
        }
        self.0.get(&key_of(plan, case))
    }

    pub fn learn(&mut self, record: &Record) {
        let day = (rockrun_registry::now() / 86_400) as u32;
        for case in record.cases() {
            let Some(attempt) = case.attempts.iter().rfind(|attempt| !attempt.void) else {
                continue;
            };
            let process = record.process(attempt.process);
            let is_inside = record.plan.cases[case.id].flags.is_left_to_a_command();
            let Some(end) = process
                .end
                .as_ref()
                .filter(|_| !process.start.devices.is_empty() && !is_inside)
            else {
                continue;
            };
            let key = key_of(&record.plan, case.id);
            let gpu_memory = match process.consumption() {
                Some(taken) if process.start.cases.len() == 1 => taken.peak_gpu_memory(),
                Some(taken) => taken.gpu_memory_of(attempt.order),
                None => continue,
            };
            match Demand::after(self.0.get(&key), end, gpu_memory) {
                // One that fails would run twice each time, and may disturb its company.
                Some(demand) if !case.is_notable() => {
                    let milliseconds = attempt.microseconds.div_ceil(1000) as u32;
                    self.0.insert(
                        key,
                        Demand {
                            milliseconds,
                            skips: case.status == Status::Skipped,
                            day,
                            ..demand
                        },
                    )
                }
                _ => self.0.remove(&key),
            };
        }
        self.0.retain(|_, demand| demand.day + MAX_AGE >= day);
    }

    pub fn save(&self, store: &Store, bundle: &Bundle) -> Result<()> {
        Ok(store.write_note(&note(bundle), FORMAT, self)?)
    }
}

#[test]
fn cases_share_only_where_they_fit_and_gain() {
    let room = Room {
        gpu_memory: 80 << 30,
        host_memory: 128 << 30,
        cores: 16,
    };
    let light = Demand {
        gpu_megabytes: 600,
        host_megabytes: 300,
        gpu_load: 10,
        cores: 1,
        milliseconds: 100,
        ..Demand::default()
    };
    let table = [
        (light, 16),
        (
            Demand {
                gpu_load: 20,
                ..light
            },
            8,
        ),
        (
            Demand {
                gpu_megabytes: 0,
                ..light
            },
            16,
        ),
        (
            Demand {
                gpu_megabytes: 9 << 10,
                ..light
            },
            4,
        ),
        (
            Demand {
                gpu_megabytes: 21 << 10,
                ..light
            },
            1,
        ),
        (
            Demand {
                host_megabytes: 30 << 10,
                ..light
            },
            2,
        ),
        (
            Demand {
                gpu_load: 45,
                ..light
            },
            4,
        ),
        (
            Demand {
                gpu_load: 90,
                ..light
            },
            1,
        ),
        (Demand { cores: 12, ..light }, 1),
        (
            Demand {
                milliseconds: 200_000,
                ..light
            },
            1,
        ),
    ];
    for (demand, sharers) in table {
        assert_eq!(
            demand.sharers(room, Duration::from_secs(600)),
            sharers,
            "{demand:?}"
        );
    }
    assert_eq!(light.sharers(room, Duration::from_secs(3)), 4);
}
