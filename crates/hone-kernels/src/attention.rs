//! Causal attention over paged keys and values.
//!
//! Positions are cut into fixed spans. Each span gets a softmax of its own, and spans are merged in order, so a
//! query's result is the same whether it comes in a prefill or a decode step.

use std::ops::Range;

use crate::float_tile::{FLOAT_TOKENS, Strided, add_float_products};
use crate::kv::{Cached, Head, with_element};
use crate::pool::SharedOutput;
use crate::simd::{LANES, Simd, dispatch, with_constant};
use crate::{Kernels, KvCache, PAGE_TOKENS};

const SPAN: usize = 8 * PAGE_TOKENS;
/// Tokens in one task. They pass over a span while it is in cache.
const TASK_TOKENS: usize = 24;
/// With fewer tasks than this for each thread, each is cut into its spans.
const TASKS_PER_THREAD: usize = 8;

/// Consecutive rows of a batch that continue one sequence.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    /// The position of the first row; earlier positions are already in the cache.
    pub start: usize,
    pub len: usize,
    /// The sequence's pages in order, enough for `start + len` positions.
    pub pages: Vec<u32>,
}

/// Some tokens of one sequence, and the query heads that share one cached head.
#[derive(Clone)]
struct Task<'a> {
    cache: &'a KvCache,
    layer: usize,
    pages: &'a [u32],
    head: usize,
    group: usize,
    first_row: usize,
    positions: Range<usize>,
    /// The cached positions to read, from the start of a span.
    read: Range<usize>,
}

/// A task's result, with a softmax and a row of `head_dim` for each token and query head.
struct Mixed {
    softmaxes: Vec<Softmax>,
    /// Not yet divided by the softmaxes' totals.
    sums: Vec<f32>,
}

/// The softmax of one query over the spans so far: the largest score, and the sum of weights relative to it.
#[derive(Clone, Copy)]
struct Softmax {
    largest: f32,
    total: f32,
}

impl Kernels {
    /// Attends each row of `queries` to its sequence up to its own position, which must already be written.
    pub fn attention(
        &self,
        cache: &KvCache,
        layer: usize,
        segments: &[Segment],
        scale: f32,
        queries: &[f32],
        output: &mut [f32],
    ) {
        let shape = cache.shape(layer);
        let width = queries.len() / segments.iter().map(|segment| segment.len).sum::<usize>().max(1);
        let group = width / (shape.heads * shape.head_dim);
        let (mut tasks, mut row) = (Vec::new(), 0);
        for Segment { start, len, pages } in segments {
            for head in 0..shape.heads {
                // Later tokens cost more and go first, so that the threads finish together.
                for offset in (0..*len).step_by(TASK_TOKENS).rev() {
                    let positions = start + offset..start + (offset + TASK_TOKENS).min(*len);
                    tasks.push(Task {
                        cache,
                        layer,
                        pages,
                        head,
                        group,
                        first_row: row + offset,
                        read: 0..positions.end,
                        positions,
                    });
                }
            }
            row += len;
        }
        let (output, part) = (SharedOutput::new(output), group * shape.head_dim);
        let start = |task: &Task<'_>, token: usize| (task.first_row + token) * width + task.head * part;
        let compute = |task: &Task<'_>| {
            let mut scaled = Vec::with_capacity(task.positions.len() * part);
            for token in 0..task.positions.len() {
                scaled.extend(queries[start(task, token)..][..part].iter().map(|q| q * scale));
            }
            with_element!(cache.kv_type(), E => dispatch!(self.isa, |simd| task.run::<_, E>(simd, &scaled)))
        };
        let finish = |task: &Task<'_>, mixed: Mixed| {
            for (row, (sums, softmax)) in mixed.sums.chunks_exact(shape.head_dim).zip(mixed.softmaxes).enumerate() {
                // SAFETY: each pair of row and cached head belongs to one task.
                let out = unsafe { output.part(start(task, row / group) + row % group * shape.head_dim, sums.len()) };
                out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum / softmax.total);
            }
        };
        // A few long rows would leave threads idle, or keep one busy when the rest are done.
        let threads = self.pool.threads();
        let is_lumpy = threads > 1 && tasks.len() < TASKS_PER_THREAD * threads;
        if !is_lumpy || tasks.iter().any(|task| task.positions.len() == TASK_TOKENS) {
            return self.pool.run(tasks.len(), |index| finish(&tasks[index], compute(&tasks[index])));
        }
        let mut pieces = self.pool.map(tasks.iter().flat_map(Task::spans), |span| compute(&span)).into_iter();
        for task in &tasks {
            let mut mixed = pieces.next().expect("a task has a span");
            for (span, next) in task.spans().skip(1).zip(pieces.by_ref()) {
                dispatch!(self.isa, |simd| mixed.merge(simd, &next, task.first_seeing(span.read.start)));
            }
            finish(task, mixed);
        }
    }
}

