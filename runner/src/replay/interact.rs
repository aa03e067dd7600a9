//! A shell or a debugger in a failing process's sandbox.

use std::time::Instant;
use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use rockrun_bundler::userland::{HostLibraries, Linker, Place, TreeView};
use rockrun_framework as framework;
use rockrun_framework::{FIFO, Member};
use rockrun_record::{Launch, ProcessId, Target, shell_word};
use rockrun_registry::{IoResultExt, Tree};
use rockrun_sandbox::{Ending, HOST_ROOT, IO, Stdio};

use super::{Replay, with_fixtures};
use crate::{
    Error, Quiet, Result,
    launch::{Placement, invocation_of},
    process,
    replay::{BTreeSet, Trial},
    worker::{real_names, with_real_names},
};

/// The host's tools that a shell offers, where the host has them.
const TOOLS: [&str; 8] = [
    "gdb", "cuda-gdb", "rocgdb", "lldb", "strace", "ltrace", "less", "vi",
];

/// gdb otherwise starts its program through a shell and with more variables, which moves the stack.
const GDB_OPTIONS: &str = "-iex 'set startup-with-shell off' -iex 'unset environment LINES' -iex 'unset environment COLUMNS' \
    -iex 'unset environment TERM' -iex 'set libthread-db-search-path $pdir:$sdir'";

impl Replay<'_> {
    /// Runs `prefix` followed by the recorded command; or with no `prefix`, a shell in which
    /// `rerun` is that command.
    pub fn interact(&mut self, prefix: &[String]) -> Result<Ending> {
        let is_one_process = self
            .targets
            .iter()
            .all(|target| target.process == self.targets[0].process);
        let target = if is_one_process {
            self.targets[0]
        } else {
            self.single("a shell or a debugger")?
        };
        self.run_fixtures(target)?;

        let testbed = &self.recorded.testbed;
        let suite = self.recorded.suite_of(target.process);
        let tools = HostTools {
            env: &testbed.setup.surroundings.env,
            is_userland_the_hosts: testbed.uses_host_userland(suite)?,
        };
        let mut launch = self.launch_for_terminal(target.process)?;
        let own_words = launch.argv.len();
        match prefix.split_first() {
            Some((tool, arguments)) => {
                let program = tools
                    .offer(tool, &mut launch)
                    .unwrap_or_else(|| tool.clone());
                launch.argv = [&[program], arguments, &launch.argv].concat();
            }
            None => {
                for tool in TOOLS {
                    tools.offer(tool, &mut launch);
                }
                shell(&mut launch);
            }
        }

        let folder = testbed.sandbox.new_folder().doing(|| "run the sandbox")?;
        let placement = Placement {
            suite,
            workspace: self.workspace(suite, 0),
            devices: &self.recorded.first_devices_for(target.process),
            folder: &folder,
            output: &folder.path().join("output"),
        };
        let mut invocation = invocation_of(testbed, &launch, placement)?;
        if let Some(pins) = &mut invocation.pins {
            pins.recorded = self.recorded.record.clocks(target.process);
            pins.wrapper_words = launch.argv.len() - own_words;
        }
        let child = testbed.sandbox.start(invocation, Stdio::Terminal);
        match child
            .and_then(|child| process::wait(child, Instant::now(), &mut |_| None))
            .doing(|| "run the sandbox")?
        {
            (Ending::NotStarted(why), _) => Err(Error::cannot_run(why)
                .hint("the program must be in the bundle, or under /usr or /opt on this host")),
            (ending, _) => Ok(ending),
        }
    }

    fn run_fixtures(&self, target: Target) -> Result<()> {
        let mut fixtures = with_fixtures(
            self.recorded.record,
            &self.recorded.testbed.open.order,
            &[target],
        );
        fixtures.remove(&target.process);
        if !fixtures.is_empty() {
            self.execute_processes(
                &fixtures,
                &Trial {
                    targets: &[target],
                    only: None,
                    rounds: 1,
                },
                &Quiet,
            )?
            .discard()?;
        }
        Ok(())
    }

    fn launch_for_terminal(&self, process: ProcessId) -> Result<Launch> {
        let recorded = &self.recorded;
        if recorded.has_concealed_cases(process) {
            let cases = &recorded.record.process(process).start.cases;
            let planned: Vec<Member> = cases
                .iter()
                .map(|&id| Member::of(&recorded.record.plan, id))
                .collect();
            let names = real_names(&planned, &recorded.testbed.secrets);
            let mut launch = recorded.launch_without_cases(process)?;
            let framework = framework::of(recorded.testbed.suite(recorded.suite_of(process)));
            framework.select(
                &mut launch,
                &with_real_names(planned, &names),
                &self.listings[&process],
            );
            return Ok(launch);
        }
        let mut launch = recorded.launch(process)?;
        // With nobody following it, a framework's report goes to the terminal.
        for word in &mut launch.argv {
            if *word == format!("{IO}/{FIFO}") {
                *word = "/dev/stdout".into();
            }
        }
        Ok(launch)
    }
}

