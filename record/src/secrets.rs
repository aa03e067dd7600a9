//! The values that tests are given and a run must not store.

use std::{
    borrow::Cow, cmp::Reverse, collections::BTreeMap, fs::File, io, os::unix::fs::FileExt,
    path::Path,
};

use aho_corasick::AhoCorasick;

/// Values and numbers below these lengths, and these words, are not masked: they are settings that
/// occur all over ordinary output.
const MIN_LEN: usize = 4;
const MIN_NUMBER_LEN: usize = 8;
const SWITCHES: [&str; 7] = [
    "true", "false", "none", "null", "auto", "enabled", "disabled",
];

/// Each line of a multi-line value, such as a key, is a secret on its own if it is this long.
const MIN_LINE_LEN: usize = 16;

/// A file is searched in pieces of this size.
const PIECE: usize = 1 << 20;

/// Whether a value that is not stored is also masked.
pub fn is_maskable(value: &str) -> bool {
    let is_number = value
        .bytes()
        .all(|byte| byte.is_ascii_digit() || b"+-.,".contains(&byte));
    let least = if is_number { MIN_NUMBER_LEN } else { MIN_LEN };
    value.len() >= least && !SWITCHES.iter().any(|word| value.eq_ignore_ascii_case(word))
}

struct Secret {
    value: String,
    /// Stands for the value in a case's name.
    placeholder: String,
}

#[derive(Default)]
pub struct Secrets {
    /// The longest first.
    secrets: Vec<Secret>,
    finder: Option<AhoCorasick>,
}

impl Secrets {
    pub fn new(variables: &BTreeMap<String, String>) -> Self {
        let mut secrets = Vec::new();
        for (name, value) in variables.iter().filter(|(_, value)| is_maskable(value)) {
            secrets.push(Secret {
                value: value.clone(),
                placeholder: format!("${{{name}}}"),
            });
            for (line, number) in value.lines().map(str::trim).zip(1..) {
                if line != value && line.len() >= MIN_LINE_LEN {
                    secrets.push(Secret {
                        value: line.into(),
                        placeholder: format!("${{{name}_LINE_{number}}}"),
                    });
                }
            }
        }
        if secrets.is_empty() {
            return Self::default();
        }
        secrets.sort_by_key(|secret| Reverse(secret.value.len()));
        let finder = AhoCorasick::new(secrets.iter().map(|secret| &secret.value));
        Self {
            secrets,
            finder: Some(finder.expect("variables are far below the automaton's limits")),
        }
    }

    pub fn occur_in(&self, text: &str) -> bool {
        self.finder
            .as_ref()
            .is_some_and(|finder| finder.is_match(text))
    }

    /// Whether `bytes` stop part of the way through a secret of several lines.
    pub fn may_be_cut_off(&self, bytes: &[u8]) -> bool {
        let values = self.secrets.iter().map(|secret| secret.value.as_bytes());
        values
            .filter(|value| value.contains(&b'\n'))
            .any(|value| (1..value.len()).any(|len| bytes.ends_with(&value[..len])))
    }

    /// Overwrites each secret with stars, and says whether there were any.
    pub fn mask(&self, bytes: &mut [u8]) -> bool {
        let Some(finder) = &self.finder else {
            return false;
        };
        let found: Vec<_> = finder
            .find_overlapping_iter(&*bytes)
            .map(|found| found.range())
            .collect();
        for range in &found {
            bytes[range.clone()].fill(b'*');
        }
        !found.is_empty()
    }

    pub fn masked(&self, text: String) -> String {
        let mut bytes = text.into_bytes();
        self.mask(&mut bytes);
        String::from_utf8(bytes).expect("whole characters were replaced")
    }

    /// Masks a file where it lies, and says whether that changed it. Its length stays, so binary
    /// formats survive.
    pub fn mask_file(&self, path: &Path) -> io::Result<bool> {
        let Some(finder) = &self.finder else {
            return Ok(false);
        };
        let file = File::options().read(true).write(true).open(path)?;
        let size = file.metadata()?.len();
        let mut changed = false;
        for offset in (0..size).step_by(PIECE) {
            let mut bytes =
                vec![0; (size - offset).min((PIECE + finder.max_pattern_len()) as u64) as usize];
            file.read_exact_at(&mut bytes, offset)?;
            if self.mask(&mut bytes) {
                file.write_all_at(&bytes, offset)?;
                changed = true;
            }
        }
        Ok(changed)
    }

    /// A case's name with `${NAME}` for each secret. Unlike stars, that keeps names apart, and can
    /// be undone.
    pub fn conceal<'n>(&self, name: &'n str) -> Cow<'n, str> {
        if !self.occur_in(name) {
            return name.into();
        }
        let mut name = name.to_owned();
        for secret in &self.secrets {
            name = name.replace(&secret.value, &secret.placeholder);
        }
        name.into()
    }

    pub fn reveal(&self, name: &str) -> String {
        let mut name = name.to_owned();
        for secret in self.secrets.iter().rev() {
            name = name.replace(&secret.placeholder, &secret.value);
        }
        name
    }
}

#[test]
fn settings_are_not_secrets_and_concealed_names_come_back() {
    for setting in ["true", "False", "1024", "1048576", "0.001", "1", "yes"] {
        assert!(!is_maskable(setting), "{setting}");
    }
    let variables = [
        ("A", "swordfish"),
        ("B", "swordfish-2"),
        ("PIN", "12345678"),
    ];
    let secrets = Secrets::new(
        &variables
            .map(|(name, value)| (name.into(), value.into()))
            .into(),
    );
    let name = "Login.as/swordfish_swordfish-2_12345678";
    assert_eq!(secrets.conceal(name), "Login.as/${A}_${B}_${PIN}");
    assert_eq!(secrets.reveal(&secrets.conceal(name)), name);
}
