//! Plain Rust: it runs anywhere, and every other instruction set must give its results.
//!
//! The longer operations are calls: unrolled into every tile, they took most of the time to build this crate.

use std::array::from_fn;

use half::{bf16, f16};

use super::{LANES, Quads, Simd, bit_mask};
use crate::int8::{Int8Block, SignedBlock};

#[derive(Clone, Copy)]
pub(crate) struct Scalar;

type Floats = [f32; LANES];

#[inline(always)]
fn fused(a: Floats, b: Floats, c: Floats) -> Floats {
    if !cfg!(any(target_arch = "aarch64", target_feature = "fma")) {
        // Without the instruction `mul_add` is a slow library call. The product is exact in f64, and rounding the sum
        // twice does harm only if the first leaves it halfway between two floats, or among the subnormal ones.
        let sums: [f64; LANES] = from_fn(|i| f64::from(a[i]) * f64::from(b[i]) + f64::from(c[i]));
        let is_delicate = |sum: f64| (sum.to_bits() as u32 & 0x1fff_ffff == 0x1000_0000) | (sum as f32).is_subnormal();
        if !sums.iter().fold(false, |any, &sum| any | is_delicate(sum)) {
            return sums.map(|sum| sum as f32);
        }
    }
    from_fn(|i| a[i].mul_add(b[i], c[i]))
}

#[inline(always)]
fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

#[inline(always)]
fn fold_by_halving(mut lanes: Floats, combine: impl Fn(f32, f32) -> f32) -> f32 {
    for half in [8, 4, 2, 1] {
        for i in 0..half {
            lanes[i] = combine(lanes[i], lanes[i + half]);
        }
    }
    lanes[0]
}

impl Simd for Scalar {
    type Floats = Floats;
    type Bytes = Quads;
    type Sums = [i32; LANES];

    const INTEGER_TOKENS: usize = 1;

    #[inline(always)]
    fn splat(self, value: f32) -> Floats {
        [value; LANES]
    }

    #[inline(always)]
    fn load(self, values: &Floats) -> Floats {
        *values
    }

    #[inline(never)]
    fn load_f16(self, values: &[f16; LANES]) -> Floats {
        let mut floats = [0.0; LANES];
        half::slice::HalfFloatSliceExt::convert_to_f32_slice(&values[..], &mut floats);
        floats
    }

    #[inline(never)]
    fn load_bf16(self, values: &[bf16; LANES]) -> Floats {
        values.map(|value| f32::from_bits(u32::from(value.to_bits()) << 16))
    }

    #[inline(never)]
    fn load_i8(self, values: &[i8; LANES]) -> Floats {
        values.map(f32::from)
    }

    #[inline(always)]
    fn store(self, values: Floats) -> Floats {
        values
    }

    #[inline(always)]
    fn add(self, a: Floats, b: Floats) -> Floats {
        from_fn(|i| a[i] + b[i])
    }

    #[inline(always)]
    fn sub(self, a: Floats, b: Floats) -> Floats {
        from_fn(|i| a[i] - b[i])
    }

    #[inline(always)]
    fn mul(self, a: Floats, b: Floats) -> Floats {
        from_fn(|i| a[i] * b[i])
    }

    #[inline(always)]
    fn div(self, a: Floats, b: Floats) -> Floats {
        from_fn(|i| a[i] / b[i])
    }

    #[inline(never)]
    fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats {
        fused(a, b, c)
    }

    #[inline(always)]
    fn max(self, a: Floats, b: Floats) -> Floats {
        from_fn(|i| larger(a[i], b[i]))
    }

    #[inline(always)]
    fn min(self, a: Floats, b: Floats) -> Floats {
        from_fn(|i| if a[i] < b[i] { a[i] } else { b[i] })
    }

    #[inline(always)]
    fn abs(self, a: Floats) -> Floats {
        a.map(f32::abs)
    }

    #[inline(never)]
    fn round(self, a: Floats) -> Floats {
        a.map(f32::round_ties_even)
    }

    #[inline(never)]
    fn power_of_two(self, n: Floats) -> Floats {
        n.map(|n| f32::from_bits(((n as i32 + 127) as u32) << 23))
    }

    #[inline(always)]
    fn zero_below(self, x: Floats, limit: f32, value: Floats) -> Floats {
        from_fn(|i| if x[i] < limit { 0.0 } else { value[i] })
    }

    #[inline(always)]
    fn sum_lanes(self, a: Floats) -> f32 {
        fold_by_halving(a, |a, b| a + b)
    }

    #[inline(always)]
    fn max_lane(self, a: Floats) -> f32 {
        fold_by_halving(a, larger)
    }

    #[inline(never)]
    fn to_bytes(self, first: Floats, second: Floats) -> [i8; 2 * LANES] {
        bytemuck::cast([first.map(|v| v as i8), second.map(|v| v as i8)])
    }

    #[inline(always)]
    fn load_bytes(self, quads: &Quads) -> Quads {
        *quads
    }

    #[inline(always)]
    fn store_bytes(self, bytes: Self::Bytes) -> Quads {
        bytemuck::cast(bytes)
    }

    #[inline(never)]
    fn move_bits(self, bytes: Quads, from: usize, to: usize, count: usize) -> Quads {
        bytes.map(|byte| byte >> from << to & bit_mask(to, count))
    }

    #[inline(always)]
    fn or_bytes(self, a: Quads, b: Quads) -> Quads {
        from_fn(|i| a[i] | b[i])
    }

    #[inline(never)]
    fn look_up(self, table: &[i8; 16], nibbles: Quads) -> Quads {
        nibbles.map(|nibble| table[usize::from(nibble & 15)] as u8)
    }

    #[inline(always)]
    fn start_sums(self, offset: i32) -> Self::Sums {
        [offset; LANES]
    }

    #[inline(never)]
    fn add_unsigned_products(self, mut sums: Self::Sums, weights: Quads, activations: &[i8; 4]) -> Self::Sums {
        for row in 0..LANES {
            for i in 0..4 {
                sums[row] += i32::from(weights[4 * row + i] as i8) * i32::from(activations[i]);
            }
        }
        sums
    }

    #[inline(always)]
    fn signed_block(self, block: &Int8Block) -> SignedBlock {
        SignedBlock::plain(block, 0)
    }

    #[inline(always)]
    fn add_signed_products(self, sums: Self::Sums, levels: Quads, x: &SignedBlock, quad: usize) -> Self::Sums {
        self.add_unsigned_products(sums, levels, &x.quads[quad])
    }

    #[inline(never)]
    fn finish_signed_sums(self, sums: Self::Sums) -> Floats {
        sums.map(|sum| sum as f32)
    }

    #[inline(always)]
    fn prefetch(self, _: *const u8) {}
}
