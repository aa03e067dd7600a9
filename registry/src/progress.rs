//! Progress reports from transfers to their caller.

/// Receives byte counts from worker threads. The library itself prints nothing.
pub trait Progress: Sync {
    /// `bytes` more are known to lie ahead.
    fn expect(&self, bytes: u64);
    fn advance(&self, bytes: u64);

    /// Asked before each request of a download.
    fn is_cancelled(&self) -> bool {
        false
    }
}

/// Ignores progress.
pub struct Silent;

impl Progress for Silent {
    fn expect(&self, _: u64) {}
    fn advance(&self, _: u64) {}
}
