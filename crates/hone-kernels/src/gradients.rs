//! Kernels on one row that backward passes and the optimizer are made of, run by the calling thread.

use crate::simd::{LANES, Simd, dispatch};
use crate::{Kernels, NormParts};

/// One step of AdamW, as PyTorch takes it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdamW {
    pub rate: f32,
    pub weight_decay: f32,
    /// What each gradient is multiplied by first.
    pub clipping: f32,
    /// Counted from one.
    pub number: u64,
}

impl AdamW {
    const BETAS: [f64; 2] = [0.9, 0.999];
    pub const EPSILON: f32 = 1e-8;
    /// The moments of a weight that gets no gradient would fade into subnormal numbers, which are slow on some CPUs.
    const NEGLIGIBLE: [f32; 3] = [1e-15, 1e-25, 1e-32];

    /// The shares that the mean keeps and takes, those of the square, the share of a weight that decay leaves, the
    /// rate over the mean's bias, and the inverse root of the square's bias.
    pub fn factors(self) -> [f32; 7] {
        let [first, second] = Self::BETAS.map(|beta| 1.0 - beta.powf(self.number as f64));
        let [[a, b], [c, d]] = Self::BETAS.map(|beta| [beta as f32, (1.0 - beta) as f32]);
        [a, b, c, d, 1.0 - self.rate * self.weight_decay, self.rate / first as f32, second.sqrt().recip() as f32]
    }
}

impl Kernels {
    pub fn dot(&self, a: &[f32], b: &[f32]) -> f32 {
        assert_eq!(a.len(), b.len());
        dispatch!(self.isa, |simd| dot(simd, a, b))
    }

    pub fn sum(&self, x: &[f32]) -> f32 {
        dispatch!(self.isa, |simd| sum(simd, x))
    }

    /// `out += x × factor`.
    pub fn add_scaled(&self, x: &[f32], factor: f32, out: &mut [f32]) {
        assert_eq!(x.len(), out.len());
        dispatch!(self.isa, |_simd| out.iter_mut().zip(x).for_each(|(out, x)| *out += x * factor));
    }

    pub fn scale(&self, factor: f32, out: &mut [f32]) {
        dispatch!(self.isa, |_simd| out.iter_mut().for_each(|out| *out *= factor));
    }

    pub fn multiply_by(&self, x: &[f32], out: &mut [f32]) {
        assert_eq!(x.len(), out.len());
        dispatch!(self.isa, |_simd| out.iter_mut().zip(x).for_each(|(out, x)| *out *= x));
    }

    /// `x = exp(x − shift)`.
    pub fn exponentiate(&self, shift: f32, x: &mut [f32]) {
        dispatch!(self.isa, |simd| for x in x.chunks_mut(LANES) {
            simd.store_prefix(simd.exp(simd.sub(simd.load_prefix(x), simd.splat(shift))), x);
        });
    }

    /// Turns the gradient of a norm's result into that of its input `x`. Adds its gain's to `gains`, unless that is empty.
    pub fn pass_back_norm(
        &self,
        x: &[f32],
        norm: NormParts<'_>,
        gradient: &mut [f32],
        gains: &mut [f32],
        spare: &mut [f32],
    ) {
        let len = x.len() as f32;
        assert!(gradient.len() == x.len() && spare.len() == x.len());
        dispatch!(self.isa, |simd| {
            let mean = if norm.is_centered { sum(simd, x) / len } else { 0.0 };
            spare.iter_mut().zip(x).for_each(|(centered, x)| *centered = x - mean);
            let scale = 1.0 / (dot(simd, spare, spare) / len + norm.epsilon).sqrt();
            gains.iter_mut().zip(&*gradient).zip(&*spare).for_each(|((sum, g), x)| *sum += g * x * scale);
            gradient.iter_mut().zip(norm.gain.unwrap_or_default()).for_each(|(g, gain)| *g *= gain);
            let level = if norm.is_centered { sum(simd, gradient) / len } else { 0.0 };
            let along = dot(simd, gradient, spare) * scale * scale / len;
            gradient.iter_mut().zip(&*spare).for_each(|(g, x)| *g = (*g - level - x * along) * scale);
        });
    }

    /// Moves `values`, updates their two moments, and clears `gradient`.
    pub fn adamw(&self, step: AdamW, values: &mut [f32], gradient: &mut [f32], [means, squares]: [&mut [f32]; 2]) {
        let len = values.len();
        assert!(gradient.len() == len && means.len() == len && squares.len() == len);
        let [keep_mean, take_mean, keep_square, take_square, decay, stride, correction] = step.factors();
        let flushed = |x: f32, which: usize| if x.abs() < AdamW::NEGLIGIBLE[which] { 0.0 } else { x };
        dispatch!(self.isa, |_simd| for i in 0..len {
            let g = flushed(std::mem::take(&mut gradient[i]) * step.clipping, 0);
            means[i] = flushed(means[i] * keep_mean + g * take_mean, 1);
            squares[i] = flushed(squares[i] * keep_square + g * g * take_square, 2);
            values[i] = values[i] * decay - stride * means[i] / (squares[i].sqrt() * correction + AdamW::EPSILON);
        });
    }
}

#[inline(always)]
fn dot<S: Simd>(simd: S, a: &[f32], b: &[f32]) -> f32 {
    let mut sums = simd.splat(0.0);
    for (a, b) in a.chunks(LANES).zip(b.chunks(LANES)) {
        sums = simd.mul_add(simd.load_prefix(a), simd.load_prefix(b), sums);
    }
    simd.sum_lanes(sums)
}

#[inline(always)]
fn sum<S: Simd>(simd: S, x: &[f32]) -> f32 {
    let mut sums = simd.splat(0.0);
    for x in x.chunks(LANES) {
        sums = simd.add(sums, simd.load_prefix(x));
    }
    simd.sum_lanes(sums)
}
