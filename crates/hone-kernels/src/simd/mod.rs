//! The instruction sets, behind one trait of 16-lane vectors.
//!
//! A kernel is an `#[inline(always)]` function generic over [`Simd`], entered through [`dispatch!`]. It must not
//! pass vectors through closures: those are compiled without the instruction set.

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
mod isa;
#[cfg(target_arch = "aarch64")]
pub(crate) mod neon;
pub(crate) mod scalar;

use half::{bf16, f16};

pub use self::isa::Isa;
pub(crate) use self::isa::{Token, dispatch};
use crate::int8::{Int8Block, SignedBlock};

pub(crate) const LANES: usize = 16;
/// The tokens in a tile of two panels.
pub(crate) const PAIRED_TOKENS: usize = 6;

/// Four consecutive 8-bit columns of 16 weight rows: each 32-bit lane belongs to one row.
pub(crate) type Quads = [u8; 4 * LANES];

/// Evaluates `$body` with the constant `$name` equal to `$count`.
macro_rules! with_constant {
    ($count:expr, $name:ident in [$($value:literal),+] => $body:expr) => {
        match $count {
            $($value => {
                const $name: usize = $value;
                $body
            })+
            other => unreachable!("{other} is not among the constants"),
        }
    };
}
pub(crate) use with_constant;

/// Repeats `$body` for each value. The compiler leaves a loop this large rolled, with its sums in memory.
macro_rules! unroll {
    ($name:ident in [$($value:literal),+] $body:block) => {
        $({
            let $name: usize = $value;
            $body
        })+
    };
}
pub(crate) use unroll;

/// Operations on 16 lanes. A value of the implementing type proves that the CPU has them.
pub(crate) trait Simd: Copy {
    type Floats: Copy;
    /// [`Quads`] in registers.
    type Bytes: Copy;
    /// Running sums of one block's products, one row to a lane, in whatever form is cheapest to add to.
    type Sums: Copy;

    /// The most tokens in an integer tile: what fits the registers.
    const INTEGER_TOKENS: usize;
    /// Independent sums that hide a multiply's latency and still fit the registers, up to 12.
    const CHAINS: usize = 6;
    /// Whether the registers hold two whole tiles.
    const HAS_SPARE_REGISTERS: bool = Self::CHAINS >= 12;
    /// Whether unsigned products are summed in 16 bits, which hold eight quads of 4-bit codes, four of 5-bit codes
    /// or two of 6-bit codes.
    const HAS_SHORT_SUMS: bool = false;

