//! The innermost integer products: 16 weight rows, one to a lane, by a few tokens of int8 activations.
//!
//! Sums within a block are exact, and blocks are added in column order whatever the number of tokens, which is what
//! makes results independent of the batch and of the instruction set.

use crate::Int8Block;
use crate::int8::SignedBlock;
use crate::layout::{Codes, Layout};
use crate::simd::{LANES, Simd, unroll, with_constant};

/// How far ahead of the weights in use to ask for memory.
const PREFETCH_BYTES: usize = 1024;

/// A panel's even blocks and its odd ones. They lie far apart, because a core reads two streams from memory about a
/// fifth faster than one.
pub(crate) type Planes<'a, L> = [&'a [L]; 2];

/// Tokens in the two forms that codes are multiplied by. The form that no matrix needs may be empty.
#[derive(Clone, Copy)]
pub(crate) struct Activations<'a> {
    pub plain: &'a [Int8Block],
    pub signed: &'a [SignedBlock],
}

/// Without a dot-product instruction, codes wider than nibbles need registers of their own.
const fn most_tokens<S: Simd, L: Layout>() -> usize {
    if S::HAS_SHORT_SUMS && !matches!(L::CODES, Codes::Nibbles) { 4 } else { S::INTEGER_TOKENS }
}

/// `out[t] = Σ panel × x[first + t]`, for any number of tokens.
#[inline(always)]
pub(crate) fn integer_products<S: Simd, L: Layout>(
    simd: S,
    panel: Planes<'_, L>,
    x: Activations<'_>,
    mut first: usize,
    mut out: &mut [[f32; LANES]],
) {
    // Tiles of even size: a last tile of one token would unpack the whole panel for that token alone.
    for tiles_left in (1..=out.len().div_ceil(most_tokens::<S, L>())).rev() {
        let (now, later) = out.split_at_mut(out.len().div_ceil(tiles_left));
        with_constant!(now.len(), T in [1, 2, 3, 4, 5, 6] => if const { T <= most_tokens::<S, L>() } {
            let totals = tile::<S, L, T>(simd, panel, x, first);
            for t in 0..T {
                now[t] = simd.store(totals[t]);
            }
        });
        (first, out) = (first + now.len(), later);
    }
}

/// Block `index` of `T` tokens that have `stride` blocks each.
///
/// # Safety
/// `tokens` must hold `T × stride` blocks, and `index` must be below `stride`.
#[inline(always)]
unsafe fn column<B, const T: usize>(tokens: &[B], stride: usize, index: usize) -> [&B; T] {
    // SAFETY: the caller's promise.
    std::array::from_fn(|t| unsafe { tokens.get_unchecked(t * stride + index) })
}

#[inline(always)]
fn tile<S: Simd, L: Layout, const T: usize>(
    simd: S,
    panel: Planes<'_, L>,
    x: Activations<'_>,
    first: usize,
) -> [S::Floats; T] {
    let len = panel[0].len() + panel[1].len();
    let stride = len * L::GROUPS;
    let blocks = first * stride..(first + T) * stride;
    let (plain, signed) = match L::CODES {
        Codes::Signed => (&[][..], &x.signed[blocks]),
        _ => (&x.plain[blocks], &[][..]),
    };
    let mut totals = [simd.splat(0.0); T];
    for index in 0..len {
        let block = &panel[index % 2][index / 2];
        for group in 0..L::GROUPS {
            let (share, index) = (size_of::<L>() / L::GROUPS, index * L::GROUPS + group);
            let distance = if L::GROUPS == 1 { PREFETCH_BYTES } else { size_of::<L>() };
            let ahead = std::ptr::from_ref(block).cast::<u8>().wrapping_add(group * share + distance);
            for line in 0..share.div_ceil(64) {
                simd.prefetch(ahead.wrapping_add(64 * line));
            }
            if L::CODES == Codes::Signed {
                // SAFETY: `signed` was cut to `T` tokens above.
                add_signed(simd, block, unsafe { column(signed, stride, index) }, &mut totals);
                continue;
            }
            // SAFETY: `plain` was cut to `T` tokens above.
            let x = unsafe { column::<_, T>(plain, stride, index) };
            match L::CODES {
                Codes::Wide { bits, zero } => add_wide(simd, block, group, bits, zero, x, &mut totals),
                _ => add_nibbles(simd, block, group, x, &mut totals),
            }
            if L::HAS_MINIMUMS {
                let minimums = block.minimums(simd, group);
                for t in 0..T {
                    let sum = x[t].scale * (x[t].half_sums[0] + x[t].half_sums[1]);
                    totals[t] = simd.mul_add(minimums, simd.splat(sum), totals[t]);
                }
            }
        }
    }
    totals
}

