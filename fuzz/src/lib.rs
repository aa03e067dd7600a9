//! Mutates sound inputs, and checks that none makes a decoder panic, stall or take much memory.
//!
//! `ROCKRUN_FUZZ=N` makes every target try N times as many inputs, beginning with the same ones.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::mpsc::{RecvTimeoutError, channel},
    thread,
    time::Duration,
};

use fastrand::Rng;
use rustix::process::{Resource, Rlimit, setrlimit};

/// For the whole process, and for one input.
const MEMORY: u64 = 2 << 30;
const TIME: Duration = Duration::from_secs(30);

/// The largest numbers, as bincode and as text write them; and what means something to our parsers.
const TOKENS: [&[u8]; 8] = [
    b"\xfb\xff\xff",
    b"\xfc\xff\xff\xff\xff",
    b"\xfd\xff\xff\xff\xff\xff\xff\xff\xff",
    b"18446744073709551615",
    b"-1e999",
    b"\n",
    b"\0",
    "é(\"<".as_bytes(),
];

fn mutate(rng: &mut Rng, bytes: &mut Vec<u8>, other: &[u8]) {
    let at = rng.usize(..=bytes.len());
    let (one, some) = (
        at..bytes.len().min(at + 1),
        at..bytes.len().min(at + rng.usize(..40)),
    );
    let (range, new) = match rng.u8(..8) {
        0 => (one, vec![rng.u8(..)]),
        1 | 2 => (one, vec![rng.u8(..5)]),
        3 | 4 => (one, TOKENS[rng.usize(..TOKENS.len())].to_vec()),
        5 => (some, Vec::new()),
        6 => (
            at..at,
            other
                .iter()
                .skip(rng.usize(..=other.len()))
                .take(rng.usize(..200))
                .copied()
                .collect(),
        ),
        _ => (at..bytes.len(), Vec::new()),
    };
    bytes.splice(range, new);
}

/// `accepts` says whether it found an input sound. It must accept every seed, and refuse some
/// mutation.
pub fn fuzz(rounds: u64, seeds: &[impl AsRef<[u8]>], mut accepts: impl FnMut(&[u8]) -> bool) {
    setrlimit(
        Resource::Data,
        Rlimit {
            current: Some(MEMORY),
            maximum: Some(MEMORY),
        },
    )
    .expect("it can be lowered");
    let scale: u64 = std::env::var("ROCKRUN_FUZZ")
        .map_or(1, |text| text.parse().expect("ROCKRUN_FUZZ is a number"));
    assert!(
        seeds.iter().all(|seed| accepts(seed.as_ref())),
        "a seed is refused"
    );
    let (begun, watched) = channel();
    thread::spawn(move || {
        let mut round = 0;
        loop {
            match watched.recv_timeout(TIME) {
                Ok(next) => round = next,
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => break,
            }
        }
        eprintln!("input {round} stalls");
        std::process::abort();
    });
    let mut refused = false;
    for round in 0..rounds * scale {
        let mut rng = Rng::with_seed(round);
        let [mut input, other] =
            [(); 2].map(|()| seeds[rng.usize(..seeds.len())].as_ref().to_vec());
        (0..rng.u8(1..4)).for_each(|_| mutate(&mut rng, &mut input, &other));
        begun.send(round).expect("it is watched");
        let accepted = catch_unwind(AssertUnwindSafe(|| accepts(&input)));
        refused |= !accepted.unwrap_or_else(|_| panic!("input {round}: {}", input.escape_ascii()));
    }
    assert!(refused, "every input is accepted");
}