impl Mixed {
    /// Takes in the result of the next span, exactly as [`Task::run`] would have.
    #[inline(always)]
    fn merge<S: Simd>(&mut self, simd: S, next: &Self, first_row: usize) {
        let head_dim = self.sums.len() / self.softmaxes.len();
        for row in first_row..self.softmaxes.len() {
            let factors = self.softmaxes[row].merge(next.softmaxes[row]);
            let dims = row * head_dim..(row + 1) * head_dim;
            for (sums, next) in self.sums[dims.clone()].chunks_mut(LANES).zip(next.sums[dims].chunks(LANES)) {
                blend(simd, sums, simd.load_prefix(next), factors);
            }
        }
    }
}

#[inline(always)]
fn blend<S: Simd>(simd: S, earlier: &mut [f32], next: S::Floats, factors: [f32; 2]) {
    let kept = simd.mul(simd.load_prefix(earlier), simd.splat(factors[0]));
    simd.store_prefix(simd.mul_add(next, simd.splat(factors[1]), kept), earlier);
}

impl Task<'_> {
    fn spans(&self) -> impl Iterator<Item = Self> {
        self.read
            .clone()
            .step_by(SPAN)
            .map(|start| Self { read: start..self.read.end.min(start + SPAN), ..self.clone() })
    }

    /// The first row whose token is at or after the start of a span.
    fn first_seeing(&self, span: usize) -> usize {
        span.saturating_sub(self.positions.start) * self.group
    }

    #[inline(always)]
    fn head<E: Cached>(&self, position: usize) -> Head<'_, E> {
        self.cache.head(self.layer, self.pages[position / PAGE_TOKENS], self.head)
    }

    /// `queries` has one row of `head_dim` for each token and query head.
    #[inline(always)]
    fn run<S: Simd, E: Cached>(&self, simd: S, queries: &[f32]) -> Mixed {
        let head_dim = self.cache.shape(self.layer).head_dim;
        let rows = self.positions.len() * self.group;
        let mut softmaxes = vec![Softmax { largest: f32::NEG_INFINITY, total: 0.0 }; rows];
        let mut mixed = vec![0.0; rows * head_dim];
        let mut scores = [[0.0; SPAN]; FLOAT_TOKENS];
        for span in self.read.clone().step_by(SPAN) {
            let first_seeing = self.first_seeing(span);
            for row in (first_seeing..rows).step_by(FLOAT_TOKENS) {
                let (queries, mixed) = (&queries[row * head_dim..], &mut mixed[row * head_dim..]);
                let (softmaxes, scores) = (&mut softmaxes[row..], &mut scores);
                with_constant!(FLOAT_TOKENS.min(rows - row), T in [1, 2, 3, 4, 5, 6] => {
                    let mut visible = [0; T];
                    for t in 0..T {
                        visible[t] = SPAN.min(self.positions.start + (row + t) / self.group + 1 - span);
                    }
                    self.score::<S, E, T>(simd, span, visible[T - 1], queries, row == first_seeing, scores);
                    let mut factors = [[0.0; 2]; T];
                    for t in 0..T {
                        let weights = &mut scores[t][..visible[t].next_multiple_of(LANES)];
                        factors[t] = softmaxes[t].merge(softmax(simd, weights, visible[t]));
                        if E::HAS_SCALES {
                            self.scale_weights::<E>(span, &mut weights[..visible[t]]);
                        }
                    }
                    self.mix::<S, E, T>(simd, span, visible, scores, factors, mixed);
                });
            }
        }
        Mixed { softmaxes, sums: mixed }
    }

    /// Folds the scale of each value into its weight.
    #[inline(always)]
    fn scale_weights<E: Cached>(&self, span: usize, weights: &mut [f32]) {
        for (page, weights) in weights.chunks_mut(PAGE_TOKENS).enumerate() {
            let scales = &self.head::<E>(span + page * PAGE_TOKENS).scales[1];
            weights.iter_mut().zip(scales).for_each(|(weight, scale)| *weight *= scale);
        }
    }

    /// Multiplies `T` queries by the first `count` keys of a span. `cold` says that the span comes from memory.
    #[inline(always)]
    fn score<S: Simd, E: Cached, const T: usize>(
        &self,
        simd: S,
        span: usize,
        count: usize,
        queries: &[f32],
        cold: bool,
        scores: &mut [[f32; SPAN]; FLOAT_TOKENS],
    ) {
        let head_dim = self.cache.shape(self.layer).head_dim;
        for at in (0..count).step_by(LANES) {
            let (Head { keys, values, scales }, part) = (self.head::<E>(span + at), at % PAGE_TOKENS / LANES);
            if cold {
                prefetch(simd, &values[part * head_dim..][..head_dim]);
                if (span + at) / PAGE_TOKENS + 1 < self.pages.len() {
                    prefetch(simd, &self.head::<E>(span + at + PAGE_TOKENS).keys[part * head_dim..][..head_dim]);
                }
            }
            let keys = &keys[part * head_dim..][..head_dim];
            let sums = add_float_products(simd, keys, Strided::rows(queries, head_dim), [simd.splat(0.0); T]);
            for t in 0..T {
                let score = if E::HAS_SCALES {
                    simd.mul(sums[t], simd.load_prefix(&scales[0][part * LANES..]))
                } else {
                    sums[t]
                };
                simd.store_prefix(score, &mut scores[t][at..at + LANES]);
            }
        }
    }

    /// Weighs the values of a span that each query sees, and blends the result into `mixed`.
    #[inline(always)]
    fn mix<S: Simd, E: Cached, const T: usize>(
        &self,
        simd: S,
        span: usize,
        visible: [usize; T],
        weights: &[[f32; SPAN]; FLOAT_TOKENS],
        factors: [[f32; 2]; T],
        mixed: &mut [f32],
    ) {
        let head_dim = self.cache.shape(self.layer).head_dim;
        let count = visible[0];
        for part in 0..head_dim.div_ceil(LANES) {
            let mut sums = [simd.splat(0.0); T];
            for at in (0..count).step_by(PAGE_TOKENS) {
                let values = &self.head::<E>(span + at).values[part * PAGE_TOKENS..][..PAGE_TOKENS.min(count - at)];
                sums = add_float_products(simd, values, Strided::rows(&weights.as_flattened()[at..], SPAN), sums);
            }
            // A weight of zero would not hide a later token's NaN from a page that other requests share.
            for at in count..visible[T - 1] {
                let value = E::load(simd, &self.head::<E>(span + at).values[part * PAGE_TOKENS + at % PAGE_TOKENS]);
                for t in 0..T {
                    if at < visible[t] {
                        sums[t] = simd.mul_add(value, simd.splat(weights[t][at]), sums[t]);
                    }
                }
            }
            for t in 0..T {
                blend(simd, &mut mixed[t * head_dim + part * LANES..(t + 1) * head_dim], sums[t], factors[t]);
            }
        }
    }
}

