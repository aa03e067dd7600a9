//! The pool of threads for work that may wait on a disk or a network. Work that only computes uses
//! rayon, whose threads must not be kept waiting.

use std::{
    panic,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread,
};

/// How many threads keep the cores busy. The cap bounds memory on very large hosts.
pub fn workers() -> usize {
    rayon::current_num_threads().min(48)
}

/// Runs `work` on each item, from up to `threads` threads, of which the caller's is one.
///
/// Items are started in order. Once one fails no more are started, and one of the errors is
/// returned when those under way have ended.
pub fn in_parallel<T: Send, E: Send>(
    items: Vec<T>,
    threads: usize,
    work: impl Fn(T) -> Result<(), E> + Sync,
) -> Result<(), E> {
    let threads = threads.min(items.len());
    let queue = Mutex::new(items.into_iter());
    let failed = AtomicBool::new(false);
    let drain = || {
        while !failed.load(Ordering::Relaxed) {
            let Some(item) = queue.lock().unwrap().next() else {
                break;
            };
            if let Err(error) = work(item) {
                failed.store(true, Ordering::Relaxed);
                return Err(error);
            }
        }
        Ok(())
    };
    thread::scope(|scope| {
        let mut others = Vec::new();
        for _ in 1..threads {
            // If a thread cannot be started, the others do its share.
            if let Ok(other) = thread::Builder::new().spawn_scoped(scope, drain) {
                others.push(other);
            }
        }
        let mut result = drain();
        for other in others {
            let theirs = other
                .join()
                .unwrap_or_else(|payload| panic::resume_unwind(payload));
            result = result.and(theirs);
        }
        result
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_item_is_worked_on_once_with_any_number_of_threads() {
        for threads in [0, 1, 3, 200] {
            let seen = Mutex::new(Vec::new());
            let result: Result<(), ()> = in_parallel(Vec::from_iter(0..100), threads, |item| {
                seen.lock().unwrap().push(item);
                Ok(())
            });
            assert_eq!(result, Ok(()));
            let mut seen = seen.into_inner().unwrap();
            seen.sort_unstable();
            assert_eq!(seen, Vec::from_iter(0..100));
        }
    }

    #[test]
    fn no_item_is_started_after_an_error() {
        let result = in_parallel(vec![0, 1, 2], 1, |item| match item {
            0 => Ok(()),
            1 => Err("failed"),
            _ => panic!("it was started"),
        });
        assert_eq!(result, Err("failed"));
    }
}
