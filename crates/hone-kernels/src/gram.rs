//! The sum of outer products of rows, from which calibration takes its Hessians.

use crate::Kernels;
use crate::simd::{LANES, dispatch};
use crate::tile::{Strided, float_products};

/// Rows per pass: a panel of this depth stays in the first-level cache.
const DEPTH: usize = 256;
/// Rows of the sum in one task: a multiple of the tile and of the panel.
const BAND: usize = 48;

impl Kernels {
    /// Adds `xᵀx` to the lower triangle of the `width` × `width` matrix `sum`. Entries above it are unspecified.
    pub fn add_gram(&self, x: &[f32], width: usize, sum: &mut [f32]) {
        assert!(sum.len() == width * width && x.len().is_multiple_of(width));
        let mut panels = Vec::new();
        for x in x.chunks(DEPTH * width) {
            let depth = x.len() / width;
            panels.resize(width.div_ceil(LANES) * depth, [0.0; LANES]);
            self.pool.map(panels.chunks_mut(depth).enumerate(), |(panel, columns)| {
                let (first, len) = (panel * LANES, LANES.min(width - panel * LANES));
                for (column, row) in columns.iter_mut().zip(x.chunks_exact(width)) {
                    column[..len].copy_from_slice(&row[first..first + len]);
                }
            });
            // The widest bands go first, so that the threads finish together.
            self.pool.map(sum.chunks_mut(BAND * width).enumerate().rev(), |(band, sum)| {
                self.add_band(&panels, depth, band * BAND, width, sum);
            });
        }
    }

    fn add_band(&self, panels: &[[f32; LANES]], depth: usize, first: usize, width: usize, sum: &mut [f32]) {
        let rows = sum.len() / width;
        let mut left = vec![0.0; depth * BAND];
        for (k, left) in left.chunks_exact_mut(BAND).enumerate() {
            for (p, part) in left.chunks_exact_mut(LANES).take(rows.div_ceil(LANES)).enumerate() {
                part.copy_from_slice(&panels[(first / LANES + p) * depth + k]);
            }
        }
        let left = Strided { values: &left, token_stride: 1, step: BAND };
        let products = &mut [[0.0; LANES]; BAND][..rows];
        for (panel, columns) in panels.chunks_exact(depth).take((first + rows).div_ceil(LANES)).enumerate() {
            dispatch!(self.isa, |simd| float_products(simd, columns, left, products));
            for (row, products) in sum.chunks_exact_mut(width).zip(products.iter()) {
                row[panel * LANES..].iter_mut().zip(products).for_each(|(sum, product)| *sum += product);
            }
        }
    }
}
