//! The innermost float products: 16 weight rows, one to a lane, by a few tokens.
//!
//! A lane adds its products in column order whatever the number of tokens, which is what makes results independent
//! of the batch.

use crate::simd::{Element, LANES, PAIRED_TOKENS, Simd, unroll, with_constant};

/// The most tokens in a tile: what fits 16 registers.
pub(crate) const FLOAT_TOKENS: usize = 6;

const PREFETCH_BYTES: isize = 2048;

/// The other operand of a float tile: element `k` of token `t` is `values[t × token_stride + k × step]`.
#[derive(Clone, Copy)]
pub(crate) struct Strided<'a> {
    pub values: &'a [f32],
    pub token_stride: usize,
    pub step: usize,
}

impl<'a> Strided<'a> {
    #[inline(always)]
    pub(crate) fn rows(values: &'a [f32], width: usize) -> Self {
        Self { values, token_stride: width, step: 1 }
    }
}

/// `sums[t][v] += Σₖ columns[v][k] × x[v][t][k]`, while asking for the memory that lies `ahead[v]` bytes from the
/// columns.
#[inline(always)]
pub(crate) fn add_float_products<S: Simd, E: Element, const T: usize, const V: usize>(
    simd: S,
    columns: [&[[E; LANES]]; V],
    ahead: Option<[isize; V]>,
    x: [Strided<'_>; V],
    mut sums: [[S::Floats; V]; T],
) -> [[S::Floats; V]; T] {
    let len = columns[0].len();
    assert!(columns.iter().all(|columns| columns.len() == len));
    assert!(len == 0 || x.iter().all(|x| (T - 1) * x.token_stride + (len - 1) * x.step < x.values.len()));
    macro_rules! add_column {
        ($k:expr) => {
            for v in 0..V {
                simd.fence();
                // SAFETY: the assertions cover the largest index.
                let column = E::load(simd, unsafe { columns[v].get_unchecked($k) });
                for t in 0..T {
                    // SAFETY: as above.
                    let value = unsafe { *x[v].values.get_unchecked(t * x[v].token_stride + $k * x[v].step) };
                    sums[t][v] = simd.pin(simd.mul_add(column, simd.splat(value), sums[t][v]));
                }
            }
        };
    }
    for four in 0..len / 4 {
        for (v, &ahead) in ahead.iter().flatten().enumerate() {
            for line in 0..size_of::<E>() {
                let here = columns[v].as_ptr().wrapping_add(4 * four).cast::<u8>().wrapping_add(64 * line);
                simd.prefetch(here.wrapping_offset(ahead));
            }
        }
        unroll!(step in [0, 1, 2, 3] {
            add_column!(4 * four + step);
        });
    }
    for k in len / 4 * 4..len {
        add_column!(k);
    }
    sums
}

/// `out[t] = Σₖ columns[k] × x[t][k]`, for any number of tokens.
#[inline(always)]
pub(crate) fn float_products<S: Simd, E: Element>(
    simd: S,
    columns: &[[E; LANES]],
    x: Strided<'_>,
    out: &mut [[f32; LANES]],
) {
    for (index, out) in out.chunks_mut(FLOAT_TOKENS).enumerate() {
        let x = Strided { values: &x.values[index * FLOAT_TOKENS * x.token_stride..], ..x };
        with_constant!(out.len(), T in [1, 2, 3, 4, 5, 6] => {
            let sums = add_float_products::<S, E, T, 1>(simd, [columns], Some([PREFETCH_BYTES]), [x], [[simd.splat(0.0)]; T]);
            for t in 0..T {
                out[t] = simd.store(sums[t][0]);
            }
        });
    }
}

/// The same for two panels and whole tiles of tokens, each of whose activations is loaded once for both.
#[inline(always)]
pub(crate) fn paired_float_products<S: Simd, E: Element>(
    simd: S,
    columns: [&[[E; LANES]]; 2],
    x: &[f32],
    out: [&mut [[[f32; LANES]; PAIRED_TOKENS]]; 2],
) {
    if const { !S::HAS_SPARE_REGISTERS } {
        unreachable!("these panels are not paired");
    }
    for index in 0..out[0].len() {
        let (x, zeros) = (
            Strided::rows(&x[index * PAIRED_TOKENS * columns[0].len()..], columns[0].len()),
            [[simd.splat(0.0); 2]; PAIRED_TOKENS],
        );
        let sums = add_float_products(simd, columns, Some([PREFETCH_BYTES; 2]), [x; 2], zeros);
        for t in 0..PAIRED_TOKENS {
            for v in 0..2 {
                out[v][index][t] = simd.store(sums[t][v]);
            }
        }
    }
}

/// `out[t][lane] = row · x[t]`, for a weight row that is not in a panel. Its length must be whole vectors.
#[inline(always)]
pub(crate) fn row_products<S: Simd>(simd: S, row: &[f32], x: &[f32], lane: usize, out: &mut [[f32; LANES]]) {
    let (row, x) = (row.as_chunks::<LANES>().0, x.as_chunks::<LANES>().0);
    for (index, out) in out.chunks_mut(4).enumerate() {
        with_constant!(out.len(), T in [1, 2, 3, 4] => {
            let x: [_; T] = std::array::from_fn(|t| &x[(4 * index + t) * row.len()..][..row.len()]);
            let mut sums = [simd.splat(0.0); T];
            for k in 0..row.len() {
                for t in 0..T {
                    sums[t] = simd.mul_add(simd.load(&row[k]), simd.load(&x[t][k]), sums[t]);
                }
            }
            for t in 0..T {
                out[t][lane] = simd.sum_lanes(sums[t]);
            }
        });
    }
}
