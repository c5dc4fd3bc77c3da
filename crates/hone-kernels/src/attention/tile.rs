//! The two products of attention, for a few queries and one span of pages.
//!
//! Few queries take two pages at a time. That gives them enough independent sums, and memory two streams.

use std::array::from_fn;

use crate::PAGE_TOKENS;
use crate::float_tile::{FLOAT_TOKENS, Strided, add_float_products};
use crate::kv::{Cached, Head};
use crate::simd::{LANES, Simd};

/// Positions that share a softmax.
pub(super) const SPAN: usize = 8 * PAGE_TOKENS;
const PREFETCH_BYTES: usize = 2048;

type Scores = [[f32; SPAN]; FLOAT_TOKENS];

pub(super) struct Tile<'a, E, const T: usize> {
    /// The span's pages, and the two after them.
    pub pages: &'a [Head<'a, E>; SPAN / PAGE_TOKENS + 2],
    pub head_dim: usize,
    /// No query sees a page before this one, which is even.
    pub first_page: usize,
    /// Where each query's view of the span ends, in rising order.
    pub visible: [usize; T],
    /// Whether it is the first to read the span, which then comes from memory.
    pub is_cold: bool,
}

impl<E: Cached, const T: usize> Tile<'_, E, T> {
    fn page_count(&self) -> usize {
        self.visible[T - 1].div_ceil(PAGE_TOKENS)
    }

    /// The bytes from part `part` of `now`, in parts of `len` vectors, to the part to ask for meanwhile. Pages lie
    /// anywhere, so the processor cannot foresee `next`.
    #[inline(always)]
    fn ahead(&self, now: &[[E; LANES]], next: &[[E; LANES]], part: usize, len: usize) -> isize {
        let (part_bytes, page_bytes) = (len * size_of::<[E; LANES]>(), size_of_val(now));
        let lead = PREFETCH_BYTES.max(part_bytes).min(page_bytes);
        let gap = next.as_ptr().addr().wrapping_sub(now.as_ptr().addr() + page_bytes);
        match self.is_cold {
            true if part * part_bytes + lead < page_bytes => lead as isize,
            true => lead.wrapping_add(gap) as isize,
            false => 0,
        }
    }

    /// Multiplies the queries by the keys of every page that one of them sees.
    #[inline(always)]
    pub(super) fn score<S: Simd>(&self, simd: S, queries: &[f32], scores: &mut Scores) {
        let paired = if const { 2 * T <= S::CHAINS } { self.page_count() / 2 * 2 } else { 0 };
        for page in (self.first_page..paired).step_by(2) {
            self.score_pages::<S, 2>(simd, page, queries, scores);
        }
        for page in paired.max(self.first_page)..self.page_count() {
            self.score_pages::<S, 1>(simd, page, queries, scores);
        }
    }

    #[inline(always)]
    fn score_pages<S: Simd, const V: usize>(&self, simd: S, first: usize, queries: &[f32], scores: &mut Scores) {
        let (pages, head_dim) = (&self.pages[first..], self.head_dim);
        let next = |v: usize| if first + V + v < self.page_count() { pages[V + v].keys } else { self.pages[v].values };
        for part in 0..(self.visible[T - 1] - first * PAGE_TOKENS).min(PAGE_TOKENS).div_ceil(LANES) {
            let keys = from_fn(|v| &pages[v].keys[part * head_dim..][..head_dim]);
            let ahead = from_fn(|v| self.ahead(pages[v].keys, next(v), part, head_dim));
            let queries = [Strided::rows(queries, head_dim); V];
            let mut sums = add_float_products(simd, keys, Some(ahead), queries, [[simd.splat(0.0); V]; T]);
            for v in 0..V {
                for t in 0..T {
                    if E::HAS_SCALES {
                        sums[t][v] = simd.mul(sums[t][v], simd.load_prefix(&pages[v].scales[0][part * LANES..]));
                    }
                    simd.store_prefix(sums[t][v], &mut scores[t][(first + v) * PAGE_TOKENS + part * LANES..][..LANES]);
                }
            }
        }
    }

    /// Weighs the values that each query sees, into a row of `sums` for each. Every page is summed on its own and
    /// then added in order, so it makes no difference which are read together.
    #[inline(always)]
    pub(super) fn mix<S: Simd>(&self, simd: S, weights: &mut Scores, sums: &mut [[f32; LANES]]) {
        for t in (0..T).filter(|_| E::HAS_SCALES) {
            for (weights, page) in weights[t][..self.visible[t]].chunks_mut(PAGE_TOKENS).zip(self.pages) {
                weights.iter_mut().zip(&page.scales[1]).for_each(|(weight, scale)| *weight *= scale);
            }
        }
        sums[..T * self.head_dim.div_ceil(LANES)].fill([0.0; LANES]);
        let paired = if const { 2 * T <= S::CHAINS } { self.visible[0] / (2 * PAGE_TOKENS) * 2 } else { 0 };
        for page in (self.first_page..paired).step_by(2) {
            self.mix_pages::<S, 2>(simd, page, weights, sums);
        }
        for page in paired.max(self.first_page)..self.page_count() {
            self.mix_pages::<S, 1>(simd, page, weights, sums);
        }
    }

    /// Every query must see all of two pages that go together.
    #[inline(always)]
    fn mix_pages<S: Simd, const V: usize>(&self, simd: S, first: usize, weights: &Scores, totals: &mut [[f32; LANES]]) {
        let (pages, start, parts) = (&self.pages[first..], first * PAGE_TOKENS, self.head_dim.div_ceil(LANES));
        let seen_by =
            |t: usize| if V == 2 { PAGE_TOKENS } else { self.visible[t].saturating_sub(start).min(PAGE_TOKENS) };
        let next = |v: usize| match first + V + v < self.page_count() {
            true => pages[V + v].values,
            false => self.pages[SPAN / PAGE_TOKENS + v].keys,
        };
        for part in 0..parts {
            let values: [_; V] = from_fn(|v| &pages[v].values[part * PAGE_TOKENS..][..PAGE_TOKENS]);
            let ahead = from_fn(|v| self.ahead(pages[v].values, next(v), part, PAGE_TOKENS));
            let x = from_fn(|v| Strided::rows(&weights.as_flattened()[start + v * PAGE_TOKENS..], SPAN));
            let seen_by_all = from_fn(|v| &values[v][..seen_by(0)]);
            let mut sums = add_float_products(simd, seen_by_all, Some(ahead), x, [[simd.splat(0.0); V]; T]);
            // A weight of zero would not hide a later token's NaN from a page that other requests share.
            for at in seen_by(0)..seen_by(T - 1) {
                let value = E::load(simd, &values[0][at]);
                for t in 0..T {
                    if at < seen_by(t) {
                        sums[t][0] = simd.mul_add(value, simd.splat(weights[t][start + at]), sums[t][0]);
                    }
                }
            }
            for t in 0..T {
                let mut total = simd.load(&totals[t * parts + part]);
                for v in 0..V {
                    total = simd.add(total, sums[t][v]);
                }
                totals[t * parts + part] = simd.store(total);
            }
        }
    }
}
