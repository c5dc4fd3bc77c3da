//! One step of the gated delta rule: a head's memory fades, is corrected towards a value at a key, and is queried.

use crate::Kernels;
use crate::simd::{LANES, Simd, dispatch};

/// One token of one head.
#[derive(Clone, Copy)]
pub struct DeltaStep<'a> {
    pub query: &'a [f32],
    pub key: &'a [f32],
    pub value: &'a [f32],
    /// The share of the memory that stays.
    pub decay: f32,
    /// The share of the error that is corrected.
    pub rate: f32,
}

impl DeltaStep<'_> {
    /// The floats in a head's memory, which holds 16 value dimensions at a time for each key dimension.
    pub fn memory_len(key_dim: usize, value_dim: usize) -> usize {
        key_dim * value_dim.next_multiple_of(LANES)
    }
}

impl Kernels {
    /// The key's length must be even.
    pub fn delta_rule(&self, step: DeltaStep<'_>, memory: &mut [f32], out: &mut [f32]) {
        let DeltaStep { query, key, value, decay, rate } = step;
        assert!(key.len().is_multiple_of(2) && query.len() == key.len() && out.len() == value.len());
        assert_eq!(memory.len(), DeltaStep::memory_len(key.len(), value.len()));
        // Two dimensions at a time give the sums a second chain.
        let (query, key) = (query.as_chunks::<2>().0, key.as_chunks::<2>().0);
        let blocks = memory.as_chunks_mut::<LANES>().0.as_chunks_mut::<2>().0.chunks_exact_mut(key.len());
        dispatch!(self.isa, |simd| for ((block, value), out) in
            blocks.zip(value.chunks(LANES)).zip(out.chunks_mut(LANES))
        {
            let mut recalled = [simd.splat(0.0); 2];
            for (rows, key) in block.iter().zip(key) {
                for i in 0..2 {
                    recalled[i] = simd.mul_add(simd.load(&rows[i]), simd.splat(key[i]), recalled[i]);
                }
            }
            let error = simd.mul_add(simd.add(recalled[0], recalled[1]), simd.splat(-decay), simd.load_prefix(value));
            let (correction, mut answer) = (simd.mul(error, simd.splat(rate)), [simd.splat(0.0); 2]);
            for ((rows, key), query) in block.iter_mut().zip(key).zip(query) {
                for i in 0..2 {
                    let kept = simd.mul(simd.load(&rows[i]), simd.splat(decay));
                    let row = simd.mul_add(correction, simd.splat(key[i]), kept);
                    rows[i] = simd.store(row);
                    answer[i] = simd.mul_add(row, simd.splat(query[i]), answer[i]);
                }
            }
            simd.store_prefix(simd.add(answer[0], answer[1]), out);
        });
    }
}
