//! The arithmetic of attention for some tokens of one sequence and one cached head.

use std::ops::Range;

use crate::float_tile::{FLOAT_TOKENS, Strided, add_float_products};
use crate::kv::{Cached, Head};
use crate::simd::{LANES, Simd, with_constant};
use crate::{KvCache, PAGE_TOKENS};

const SPAN: usize = 8 * PAGE_TOKENS;

/// Some tokens of one sequence, and the query heads that share one cached head.
#[derive(Clone)]
pub(super) struct Task<'a> {
    pub cache: &'a KvCache,
    pub layer: usize,
    pub pages: &'a [u32],
    pub head: usize,
    pub group: usize,
    pub first_row: usize,
    pub positions: Range<usize>,
    /// The cached positions to read, from the start of a span.
    pub read: Range<usize>,
}

/// A task's result, with a softmax and a row of `head_dim` for each token and query head.
pub(super) struct Mixed {
    pub softmaxes: Vec<Softmax>,
    /// Not yet divided by the softmaxes' totals.
    pub sums: Vec<f32>,
}

/// The softmax of one query over the spans so far: the largest score, and the sum of weights relative to it.
#[derive(Clone, Copy)]
pub(super) struct Softmax {
    largest: f32,
    pub total: f32,
}

impl Mixed {
    /// Takes in the result of the next span, exactly as [`Task::run`] would have.
    #[inline(always)]
    pub(super) fn merge<S: Simd>(&mut self, simd: S, next: &Self, first_row: usize) {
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
    pub(super) fn spans(&self) -> impl Iterator<Item = Self> {
        self.read
            .clone()
            .step_by(SPAN)
            .map(|start| Self { read: start..self.read.end.min(start + SPAN), ..self.clone() })
    }

    fn head_dim(&self) -> usize { self.cache.shape(self.layer).head_dim }

/// The first row whose token is at or after the start of a span.
    pub(super) fn first_seeing(&self, span: usize) -> usize {
        span.saturating_sub(self.positions.start) * self.group
    }

    #[inline(always)]
    fn head<E: Cached>(&self, position: usize) -> Head<'_, E> {
        self.cache.head(self.layer, self.pages[position / PAGE_TOKENS], self.head)
    }

    /// `queries` has one row of `head_dim` for each token and query head.
    #[inline(always)]
    pub(super) fn run<S: Simd, E: Cached>(&self, simd: S, queries: &[f32]) -> Mixed {
        let head_dim = self.head_dim();
        let rows = self.positions.len() * self.group;
        let mut softmaxes = vec![Softmax { largest: f32::NEG_INFINITY, total: 0.0 }; rows];
        let mut mixed = vec![0.0; rows * head_dim];
        let mut scores = [[0.0; SPAN]; FLOAT_TOKENS];
        for span in self.read.clone().step_by(SPAN) {
            let first_seeing = self.first_seeing(span);
            for row in (first_seeing..rows).step_by(FLOAT_TOKENS) {
                let (queries, mixed) = (&queries[row * head_dim..], &mut mixed[row * head_dim..]);
                let (softmaxes, scores) = (&mut softmaxes[row..], &mut scores);
                let tile = Tile { task: self, span, row, is_cold: row == first_seeing };
                // Few queries take two vectors of keys or values at a time, to have enough independent sums.
                with_constant!(FLOAT_TOKENS.min(rows - row), T in [1, 2, 3, 4, 5, 6] => match const { 2 * T <= S::CHAINS } {
                    true => tile.attend::<S, E, T, 2>(simd, queries, scores, softmaxes, mixed),
                    false => tile.attend::<S, E, T, 1>(simd, queries, scores, softmaxes, mixed),
                });
            }
        }
        Mixed { softmaxes, sums: mixed }
    }
}

/// A few rows of a task against one span.
struct Tile<'a> {
    task: &'a Task<'a>,
    span: usize,
    row: usize,
    /// Whether it is the first to read the span, which then comes from memory.
    is_cold: bool,
}

type Scores = [[f32; SPAN]; FLOAT_TOKENS];

