//! A scratch folder with its own store, and `rockrun` run in it under a cleared environment.

pub mod browser;
pub mod devices;
pub mod fixtures;
pub mod servers;

use std::{
    collections::BTreeMap,
    fs,
    io::{BufRead, BufReader},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use serde_json::Value;
use tempfile::TempDir;

pub const ROCKRUN: &str = env!("CARGO_BIN_EXE_rockrun");
pub const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

pub struct World {
    folder: TempDir,
    pub env: BTreeMap<String, String>,
}

#[derive(Debug)]
pub struct Finished {
    pub code: i32,
    pub out: String,
    pub err: String,
}

/// A finished run, with its `--json`.
pub struct Results {
    pub finished: Finished,
    pub json: Value,
}

/// A process that is killed when the test ends.
pub struct Running(pub Child);

impl World {
    pub fn new() -> Self {
        Self::under(&std::env::temp_dir())
    }

    pub fn under(parent: &Path) -> Self {
        // Awkward on purpose: mount options and search paths have their own uses for commas and
        // spaces.
        Self::of(
            tempfile::Builder::new()
                .prefix("rockrun é, ")
                .tempdir_in(parent)
                .unwrap(),
        )
    }

    /// With a path that other programs can take too.
    pub fn plain() -> Self {
        Self::of(tempfile::tempdir().unwrap())
    }

    fn of(folder: TempDir) -> Self {
        let mut world = Self {
            folder,
            env: BTreeMap::new(),
        };
        world.set("PATH", "/usr/bin:/bin");
        // Each test has a store of its own, and the default base takes gigabytes.
        world.set("ROCKRUN_BASE", "minimal");
        world.set("HOME", world.folder("home").display());
        world.set("ROCKRUN_DEVICE_ROOT", world.folder("devices").display());
        world.switch_store("store");
        world
    }

    pub fn set(&mut self, name: &str, value: impl ToString) {
        self.env.insert(name.into(), value.to_string());
    }

    /// From now on uses an empty store.
    pub fn switch_store(&mut self, name: &str) {
        self.set("ROCKRUN_HOME", self.folder(name).display());
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.folder.path().join(path)
    }

    pub fn folder(&self, path: &str) -> PathBuf {
        fs::create_dir_all(self.path(path)).unwrap();
        self.path(path)
    }

    /// A file that starts with `#!` is made executable.
    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, &content).unwrap();
        if content.as_ref().starts_with(b"#!") {
            fs::set_permissions(&path, PermissionsExt::from_mode(0o755)).unwrap();
        }
        path
    }

    pub fn read(&self, path: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(path)).unwrap_or_default()).into_owned()
    }

    pub fn install(&self, source: &Path, path: &str) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::copy(source, self.path(path)).unwrap();
    }

    /// Any program, in this world's folder and environment.
    pub fn program(&self, program: impl AsRef<std::ffi::OsStr>, line: &str) -> Command {
        let mut command = Command::new(program);
        command
            .args(shlex::split(line).expect(line))
            .env_clear()
            .envs(&self.env)
            .current_dir(self.folder.path())
            .stdin(Stdio::null());
        command
    }

    pub fn command(&self, line: &str) -> Command {
        self.program(ROCKRUN, line)
    }

    pub fn rockrun(&self, line: &str) -> Finished {
        finish(&mut self.command(line))
    }

    /// Runs a shell script that must succeed, and returns its output.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        finish(self.program("bash", "-euo pipefail -c").arg(script))
            .expect(0)
            .out
    }

    /// Packs `dist` with these suites under the tag `t`, and returns the hash.
    #[track_caller]
    pub fn pack(&self, suites: &str) -> String {
        self.folder("dist");
        let (top, tables) = suites.split_at(suites.find("[[").unwrap_or(0));
        self.write(
            "rockrun.toml",
            format!("name = 'test'\n{top}\n[[artifact]]\npath = 'dist'\n{tables}"),
        );
        self.rockrun("pack --tag t").hash()
    }

    /// Packs the stand-in gtest binary as the suite `g`, with these arguments and further keys.
    #[track_caller]
    pub fn pack_gtest(&self, arguments: &str, more: &str) -> String {
        self.install(fixtures::gtest(), "dist/bin/standin");
        self.pack(&(gtest_suite("g", arguments) + more))
    }

    /// Packs CTest entries over the wayward gtest binary, each as a name and a command. `variables`
    /// are theirs, apart by `;`.
    #[track_caller]
    pub fn pack_entries(&self, variables: &str, entries: &[(&str, &str)]) {
        self.install(&fixtures::wayward_gtest(), "dist/test");
        let mut file = String::new();
        for (name, command) in entries {
            file += &format!("add_test({name} {command})\n");
            file +=
                &format!("set_tests_properties({name} PROPERTIES ENVIRONMENT \"{variables}\")\n");
        }
        self.write("dist/CTestTestfile.cmake", file);
        self.rockrun("pack dist --tag t").expect(0);
    }

    /// Packs as [`pack`](Self::pack) does, with a rule for each glob and action.
    #[track_caller]
    pub fn pack_with_rules(&self, suites: &str, rules: &[(&str, &str)]) {
        let rule = |(glob, action): &(&str, &str)| {
            format!("[[rule]]\ntests = ['{glob}']\naction = '{action}'\nreason = 'why'\n")
        };
        self.write("rules.toml", rules.iter().map(rule).collect::<String>());
        self.pack(&format!("{suites}\n[policy]\nrules = 'rules.toml'"));
    }

    /// The options that give tests a folder in which to leave marks, as `$SHARED`.
    pub fn shared(&self) -> String {
        format!(
            "--mount '{0}:rw' --env 'SHARED={0}'",
            self.folder("shared").display()
        )
    }

    pub fn results(&self, line: &str) -> Results {
        self.results_of(self.command(line))
    }

    pub fn results_of(&self, mut command: Command) -> Results {
        let finished = finish(command.args(["--json", "results.json"]));
        Results {
            finished,
            json: serde_json::from_str(&self.read("results.json")).unwrap_or_default(),
        }
    }

    /// Starts `rockrun serve`, and returns it with its address.
    pub fn serve(&self, line: &str) -> (Running, String) {
        let mut server = Running(
            self.command(&format!("serve {line}"))
                .stdout(Stdio::piped())
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
        );
        let address = BufReader::new(server.0.stdout.take().unwrap())
            .lines()
            .next()
            .expect("the server did not start")
            .unwrap();
        (server, address)
    }

    /// Every file under a folder.
    pub fn files(&self, path: &str) -> Vec<PathBuf> {
        let mut files: Vec<PathBuf> = self
            .shell(&format!("find '{path}' -type f"))
            .lines()
            .map(|line| self.path(line))
            .collect();
        files.sort();
        files
    }
}

