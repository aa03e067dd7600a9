//! Separates what selects cases from the rest of a test program's command line.

use crate::{Filter, Kind};

/// Catch2's options that take no value.
const CATCH2_SWITCHES: [&str; 14] = [
    "-s",
    "--success",
    "-b",
    "--break",
    "-e",
    "--nothrow",
    "-i",
    "--invisibles",
    "-a",
    "--abort",
    "-#",
    "--filenames-as-tags",
    "--skip-benchmarks",
    "--allow-running-no-tests",
];

/// Catch2's options that rockrun sets itself.
const CATCH2_REPLACED: [&str; 9] =
    ["-r", "--reporter", "-o", "--out", "--order", "--shard-count", "--shard-index", "-d", "--durations"];

/// gtest's flags that rockrun sets itself.
const GTEST_REPLACED: [&str; 4] = ["--gtest_output", "--gtest_color", "--gtest_brief", "--gtest_print_time"];

/// Takes the filter out of `command`, along with the options that only shape the report.
pub(crate) fn take_filter(kind: Kind, command: &mut Vec<String>) -> Filter {
    let arguments = command.split_off(1);
    match kind {
        Kind::Gtest => gtest(arguments, command),
        Kind::Catch2 => catch2(arguments, command),
        Kind::Pytest | Kind::Command => {
            command.extend(arguments);
            Filter::All
        }
    }
}

fn gtest(arguments: Vec<String>, kept: &mut Vec<String>) -> Filter {
    let mut filter = Filter::All;
    for argument in arguments {
        match argument.split_once('=').unwrap_or((&argument, "")) {
            ("--gtest_filter", value) => filter = Filter::Gtest(value.to_owned()),
            (flag, _) if GTEST_REPLACED.contains(&flag) => {}
            _ => kept.push(argument),
        }
    }
    filter
}

fn catch2(arguments: Vec<String>, kept: &mut Vec<String>) -> Filter {
    let (mut specs, mut arguments) = (Vec::new(), arguments.into_iter().peekable());
    while let Some(argument) = arguments.next() {
        if !argument.starts_with('-') {
            specs.push(argument);
            continue;
        }
        let takes_value = !argument.contains('=') && !CATCH2_SWITCHES.contains(&argument.as_str());
        let value = arguments.next_if(|next| takes_value && !next.starts_with(['-', '[', '~']));
        if !CATCH2_REPLACED.contains(&argument.split('=').next().unwrap_or_default()) {
            kept.push(argument);
            kept.extend(value);
        }
    }
    if specs.is_empty() { Filter::All } else { Filter::Catch2(specs.join("\n")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split(kind: Kind, line: &str) -> (String, Filter) {
        let mut command: Vec<String> = line.split(' ').map(Into::into).collect();
        let filter = take_filter(kind, &mut command);
        (command.join(" "), filter)
    }

    #[test]
    fn filters_leave_the_command() {
        let line = "t --gtest_filter=A.* --yaml f --gtest_output=xml:x --gtest_filter=B.*-B.C";
        assert_eq!(split(Kind::Gtest, line), ("t --yaml f".into(), Filter::Gtest("B.*-B.C".into())));
        let line = "t -s name --device 0 -r junit --verbose [a],[b]";
        assert_eq!(
            split(Kind::Catch2, line),
            ("t -s --device 0 --verbose".into(), Filter::Catch2("name\n[a],[b]".into()))
        );
    }
}
