//! Weights in the layout that the tiles read: panels of 16 interleaved rows.

use std::convert::Infallible;
use std::ops::Range;

use half::{bf16, f16};

use crate::float_tile::{Strided, float_products, paired_float_products, row_products};
use crate::integer_tile::{Activations, Planes, integer_products, paired_integer_products};
use crate::layout::{Codes, Layout, NarrowQ8, Q8_0, transpose_fifth_bits, with_layout};
use crate::memory::AlignedBytes;
use crate::simd::{LANES, PAIRED_TOKENS, Simd, dispatch, with_constant};
use crate::{Format, Isa, Kernels};

/// Stored bytes that one thread packs at once: few enough to stay in its cache from reading to packing.
const TASK_BYTES: usize = 96 << 10;

/// A weight matrix with one row for each output. It takes as many bytes as in the file, with rows padded to 16.
pub struct Matrix {
    format: Format,
    rows: usize,
    columns: usize,
    /// Blocks with an integer kernel go to each in turn, and all else to the first.
    planes: [AlignedBytes; 2],
    /// The bytes of one row in each.
    shares: [usize; 2],
    /// Whether it is Q8_0 that uses half of its range, on an instruction set that gains by that.
    is_narrow: bool,
}

/// The runs of bytes in a stored block, as in [`Layout::RUNS`], and where its fifth bits are.
fn anatomy(format: Format) -> (&'static [(usize, usize)], Option<usize>) {
    match format {
        Format::F32 => (&[(1, 4)], None),
        Format::F16 | Format::Bf16 => (&[(1, 2)], None),
        _ => with_layout!(format, L => (L::RUNS, L::FIFTH_BITS_AT)),
    }
}

/// The bytes of one stored row that go to each plane.
fn plane_bytes(format: Format, columns: usize) -> [usize; 2] {
    let second = if format.takes_int8() { columns / format.block_len() / 2 * format.block_bytes() } else { 0 };
    [format.bytes(columns) - second, second]
}

/// Calls `visit` for each run of a row with its offset in the stored row, its plane, its offset in that plane's part
/// of the row, and its length. In a panel, the same run of all 16 rows stands together, at 16 times that offset.
#[inline(always)]
fn each_run(format: Format, columns: usize, mut visit: impl FnMut(usize, usize, usize, usize)) {
    let (runs, block_bytes) = (anatomy(format).0, format.block_bytes());
    for block in 0..columns / format.block_len() {
        let (plane, index) = if format.is_float() { (0, block) } else { (block % 2, block / 2) };
        let mut at = 0;
        for &(count, len) in runs {
            for _ in 0..count {
                visit(block * block_bytes + at, plane, index * block_bytes + at, len);
                at += len;
            }
        }
    }
}

fn pack_panel(format: Format, columns: usize, stored: &[u8], panel: [&mut [u8]; 2]) {
    if format.is_decoded_for_products() {
        return panel[0][..stored.len()].copy_from_slice(stored);
    }
    let row_bytes = format.bytes(columns);
    // Rows past the last one are copies of it, whose products are thrown away.
    let rows: [&[u8]; LANES] =
        std::array::from_fn(|lane| &stored[(lane * row_bytes).min(stored.len() - row_bytes)..][..row_bytes]);
    each_run(format, columns, |from, plane, to, len| {
        with_constant!(len, N in [1, 2, 4] => {
            let packed = panel[plane][LANES * to..][..LANES * N].as_chunks_mut::<N>().0;
            assert!(from + N <= row_bytes);
            for lane in 0..LANES {
                // SAFETY: every row is `row_bytes` long.
                packed[lane].copy_from_slice(unsafe { rows[lane].get_unchecked(from..from + N) });
            }
        });
    });
    if let Some(at) = anatomy(format).1 {
        for block in panel.into_iter().flat_map(|plane| plane.chunks_exact_mut(LANES * format.block_bytes())) {
            let fifth_bits = block[LANES * at..][..LANES * 4].as_chunks_mut().0;
            fifth_bits.iter_mut().for_each(|bits| *bits = transpose_fifth_bits(*bits, true));
        }
    }
}

