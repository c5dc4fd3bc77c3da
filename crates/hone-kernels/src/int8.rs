//! Activations as 8-bit integers, with an f32 scale for each 32 values of each token.

use crate::BLOCK;
use crate::simd::{LANES, Simd};

/// 32 activations, ready for integer products under the instruction set that made them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Int8Block {
    pub(crate) quads: [[i8; 4]; BLOCK / 4],
    pub(crate) scale: f32,
    pub(crate) nibble_offset: i32,
    /// The sums of the first 16 levels and of the last.
    pub(crate) half_sums: [f32; 2],
    /// The sum of the values, which a weight's minimum is multiplied by.
    pub(crate) total: f32,
}

/// An [`Int8Block`] as [`Simd::signed_block`] rewrites it for products with signed weights.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct SignedBlock {
    pub quads: [[i8; 4]; BLOCK / 4],
    /// All ones where an activation is negative, for instruction sets that keep only magnitudes in `quads`.
    pub signs: [[i8; 4]; BLOCK / 4],
    pub scale: f32,
    /// What the sums start from.
    pub offset: i32,
}

impl SignedBlock {
    /// The levels as they are, for weights that are raised by `shift` to make them unsigned.
    #[inline(always)]
    pub(crate) fn plain(block: &Int8Block, shift: i32) -> Self {
        let offset = -shift * (block.half_sums[0] + block.half_sums[1]) as i32;
        Self { quads: block.quads, scale: block.scale, offset, ..Self::default() }
    }
}

impl Int8Block {
    /// The values that products see.
    pub fn values(&self) -> [f32; BLOCK] {
        bytemuck::cast::<_, [i8; BLOCK]>(self.quads).map(|level| f32::from(level) * self.scale)
    }
}

#[inline(always)]
pub(crate) fn quantize<S: Simd>(simd: S, values: &[f32], out: &mut [Int8Block]) {
    assert_eq!(values.len(), out.len() * BLOCK);
    for (values, block) in values.chunks_exact(BLOCK).zip(out) {
        let (first, second) = (simd.load_prefix(values), simd.load_prefix(&values[LANES..]));
        let largest = simd.max_lane(simd.max(simd.abs(first), simd.abs(second)));
        let inverse = simd.splat(if largest > 1e-30 { 127.0 / largest } else { 0.0 });
        let (first, second) = (simd.round(simd.mul(first, inverse)), simd.round(simd.mul(second, inverse)));
        let half_sums = [simd.sum_lanes(first), simd.sum_lanes(second)];
        let sum = half_sums[0] + half_sums[1];
        *block = Int8Block {
            quads: bytemuck::cast(simd.to_bytes(first, second)),
            // Integers cannot carry a NaN, so the scale does.
            scale: if sum.is_nan() { f32::NAN } else { largest / 127.0 },
            nibble_offset: simd.nibble_offset(sum as i32),
            half_sums,
            total: largest / 127.0 * sum,
        };
    }
}
