//! Exact percentiles of the latest times, for the page.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::lock;

pub(super) const SPAN: Duration = Duration::from_secs(30);
const MOST: usize = 4096;

#[derive(Default)]
pub(super) struct Window(Mutex<VecDeque<(Instant, f64)>>);

impl Window {
    pub(super) fn add(&self, seconds: f64) {
        let mut samples = lock(&self.0);
        if samples.len() == MOST {
            samples.pop_front();
        }
        samples.push_back((Instant::now(), seconds));
    }

    /// By nearest rank. Null if there is nothing recent.
    pub(super) fn percentiles(&self) -> Value {
        let mut times: Vec<_> =
            lock(&self.0).iter().filter(|(at, _)| at.elapsed() < SPAN).map(|(_, time)| *time).collect();
        times.sort_by(f64::total_cmp);
        let at = |percent: usize| times[(times.len() * percent).div_ceil(100) - 1];
        if times.is_empty() { Value::Null } else { json!({"p50": at(50), "p95": at(95), "p99": at(99)}) }
    }
}
