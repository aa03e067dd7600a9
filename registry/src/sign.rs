//! Signatures made with SSH keys, in the form that `ssh-keygen -Y` uses. What is signed is the hash, in hex.

use std::path::Path;

use ssh_key::{HashAlg, LineEnding, PrivateKey, PublicKey, SshSig};

use crate::{Area, Digest, Error, Fetcher, Result, read_text, remote::Remote};

const NAMESPACE: &str = "rockrun";

pub struct SigningKey(PrivateKey);

/// The keys that a host trusts.
pub struct Signers {
    keys: Vec<PublicKey>,
    source: String,
}

/// An object's signatures: each is a line, which is its PEM form with `|` for newline.
fn signatures(place: &dyn Remote, digest: Digest) -> Result<Vec<String>> {
    let lines = place.read(&Area::Signatures.key(digest), |bytes| {
        Ok(String::from_utf8_lossy(&bytes).lines().map(str::to_owned).collect())
    });
    Ok(lines?.unwrap_or_default())
}

fn add(place: &dyn Remote, digest: Digest, lines: Vec<String>) -> Result<()> {
    let known = if lines.is_empty() { Vec::new() } else { signatures(place, digest)? };
    lines
        .iter()
        .filter(|line| !known.contains(line))
        .try_for_each(|line| place.append(&Area::Signatures.key(digest), line))
}

pub(crate) fn copy_signatures(from: &dyn Remote, to: &dyn Remote, digest: Digest) -> Result<()> {
    add(to, digest, signatures(from, digest)?)
}

impl SigningKey {
    pub fn read(path: &Path) -> Result<Self> {
        match PrivateKey::from_openssh(read_text(path)?.trim()) {
            Ok(key) if key.is_encrypted() => {
                Err(Error::Invalid(format!("{} has a passphrase; sign with a key that has none", path.display())))
            }
            key => key
                .map(Self)
                .map_err(|why| Error::Invalid(format!("{} is not an OpenSSH private key: {why}", path.display()))),
        }
    }

    pub fn sign(&self, place: &dyn Remote, digest: Digest) -> Result<()> {
        let signature = self
            .0
            .sign(NAMESPACE, HashAlg::Sha512, digest.to_string().as_bytes())
            .and_then(|signature| signature.to_pem(LineEnding::LF));
        let signature = signature.map_err(|why| Error::Invalid(format!("cannot sign with that key: {why}")))?;
        add(place, digest, vec![signature.trim_end().replace('\n', "|")])
    }
}

impl Signers {
    /// Reads lines of `PRINCIPALS [namespaces="…"] KEY`, as `ssh-keygen` does. Other options would narrow the trust, so are refused.
    pub fn read(path: &Path) -> Result<Self> {
        let (text, mut keys) = (read_text(path)?, Vec::new());
        let lines = text.lines().map(str::trim).zip(1..);
        for (line, number) in lines.filter(|(line, _)| !line.is_empty() && !line.starts_with('#')) {
            let mut words = line.split_whitespace().skip(1).peekable();
            let namespaces = words.next_if(|word| {
                word.starts_with("namespaces=\"") && word.matches('"').count() == 2 && word.ends_with('"')
            });
            let key = PublicKey::from_openssh(&words.take(2).collect::<Vec<_>>().join(" "));
            let key = key.map_err(|_| {
                Error::Invalid(format!("{}:{number}: this is not PRINCIPAL [namespaces=\"…\"] KEY", path.display()))
            })?;
            keys.extend(
                namespaces
                    .is_none_or(|list| list.split(['"', ',']).any(|name| name == NAMESPACE || name == "*"))
                    .then_some(key),
            );
        }
        Ok(Self { keys, source: path.display().to_string() })
    }
}

impl Fetcher<'_> {
    /// Refuses an object that none of the allowed signers has signed, if there is a list of them.
    pub fn require_signature(&self, digest: Digest) -> Result<()> {
        let Some(Signers { keys, source }) = self.signers else { return Ok(()) };
        let is_good = |line: &String| {
            let signature = SshSig::from_pem(line.replace('|', "\n"));
            signature.is_ok_and(|signature| {
                keys.iter().any(|key| key.verify(NAMESPACE, digest.to_string().as_bytes(), &signature).is_ok())
            })
        };
        for place in self.sources() {
            if let Some(good) = signatures(place, digest)?.into_iter().find(is_good) {
                return add(self.store.registry(), digest, vec![good]);
            }
        }
        Err(Error::Refused(format!("{digest} is not signed by any key in {source}")))
    }
}
