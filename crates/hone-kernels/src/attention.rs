//! Causal attention over paged keys and values.
//!
//! Positions are cut into fixed spans. Each span gets a softmax of its own, and spans are merged in order, so a
//! query's result is the same whether it comes in a prefill or a decode step.

use std::ops::Range;

use half::f16;

use crate::pool::SharedOutput;
use crate::simd::{Element, LANES, Simd, dispatch};
use crate::tile::{FLOAT_TOKENS, Strided, add_float_products, with_constant};
use crate::{Kernels, KvCache, KvType, PAGE_TOKENS};

const SPAN: usize = 8 * PAGE_TOKENS;
/// Tokens in one task. They pass over a span while it is in cache.
const TASK_TOKENS: usize = 24;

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
struct Task<'a> {
    cache: &'a KvCache,
    layer: usize,
    pages: &'a [u32],
    head: usize,
    group: usize,
    first_row: usize,
    positions: Range<usize>,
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
                    tasks.push(Task { cache, layer, pages, head, group, first_row: row + offset, positions });
                }
            }
            row += len;
        }
        let (output, part) = (SharedOutput::new(output), group * shape.head_dim);
        self.pool.run(tasks.len(), |index| {
            let task = &tasks[index];
            let starts = (0..task.positions.len()).map(|t| (task.first_row + t) * width + task.head * part);
            let mut scaled = Vec::with_capacity(task.positions.len() * part);
            starts.clone().for_each(|at| scaled.extend(queries[at..at + part].iter().map(|q| q * scale)));
            let mixed = match cache.kv_type() {
                KvType::F32 => dispatch!(self.isa, |simd| task.run::<_, f32>(simd, &scaled)),
                KvType::F16 => dispatch!(self.isa, |simd| task.run::<_, f16>(simd, &scaled)),
            };
            for (at, mixed) in starts.zip(mixed.chunks_exact(part)) {
                // SAFETY: each pair of row and cached head belongs to one task.
                unsafe { output.part(at, part) }.copy_from_slice(mixed);
            }
        });
    }
}

impl Task<'_> {
    /// `queries` and the result have one row of `head_dim` for each token and query head.
    #[inline(always)]
    fn run<S: Simd, E: Element>(&self, simd: S, queries: &[f32]) -> Vec<f32> {
        let head_dim = self.cache.shape(self.layer).head_dim;
        let rows = self.positions.len() * self.group;
        let mut softmaxes = vec![Softmax { largest: f32::NEG_INFINITY, total: 0.0 }; rows];
        let mut mixed = vec![0.0; rows * head_dim];
        let mut scores = [[0.0; SPAN]; FLOAT_TOKENS];
        for span in (0..self.positions.end).step_by(SPAN) {
            let first_seeing = span.saturating_sub(self.positions.start) * self.group;
            for row in (first_seeing..rows).step_by(FLOAT_TOKENS) {
                let (queries, mixed) = (&queries[row * head_dim..], &mut mixed[row * head_dim..]);
                let (softmaxes, scores) = (&mut softmaxes[row..], &mut scores);
                with_constant!(FLOAT_TOKENS.min(rows - row), T in [1, 2, 3, 4, 5, 6] => {
                    let mut visible = [0; T];
                    for t in 0..T {
                        visible[t] = SPAN.min(self.positions.start + (row + t) / self.group + 1 - span);
                    }
                    self.score::<S, E, T>(simd, span, visible[T - 1], queries, row == first_seeing, scores);
                    let mut blend = [[0.0; 2]; T];
                    for t in 0..T {
                        let weights = &mut scores[t][..visible[T - 1].next_multiple_of(LANES)];
                        blend[t] = softmaxes[t].merge(softmax(simd, weights, visible[t]));
                    }
                    self.mix::<S, E, T>(simd, span, visible[T - 1], scores, blend, mixed);
                });
            }
        }
        for (mixed, softmax) in mixed.chunks_exact_mut(head_dim).zip(&softmaxes) {
            mixed.iter_mut().for_each(|value| *value /= softmax.total);
        }
        mixed
    }

    /// Multiplies `T` queries by the first `count` keys of a span. `cold` says that the span comes from memory.
    #[inline(always)]
    fn score<S: Simd, E: Element, const T: usize>(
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
            let (page, part) = ((span + at) / PAGE_TOKENS, at % PAGE_TOKENS / LANES);
            let (keys, values) = self.cache.head::<E>(self.layer, self.pages[page], self.head);
            if cold {
                prefetch(simd, &values[part * head_dim..][..head_dim]);
                if let Some(&next) = self.pages.get(page + 1) {
                    prefetch(simd, &self.cache.head::<E>(self.layer, next, self.head).0[part * head_dim..][..head_dim]);
                }
            }
            let keys = &keys[part * head_dim..][..head_dim];
            let sums = add_float_products(simd, keys, Strided::rows(queries, head_dim), [simd.splat(0.0); T]);
            for t in 0..T {
                simd.store_prefix(sums[t], &mut scores[t][at..at + LANES]);
            }
        }
    }

    /// Weighs the first `count` values of a span, and blends the result into `mixed`.
    #[inline(always)]
    fn mix<S: Simd, E: Element, const T: usize>(
        &self,
        simd: S,
        span: usize,
        count: usize,
        weights: &[[f32; SPAN]; FLOAT_TOKENS],
        blend: [[f32; 2]; T],
        mixed: &mut [f32],
    ) {
        let head_dim = self.cache.shape(self.layer).head_dim;
        for part in 0..head_dim.div_ceil(LANES) {
            let mut sums = [simd.splat(0.0); T];
            for at in (0..count).step_by(PAGE_TOKENS) {
                let (_, values) = self.cache.head::<E>(self.layer, self.pages[(span + at) / PAGE_TOKENS], self.head);
                let values = &values[part * PAGE_TOKENS..][..PAGE_TOKENS.min(count - at)];
                sums = add_float_products(simd, values, Strided::rows(&weights.as_flattened()[at..], SPAN), sums);
            }
            for t in 0..T {
                let mixed = &mut mixed[t * head_dim + part * LANES..(t + 1) * head_dim];
                let earlier = simd.mul(simd.load_prefix(mixed), simd.splat(blend[t][0]));
                simd.store_prefix(simd.mul_add(sums[t], simd.splat(blend[t][1]), earlier), mixed);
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
