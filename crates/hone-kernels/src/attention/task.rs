//! Attention for some tokens of one sequence and one cached head, span by span.

use std::array::from_fn;
use std::ops::Range;

use super::tile::{SPAN, Tile};
use super::{Attention, Segment};
use crate::float_tile::FLOAT_TOKENS;
use crate::kv::Cached;
use crate::simd::{LANES, Simd, with_constant};
use crate::{KvCache, PAGE_TOKENS};

/// Some tokens of one sequence, and the query heads that share one cached head.
#[derive(Clone)]
pub(super) struct Task<'a> {
    pub cache: &'a KvCache,
    pub attention: Attention<'a>,
    pub segment: &'a Segment,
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
    pub(super) fn merge<S: Simd>(&mut self, simd: S, next: &Self, rows: Range<usize>) {
        let head_dim = self.sums.len() / self.softmaxes.len();
        for row in rows {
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

    fn head_dim(&self) -> usize {
        self.cache.shape(self.attention.layer).head_dim
    }

    #[inline(always)]
    fn reach(&self, token: usize) -> Range<usize> {
        self.attention.reach.of(self.segment, self.positions.start + token)
    }

    /// The rows that see any of the span that starts at `span`.
    pub(super) fn rows_seeing(&self, span: usize) -> Range<usize> {
        let tokens = 0..self.positions.len();
        let first = tokens.clone().find(|&token| self.reach(token).end > span).unwrap_or(0);
        let end = tokens.rev().find(|&token| self.reach(token).start < span + SPAN).map_or(0, |last| last + 1);
        first * self.group..end * self.group
    }

    fn add_biases(&self, row: usize, span: usize, scores: &mut [f32]) {
        let biases = &self.attention.biases[self.head * self.group + row % self.group];
        let position = self.positions.start + row / self.group;
        for (key, score) in (span..).zip(scores) {
            *score += biases[(key + biases.len() / 2).saturating_sub(position).min(biases.len() - 1)];
        }
    }

    /// `queries` has one row of `head_dim` for each token and query head.
    #[inline(always)]
    pub(super) fn run<S: Simd, E: Cached>(&self, simd: S, queries: &[f32]) -> Mixed {
        let head_dim = self.head_dim();
        let rows = self.positions.len() * self.group;
        let mut softmaxes = vec![Softmax { largest: f32::NEG_INFINITY, total: 0.0 }; rows];
        let mut mixed = vec![0.0; rows * head_dim];
        let mut scores = [[0.0; SPAN]; FLOAT_TOKENS];
        let mut sums = vec![[0.0; LANES]; FLOAT_TOKENS * head_dim.div_ceil(LANES)];
        for span in self.read.clone().step_by(SPAN) {
            // Two more pages than the span has, to ask for ahead of time.
            let last = (self.reach(self.positions.len() - 1).end - 1) / PAGE_TOKENS;
            let page = |index: usize| self.segment.pages[last.min(span / PAGE_TOKENS + index)];
            let pages: [_; SPAN / PAGE_TOKENS + 2] =
                from_fn(|index| self.cache.head::<E>(self.attention.layer, page(index), self.head));
            let seeing = self.rows_seeing(span);
            for row in seeing.clone().step_by(FLOAT_TOKENS) {
                with_constant!(FLOAT_TOKENS.min(seeing.end - row), T in [1, 2, 3, 4, 5, 6] => {
                    let reaches: [_; T] = from_fn(|t| self.reach((row + t) / self.group));
                    let visible = from_fn(|t| SPAN.min(reaches[t].end - span));
                    let first_page = reaches[0].start.saturating_sub(span) / (2 * PAGE_TOKENS) * 2;
                    let is_cold = row == seeing.start;
                    let tile = Tile::<E, T> { pages: &pages, head_dim, first_page, visible, is_cold };
                    tile.score(simd, &queries[row * head_dim..], &mut scores);
                    let mut factors = [[0.0; 2]; T];
                    for t in 0..T {
                        let weights = &mut scores[t][..visible[t].next_multiple_of(LANES)];
                        if !self.attention.biases.is_empty() {
                            self.add_biases(row + t, span, weights);
                        }
                        weights[..reaches[t].start.saturating_sub(span)].fill(f32::NEG_INFINITY);
                        factors[t] = softmaxes[row + t].merge(softmax(simd, weights, visible[t]));
                    }
                    tile.mix(simd, &mut scores, &mut sums);
                    let rows = mixed[row * head_dim..].chunks_exact_mut(head_dim).zip(factors);
                    for ((mixed, factors), sums) in rows.zip(sums.chunks_exact(head_dim.div_ceil(LANES))) {
                        for (mixed, sums) in mixed.chunks_mut(LANES).zip(sums) {
                            blend(simd, mixed, simd.load(sums), factors);
                        }
                    }
                });
            }
        }
        Mixed { softmaxes, sums: mixed }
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
