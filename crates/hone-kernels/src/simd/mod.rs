//! The instruction sets, behind one trait of 16-lane vectors.
//!
//! A kernel is an `#[inline(always)]` function generic over [`Simd`], entered through [`dispatch!`]. It must not
//! pass vectors through closures: those are compiled without the instruction set.

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
pub(crate) mod scalar;

use half::{bf16, f16};

use crate::Error;

pub(crate) const LANES: usize = 16;

/// Four consecutive 8-bit columns of 16 weight rows: each 32-bit lane belongs to one row.
pub(crate) type Quads = [u8; 4 * LANES];

/// An instruction set that this CPU has. Only detection can make one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(pub(crate) Token);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Token {
    Scalar,
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
}

impl Isa {
    pub const SCALAR: Self = Self(Token::Scalar);

    /// Every instruction set of this CPU, fastest first.
    pub fn available() -> Vec<Self> {
        let vector = [
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Token::Avx2),
            Some(Token::Scalar),
        ];
        vector.into_iter().flatten().map(Self).collect()
    }

    /// The one that `HONE_ISA` names, or else the fastest.
    pub fn from_env() -> Result<Self, Error> {
        let available = Self::available();
        let Some(requested) = std::env::var_os("HONE_ISA").filter(|name| !name.is_empty()) else {
            return Ok(available[0]);
        };
        available.iter().copied().find(|isa| requested.eq_ignore_ascii_case(isa.name())).ok_or_else(|| {
            Error::UnavailableIsa {
                requested: requested.to_string_lossy().into_owned(),
                available: available.iter().map(|isa| isa.name()).collect::<Vec<_>>().join(", "),
            }
        })
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            Token::Scalar => "scalar",
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(_) => "avx2",
        }
    }
}

/// Evaluates `$body` with `$simd` bound to the token of `$isa`, compiled for that instruction set.
macro_rules! dispatch {
    ($isa:expr, |$simd:ident| $body:expr) => {
        match $isa.0 {
            $crate::simd::Token::Scalar => {
                let $simd = $crate::simd::scalar::Scalar;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Token::Avx2($simd) => $simd.enter(
                #[inline(always)]
                || $body,
            ),
        }
    };
}
pub(crate) use dispatch;

/// Operations on 16 lanes. A value of the implementing type proves that the CPU has them.
pub(crate) trait Simd: Copy {
    type Floats: Copy;
    /// [`Quads`] in registers.
    type Bytes: Copy;
    /// Running sums of one block's products, one row to a lane, in whatever form is cheapest to add to.
    type Sums: Copy;

    fn splat(self, value: f32) -> Self::Floats;
    fn load(self, values: &[f32; LANES]) -> Self::Floats;
    fn load_f16(self, values: &[f16; LANES]) -> Self::Floats;
    fn load_bf16(self, values: &[bf16; LANES]) -> Self::Floats;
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
    /// Adds lanes by halving: `i` to `i + 8`, then `i + 4`, and so on.
    fn sum_lanes(self, a: Self::Floats) -> f32;
    fn max_lane(self, a: Self::Floats) -> f32;
    /// Whole numbers within ±127 as bytes.
    fn to_bytes(self, first: Self::Floats, second: Self::Floats) -> [i8; 2 * LANES];

    fn load_bytes(self, quads: &Quads) -> Self::Bytes;
    fn low_nibbles(self, bytes: Self::Bytes) -> Self::Bytes;
    fn high_nibbles(self, bytes: Self::Bytes) -> Self::Bytes;
    fn look_up(self, table: &[i8; 16], nibbles: Self::Bytes) -> Self::Bytes;

    /// Encodes −8 × `activation_sum`, the offset of unsigned nibbles, for [`Simd::start_nibble_sums`].
    fn nibble_offset(self, activation_sum: i32) -> i32;
    fn start_nibble_sums(self, offset: i32) -> Self::Sums;
    /// Adds products of weights from 0 to 15 with four activations. It may be used eight times on one sum.
    fn add_nibble_products(self, sums: Self::Sums, weights: Self::Bytes, activations: &[i8; 4]) -> Self::Sums;
    fn finish_nibble_sums(self, sums: Self::Sums) -> Self::Floats;

    fn start_signed_sums(self) -> Self::Sums;
    /// Adds products of signed weights with four activations within ±127.
    fn add_signed_products(self, sums: Self::Sums, weights: Self::Bytes, activations: &[i8; 4]) -> Self::Sums;
    fn finish_signed_sums(self, sums: Self::Sums) -> Self::Floats;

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

    #[inline(always)]
    fn silu(self, x: Self::Floats) -> Self::Floats {
        self.div(x, self.add(self.splat(1.0), self.exp(self.sub(self.splat(0.0), x))))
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

/// Zeroed bytes that start on a cache line.
pub(crate) struct AlignedBytes {
    // Plain words, unlike an over-aligned type, come zeroed from the system without being touched.
    words: Vec<u32>,
    start: usize,
    len: usize,
}

impl AlignedBytes {
    pub(crate) fn zeroed(len: usize) -> Self {
        let words = vec![0u32; len.div_ceil(4) + 16];
        Self { start: words.as_ptr().addr().wrapping_neg() % 64, words, len }
    }

    pub(crate) fn as_slice<T: bytemuck::Pod>(&self) -> &[T] {
        bytemuck::cast_slice(&bytemuck::cast_slice::<_, u8>(&self.words)[self.start..][..self.len])
    }

    pub(crate) fn as_mut_slice<T: bytemuck::Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut bytemuck::cast_slice_mut::<_, u8>(&mut self.words)[self.start..][..self.len])
    }
}