/// Makes the host's programs usable in a sandbox.
struct HostTools<'a> {
    env: &'a BTreeMap<String, String>,
    is_userland_the_hosts: bool,
}

impl HostTools<'_> {
    /// Adds a script that runs the tool, and returns its path. `None` if the host has no such tool.
    fn offer(&self, tool: &str, launch: &mut Launch) -> Option<String> {
        let name = Path::new(tool).file_name()?.to_str()?;
        let command = self.command_for(&self.find(tool)?);
        let is_gdb = name.ends_with("gdb");
        let mut script = String::from("#!/bin/sh\n");
        if let Some(terminal) = self.env.get("TERM")
            && (is_gdb || name == "less" || name == "vi")
        {
            script += &format!("export TERM={}\n", shell_word(terminal));
        }
        script += &format!(
            "exec {command} {} \"$@\"\n",
            if is_gdb { GDB_OPTIONS } else { "" }
        );
        launch.files.push((name.into(), script.into()));
        Some(format!("{IO}/{name}"))
    }

    /// Only what lies under `/usr` and `/opt` can be seen from a sandbox.
    fn find(&self, tool: &str) -> Option<PathBuf> {
        let mut folders: Vec<PathBuf> = self
            .env
            .get("PATH")
            .map(|list| std::env::split_paths(list).collect())
            .unwrap_or_default();
        folders.push("/usr/bin".into());
        let mut found = folders
            .iter()
            .filter_map(|folder| folder.join(tool).canonicalize().ok());
        found.find(|path| path.starts_with("/usr") || path.starts_with("/opt"))
    }

    /// Runs the program on the host's own loader and libraries, which may be newer than the
    /// bundle's.
    fn command_for(&self, program: &Path) -> String {
        if self.is_userland_the_hosts {
            return shell_word(&program.display().to_string());
        }
        let inside = |path: &Path| {
            format!(
                "{HOST_ROOT}{}",
                path.canonicalize().unwrap_or_default().display()
            )
        };
        let no_tree = Tree::default();
        let libraries = HostLibraries::new(Vec::new());
        let linker = Linker::new(
            TreeView {
                tree: &no_tree,
                on_disk: Box::new(|_| None),
                aliases: Vec::new(),
            },
            &libraries,
        );
        let place = Place::Host(program.to_owned());
        let Some(loader) = linker.elf(&place).and_then(|elf| elf.interpreter.clone()) else {
            return shell_word(&inside(program));
        };
        let closure = linker.closure(&place, &[]);
        let folders: BTreeSet<String> = closure
            .host
            .values()
            .filter_map(|path| Some(inside(path.parent()?)))
            .collect();
        let words = [
            inside(loader.as_ref()),
            "--library-path".into(),
            Vec::from_iter(folders).join(":"),
            inside(program),
        ];
        words.map(|word| shell_word(&word)).join(" ")
    }
}

/// Turns a launch into a shell. It first writes `rerun`, which starts the recorded command with the
/// recorded variables, after any words that it is given.
fn shell(launch: &mut Launch) {
    let script = r#"io=$1; shift
quote() { printf " '%s'" "$(printf %s "$1" | sed "s/'/'\\\\''/g")"; }
{ printf '#!/bin/sh\ncd'; quote "$PWD"; printf '\n[ $# = 0 ] || { tool=$(command -v "$1") && shift && set -- "$tool" "$@"; } || exit\nPATH='
  quote "$PATH" | cut -c2- | tr -d '\n'; printf '\nunset OLDPWD SHLVL PS1 _\nexec "$@"'; for word; do quote "$word"; done; echo; } >"$io/rerun"
chmod +x "$io/rerun"
echo 'This is the sandbox of the recorded process. `rerun` starts it, and `rerun gdb --args` debugs it.' >&2
export PATH="$io:$PATH" PS1='rockrun$ '
command -v bash >/dev/null && exec bash --norc --noprofile
exec sh"#;
    let recorded = std::mem::take(&mut launch.argv);
    launch.argv = ["/bin/sh", "-c", script, "sh", IO]
        .map(String::from)
        .into_iter()
        .chain(recorded)
        .collect();
}
