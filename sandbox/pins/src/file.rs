//! rockrun's side of the shared file. A test can write it, so it is read and never mapped, and
//! nothing in it is trusted.

use std::{fs::File, io, mem::offset_of, os::unix::fs::FileExt, path::Path};

use crate::shared::{self, FILE_LEN, MAX_READINGS, MarkerPlace, MarkerRole, Reading, Shared, Task};

const READING_LEN: usize = size_of::<Reading>();

/// What a process is pinned to.
#[derive(Clone, Default)]
pub struct Pins {
    /// The key of what it draws before its first case.
    pub start: u64,
    /// What each case's key is made from, with its name.
    pub attempt: u64,
    pub pins_randomness: bool,
    /// At most three. With none, all that the process does follows `start`.
    pub markers: &'static [Marker],
    /// A debugger should see a crash as it is, so under one this is off.
    pub reports_crashes: bool,
    /// What [`PinFile::readings`] gave, if this is a replay.
    pub recorded: Option<Vec<u8>>,
    /// This many words of the command start a debugger or a shell, and the rest are the test's own.
    pub wrapper_words: usize,
}

/// A text that a framework writes, followed by a name, just before that case starts.
#[derive(Clone, Copy)]
pub struct Marker {
    /// At most 28 bytes.
    pub text: &'static [u8],
    /// The byte that ends the name.
    pub end: u8,
    pub place: MarkerPlace,
    pub role: MarkerRole,
}

/// What was not pinned.
#[derive(Debug, Default)]
pub struct Escapes {
    /// No program of the process loaded the library.
    pub never_loaded: bool,
    /// The names of programs that were started, and did not load it.
    pub programs: Vec<String>,
    pub process_is_full: bool,
    pub case_was_full: bool,
    /// A replay read a clock where the record has no reading.
    pub not_as_recorded: bool,
    /// Some randomness came from the kernel, though it was to be pinned.
    pub real_randomness: bool,
}

pub struct PinFile(File);

impl PinFile {
    pub fn create(path: &Path, pins: &Pins, argv: &[String]) -> io::Result<Self> {
        let recorded = pins.recorded.as_deref().unwrap_or_default();
        let readings = (recorded.len() / READING_LEN).min(MAX_READINGS);
        let mut start = [0; offset_of!(Shared, tasks)];
        let mut set =
            |offset: usize, bytes: &[u8]| start[offset..][..bytes.len()].copy_from_slice(bytes);
        set(offset_of!(Shared, case), &pins.start.to_ne_bytes());
        set(offset_of!(Shared, start), &pins.start.to_ne_bytes());
        if pins.wrapper_words > 0 {
            let own = argv.iter().skip(pins.wrapper_words).map(String::as_bytes);
            set(
                offset_of!(Shared, own_command),
                &shared::command_key(own).to_ne_bytes(),
            );
        }
        set(offset_of!(Shared, attempt), &pins.attempt.to_ne_bytes());
        set(
            offset_of!(Shared, pins_randomness),
            &u32::from(pins.pins_randomness).to_ne_bytes(),
        );
        set(
            offset_of!(Shared, is_replay),
            &u32::from(pins.recorded.is_some()).to_ne_bytes(),
        );
        set(
            offset_of!(Shared, readings),
            &(readings as u64).to_ne_bytes(),
        );
        set(
            offset_of!(Shared, reports_crashes),
            &u32::from(pins.reports_crashes).to_ne_bytes(),
        );
        for (at, marker) in pins.markers.iter().enumerate() {
            let offset = offset_of!(Shared, markers) + at * size_of::<shared::Marker>();
            set(
                offset + offset_of!(shared::Marker, len),
                &[marker.text.len() as u8],
            );
            set(offset + offset_of!(shared::Marker, end), &[marker.end]);
            set(
                offset + offset_of!(shared::Marker, place),
                &[marker.place as u8],
            );
            set(
                offset + offset_of!(shared::Marker, role),
                &[marker.role as u8],
            );
            set(offset + offset_of!(shared::Marker, text), marker.text);
        }

        let file = File::options()
            .read(true)
            .write(true)
            .create_new(true)
            .open(path)?;
        file.set_len(FILE_LEN as u64)?;
        file.write_all_at(&start, 0)?;
        file.write_all_at(
            &recorded[..readings * READING_LEN],
            size_of::<Shared>() as u64,
        )?;
        Ok(Self(file))
    }

