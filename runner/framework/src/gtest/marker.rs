//! The lines that gtest's default printer puts around each case.

use bstr::ByteSlice;
use rockrun_record::Verdict;

use super::names;

const WIDTH: usize = "[ RUN      ] ".len();

/// Lines that hold only counts, times and the filter.
const BANNERS: [&str; 8] = [
    "[==========]",
    "[----------]",
    "[  PASSED  ]",
    "[  FAILED  ]",
    "[  SKIPPED ]",
    "[ DISABLED ]",
    "[ RUN      ]",
    "Note: Google Test filter",
];

pub(super) struct Marker<'a> {
    /// What the case printed before it, with no newline.
    pub before: &'a [u8],
    /// `None` for the start of a case.
    pub verdict: Option<Verdict>,
    pub name: std::borrow::Cow<'a, str>,
    /// A failed case's parameters, such as `GetParam() = 4096`.
    pub parameters: Option<&'a [u8]>,
    pub milliseconds: Option<u64>,
}

pub(super) fn is_banner(line: &[u8]) -> bool {
    BANNERS
        .iter()
        .any(|banner| line.starts_with(banner.as_bytes()))
}

/// The last marker on a line.
pub(super) fn find(line: &[u8]) -> Option<Marker<'_>> {
    let line = line.strip_suffix(b"\n")?;
    let (at, verdict) =
        memchr::memrchr_iter(b'[', line).find_map(|at| match line.get(at..at + WIDTH)? {
            b"[ RUN      ] " => Some((at, None)),
            b"[       OK ] " => Some((at, Some(Verdict::Passed))),
            b"[  FAILED  ] " => Some((at, Some(Verdict::Failed))),
            b"[  SKIPPED ] " => Some((at, Some(Verdict::Skipped))),
            _ => None,
        })?;
    let rest = &line[at + WIDTH..];
    let timed = rest.strip_suffix(b" ms)").and_then(|rest| {
        let open = memchr::memrchr(b'(', rest)?;
        Some((
            rest[..open].strip_suffix(b" ")?,
            rest[open + 1..].to_str().ok()?.parse().ok()?,
        ))
    });
    let (name, milliseconds) = timed.map_or((rest, None), |(name, time)| (name, Some(time)));
    let (name, parameters) = if verdict == Some(Verdict::Failed)
        && let Some((name, parameters)) = name.split_once_str(", where ")
    {
        (name, Some(parameters))
    } else {
        (name, None)
    };
    let name = match name.to_str() {
        Ok(name) => names::normalise(name),
        Err(_) => name.to_str_lossy(),
    };
    Some(Marker {
        before: &line[..at],
        verdict,
        name,
        parameters,
        milliseconds,
    })
}
