//! What is free on the host: process slots, memory, GPUs, locks and CTest's resources.

use std::collections::{BTreeMap, BTreeSet};

use rockrun_host::DeviceId;

/// The load of a process that has a GPU to itself.
const WHOLE_GPU: u32 = 1 << 20;

/// With no resource file, a request for at least this many slots of a GPU is read as a percentage.
const MIN_PERCENTAGE: u32 = 10;

/// How much of each of its GPUs a process takes.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Sharing {
    /// This many of the slots that CTest's resources of this kind have.
    Slots(String, u32),
    /// This many such processes fit on one GPU.
    Among(u32),
    #[default]
    Alone,
}

/// What one process takes while it runs.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Needs {
    /// How many process slots it takes beyond the first.
    pub slots: u32,
    pub gpus: u32,
    /// It has the host to itself.
    pub serial: bool,
    pub sharing: Sharing,
    /// The bytes of host memory that it is known to take, where that could matter.
    pub memory: u64,
    pub locks: Vec<String>,
    /// Groups of a kind of resource and a number of its slots.
    pub resources: Vec<Vec<(String, u32)>>,
}

/// What one process was given.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Allocation {
    pub slot: u32,
    pub devices: Vec<DeviceId>,
    /// How much of each of them it takes.
    load: u32,
    /// How many other such processes could be on one of them at once.
    pub company: u32,
    /// For each resource that it asked for, in order: the id of the one that it got.
    pub resources: Vec<String>,
}

/// The free slots of each resource, by kind and id.
pub type Pool = BTreeMap<String, BTreeMap<String, u32>>;

#[derive(Debug)]
pub struct Capacity {
    jobs: u32,
    used: u32,
    /// In bytes.
    memory: u64,
    used_memory: u64,
    slots: BTreeSet<u32>,
    /// How much of each GPU is taken; `None` once it is retired.
    loads: Vec<Option<u32>>,
    locks: BTreeSet<String>,
    /// `None` until a test has described the resources; groups are not counted till then.
    pool: Option<Pool>,
    /// The slots that the smallest resource of each kind has in all.
    sizes: BTreeMap<String, u32>,
}

impl Needs {
    pub fn may_share_gpu(&self) -> bool {
        self.gpus > 0 && self.sharing != Sharing::Alone
    }
    /// Work on GPUs and work without are balanced apart.
    pub(super) fn class(&self) -> usize {
        usize::from(self.gpus > 0)
    }
}

/// Takes each request from the resource that has most room, the largest requests first.
fn allot(pool: &mut Pool, needs: &Needs) -> Option<Vec<String>> {
    let mut requests: Vec<(usize, &(String, u32))> =
        needs.resources.iter().flatten().enumerate().collect();
    let mut ids = vec![String::new(); requests.len()];
    requests.sort_by_key(|(_, (_, slots))| std::cmp::Reverse(*slots));
    for (at, (kind, slots)) in requests {
        let (id, free) = pool
            .get_mut(kind)?
            .iter_mut()
            .rev()
            .max_by_key(|(_, free)| **free)?;
        *free = free.checked_sub(*slots)?;
        ids[at] = id.clone();
    }
    Some(ids)
}

impl Capacity {
    pub fn new(jobs: u32, gpus: usize, memory: u64) -> Self {
        Self {
            jobs,
            used: 0,
            memory,
            used_memory: 0,
            slots: BTreeSet::new(),
            loads: vec![Some(0); gpus],
            locks: BTreeSet::new(),
            pool: None,
            sizes: BTreeMap::new(),
        }
    }

    pub fn set_pool(&mut self, pool: Pool) {
        let smallest = |(kind, resources): (&String, &BTreeMap<String, u32>)| {
            Some((kind.clone(), *resources.values().min()?))
        };
        self.sizes = pool.iter().filter_map(smallest).collect();
        self.pool = Some(pool);
    }

    fn slots_for(&self, needs: &Needs) -> u32 {
        if needs.serial {
            self.jobs
        } else {
            needs.slots.saturating_add(1).min(self.jobs)
        }
    }

