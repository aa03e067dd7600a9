//! `-k`, in pytest's grammar: words joined by `and`, `or`, `not` and parentheses.

use std::{
    fmt,
    iter::Peekable,
    str::{Chars, FromStr},
    vec::IntoIter,
};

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
    let mut tokens = Vec::new();
    let mut chars = text.chars().peekable();
    while let Some(c) = chars.next() {
        match c {
            _ if c.is_whitespace() => {}
            '(' => tokens.push(Token::Open),
            ')' => tokens.push(Token::Close),
            '"' | '\'' => tokens.push(quoted_word(c, &mut chars)?),
            _ => tokens.push(bare_word(c, &mut chars)?),
        }
    }
    Ok(tokens)
}

fn quoted_word(quote: char, chars: &mut Peekable<Chars>) -> Result<Token, String> {
    let mut word = String::new();
    loop {
        match chars.next().ok_or("a quote is not closed")? {
            end if end == quote => return Ok(Token::Word(word)),
            '\\' => {
                let escaped = chars.next_if(|&next| next == quote || next == '\\');
                word.push(escaped.unwrap_or('\\'));
            }
            other => word.push(other),
        }
    }
}

fn bare_word(first: char, chars: &mut Peekable<Chars>) -> Result<Token, String> {
    let mut word = String::from(first);
    while let Some(c) = chars.next_if(|&c| !c.is_whitespace() && c != '(' && c != ')') {
        word.push(c);
    }
    match word.as_str() {
        "and" => Ok(Token::And),
        "or" => Ok(Token::Or),
        "not" => Ok(Token::Not),
        _ if word.contains('*') => Err(format!(
            "`{word}` has a wildcard, and words already match anywhere in a name"
        )),
        _ => Ok(Token::Word(word)),
    }
}

fn any(tokens: &mut Tokens, depth: usize) -> Result<Node, String> {
    let mut choices = vec![all(tokens, depth)?];
    while tokens.next_if_eq(&Token::Or).is_some() {
        choices.push(all(tokens, depth)?);
    }
    Ok(Node::Any(choices))
}

fn all(tokens: &mut Tokens, depth: usize) -> Result<Node, String> {
    let mut terms = vec![term(tokens, depth)?];
    while tokens.next_if_eq(&Token::And).is_some() {
        terms.push(term(tokens, depth)?);
    }
    Ok(Node::All(terms))
}

fn term(tokens: &mut Tokens, depth: usize) -> Result<Node, String> {
    if depth > MAX_DEPTH {
        return Err(format!("it is nested more than {MAX_DEPTH} deep"));
    }
    match tokens.next() {
        Some(Token::Word(word)) => Ok(Node::Word(Box::new(
            memchr::memmem::Finder::new(&word.to_lowercase()).into_owned(),
        ))),
        Some(Token::Not) => Ok(Node::Not(Box::new(term(tokens, depth + 1)?))),
        Some(Token::Open) => {
            let inner = any(tokens, depth + 1)?;
            if tokens.next_if_eq(&Token::Close).is_none() {
                return Err("expected `and`, `or` or `)`".into());
            }
            Ok(inner)
        }
        _ => Err("expected a word, `not` or `(`".into()),
    }
}

impl FromStr for Expression {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut tokens: Tokens = tokens(text)?.into_iter().peekable();
        let root = if tokens.peek().is_none() {
            Node::All(Vec::new())
        } else {
            any(&mut tokens, 0)?
        };
        match tokens.next() {
            None => Ok(Self {
                text: text.trim().into(),
                root,
            }),
            Some(Token::Word(word)) => Err(format!(
                "expected `and` or `or` before `{word}`; quote a name that has spaces"
            )),
            Some(_) => Err("expected `and`, `or` or the end".into()),
        }
    }
}

impl Node {
    /// Evaluates in three-valued logic, where `None` is unknown. A word that is in none of the
    /// texts has the value `absent`.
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
                let occurs = texts
                    .iter()
                    .any(|text| word.find(text.as_bytes()).is_some());
                if occurs { Some(true) } else { absent }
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
        let plain = name
            .chars()
            .all(|c| c.is_alphanumeric() || "_./:-+[]<>".contains(c))
            && !["", "and", "or", "not"].contains(&name);
        if plain {
            name.into()
        } else {
            format!("\"{}\"", name.replace('\\', "\\\\").replace('"', "\\\""))
        }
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
        expression
            .parse::<Expression>()
            .unwrap()
            .matches(&["rocprim", &text.to_lowercase()])
    }

    #[test]
    fn precedence_is_not_then_and_then_or() {
        assert!(matches("hipcub or ROCPRIM", "Scan.Large"));
        assert!(matches("x or scan and not small", "Scan.Large"));
        assert!(!matches("(x or scan) and not large", "Scan.Large"));
        assert!(matches("not not test_a[1-2]", "t.py::test_a[1-2]"));
        assert!(matches("", "anything"));
        assert!(
            !"not rocprim"
                .parse::<Expression>()
                .unwrap()
                .may_match(&["rocprim"])
        );
        assert!(
            "hipcub"
                .parse::<Expression>()
                .unwrap()
                .may_match(&["rocprim"])
        );
    }

    #[test]
    fn mistakes_are_refused() {
        for text in [
            "a b",
            "a and",
            "(a",
            "a)",
            "or a",
            "\"a",
            "Conv*",
            &"(".repeat(10_000),
            &"not ".repeat(10_000),
        ] {
            assert!(text.parse::<Expression>().is_err(), "{text}");
        }
    }

    #[test]
    fn any_name_can_be_quoted() {
        let mut rng = fastrand::Rng::with_seed(5);
        for _ in 0..2_000 {
            let name: String = (0..rng.usize(1..8))
                .map(|_| {
                    rng.choice(["a", " ", "\"", "'", "\\", "(", "*", "é", "or"])
                        .unwrap()
                })
                .collect();
            assert!(matches(&Expression::quote(&name), &name), "{name}");
        }
    }
}
