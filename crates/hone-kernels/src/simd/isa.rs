//! Which instruction sets this CPU has, and the way into each.

use crate::Error;

/// An instruction set that this CPU has. Only detection can make one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(pub(crate) Token);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Token {
    Scalar,
    #[cfg(target_arch = "x86_64")]
    Avx2(super::avx2::Avx2<false>),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(super::avx2::Avx2<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512(super::avx512::Avx512<false>),
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(super::avx512::Avx512<true>),
    #[cfg(target_arch = "aarch64")]
    Neon(super::neon::Neon),
}

impl Isa {
    pub const SCALAR: Self = Self(Token::Scalar);

    /// Every instruction set of this CPU, fastest first.
    pub fn available() -> Vec<Self> {
        let detected = [
            #[cfg(target_arch = "x86_64")]
            super::avx512::Avx512::detect().map(Token::Avx512Vnni),
            #[cfg(target_arch = "x86_64")]
            super::avx512::Avx512::detect().map(Token::Avx512),
            #[cfg(target_arch = "x86_64")]
            super::avx2::Avx2::detect().map(Token::AvxVnni),
            #[cfg(target_arch = "x86_64")]
            super::avx2::Avx2::detect().map(Token::Avx2),
            #[cfg(target_arch = "aarch64")]
            super::neon::Neon::detect().map(Token::Neon),
            Some(Token::Scalar),
        ];
        detected.into_iter().flatten().map(Self).collect()
    }

    /// The one that `HONE_ISA` names, if it is set.
    pub fn from_env() -> Result<Option<Self>, Error> {
        let available = Self::available();
        let Some(requested) = std::env::var_os("HONE_ISA").filter(|name| !name.is_empty()) else {
            return Ok(None);
        };
        match available.iter().find(|isa| requested.eq_ignore_ascii_case(isa.name())) {
            Some(&isa) => Ok(Some(isa)),
            None => Err(Error::UnavailableIsa {
                requested: requested.to_string_lossy().into_owned(),
                available: available.iter().map(|isa| isa.name()).collect::<Vec<_>>().join(", "),
            }),
        }
    }

    /// The same without its integer dot product, so that float kernels are compiled once for both.
    #[inline(always)]
    pub(crate) fn for_floats(self) -> Self {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Token::AvxVnni(simd) => Self(Token::Avx2(simd.for_floats())),
            #[cfg(target_arch = "x86_64")]
            Token::Avx512Vnni(simd) => Self(Token::Avx512(simd.for_floats())),
            _ => self,
        }
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            Token::Scalar => "scalar",
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Token::AvxVnni(_) => "avx-vnni",
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Token::Avx512Vnni(_) => "avx512-vnni",
            #[cfg(target_arch = "aarch64")]
            Token::Neon(_) => "neon",
        }
    }
}

/// Evaluates `$body` with `$simd` bound to the token of `$isa`, compiled for that instruction set. A body that makes
/// or multiplies int8 blocks must say `integers`.
macro_rules! dispatch {
    ($isa:expr, |$simd:ident| $body:expr) => {
        $crate::simd::dispatch!($isa.for_floats(), $simd, $body, "x86_64" Avx2 "x86_64" Avx512 "aarch64" Neon)
    };
    (integers $isa:expr, |$simd:ident| $body:expr) => {
        $crate::simd::dispatch!(
            $isa, $simd, $body, "x86_64" Avx2 "x86_64" AvxVnni "x86_64" Avx512 "x86_64" Avx512Vnni "aarch64" Neon
        )
    };
    ($isa:expr, $simd:ident, $body:expr, $($architecture:literal $token:ident)+) => {
        match $isa.0 {
            $crate::simd::Token::Scalar => {
                let $simd = $crate::simd::scalar::Scalar;
                $body
            }
            $(#[cfg(target_arch = $architecture)]
            $crate::simd::Token::$token($simd) => $simd.enter(
                #[inline(always)]
                || $body,
            ),)+
            #[allow(unreachable_patterns)]
            _ => unreachable!("a dot product was left for a float kernel"),
        }
    };
}
pub(crate) use dispatch;