#[inline(always)]
fn add_nibbles<S: Simd, L: Layout, const T: usize>(
    simd: S,
    block: &L,
    group: usize,
    x: [&Int8Block; T],
    totals: &mut [S::Floats; T],
) {
    let mut sums = [simd.start_sums(0); T];
    for t in 0..T {
        sums[t] = simd.start_sums(x[t].nibble_offset);
    }
    // The two nibbles of a byte come one after the other, so that it is loaded once.
    unroll!(quad in [0, 4, 1, 5, 2, 6, 3, 7] {
        let codes = block.codes(simd, group, quad);
        for t in 0..T {
            sums[t] = simd.add_unsigned_products(sums[t], codes, &x[t].quads[quad]);
        }
    });
    let scales = block.scales(simd, group, 0);
    for t in 0..T {
        let scales = simd.mul(scales, simd.splat(x[t].scale));
        totals[t] = simd.mul_add(simd.finish_unsigned_sums(sums[t]), scales, totals[t]);
    }
}

#[inline(always)]
fn add_wide<S: Simd, L: Layout, const T: usize>(
    simd: S,
    block: &L,
    group: usize,
    bits: usize,
    zero: f32,
    x: [&Int8Block; T],
    totals: &mut [S::Floats; T],
) {
    unroll!(half in [0, 1] {
        // These floats are whole numbers below 2²⁴, so they are exact however the quads are grouped.
        let mut exact = [simd.splat(0.0); T];
        for t in 0..T {
            exact[t] = simd.mul(simd.splat(-zero), simd.splat(x[t].half_sums[half]));
        }
        let mut sums = [simd.start_sums(0); T];
        unroll!(step in [0, 1, 2, 3] {
            let codes = block.codes(simd, group, 4 * half + step);
            for t in 0..T {
                sums[t] = simd.add_unsigned_products(sums[t], codes, &x[t].quads[4 * half + step]);
                if step == 3 || (step == 1 && bits == 6 && S::HAS_SHORT_SUMS) {
                    exact[t] = simd.add(exact[t], simd.finish_unsigned_sums(sums[t]));
                    sums[t] = simd.start_sums(0);
                }
            }
        });
        let scales = block.scales(simd, group, half);
        for t in 0..T {
            totals[t] = simd.mul_add(exact[t], simd.mul(scales, simd.splat(x[t].scale)), totals[t]);
        }
    });
}

#[inline(always)]
fn add_signed<S: Simd, L: Layout, const T: usize>(
    simd: S,
    block: &L,
    x: [&SignedBlock; T],
    totals: &mut [S::Floats; T],
) {
    let mut sums = [simd.start_sums(0); T];
    for t in 0..T {
        sums[t] = simd.start_sums(x[t].offset);
    }
    unroll!(quad in [0, 4, 1, 5, 2, 6, 3, 7] {
        let levels = block.codes(simd, 0, quad);
        for t in 0..T {
            sums[t] = simd.add_signed_products(sums[t], levels, x[t], quad);
        }
    });
    let scales = block.scales(simd, 0, 0);
    for t in 0..T {
        let scales = simd.mul(scales, simd.splat(x[t].scale));
        totals[t] = simd.mul_add(simd.finish_signed_sums(sums[t]), scales, totals[t]);
    }
}
