//! Sums of outer products of rows, from which calibration takes its Hessians.

use crate::Kernels;
use crate::float_tile::{Strided, float_products};
use crate::simd::{LANES, dispatch};

/// Rows per pass: a panel of this depth stays in the first-level cache.
const DEPTH: usize = 256;
/// Rows of the sum in one task: a multiple of the tile.
const BAND: usize = 48;

impl Kernels {
    /// Adds `xᵀx` to the lower triangle of the `width` × `width` matrix `sum`. Entries above it are unspecified.
    pub fn add_gram(&self, x: &[f32], width: usize, sum: &mut [f32]) {
        self.add_products(x, x, width, true, sum);
    }

    /// Adds `aᵀx` to `sum`, whose rows are `width` long like those of `x`.
    pub fn add_outer_products(&self, a: &[f32], x: &[f32], width: usize, sum: &mut [f32]) {
        self.add_products(a, x, width, false, sum);
    }

    fn add_products(&self, a: &[f32], x: &[f32], width: usize, lower_only: bool, sum: &mut [f32]) {
        let a_width = sum.len() / width;
        assert!(sum.len().is_multiple_of(width) && a.len() * width == x.len() * a_width);
        let mut panels = Vec::new();
        for (a, x) in a.chunks(DEPTH * a_width).zip(x.chunks(DEPTH * width)) {
            let depth = x.len() / width;
            panels.resize(width.div_ceil(LANES) * depth, [0.0; LANES]);
            self.pool.map(panels.chunks_mut(depth).enumerate(), |(panel, columns)| {
                let (first, len) = (panel * LANES, LANES.min(width - panel * LANES));
                for (column, row) in columns.iter_mut().zip(x.chunks_exact(width)) {
                    column[..len].copy_from_slice(&row[first..first + len]);
                }
            });
            // The widest bands of a triangle go first, so that the threads finish together.
            self.pool.map(sum.chunks_mut(BAND * width).enumerate().rev(), |(band, sum)| {
                let (first, rows) = (band * BAND, sum.len() / width);
                let left: Vec<_> = a.chunks_exact(a_width).map(|row| &row[first..first + rows]).collect();
                let needed = if lower_only { (first + rows).div_ceil(LANES) * depth } else { panels.len() };
                self.add_band(&left.concat(), &panels[..needed], width, sum);
            });
        }
    }

    fn add_band(&self, left: &[f32], panels: &[[f32; LANES]], width: usize, sum: &mut [f32]) {
        let rows = sum.len() / width;
        let (depth, left) = (left.len() / rows, Strided { values: left, token_stride: 1, step: rows });
        let products = &mut [[0.0; LANES]; BAND][..rows];
        for (panel, columns) in panels.chunks_exact(depth).enumerate() {
            dispatch!(self.isa, |simd| float_products(simd, columns, left, products));
            for (row, products) in sum.chunks_exact_mut(width).zip(products.iter()) {
                row[panel * LANES..].iter_mut().zip(products).for_each(|(sum, product)| *sum += product);
            }
        }
    }
}
