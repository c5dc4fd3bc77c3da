//! AVX2 with FMA and F16C, with or without AVX-VNNI's dot product: a vector is two 256-bit registers.

use std::arch::x86_64::*;

use bytemuck::cast;
use half::{bf16, f16};

use super::{LANES, Quads, Simd, bit_mask};
use crate::int8::{Int8Block, SignedBlock};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Avx2<const VNNI: bool>(());

impl<const VNNI: bool> Avx2<VNNI> {
    pub(crate) fn detect() -> Option<Self> {
        let present =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        (present && (!VNNI || is_x86_feature_detected!("avxvnni"))).then_some(Self(()))
    }

    pub(crate) fn for_floats(self) -> Avx2<false> {
        Avx2(())
    }

    #[inline(always)]
    pub(crate) fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn plain<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        fn with_vnni<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` exists only if `detect` found these features.
        unsafe { if VNNI { with_vnni(body) } else { plain(body) } }
    }
}

/// Runs intrinsics that touch no memory, inside a method of [`Avx2`].
macro_rules! avx2 {
    ($body:expr) => {
        // SAFETY: the method's `self` exists only if `detect` found the features.
        unsafe { $body }
    };
}

/// Evaluates `$body` for both halves of a vector.
macro_rules! halves {
    (|$half:ident| $body:expr) => {
        avx2!([
            {
                let $half = 0;
                $body
            },
            {
                let $half = 1;
                $body
            }
        ])
    };
}

/// Hides a running sum from the optimizer, which would otherwise regroup the additions into a tree and spill it.
#[target_feature(enable = "avx2")]
#[inline]
fn pinned(mut sum: __m256i) -> __m256i {
    // SAFETY: the instruction is empty.
    unsafe { std::arch::asm!("/* {0} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

type Floats = [__m256; 2];
type Integers = [__m256i; 2];

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    type Floats = Floats;
    type Bytes = Integers;
    type Sums = Integers;

    const INTEGER_TOKENS: usize = 6;
    const HAS_SHORT_SUMS: bool = !VNNI;

    #[inline(always)]
    fn splat(self, value: f32) -> Floats {
        [avx2!(_mm256_set1_ps(value)); 2]
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Floats {
        cast(*values)
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16; LANES]) -> Floats {
        let values: [__m128i; 2] = cast(*values);
        halves!(|h| _mm256_cvtph_ps(values[h]))
    }

    #[inline(always)]
    fn load_bf16(self, values: &[bf16; LANES]) -> Floats {
        let values: [__m128i; 2] = cast(*values);
        halves!(|h| _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(values[h]))))
    }

    #[inline(always)]
    fn load_i8(self, values: &[i8; LANES]) -> Floats {
        let values: [i64; 2] = cast(*values);
        halves!(|h| _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(values[h]))))
    }

    #[inline(always)]
    fn store(self, values: Floats) -> [f32; LANES] {
        cast(values)
    }

    #[inline(always)]
    fn add(self, a: Floats, b: Floats) -> Floats {
        halves!(|h| _mm256_add_ps(a[h], b[h]))
    }

    #[inline(always)]
    fn sub(self, a: Floats, b: Floats) -> Floats {
        halves!(|h| _mm256_sub_ps(a[h], b[h]))
    }

    #[inline(always)]
    fn mul(self, a: Floats, b: Floats) -> Floats {
        halves!(|h| _mm256_mul_ps(a[h], b[h]))
    }

    #[inline(always)]
    fn div(self, a: Floats, b: Floats) -> Floats {
        halves!(|h| _mm256_div_ps(a[h], b[h]))
    }

    #[inline(always)]
    fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats {
        halves!(|h| _mm256_fmadd_ps(a[h], b[h], c[h]))
    }

    #[inline(always)]
    fn max(self, a: Floats, b: Floats) -> Floats {
        halves!(|h| _mm256_max_ps(a[h], b[h]))
    }

    #[inline(always)]
    fn min(self, a: Floats, b: Floats) -> Floats {
        halves!(|h| _mm256_min_ps(a[h], b[h]))
    }

    #[inline(always)]
    fn abs(self, a: Floats) -> Floats {
        halves!(|h| _mm256_andnot_ps(_mm256_set1_ps(-0.0), a[h]))
    }

    #[inline(always)]
    fn round(self, a: Floats) -> Floats {
        halves!(|h| _mm256_round_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(a[h]))
    }

    #[inline(always)]
    fn power_of_two(self, n: Floats) -> Floats {
        halves!(|h| {
            let exponent = _mm256_add_epi32(_mm256_cvtps_epi32(n[h]), _mm256_set1_epi32(127));
            _mm256_castsi256_ps(_mm256_slli_epi32::<23>(exponent))
        })
    }

    #[inline(always)]
    fn zero_below(self, x: Floats, limit: f32, value: Floats) -> Floats {
        halves!(|h| _mm256_andnot_ps(_mm256_cmp_ps::<_CMP_LT_OQ>(x[h], _mm256_set1_ps(limit)), value[h]))
    }

    #[inline(always)]
    fn interleave(self, a: Floats, b: Floats) -> [Floats; 2] {
        let (low, high) = (halves!(|h| _mm256_unpacklo_ps(a[h], b[h])), halves!(|h| _mm256_unpackhi_ps(a[h], b[h])));
        halves!(|h| [_mm256_permute2f128_ps::<0x20>(low[h], high[h]), _mm256_permute2f128_ps::<0x31>(low[h], high[h])])
    }

    #[inline(always)]
    fn sum_lanes(self, a: Floats) -> f32 {
        avx2!({
            let eight = _mm256_add_ps(a[0], a[1]);
            let four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        })
    }

    #[inline(always)]
    fn max_lane(self, a: Floats) -> f32 {
        avx2!({
            let eight = _mm256_max_ps(a[0], a[1]);
            let four = _mm_max_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        })
    }

    #[inline(always)]
    fn to_bytes(self, first: Floats, second: Floats) -> [i8; 2 * LANES] {
        avx2!({
            let first = _mm256_packs_epi32(_mm256_cvtps_epi32(first[0]), _mm256_cvtps_epi32(first[1]));
            let second = _mm256_packs_epi32(_mm256_cvtps_epi32(second[0]), _mm256_cvtps_epi32(second[1]));
            // Packing works within 128-bit halves, which leaves the groups of four out of order.
            let order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
            cast(_mm256_permutevar8x32_epi32(_mm256_packs_epi16(first, second), order))
        })
    }

    #[inline(always)]
    fn load_bytes(self, quads: &Quads) -> Integers {
        cast(*quads)
    }

    #[inline(always)]
    fn store_bytes(self, bytes: Integers) -> Quads {
        cast(bytes)
    }

    #[inline(always)]
    fn move_bits(self, bytes: Integers, from: usize, to: usize, count: usize) -> Integers {
        halves!(|h| {
            let lowered = _mm256_srl_epi16(bytes[h], _mm_cvtsi32_si128(from as i32));
            let moved = if from == to { bytes[h] } else { _mm256_sll_epi16(lowered, _mm_cvtsi32_si128(to as i32)) };
            _mm256_and_si256(moved, _mm256_set1_epi8(bit_mask(to, count) as i8))
        })
    }

    #[inline(always)]
    fn or_bytes(self, a: Integers, b: Integers) -> Integers {
        halves!(|h| _mm256_or_si256(a[h], b[h]))
    }

    #[inline(always)]
    fn look_up(self, table: &[i8; 16], nibbles: Integers) -> Integers {
        halves!(|h| _mm256_shuffle_epi8(cast([*table; 2]), nibbles[h]))
    }

    #[inline(always)]
    fn start_sums(self, offset: i32) -> Integers {
        [avx2!(_mm256_set1_epi32(offset)); 2]
    }

    // A lane is two 16-bit sums, and each takes half of the offset. A finished one is at most 16 × 127 × (11 + 4),
    // so it fits even if it wrapped on the way.
    #[inline(always)]
    fn nibble_offset(self, activation_sum: i32) -> i32 {
        if VNNI { activation_sum.wrapping_mul(-8) } else { cast([activation_sum.wrapping_mul(-4) as i16; 2]) }
    }

    #[inline(always)]
    fn add_unsigned_products(self, sums: Integers, codes: Integers, activations: &[i8; 4]) -> Integers {
        let activations = avx2!(_mm256_set1_epi32(cast(*activations)));
        halves!(|h| match VNNI {
            true => _mm256_dpbusd_avx_epi32(sums[h], codes[h], activations),
            false => pinned(_mm256_add_epi16(sums[h], _mm256_maddubs_epi16(codes[h], activations))),
        })
    }

    #[inline(always)]
    fn finish_unsigned_sums(self, sums: Integers) -> Floats {
        halves!(|h| _mm256_cvtepi32_ps(if VNNI { sums[h] } else { _mm256_madd_epi16(sums[h], _mm256_set1_epi16(1)) }))
    }

    // The multiply wants one side unsigned. For a negative activation, w × a = !w × |a| + |a|: flipping the weight's
    // bits keeps off the multiplier's ports, which `vpsignb` would share, and the last term is summed here.
    #[inline(always)]
    fn signed_block(self, block: &Int8Block) -> SignedBlock {
        if VNNI {
            return SignedBlock::plain(block, 128);
        }
        avx2!({
            let (levels, zero) = (cast(block.quads), _mm256_setzero_si256());
            let (magnitudes, signs) = (_mm256_abs_epi8(levels), _mm256_cmpgt_epi8(zero, levels));
            let negatives: [i64; 4] = cast(_mm256_sad_epu8(_mm256_and_si256(magnitudes, signs), zero));
            let offset = negatives.iter().sum::<i64>() as i32;
            SignedBlock { quads: cast(magnitudes), signs: cast(signs), scale: block.scale, offset }
        })
    }

    // Without VNNI a pair of products is at most 2 × 128 × 127, just short of saturating.
    #[inline(always)]
    fn add_signed_products(self, sums: Integers, levels: Integers, x: &SignedBlock, quad: usize) -> Integers {
        let [activations, signs] =
            avx2!([_mm256_set1_epi32(cast(x.quads[quad])), _mm256_set1_epi32(cast(x.signs[quad]))]);
        halves!(|h| if VNNI {
            _mm256_dpbusd_avx_epi32(sums[h], _mm256_xor_si256(levels[h], _mm256_set1_epi8(i8::MIN)), activations)
        } else {
            let pairs = _mm256_maddubs_epi16(activations, _mm256_xor_si256(levels[h], signs));
            pinned(_mm256_add_epi32(sums[h], _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))))
        })
    }

    #[inline(always)]
    fn start_narrow_sums(self, x: &Int8Block) -> Integers {
        halves!(|_h| _mm256_madd_epi16(_mm256_set1_epi32(x.nibble_offset), _mm256_set1_epi16(8)))
    }

    #[inline(always)]
    fn add_narrow_products(self, sums: Integers, levels: Integers, activations: &[i8; 4]) -> Integers {
        halves!(|h| {
            let raised = _mm256_add_epi8(levels[h], _mm256_set1_epi8(64));
            let pairs = _mm256_maddubs_epi16(raised, _mm256_set1_epi32(cast(*activations)));
            pinned(_mm256_add_epi32(sums[h], _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))))
        })
    }

    #[inline(always)]
    fn finish_signed_sums(self, sums: Integers) -> Floats {
        halves!(|h| _mm256_cvtepi32_ps(sums[h]))
    }

    #[inline(always)]
    fn fence(self) {
        // SAFETY: the instruction is empty.
        unsafe { std::arch::asm!("", options(nostack, preserves_flags)) };
    }

    #[inline(always)]
    fn pin(self, sums: Floats) -> Floats {
        halves!(|h| _mm256_castsi256_ps(pinned(_mm256_castps_si256(sums[h]))))
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        avx2!(_mm_prefetch::<_MM_HINT_T0>(address.cast()))
    }
}
