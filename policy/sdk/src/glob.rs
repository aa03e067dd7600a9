//! GoogleTest's globs: `*` is any bytes, `?` is one byte, and the whole name must match.

use std::collections::BTreeMap;

use aho_corasick::{AhoCorasick, AhoCorasickKind};

pub fn glob_matches(pattern: &str, name: &str) -> bool {
    let (pattern, name) = (pattern.as_bytes(), name.as_bytes());
    let (mut p, mut n) = (0, 0);
    // Where to resume if the text after the last `*` stops matching.
    let mut resume = None;
    while n < name.len() {
        match pattern.get(p) {
            Some(b'*') if p + 1 == pattern.len() => return true,
            Some(b'*') => {
                p += 1;
                resume = Some((p, n + 1));
            }
            Some(&byte) if byte == b'?' || byte == name[n] => (p, n) = (p + 1, n + 1),
            _ => match resume {
                Some(next) => {
                    (p, n) = next;
                    resume = Some((p, n + 1));
                }
                None => return false,
            },
        }
    }
    pattern[p..].iter().all(|&byte| byte == b'*')
}

/// Many globs, matched in one pass over a name.
///
/// A glob can match only where its literal pieces occur. Each is filed under one of them, an
/// automaton finds which occur in the name, and only those few globs are tried.
pub struct GlobSet {
    patterns: Vec<String>,
    exact: BTreeMap<String, Vec<usize>>,
    /// Globs made of wildcards alone.
    always: Vec<usize>,
    pieces: AhoCorasick,
    by_piece: Vec<Vec<usize>>,
}

impl GlobSet {
    pub fn new(patterns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let patterns: Vec<String> = patterns.into_iter().map(Into::into).collect();
        fn literals(pattern: &str) -> impl Iterator<Item = &str> {
            pattern.split(['*', '?']).filter(|piece| !piece.is_empty())
        }
        let mut uses = BTreeMap::<&str, usize>::new();
        for piece in patterns.iter().flat_map(|pattern| literals(pattern)) {
            *uses.entry(piece).or_default() += 1;
        }
        let (mut exact, mut always, mut filed) = (
            BTreeMap::<_, Vec<_>>::new(),
            Vec::new(),
            BTreeMap::<_, Vec<_>>::new(),
        );
        for (at, pattern) in patterns.iter().enumerate() {
            // A long piece that few globs share is the least likely to occur by chance.
            match literals(pattern)
                .max_by_key(|piece| piece.len().min(16).pow(2) * 1000 / uses[piece])
            {
                _ if !pattern.contains(['*', '?']) => {
                    exact.entry(pattern.clone()).or_default().push(at)
                }
                Some(piece) => filed.entry(piece).or_default().push(at),
                None => always.push(at),
            }
        }
        let small = filed.keys().map(|piece| piece.len()).sum::<usize>() < 20_000;
        let kind = if small {
            AhoCorasickKind::DFA
        } else {
            AhoCorasickKind::ContiguousNFA
        };
        let pieces = AhoCorasick::builder()
            .kind(Some(kind))
            .build(filed.keys())
            .expect("the automaton's limits are far above memory's");
        let by_piece = filed.into_values().collect();
        Self {
            patterns,
            exact,
            always,
            pieces,
            by_piece,
        }
    }

    /// The positions of the globs that match, in order.
    pub fn matches(&self, name: &str) -> Vec<usize> {
        let mut found = self.always.clone();
        if !self.by_piece.is_empty() {
            for piece in self.pieces.find_overlapping_iter(name) {
                found.extend(&self.by_piece[piece.pattern().as_usize()]);
            }
        }
        found.extend(self.exact.get(name).into_iter().flatten());
        found.sort_unstable();
        found.dedup();
        found.retain(|&at| glob_matches(&self.patterns[at], name));
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn by_definition(pattern: &[u8], name: &[u8]) -> bool {
        match pattern {
            [] => name.is_empty(),
            [b'*', rest @ ..] => (0..=name.len()).any(|skip| by_definition(rest, &name[skip..])),
            [first, rest @ ..] => {
                !name.is_empty()
                    && [b'?', name[0]].contains(first)
                    && by_definition(rest, &name[1..])
            }
        }
    }

    #[test]
    fn a_set_finds_exactly_the_globs_that_match() {
        let mut rng = fastrand::Rng::with_seed(7);
        let mut text = |alphabet: &str| {
            (0..rng.usize(..7))
                .map(|_| rng.choice(alphabet.chars().collect::<Vec<_>>()).unwrap())
                .collect::<String>()
        };
        for _ in 0..100 {
            let patterns: Vec<String> = (0..20).map(|_| text("aab.é**?")).collect();
            let set = GlobSet::new(&patterns);
            for name in (0..50).map(|_| text("aab.é")) {
                let expected: Vec<_> = (0..20)
                    .filter(|&at| by_definition(patterns[at].as_bytes(), name.as_bytes()))
                    .collect();
                assert_eq!(
                    set.matches(&name),
                    expected,
                    "{name:?} against {patterns:?}"
                );
            }
        }
    }
}
