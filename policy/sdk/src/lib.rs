//! Write a rockrun policy in Rust.
//!
//! A policy is a pure function from the host, the bundle's settings and a case to a list of
//! [`Ruling`]s. Implement [`Policy`], name the type in [`export!`], and build a `cdylib` for
//! `wasm32-unknown-unknown`. The same type can be tested natively:
//!
//! ```
//! use rockrun_policy_sdk::{Action, Case, Context, Policy, Ruling};
//!
//! struct NeedsGpu(bool);
//!
//! impl Policy for NeedsGpu {
//!     fn new(context: &Context) -> Result<Self, String> {
//!         Ok(Self(context.gpu.is_some()))
//!     }
//!
//!     fn decide(&self, case: &Case) -> Vec<Ruling> {
//!         let skip = !self.0 && case.name.contains("GPU");
//!         skip.then(|| Ruling::new(Action::Skip, "needs a GPU")).into_iter().collect()
//!     }
//! }
//! rockrun_policy_sdk::export!(NeedsGpu);
//!
//! let policy = NeedsGpu::new(&Context::default()).unwrap();
//! assert_eq!(policy.decide(&Case::named("Conv.GPU"))[0].action, Action::Skip);
//! ```

mod arch;
mod glob;
mod types;
pub mod wire;

pub use arch::arch_matches;
pub use glob::{GlobSet, glob_matches};
pub use types::{Action, Case, Context, Gpu, Group, Ruling};

pub trait Policy: Sized {
    /// Reads the settings and looks at the host. An error ends the run.
    fn new(context: &Context) -> Result<Self, String>;

    /// No ruling means that the case runs as its suite says.
    fn decide(&self, case: &Case) -> Vec<Ruling>;
}

/// Makes a [`Policy`] the module's entry point. It adds nothing to a native build.
#[macro_export]
macro_rules! export {
    ($policy:ty) => {
        #[cfg(target_arch = "wasm32")]
        const _: () = {
            #[unsafe(no_mangle)]
            extern "C" fn rockrun_buffer_v1(len: u32) -> u32 {
                $crate::wire::buffer(len)
            }

            #[unsafe(no_mangle)]
            extern "C" fn rockrun_decide_v1() -> u64 {
                $crate::wire::decide::<$policy>()
            }
        };
    };
}
