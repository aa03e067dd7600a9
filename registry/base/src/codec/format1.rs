//! Reads format 1, which releases up to 0.2.0 wrote, by converting its bytes to the current
//! encoding.
//!
//! Format 1 is plain bincode: fields follow one another with no numbers. The tables here list them
//! as they were, and must never change. A field's or a variant's position in its table is the
//! number that it has now.

use Shape::{Byte, Bytes, Choice, Counts, Hash, List, Number, Record};

use super::{
    Format, Header,
    fields::{write_field, write_variant},
    value::{ReadError, take_bytes, take_frame, take_number, write_frame, write_number},
};

#[derive(Clone, Copy)]
enum Shape {
    /// Any integer or `bool`.
    Number,
    /// A `u8`, which is now a number like any other.
    Byte,
    Hash,
    /// Also a text.
    Bytes,
    /// Also an option, and a map, whose items are pairs.
    List(&'static Shape),
    Record(&'static [Shape]),
    /// The fields of each variant.
    Choice(&'static [&'static [Shape]]),
    /// A number for each of this many statuses, which is now a map from status to number.
    Counts(u32),
}

const NO_FIELDS: &[Shape] = &[];
const NUMBERS: Shape = List(&Number);
const HASHES: Shape = List(&Hash);
const TEXTS: Shape = List(&Bytes);
const TEXT_PAIRS: Shape = List(&Record(&[Bytes, Bytes]));
const DURATION: Shape = Record(&[Number, Number]);

const NODE: Shape = Choice(&[&[Hash, Number, Number], &[Bytes], NO_FIELDS]);
const TREE: Shape = Record(&[List(&Record(&[Bytes, NODE]))]);

const EXTENT: Shape = Record(&[Number, Number, Number, Hash]);
const CONTENT: Shape = Choice(&[&[NUMBERS], &[Number, Number, Hash]]);
const INDEX: Shape = Record(&[Hash, HASHES, List(&Record(&[CONTENT, EXTENT]))]);

const FILE: Shape = Record(&[Hash, Number]);
const PATCH: Shape = Record(&[FILE, List(&FILE), HASHES, List(&EXTENT)]);
const DELTAS: Shape = Record(&[Hash, HASHES, HASHES, List(&PATCH)]);

const ENV_OP: Shape = Choice(&[&[Bytes], NO_FIELDS, &[Bytes, Bytes], &[Bytes, Bytes]]);
const FILTER: Shape = Choice(&[NO_FIELDS, &[Bytes], &[Bytes]]);
const ENTRY: Shape = Record(&[
    Bytes,
    FILTER,
    TEXTS,
    List(&DURATION),
    Number,
    Number,
    NUMBERS,
]);
const RESOURCE_GROUPS: Shape = List(&List(&Record(&[Bytes, Number])));
const SCHEDULE: Shape = Record(&[
    Number,
    Number,
    TEXTS,
    TEXTS,
    TEXTS,
    TEXTS,
    TEXTS,
    RESOURCE_GROUPS,
    TEXTS,
]);
const JUDGE: Shape = Record(&[
    Number,                            // will_fail
    TEXTS,                             // pass
    TEXTS,                             // fail
    TEXTS,                             // skip
    NUMBERS,                           // skip_code
    TEXTS,                             // required_files
    List(&Record(&[DURATION, TEXTS])), // timeout_after_match
    List(&Record(&[Bytes, DURATION])), // timeout_signal
]);
const SUITE: Shape = Record(&[
    Bytes,                           // name
    Bytes,                           // component
    Number,                          // is_standby
    Choice(&[NO_FIELDS; 4]),         // kind
    TEXTS,                           // command
    Bytes,                           // cwd
    List(&Record(&[Bytes, ENV_OP])), // env
    NUMBERS,                         // needs
    TEXTS,                           // labels
    List(&DURATION),                 // timeout
    NUMBERS,                         // gpus
    TEXTS,                           // backends
    TEXTS,                           // targets
    Number,                          // host_userland
    TEXTS,                           // library_path
    Number,                          // isolate
    List(&ENTRY),
    SCHEDULE,
    JUDGE,
]);
const BUNDLE: Shape = Record(&[
    Bytes,                                                     // name
    Bytes,                                                     // machine
    TEXT_PAIRS,                                                // variables
    List(&Record(&[Bytes, Hash])),                             // artifacts
    Choice(&[NO_FIELDS, &[Hash], &[Hash, Bytes, TEXT_PAIRS]]), // base
    TEXT_PAIRS,                                                // aliases
    List(&SUITE),
    Record(&[Hash, Bytes, Number]), // policy
]);
const MODULE: Shape = Record(&[Bytes]);

const SHARD: Shape = Record(&[Number, Number]);
const STATUS: Shape = Choice(&[NO_FIELDS; 10]);
const SUITE_SUMMARY: Shape = Record(&[
    Record(&[Counts(10)]),
    Number,
    List(&Record(&[Bytes, STATUS])),
]);
const SUMMARY: Shape = Record(&[
    Bytes,                   // bundle_name
    Number,                  // started
    DURATION,                // duration
    Bytes,                   // family
    List(&SHARD),            // shard
    TEXTS,                   // group
    Bytes,                   // selection
    Number,                  // is_replay
    Choice(&[NO_FIELDS; 4]), // outcome
    List(&Record(&[Bytes, SUITE_SUMMARY])),
]);
const RUN: Shape = Record(&[Hash, HASHES, HASHES, SUMMARY]);

const ACTION: Shape = Choice(&[
    NO_FIELDS,                 // skip
    &[Number, Number, Number], // known failure
    NO_FIELDS,                 // allow flaky
    NO_FIELDS,                 // serial
    NO_FIELDS,                 // exclusive GPU
    NO_FIELDS,                 // isolate
    &[Number],                 // timeout
    &[Number],                 // retries
    &[Number],                 // GPUs
    &[Bytes, Bytes],           // env
]);
const DECISION: Shape = Record(&[
    Number,
    DURATION,
    Number,
    List(&Record(&[ACTION, Bytes, Bytes, Bytes])),
]);
const CASE: Shape = Record(&[Number, Number, Number, Number, Number, Number, Byte]);
const PLAN: Shape = Record(&[
    List(&Record(&[Bytes, Number])),
    Bytes,
    List(&CASE),
    List(&DECISION),
    List(&TEXTS),
]);

const GPU: Shape = Record(&[Bytes, Bytes, Bytes, Bytes, Number, Bytes, Bytes]);
const HOST: Shape = Record(&[
    Bytes,                                     // name
    Bytes,                                     // kernel
    Bytes,                                     // cpu
    Number,                                    // cores
    List(&GPU),                                // gpus
    Choice(&[NO_FIELDS; 3]),                   // level
    Number,                                    // fixed_addresses
    Number,                                    // vdso
    Number,                                    // auxiliary_vector
    List(&Record(&[Bytes, NUMBERS, NUMBERS])), // limits
    List(&Record(&[Bytes, Hash])),             // libraries
]);
const JOURNAL_HEADER: Shape = Record(&[
    Hash,   // bundle
    Bytes,  // bundle_name
    Number, // seed
    Number, // started
    HOST,   // host
    Bytes,  // selection
    SHARD,  // shard
    TEXTS,  // group
    Number, // allow_flaky
    TEXTS,  // mounts
    Number, // network
    HASHES, // replay_of
    HASHES, // patch
    TEXTS,  // altered
]);
const SPAN: Shape = Record(&[Number, Number]);
const OUTPUT: Shape = List(&Record(&[SPAN, Number, Hash]));
const VERDICT: Shape = Choice(&[NO_FIELDS; 6]);
const ENDING: Shape = Choice(&[&[Number], &[Number], &[Bytes], &[Bytes], NO_FIELDS]);
const START: Shape = Record(&[Number, NUMBERS, Number, Number, TEXTS, DURATION, NUMBERS]);
const ATTEMPT: Shape = Record(&[
    Number,
    Number,
    Number,
    VERDICT,
    Number,
    List(&Record(&[Bytes, Bytes, OUTPUT])),
]);
const PROBLEM: Shape = Record(&[Number, NUMBERS, Bytes, OUTPUT]);
const END: Shape = Record(&[ENDING, DURATION, DURATION, OUTPUT, Number]);
const STOP: Shape = Choice(&[NO_FIELDS, NO_FIELDS, &[Bytes]]);
const EVENT: Shape = Choice(&[
    &[START],
    &[Number, SPAN], // launched
    &[ATTEMPT],
    &[PROBLEM],
    &[Number, END],
    &[Number, Bytes, Bytes, NUMBERS], // device lost
    &[Bytes],                         // note
    &[DURATION, List(&STOP)],         // finished
]);
const LAUNCH: Shape = Record(&[
    TEXTS,
    TEXT_PAIRS,
    TEXTS,
    Bytes,
    TEXT_PAIRS,
    Choice(&[NO_FIELDS; 3]),
]);

/// Format 1 stored a launch with no header.
pub(super) fn implied_header(expected: Format, bytes: &[u8]) -> Option<Header> {
    let is_bare_launch = expected.0 == *b"lnch" && Format::of(bytes) != Some(expected);
    is_bare_launch.then_some(Header {
        format: expected,
        version: 1,
    })
}

pub(super) fn convert(format: Format, mut old: &[u8]) -> Result<Vec<u8>, ReadError> {
    let shape = match &format.0 {
        b"tree" => TREE,
        b"indx" => INDEX,
        b"dlta" => DELTAS,
        b"bndl" => BUNDLE,
        b"wasm" => MODULE,
        b"run " => RUN,
        b"plan" => PLAN,
        b"lnch" => LAUNCH,
        b"jrnl" => return convert_journal(old),
        _ => return Err(ReadError::Malformed("format 1 has no such kind")),
    };
    let mut new = Vec::with_capacity(2 * old.len());
    shape.convert(&mut old, &mut new)?;
    if old.is_empty() {
        Ok(new)
    } else {
        Err(ReadError::Malformed("it has trailing bytes"))
    }
}

/// The journal of a killed run ends in the middle of an event, which is dropped.
fn convert_journal(mut old: &[u8]) -> Result<Vec<u8>, ReadError> {
    let mut new = Vec::with_capacity(2 * old.len());
    JOURNAL_HEADER.convert_framed(&mut old, &mut new)?;
    loop {
        let complete = new.len();
        if EVENT.convert_framed(&mut old, &mut new).is_err() {
            new.truncate(complete);
            return Ok(new);
        }
    }
}

impl Shape {
    /// Takes one value from the front of `old`.
    fn convert(self, old: &mut &[u8], new: &mut Vec<u8>) -> Result<(), ReadError> {
        match self {
            Number => write_number(new, take_number::<u64>(old)?),
            Byte => write_number(new, u32::from(take_number::<u8>(old)?)),
            Hash => new.extend_from_slice(take_bytes(old, 32)?),
            Bytes => new.extend_from_slice(take_frame(old)?),
            List(item) => {
                for _ in 0..take_number::<u64>(old)? {
                    item.convert_framed(old, new)?;
                }
            }
            Record(fields) => {
                for (field, number) in fields.iter().zip(0..) {
                    write_variant(new, number, None);
                    field.convert_framed(old, new)?;
                }
            }
            Choice(variants) => {
                let number: u32 = take_number(old)?;
                let fields = variants
                    .get(number as usize)
                    .ok_or(ReadError::Malformed("a variant is not format 1's"))?;
                write_variant(new, number, None);
                Record(fields).convert(old, new)?;
            }
            Counts(statuses) => {
                for status in 0..statuses {
                    let count: u64 = take_number(old)?;
                    write_frame(new, |pair| {
                        write_variant(pair, 0, None);
                        write_frame(pair, |key| write_variant(key, status, None));
                        write_field(pair, 1, None, &count);
                    });
                }
            }
        }
        Ok(())
    }

    fn convert_framed(self, old: &mut &[u8], new: &mut Vec<u8>) -> Result<(), ReadError> {
        write_frame(new, |new| self.convert(old, new))
    }
}
