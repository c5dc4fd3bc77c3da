//! A packed matrix's weights as f32, for products with float gradients.

use half::{bf16, f16};

use crate::layout::{Codes, Layout, with_layout};
use crate::matrix::with_float;
use crate::product::Line;
use crate::simd::{Element, LANES, Simd, dispatch};
use crate::{BLOCK, Format, Isa, Matrix};

impl Matrix {
    /// A line of a panel's 16 rows for each column from `first`, which starts a block of 32. Beyond the last, zeros.
    pub(crate) fn unpack(&self, isa: Isa, panel: usize, first: usize, out: &mut [Line]) {
        let (out, beyond) = out.split_at_mut(out.len().min(self.columns() - first));
        beyond.fill(Line::default());
        match self.format() {
            format if format.is_float() => with_float!(format, E => {
                let columns = &self.panel::<[E; LANES]>(panel)[0][first..];
                dispatch!(isa, |simd| for (out, column) in out.iter_mut().zip(columns) {
                    // The next panel's turn comes soon, and its columns lie too far off for the CPU to guess.
                    simd.prefetch(std::ptr::from_ref(column).wrapping_add(self.columns()).cast());
                    out.0 = simd.store(E::load(simd, column));
                })
            }),
            format if format.is_decoded_for_products() => {
                let block = format.block_len();
                let columns = first / block * block..(first + out.len()).next_multiple_of(block);
                let mut decoded = vec![0.0; columns.len()];
                for lane in 0..LANES {
                    let stored = self.stored_row((panel * LANES + lane).min(self.rows() - 1));
                    format.decode_into(&stored[format.bytes(columns.start)..format.bytes(columns.end)], &mut decoded);
                    out.iter_mut().zip(&decoded[first % block..]).for_each(|(out, value)| out.0[lane] = *value);
                }
            }
            format => with_layout!(format, L => {
                dispatch!(isa, |simd| unpack_groups::<_, L>(simd, self.panel(panel), first / BLOCK, out))
            }),
        }
    }
}

#[inline(always)]
fn unpack_groups<S: Simd, L: Layout>(simd: S, planes: [&[L]; 2], first: usize, out: &mut [Line]) {
    let zero = match L::CODES {
        Codes::Nibbles if !L::HAS_MINIMUMS => 8.0,
        Codes::Wide { zero, .. } => zero,
        _ => 0.0,
    };
    let mut unpacked = Default::default();
    for (index, out) in (first..).zip(out.chunks_exact_mut(BLOCK)) {
        let (block, group) = (&planes[index / L::GROUPS % 2][index / L::GROUPS / 2], index % L::GROUPS);
        if group == 0 || index == first {
            block.unpack(simd, &mut unpacked);
        }
        for (quad, out) in out.as_chunks_mut::<4>().0.iter_mut().enumerate() {
            let scales = block.scales(simd, &unpacked, group, quad / 4);
            let minimums =
                block.minimums(simd, &unpacked, if L::HAS_HALF_MINIMUMS { 2 * group + quad / 4 } else { group });
            let codes: [i32; LANES] = bytemuck::cast(simd.store_bytes(block.codes(simd, group, quad)));
            for column in 0..4 {
                let mut levels = [0.0; LANES];
                for lane in 0..LANES {
                    levels[lane] = (codes[lane] << (24 - 8 * column) >> 24) as f32 - zero;
                }
                out[column].0 = simd.store(simd.mul_add(simd.load(&levels), scales, minimums));
            }
        }
    }
}
