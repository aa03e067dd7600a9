//! GPU architectures: their targets, families and vendors.
//!
//! An *arch* is what a GPU reports, such as `gfx90a:xnack+`. Its *target* is that without the
//! features. A *family* stands for the targets that begin alike, as `gfx94X` does for `gfx942`.

use std::ops::RangeInclusive;

use rockrun_policy::sdk::arch_matches;

/// Intel's targets, each with its PCI ids.
#[expect(
    clippy::single_range_in_vec_init,
    reason = "each target has a list of ranges"
)]
const INTEL_PLATFORMS: [(&str, &[RangeInclusive<u32>]); 5] = [
    ("pvc", &[0x0b69..=0x0b69, 0x0b6e..=0x0b6e, 0x0bd0..=0x0bdb]),
    ("dg2", &[0x4f80..=0x4f88, 0x5690..=0x56c2]),
    ("bmg", &[0xe202..=0xe223]),
    (
        "mtl",
        &[
            0x7d40..=0x7d40,
            0x7d45..=0x7d45,
            0x7d55..=0x7d55,
            0x7d60..=0x7d60,
            0x7dd5..=0x7dd5,
        ],
    ),
    ("lnl", &[0x6420..=0x6420, 0x64a0..=0x64a0, 0x64b0..=0x64b0]),
];

/// The widest family keeps this much of a target, as `gfx11X` does.
const SHORTEST_FAMILY_PREFIX: usize = "gfx11".len();

/// The arch without its features: `gfx90a` for `gfx90a:xnack+`.
pub fn target(arch: &str) -> &str {
    arch.split_once(':')
        .map_or(arch, |(target, _features)| target)
}

/// `gfx94X` for `gfx942`. Families, and other vendors' targets, stand for themselves.
pub fn family(arch: &str) -> String {
    let target = target(arch);
    let is_one_amd_target = target.starts_with("gfx") && !target.contains('X');
    if is_one_amd_target && let Some(narrowest) = families(target, 0).next() {
        return narrowest;
    }
    without_variant(target).to_owned()
}

/// The exact name, and then ever wider families: `gfx1151`, `gfx115X`, `gfx11X`.
pub fn ever_wider_families(arch: &str) -> Vec<String> {
    let exact = without_variant(target(arch));
    let mut names = vec![exact.to_owned()];
    names.extend(families(exact, SHORTEST_FAMILY_PREFIX));
    names
}

/// The families that keep at least `shortest_prefix` bytes of a target, the narrowest first.
fn families(target: &str, shortest_prefix: usize) -> impl Iterator<Item = String> {
    let prefixes = (shortest_prefix..target.len())
        .rev()
        .filter_map(|len| target.get(..len));
    prefixes.map(|prefix| format!("{prefix}X"))
}

/// `gfx110X` for `gfx110X-dgpu`.
fn without_variant(target: &str) -> &str {
    target
        .split_once('-')
        .map_or(target, |(name, _variant)| name)
}

/// `amd`, `nvidia` or `intel`. Intel's targets have no common prefix, so any other name is Intel's.
pub fn vendor(arch: &str) -> &'static str {
    if arch.starts_with("gfx") {
        "amd"
    } else if arch.starts_with("sm_") {
        "nvidia"
    } else {
        "intel"
    }
}

/// Whether a GPU of this arch can run code that was built for the target `built_for`.
pub fn runs_code_for(arch: &str, built_for: &str) -> bool {
    if let Some(have) = compute_capability(arch, "sm_") {
        // Machine code runs on later GPUs of the same major version only.
        if let Some(built) = compute_capability(built_for, "sm_") {
            return have / 10 == built / 10 && have >= built;
        }
        // The driver compiles PTX for any later GPU.
        if let Some(built) = compute_capability(built_for, "compute_") {
            return have >= built;
        }
    }
    // Features are ignored, because a process chooses its own through `HSA_XNACK`.
    arch_matches(target(built_for), arch)
}

/// 90 for `sm_90` or `sm_90a`, given the prefix `sm_`.
fn compute_capability(name: &str, prefix: &str) -> Option<u32> {
    name.strip_prefix(prefix)?
        .trim_end_matches(['a', 'f'])
        .parse()
        .ok()
}

