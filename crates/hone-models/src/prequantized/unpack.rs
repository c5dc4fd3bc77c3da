//! The ways in which a matrix of codes or zero points is stored.

use safetensors::Dtype;

use crate::Result;
use crate::safetensors::Stored;

/// Rows are always a layer's outputs, whichever way round they are stored.
#[derive(Clone, Copy)]
pub(super) enum Packing {
    Int8,
    Fp8,
    /// In 32-bit words, as a stream of bits along one of the two sides.
    Bits {
        bits: usize,
        along_rows: bool,
        is_transposed: bool,
        order: Order,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Order {
    Plain,
    /// AWQ puts the even codes of each eight first.
    EvensFirst,
}

pub(super) struct Codes {
    bytes: Vec<u8>,
    stored_columns: usize,
    packing: Packing,
}

impl Packing {
    pub(super) fn dtype(self) -> Dtype {
        match self {
            Self::Int8 => Dtype::I8,
            Self::Fp8 => Dtype::F8_E4M3,
            Self::Bits { .. } => Dtype::I32,
        }
    }

    /// The stored dimensions of a matrix.
    pub(super) fn stored_dims(self, mut dims: [usize; 2]) -> [usize; 2] {
        let Self::Bits { bits, along_rows, is_transposed, .. } = self else { return dims };
        let side = usize::from(!along_rows);
        dims[side] = (dims[side] * bits).div_ceil(32);
        if is_transposed { [dims[1], dims[0]] } else { dims }
    }

    /// The reverse, for a matrix that fills its words.
    pub(super) fn dims(self, [first, second]: [usize; 2]) -> [usize; 2] {
        let Self::Bits { bits, along_rows, is_transposed, .. } = self else { return [first, second] };
        let (mut dims, side) =
            (if is_transposed { [second, first] } else { [first, second] }, usize::from(!along_rows));
        dims[side] = dims[side] * 32 / bits;
        dims
    }

    pub(super) fn read(self, stored: &Stored) -> Result<Codes> {
        Ok(Codes { bytes: stored.extent.read_all()?, stored_columns: *stored.dims.last().unwrap_or(&1), packing: self })
    }
}

impl Codes {
    pub(super) fn get(&self, row: usize, column: usize) -> f32 {
        match self.packing {
            Packing::Int8 => f32::from(self.bytes[row * self.stored_columns + column] as i8),
            Packing::Fp8 => e4m3(self.bytes[row * self.stored_columns + column]),
            Packing::Bits { bits, along_rows, is_transposed, order } => {
                let (at, across) = if along_rows { (row, column) } else { (column, row) };
                let first_bit =
                    bits * if order == Order::EvensFirst { at / 8 * 8 + at % 2 * 4 + at % 8 / 2 } else { at };
                let word = |index: usize| {
                    let [major, minor] = if along_rows == is_transposed { [across, index] } else { [index, across] };
                    u64::from(u32::from_le_bytes(self.bytes.as_chunks().0[major * self.stored_columns + minor]))
                };
                let (index, shift) = (first_bit / 32, first_bit % 32);
                let stream = if shift + bits > 32 { word(index) | word(index + 1) << 32 } else { word(index) };
                (stream >> shift & ((1 << bits) - 1)) as f32
            }
        }
    }
}

/// Its bits are an f16's with one exponent bit less, and it has a NaN in place of infinities.
fn e4m3(byte: u8) -> f32 {
    let half = half::f16::from_bits(u16::from(byte & 0x80) << 8 | u16::from(byte & 0x7f) << 7);
    if byte & 0x7f == 0x7f { f32::NAN } else { half.to_f32() * 256.0 }
}
