//! Which entries cover a case, by the rules of Catch2's test specifications.

use foldhash::HashMap;
use rockrun_bundler::{Entry, Filter};
use rockrun_record::CaseFlags;

use crate::framework::Coverage;

pub(super) struct Specifications {
    /// Entries that ask for one case by name, by that name in lower case.
    named: HashMap<String, Vec<usize>>,
    /// Entries that must be tried one by one, each with its alternatives. An entry with no filter has none.
    others: Vec<(usize, Vec<Vec<Pattern>>)>,
}

/// One term of a Catch2 specification, in lower case.
#[derive(Debug, PartialEq)]
struct Pattern {
    text: String,
    is_tag: bool,
    negated: bool,
}

/// Commas separate alternatives, and all terms of one alternative must hold.
fn parse(spec: &str) -> Vec<Vec<Pattern>> {
    let mut alternatives = vec![Vec::new()];
    let (mut text, mut negated, mut closer) = (String::new(), false, None);
    let mut chars = spec.chars().chain(['\n']);
    while let Some(c) = chars.next() {
        match (c, closer) {
            ('\\', _) => text.extend(chars.next()),
            ('~', None) if text.trim().is_empty() => negated = true,
            (':', None) if text.trim() == "exclude" => (text, negated) = (String::new(), true),
            ('[' | ',' | '\n', None) | ('\n', _) | (']', Some(']')) | ('"', Some('"')) => {
                let (word, is_tag) = (std::mem::take(&mut text).trim().to_lowercase(), c == ']');
                let terms = alternatives.last_mut().expect("there is always one");
                // `[.slow]` is short for `[.][slow]`.
                let short = word
                    .strip_prefix('.')
                    .filter(|rest| is_tag && !rest.is_empty())
                    .map(|rest| vec![".".into(), rest.into()]);
                if !word.is_empty() {
                    terms.extend(short.unwrap_or(vec![word]).into_iter().map(|text| Pattern { text, is_tag, negated }));
                    negated = false;
                }
                closer = (c == '[').then_some(']');
                if c == ',' {
                    alternatives.push(Vec::new());
                }
            }
            ('"', None) if text.trim().is_empty() => closer = Some('"'),
            _ => text.push(c),
        }
    }
    alternatives.retain(|terms| !terms.is_empty());
    alternatives
}

impl Pattern {
    /// A star is a wildcard only at either end.
    fn found(&self, name: &str, tags: &[String]) -> bool {
        let text = self.text.as_str();
        match (text.strip_prefix('*'), text.strip_suffix('*')) {
            _ if self.is_tag => tags.iter().any(|tag| tag.to_lowercase() == text),
            (Some(rest), Some(_)) => name.contains(rest.strip_suffix('*').unwrap_or(rest)),
            (Some(end), None) => name.ends_with(end),
            (None, Some(start)) => name.starts_with(start),
            (None, None) => name == text,
        }
    }
}

impl Specifications {
    pub fn new(entries: &[Entry]) -> Self {
        let mut named = HashMap::<String, Vec<usize>>::default();
        let mut others = Vec::new();
        for (at, entry) in entries.iter().enumerate() {
            let alternatives = match &entry.filter {
                Filter::Catch2(specification) => parse(specification),
                _ => Vec::new(),
            };
            if let [terms] = &alternatives[..]
                && let [Pattern { text, is_tag: false, negated: false }] = &terms[..]
                && !text.contains('*')
            {
                named.entry(text.clone()).or_default().push(at);
            } else {
                others.push((at, alternatives));
            }
        }
        Self { named, others }
    }
}

impl Coverage for Specifications {
    fn find(&self, name: &str, tags: &[String], flags: CaseFlags, covering: &mut Vec<usize>) {
        let name = name.to_lowercase();
        let is_hidden = flags.contains(CaseFlags::HIDDEN);
        // Ruling other cases out is not enough to bring a hidden one in.
        let must_be_asked_for = is_hidden && !flags.contains(CaseFlags::PICKED_BY_ANY_FILTER);
        let picks = |terms: &Vec<Pattern>| {
            terms.iter().all(|term| term.found(&name, tags) != term.negated)
                && (!must_be_asked_for || terms.iter().any(|term| !term.negated))
        };
        covering.extend(self.named.get(&name).into_iter().flatten());
        for (entry, alternatives) in &self.others {
            let covers = if alternatives.is_empty() { !is_hidden } else { alternatives.iter().any(picks) };
            if covers {
                covering.push(*entry);
            }
        }
        covering.sort_unstable();
    }
}
