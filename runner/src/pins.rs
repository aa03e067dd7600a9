//! The keys that a process's randomness follows, and what a run keeps of its clocks.

use std::{io, path::Path};

use rockrun_bundler::Suite;
use rockrun_pins::{PinFile, Pins, derive, derive_from_text};
use rockrun_record::{Escape, Keys, Log, Secrets, Span};

use rockrun_framework as framework;

/// For a process that runs no case yet. They depend on nothing that differs between two builds.
pub(crate) fn keys_of_suite(suite: &Suite, seed: u64) -> Keys {
    let start = derive_from_text(seed, suite.name.as_bytes());
    Keys {
        start,
        attempt: start,
    }
}

/// For a batch whose first case is `name`, or for a command of that name.
pub(crate) fn keys_of_attempt(
    of_suite: Keys,
    suite: &Suite,
    name: &str,
    round: u32,
    retry: u32,
) -> Keys {
    let attempt = derive(derive(of_suite.start, round.into()), retry.into());
    if framework::of(suite).max_batch() == 1 {
        // Its one case starts with its process.
        Keys {
            start: derive_from_text(attempt, name.as_bytes()),
            attempt,
        }
    } else {
        Keys {
            attempt,
            ..of_suite
        }
    }
}

pub(crate) fn pins_for(suite: &Suite, keys: Keys) -> Pins {
    Pins {
        start: keys.start,
        attempt: keys.attempt,
        pins_randomness: !suite.real_randomness,
        markers: framework::of(suite).markers(),
        ..Pins::default()
    }
}

/// `None` if the log has no room for them.
pub(crate) fn keep_readings(file: &PinFile, log: &Log) -> io::Result<Option<Span>> {
    if log.has_room() {
        log.append(&file.readings()).map(Some)
    } else {
        Ok(None)
    }
}

pub(crate) fn escapes_of(file: Option<&PinFile>, suite: &Suite, secrets: &Secrets) -> Vec<Escape> {
    let Some(found) = file.map(PinFile::escapes) else {
        return vec![Escape::Unpinned];
    };
    let mut programs = found.programs;
    if found.never_loaded {
        programs.extend(
            Path::new(&suite.command[0])
                .file_name()
                .map(|name| name.display().to_string()),
        );
    }
    let mut escapes: Vec<Escape> = programs
        .into_iter()
        .map(|name| Escape::Program(secrets.masked(name)))
        .collect();
    for (happened, escape) in [
        (found.process_is_full, Escape::ProcessFull),
        (found.case_was_full, Escape::CaseFull),
        (
            found.real_randomness || suite.real_randomness,
            Escape::RealRandomness,
        ),
        (found.not_as_recorded, Escape::OtherPath),
        (!suite.caches.is_empty(), Escape::Caches),
    ] {
        if happened {
            escapes.push(escape);
        }
    }
    escapes
}
