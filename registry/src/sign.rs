//! Signatures made with SSH keys, in the form that `ssh-keygen -Y` uses. What is signed is the
//! hash, in hex.

use std::path::Path;

use ssh_key::{HashAlg, LineEnding, PrivateKey, PublicKey, SshSig};

use crate::{Area, Digest, Error, Result, attachment, read_text, remote::Remote};

const NAMESPACE: &str = "rockrun";

pub struct SigningKey(PrivateKey);

/// The keys that a host trusts.
pub struct Signers {
    keys: Vec<PublicKey>,
    /// The file that lists them.
    pub(crate) source: String,
}

/// Each signature is a line, which is its PEM form with `|` for newline.
pub(crate) fn add_signature(registry: &dyn Remote, digest: Digest, line: String) -> Result<()> {
    attachment::add(registry, &Area::Signatures.key(digest), &[line])
}

impl SigningKey {
    pub fn read(path: &Path) -> Result<Self> {
        let key = PrivateKey::from_openssh(read_text(path)?.trim()).map_err(|why| {
            Error::Invalid(format!(
                "{} is not an OpenSSH private key: {why}",
                path.display()
            ))
        })?;
        if key.is_encrypted() {
            return Err(Error::Invalid(format!(
                "{} has a passphrase; sign with a key that has none",
                path.display()
            )));
        }
        Ok(Self(key))
    }

    pub fn sign(&self, place: &dyn Remote, digest: Digest) -> Result<()> {
        let signature = self
            .0
            .sign(NAMESPACE, HashAlg::Sha512, digest.to_string().as_bytes())
            .and_then(|signature| signature.to_pem(LineEnding::LF));
        let signature =
            signature.map_err(|why| Error::Invalid(format!("cannot sign with that key: {why}")))?;
        add_signature(place, digest, signature.trim_end().replace('\n', "|"))
    }
}

impl Signers {
    /// Reads lines of `PRINCIPALS [namespaces="…"] KEY`, as `ssh-keygen` does. Other options are
    /// refused, since they would narrow the trust.
    pub fn read(path: &Path) -> Result<Self> {
        let text = read_text(path)?;
        let mut keys = Vec::new();
        for (line, number) in text.lines().map(str::trim).zip(1..) {
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            let mut words = line.split_whitespace().skip(1).peekable();
            let namespaces = words.next_if(|word| is_namespaces_option(word));
            let key = PublicKey::from_openssh(&words.take(2).collect::<Vec<_>>().join(" "));
            let key = key.map_err(|_| {
                Error::Invalid(format!(
                    "{}:{number}: this is not PRINCIPAL [namespaces=\"…\"] KEY",
                    path.display()
                ))
            })?;
            if namespaces.is_none_or(allows_our_namespace) {
                keys.push(key);
            }
        }
        Ok(Self {
            keys,
            source: path.display().to_string(),
        })
    }

    /// A signature of `digest` in the registry that one of these keys made.
    pub(crate) fn find_signature(
        &self,
        registry: &dyn Remote,
        digest: Digest,
    ) -> Result<Option<String>> {
        let message = digest.to_string();
        for line in attachment::lines(registry, &Area::Signatures.key(digest))? {
            let Ok(signature) = SshSig::from_pem(line.replace('|', "\n")) else {
                continue;
            };
            if self.keys.iter().any(|key| {
                key.verify(NAMESPACE, message.as_bytes(), &signature)
                    .is_ok()
            }) {
                return Ok(Some(line));
            }
        }
        Ok(None)
    }
}

fn is_namespaces_option(word: &str) -> bool {
    word.starts_with("namespaces=\"") && word.matches('"').count() == 2 && word.ends_with('"')
}

fn allows_our_namespace(option: &str) -> bool {
    option
        .split(['"', ','])
        .any(|name| name == NAMESPACE || name == "*")
}
