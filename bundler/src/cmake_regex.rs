//! CMake's dialect of regular expressions.

use std::{iter::Peekable, str::Bytes};

use regex::bytes::{Regex, RegexBuilder};

/// Compiles an expression as CMake reads it. Only `^ $ . [] * + ? | ()` are special, a backslash
/// makes any character literal (so `\d` is the letter d), `.` matches a newline, and the anchors
/// are for the whole text.
pub fn cmake_regex(expression: &str) -> Result<Regex, String> {
    let invalid = |why: &str| format!("{expression:?} is not a valid regular expression: {why}");
    let translated = translate(expression).map_err(invalid)?;
    RegexBuilder::new(&translated)
        .unicode(false)
        .dot_matches_new_line(true)
        .build()
        .map_err(|error| {
            // The earlier lines show the translation, which the user never wrote.
            let message = error.to_string();
            invalid(
                message
                    .lines()
                    .last()
                    .unwrap_or_default()
                    .trim_start_matches("error: "),
            )
        })
}

/// Rewrites an expression in the syntax of the `regex` crate.
fn translate(expression: &str) -> Result<String, &'static str> {
    let mut translated = String::new();
    let mut bytes = expression.bytes().peekable();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => translated += &literal(bytes.next().ok_or("it ends in a backslash")?),
            b'*' | b'+' | b'?'
                if translated.is_empty() || translated.ends_with(['*', '+', '?', '(', '|']) =>
            {
                return Err("a repetition follows nothing");
            }
            b'^' | b'$' | b'.' | b'*' | b'+' | b'?' | b'|' | b'(' | b')' => {
                translated.push(byte.into())
            }
            b'[' => translated += &translate_class(&mut bytes)?,
            byte => translated += &literal(byte),
        }
    }
    Ok(translated)
}

/// Reads a character class from just after its `[`. A backslash is literal in a class, and so are
/// `]` and `-` where they could not be special.
fn translate_class(bytes: &mut Peekable<Bytes>) -> Result<String, &'static str> {
    let mut class = String::from("[");
    if bytes.next_if_eq(&b'^').is_some() {
        class.push('^');
    }
    if let Some(first) = bytes.next_if(|&byte| byte == b']' || byte == b'-') {
        class += &literal(first);
    }
    loop {
        match bytes.next().ok_or("a `[` is not closed")? {
            b']' => return Ok(class + "]"),
            b'-' if bytes.peek() != Some(&b']') => class.push('-'),
            byte => class += &literal(byte),
        }
    }
}

fn literal(byte: u8) -> String {
    if byte.is_ascii_alphanumeric() {
        char::from(byte).to_string()
    } else {
        format!("\\x{byte:02x}")
    }
}
