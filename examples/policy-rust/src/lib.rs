//! Skips cases whose names say that they need more memory than the GPU has, such as
//! `Gemm.Needs64GiB`.

use rockrun_policy_sdk::{Action, Case, Context, Policy, Ruling};

pub struct FitsInMemory(u64);

impl Policy for FitsInMemory {
    fn new(context: &Context) -> Result<Self, String> {
        Ok(Self(context.gpu.as_ref().map_or(0, |gpu| gpu.memory >> 30)))
    }

    fn decide(&self, case: &Case) -> Vec<Ruling> {
        let needed = case
            .name
            .split_once("Needs")
            .and_then(|(_, rest)| rest.split_once("GiB")?.0.parse::<u64>().ok());
        let reason = |needed| format!("needs {needed} GiB, and the GPU has {}", self.0);
        needed
            .filter(|&needed| needed > self.0)
            .map(|needed| Ruling::new(Action::Skip, reason(needed)))
            .into_iter()
            .collect()
    }
}

rockrun_policy_sdk::export!(FitsInMemory);

#[test]
fn only_what_does_not_fit_is_skipped() {
    let skipped = ["Gemm.Needs64GiB", "Gemm.Needs16GiB", "Gemm.Small"]
        .map(|name| !FitsInMemory(16).decide(&Case::named(name)).is_empty());
    assert_eq!(skipped, [true, false, false]);
}
