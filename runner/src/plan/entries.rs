//! Which of a suite's entries cover a case, by each framework's own rules for filters.

use foldhash::HashMap;
use rockrun_bundler::{Entry, Filter};
use rockrun_policy::sdk::GlobSet;

use crate::record::CaseFlags;

pub(super) struct Coverage<'a> {
    entries: &'a [Entry],
    /// The patterns of all gtest filters, each with its entry and whether it rules cases out.
    globs: GlobSet,
    owners: Vec<(usize, bool)>,
    /// Catch2 entries that ask for one case by name, by that name in lower case.
    named: HashMap<String, Vec<usize>>,
    /// Entries that must be tried one by one, with their Catch2 specification.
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
fn catch2_spec(spec: &str) -> Vec<Vec<Pattern>> {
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

impl<'a> Coverage<'a> {
    pub fn new(entries: &'a [Entry]) -> Self {
        let (mut globs, mut owners, mut named, mut others) =
            (Vec::new(), Vec::new(), HashMap::<_, Vec<_>>::default(), Vec::new());
        for (at, entry) in entries.iter().enumerate() {
            match &entry.filter {
                Filter::Gtest(filter) => {
                    // The filter splits at its first dash, and `-X` alone means all but X.
                    let (wanted, unwanted) = filter
                        .split_once('-')
                        .map_or((filter.as_str(), ""), |(a, b)| (if a.is_empty() { "*" } else { a }, b));
                    for (half, rules_out) in [(wanted, false), (unwanted, true)] {
                        globs.extend(half.split(':').filter(|glob| !glob.is_empty()));
                        owners.resize(globs.len(), (at, rules_out));
                    }
                }
                Filter::Catch2(spec) => match catch2_spec(spec) {
                    spec if spec.len() == 1
                        && matches!(&spec[0][..], [Pattern { text, is_tag: false, negated: false }] if !text.contains('*')) =>
                    {
                        named.entry(spec[0][0].text.clone()).or_default().push(at);
                    }
                    spec => others.push((at, spec)),
                },
                Filter::All => others.push((at, Vec::new())),
            }
        }
        Self { entries, globs: GlobSet::new(globs), owners, named, others }
    }

    /// Fills `covering` with the positions of the entries that would run the case.
    pub fn find(&self, name: &str, tags: &[String], flags: CaseFlags, covering: &mut Vec<usize>) {
        let (name, hidden) = (flags.own_name(name), flags.contains(CaseFlags::HIDDEN));
        covering.clear();
        if !self.owners.is_empty() {
            // An entry's patterns that rule cases out come after its others.
            let hits = self.globs.matches(name);
            let lasts = hits
                .chunk_by(|&a, &b| self.owners[a].0 == self.owners[b].0)
                .map(|hits| self.owners[hits[hits.len() - 1]]);
            covering.extend(lasts.filter(|(_, rules_out)| !rules_out).map(|(at, _)| at));
        }
        if !self.named.is_empty() {
            covering.extend(self.named.get(&name.to_lowercase()).into_iter().flatten());
        }
        let covers = |(at, spec): &&(usize, Vec<Vec<Pattern>>)| match &self.entries[*at].filter {
            Filter::Catch2(_) if !spec.is_empty() => {
                let name = name.to_lowercase();
                let holds = |terms: &Vec<Pattern>| terms.iter().all(|term| term.found(&name, tags) != term.negated);
                // Ruling other cases out is not enough to bring a hidden one in.
                spec.iter().any(|terms| {
                    holds(terms)
                        && (!hidden
                            || flags.contains(CaseFlags::PICKED_BY_ANY_FILTER)
                            || terms.iter().any(|term| !term.negated))
                })
            }
            _ => !hidden,
        };
        covering.extend(self.others.iter().filter(covers).map(|(at, _)| at));
        covering.sort_unstable();
    }
}