    fn splat(self, value: f32) -> Self::Floats;
    fn load(self, values: &[f32; LANES]) -> Self::Floats;
    fn load_f16(self, values: &[f16; LANES]) -> Self::Floats;
    fn load_bf16(self, values: &[bf16; LANES]) -> Self::Floats;
    fn load_i8(self, values: &[i8; LANES]) -> Self::Floats;
    fn store(self, values: Self::Floats) -> [f32; LANES];
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a × b + c`, rounded once.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// `b` where either is NaN.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `b` where either is NaN.
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn abs(self, a: Self::Floats) -> Self::Floats;
    /// To the nearest integer, ties to even.
    fn round(self, a: Self::Floats) -> Self::Floats;
    /// 2ⁿ for whole `n` from −126 to 127.
    fn power_of_two(self, n: Self::Floats) -> Self::Floats;
    /// Zero where `x < limit`, else `value`.
    fn zero_below(self, x: Self::Floats, limit: f32, value: Self::Floats) -> Self::Floats;
    /// The lanes of both in turn.
    #[inline(always)]
    fn interleave(self, a: Self::Floats, b: Self::Floats) -> [Self::Floats; 2] {
        let (both, mut mixed) = ([self.store(a), self.store(b)], [[0.0; LANES]; 2]);
        for i in 0..2 * LANES {
            mixed[i / LANES][i % LANES] = both[i % 2][i / 2];
        }
        [self.load(&mixed[0]), self.load(&mixed[1])]
    }
    /// Adds lanes by halving: `i` to `i + 8`, then `i + 4`, and so on.
    fn sum_lanes(self, a: Self::Floats) -> f32;
    fn max_lane(self, a: Self::Floats) -> f32;
    /// Whole numbers within ±127 as bytes.
    fn to_bytes(self, first: Self::Floats, second: Self::Floats) -> [i8; 2 * LANES];

    fn load_bytes(self, quads: &Quads) -> Self::Bytes;
    fn store_bytes(self, bytes: Self::Bytes) -> Quads;
    /// Moves `count` bits of each byte from bit `from` to bit `to`, and clears the rest.
    fn move_bits(self, bytes: Self::Bytes, from: usize, to: usize, count: usize) -> Self::Bytes;
    fn or_bytes(self, a: Self::Bytes, b: Self::Bytes) -> Self::Bytes;
    fn look_up(self, table: &[i8; 16], nibbles: Self::Bytes) -> Self::Bytes;

    /// Every lane starts from zero, a [`Simd::nibble_offset`] or a [`SignedBlock`]'s offset.
    fn start_sums(self, offset: i32) -> Self::Sums;

    /// Encodes −8 × `activation_sum`, which turns sums over nibbles into sums over their levels.
    #[inline(always)]
    fn nibble_offset(self, activation_sum: i32) -> i32 {
        activation_sum.wrapping_mul(-8)
    }
    /// Adds products of codes below 64 with four activations within ±127.
    fn add_unsigned_products(self, sums: Self::Sums, codes: Self::Bytes, activations: &[i8; 4]) -> Self::Sums;
    #[inline(always)]
    fn finish_unsigned_sums(self, sums: Self::Sums) -> Self::Floats {
        self.finish_signed_sums(sums)
    }

    fn signed_block(self, block: &Int8Block) -> SignedBlock;
    /// Adds products of signed levels with one quad of a block.
    fn add_signed_products(self, sums: Self::Sums, levels: Self::Bytes, x: &SignedBlock, quad: usize) -> Self::Sums;
    fn finish_signed_sums(self, sums: Self::Sums) -> Self::Floats;

    /// With short sums, levels from −64 to 63 need no flipping: raised by 64, a pair of their products still fits.
    /// The sums are finished as signed ones are.
    fn start_narrow_sums(self, _x: &Int8Block) -> Self::Sums {
        unreachable!("only short sums gain by narrow levels")
    }
    fn add_narrow_products(self, _sums: Self::Sums, _levels: Self::Bytes, _activations: &[i8; 4]) -> Self::Sums {
        unreachable!("only short sums gain by narrow levels")
    }

    /// Where registers are few, these two keep the optimizer from loading ahead, or adding late, and spilling the sums.
    #[inline(always)]
    fn fence(self) {}
    #[inline(always)]
    fn pin(self, sums: Self::Floats) -> Self::Floats {
        sums
    }

    /// Asks for the cache line at `address`, which need not be valid.
    fn prefetch(self, address: *const u8);

    /// The first 16 values, with zeros after a shorter slice.
    #[inline(always)]
    fn load_prefix(self, values: &[f32]) -> Self::Floats {
        if let Some(whole) = values.first_chunk() {
            return self.load(whole);
        }
        let mut padded = [0.0; LANES];
        padded[..values.len()].copy_from_slice(values);
        self.load(&padded)
    }

    /// Stores as many lanes as `out` has room for.
    #[inline(always)]
    fn store_prefix(self, values: Self::Floats, out: &mut [f32]) {
        match out.first_chunk_mut() {
            Some(whole) => *whole = self.store(values),
            None => out.copy_from_slice(&self.store(values)[..out.len()]),
        }
    }

    /// eˣ to about one unit in the last place. It is exactly zero below −64, which keeps subnormal numbers, slow
    /// on some CPUs, out of later products.
    #[inline(always)]
    fn exp(self, x: Self::Floats) -> Self::Floats {
        const LN_2_HIGH: f32 = 355.0 / 512.0;
        const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
        let bounded = self.min(self.splat(88.0), self.max(self.splat(-80.0), x));
        let n = self.round(self.mul(bounded, self.splat(std::f32::consts::LOG2_E)));
        let r = self.mul_add(n, self.splat(-LN_2_LOW), self.mul_add(n, self.splat(-LN_2_HIGH), bounded));
        let mut series = self.splat(1.0 / 5040.0);
        for coefficient in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
            series = self.mul_add(series, r, self.splat(coefficient));
        }
        self.zero_below(x, -64.0, self.mul(series, self.power_of_two(n)))
    }
}

/// A float type that weights and cached keys and values are stored in.
pub(crate) trait Element: bytemuck::Pod + Sync {
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Floats;
}

impl Element for f32 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Floats {
        simd.load(values)
    }
}

impl Element for f16 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Floats {
        simd.load_f16(values)
    }
}

impl Element for bf16 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Floats {
        simd.load_bf16(values)
    }
}

impl Element for i8 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Floats {
        simd.load_i8(values)
    }
}

/// The bits of a byte that [`Simd::move_bits`] keeps.
#[inline(always)]
fn bit_mask(to: usize, count: usize) -> u8 {
    ((1 << count) - 1) << to
}
