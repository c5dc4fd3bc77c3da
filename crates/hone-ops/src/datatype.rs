//! The types of a tensor's elements, and their little-endian bytes.

use half::{bf16, f16};

use crate::proto;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DataType {
    Bool,
    U8,
    U16,
    U32,
    U64,
    I8,
    I16,
    I32,
    I64,
    F16,
    F32,
    F64,
    /// Each element is its length in four bytes, and then itself.
    Bytes,
    BF16,
}

/// One number of any type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar {
    Whole(i128),
    Float(f64),
}

impl Scalar {
    pub fn as_f64(self) -> f64 {
        match self {
            Self::Whole(value) => value as f64,
            Self::Float(value) => value,
        }
    }

    pub(crate) fn as_whole(self) -> Option<i128> {
        match self {
            Self::Whole(value) => Some(value),
            Self::Float(value) => (value.fract() == 0.0).then_some(value as i128),
        }
    }
}

/// In the order of their numbers in a config, from 1.
const TYPES: [(DataType, &str, usize); 14] = [
    (DataType::Bool, "BOOL", 1),
    (DataType::U8, "UINT8", 1),
    (DataType::U16, "UINT16", 2),
    (DataType::U32, "UINT32", 4),
    (DataType::U64, "UINT64", 8),
    (DataType::I8, "INT8", 1),
    (DataType::I16, "INT16", 2),
    (DataType::I32, "INT32", 4),
    (DataType::I64, "INT64", 8),
    (DataType::F16, "FP16", 2),
    (DataType::F32, "FP32", 4),
    (DataType::F64, "FP64", 8),
    (DataType::Bytes, "BYTES", 4),
    (DataType::BF16, "BF16", 2),
];

impl DataType {
    pub fn named(name: &str) -> Option<Self> {
        TYPES.iter().find(|known| known.1 == name).map(|known| known.0)
    }

    pub fn name(self) -> &'static str {
        TYPES[self as usize].1
    }

    /// Of one element, or of its length.
    pub fn size(self) -> usize {
        TYPES[self as usize].2
    }

    pub(crate) fn of_config(code: proto::DataType) -> Option<Self> {
        TYPES.get((code as usize).checked_sub(1)?).map(|known| known.0)
    }

    pub(crate) fn config_code(self) -> i32 {
        self as i32 + 1
    }

    pub(crate) fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::F32 | Self::F64 | Self::BF16)
    }

    fn is_signed(self) -> bool {
        matches!(self, Self::I8 | Self::I16 | Self::I32 | Self::I64)
    }

    pub(crate) fn read(self, bytes: &[u8]) -> Scalar {
        let bits = bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
        let unused = 64 - 8 * bytes.len();
        match self {
            Self::F16 => Scalar::Float(f16::from_bits(bits as u16).into()),
            Self::BF16 => Scalar::Float(bf16::from_bits(bits as u16).into()),
            Self::F32 => Scalar::Float(f32::from_bits(bits as u32).into()),
            Self::F64 => Scalar::Float(f64::from_bits(bits)),
            Self::Bool => Scalar::Whole((bits != 0).into()),
            _ if self.is_signed() => Scalar::Whole(((bits << unused).cast_signed() >> unused).into()),
            _ => Scalar::Whole(bits.into()),
        }
    }

    /// `None` if the type cannot hold the value.
    pub(crate) fn write(self, value: Scalar, out: &mut Vec<u8>) -> Option<()> {
        let (float, width) = (value.as_f64(), 8 * self.size());
        let within = |range: std::ops::Range<i128>| value.as_whole().filter(|whole| range.contains(whole));
        let bits = match self {
            Self::F16 => f16::from_f64(float).to_bits().into(),
            Self::BF16 => bf16::from_f64(float).to_bits().into(),
            Self::F32 => (float as f32).to_bits().into(),
            Self::F64 => float.to_bits().into(),
            Self::Bytes => return None,
            Self::Bool => within(0..2)?,
            _ if self.is_signed() => within(-(1 << (width - 1))..1 << (width - 1))?,
            _ => within(0..1 << width)?,
        };
        let bytes = &bits.to_le_bytes()[..self.size()];
        out.extend(bytes);
        (self.read(bytes).as_f64().is_finite() || !float.is_finite()).then_some(())
    }
}