impl Kernels {
    /// Repacks a row-major tensor as GGUF and safetensors store it.
    pub fn pack(&self, format: Format, rows: usize, columns: usize, bytes: &[u8]) -> Matrix {
        let row_bytes = format.bytes(columns);
        assert_eq!(bytes.len(), rows * row_bytes);
        let read = |rows: Range<usize>| Ok::<_, Infallible>(&bytes[rows.start * row_bytes..rows.end * row_bytes]);
        let Ok(matrix) = self.pack_from(format, rows, columns, read);
        matrix
    }

    /// For `rows` vectors, one after another.
    pub fn pack_floats(&self, rows: usize, values: &[f32]) -> Matrix {
        self.pack(Format::F32, rows, values.len() / rows, &Format::F32.encode(values).expect("f32 has no blocks"))
    }

    /// As `pack`, with each thread calling `read` for a few rows at a time, so that no whole second copy exists.
    pub fn pack_from<B: AsRef<[u8]>, E: Send>(
        &self,
        format: Format,
        rows: usize,
        columns: usize,
        read: impl Fn(Range<usize>) -> Result<B, E> + Sync,
    ) -> Result<Matrix, E> {
        assert!(columns > 0 && columns.is_multiple_of(format.block_len()));
        let (row_bytes, shares) = (format.bytes(columns), plane_bytes(format, columns));
        let mut planes = shares.map(|share| self.weights.zeroed(rows.next_multiple_of(LANES) * share));
        let mut rest = planes.each_mut().map(AlignedBytes::as_mut_slice::<u8>);
        let task_rows = (TASK_BYTES / row_bytes).max(1).next_multiple_of(LANES);
        let tasks = (0..rows).step_by(task_rows).map(|first| {
            let rows = first..rows.min(first + task_rows);
            (take_rows(&mut rest, shares, rows.len().next_multiple_of(LANES)), rows)
        });
        let packed = self.pool.map(tasks, |(mut packed, rows)| {
            let stored = read(rows.clone())?;
            assert_eq!(stored.as_ref().len(), rows.len() * row_bytes);
            for stored in stored.as_ref().chunks(LANES * row_bytes) {
                pack_panel(format, columns, stored, take_rows(&mut packed, shares, LANES));
            }
            Ok(())
        });
        packed.into_iter().collect::<Result<(), E>>()?;
        let is_narrow = format == Format::Q8_0
            && dispatch!(integers self.isa, |simd| has_short_sums(simd))
            && planes.iter().all(|plane| bytemuck::cast_slice(plane.as_slice::<u8>()).iter().all(Q8_0::is_narrow));
        Ok(Matrix { format, rows, columns, planes, shares, is_narrow })
    }
}

fn take_rows<'a>(planes: &mut [&'a mut [u8]; 2], shares: [usize; 2], rows: usize) -> [&'a mut [u8]; 2] {
    [0, 1].map(|plane| planes[plane].split_off_mut(..rows * shares[plane]).expect("there is room for each row"))
}

/// Evaluates `$body` with the type `$name` as the element of a float `$format`.
macro_rules! with_float {
    ($format:expr, $name:ident => $body:expr) => {
        with_float!($format, $name, $body, F32 f32 F16 f16 Bf16 bf16)
    };
    ($format:expr, $name:ident, $body:expr, $($variant:ident $element:ty)+) => {
        match $format {
            $(Format::$variant => {
                type $name = $element;
                $body
            })+
            other => unreachable!("{other} is not a float format"),
        }
    };
}

pub(crate) use with_float;

#[inline(always)]
fn has_spare_registers<S: Simd>(_: S) -> bool {
    S::HAS_SPARE_REGISTERS
}

