//! A shell or a debugger in a failing process's sandbox.

use std::path::{Path, PathBuf};

use rockrun_bundler::userland::{HostLibraries, Linker, Place, TreeView};
use rockrun_registry::{IoResultExt, Tree};

use super::{Replay, with_fixtures};
use crate::{
    Error, Quiet, Result,
    launch::Placement,
    process,
    record::{Channel, Launch},
    report::shell_word,
    sandbox::{Ending, HOST_ROOT, IO, Level},
};

/// The host's tools that a shell offers, where the host has them.
const TOOLS: [&str; 8] = ["gdb", "cuda-gdb", "rocgdb", "lldb", "strace", "ltrace", "less", "vi"];

/// gdb otherwise starts its program through a shell and with more variables, which moves the stack.
const GDB_OPTIONS: &str = "-iex 'set startup-with-shell off' -iex 'unset environment LINES' -iex 'unset environment COLUMNS' \
    -iex 'unset environment TERM' -iex 'set libthread-db-search-path $pdir:$sdir'";

impl Replay<'_> {
    /// A script that runs one of the host's programs on the host's own loader and libraries, which
    /// may be newer than the bundle's.
    fn wrapper(&self, name: &str, uses_host: bool) -> Option<String> {
        let path = self
            .session
            .setup
            .surroundings
            .env
            .get("PATH")
            .map(|list| std::env::split_paths(list).collect::<Vec<_>>())
            .unwrap_or_default();
        let folders = path.into_iter().chain(["/usr/bin".into()]);
        let visible = |path: &PathBuf| ["/usr", "/opt"].iter().any(|folder| path.starts_with(folder));
        let program = folders.filter_map(|folder| folder.join(name).canonicalize().ok()).find(visible)?;
        let (empty, host) = (Tree::default(), HostLibraries::new(Vec::new()));
        let linker = Linker::new(TreeView { tree: &empty, on_disk: Box::new(|_| None), aliases: Vec::new() }, &host);
        let place = Place::Host(program.clone());
        let inside = |path: &Path| {
            format!("{}{}", if uses_host { "" } else { HOST_ROOT }, path.canonicalize().unwrap_or_default().display())
        };
        let mut command = shell_word(&inside(&program));
        if let Some(loader) = linker.elf(&place).and_then(|elf| elf.interpreter.clone()).filter(|_| !uses_host) {
            let folders: std::collections::BTreeSet<String> =
                linker.closure(&place, &[]).host.values().filter_map(|path| Some(inside(path.parent()?))).collect();
            command = format!(
                "{} --library-path {} {command}",
                shell_word(&inside(loader.as_ref())),
                shell_word(&Vec::from_iter(folders).join(":"))
            );
        }
        let options = if name.ends_with("gdb") { GDB_OPTIONS } else { "" };
        let terminal = self
            .session
            .setup
            .surroundings
            .env
            .get("TERM")
            .filter(|_| name.ends_with("gdb") || name == "less" || name == "vi");
        let terminal = terminal.map(|name| format!("export TERM={}\n", shell_word(name))).unwrap_or_default();
        Some(format!("#!/bin/sh\n{terminal}exec {command} {options} \"$@\"\n"))
    }

    /// Runs `prefix` followed by the recorded command; or with no `prefix`, a shell in which `rerun` is that command.
    pub fn interact(&mut self, prefix: &[String]) -> Result<Ending> {
        let target = match self.targets.iter().all(|target| target.process == self.targets[0].process) {
            true => self.targets[0],
            false => self.single("a shell or a debugger")?,
        };
        let mut fixtures = with_fixtures(self.original, &self.workspaces, &[target]);
        fixtures.remove(&target.process);
        if !fixtures.is_empty() {
            self.execute_processes(&fixtures, &[target], None, 1, &Quiet)?.discard()?;
        }
        let (session, suite) = (&self.session, self.original.process(target.process).start.suite);
        let mut launch = self.launch(target.process)?;
        if self.has_concealed_cases(target.process) {
            let cases = &self.original.process(target.process).start.cases;
            let names: Vec<String> =
                cases.iter().map(|&id| session.secrets.reveal(self.original.plan.name(id))).collect();
            let members: Vec<_> = cases
                .iter()
                .zip(&names)
                .map(|(&id, name)| crate::framework::Member { name, ..self.original.plan.member(id) })
                .collect();
            let framework = crate::framework::of(&session.bundle.suites[suite as usize]);
            launch = self.launch_without_cases(target.process)?;
            framework.select(&mut launch, &members, &self.listings[&target.process]);
        }
        // With nobody following it, a framework's report goes to the terminal.
        if launch.channel == Channel::Fifo {
            launch
                .argv
                .iter_mut()
                .filter(|word| **word == format!("{IO}/{}", crate::framework::FIFO))
                .for_each(|word| *word = "/dev/stdout".into());
        }
        let uses_host = session.sandbox.level != Level::Namespaces || session.files_of(suite).1.is_none();
        let tools = if prefix.is_empty() { TOOLS.to_vec() } else { vec![prefix[0].as_str()] };
        let wrappers = tools.into_iter().filter_map(|tool| {
            Some((Path::new(tool).file_name()?.to_str()?.to_owned(), self.wrapper(tool, uses_host)?.into()))
        });
        let wrappers: Vec<_> = wrappers.collect();
        let first = wrappers.first().filter(|_| !prefix.is_empty()).map(|(name, _)| format!("{IO}/{name}"));
        launch.files.extend(wrappers);
        if prefix.is_empty() {
            shell(&mut launch);
        } else {
            launch.argv = first
                .or_else(|| prefix.first().cloned())
                .into_iter()
                .chain(prefix[1..].iter().cloned())
                .chain(launch.argv)
                .collect();
        }
        let (folder, devices) =
            (session.folder()?, Vec::from_iter(0..session.gpus_as_recorded(self.original, target.process) as usize));
        let placement = Placement {
            suite,
            workspace: self.workspace(suite, 0),
            devices: &devices,
            folder: &folder,
            output: &folder.0.join("output"),
        };
        let ending = session.start(&launch, &placement, None).and_then(|child| process::wait(child, &mut || None));
        match ending.doing(|| "run the sandbox")? {
            Ending::NotStarted(why) => {
                Err(Error::cannot_run(why)
                    .hint("the program must be in the bundle, or under /usr or /opt on this host"))
            }
            ending => Ok(ending),
        }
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
    launch.argv = ["/bin/sh", "-c", script, "sh", IO].map(String::from).into_iter().chain(recorded).collect();
}
