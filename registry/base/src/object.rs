//! Immutable values named by the hash of their stored bytes.

use bytes::Bytes;

use crate::{
    Digest, Error, Result,
    codec::{self, Format, Header, Value},
    positional,
};

/// A type that is stored as an [`Object`].
pub trait Stored: Value {
    const FORMAT: Format;

    /// The other objects that this one needs.
    fn links(&self) -> Vec<Digest>;

    /// Checks what decoding alone cannot.
    fn validate(&self) -> Result<(), String>;
}

/// Stored bytes that are known to match their digest.
#[derive(Clone, Debug)]
pub struct Object {
    digest: Digest,
    format: Format,
    links: Vec<Digest>,
    bytes: Bytes,
}

impl Object {
    pub fn encode<T: Stored>(value: &T) -> Result<Self> {
        let links = value.links();
        let mut bytes = T::FORMAT.header();
        positional::append(&mut bytes, &links);
        value.write(&mut bytes);
        if bytes.len() > codec::MAX_BYTES {
            return Err(Error::Invalid(format!(
                "an object would take more than {} MiB",
                codec::MAX_BYTES >> 20
            )));
        }
        Ok(Self {
            digest: Digest::of(&bytes),
            format: T::FORMAT,
            links,
            bytes: bytes.into(),
        })
    }

    /// Accepts `bytes` only if they hash to `digest`.
    pub fn verify(digest: Digest, bytes: Bytes) -> Result<Self> {
        let what = format!("object {digest}");
        if Digest::of(&bytes) != digest {
            return Err(Error::corrupt(what, "its bytes do not match its hash"));
        }
        let (header, mut rest) = Header::read(&bytes, &what)?;
        let links = positional::take(&mut rest, &what)?;
        Ok(Self {
            digest,
            format: header.format,
            links,
            bytes,
        })
    }

    pub fn decode<T: Stored>(&self) -> Result<T> {
        let what = format!("object {}", self.digest);
        let (header, mut rest) = Header::read(&self.bytes, &what)?;
        let links: Vec<Digest> = positional::take(&mut rest, &what)?;
        let value =
            T::read(&header.current(T::FORMAT, rest, &what)?).map_err(|why| why.about(&what))?;
        if links != value.links() {
            return Err(Error::corrupt(what, "its list of links is wrong"));
        }
        value.validate().map_err(|why| Error::corrupt(what, why))?;
        Ok(value)
    }

    pub fn is<T: Stored>(&self) -> bool {
        self.format == T::FORMAT
    }

    pub fn digest(&self) -> Digest {
        self.digest
    }

    pub fn links(&self) -> &[Digest] {
        &self.links
    }

    pub fn bytes(&self) -> Bytes {
        self.bytes.clone()
    }
}

/// Everything that `root` needs, each object after those that it links to.
pub fn closure(
    root: Digest,
    mut load: impl FnMut(Digest) -> Result<Option<Object>>,
) -> Result<Vec<Object>> {
    enum Step {
        Enter(Digest),
        Leave(Object),
    }
    let mut ordered = Vec::new();
    let mut seen = foldhash::HashSet::default();
    let mut steps = vec![Step::Enter(root)];
    while let Some(step) = steps.pop() {
        match step {
            Step::Enter(digest) if seen.insert(digest) => {
                let Some(object) = load(digest)? else {
                    continue;
                };
                let links = object.links.clone();
                steps.push(Step::Leave(object));
                steps.extend(links.into_iter().rev().map(Step::Enter));
            }
            Step::Enter(_) => {}
            Step::Leave(object) => ordered.push(object),
        }
    }
    Ok(ordered)
}
