//! The shared file, and what each thread keeps for itself.

use core::{
    arch::{asm, global_asm},
    cell::Cell,
    ptr,
    sync::atomic::{
        AtomicUsize,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use crate::{
    cases, link,
    shared::{
        CLOCKS, FILE_LEN, FILE_NAME, MAX_READINGS, Reading, Shared, Task, derive, places_of_task,
    },
    sys,
};

/// How many places in the code one thread can have read clocks from in one case.
pub const SITES: usize = 64;

/// The address of the shared file, or one of these.
static MAPPING: AtomicUsize = AtomicUsize::new(NOT_TRIED);
const NOT_TRIED: usize = 0;
const UNAVAILABLE: usize = 1;

/// It starts as zeroes. Counts are of the case `case`, and start again in each.
#[repr(C)]
pub struct Thread {
    pub lineage: Cell<u64>,
    pub case: Cell<u64>,
    pub draws: Cell<u64>,
    pub children: Cell<u64>,
    /// In a replay, by how much its latest recorded reading of each clock was ahead; zero for none.
    pub offsets: [Cell<i64>; CLOCKS],
    /// In a replay, it has made a reading that is not in the record.
    pub has_missed: Cell<bool>,
    pub sites: [Site; SITES],
}

/// A place in the code that reads one clock.
#[repr(C)]
pub struct Site {
    pub case: Cell<u64>,
    pub address: Cell<usize>,
    pub clock: Cell<u32>,
    pub count: Cell<u32>,
    /// In a replay, its latest reading that was not in the record.
    pub latest_missed: Cell<i64>,
}

// Stable Rust has no thread-local storage without `std`.
global_asm!(
    ".pushsection .tbss,\"awT\",@nobits",
    ".balign 16",
    ".globl rockrun_thread",
    ".hidden rockrun_thread",
    "rockrun_thread: .zero {size}",
    ".popsection",
    size = const size_of::<Thread>(),
);

pub fn thread() -> &'static Thread {
    // SAFETY: this is the initial-exec model, which suits a library that is loaded at the start. The
    // reference cannot leave its thread, since cells are not `Sync`.
    unsafe {
        let address: *const Thread;
        asm!(
            "mov {0}, qword ptr fs:[0]",
            "add {0}, qword ptr [rip + rockrun_thread@GOTTPOFF]",
            out(reg) address,
            options(nostack, readonly),
        );
        &*address
    }
}

impl Thread {
    /// The key of what this thread does in the current case.
    pub fn key(&self, shared: &Shared) -> u64 {
        let case = cases::current(shared);
        if self.case.replace(case) != case {
            self.draws.set(0);
            self.children.set(0);
        }
        derive(case, self.lineage.get())
    }

    /// Starts again as another thread, after a `fork` or at a thread's start.
    pub fn begin(&self, shared: &Shared, lineage: u64) {
        self.lineage.set(lineage);
        self.draws.set(0);
        self.children.set(0);
        for site in &self.sites {
            site.count.set(0);
        }
        shared.register(sys::ask(sys::GETTID), lineage);
    }
}

impl Shared {
    pub fn task(&self, id: i32) -> Option<&Task> {
        places_of_task(id)
            .map(|at| &self.tasks[at])
            .find(|task| task.id.load(Acquire) == id)
    }

    /// Takes the place of a task that has ended. One that never loaded the library is kept, so that
    /// rockrun can name it.
    fn take_place(&self, id: i32) -> Option<&Task> {
        places_of_task(id).map(|at| &self.tasks[at]).find(|task| {
            let owner = task.id.load(Acquire);
            let is_free =
                owner == 0 || (task.is_starting.load(Relaxed) == 0 && !sys::is_alive(owner));
            is_free
                && task
                    .id
                    .compare_exchange(owner, id, Release, Relaxed)
                    .is_ok()
        })
    }

    /// `None` if the table is too full.
    pub fn register(&self, id: i32, lineage: u64) -> Option<&Task> {
        let task = self.task(id).or_else(|| self.take_place(id))?;
        task.lineage.store(lineage, Relaxed);
        task.spawns.store(0, Relaxed);
        task.spawning.store(0, Relaxed);
        task.is_starting.store(0, Relaxed);
        Some(task)
    }

    pub fn escaped(&self, how: u32) {
        if self.escapes.load(Relaxed) & how == 0 {
            self.escapes.fetch_or(how, Relaxed);
        }
    }

    pub fn log(&'static self) -> &'static [Reading; MAX_READINGS] {
        // SAFETY: the mapping goes on with the readings.
        unsafe { &*ptr::with_exposed_provenance(ptr::from_ref(self).addr() + size_of::<Self>()) }
    }
}

#[inline]
pub fn shared() -> Option<&'static Shared> {
    let mut address = MAPPING.load(Acquire);
    if address == NOT_TRIED {
        address = attach();
    }
    // SAFETY: the mapping is never removed. Any bytes are valid for its fields.
    (address != UNAVAILABLE).then(|| unsafe { &*ptr::with_exposed_provenance(address) })
}

/// Runs before a second thread exists, since starting one comes through this library too.
#[cold]
fn attach() -> usize {
    let address = map_file().unwrap_or(UNAVAILABLE);
    MAPPING.store(address, Release);
    if let Some(shared) = shared() {
        thread().begin(shared, inherited_lineage(shared));
        shared.was_loaded.store(1, Relaxed);
    }
    address
}

fn map_file() -> Option<usize> {
    const READ_AND_WRITE: usize = 3;
    const MAP_SHARED: usize = 1;

    let library = link::own_path()?;
    let folder = &library[..=library.iter().rposition(|&byte| byte == b'/')?];
    let mut path = [0; 4096];
    for (byte, wanted) in path[..4095]
        .iter_mut()
        .zip(folder.iter().chain(FILE_NAME.as_bytes()))
    {
        *byte = *wanted;
    }
    // SAFETY: the path ends with a NUL, and the kernel chooses where the mapping goes.
    unsafe {
        let flags = sys::O_RDWR | sys::O_CLOEXEC;
        let file = usize::try_from(sys::syscall(
            sys::OPEN,
            [path.as_ptr() as usize, flags, 0, 0, 0, 0],
        ))
        .ok()?;
        let address = sys::syscall(
            sys::MMAP,
            [0, FILE_LEN, READ_AND_WRITE, MAP_SHARED, file, 0],
        );
        sys::syscall(sys::CLOSE, [file, 0, 0, 0, 0, 0]);
        usize::try_from(address).ok()
    }
}

/// The lineage of a program that has just started.
fn inherited_lineage(shared: &Shared) -> u64 {
    /// A parent that dies in `posix_spawn` is not waited for longer than this many turns.
    const PATIENCE: u32 = 1 << 20;
    let parent = shared.task(sys::ask(sys::GETPPID));
    for _ in 0..PATIENCE {
        let may_be_announced = parent.is_some_and(|parent| parent.spawning.load(Acquire) > 0);
        if let Some(own) = shared.task(sys::ask(sys::GETPID))
            && own.is_starting.load(Acquire) == 1
        {
            return own.lineage.load(Relaxed);
        } else if !may_be_announced {
            break;
        }
        sys::ask(sys::SCHED_YIELD);
    }
    // libc starts the child of `system` or `popen` unseen.
    let Some(parent) = parent else { return 0 };
    let case = shared.case.load(Relaxed);
    if parent.spawns_case.swap(case, Relaxed) != case {
        parent.spawns.store(0, Relaxed);
    }
    derive(
        derive(case, !parent.lineage.load(Relaxed)),
        parent.spawns.fetch_add(1, Relaxed),
    )
}
