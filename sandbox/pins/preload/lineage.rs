//! Gives each thread and program a lineage: its parent's, and which child of that it is.

use core::{
    ffi::{CStr, c_char, c_int},
    sync::atomic::{
        AtomicBool, AtomicU64, AtomicUsize,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use crate::{
    crashes,
    shared::{Shared, Task, command_key, derive},
    state::{shared, thread},
    sys,
};

/// Children and draws are numbered under one key, so children count down from the top.
fn lineage_of_child(shared: &Shared, number: u64) -> u64 {
    derive(thread().key(shared), !number)
}

fn next_child(shared: &Shared) -> u64 {
    let thread = thread();
    thread.key(shared);
    lineage_of_child(shared, thread.children.replace(thread.children.get() + 1))
}

pub fn follow_forks() {
    /// A case may start between the fork and the child's first step, so the parent works this out.
    static CHILD: AtomicU64 = AtomicU64::new(0);

    extern "C" fn before() {
        if let Some(shared) = shared() {
            CHILD.store(next_child(shared), Relaxed);
        }
    }

    extern "C" fn in_child() {
        if let Some(shared) = shared() {
            thread().begin(shared, CHILD.load(Relaxed));
        }
    }

    type Register = extern "C" fn(extern "C" fn(), usize, extern "C" fn(), usize) -> c_int;
    // SAFETY: this is what `pthread_atfork` calls in glibc.
    unsafe { next!(__register_atfork: Register)(before, 0, in_child, 0) };
}

/// What a new thread is handed. It is not on the heap, since freeing it would give the thread an
/// arena that it might never need.
struct Handover {
    is_taken: AtomicBool,
    routine: AtomicUsize,
    argument: AtomicUsize,
    lineage: AtomicU64,
}

static HANDOVERS: [Handover; 256] = [const {
    Handover {
        is_taken: AtomicBool::new(false),
        routine: AtomicUsize::new(0),
        argument: AtomicUsize::new(0),
        lineage: AtomicU64::new(0),
    }
}; 256];

type Routine = unsafe extern "C" fn(usize) -> usize;

fn take_handover() -> &'static Handover {
    loop {
        if let Some(free) = HANDOVERS
            .iter()
            .find(|handover| !handover.is_taken.swap(true, Acquire))
        {
            return free;
        }
        sys::ask(sys::SCHED_YIELD);
    }
}

unsafe extern "C" fn begin_thread(handover: usize) -> usize {
    let handover = &HANDOVERS[handover];
    let routine = handover.routine.load(Relaxed);
    let argument = handover.argument.load(Relaxed);
    if let Some(shared) = shared() {
        thread().begin(shared, handover.lineage.load(Relaxed));
        crashes::give_spare_stack();
    }
    handover.is_taken.store(false, Release);
    // SAFETY: it is the routine that the program gave.
    unsafe { core::mem::transmute::<usize, Routine>(routine)(argument) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn pthread_create(
    id: usize,
    attributes: usize,
    routine: Routine,
    argument: usize,
) -> c_int {
    // SAFETY: this is libc's function, with its own type.
    let create =
        unsafe { next!(pthread_create: extern "C" fn(usize, usize, Routine, usize) -> c_int) };
    let Some(shared) = shared() else {
        return create(id, attributes, routine, argument);
    };
    let handover = take_handover();
    handover.routine.store(routine as usize, Relaxed);
    handover.argument.store(argument, Relaxed);
    handover.lineage.store(next_child(shared), Relaxed);
    let error = create(
        id,
        attributes,
        begin_thread,
        HANDOVERS.element_offset(handover).unwrap_or(0),
    );
    if error != 0 {
        handover.is_taken.store(false, Release);
    }
    error
}

/// C strings, and then null.
type Words = *const *const c_char;

unsafe fn is_own_command(shared: &Shared, words: Words) -> bool {
    if shared.own_command == 0 || words.is_null() {
        return false;
    }
    // SAFETY: nothing is read past the null.
    let word = |at| unsafe { Some(CStr::from_ptr((*words.add(at)).as_ref()?).to_bytes()) };
    command_key((0..).map_while(word)) == shared.own_command
}

/// Leaves a lineage for the program that is starting in a process.
unsafe fn announce(
    shared: &Shared,
    process: i32,
    lineage: u64,
    path: *const c_char,
) -> Option<&Task> {
    let task = shared.register(process, lineage)?;
    // SAFETY: a path is a C string.
    let path = unsafe { CStr::from_ptr(path) }.to_bytes();
    let mut name = path
        .rsplit(|&byte| byte == b'/')
        .next()
        .unwrap_or_default()
        .iter();
    for word in &task.name {
        word.store(
            u64::from_ne_bytes([0; 8].map(|nul| *name.next().unwrap_or(&nul))),
            Relaxed,
        );
    }
    task.is_starting.store(1, Release);
    Some(task)
}

/// After `vfork` the program counts among the parent's children, which is why its lineage does
/// not depend on timing.
unsafe fn execute(path: *const c_char, words: Words, exec: impl FnOnce() -> c_int) -> c_int {
    let Some(shared) = shared().filter(|_| !path.is_null()) else {
        return exec();
    };
    let mut lineage = next_child(shared);
    // SAFETY: the words are those that `exec` is given.
    if unsafe { is_own_command(shared, words) } {
        // However a debugger or a shell came to start the test, it starts as it did in the run.
        lineage = 0;
        shared.case.store(shared.start, Relaxed);
    }
    // SAFETY: so is the path.
    let task = unsafe { announce(shared, sys::ask(sys::GETPID), lineage, path) };
    let failure = exec();
    if let Some(task) = task {
        task.is_starting.store(0, Relaxed);
    }
    // A search of `PATH` fails a different number of times on each host.
    thread()
        .children
        .set(thread().children.get().saturating_sub(1));
    failure
}

type Spawn = extern "C" fn(*mut c_int, *const c_char, usize, usize, usize, usize) -> c_int;

/// The child's id is known only once it runs, so it waits for this to announce it.
unsafe fn spawn(
    id: *mut c_int,
    path: *const c_char,
    start: impl FnOnce(*mut c_int) -> c_int,
) -> c_int {
    let Some(shared) = shared() else {
        return start(id);
    };
    let Some(own) = shared.task(sys::ask(sys::GETPID)) else {
        return start(id);
    };
    let lineage = next_child(shared);
    let mut child = 0;
    own.spawning.fetch_add(1, Release);
    let error = start(&mut child);
    if error == 0 {
        // SAFETY: libc has used the path, and the caller gives room for the id, or null.
        unsafe {
            announce(shared, child, lineage, path);
            if let Some(id) = id.as_mut() {
                *id = child;
            }
        }
    }
    own.spawning.fetch_sub(1, Release);
    error
}

macro_rules! announce_spawns {
    ($($name:ident),*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(
            id: *mut c_int,
            path: *const c_char,
            actions: usize,
            attributes: usize,
            words: usize,
            variables: usize,
        ) -> c_int {
            // SAFETY: this is libc's function, with its own type.
            unsafe {
                let start = next!($name: Spawn);
                spawn(id, path, |id| start(id, path, actions, attributes, words, variables))
            }
        }
    )*};
}

announce_spawns!(posix_spawn, posix_spawnp);

macro_rules! announce_execs {
    ($($name:ident),*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(path: *const c_char, words: Words, variables: usize) -> c_int {
            // SAFETY: this is libc's function. One that takes no variables ignores the register.
            unsafe {
                let exec = next!($name: extern "C" fn(*const c_char, Words, usize) -> c_int);
                execute(path, words, || exec(path, words, variables))
            }
        }
    )*};
}

announce_execs!(execv, execve, execvp, execvpe);
