//! `-k`, in pytest's grammar: words joined by `and`, `or`, `not` and parentheses.

use std::{fmt, iter::Peekable, str::FromStr, vec::IntoIter};

const MAX_DEPTH: usize = 100;

/// A word matches where it occurs, in any case, in a suite's name, a case's name or a label.
#[derive(Clone, Debug)]
pub struct Expression {
    text: String,
    root: Node,
}

#[derive(Clone, Debug)]
enum Node {
    Word(Box<memchr::memmem::Finder<'static>>),
    Not(Box<Node>),
    All(Vec<Node>),
    Any(Vec<Node>),
}

#[derive(Debug, PartialEq)]
enum Token {
    Open,
    Close,
    And,
    Or,
    Not,
    Word(String),
}

type Tokens = Peekable<IntoIter<Token>>;

/// Beyond pytest, quotes make a word of anything, so that every name can be written.
fn tokens(text: &str) -> Result<Vec<Token>, String> {
    let (mut tokens, mut chars) = (Vec::new(), text.chars().peekable());
    while let Some(c) = chars.next() {
        tokens.push(match c {
            _ if c.is_whitespace() => continue,
            '(' => Token::Open,
            ')' => Token::Close,
            '"' | '\'' => {
                let mut word = String::new();
                loop {
                    match chars.next().ok_or("a quote is not closed")? {
                        end if end == c => break Token::Word(word),
                        '\\' => word.push(chars.next_if(|&next| next == c || next == '\\').unwrap_or('\\')),
                        other => word.push(other),
                    }
                }
            }
            _ => {
                let rest = std::iter::from_fn(|| chars.next_if(|&c| !c.is_whitespace() && c != '(' && c != ')'));
                match std::iter::once(c).chain(rest).collect::<String>().as_str() {
                    "and" => Token::And,
                    "or" => Token::Or,
                    "not" => Token::Not,
                    word if word.contains('*') => {
                        return Err(format!("`{word}` has a wildcard, and words already match anywhere in a name"));
                    }
                    word => Token::Word(word.into()),
                }
            }
        });
    }
    Ok(tokens)
}

fn any(tokens: &mut Tokens, depth: usize) -> Result<Node, String> {
    let mut choices = Vec::new();
    while choices.is_empty() || tokens.next_if_eq(&Token::Or).is_some() {
        let mut terms = Vec::new();
        while terms.is_empty() || tokens.next_if_eq(&Token::And).is_some() {
            terms.push(term(tokens, depth)?);
        }
        choices.push(Node::All(terms));
    }
    Ok(Node::Any(choices))
}

fn term(tokens: &mut Tokens, depth: usize) -> Result<Node, String> {
    match tokens.next() {
        _ if depth > MAX_DEPTH => Err(format!("it is nested more than {MAX_DEPTH} deep")),
        Some(Token::Word(word)) => {
            Ok(Node::Word(Box::new(memchr::memmem::Finder::new(&word.to_lowercase()).into_owned())))
        }
        Some(Token::Not) => Ok(Node::Not(Box::new(term(tokens, depth + 1)?))),
        Some(Token::Open) => {
            let inner = any(tokens, depth + 1)?;
            tokens.next_if_eq(&Token::Close).map(|_| inner).ok_or_else(|| "expected `and`, `or` or `)`".into())
        }
        _ => Err("expected a word, `not` or `(`".into()),
    }
}

impl FromStr for Expression {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut tokens: Tokens = tokens(text)?.into_iter().peekable();
        let root = if tokens.peek().is_none() { Node::All(Vec::new()) } else { any(&mut tokens, 0)? };
        match tokens.next() {
            None => Ok(Self { text: text.trim().into(), root }),
            Some(Token::Word(word)) => {
                Err(format!("expected `and` or `or` before `{word}`; quote a name that has spaces"))
            }
            Some(_) => Err("expected `and`, `or` or the end".into()),
        }
    }
}

impl Node {
    /// `None` if it depends on a word that `absent` leaves open.
    fn value(&self, texts: &[&str], absent: Option<bool>) -> Option<bool> {
        let decided_by = |nodes: &[Node], decisive: bool| {
            let mut value = Some(!decisive);
            for node in nodes {
                match node.value(texts, absent) {
                    Some(found) if found == decisive => return Some(decisive),
                    Some(_) => {}
                    None => value = None,
                }
            }
            value
        };
        match self {
            Self::Word(word) => {
                texts.iter().any(|text| word.find(text.as_bytes()).is_some()).then_some(true).or(absent)
            }
            Self::Not(inner) => inner.value(texts, absent).map(|value| !value),
            Self::All(nodes) => decided_by(nodes, false),
            Self::Any(nodes) => decided_by(nodes, true),
        }
    }
}

impl Expression {
    /// `texts` are in lower case.
    pub fn matches(&self, texts: &[&str]) -> bool {
        self.root.value(texts, Some(false)) == Some(true)
    }

    /// Whether it could match once more texts are known.
    pub fn may_match(&self, texts: &[&str]) -> bool {
        self.root.value(texts, None) != Some(false)
    }

    /// An expression that matches this name.
    pub fn quote(name: &str) -> String {
        let plain = name.chars().all(|c| c.is_alphanumeric() || "_./:-+[]<>".contains(c))
            && !["", "and", "or", "not"].contains(&name);
        if plain { name.into() } else { format!("\"{}\"", name.replace('\\', "\\\\").replace('"', "\\\"")) }
    }
}

impl fmt::Display for Expression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(expression: &str, text: &str) -> bool {
        expression.parse::<Expression>().unwrap().matches(&["rocprim", &text.to_lowercase()])
    }

    #[test]
    fn precedence_is_not_then_and_then_or() {
        assert!(matches("hipcub or ROCPRIM", "Scan.Large"));
        assert!(matches("x or scan and not small", "Scan.Large"));
        assert!(!matches("(x or scan) and not large", "Scan.Large"));
        assert!(matches("not not test_a[1-2]", "t.py::test_a[1-2]"));
        assert!(matches("", "anything"));
        assert!(!"not rocprim".parse::<Expression>().unwrap().may_match(&["rocprim"]));
        assert!("hipcub".parse::<Expression>().unwrap().may_match(&["rocprim"]));
    }

    #[test]
    fn mistakes_are_refused() {
        for text in ["a b", "a and", "(a", "a)", "or a", "\"a", "Conv*", &"(".repeat(10_000), &"not ".repeat(10_000)] {
            assert!(text.parse::<Expression>().is_err(), "{text}");
        }
    }

    #[test]
    fn any_name_can_be_quoted() {
        let mut rng = fastrand::Rng::with_seed(5);
        for _ in 0..2_000 {
            let name: String = (0..rng.usize(1..8))
                .map(|_| rng.choice(["a", " ", "\"", "'", "\\", "(", "*", "é", "or"]).unwrap())
                .collect();
            assert!(matches(&Expression::quote(&name), &name), "{name}");
        }
    }
}