/// The target of an Intel GPU, of which sysfs gives only the PCI id.
pub fn intel_platform(pci_id: u32) -> String {
    for (name, ranges) in INTEL_PLATFORMS {
        if ranges.iter().any(|range| range.contains(&pci_id)) {
            return name.to_owned();
        }
    }
    format!("intel_{pci_id:04x}")
}

/// Whether any GPU could have this target or family. A rule for any other would never apply.
pub fn is_possible(arch: &str) -> bool {
    let target = target(arch).to_ascii_lowercase();
    let is_numbered = ["gfx", "sm_", "amd-", "intel_"]
        .into_iter()
        .filter_map(|prefix| target.strip_prefix(prefix))
        .any(|number| number.starts_with(|c: char| c.is_ascii_hexdigit()));
    let is_intel_platform = INTEL_PLATFORMS
        .iter()
        .any(|(name, _)| *name == without_variant(&target));
    let is_well_formed = arch
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"_-+:".contains(&byte));
    (is_numbered || is_intel_platform) && is_well_formed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_has_no_features() {
        assert_eq!(target("gfx90a:sramecc+:xnack-"), "gfx90a");
        assert_eq!(target("gfx110X-dgpu"), "gfx110X-dgpu");
        assert_eq!(target(""), "");
    }

    #[test]
    fn only_amd_targets_have_a_wider_family() {
        assert_eq!(family("gfx942:xnack-"), "gfx94X");
        assert_eq!(family("gfx1151"), "gfx115X");
        assert_eq!(family("gfx110X-dgpu"), "gfx110X");
        assert_eq!(family("sm_90"), "sm_90");
        assert_eq!(family("pvc-xt"), "pvc");
    }

    #[test]
    fn a_family_is_cut_between_characters() {
        assert_eq!(family("gfx9é"), "gfx9X");
    }

    #[test]
    fn families_widen_to_two_digits() {
        assert_eq!(
            ever_wider_families("gfx1151"),
            ["gfx1151", "gfx115X", "gfx11X"]
        );
        assert_eq!(ever_wider_families("gfx942:xnack-"), ["gfx942", "gfx94X"]);
        assert_eq!(
            ever_wider_families("gfx110X-dgpu"),
            ["gfx110X", "gfx110X", "gfx11X"]
        );
        assert_eq!(ever_wider_families("sm_90"), ["sm_90"]);
    }

    #[test]
    fn the_prefix_names_the_vendor() {
        assert_eq!(
            ["gfx942", "sm_90", "pvc"].map(vendor),
            ["amd", "nvidia", "intel"]
        );
    }

    #[test]
    fn machine_code_is_tied_to_a_major_version_and_ptx_is_not() {
        assert!(runs_code_for("sm_86", "sm_80"));
        assert!(runs_code_for("sm_90", "sm_90a"));
        assert!(!runs_code_for("sm_80", "sm_86"));
        assert!(!runs_code_for("sm_90", "sm_80"));
        assert!(runs_code_for("sm_90", "compute_80"));
        assert!(!runs_code_for("sm_75", "compute_80"));
    }

    #[test]
    fn amd_code_runs_whatever_the_features() {
        assert!(runs_code_for("gfx90a:xnack-", "gfx90a:xnack+"));
        assert!(runs_code_for("gfx942", "gfx94X"));
        assert!(!runs_code_for("gfx942", "gfx90a"));
        assert!(!runs_code_for("gfx942", "sm_90"));
    }

    #[test]
    fn an_unknown_intel_gpu_is_named_by_its_id() {
        assert_eq!(intel_platform(0x0bd5), "pvc");
        assert_eq!(intel_platform(0x0042), "intel_0042");
    }

    #[test]
    fn product_names_and_globs_are_not_possible() {
        for arch in [
            "gfx94X",
            "GFX90a:xnack+",
            "sm_90",
            "pvc",
            "dg2-g10",
            "intel_0042",
        ] {
            assert!(is_possible(arch), "{arch}");
        }
        for arch in ["", "gfx", "MI300", "gfx9*", "sm90"] {
            assert!(!is_possible(arch), "{arch}");
        }
    }
}
