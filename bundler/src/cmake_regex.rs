//! CMake's dialect of regular expressions.

use regex::bytes::{Regex, RegexBuilder};

/// Compiles an expression as CMake reads it. Only `^ $ . [] * + ? | ()` are special, a backslash
/// makes any character literal (so `\d` is the letter d), `.` matches a newline, and the anchors
/// are for the whole text.
pub fn cmake_regex(expression: &str) -> Result<Regex, String> {
    let literal =
        |byte: u8| if byte.is_ascii_alphanumeric() { char::from(byte).to_string() } else { format!("\\x{byte:02x}") };
    let invalid = |why: &str| format!("{expression:?} is not a valid regular expression: {why}");
    let (mut translated, mut bytes) = (String::new(), expression.bytes().peekable());
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => translated += &literal(bytes.next().ok_or_else(|| invalid("it ends in a backslash"))?),
            b'*' | b'+' | b'?' if translated.is_empty() || translated.ends_with(['*', '+', '?', '(', '|']) => {
                return Err(invalid("a repetition follows nothing"));
            }
            b'^' | b'$' | b'.' | b'*' | b'+' | b'?' | b'|' | b'(' | b')' => translated.push(byte.into()),
            b'[' => {
                translated += if bytes.next_if_eq(&b'^').is_some() { "[^" } else { "[" };
                // A backslash is literal here, and so are `]` and `-` where they could not be special.
                translated.extend(bytes.next_if(|&byte| byte == b']' || byte == b'-').map(literal));
                loop {
                    match bytes.next().ok_or_else(|| invalid("a `[` is not closed"))? {
                        b']' => break translated.push(']'),
                        b'-' if bytes.peek() != Some(&b']') => translated.push('-'),
                        byte => translated += &literal(byte),
                    }
                }
            }
            byte => translated += &literal(byte),
        }
    }
    let compiled = RegexBuilder::new(&translated).unicode(false).dot_matches_new_line(true).build();
    compiled.map_err(|why| invalid(why.to_string().lines().last().unwrap_or_default().trim_start_matches("error: ")))
}
