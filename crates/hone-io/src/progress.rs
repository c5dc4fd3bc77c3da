//! How long jobs tell their caller where they are, since libraries never print.

/// Receives the phases of a job, one at a time.
pub trait Progress: Sync {
    /// A phase of `total` equal steps begins, and the one before it has ended.
    fn begin(&self, phase: &str, total: u64);
    fn advance(&self, steps: u64);
    /// The present phase has ended, and none follows for now.
    fn end(&self);
}

/// Shows nothing.
pub struct Quiet;

impl Progress for Quiet {
    fn begin(&self, _: &str, _: u64) {}
    fn advance(&self, _: u64) {}
    fn end(&self) {}
}

/// Logs a warning only the first time that it is reached, for code that runs for each request or item.
#[macro_export]
macro_rules! warn_once {
    ($($words:tt)*) => {{
        static WARNED: std::sync::Once = std::sync::Once::new();
        WARNED.call_once(|| tracing::warn!($($words)*));
    }};
}
