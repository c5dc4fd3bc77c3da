//! Divides one limit on memory among models that come and go.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use hone_io::bytes_text;
use hone_io::machine::Memory;

pub(super) struct Ledger {
    /// For all models together.
    total: u64,
    reserved: Arc<AtomicU64>,
}

/// It is given back when its model goes.
pub(crate) struct Reservation(u64, Arc<AtomicU64>);

/// What must still fit after the model that is being loaded.
#[derive(Clone, Copy, Default)]
pub(super) struct Upcoming {
    pub bytes: u64,
    /// Equal shares of the rest, for the caches of other models.
    pub shares: u64,
}

impl Ledger {
    pub(super) fn new(asked: Option<u64>, now: Memory) -> Self {
        let limits = [
            asked.map(|limit| limit.saturating_sub(now.resident)),
            now.machine,
            now.cgroup.map(|free| free - free / 20),
        ];
        Self { total: limits.into_iter().flatten().min().unwrap_or(u64::MAX / 2), reserved: Arc::default() }
    }

    fn free(&self) -> u64 {
        self.total.saturating_sub(self.reserved.load(Ordering::Relaxed))
    }

    /// For a model with a cache: its `weights`, and a share of what is left.
    pub(super) fn allowance(&self, weights: u64, upcoming: Upcoming) -> u64 {
        weights + self.free().saturating_sub(weights + upcoming.bytes) / (upcoming.shares + 1)
    }

    pub(super) fn reserve(&self, bytes: u64) -> Result<Reservation, String> {
        match bytes <= self.free() {
            true => Ok(self.take(bytes)),
            false => Err(self.shortage(bytes, self.free())),
        }
    }

    pub(super) fn take(&self, bytes: u64) -> Reservation {
        self.reserved.fetch_add(bytes, Ordering::Relaxed);
        Reservation(bytes, Arc::clone(&self.reserved))
    }

    pub(super) fn shortage(&self, needed: u64, share: u64) -> String {
        let (needed, share) = (bytes_text(needed), bytes_text(share.min(self.free())));
        format!("it needs {needed} of memory, and {share} is left for it; unload a model, or raise --max-memory")
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.1.fetch_sub(self.0, Ordering::Relaxed);
    }
}
