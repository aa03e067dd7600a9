//! `--tier`, which selects by the labels that ROCm's projects give their tests.

use foldhash::{HashMap, HashSet};
use rockrun_bundler::{Bundle, Suite, TIERS, arch::ever_wider_families};

/// Labels of this form mark the entry that stands in for another on some GPUs.
const GPU_LABEL: &str = "ex_gpu_";

/// After a tier's name, these make a label that takes an entry out of that tier.
const EXCLUSIONS: [&str; 2] = ["_exclude", "_therock_ci_exclude"];

/// The labels that occur in each of a bundle's components.
pub(super) struct Labels<'b, 'l>(HashMap<&'b str, HashSet<&'l str>>);

impl<'b: 'l, 'l> Labels<'b, 'l> {
    pub fn of(bundle: &'b Bundle) -> Self {
        let mut labels = Self(HashMap::default());
        for suite in &bundle.suites {
            labels.add(suite, suite.all_labels());
        }
        labels
    }

    pub fn add(&mut self, suite: &'b Suite, labels: impl Iterator<Item = &'l String>) {
        let known = self.0.entry(&suite.component).or_default();
        known.extend(labels.map(String::as_str));
    }

    fn contains(&self, label: &str) -> bool {
        self.0.values().any(|labels| labels.contains(label))
    }

    /// Those of the standard tiers that occur.
    pub fn tiers(&self) -> Vec<&'static str> {
        TIERS
            .into_iter()
            .filter(|tier| self.contains(tier))
            .collect()
    }

    /// The architectures that have entries of their own.
    pub fn architectures(&self) -> impl Iterator<Item = &'l str> {
        let labels = self.0.values().flatten();
        labels.filter_map(|label| label.strip_prefix(GPU_LABEL))
    }

    /// For each component, the narrowest of its GPU labels that covers `arch`.
    fn best_for_gpu(&self, arch: &str) -> HashMap<&'b str, String> {
        let mut best = HashMap::default();
        for family in ever_wider_families(arch) {
            let label = format!("{GPU_LABEL}{family}");
            for (&component, labels) in &self.0 {
                if labels.contains(label.as_str()) {
                    best.entry(component).or_insert_with(|| label.clone());
                }
            }
        }
        best
    }
}

/// A tier, applied to one bundle on one architecture.
pub(super) struct Tier<'a> {
    pub name: &'a str,
    /// Whether any test has the name as a label.
    pub is_label: bool,
    /// Those that the bundle has.
    pub standard_tiers: Vec<&'static str>,
    exclusions: [String; 2],
    /// For each component, the GPU label that fits best.
    gpu_labels: HashMap<&'a str, String>,
}

impl<'a> Tier<'a> {
    /// Returns `None` if the labels name no tier at all. The tier then only informs the policy.
    pub fn find(name: &'a str, arch: Option<&str>, labels: &Labels<'a, '_>) -> Option<Self> {
        let is_label = labels.contains(name);
        let standard_tiers = labels.tiers();
        if !is_label && standard_tiers.is_empty() {
            return None;
        }
        Some(Self {
            name,
            is_label,
            standard_tiers,
            exclusions: EXCLUSIONS.map(|suffix| format!("{name}{suffix}")),
            gpu_labels: arch
                .map(|arch| labels.best_for_gpu(arch))
                .unwrap_or_default(),
        })
    }

    /// Judges one of the suite's entries by its labels.
    pub fn admits<'l>(
        &self,
        suite: &Suite,
        labels: impl Iterator<Item = &'l String> + Clone,
    ) -> bool {
        let has = |wanted: &str| labels.clone().any(|label| label == wanted);
        let mentions = |part: &str| labels.clone().any(|label| label.contains(part));
        let fits_gpu = match self.gpu_labels.get(suite.component.as_str()) {
            Some(wanted) => has(wanted),
            None => !mentions("ex_gpu"),
        };
        has(self.name) && fits_gpu && !self.exclusions.iter().any(|part| mentions(part))
    }
}