#[inline(always)]
fn has_short_sums<S: Simd>(_: S) -> bool {
    S::HAS_SHORT_SUMS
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
        self.format.takes_int8() && !self.is_narrow && with_layout!(self.format, L => L::CODES == Codes::Signed)
    }

    pub(crate) fn panel_count(&self) -> usize {
        self.rows.div_ceil(LANES)
    }

    pub(crate) fn panel<T: bytemuck::Pod>(&self, index: usize) -> Planes<'_, T> {
        let bytes = self.shares.map(|share| LANES * share);
        [0, 1].map(|plane| {
            bytemuck::cast_slice(&self.planes[plane].as_slice::<u8>()[index * bytes[plane]..][..bytes[plane]])
        })
    }

    /// Of a format that is not interleaved.
    pub(crate) fn stored_row(&self, row: usize) -> &[u8] {
        &self.planes[0].as_slice()[row * self.shares[0]..][..self.shares[0]]
    }

    /// One row as f32: an embedding look-up.
    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        assert!(row < self.rows);
        if self.format.is_decoded_for_products() {
            return self.format.decode_into(self.stored_row(row), out);
        }
        let (panel, mut stored) = (self.panel::<u8>(row / LANES), vec![0; self.format.bytes(self.columns)]);
        each_run(self.format, self.columns, |at, plane, packed_at, len| {
            let from = LANES * packed_at + row % LANES * len;
            with_constant!(len, N in [1, 2, 4] => stored[at..at + N].copy_from_slice(&panel[plane][from..from + N]));
        });
        if let Some(at) = anatomy(self.format).1 {
            for block in stored.chunks_exact_mut(self.format.block_bytes()) {
                let bits = block[at..].first_chunk_mut().expect("the bits are inside the block");
                *bits = transpose_fifth_bits(*bits, false);
            }
        }
        self.format.decode_into(&stored, out);
    }

    /// The products of two panels, of one matrix or of two, with `out[0].len()` tokens of `x`, from token `first`.
    pub(crate) fn pair_products(
        isa: Isa,
        [(a, i), (b, j)]: [(&Self, usize); 2],
        x: Operands<'_>,
        first: usize,
        out: [&mut [[f32; LANES]]; 2],
    ) {
        let is_alike = (a.format, a.is_narrow) == (b.format, b.is_narrow);
        let is_common = a.format.is_float() || (a.format.takes_int8() && with_layout!(a.format, L => L::IS_PAIRED));
        let pairs = is_alike && is_common && dispatch!(isa, |s| has_spare_registers(s));
        let paired = if pairs { out[0].len() / PAIRED_TOKENS * PAIRED_TOKENS } else { 0 };
        let [(first_tiles, first_rest), (second_tiles, second_rest)] = out.map(|out| out.split_at_mut(paired));
        let tiles = [first_tiles.as_chunks_mut().0, second_tiles.as_chunks_mut().0];
        match a.format {
            _ if paired == 0 => {}
            format if format.is_float() => with_float!(format, E => dispatch!(isa, |s| {
                paired_float_products::<_, E>(s, [a.panel(i)[0], b.panel(j)[0]], &x.floats[first * a.columns..], tiles)
            })),
            _ if a.is_narrow => {
                dispatch!(integers isa, |s| paired_integer_products::<_, NarrowQ8>(s, [a.panel(i), b.panel(j)], x.integers, first, tiles))
            }
            format => {
                with_layout!(format, L => dispatch!(integers isa, |s| paired_integer_products::<_, L>(s, [a.panel(i), b.panel(j)], x.integers, first, tiles)))
            }
        }
        if !first_rest.is_empty() {
            a.panel_products(isa, i, x, first + paired, first_rest);
            b.panel_products(isa, j, x, first + paired, second_rest);
        }
    }

    /// The same for one panel.
    pub(crate) fn panel_products(
        &self,
        isa: Isa,
        index: usize,
        x: Operands<'_>,
        first: usize,
        out: &mut [[f32; LANES]],
    ) {
        let floats = || Strided::rows(&x.floats[first * self.columns..], self.columns);
        match self.format {
            format if format.is_float() => with_float!(format, E => {
                dispatch!(isa, |s| float_products::<_, E>(s, self.panel(index)[0], floats(), out))
            }),
            format if format.is_decoded_for_products() => {
                let mut weights = vec![0.0; self.columns];
                for row in index * LANES..self.rows.min((index + 1) * LANES) {
                    self.read_row(row, &mut weights);
                    dispatch!(isa, |s| row_products(s, &weights, floats().values, row % LANES, out));
                }
            }
            _ if self.is_narrow => {
                dispatch!(integers isa, |s| integer_products::<_, NarrowQ8>(s, self.panel(index), x.integers, first, out))
            }
            format => with_layout!(format, L => {
                dispatch!(integers isa, |s| integer_products::<_, L>(s, self.panel(index), x.integers, first, out))
            }),
        }
    }
}
