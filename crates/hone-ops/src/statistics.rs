//! What one version of a model has done, as Triton counts it.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use crate::lock;
use crate::proto::{InferBatchStatistics, InferStatistics, ModelStatistics, StatisticDuration};

/// Where a request's time went.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timing {
    pub queued: Duration,
    pub computed: Duration,
}

#[derive(Default)]
pub struct Statistics(Mutex<Totals>);

#[derive(Default)]
struct Totals {
    last_inference: u64,
    inferences: u64,
    success: StatisticDuration,
    fail: StatisticDuration,
    queue: StatisticDuration,
    compute: StatisticDuration,
    /// By their size.
    batches: BTreeMap<usize, StatisticDuration>,
}

fn add(total: &mut StatisticDuration, time: Duration) {
    (total.count, total.ns) = (total.count + 1, total.ns.saturating_add(time.as_nanos() as u64));
}

impl Statistics {
    pub fn note_success(&self, size: usize, whole: Duration, timing: Timing) {
        let totals = &mut *lock(&self.0);
        totals.last_inference = std::time::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64);
        totals.inferences += size as u64;
        add(&mut totals.success, whole);
        add(&mut totals.queue, timing.queued);
        add(&mut totals.compute, timing.computed);
    }

    pub fn note_failure(&self, whole: Duration) {
        add(&mut lock(&self.0).fail, whole);
    }

    pub fn note_batch(&self, size: usize, time: Duration) {
        add(lock(&self.0).batches.entry(size).or_default(), time);
    }

    /// Copying tensors in and out is not timed apart, and counts as computing.
    pub fn report(&self, name: &str, version: u64) -> ModelStatistics {
        let totals = lock(&self.0);
        let untimed = |beside: StatisticDuration| Some(StatisticDuration { ns: 0, ..beside });
        let batch = |(&size, &time): (&usize, &StatisticDuration)| InferBatchStatistics {
            batch_size: size as u64,
            compute_input: untimed(time),
            compute_infer: Some(time),
            compute_output: untimed(time),
        };
        ModelStatistics {
            name: name.to_owned(),
            version: version.to_string(),
            last_inference: totals.last_inference,
            inference_count: totals.inferences,
            execution_count: totals.batches.values().map(|time| time.count).sum(),
            inference_stats: Some(InferStatistics {
                success: Some(totals.success),
                fail: Some(totals.fail),
                queue: Some(totals.queue),
                compute_input: untimed(totals.compute),
                compute_infer: Some(totals.compute),
                compute_output: untimed(totals.compute),
                cache_hit: Some(StatisticDuration::default()),
                cache_miss: Some(StatisticDuration::default()),
            }),
            batch_stats: totals.batches.iter().map(batch).collect(),
        }
    }
}
