//! Exact percentiles of the latest times, for the page.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use hone_eval::load::Percentiles;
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

    /// Null if there is nothing recent.
    pub(super) fn percentiles(&self) -> Value {
        let samples = lock(&self.0).clone();
        json!(Percentiles::of(samples.into_iter().filter(|(at, _)| at.elapsed() < SPAN).map(|(_, time)| time)))
    }
}
