//! Reads the stacks that Python's `faulthandler` writes for the pytest plugin.

use std::io::Read;

use bstr::ByteSlice;
use rockrun_sandbox::{Frame, ProcessFolder, Stack};

/// `SIGSTKFLT`, which nothing else uses. The plugin has the same two names.
pub(super) const SIGNAL: i32 = 16;
const FILE: &str = "python-stacks";

/// Python writes at most 100 frames of 100 threads.
const MAX_LEN: u64 = 4 << 20;

pub(super) fn stacks(folder: &ProcessFolder) -> Vec<Stack> {
    let mut bytes = Vec::new();
    match folder
        .written(FILE)
        .and_then(|file| file.take(MAX_LEN).read_to_end(&mut bytes))
    {
        Ok(_) => parse(&bytes.to_str_lossy()),
        Err(_) => Vec::new(),
    }
}

/// A thread that crashed comes first, and then the others from the oldest.
fn parse(text: &str) -> Vec<Stack> {
    let mut stacks: Vec<Stack> = Vec::new();
    let mut has_crashed = false;
    let mut current = None;
    for line in text.lines() {
        if line.starts_with("Fatal Python error") {
            // What came before is from a child that crashed earlier.
            stacks.clear();
            has_crashed = true;
            current = None;
        } else if line.ends_with("(most recent call first):") {
            if has_crashed && line.starts_with("Current thread") {
                current = Some(stacks.len());
            }
            stacks.push(Stack {
                thread: "Python".into(),
                is_interpreted: true,
                ..Stack::default()
            });
        } else if let Some(stack) = stacks.last_mut() {
            stack.frames.extend(parse_frame(line));
        }
    }
    if let Some(at) = current {
        let current = stacks.remove(at);
        stacks.push(current);
    }
    stacks.reverse();
    stacks
}

fn parse_frame(line: &str) -> Option<Frame> {
    let (file, rest) = line.strip_prefix("  File \"")?.rsplit_once("\", line ")?;
    let (line, function) = rest.split_once(" in ")?;
    Some(Frame {
        function: function.into(),
        file: file.into(),
        line: line.parse().unwrap_or(0),
        ..Frame::default()
    })
}

#[test]
fn the_current_thread_comes_first() {
    let stacks = parse(
        "Fatal Python error: Aborted\n\n\
         Current thread 0x02 (most recent call first):\n  File \"/a \"b\".py\", line 7 in work\n\n\
         Thread 0x01 (most recent call first):\n  File \"/t.py\", line 3 in test_x\n\n\
         Extension modules: numpy\n",
    );
    let shown: Vec<String> = stacks
        .iter()
        .map(|stack| stack.frames[0].to_string())
        .collect();
    assert_eq!(shown, ["work at /a \"b\".py:7", "test_x at /t.py:3"]);
}
