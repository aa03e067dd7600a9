//! From the module interface's rulings to the stored ones.

use rockrun_policy_sdk as sdk;

use crate::{Action, Ruling};

impl From<sdk::Ruling> for Ruling {
    fn from(
        sdk::Ruling {
            action,
            reason,
            source,
            link,
        }: sdk::Ruling,
    ) -> Self {
        Self {
            action: action.into(),
            reason,
            source,
            link,
        }
    }
}

impl From<sdk::Action> for Action {
    fn from(action: sdk::Action) -> Self {
        match action {
            sdk::Action::Skip => Self::Skip,
            sdk::Action::KnownFailure {
                crash,
                timeout,
                flaky,
            } => Self::KnownFailure {
                crash,
                timeout,
                flaky,
            },
            sdk::Action::AllowFlaky => Self::AllowFlaky,
            sdk::Action::Serial => Self::Serial,
            sdk::Action::ExclusiveGpu => Self::ExclusiveGpu,
            sdk::Action::Isolate => Self::Isolate,
            sdk::Action::Timeout { milliseconds } => Self::Timeout { milliseconds },
            sdk::Action::Retries(count) => Self::Retries(count),
            sdk::Action::Gpus(count) => Self::Gpus(count),
            sdk::Action::Env { name, value } => Self::Env { name, value },
        }
    }
}
