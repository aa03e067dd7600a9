//! Which entries cover a case, by the rules of Catch2's test specifications.

use std::mem;

use foldhash::HashMap;
use rockrun_bundler::{Entry, Filter};
use rockrun_record::CaseFlags;

use crate::Coverage;

pub(super) struct Specifications {
    /// Entries that ask for one case by name, by that name in lower case.
    named: HashMap<String, Vec<usize>>,
    /// Entries that must be tried one by one, each with its alternatives. An entry with no filter
    /// has none.
    others: Vec<(usize, Vec<Vec<Pattern>>)>,
}

/// One term of a Catch2 specification, in lower case.
#[derive(Debug, PartialEq)]
struct Pattern {
    text: String,
    is_tag: bool,
    negated: bool,
}

#[derive(Default)]
struct Parser {
    alternatives: Vec<Vec<Pattern>>,
    /// The finished terms of the alternative that is being read.
    terms: Vec<Pattern>,
    /// The text of the term that is being read.
    text: String,
    negated: bool,
    within: Within,
}

#[derive(Clone, Copy, Default)]
enum Within {
    #[default]
    Nothing,
    Brackets,
    Quotes,
}

impl Parser {
    /// Takes a character that is not escaped.
    fn read(&mut self, c: char) {
        match (c, self.within) {
            ('~', Within::Nothing) if self.text.trim().is_empty() => self.negated = true,
            (':', Within::Nothing) if self.text.trim() == "exclude" => {
                self.text.clear();
                self.negated = true;
            }
            ('"', Within::Nothing) if self.text.trim().is_empty() => self.within = Within::Quotes,
            ('[', Within::Nothing) => {
                self.end_name();
                self.within = Within::Brackets;
            }
            (',', Within::Nothing) => {
                self.end_name();
                self.end_alternative();
            }
            (']', Within::Brackets) => self.end_tag(),
            ('"', Within::Quotes) | ('\n', _) => self.end_name(),
            _ => self.text.push(c),
        }
    }

    /// Ends the term that is being read, and returns its text unless that is blank.
    fn take_text(&mut self) -> Option<String> {
        self.within = Within::Nothing;
        let text = mem::take(&mut self.text).trim().to_lowercase();
        if text.is_empty() { None } else { Some(text) }
    }

    fn end_name(&mut self) {
        let Some(text) = self.take_text() else { return };
        let negated = mem::take(&mut self.negated);
        self.terms.push(Pattern {
            text,
            is_tag: false,
            negated,
        });
    }

    fn end_tag(&mut self) {
        let Some(mut text) = self.take_text() else {
            return;
        };
        let negated = mem::take(&mut self.negated);
        // `[.slow]` is short for `[.][slow]`.
        if text.starts_with('.') && text != "." {
            self.terms.push(Pattern {
                text: ".".into(),
                is_tag: true,
                negated,
            });
            text.remove(0);
        }
        self.terms.push(Pattern {
            text,
            is_tag: true,
            negated,
        });
    }

    fn end_alternative(&mut self) {
        if !self.terms.is_empty() {
            self.alternatives.push(mem::take(&mut self.terms));
        }
    }
}

/// Commas separate alternatives, and all terms of one alternative must hold.
fn parse(spec: &str) -> Vec<Vec<Pattern>> {
    let mut parser = Parser::default();
    // The newline ends the last term.
    let mut chars = spec.chars().chain(['\n']);
    while let Some(c) = chars.next() {
        if c == '\\' {
            parser.text.extend(chars.next());
        } else {
            parser.read(c);
        }
    }
    parser.end_alternative();
    parser.alternatives
}

impl Pattern {
    /// A star is a wildcard only at either end.
    fn found(&self, name: &str, tags: &[String]) -> bool {
        let text = self.text.as_str();
        if self.is_tag {
            return tags.iter().any(|tag| tag.to_lowercase() == text);
        }
        match (text.strip_prefix('*'), text.strip_suffix('*')) {
            (Some(rest), Some(_)) => name.contains(rest.strip_suffix('*').unwrap_or(rest)),
            (Some(end), None) => name.ends_with(end),
            (None, Some(start)) => name.starts_with(start),
            (None, None) => name == text,
        }
    }
}

/// The name that a specification asks for, if it asks for nothing else.
fn only_name(alternatives: &[Vec<Pattern>]) -> Option<&str> {
    if let [terms] = alternatives
        && let [term] = &terms[..]
        && !term.is_tag
        && !term.negated
        && !term.text.contains('*')
    {
        Some(&term.text)
    } else {
        None
    }
}

pub(super) fn names_one_case(specification: &str) -> bool {
    only_name(&parse(specification)).is_some()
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
            if let Some(name) = only_name(&alternatives) {
                named.entry(name.to_owned()).or_default().push(at);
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
            terms
                .iter()
                .all(|term| term.found(&name, tags) != term.negated)
                && (!must_be_asked_for || terms.iter().any(|term| !term.negated))
        };
        covering.extend(self.named.get(&name).into_iter().flatten());
        for (entry, alternatives) in &self.others {
            let covers = if alternatives.is_empty() {
                !is_hidden
            } else {
                alternatives.iter().any(picks)
            };
            if covers {
                covering.push(*entry);
            }
        }
        covering.sort_unstable();
    }
}
