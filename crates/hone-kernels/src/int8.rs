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
        let sum = simd.sum_lanes(simd.add(first, second));
        *block = Int8Block {
            quads: bytemuck::cast(simd.to_bytes(first, second)),
            // Integers cannot carry a NaN, so the scale does.
            scale: if sum.is_nan() { f32::NAN } else { largest / 127.0 },
            nibble_offset: simd.nibble_offset(sum as i32),
        };
    }
}
