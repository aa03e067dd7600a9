//! Version 1 of the module interface, for both sides. `docs/policy-modules.md` specifies it.

use std::{cell::RefCell, collections::BTreeMap};

use bincode::config::{self, Config};
use serde::{Deserialize, Serialize};

use crate::{Case, Context, Group, Policy, Ruling};

#[derive(Debug, Serialize, Deserialize)]
pub struct Request<'a, C = Context, G = Group> {
    pub context: C,
    pub groups: Vec<G>,
    /// Each case's group, by position, and its name.
    #[serde(borrow)]
    pub cases: Vec<(u32, &'a str)>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Answer {
    pub decisions: Vec<Vec<Ruling>>,
    /// Each case's decision, by position.
    pub cases: Vec<u32>,
}

/// Fixed-width little-endian integers, which any language can read.
fn settings() -> impl Config {
    config::legacy().with_limit::<{ 256 << 20 }>()
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    bincode::serde::encode_to_vec(value, settings()).expect("interface types always encode")
}

pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, String> {
    match bincode::serde::borrow_decode_from_slice(bytes, settings()) {
        Ok((value, used)) if used == bytes.len() => Ok(value),
        Ok(_) => Err("it has trailing bytes".into()),
        Err(_) => Err("it is cut short or does not follow the interface".into()),
    }
}

/// Answers one encoded request.
pub fn answer<P: Policy>(request: &[u8]) -> Result<Answer, String> {
    let request: Request = decode(request)?;
    let policy = P::new(&request.context)?;
    let (mut answer, mut known) = (Answer::default(), BTreeMap::new());
    for (group, name) in request.cases {
        let group = request
            .groups
            .get(group as usize)
            .ok_or("a case has no group")?;
        answer.cases.push(
            *known
                .entry(policy.decide(&Case { name, group }))
                .or_insert_with_key(|rulings| {
                    answer.decisions.push(rulings.clone());
                    answer.decisions.len() as u32 - 1
                }),
        );
    }
    Ok(answer)
}

thread_local! {
    static BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

#[doc(hidden)]
pub fn buffer(len: u32) -> u32 {
    BUFFER.set(vec![0; len as usize]);
    BUFFER.with_borrow(|buffer| buffer.as_ptr() as u32)
}

#[doc(hidden)]
pub fn decide<P: Policy>() -> u64 {
    let encoded = encode(&answer::<P>(&BUFFER.take())).leak();
    (encoded.as_ptr() as u64) << 32 | encoded.len() as u64
}
