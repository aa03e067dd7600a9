//! Converts between the names that gtest uses and those that rockrun does.

use std::borrow::Cow;

/// Stands for a device's index and UUID.
const DEVICE: &str = "_IDxID";

/// Takes the device's index and UUID out of a name, so that it is the same on every GPU of a model.
///
/// Unified Runtime writes `<device>_ID<index>ID_<uuid>[__<parameter>]`. Its UUID is 15 or 16 raw
/// bytes, with `_` for all but letters and digits, and four more `_` after it.
pub(super) fn normalise(name: &str) -> Cow<'_, str> {
    // Unlike a search for the place, this needs no set-up, which counts over millions of names.
    if !name.contains("_ID") {
        return name.into();
    }
    for (at, _) in name.match_indices("_ID") {
        let after = &name[at + 3..];
        if after.starts_with('I') {
            continue;
        }
        let Some(rest) = after
            .trim_start_matches(|c: char| c.is_ascii_digit())
            .strip_prefix("ID_")
        else {
            continue;
        };
        let padded = [15, 16]
            .into_iter()
            .find_map(|len| rest.get(len..)?.strip_prefix("____"));
        let parameter = padded
            .or_else(|| rest.split_once("__").map(|(_, parameter)| parameter))
            .unwrap_or_default()
            .trim_start_matches('_');
        let separator = if parameter.is_empty() { "" } else { "__" };
        return format!("{}{DEVICE}{separator}{parameter}", &name[..at]).into();
    }
    name.into()
}

/// A name that gtest might use for this case.
pub(super) fn example(name: &str) -> String {
    name.replace(DEVICE, "_ID0ID_0")
}

/// A filter pattern that matches the case. Filters have no escapes, so this may match others too.
pub(super) fn pattern(name: &str) -> Cow<'_, str> {
    let plain = |byte: u8| byte.is_ascii_graphic() && !b"-:*?".contains(&byte);
    if name.bytes().all(plain) && !name.contains(DEVICE) {
        return name.into();
    }
    name.replace(['-', ':', '*', '\n', '\r'], "?")
        .replace(char::REPLACEMENT_CHARACTER, "*")
        .replace(DEVICE, "_ID*ID_*")
        .into()
}

pub(super) fn is_disabled(name: &str) -> bool {
    name.contains("DISABLED_")
        && name
            .match_indices("DISABLED_")
            .any(|(at, _)| at == 0 || name[..at].ends_with(['.', '/']))
}

#[cfg(test)]
mod tests {
    use rockrun_policy::sdk::glob_matches;

    use super::*;

    #[test]
    fn every_gpu_gives_the_same_name_and_the_pattern_finds_it() {
        for parameter in ["", "__UR_MEM_FLAG__4"] {
            let uuids = [
                "0ID____________________",
                "3ID_a__Z_9________k_____",
                "12ID_Q_x__7_______b_____",
                "1ID_0a1b2c3d",
                "0ID_",
            ];
            for device in uuids {
                let native = format!("urTest.Success/CUDA__NVIDIA_H100_ID{device}{parameter}");
                let name = normalise(&native);
                assert_eq!(
                    name,
                    format!("urTest.Success/CUDA__NVIDIA_H100_IDxID{parameter}")
                );
                assert!(glob_matches(&pattern(&name), &native), "{native}");
            }
        }
        assert_eq!(normalise("Suite.GET_ID_IDID_x"), "Suite.GET_ID_IDID_x");
    }
}
