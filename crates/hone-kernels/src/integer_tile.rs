//! The innermost integer products: 16 weight rows, one to a lane, by a few tokens of int8 activations.
//!
//! Sums within a block are exact, and blocks are added in column order whatever the number of tokens, which is what
//! makes results independent of the batch and of the instruction set.

use crate::Int8Block;
use crate::int8::SignedBlock;
use crate::layout::{Codes, Layout, Unpacked};
use crate::simd::{LANES, PAIRED_TOKENS, Simd, unroll, with_constant};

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

/// Without a dot-product instruction, codes wider than nibbles need registers of their own. A tile that is never used
/// is not compiled.
const fn most_tokens<S: Simd, L: Layout>() -> usize {
    match L::CODES {
        Codes::Narrow if !S::HAS_SHORT_SUMS => 0,
        Codes::Wide { .. } | Codes::Signed | Codes::Narrow if S::HAS_SHORT_SUMS && !S::HAS_SPARE_REGISTERS => 4,
        _ => S::INTEGER_TOKENS,
    }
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
            let [totals] = tile::<S, L, T, 1>(simd, [panel], x, first);
            for t in 0..T {
                now[t] = simd.store(totals[t]);
            }
        });
        (first, out) = (first + now.len(), later);
    }
}

/// The same for two panels and whole tiles of tokens, each of whose activations is loaded once for both.
#[inline(always)]
pub(crate) fn paired_integer_products<S: Simd, L: Layout>(
    simd: S,
    panels: [Planes<'_, L>; 2],
    x: Activations<'_>,
    first: usize,
    out: [&mut [[[f32; LANES]; PAIRED_TOKENS]]; 2],
) {
    if const { !(S::HAS_SPARE_REGISTERS && L::IS_PAIRED && most_tokens::<S, L>() > 0) } {
        unreachable!("these panels are not paired");
    }
    for index in 0..out[0].len() {
        let totals = tile::<S, L, PAIRED_TOKENS, 2>(simd, panels, x, first + index * PAIRED_TOKENS);
        for p in 0..2 {
            for t in 0..PAIRED_TOKENS {
                out[p][index][t] = simd.store(totals[p][t]);
            }
        }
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
fn tile<S: Simd, L: Layout, const T: usize, const P: usize>(
    simd: S,
    panels: [Planes<'_, L>; P],
    x: Activations<'_>,
    first: usize,
) -> [[S::Floats; T]; P] {
    let len = panels[0][0].len() + panels[0][1].len();
    let stride = len * L::GROUPS;
    let range = first * stride..(first + T) * stride;
    let (plain, signed) = match L::CODES {
        Codes::Signed => (&[][..], &x.signed[range]),
        _ => (&x.plain[range], &[][..]),
    };
    let (mut totals, mut unpacked) = ([[simd.splat(0.0); T]; P], [[[0; LANES]; 16]; P]);
    for index in 0..len {
        let blocks: [_; P] = std::array::from_fn(|p| &panels[p][index % 2][index / 2]);
        for p in 0..P {
            blocks[p].unpack(simd, &mut unpacked[p]);
        }
        // Two groups that share their bytes go together, so that the shifts are constants.
        let together = if L::GROUPS > 1 && L::CODES == Codes::Nibbles { 2 } else { 1 };
        for run in 0..L::GROUPS / together {
            unroll!(step in [0, 1] {
                if step < together {
                    let group = Group { blocks, unpacked: &unpacked, index: run * together + step };
                    let at = index * L::GROUPS + group.index;
                    group.prefetch(simd);
                    // SAFETY: the form that is read was cut to `T` tokens above.
                    unsafe {
                        match L::CODES {
                            Codes::Signed => group.add_signed(simd, column(signed, stride, at), &mut totals),
                            Codes::Wide { bits, zero } => group.add_wide(simd, bits, zero, column(plain, stride, at), &mut totals),
                            Codes::Nibbles | Codes::Narrow => group.add_short(simd, column(plain, stride, at), &mut totals),
                        }
                    }
                }
            });
        }
    }
    totals
}

/// The same 32 columns of each panel.
struct Group<'a, L, const P: usize> {
    blocks: [&'a L; P],
    unpacked: &'a [Unpacked; P],
    /// Within its block.
    index: usize,
}

impl<L: Layout, const P: usize> Group<'_, L, P> {
    #[inline(always)]
    fn prefetch<S: Simd>(&self, simd: S) {
        let (share, distance) =
            (size_of::<L>() / L::GROUPS, if L::GROUPS == 1 { PREFETCH_BYTES } else { size_of::<L>() });
        // Paired panels meet many tokens, so they are seldom waited for.
        for line in 0..if P == 1 { share.div_ceil(64) } else { 0 } {
            simd.prefetch(
                std::ptr::from_ref(self.blocks[0]).cast::<u8>().wrapping_add(self.index * share + distance + 64 * line),
            );
        }
    }

    /// Adds exact sums, under the scales of one half of the group and of each token.
    #[inline(always)]
    fn add_scaled<S: Simd, const T: usize>(
        &self,
        simd: S,
        p: usize,
        half: usize,
        sums: [S::Floats; T],
        scales: [f32; T],
        totals: &mut [S::Floats; T],
    ) {
        let own = self.blocks[p].scales(simd, &self.unpacked[p], self.index, half);
        for t in 0..T {
            totals[t] = simd.mul_add(sums[t], simd.mul(own, simd.splat(scales[t])), totals[t]);
        }
    }

    /// Adds the minimums at `index`, times the sum of each token's values.
    #[inline(always)]
    fn add_minimums<S: Simd, const T: usize>(
        &self,
        simd: S,
        p: usize,
        index: usize,
        sums: [f32; T],
        totals: &mut [S::Floats; T],
    ) {
        let minimums = self.blocks[p].minimums(simd, &self.unpacked[p], index);
        for t in 0..T {
            totals[t] = simd.mul_add(minimums, simd.splat(sums[t]), totals[t]);
        }
    }

    /// For codes whose products are summed over the whole group without flipping.
    #[inline(always)]
    fn add_short<S: Simd, const T: usize>(&self, simd: S, x: [&Int8Block; T], totals: &mut [[S::Floats; T]; P]) {
        let (is_narrow, mut starts) = (L::CODES == Codes::Narrow, [simd.start_sums(0); T]);
        for t in 0..if L::HAS_MINIMUMS { 0 } else { T } {
            starts[t] = if is_narrow { simd.start_narrow_sums(x[t]) } else { simd.start_sums(x[t].nibble_offset) };
        }
        let mut sums = [starts; P];
        // The two nibbles of a byte come one after the other, so that it is loaded once.
        unroll!(quad in [0, 4, 1, 5, 2, 6, 3, 7] {
            let codes = self.codes(simd, quad);
            for t in 0..T {
                for p in 0..P {
                    sums[p][t] = match is_narrow {
                        true => simd.add_narrow_products(sums[p][t], codes[p], &x[t].quads[quad]),
                        false => simd.add_unsigned_products(sums[p][t], codes[p], &x[t].quads[quad]),
                    };
                }
            }
        });
        for p in 0..P {
            let mut exact = [simd.splat(0.0); T];
            for t in 0..T {
                exact[t] =
                    if is_narrow { simd.finish_signed_sums(sums[p][t]) } else { simd.finish_unsigned_sums(sums[p][t]) };
            }
            self.add_scaled(simd, p, 0, exact, std::array::from_fn(|t| x[t].scale), &mut totals[p]);
            if L::HAS_MINIMUMS {
                self.add_minimums(simd, p, self.index, std::array::from_fn(|t| x[t].total), &mut totals[p]);
            }
        }
    }

    #[inline(always)]
    fn codes<S: Simd>(&self, simd: S, quad: usize) -> [S::Bytes; P] {
        let mut codes = [self.blocks[0].codes(simd, self.index, quad); P];
        for p in 1..P {
            codes[p] = self.blocks[p].codes(simd, self.index, quad);
        }
        codes
    }

    #[inline(always)]
    fn add_wide<S: Simd, const T: usize>(
        &self,
        simd: S,
        bits: usize,
        zero: f32,
        x: [&Int8Block; T],
        totals: &mut [[S::Floats; T]; P],
    ) {
        for p in 0..P {
            unroll!(half in [0, 1] {
                // These floats are whole numbers below 2²⁴, so they are exact however the quads are grouped.
                let mut exact = [simd.splat(0.0); T];
                for t in 0..T {
                    exact[t] = simd.mul(simd.splat(-zero), simd.splat(x[t].half_sums[half]));
                }
                let mut sums = [simd.start_sums(0); T];
                unroll!(step in [0, 1, 2, 3] {
                    let codes = self.blocks[p].codes(simd, self.index, 4 * half + step);
                    for t in 0..T {
                        sums[t] = simd.add_unsigned_products(sums[t], codes, &x[t].quads[4 * half + step]);
                        if step == 3 || (step == 1 && bits == 6 && S::HAS_SHORT_SUMS) {
                            exact[t] = simd.add(exact[t], simd.finish_unsigned_sums(sums[t]));
                            sums[t] = simd.start_sums(0);
                        }
                    }
                });
                self.add_scaled(simd, p, half, exact, std::array::from_fn(|t| x[t].scale), &mut totals[p]);
                if L::HAS_HALF_MINIMUMS {
                    let sums = std::array::from_fn(|t| x[t].scale * x[t].half_sums[half]);
                    self.add_minimums(simd, p, 2 * self.index + half, sums, &mut totals[p]);
                }
            });
            if L::HAS_MINIMUMS {
                self.add_minimums(simd, p, self.index, std::array::from_fn(|t| x[t].total), &mut totals[p]);
            }
        }
    }

    #[inline(always)]
    fn add_signed<S: Simd, const T: usize>(&self, simd: S, x: [&SignedBlock; T], totals: &mut [[S::Floats; T]; P]) {
        let mut starts = [simd.start_sums(0); T];
        for t in 0..T {
            starts[t] = simd.start_sums(x[t].offset);
        }
        let mut sums = [starts; P];
        unroll!(quad in [0, 4, 1, 5, 2, 6, 3, 7] {
            let levels = self.codes(simd, quad);
            for t in 0..T {
                for p in 0..P {
                    sums[p][t] = simd.add_signed_products(sums[p][t], levels[p], x[t], quad);
                }
            }
        });
        for p in 0..P {
            let mut exact = [simd.splat(0.0); T];
            for t in 0..T {
                exact[t] = simd.finish_signed_sums(sums[p][t]);
            }
            self.add_scaled(simd, p, 0, exact, std::array::from_fn(|t| x[t].scale), &mut totals[p]);
        }
    }
}
