//! What rockrun reads from its own environment. The libraries read none of it themselves.

use std::{
    env,
    path::{Path, PathBuf},
};

use docker_credential::DockerCredential;
use rockrun_registry::{
    Signers, Store,
    remote::{Credentials, Login},
};
use rockrun_runner::{Error, Result};
use signal_hook::consts::SIGHUP;

/// These never reach a test, whatever is asked.
pub const TOKENS: [&str; 2] = ["ROCKRUN_TOKEN", "ROCKRUN_READ_TOKEN"];

/// A variable's value, unless it is empty.
pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The variables that are text.
pub fn variables() -> impl Iterator<Item = (String, String)> {
    env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
}

pub fn paths(name: &str) -> Vec<PathBuf> {
    env::var_os(name)
        .map(|list| {
            env::split_paths(&list)
                .filter(|path| !path.as_os_str().is_empty())
                .collect()
        })
        .unwrap_or_default()
}

pub fn credentials() -> Credentials {
    let [token, read_token] =
        TOKENS.map(|name| variable(name).map(|token| token.trim().to_owned()));

    let login = |host: &str| match docker_credential::get_credential(host)
        .or_else(|_| docker_credential::get_podman_credential(host))
    {
        Ok(DockerCredential::UsernamePassword(user, password)) => {
            Some(Login::Password(user, password))
        }
        Ok(DockerCredential::IdentityToken(token)) => Some(Login::IdentityToken(token)),
        Err(_) => None,
    };
    Credentials {
        token,
        read_token,
        aws: variables()
            .filter(|(name, _)| name.starts_with("AWS_"))
            .collect(),
        login: Some(login),
    }
}

pub fn store() -> Result<Store> {
    let mut store = Store::open(&store_path()?)?;
    if let Some(size) = variable("ROCKRUN_STORE_SIZE") {
        let size: bytesize::ByteSize = size.trim().parse().map_err(|_| {
            Error::input(format!(
                "ROCKRUN_STORE_SIZE is `{size}`, which is not a size"
            ))
            .hint("give one such as 50GB")
        })?;
        store.max_size = size.as_u64();
    }
    Ok(store)
}

/// The local store is in the data folder and not the cache folder, since it may hold the only copy
/// of a run.
fn store_path() -> Result<PathBuf> {
    let set = |name| {
        env::var_os(name)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    };
    let data = || set("XDG_DATA_HOME").or_else(|| Some(env::home_dir()?.join(".local/share")));
    let found = set("ROCKRUN_HOME").or_else(|| Some(data()?.join("rockrun")));
    found.ok_or_else(|| {
        Error::input("there is no home folder for the local store").hint("set ROCKRUN_HOME")
    })
}

/// Whether rockrun was started with SIGHUP ignored.
pub fn is_under_nohup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    ignored.is_some_and(|signals| signals & 1 << (SIGHUP - 1) != 0)
}

/// The keys whose signatures count, if this host insists on any.
pub fn allowed_signers(store: &Store) -> Result<Option<Signers>> {
    let usual = [
        store.path().join("allowed_signers"),
        "/etc/rockrun/allowed_signers".into(),
    ]
    .into_iter()
    .find(|path| path.symlink_metadata().is_ok());
    match variable("ROCKRUN_ALLOWED_SIGNERS")
        .map(PathBuf::from)
        .or(usual)
    {
        Some(path) => Ok(Some(Signers::read(&path)?)),
        None => Ok(None),
    }
}

/// The folders to hide from tests: the user's home, and the local store.
pub fn private_folders(store: &Store) -> Vec<PathBuf> {
    // A service's home may be `/` or a system folder, which cannot be hidden.
    let system = ["/", "/usr", "/usr/bin", "/usr/sbin"].map(Path::new);
    let mut private = Vec::new();
    for folder in env::home_dir().into_iter().chain([store.path().to_owned()]) {
        if let Ok(real) = folder.canonicalize()
            && !system.contains(&real.as_path())
        {
            private.push(real);
        }
    }
    private
}
