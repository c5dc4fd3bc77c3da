//! Weights in the layout that the tiles read: panels of 16 interleaved rows.

use std::cell::RefCell;
use std::ops::Range;

use half::{bf16, f16};

use crate::linear::LinearInput;
use crate::simd::{AlignedBytes, LANES, dispatch};
use crate::tile::{Strided, float_products, integer_products};
use crate::{BLOCK, Format, Isa, Kernels};

/// A weight matrix with one row for each output. It takes as many bytes as in the file, with rows padded to 16.
pub struct Matrix {
    format: Format,
    rows: usize,
    columns: usize,
    panels: AlignedBytes,
}

/// A run of bytes in a stored block. In a panel, the same run of all 16 rows stands together.
fn runs(format: Format) -> impl Iterator<Item = Range<usize>> + Clone {
    let (first, rest) = match format {
        _ if format.takes_int8() => (2, 4),
        _ => (format.block_bytes(), 1),
    };
    std::iter::once(0..first).chain((first..format.block_bytes()).step_by(rest).map(move |at| at..at + rest))
}

/// Copies a run, with its common lengths known to the compiler.
#[inline(always)]
fn copy_run(from: &[u8], to: &mut [u8]) {
    match from.len() {
        2 => to[..2].copy_from_slice(&from[..2]),
        4 => to[..4].copy_from_slice(&from[..4]),
        len => to[..len].copy_from_slice(from),
    }
}

impl Kernels {
    /// Repacks a row-major tensor as GGUF and safetensors store it.
    pub fn pack(&self, format: Format, rows: usize, columns: usize, bytes: &[u8]) -> Matrix {
        let (row_bytes, block_bytes) = (format.bytes(columns), format.block_bytes());
        assert!(columns > 0 && columns.is_multiple_of(format.block_len()) && bytes.len() == rows * row_bytes);
        let mut panels = AlignedBytes::zeroed(rows.next_multiple_of(LANES) * row_bytes);
        let pairs = bytes.chunks(LANES * row_bytes).zip(panels.as_mut_slice::<u8>().chunks_mut(LANES * row_bytes));
        self.pool.map(pairs, |(stored, panel)| {
            for (lane, row) in stored.chunks_exact(row_bytes).enumerate() {
                for run in runs(format) {
                    let at = LANES * run.start + lane * run.len();
                    for (block, packed) in row.chunks_exact(block_bytes).zip(panel.chunks_mut(LANES * block_bytes)) {
                        copy_run(&block[run.clone()], &mut packed[at..]);
                    }
                }
            }
        });
        Matrix { format, rows, columns, panels }
    }
}

impl Matrix {
    pub fn format(&self) -> Format {
        self.format
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    pub(crate) fn panel_count(&self) -> usize {
        self.rows.div_ceil(LANES)
    }

    fn panel<T: bytemuck::Pod>(&self, index: usize) -> &[T] {
        let bytes = LANES * self.format.bytes(self.columns);
        bytemuck::cast_slice(&self.panels.as_slice::<u8>()[index * bytes..][..bytes])
    }

    /// One row as f32: an embedding look-up.
    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        assert!(row < self.rows);
        let block_bytes = self.format.block_bytes();
        let mut stored = vec![0; self.format.bytes(self.columns)];
        for run in runs(self.format) {
            let at = LANES * run.start + row % LANES * run.len();
            let packed_blocks = self.panel::<u8>(row / LANES).chunks_exact(LANES * block_bytes);
            for (block, packed) in stored.chunks_exact_mut(block_bytes).zip(packed_blocks) {
                copy_run(&packed[at..at + run.len()], &mut block[run.start..]);
            }
        }
        self.format.decode_into(&stored, out);
    }

    /// A panel of a format that has no kernel of its own, as f32 columns.
    fn unpack_panel(&self, index: usize, columns: &mut Vec<[f32; LANES]>) {
        let (block_len, block_bytes) = (self.format.block_len(), self.format.block_bytes());
        columns.resize(self.columns, [0.0; LANES]);
        let mut values = [0.0; 256];
        for (i, block) in self.panel::<u8>(index).chunks_exact(block_bytes).enumerate() {
            self.format.decode_into(block, &mut values[..block_len]);
            for (column, value) in columns[i / LANES * block_len..].iter_mut().zip(&values[..block_len]) {
                column[i % LANES] = *value;
            }
        }
    }

    /// The products of one panel with `out.len()` tokens of `input`, from token `first`.
    pub(crate) fn panel_products(
        &self,
        isa: Isa,
        index: usize,
        input: LinearInput<'_>,
        first: usize,
        out: &mut [[f32; LANES]],
    ) {
        thread_local!(static UNPACKED: RefCell<Vec<[f32; LANES]>> = const { RefCell::new(Vec::new()) });
        let floats = || Strided::rows(&input.floats[first * self.columns..], self.columns);
        let int8 = || &input.int8[first * self.columns / BLOCK..];
        match self.format {
            Format::F32 => dispatch!(isa, |s| float_products::<_, f32>(s, self.panel(index), floats(), out)),
            Format::F16 => dispatch!(isa, |s| float_products::<_, f16>(s, self.panel(index), floats(), out)),
            Format::Bf16 => dispatch!(isa, |s| float_products::<_, bf16>(s, self.panel(index), floats(), out)),
            Format::Q4_0 => dispatch!(isa, |s| integer_products::<_, 4, true>(s, self.panel(index), int8(), out)),
            Format::Iq4Nl => dispatch!(isa, |s| integer_products::<_, 4, false>(s, self.panel(index), int8(), out)),
            Format::Q8_0 => dispatch!(isa, |s| integer_products::<_, 8, false>(s, self.panel(index), int8(), out)),
            _ => UNPACKED.with_borrow_mut(|columns| {
                self.unpack_panel(index, columns);
                dispatch!(isa, |s| float_products(s, columns, floats(), out))
            }),
        }
    }
}
