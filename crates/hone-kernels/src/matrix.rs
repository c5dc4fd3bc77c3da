//! Weights in the layout that the tiles read: panels of 16 interleaved rows.

use half::{bf16, f16};

use crate::float_tile::{Strided, float_products};
use crate::integer_tile::{Activations, integer_products};
use crate::layout::{Codes, Layout, transpose_fifth_bits, with_layout};
use crate::memory::AlignedBytes;
use crate::simd::{LANES, dispatch, with_constant};
use crate::{Format, Isa, Kernels};

/// A weight matrix with one row for each output. It takes as many bytes as in the file, with rows padded to 16.
pub struct Matrix {
    format: Format,
    rows: usize,
    columns: usize,
    panels: AlignedBytes,
}

/// The runs of bytes in a stored block, as in [`Layout::RUNS`], and where its fifth bits are.
fn anatomy(format: Format) -> (&'static [(usize, usize)], Option<usize>) {
    match format {
        Format::F32 => (&[(1, 4)], None),
        Format::F16 | Format::Bf16 => (&[(1, 2)], None),
        _ => with_layout!(format, L => (L::RUNS, L::FIFTH_BITS_AT)),
    }
}

/// Calls `visit` with the offset in a stored row and the length of each run. In a panel, the same run of all 16 rows
/// stands together, at 16 times that offset.
#[inline(always)]
fn each_run(format: Format, row_bytes: usize, mut visit: impl FnMut(usize, usize)) {
    let (runs, mut at) = (anatomy(format).0, 0);
    while at < row_bytes {
        for &(count, len) in runs {
            (0..count).for_each(|run| visit(at + run * len, len));
            at += count * len;
        }
    }
}

fn pack_panel(format: Format, stored: &[u8], panel: &mut [u8]) {
    let row_bytes = panel.len() / LANES;
    // Rows past the last one are copies of it, whose products are thrown away.
    let rows: [&[u8]; LANES] =
        std::array::from_fn(|lane| &stored[(lane * row_bytes).min(stored.len() - row_bytes)..][..row_bytes]);
    each_run(format, row_bytes, |at, len| {
        with_constant!(len, N in [1, 2, 4] => {
            let packed = panel[LANES * at..][..LANES * N].as_chunks_mut::<N>().0;
            packed.iter_mut().zip(rows).for_each(|(packed, row)| packed.copy_from_slice(&row[at..at + N]));
        });
    });
    if let Some(at) = anatomy(format).1 {
        for block in panel.chunks_exact_mut(LANES * format.block_bytes()) {
            let fifth_bits = block[LANES * at..][..LANES * 4].as_chunks_mut().0;
            fifth_bits.iter_mut().for_each(|bits| *bits = transpose_fifth_bits(*bits, true));
        }
    }
}

impl Kernels {
    /// Repacks a row-major tensor as GGUF and safetensors store it.
    pub fn pack(&self, format: Format, rows: usize, columns: usize, bytes: &[u8]) -> Matrix {
        let row_bytes = format.bytes(columns);
        assert!(columns > 0 && columns.is_multiple_of(format.block_len()) && bytes.len() == rows * row_bytes);
        let mut panels = self.weights.zeroed(rows.next_multiple_of(LANES) * row_bytes);
        let pairs = bytes.chunks(LANES * row_bytes).zip(panels.as_mut_slice::<u8>().chunks_mut(LANES * row_bytes));
        self.pool.map(pairs, |(stored, panel)| pack_panel(format, stored, panel));
        Matrix { format, rows, columns, panels }
    }
}

/// A product's input in every form that its matrices read.
#[derive(Clone, Copy)]
pub(crate) struct Operands<'a> {
    pub floats: &'a [f32],
    pub integers: Activations<'a>,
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

    pub(crate) fn has_signed_codes(&self) -> bool {
        !self.format.is_float() && with_layout!(self.format, L => L::CODES == Codes::Signed)
    }

    pub(crate) fn panel_count(&self) -> usize {
        self.rows.div_ceil(LANES)
    }

    fn panel(&self, index: usize) -> &[u8] {
        let bytes = LANES * self.format.bytes(self.columns);
        &self.panels.as_slice()[index * bytes..][..bytes]
    }

    /// One row as f32: an embedding look-up.
    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        assert!(row < self.rows);
        let (panel, mut stored) = (self.panel(row / LANES), vec![0; self.format.bytes(self.columns)]);
        each_run(self.format, stored.len(), |at, len| {
            let from = LANES * at + row % LANES * len;
            with_constant!(len, N in [1, 2, 4] => stored[at..at + N].copy_from_slice(&panel[from..from + N]));
        });
        if let Some(at) = anatomy(self.format).1 {
            for block in stored.chunks_exact_mut(self.format.block_bytes()) {
                let bits = block[at..].first_chunk_mut().expect("the bits are inside the block");
                *bits = transpose_fifth_bits(*bits, false);
            }
        }
        self.format.decode_into(&stored, out);
    }

    /// The products of one panel with `out.len()` tokens of `x`, from token `first`.
    pub(crate) fn panel_products(
        &self,
        isa: Isa,
        index: usize,
        x: Operands<'_>,
        first: usize,
        out: &mut [[f32; LANES]],
    ) {
        use bytemuck::cast_slice;
        let (panel, floats) = (self.panel(index), || Strided::rows(&x.floats[first * self.columns..], self.columns));
        match self.format {
            Format::F32 => dispatch!(isa, |s| float_products::<_, f32>(s, cast_slice(panel), floats(), out)),
            Format::F16 => dispatch!(isa, |s| float_products::<_, f16>(s, cast_slice(panel), floats(), out)),
            Format::Bf16 => dispatch!(isa, |s| float_products::<_, bf16>(s, cast_slice(panel), floats(), out)),
            format => with_layout!(format, L => {
                dispatch!(isa, |s| integer_products::<_, L>(s, cast_slice(panel), x.integers, first, out))
            }),
        }
    }
}
