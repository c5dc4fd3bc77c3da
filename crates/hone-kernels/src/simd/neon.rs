//! NEON with the dot-product extension: a vector is four registers.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::cast;
use half::{bf16, f16};

use super::{LANES, Quads, Simd, bit_mask};
use crate::int8::{Int8Block, SignedBlock};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Neon(());

impl Neon {
    pub(crate) fn detect() -> Option<Self> {
        (is_aarch64_feature_detected!("neon") && is_aarch64_feature_detected!("dotprod")).then_some(Self(()))
    }

    #[inline(always)]
    pub(crate) fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "neon,dotprod")]
        fn entry<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` exists only if `detect` found these features.
        unsafe { entry(body) }
    }
}

/// Runs intrinsics that touch no memory, inside a method of [`Neon`].
macro_rules! neon {
    ($body:expr) => {
        // SAFETY: the method's `self` exists only if `detect` found the features.
        unsafe { $body }
    };
}

/// Evaluates `$body` for each quarter of a vector.
macro_rules! quarters {
    (|$index:ident| $body:expr) => {
        quarters!($index, $body, 0 1 2 3)
    };
    ($index:ident, $body:expr, $($value:literal)+) => {
        neon!([$({
            let $index = $value;
            $body
        }),+])
    };
}

// Stable Rust has no intrinsic for this instruction or the next.
#[target_feature(enable = "neon,dotprod")]
#[inline]
fn signed_dot(mut sums: int32x4_t, a: uint8x16_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!("sdot {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags));
    }
    sums
}

#[target_feature(enable = "neon")]
#[inline]
fn widen_halves(halves: uint16x4_t) -> float32x4_t {
    let floats;
    // SAFETY: it touches only these registers.
    unsafe { asm!("fcvtl {0:v}.4s, {1:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack)) };
    floats
}

type Floats = [float32x4_t; 4];
type Bytes = [uint8x16_t; 4];
type Sums = [int32x4_t; 4];

impl Simd for Neon {
    type Floats = Floats;
    type Bytes = Bytes;
    type Sums = Sums;

    const INTEGER_TOKENS: usize = 4;

    #[inline(always)]
    fn splat(self, value: f32) -> Floats {
        [neon!(vdupq_n_f32(value)); 4]
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Floats {
        cast(*values)
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16; LANES]) -> Floats {
        let values: [uint16x4_t; 4] = cast(*values);
        quarters!(|i| widen_halves(values[i]))
    }

    #[inline(always)]
    fn load_bf16(self, values: &[bf16; LANES]) -> Floats {
        let values: [uint16x4_t; 4] = cast(*values);
        quarters!(|i| vreinterpretq_f32_u32(vshll_n_u16::<16>(values[i])))
    }

    #[inline(always)]
    fn load_i8(self, values: &[i8; LANES]) -> Floats {
        let values: [int8x8_t; 2] = cast(*values);
        let shorts: [int16x4_t; 4] = cast(neon!([vmovl_s8(values[0]), vmovl_s8(values[1])]));
        quarters!(|i| vcvtq_f32_s32(vmovl_s16(shorts[i])))
    }

    #[inline(always)]
    fn store(self, values: Floats) -> [f32; LANES] {
        cast(values)
    }

    #[inline(always)]
    fn add(self, a: Floats, b: Floats) -> Floats {
        quarters!(|i| vaddq_f32(a[i], b[i]))
    }

    #[inline(always)]
    fn sub(self, a: Floats, b: Floats) -> Floats {
        quarters!(|i| vsubq_f32(a[i], b[i]))
    }

    #[inline(always)]
    fn mul(self, a: Floats, b: Floats) -> Floats {
        quarters!(|i| vmulq_f32(a[i], b[i]))
    }

    #[inline(always)]
    fn div(self, a: Floats, b: Floats) -> Floats {
        quarters!(|i| vdivq_f32(a[i], b[i]))
    }

    #[inline(always)]
    fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats {
        quarters!(|i| vfmaq_f32(c[i], a[i], b[i]))
    }

    #[inline(always)]
    fn max(self, a: Floats, b: Floats) -> Floats {
        quarters!(|i| vbslq_f32(vcgtq_f32(a[i], b[i]), a[i], b[i]))
    }

    #[inline(always)]
    fn min(self, a: Floats, b: Floats) -> Floats {
        quarters!(|i| vbslq_f32(vcltq_f32(a[i], b[i]), a[i], b[i]))
    }

    #[inline(always)]
    fn abs(self, a: Floats) -> Floats {
        quarters!(|i| vabsq_f32(a[i]))
    }

    #[inline(always)]
    fn round(self, a: Floats) -> Floats {
        quarters!(|i| vrndnq_f32(a[i]))
    }

    #[inline(always)]
    fn power_of_two(self, n: Floats) -> Floats {
        quarters!(|i| vreinterpretq_f32_s32(vshlq_n_s32::<23>(vaddq_s32(vcvtq_s32_f32(n[i]), vdupq_n_s32(127)))))
    }

    #[inline(always)]
    fn zero_below(self, x: Floats, limit: f32, value: Floats) -> Floats {
        quarters!(|i| vbslq_f32(vcltq_f32(x[i], vdupq_n_f32(limit)), vdupq_n_f32(0.0), value[i]))
    }

    #[inline(always)]
    fn sum_lanes(self, a: Floats) -> f32 {
        neon!({
            let four = vaddq_f32(vaddq_f32(a[0], a[2]), vaddq_f32(a[1], a[3]));
            vpadds_f32(vadd_f32(vget_low_f32(four), vget_high_f32(four)))
        })
    }

    #[inline(always)]
    fn max_lane(self, a: Floats) -> f32 {
        neon!(vmaxvq_f32(vmaxq_f32(vmaxq_f32(a[0], a[2]), vmaxq_f32(a[1], a[3]))))
    }

    #[inline(always)]
    fn to_bytes(self, first: Floats, second: Floats) -> [i8; 2 * LANES] {
        let shorts: [int16x8_t; 4] = cast([
            quarters!(|i| vqmovn_s32(vcvtq_s32_f32(first[i]))),
            quarters!(|i| vqmovn_s32(vcvtq_s32_f32(second[i]))),
        ]);
        cast(quarters!(|i| vqmovn_s16(shorts[i])))
    }

    #[inline(always)]
    fn load_bytes(self, quads: &Quads) -> Bytes {
        cast(*quads)
    }

    #[inline(always)]
    fn store_bytes(self, bytes: Self::Bytes) -> Quads {
        cast(bytes)
    }

    #[inline(always)]
    fn move_bits(self, bytes: Bytes, from: usize, to: usize, count: usize) -> Bytes {
        quarters!(|i| vandq_u8(vshlq_u8(bytes[i], vdupq_n_s8(to as i8 - from as i8)), vdupq_n_u8(bit_mask(to, count))))
    }

    #[inline(always)]
    fn or_bytes(self, a: Bytes, b: Bytes) -> Bytes {
        quarters!(|i| vorrq_u8(a[i], b[i]))
    }

    #[inline(always)]
    fn look_up(self, table: &[i8; 16], nibbles: Bytes) -> Bytes {
        quarters!(|i| vqtbl1q_u8(cast(*table), nibbles[i]))
    }

    #[inline(always)]
    fn start_sums(self, offset: i32) -> Sums {
        [neon!(vdupq_n_s32(offset)); 4]
    }

    #[inline(always)]
    fn add_unsigned_products(self, sums: Sums, codes: Bytes, activations: &[i8; 4]) -> Sums {
        let activations = neon!(vdupq_n_s32(cast(*activations)));
        quarters!(|i| signed_dot(sums[i], codes[i], activations))
    }

    #[inline(always)]
    fn signed_block(self, block: &Int8Block) -> SignedBlock {
        SignedBlock::plain(block, 0)
    }

    #[inline(always)]
    fn add_signed_products(self, sums: Sums, levels: Bytes, x: &SignedBlock, quad: usize) -> Sums {
        self.add_unsigned_products(sums, levels, &x.quads[quad])
    }

    #[inline(always)]
    fn finish_signed_sums(self, sums: Sums) -> Floats {
        quarters!(|i| vcvtq_f32_s32(sums[i]))
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { asm!("prfm pldl1keep, [{0}]", in(reg) address, options(readonly, nostack, preserves_flags)) };
    }
}
