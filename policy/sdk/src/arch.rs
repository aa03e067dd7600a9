//! GPU targets and families.

/// AMD targets that share the CPU's memory, which `-igpu` and `-dgpu` families tell apart.
const INTEGRATED: [&str; 9] = [
    "gfx90c", "gfx1033", "gfx1035", "gfx1036", "gfx1103", "gfx1150", "gfx1151", "gfx1152",
    "gfx1153",
];

/// Whether `arch`, such as `gfx90a:xnack+`, belongs to `pattern`.
///
/// A pattern is a target (`gfx942`, `sm_90`) or a family (`gfx94X`, `gfx110X-dgpu`), with any
/// features that must be present (`gfx90a:xnack+`). Case is ignored.
pub fn arch_matches(pattern: &str, arch: &str) -> bool {
    let (pattern, arch) = (pattern.to_ascii_lowercase(), arch.to_ascii_lowercase());
    let (mut wanted, mut found) = (pattern.split(':'), arch.split(':'));
    let (family, kind) = split_family(wanted.next().unwrap_or_default());
    let (target, _) = split_family(found.next().unwrap_or_default());
    let features: Vec<&str> = found.collect();
    let is_family = family.ends_with('x') && family.contains(|c: char| c.is_ascii_digit());
    let same = if is_family {
        target.starts_with(&family[..family.len() - 1])
    } else {
        family == target
    };
    let same_kind = match kind {
        "igpu" => INTEGRATED.contains(&target) || target.ends_with('x'),
        "dgpu" | "dcgpu" => !INTEGRATED.contains(&target),
        _ => true,
    };
    same && same_kind && wanted.all(|feature| features.contains(&feature))
}

fn split_family(name: &str) -> (&str, &str) {
    name.rsplit_once('-')
        .filter(|(_, kind)| ["all", "dcgpu", "dgpu", "igpu"].contains(kind))
        .unwrap_or((name, ""))
}

#[cfg(test)]
mod tests {
    use super::arch_matches;

    #[test]
    fn targets_families_and_features() {
        let table = [
            ("gfx942", "gfx942:xnack-", true),
            ("gfx94X", "gfx942", true),
            ("gfx94X-dcgpu", "gfx942", true),
            ("gfx94X", "gfx94X-dcgpu", true),
            ("gfx94X", "gfx950", false),
            ("gfx942", "gfx94X", false),
            ("gfx110", "gfx1100", false),
            ("gfx11X", "gfx1151", true),
            ("gfx110X-dgpu", "gfx1103", false),
            ("gfx110X-all", "gfx1103", true),
            ("gfx115X-igpu", "gfx1151", true),
            ("gfx90a:xnack+", "gfx90a:sramecc+:xnack+", true),
            ("gfx90a:xnack+", "gfx90a:xnack-", false),
            ("gfx90a:xnack+", "gfx90a", false),
            ("sm_90", "sm_90", true),
            ("sm_8X", "sm_86", true),
            ("sm_9", "sm_90", false),
        ];
        for (pattern, arch, expected) in table {
            assert_eq!(arch_matches(pattern, arch), expected, "{pattern} on {arch}");
        }
    }
}
