//! Kernels on one row, run by the calling thread.

use crate::simd::{LANES, Simd, dispatch};
use crate::{Int8Block, Kernels, int8};

impl Kernels {
    pub fn quantize(&self, x: &[f32], out: &mut [Int8Block]) {
        dispatch!(self.isa, |simd| int8::quantize(simd, x, out));
    }

    pub fn add(&self, a: &[f32], b: &[f32], out: &mut [f32]) {
        assert!(a.len() == out.len() && b.len() == out.len());
        dispatch!(self.isa, |_simd| for i in 0..out.len() {
            out[i] = a[i] + b[i];
        });
    }

    pub fn multiply(&self, a: &[f32], b: &[f32], out: &mut [f32]) {
        assert!(a.len() == out.len() && b.len() == out.len());
        dispatch!(self.isa, |_simd| for i in 0..out.len() {
            out[i] = a[i] * b[i];
        });
    }

    pub fn silu(&self, x: &[f32], out: &mut [f32]) {
        assert_eq!(x.len(), out.len());
        dispatch!(self.isa, |simd| for (x, out) in x.chunks(LANES).zip(out.chunks_mut(LANES)) {
            simd.store_prefix(simd.silu(simd.load_prefix(x)), out);
        });
    }

    pub fn rms_norm(&self, x: &[f32], gain: &[f32], epsilon: f32, out: &mut [f32]) {
        assert!(x.len() == out.len() && gain.len() == out.len());
        dispatch!(self.isa, |simd| {
            let mut squares = simd.splat(0.0);
            for x in x.chunks(LANES) {
                let x = simd.load_prefix(x);
                squares = simd.mul_add(x, x, squares);
            }
            let scale = 1.0 / (simd.sum_lanes(squares) / x.len() as f32 + epsilon).sqrt();
            for i in 0..out.len() {
                out[i] = x[i] * scale * gain[i];
            }
        });
    }

    /// Turns each pair of neighbours in each head of `x` by its `[cosine, sine]`.
    pub fn rotate(&self, x: &[f32], turns: &[[f32; 2]], out: &mut [f32]) {
        assert!(x.len() == out.len() && x.len().is_multiple_of(2 * turns.len()));
        let (x, out) = (x.as_chunks::<2>().0, out.as_chunks_mut::<2>().0);
        dispatch!(self.isa, |_simd| {
            for (x, out) in x.chunks_exact(turns.len()).zip(out.chunks_exact_mut(turns.len())) {
                for (([a, b], [cosine, sine]), out) in x.iter().zip(turns).zip(out) {
                    *out = [a * cosine - b * sine, b * cosine + a * sine];
                }
            }
        });
    }

    /// The largest value, or NaN if any is NaN or infinite.
    pub fn finite_max(&self, x: &[f32]) -> f32 {
        let (whole, rest) = x.as_chunks();
        let (largest, poison) = dispatch!(self.isa, |simd| {
            let (mut largest, mut poison) = (simd.splat(f32::NEG_INFINITY), simd.splat(0.0));
            for x in whole {
                let x = simd.load(x);
                (largest, poison) = (simd.max(largest, x), simd.add(poison, simd.sub(x, x)));
            }
            (simd.max_lane(largest), simd.sum_lanes(poison))
        });
        rest.iter().fold(largest, |a, &b| a.max(b)) + rest.iter().fold(poison, |sum, x| sum + x * 0.0)
    }

    /// `out = exp((x − shift) × scale)`.
    pub fn shifted_exp(&self, x: &[f32], shift: f32, scale: f32, out: &mut [f32]) {
        assert_eq!(x.len(), out.len());
        dispatch!(self.isa, |simd| for (x, out) in x.chunks(LANES).zip(out.chunks_mut(LANES)) {
            let exponent = simd.mul(simd.sub(simd.load_prefix(x), simd.splat(shift)), simd.splat(scale));
            simd.store_prefix(simd.exp(exponent), out);
        });
    }
}
