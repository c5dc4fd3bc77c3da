//! The innermost float products: 16 weight rows, one to a lane, by a few tokens.
//!
//! A lane adds its products in column order whatever the number of tokens, which is what makes results independent
//! of the batch.

use crate::simd::{Element, LANES, Simd, with_constant};

/// The most tokens in a tile: what fits 16 registers.
pub(crate) const FLOAT_TOKENS: usize = 6;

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

/// `sums[t] += Σₖ columns[k] × x[t][k]`.
#[inline(always)]
pub(crate) fn add_float_products<S: Simd, E: Element, const T: usize>(
    simd: S,
    columns: &[[E; LANES]],
    x: Strided<'_>,
    mut sums: [S::Floats; T],
) -> [S::Floats; T] {
    assert!(columns.is_empty() || (T - 1) * x.token_stride + (columns.len() - 1) * x.step < x.values.len());
    for (k, column) in columns.iter().enumerate() {
        let column = E::load(simd, column);
        for t in 0..T {
            // SAFETY: the assertion covers the largest index.
            let value = unsafe { *x.values.get_unchecked(t * x.token_stride + k * x.step) };
            sums[t] = simd.mul_add(column, simd.splat(value), sums[t]);
        }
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
            let sums = add_float_products::<S, E, T>(simd, columns, x, [simd.splat(0.0); T]);
            for t in 0..T {
                out[t] = simd.store(sums[t]);
            }
        });
    }
}
