//! Cuts XML into tokens as it arrives. A case's output may be gigabytes of text, and a crash may
//! end the document anywhere.

use quick_xml::{
    escape::unescape,
    events::BytesStart,
    parser::{ElementParser, Parser},
};

/// A tag longer than this is not Catch2's.
const MAX_TAG: usize = 1 << 20;

pub(crate) enum Token<'a> {
    Open(&'a BytesStart<'a>),
    /// With its entities replaced. A run of text may come in pieces.
    Text(&'a [u8]),
    Close(&'a [u8]),
}

#[derive(Default)]
pub(crate) struct Tokens {
    /// The start of a tag or an entity whose end has not arrived.
    pending: Vec<u8>,
}

pub(crate) fn unescaped(text: &str) -> String {
    unescape(text).map_or_else(|_| text.to_owned(), Into::into)
}

pub(crate) fn attribute(tag: &BytesStart, name: &str) -> String {
    tag.try_get_attribute(name)
        .ok()
        .flatten()
        .map(|attribute| unescaped(&attribute.value))
        .unwrap_or_default()
}

impl Tokens {
    pub fn feed(&mut self, bytes: &[u8], mut each: impl FnMut(Token)) {
        self.pending.extend(bytes);
        let mut rest = self.pending.as_slice();
        while let Some(&first) = rest.first() {
            let len = match first {
                b'<' => ElementParser::Outside.feed(rest).map(|end| end + 1),
                b'&' => memchr::memchr(b';', rest).map(|end| end + 1),
                _ => Some(memchr::memchr2(b'<', b'&', rest).unwrap_or(rest.len())),
            };
            let len = match len {
                Some(len) => len,
                // Whatever is this long is not markup, so its first byte is passed on as text.
                None if rest.len() > MAX_TAG => 1,
                None => break,
            };
            let Some(token) = rest.split_off(..len) else {
                break;
            };
            match token {
                [b'<', b'?' | b'!', ..] => {}
                [b'<', b'/', name @ .., b'>'] => each(Token::Close(name)),
                [b'<', inside @ .., b'>'] => {
                    let content =
                        String::from_utf8_lossy(inside.strip_suffix(b"/").unwrap_or(inside));
                    let tag = BytesStart::from_content(
                        &*content,
                        content.find(' ').unwrap_or(content.len()),
                    );
                    each(Token::Open(&tag));
                    if inside.ends_with(b"/") {
                        each(Token::Close(tag.name().as_ref().as_bytes()));
                    }
                }
                [b'&', ..] => each(Token::Text(
                    unescaped(&String::from_utf8_lossy(token)).as_bytes(),
                )),
                text => each(Token::Text(text)),
            }
        }
        let used = self.pending.len() - rest.len();
        self.pending.drain(..used);
    }
}