    fn load_for(&self, needs: &Needs) -> u32 {
        let (part, whole) = match &needs.sharing {
            Sharing::Alone => (1, 1),
            Sharing::Among(count) => (1, *count),
            Sharing::Slots(kind, slots) => match self.sizes.get(kind) {
                Some(size) => (*slots, *size),
                None if *slots >= MIN_PERCENTAGE => (*slots, 100),
                None => (1, 1),
            },
        };
        (WHOLE_GPU / whole.max(1))
            .saturating_mul(part)
            .clamp(1, WHOLE_GPU)
    }

    fn places_on_a_gpu(&self, needs: &Needs) -> u32 {
        WHOLE_GPU / self.load_for(needs)
    }

    /// How many such processes could run on one GPU at once.
    pub fn sharers(&self, needs: &Needs) -> u32 {
        if needs.may_share_gpu() {
            self.places_on_a_gpu(needs).min(self.lanes(needs))
        } else {
            1
        }
    }

    pub fn usable_gpus(&self) -> u32 {
        self.loads.iter().flatten().count() as u32
    }

    /// How many such processes could run at once.
    pub fn lanes(&self, needs: &Needs) -> u32 {
        if !needs.locks.is_empty() {
            return 1;
        }
        let mut lanes = self.jobs / self.slots_for(needs);
        let gpu_places = self.usable_gpus() * self.places_on_a_gpu(needs);
        if let Some(fitting) = self.memory.checked_div(needs.memory) {
            lanes = fitting.min(lanes.into()) as u32;
        }
        if let Some(on_gpus) = gpu_places.checked_div(needs.gpus) {
            lanes = lanes.min(on_gpus);
        }
        lanes.max(1)
    }

    pub fn is_full(&self) -> bool {
        self.used >= self.jobs
    }

    /// The GPUs with room, the idlest first.
    fn open_devices(&self, needs: &Needs) -> Vec<DeviceId> {
        let has_room = |&id: &DeviceId| {
            self.loads[id].is_some_and(|load| load + self.load_for(needs) <= WHOLE_GPU)
        };
        let mut open: Vec<DeviceId> = DeviceId::all(self.loads.len()).filter(has_room).collect();
        open.sort_by_key(|&at| self.loads[at]);
        open
    }

    pub fn has_room_for(&self, needs: &Needs) -> bool {
        self.used + self.slots_for(needs) <= self.jobs
            && (needs.memory == 0
                || self.used_memory == 0
                || self.used_memory + needs.memory <= self.memory)
            && needs.locks.iter().all(|lock| !self.locks.contains(lock))
            && (needs.gpus == 0 || self.open_devices(needs).len() >= needs.gpus as usize)
            && (needs.resources.is_empty()
                || self
                    .pool
                    .clone()
                    .is_none_or(|mut pool| allot(&mut pool, needs).is_some()))
    }

    pub fn allocate(&mut self, needs: &Needs) -> Allocation {
        let mut devices = self.open_devices(needs);
        devices.truncate(needs.gpus as usize);
        devices.sort_unstable();
        let load = self.load_for(needs);
        for &id in &devices {
            if let Some(taken) = &mut self.loads[id] {
                *taken += load;
            }
        }
        let slot = (0..)
            .find(|slot| !self.slots.contains(slot))
            .expect("there are fewer processes than numbers");
        self.slots.insert(slot);
        self.used += self.slots_for(needs);
        self.used_memory += needs.memory;
        self.locks.extend(needs.locks.iter().cloned());
        Allocation {
            slot,
            devices,
            load,
            company: self.sharers(needs) - 1,
            resources: self
                .pool
                .as_mut()
                .and_then(|pool| allot(pool, needs))
                .unwrap_or_default(),
        }
    }

    pub fn release(&mut self, needs: &Needs, allocation: &Allocation, lost: &[DeviceId]) {
        for &id in &allocation.devices {
            if lost.contains(&id) {
                self.loads[id] = None;
            } else if let Some(taken) = &mut self.loads[id] {
                *taken -= allocation.load;
            }
        }
        self.slots.remove(&allocation.slot);
        self.used -= self.slots_for(needs);
        self.used_memory -= needs.memory;
        for lock in &needs.locks {
            self.locks.remove(lock);
        }
        for ((kind, slots), id) in needs.resources.iter().flatten().zip(&allocation.resources) {
            if let Some(free) = self
                .pool
                .as_mut()
                .and_then(|pool| pool.get_mut(kind)?.get_mut(id))
            {
                *free += slots;
            }
        }
    }
}
