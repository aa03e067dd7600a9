//! The commit that a bundle was built from. Several commits can give the same bundle, so each
//! bundle has a log of them, whose lines are `TIME JSON`.

use std::fmt;

use rockrun_registry::{Area, Digest, Error, Fetcher, Result, Store, attachment, remote::Remote};

use crate::Source;

/// In bytes. Four such fields fit a line that a server accepts, however they are escaped.
const MAX_FIELD: usize = 2_000;

/// Oldest first. A line that cannot be read is passed over, since nothing depends on it.
fn history(registry: &dyn Remote, bundle: Digest) -> Result<Vec<(u64, Source)>> {
    let parse = |line: &String| {
        let (time, json) = line.split_once(' ')?;
        Some((time.parse().ok()?, serde_json::from_str(json).ok()?))
    };
    let lines = attachment::lines(registry, &Area::Commits.key(bundle))?;
    let mut entries: Vec<(u64, Source)> = lines.iter().filter_map(parse).collect();
    entries.sort_by_key(|(time, _)| *time);
    Ok(entries)
}

impl Source {
    /// The source that was noted last. With a `time`, it is the last one noted by then, or else the first.
    pub fn of(registry: &dyn Remote, bundle: Digest, time: Option<u64>) -> Result<Option<Self>> {
        let mut entries = history(registry, bundle)?;
        if let Some(time) = time {
            let earlier = entries.partition_point(|(noted, _)| *noted <= time);
            entries.truncate(earlier.max(1));
        }
        Ok(entries.pop().map(|(_, source)| source))
    }

    /// Brings the registry's notes into the local store, if it answers at the first try.
    pub fn refresh(fetcher: &Fetcher, bundle: Digest) {
        let key = Area::Commits.key(bundle);
        if let Some(remote) = fetcher.remote
            && let Ok(Some(log)) = remote.get(&key)
        {
            let _ = attachment::add(fetcher.store.registry(), &key, &attachment::split(&log));
        }
    }

    /// Like [`of`](Self::of), from both the local store and the registry.
    pub fn fetch(fetcher: &Fetcher, bundle: Digest, time: Option<u64>) -> Result<Option<Self>> {
        Self::refresh(fetcher, bundle);
        Self::of(fetcher.store.registry(), bundle, time)
    }

    /// Notes this beside a bundle in the local store, less any credentials.
    pub fn note(self, store: &Store, bundle: Digest) -> Result<()> {
        let source = Self {
            repository: without_credentials(&self.repository),
            job: without_user(&self.job),
            ..self
        };
        for (name, value) in source.fields() {
            if value.len() > MAX_FIELD || value.contains(char::is_control) {
                return Err(Error::Invalid(format!(
                    "the {name} must be one line of at most {MAX_FIELD} bytes"
                )));
            }
        }
        let registry = store.registry();
        let latest = Self::of(registry, bundle, None)?;
        if source == Self::default() || latest.as_ref() == Some(&source) {
            return Ok(());
        }
        let json = serde_json::to_string(&source).expect("strings can be written");
        let line = format!("{} {json}", rockrun_registry::now());
        registry.append(&Area::Commits.key(bundle), &line)
    }

    /// The fields that are known, by name.
    pub fn fields(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let all = [
            ("commit", &*self.commit),
            ("branch", &self.branch),
            ("repository", &self.repository),
            ("job", &self.job),
        ];
        all.into_iter().filter(|(_, value)| !value.is_empty())
    }

    pub fn short_commit(&self) -> &str {
        let is_hash = self.commit.bytes().all(|byte| byte.is_ascii_hexdigit());
        if is_hash && self.commit.len() > 12 {
            &self.commit[..12]
        } else {
            &self.commit
        }
    }

    /// The repository's web page, as GitHub, GitLab and Gitea would have it.
    fn web_page(&self) -> Option<String> {
        let address = self.repository.trim_end_matches('/').trim_suffix(".git");
        match address.split_once("://") {
            Some(("http" | "https", _)) => Some(address.into()),
            Some(("ssh", rest)) => {
                let (authority, path) = rest.split_once('/')?;
                Some(format!("https://{}/{path}", authority.split(':').next()?))
            }
            Some(_) => None,
            None => {
                let (host, path) = address.split_once(':')?;
                let is_host = host.contains('.') && !host.contains('/');
                is_host.then(|| format!("https://{host}/{path}"))
            }
        }
    }

    pub fn commit_page(&self) -> Option<String> {
        Some(format!("{}/commit/{}", self.web_page()?, self.commit))
    }
}

/// A URL without the user and password before its host.
fn without_user(url: &str) -> String {
    let Some((scheme, rest)) = url.split_once("://") else {
        return url.into();
    };
    let authority = rest.split('/').next().unwrap_or_default();
    let host = authority.rfind('@').map_or(0, |at| at + 1);
    format!("{scheme}://{}", &rest[host..])
}

/// A git remote without its user, password or query. Git takes passwords with any character in
/// them, so all goes up to the last `@`.
fn without_credentials(remote: &str) -> String {
    let (scheme, rest) = match remote.find("://") {
        Some(at) => remote.split_at(at + "://".len()),
        None if remote.starts_with(['/', '.']) => return remote.into(),
        None => ("", remote),
    };
    let from_host = rest.rsplit('@').next().unwrap_or_default();
    let address = from_host.split(['?', '#']).next().unwrap_or_default();
    format!("{scheme}{address}")
}

/// The commits after one source, up to another.
pub struct CommitRange<'a> {
    before: &'a Source,
    after: &'a Source,
}

impl<'a> CommitRange<'a> {
    /// `None` unless both commits are known, and differ.
    pub fn new(before: Option<&'a Source>, after: Option<&'a Source>) -> Option<Self> {
        let (before, after) = before.zip(after)?;
        if before.commit.is_empty() || after.commit.is_empty() || before.commit == after.commit {
            return None;
        }
        Some(Self { before, after })
    }

    /// The web page that lists them.
    pub fn page(&self) -> Option<String> {
        let repository = self.after.web_page()?;
        if self.before.web_page()? != repository {
            return None;
        }
        let (first, last) = (&self.before.commit, &self.after.commit);
        Some(format!("{repository}/compare/{first}...{last}"))
    }
}

/// As `git log` takes it.
impl fmt::Display for CommitRange<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [first, last] = [self.before, self.after].map(Source::short_commit);
        write!(f, "{first}..{last}")
    }
}

#[test]
fn a_remote_loses_its_credentials_and_leads_to_a_page() {
    let remotes = [
        "https://example.com/gpu/fft.git",
        "https://token@example.com/gpu/fft",
        "https://ci:p@ss/w#rd@example.com/gpu/fft.git/",
        "https://example.com/gpu/fft?private_token=token",
        "ssh://git@example.com:2222/gpu/fft.git",
        "git@example.com:gpu/fft.git",
    ];
    for remote in remotes {
        let source = Source {
            repository: without_credentials(remote),
            ..Source::default()
        };
        assert!(!source.repository.contains(['@', '?']), "{remote}");
        assert_eq!(source.web_page().unwrap(), "https://example.com/gpu/fft");
    }
    assert_eq!(without_credentials("/srv/job@2/fft"), "/srv/job@2/fft");
    let job = without_user("https://ci:token@example.com/job/fft@2/7");
    assert_eq!(job, "https://example.com/job/fft@2/7");
}