impl Tile<'_> {
    #[inline(always)]
    fn attend<S: Simd, E: Cached, const T: usize, const V: usize>(
        &self,
        simd: S,
        queries: &[f32],
        scores: &mut Scores,
        softmaxes: &mut [Softmax],
        mixed: &mut [f32],
    ) {
        let Self { task, span, row, .. } = *self;
        let visible: [usize; T] = std::array::from_fn(|t| SPAN.min(task.positions.start + (row + t) / task.group + 1 - span));
        let mut pages = [self.task.head::<E>(span); SPAN / PAGE_TOKENS];
        let pages = &mut pages[..visible[T - 1].div_ceil(PAGE_TOKENS)];
        for page in 1..pages.len() {
            pages[page] = task.head(span + page * PAGE_TOKENS);
        }
        self.score::<S, E, T, V>(simd, pages, queries, scores);
        let mut factors = [[0.0; 2]; T];
        for t in 0..T {
            let weights = &mut scores[t][..visible[t].next_multiple_of(LANES)];
            factors[t] = softmaxes[t].merge(softmax(simd, weights, visible[t]));
            if E::HAS_SCALES {
                for (weights, page) in weights.chunks_mut(PAGE_TOKENS).zip(pages.iter()) {
                    weights.iter_mut().zip(&page.scales[1]).for_each(|(weight, scale)| *weight *= scale);
                }
            }
        }
        self.mix::<S, E, T, V>(simd, pages, visible, scores, factors, mixed);
    }

    /// Pages lie anywhere, so the processor cannot foresee the next.
    #[inline(always)]
    fn distance<E>(&self, now: &[E], next: &[E]) -> isize {
        if self.is_cold { next.as_ptr().addr().wrapping_sub(now.as_ptr().addr()) as isize } else { 0 }
    }

    /// Multiplies `T` queries by the keys of `pages`.
    #[inline(always)]
    fn score<S: Simd, E: Cached, const T: usize, const V: usize>(
        &self,
        simd: S,
        pages: &[Head<'_, E>],
        queries: &[f32],
        scores: &mut Scores,
    ) {
        let head_dim = self.task.head_dim();
        for (index, Head { keys, scales, .. }) in pages.iter().enumerate() {
            let ahead = self.distance(keys, pages.get(index + 1).map_or(pages[0].values, |next| next.keys));
            for first in (0..PAGE_TOKENS / LANES).step_by(V) {
                let keys = std::array::from_fn(|v| &keys[(first + v) * head_dim..][..head_dim]);
                let sums = add_float_products(simd, keys, ahead, Strided::rows(queries, head_dim), [[simd.splat(0.0); V]; T]);
                for v in 0..V {
                    let at = (first + v) * LANES;
                    for t in 0..T {
                        let score = if E::HAS_SCALES { simd.mul(sums[t][v], simd.load_prefix(&scales[0][at..])) } else { sums[t][v] };
                        simd.store_prefix(score, &mut scores[t][index * PAGE_TOKENS + at..][..LANES]);
                    }
                }
            }
        }
    }

    /// Weighs the values that each query sees, and blends the result into `mixed`.
    #[inline(always)]
    fn mix<S: Simd, E: Cached, const T: usize, const V: usize>(
        &self,
        simd: S,
        pages: &[Head<'_, E>],
        visible: [usize; T],
        weights: &Scores,
        factors: [[f32; 2]; T],
        mixed: &mut [f32],
    ) {
        let head_dim = self.task.head_dim();
        let last_part = (head_dim - 1) / LANES;
        let values = |page: usize, part: usize| &pages[page].values[part.min(last_part) * PAGE_TOKENS..][..PAGE_TOKENS];
        for first in (0..=last_part).step_by(V) {
            let mut sums = [[simd.splat(0.0); V]; T];
            for page in 0..visible[0].div_ceil(PAGE_TOKENS) {
                let (at, later) = (page * PAGE_TOKENS, page + 2);
                let ahead = self.distance(values(page, first), values(later % pages.len(), first + later / pages.len() * V));
                let columns = std::array::from_fn(|v| &values(page, first + v)[..PAGE_TOKENS.min(visible[0] - at)]);
                sums = add_float_products(simd, columns, ahead, Strided::rows(&weights.as_flattened()[at..], SPAN), sums);
            }
            // A weight of zero would not hide a later token's NaN from a page that other requests share.
            for at in visible[0]..visible[T - 1] {
                for v in 0..V {
                    let value = E::load(simd, &values(at / PAGE_TOKENS, first + v)[at % PAGE_TOKENS]);
                    for t in 0..T {
                        if at < visible[t] {
                            sums[t][v] = simd.mul_add(value, simd.splat(weights[t][at]), sums[t][v]);
                        }
                    }
                }
            }
            for v in 0..V {
                for t in (0..T).filter(|_| first + v <= last_part) {
                    blend(simd, &mut mixed[t * head_dim + (first + v) * LANES..(t + 1) * head_dim], sums[t][v], factors[t]);
                }
            }
        }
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