#[inline(always)]
fn prefetch<S: Simd, T>(simd: S, items: &[T]) {
    for offset in (0..size_of_val(items)).step_by(64) {
        simd.prefetch(items.as_ptr().cast::<u8>().wrapping_add(offset));
    }
}

/// Turns the first `visible` scores into weights relative to the largest, and the rest into zeros.
#[inline(always)]
fn softmax<S: Simd>(simd: S, scores: &mut [f32], visible: usize) -> Softmax {
    scores[visible..].fill(f32::NEG_INFINITY);
    let vectors = scores.as_chunks_mut().0;
    let mut largest = simd.splat(f32::NEG_INFINITY);
    for scores in vectors.iter() {
        largest = simd.max(largest, simd.load(scores));
    }
    let largest = simd.max_lane(largest);
    let mut total = simd.splat(0.0);
    for scores in vectors {
        let weights = simd.exp(simd.sub(simd.load(scores), simd.splat(largest)));
        total = simd.add(total, weights);
        *scores = simd.store(weights);
    }
    Softmax { largest, total: simd.sum_lanes(total) }
}

impl Softmax {
    /// Takes in the next span, and gives the factors for the earlier spans' values and for this one's.
    #[inline(always)]
    fn merge(&mut self, next: Self) -> [f32; 2] {
        let lower = (-(self.largest - next.largest).abs()).exp();
        let factors = if next.largest > self.largest { [lower, 1.0] } else { [1.0, lower] };
        self.largest = self.largest.max(next.largest);
        self.total = self.total * factors[0] + next.total * factors[1];
        factors
    }
}