pub fn gtest_suite(name: &str, arguments: &str) -> String {
    let words: Vec<&str> = ["bin/standin"]
        .into_iter()
        .chain(arguments.split_whitespace())
        .collect();
    format!(
        "[[suite]]\nname = '{name}'\nkind = 'gtest'\ncommand = {}\n",
        serde_json::json!(words)
    )
}

pub fn script_suite(name: &str, script: &str) -> String {
    format!(
        "[[suite]]\nname = '{name}'\nkind = 'command'\ncommand = {}\n",
        serde_json::json!(["bash", "-euc", script])
    )
}

pub fn finish(command: &mut Command) -> Finished {
    let output = command
        .output()
        .unwrap_or_else(|why| panic!("cannot run {command:?}: {why}; run scripts/setup"));
    let [out, err] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    Finished {
        code: output.status.code().unwrap_or(-1),
        out,
        err,
    }
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(90);
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

impl Finished {
    #[track_caller]
    pub fn expect(self, code: i32) -> Self {
        assert_eq!(self.code, code, "\n{}\n{}", self.out, self.err);
        self
    }

    /// Checks that stdout or stderr has this text.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(
            self.out.contains(text) || self.err.contains(text),
            "no {text:?} in\n{}\n{}",
            self.out,
            self.err
        );
        self
    }

    /// The hash that is all of stdout.
    #[track_caller]
    pub fn hash(self) -> String {
        let hash = self.expect(0).out.trim_end().to_owned();
        assert!(
            hash.len() == 64 && hash.bytes().all(|byte| byte.is_ascii_hexdigit()),
            "{hash:?}"
        );
        hash
    }
}

impl Results {
    #[track_caller]
    pub fn expect(self, code: i32) -> Self {
        Self {
            finished: self.finished.expect(code),
            ..self
        }
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        Self {
            finished: self.finished.says(text),
            ..self
        }
    }

    pub fn run(&self) -> &str {
        self.json["run"].as_str().unwrap()
    }

    pub fn cases(&self) -> &[Value] {
        self.json["cases"].as_array().unwrap()
    }

    /// One field of every case, by name.
    pub fn field(&self, key: &str) -> BTreeMap<&str, &str> {
        self.cases()
            .iter()
            .map(|case| {
                (
                    case["name"].as_str().unwrap(),
                    case[key].as_str().unwrap_or_default(),
                )
            })
            .collect()
    }

    /// Checks the status of every case, written as `name=status`, apart by `;` or by spaces.
    #[track_caller]
    pub fn statuses(self, expected: &str) -> Self {
        let pairs: Vec<&str> = if expected.contains(';') {
            expected.split(';').collect()
        } else {
            expected.split_whitespace().collect()
        };
        let expected: BTreeMap<&str, &str> = pairs
            .iter()
            .filter_map(|pair| pair.trim().rsplit_once('='))
            .collect();
        assert_eq!(
            self.field("status"),
            expected,
            "\n{}\n{}",
            self.finished.out,
            self.finished.err
        );
        self
    }

    /// Checks the errors outside any case, by a part of each message.
    #[track_caller]
    pub fn errors(self, expected: &[&str]) -> Self {
        let found: Vec<&str> = self.json["errors"]
            .as_array()
            .unwrap()
            .iter()
            .map(|error| error["message"].as_str().unwrap())
            .collect();
        let all_there = expected
            .iter()
            .all(|part| found.iter().any(|message| message.contains(part)));
        assert!(
            all_there && found.len() == expected.len(),
            "{found:?} are not {expected:?}\n{}",
            self.finished.out
        );
        self
    }

    pub fn processes(&self) -> &[Value] {
        self.json["processes"].as_array().unwrap()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
