//! The commands of `docs/tutorial.md`, as they stand there.

use std::path::Path;

use crate::support::{REPOSITORY, ROCKRUN, World};

#[test]
fn the_tutorial_works_as_written() {
    let mut world = World::plain();
    let programs = Path::new(ROCKRUN).parent().unwrap();
    world.set("PATH", format!("{}:/usr/bin:/bin", programs.display()));
    world.write(
        "home/.gitconfig",
        "[user]\nname = test\nemail = test@example.com",
    );

    let tutorial = std::fs::read_to_string(format!("{REPOSITORY}/docs/tutorial.md")).unwrap();
    let mut script = format!("cd '{REPOSITORY}'\n");
    for block in tutorial.split("```sh\n").skip(1) {
        for line in block.lines().take_while(|line| *line != "```") {
            if let Some(server) = line.strip_suffix(" &") {
                // The usual port may be taken.
                script += &format!(
                    "exec 3< <(exec {server} --listen 127.0.0.1:0); read -u 3 address\n\
                     curl -s $address || true; kill $!\n"
                );
            } else {
                let (command, code) = line.split_once("# exits ").unwrap_or((line, "0"));
                script += &format!("code=0; {command} || code=$?; test $code = {code}\n");
            }
        }
    }
    let printed = world.shell(&script);
    let promises = [
        "PASSED: 61 passed",
        "more with this cause",
        ">new</span>",
        "changed files that the failures read (1):\n  changed libsum.so",
        "\ncommits: ",
        "altered: ",
    ];
    for promise in promises {
        assert!(printed.contains(promise), "no {promise} in {printed}");
    }
}