    pub fn open(path: &Path) -> io::Result<Self> {
        File::options().read(true).write(true).open(path).map(Self)
    }

    /// What lies past the end of a file that a test has cut reads as zeroes.
    fn bytes_at(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        let _ = self.0.read_exact_at(&mut bytes, offset as u64);
        bytes
    }

    fn start(&self) -> Vec<u8> {
        self.bytes_at(0, offset_of!(Shared, tasks))
    }

    /// The key of what a thread does in the current case, as the library has it.
    pub fn key_of_thread(&self, id: i32) -> u64 {
        let mut tasks = shared::places_of_task(id).map(|at| {
            self.bytes_at(
                offset_of!(Shared, tasks) + at * size_of::<Task>(),
                size_of::<Task>(),
            )
        });
        let lineage = match tasks.find(|task| u32_at(task, offset_of!(Task, id)) == id as u32) {
            Some(task) => u64_at(&task, offset_of!(Task, lineage)),
            None => 0,
        };
        shared::derive(u64_at(&self.start(), offset_of!(Shared, case)), lineage)
    }

    /// Notes that a call for randomness could not be answered.
    pub fn note_real_randomness(&self) {
        let escapes = u32_at(&self.start(), offset_of!(Shared, escapes)) | shared::REAL_RANDOMNESS;
        // The page was written when the file was made, so this needs no room.
        let _ = self
            .0
            .write_all_at(&escapes.to_ne_bytes(), offset_of!(Shared, escapes) as u64);
    }

    /// The clock readings: each a key and a number of nanoseconds, in 8 bytes each, sorted by key.
    pub fn readings(&self) -> Vec<u8> {
        let count = u64_at(&self.start(), offset_of!(Shared, readings)).min(MAX_READINGS as u64);
        let mut bytes = self.bytes_at(size_of::<Shared>(), count as usize * READING_LEN);
        bytes
            .as_chunks_mut::<READING_LEN>()
            .0
            .sort_by_key(|reading| u64_at(reading, offset_of!(Reading, key)));
        bytes
    }

    pub fn escapes(&self) -> Escapes {
        let bytes = self.bytes_at(0, size_of::<Shared>());
        let has = |bit: u32| u32_at(&bytes, offset_of!(Shared, escapes)) & bit != 0;
        let mut programs = Vec::new();
        for task in bytes[offset_of!(Shared, tasks)..]
            .as_chunks::<{ size_of::<Task>() }>()
            .0
        {
            if u32_at(task, offset_of!(Task, is_starting)) == 1 {
                let name = task[offset_of!(Task, name)..]
                    .split(|&byte| byte == 0)
                    .next()
                    .unwrap_or_default();
                programs.push(String::from_utf8_lossy(name).into_owned());
            }
        }
        programs.sort();
        programs.dedup();
        Escapes {
            never_loaded: u32_at(&bytes, offset_of!(Shared, was_loaded)) == 0,
            programs,
            process_is_full: has(shared::PROCESS_IS_FULL),
            case_was_full: has(shared::CASE_WAS_FULL),
            not_as_recorded: has(shared::NOT_AS_RECORDED),
            real_randomness: has(shared::REAL_RANDOMNESS),
        }
    }
}

fn u32_at(bytes: &[u8], offset: usize) -> u32 {
    u32::from_ne_bytes(
        *bytes[offset..]
            .first_chunk()
            .expect("a field lies within its struct"),
    )
}

fn u64_at(bytes: &[u8], offset: usize) -> u64 {
    u64::from_ne_bytes(
        *bytes[offset..]
            .first_chunk()
            .expect("a field lies within its struct"),
    )
}
