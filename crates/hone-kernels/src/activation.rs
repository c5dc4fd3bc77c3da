//! Activation functions.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use crate::Kernels;
use crate::simd::{LANES, Simd, dispatch};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    /// With the error function, as in BERT.
    Gelu,
    /// With a tanh in its place, as in GPT-2 and Gemma.
    GeluTanh,
    Relu,
    Sigmoid,
    /// `limit × tanh(x / limit)`.
    Tanh {
        limit: f32,
    },
}

impl Activation {
    pub fn name(self) -> &'static str {
        match self {
            Self::Silu => "silu",
            Self::Gelu => "gelu",
            Self::GeluTanh => "gelu_tanh",
            Self::Relu => "relu",
            Self::Sigmoid => "sigmoid",
            Self::Tanh { .. } => "tanh",
        }
    }

    #[inline(always)]
    pub(crate) fn of<S: Simd>(self, simd: S, x: S::Floats) -> S::Floats {
        match self {
            Self::Silu => times_sigmoid(simd, x, x),
            Self::Sigmoid => times_sigmoid(simd, simd.splat(1.0), x),
            Self::Relu => simd.max(simd.splat(0.0), x),
            Self::Gelu => gelu(simd, x),
            // (1 + tanh u) / 2 is the sigmoid of 2u.
            Self::GeluTanh => {
                const SLOPE: f32 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
                let factor = simd.mul_add(simd.mul(x, x), simd.splat(SLOPE * 0.044_715), simd.splat(SLOPE));
                times_sigmoid(simd, x, simd.mul(x, factor))
            }
            Self::Tanh { limit } => {
                let raised = times_sigmoid(simd, simd.splat(2.0 * limit), simd.mul(x, simd.splat(2.0 / limit)));
                simd.sub(raised, simd.splat(limit))
            }
        }
    }
}

#[inline(always)]
fn times_sigmoid<S: Simd>(simd: S, factor: S::Floats, x: S::Floats) -> S::Floats {
    simd.div(factor, simd.add(simd.splat(1.0), simd.exp(simd.sub(simd.splat(0.0), x))))
}

/// `max(x, 0) − |x| × tail(|x|)`. The normal distribution's tail is Abramowitz and Stegun's 26.2.19, which needs no
/// exponential and is within 1.5 × 10⁻⁷.
#[inline(always)]
fn gelu<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    // Further out the tail is lost in rounding, and its powers would become subnormal.
    let distance = simd.min(simd.splat(7.0), simd.abs(x));
    let mut root = simd.splat(5.383e-6);
    for coefficient in [4.889_06e-5, 3.800_36e-5, 3.277_626_3e-3, 2.114_100_6e-2, 4.986_734_7e-2, 1.0] {
        root = simd.mul_add(root, distance, simd.splat(coefficient));
    }
    for _ in 0..4 {
        root = simd.mul(root, root);
    }
    simd.sub(simd.max(simd.splat(0.0), x), simd.div(simd.mul(distance, simd.splat(0.5)), root))
}

impl Kernels {
    pub fn activate(&self, activation: Activation, x: &[f32], out: &mut [f32]) {
        assert_eq!(x.len(), out.len());
        dispatch!(self.isa, |simd| for (x, out) in x.chunks(LANES).zip(out.chunks_mut(LANES)) {
            simd.store_prefix(activation.of(simd, simd.load_prefix(x)), out);
        });
    }
}
