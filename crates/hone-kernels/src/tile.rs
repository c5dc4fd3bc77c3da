//! The innermost products: 16 weight rows, one to a lane, by a few tokens.
//!
//! A lane adds its products in column order whatever the number of tokens, which is what makes results independent
//! of the batch.

use half::f16;

use crate::Int8Block;
use crate::format::IQ4_NL_LEVELS;
use crate::simd::{Element, LANES, Quads, Simd};

/// The most tokens in a float tile and in an integer tile: what fits 16 registers.
pub(crate) const FLOAT_TOKENS: usize = 6;
pub(crate) const INTEGER_TOKENS: usize = 4;

/// How far ahead of the weights in use to ask for memory.
const PREFETCH_BYTES: usize = 2048;

/// Evaluates `$body` with the constant `$name` equal to `$count`.
macro_rules! with_constant {
    ($count:expr, $name:ident in [$($value:literal),+] => $body:expr) => {
        match $count {
            $($value => {
                const $name: usize = $value;
                $body
            })+
            other => unreachable!("no tile has {other} tokens"),
        }
    };
}
pub(crate) use with_constant;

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

/// One block of 32 columns in 16 rows. `N` is 4 for nibbles, where a byte holds columns `c` and `c + 16`, or 8.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct PackedBlock<const N: usize> {
    pub scales: [f16; LANES],
    pub quads: [Quads; N],
}

// SAFETY: both fields are plain data, and their sizes are even, so there is no padding.
unsafe impl<const N: usize> bytemuck::Zeroable for PackedBlock<N> {}
// SAFETY: as above.
unsafe impl<const N: usize> bytemuck::Pod for PackedBlock<N> {}

/// `out[t] = Σ blocks × x[t]`, for any number of tokens. With `OFFSET` the codes are levels plus 8; without it,
/// nibbles index the IQ4_NL levels and bytes are signed levels.
#[inline(always)]
pub(crate) fn integer_products<S: Simd, const N: usize, const OFFSET: bool>(
    simd: S,
    blocks: &[PackedBlock<N>],
    x: &[Int8Block],
    out: &mut [[f32; LANES]],
) {
    for (index, out) in out.chunks_mut(INTEGER_TOKENS).enumerate() {
        let x = &x[index * INTEGER_TOKENS * blocks.len()..];
        with_constant!(out.len(), T in [1, 2, 3, 4] => integer_tile::<S, N, OFFSET, T>(simd, blocks, x, out));
    }
}

#[inline(always)]
fn integer_tile<S: Simd, const N: usize, const OFFSET: bool, const T: usize>(
    simd: S,
    blocks: &[PackedBlock<N>],
    x: &[Int8Block],
    out: &mut [[f32; LANES]],
) {
    let mut tokens = [x; T];
    for t in 0..T {
        tokens[t] = &x[t * blocks.len()..][..blocks.len()];
    }
    let mut totals = [simd.splat(0.0); T];
    for (b, block) in blocks.iter().enumerate() {
        let mut x = [&tokens[0][b]; T];
        let mut sums = [simd.start_signed_sums(); T];
        for t in 0..T {
            // SAFETY: every token was cut to `blocks.len()` above.
            x[t] = unsafe { tokens[t].get_unchecked(b) };
            if OFFSET {
                sums[t] = simd.start_nibble_sums(x[t].nibble_offset);
            }
        }
        simd.prefetch(block.scales.as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES));
        for q in 0..N {
            simd.prefetch(block.quads[q].as_ptr().wrapping_add(PREFETCH_BYTES));
            let bytes = simd.load_bytes(&block.quads[q]);
            if N == 8 {
                for t in 0..T {
                    sums[t] = simd.add_signed_products(sums[t], bytes, &x[t].quads[q]);
                }
            } else {
                add_nibbles::<S, OFFSET, T>(simd, simd.low_nibbles(bytes), &x, q, &mut sums);
                add_nibbles::<S, OFFSET, T>(simd, simd.high_nibbles(bytes), &x, q + 4, &mut sums);
            }
        }
        let scales = simd.load_f16(&block.scales);
        for t in 0..T {
            let sum = if OFFSET { simd.finish_nibble_sums(sums[t]) } else { simd.finish_signed_sums(sums[t]) };
            totals[t] = simd.mul_add(sum, simd.mul(scales, simd.splat(x[t].scale)), totals[t]);
        }
    }
    for t in 0..T {
        out[t] = simd.store(totals[t]);
    }
}

#[inline(always)]
fn add_nibbles<S: Simd, const OFFSET: bool, const T: usize>(
    simd: S,
    nibbles: S::Bytes,
    x: &[&Int8Block; T],
    quad: usize,
    sums: &mut [S::Sums; T],
) {
    for t in 0..T {
        sums[t] = if OFFSET {
            simd.add_nibble_products(sums[t], nibbles, &x[t].quads[quad])
        } else {
            simd.add_signed_products(sums[t], simd.look_up(&IQ4_NL_LEVELS, nibbles), &x[t].quads[quad])
        };
    }
}
