//! Throughput on random tokens: the model's forward pass alone, without sampling or HTTP.

use std::time::Instant;

use hone_engine::{Model, Result};
use hone_graph::{Batch, PAGE_TOKENS};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Workload {
    pub name: &'static str,
    pub sequences: usize,
    /// Tokens in each sequence's prompt.
    pub depth: usize,
    /// Timed decode steps. With none, the prompt is timed instead.
    pub steps: usize,
}

pub const WORKLOADS: [Workload; 5] = [
    Workload::PREFILL,
    Workload { name: "prefill_4096", sequences: 1, depth: 4096, steps: 0 },
    Workload::DECODE,
    Workload { name: "decode_at_4096", sequences: 1, depth: 4096, steps: 16 },
    Workload { name: "decode_16_streams", sequences: 16, depth: 256, steps: 8 },
];

impl Workload {
    pub const PREFILL: Self = Self { name: "prefill_512", sequences: 1, depth: 512, steps: 0 };
    pub const DECODE: Self = Self { name: "decode", sequences: 1, depth: 1, steps: 64 };

    /// The positions that each sequence needs.
    pub fn context(&self) -> usize {
        self.depth + self.steps
    }

    /// Tokens a second, for each of `repeats` runs.
    pub fn measure(&self, model: &mut Model, repeats: usize, seed: u64) -> Result<Vec<f64>> {
        self.measure_with(model, repeats, seed, run_and_wait)
    }

    /// The same, with `run_timed` in charge of the steps that are timed.
    pub(crate) fn measure_with(
        &self,
        model: &mut Model,
        repeats: usize,
        seed: u64,
        mut run_timed: impl FnMut(&mut Model, &Batch) -> Result<()>,
    ) -> Result<Vec<f64>> {
        let (mut rng, vocabulary) = (fastrand::Rng::with_seed(seed), model.vocabulary() as u32);
        let pages = self.context().div_ceil(PAGE_TOKENS);
        let mut batch = |sequences: std::ops::Range<usize>, start: usize, len: usize, outputs: usize| {
            let mut batch = Batch::default();
            for first_page in sequences.map(|sequence| sequence * pages) {
                let tokens: Vec<_> = (0..len).map(|_| rng.u32(..vocabulary)).collect();
                let pages = (first_page..first_page + (start + len).div_ceil(PAGE_TOKENS)).map(|page| page as u32);
                batch.push(&tokens, start, pages.collect(), outputs);
            }
            batch
        };
        // One small step touches every weight before anything is timed.
        run_and_wait(model, &batch(0..1, 0, self.depth.min(8), 1))?;
        let (mut rates, step_tokens) = (Vec::new(), model.device().step_tokens());
        for repeat in 0..repeats {
            let mut started = Instant::now();
            for sequence in (0..self.sequences).filter(|_| self.steps == 0 || repeat == 0) {
                for start in (0..self.depth).step_by(step_tokens) {
                    let len = step_tokens.min(self.depth - start);
                    let chunk = batch(sequence..sequence + 1, start, len, usize::from(start + len == self.depth));
                    if self.steps == 0 { run_timed(model, &chunk)? } else { run_and_wait(model, &chunk)? }
                }
            }
            if self.steps > 0 {
                started = Instant::now();
                (0..self.steps)
                    .try_for_each(|step| run_timed(model, &batch(0..self.sequences, self.depth + step, 1, 1)))?;
            }
            let timed = if self.steps > 0 { self.steps } else { self.depth };
            rates.push((self.sequences * timed) as f64 / started.elapsed().as_secs_f64());
        }
        Ok(rates)
    }
}

/// Copying the logits out waits for a device that works ahead of its caller.
fn run_and_wait(model: &mut Model, batch: &Batch) -> Result<()> {
    let device = std::sync::Arc::clone(model.device());
    Ok(device.download(&model.run(batch, &[])?[0]).map(drop)?)
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}
