//! AVX-512, with or without VNNI's dot product: a vector is one register.

use std::arch::x86_64::*;

use bytemuck::cast;
use half::{bf16, f16};

use super::avx2::Avx2;
use super::{LANES, Quads, Simd, bit_mask};
use crate::int8::{Int8Block, SignedBlock};

/// Work across lanes starts by halving the vector, so it is AVX2's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Avx512<const VNNI: bool>(Avx2<false>);

impl<const VNNI: bool> Avx512<VNNI> {
    pub(crate) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && (!VNNI || is_x86_feature_detected!("avx512vnni"));
        Avx2::detect().filter(|_| present).map(Self)
    }

    pub(crate) fn for_floats(self) -> Avx512<false> {
        Avx512(self.0)
    }

    #[inline(always)]
    pub(crate) fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512vl")]
        fn plain<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512vnni")]
        fn with_vnni<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` exists only if `detect` found these features.
        unsafe { if VNNI { with_vnni(body) } else { plain(body) } }
    }
}

/// Keeps the optimizer from regrouping a chain of additions into a tree, and spilling it.
#[target_feature(enable = "avx512f")]
#[inline]
fn pinned(mut sum: __m512i) -> __m512i {
    // SAFETY: the instruction is empty.
    unsafe { std::arch::asm!("/* {0} */", inout(zmm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

/// Runs intrinsics that touch no memory, inside a method of [`Avx512`].
macro_rules! avx512 {
    ($body:expr) => {
        // SAFETY: the method's `self` exists only if `detect` found the features.
        unsafe { $body }
    };
}

type Floats = __m512;
type Bytes = __m512i;
type Sums = __m512i;

impl<const VNNI: bool> Simd for Avx512<VNNI> {
    type Floats = Floats;
    type Bytes = Bytes;
    type Sums = Sums;

    const INTEGER_TOKENS: usize = 6;
    const CHAINS: usize = 12;
    const HAS_SHORT_SUMS: bool = !VNNI;

    #[inline(always)]
    fn splat(self, value: f32) -> Floats {
        avx512!(_mm512_set1_ps(value))
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Floats {
        cast(*values)
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16; LANES]) -> Floats {
        avx512!(_mm512_cvtph_ps(cast(*values)))
    }

    #[inline(always)]
    fn load_bf16(self, values: &[bf16; LANES]) -> Floats {
        avx512!(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(cast(*values)))))
    }

    #[inline(always)]
    fn load_i8(self, values: &[i8; LANES]) -> Floats {
        avx512!(_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(cast(*values))))
    }

    #[inline(always)]
    fn store(self, values: Floats) -> [f32; LANES] {
        cast(values)
    }

    #[inline(always)]
    fn add(self, a: Floats, b: Floats) -> Floats {
        avx512!(_mm512_add_ps(a, b))
    }

    #[inline(always)]
    fn sub(self, a: Floats, b: Floats) -> Floats {
        avx512!(_mm512_sub_ps(a, b))
    }

    #[inline(always)]
    fn mul(self, a: Floats, b: Floats) -> Floats {
        avx512!(_mm512_mul_ps(a, b))
    }

    #[inline(always)]
    fn div(self, a: Floats, b: Floats) -> Floats {
        avx512!(_mm512_div_ps(a, b))
    }

    #[inline(always)]
    fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats {
        avx512!(_mm512_fmadd_ps(a, b, c))
    }

    #[inline(always)]
    fn max(self, a: Floats, b: Floats) -> Floats {
        avx512!(_mm512_max_ps(a, b))
    }

    #[inline(always)]
    fn min(self, a: Floats, b: Floats) -> Floats {
        avx512!(_mm512_min_ps(a, b))
    }

    #[inline(always)]
    fn abs(self, a: Floats) -> Floats {
        avx512!(_mm512_abs_ps(a))
    }

    #[inline(always)]
    fn round(self, a: Floats) -> Floats {
        avx512!(_mm512_roundscale_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(a))
    }

    #[inline(always)]
    fn power_of_two(self, n: Floats) -> Floats {
        avx512!({
            let exponent = _mm512_add_epi32(_mm512_cvtps_epi32(n), _mm512_set1_epi32(127));
            _mm512_castsi512_ps(_mm512_slli_epi32::<23>(exponent))
        })
    }

    #[inline(always)]
    fn zero_below(self, x: Floats, limit: f32, value: Floats) -> Floats {
        avx512!(_mm512_maskz_mov_ps(_mm512_cmp_ps_mask::<_CMP_NLT_UQ>(x, _mm512_set1_ps(limit)), value))
    }

    #[inline(always)]
    fn interleave(self, a: Floats, b: Floats) -> [Floats; 2] {
        let first = cast([0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23]);
        let second = cast([8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31]);
        avx512!([_mm512_permutex2var_ps(a, first, b), _mm512_permutex2var_ps(a, second, b)])
    }

    #[inline(always)]
    fn sum_lanes(self, a: Floats) -> f32 {
        self.0.sum_lanes(cast(a))
    }

    #[inline(always)]
    fn max_lane(self, a: Floats) -> f32 {
        self.0.max_lane(cast(a))
    }

    #[inline(always)]
    fn to_bytes(self, first: Floats, second: Floats) -> [i8; 2 * LANES] {
        self.0.to_bytes(cast(first), cast(second))
    }

    #[inline(always)]
    fn load_bytes(self, quads: &Quads) -> Bytes {
        cast(*quads)
    }

    #[inline(always)]
    fn store_bytes(self, bytes: Bytes) -> Quads {
        cast(bytes)
    }

    #[inline(always)]
    fn move_bits(self, bytes: Bytes, from: usize, to: usize, count: usize) -> Bytes {
        avx512!({
            let lowered = _mm512_srl_epi16(bytes, _mm_cvtsi32_si128(from as i32));
            let moved = _mm512_sll_epi16(lowered, _mm_cvtsi32_si128(to as i32));
            _mm512_and_si512(moved, _mm512_set1_epi8(bit_mask(to, count) as i8))
        })
    }

    #[inline(always)]
    fn or_bytes(self, a: Bytes, b: Bytes) -> Bytes {
        avx512!(_mm512_or_si512(a, b))
    }

    #[inline(always)]
    fn look_up(self, table: &[i8; 16], nibbles: Bytes) -> Bytes {
        avx512!(_mm512_shuffle_epi8(cast([*table; 4]), nibbles))
    }

    #[inline(always)]
    fn start_sums(self, offset: i32) -> Sums {
        avx512!(_mm512_set1_epi32(offset))
    }

    #[inline(always)]
    fn nibble_offset(self, activation_sum: i32) -> i32 {
        if VNNI { activation_sum.wrapping_mul(-8) } else { self.0.nibble_offset(activation_sum) }
    }

    #[inline(always)]
    fn add_unsigned_products(self, sums: Sums, codes: Bytes, activations: &[i8; 4]) -> Sums {
        let activations = avx512!(_mm512_set1_epi32(cast(*activations)));
        avx512!(match VNNI {
            true => _mm512_dpbusd_epi32(sums, codes, activations),
            false => pinned(_mm512_add_epi16(sums, _mm512_maddubs_epi16(codes, activations))),
        })
    }

    #[inline(always)]
    fn finish_unsigned_sums(self, sums: Sums) -> Floats {
        avx512!(_mm512_cvtepi32_ps(if VNNI { sums } else { _mm512_madd_epi16(sums, _mm512_set1_epi16(1)) }))
    }

    #[inline(always)]
    fn signed_block(self, block: &Int8Block) -> SignedBlock {
        if VNNI { SignedBlock::plain(block, 128) } else { self.0.signed_block(block) }
    }

    #[inline(always)]
    fn add_signed_products(self, sums: Sums, levels: Bytes, x: &SignedBlock, quad: usize) -> Sums {
        if VNNI {
            let raised = avx512!(_mm512_xor_si512(levels, _mm512_set1_epi8(i8::MIN)));
            return self.add_unsigned_products(sums, raised, &x.quads[quad]);
        }
        avx512!({
            let flipped = _mm512_xor_si512(levels, _mm512_set1_epi32(cast(x.signs[quad])));
            let pairs = _mm512_maddubs_epi16(_mm512_set1_epi32(cast(x.quads[quad])), flipped);
            pinned(_mm512_add_epi32(sums, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1))))
        })
    }

    #[inline(always)]
    fn start_narrow_sums(self, x: &Int8Block) -> Sums {
        avx512!(_mm512_madd_epi16(_mm512_set1_epi32(x.nibble_offset), _mm512_set1_epi16(8)))
    }

    #[inline(always)]
    fn add_narrow_products(self, sums: Sums, levels: Bytes, activations: &[i8; 4]) -> Sums {
        avx512!({
            let pairs = _mm512_maddubs_epi16(
                _mm512_add_epi8(levels, _mm512_set1_epi8(64)),
                _mm512_set1_epi32(cast(*activations)),
            );
            pinned(_mm512_add_epi32(sums, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1))))
        })
    }

    #[inline(always)]
    fn finish_signed_sums(self, sums: Sums) -> Floats {
        avx512!(_mm512_cvtepi32_ps(sums))
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        self.0.prefetch(address);
    }
}
