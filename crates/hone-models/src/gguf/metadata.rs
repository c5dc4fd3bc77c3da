//! Typed keys and values. Numbers keep their stored type, so that a file's metadata is written back unchanged.

use std::collections::BTreeMap;

use crate::{Error, Result};

/// A fixed-size value type, numbered as in the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Number {
    U8 = 0,
    I8 = 1,
    U16 = 2,
    I16 = 3,
    U32 = 4,
    I32 = 5,
    F32 = 6,
    Bool = 7,
    U64 = 10,
    I64 = 11,
    F64 = 12,
}

impl Number {
    pub(super) fn from_code(code: u32) -> Option<Self> {
        use Number::*;
        [U8, I8, U16, I16, U32, I32, F32, Bool, U64, I64, F64].into_iter().find(|&kind| kind as u32 == code)
    }

    pub(super) fn size(self) -> usize {
        match self {
            Self::U8 | Self::I8 | Self::Bool => 1,
            Self::U16 | Self::I16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 => 8,
        }
    }

    fn decode(self, bytes: &[u8]) -> f64 {
        let bits = bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
        let unused = 64 - 8 * self.size();
        match self {
            Self::F32 => f32::from_bits(bits as u32).into(),
            Self::F64 => f64::from_bits(bits),
            Self::I8 | Self::I16 | Self::I32 | Self::I64 => ((bits << unused) as i64 >> unused) as f64,
            Self::U8 | Self::U16 | Self::U32 | Self::U64 | Self::Bool => bits as f64,
        }
    }
}

/// Numbers are held as their little-endian bytes.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Number(Number, Vec<u8>),
    Numbers(Number, Vec<u8>),
    Text(String),
    Texts(Vec<String>),
}

macro_rules! value_from {
    ($($source:ty => |$x:ident| $value:expr,)+) => {
        $(impl From<$source> for Value {
            fn from($x: $source) -> Self {
                $value
            }
        })+
    };
}

value_from! {
    u32 => |x| Value::Number(Number::U32, x.to_le_bytes().into()),
    f32 => |x| Value::Number(Number::F32, x.to_le_bytes().into()),
    bool => |x| Value::Number(Number::Bool, vec![x.into()]),
    &str => |x| Value::Text(x.to_owned()),
    Vec<String> => |x| Value::Texts(x),
    Vec<i32> => |x| Value::Numbers(Number::I32, x.iter().flat_map(|x| x.to_le_bytes()).collect()),
    i32 => |x| Value::Number(Number::I32, x.to_le_bytes().into()),
    Vec<bool> => |x| Value::Numbers(Number::Bool, x.into_iter().map(u8::from).collect()),
    Vec<u32> => |x| Value::Numbers(Number::U32, x.iter().flat_map(|x| x.to_le_bytes()).collect()),
    Vec<f32> => |x| Value::Numbers(Number::F32, x.iter().flat_map(|x| x.to_le_bytes()).collect()),
}

/// A getter gives `None` for a missing key, and an error for one of the wrong type.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metadata(pub(super) BTreeMap<String, Value>);

impl Metadata {
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.0.insert(key.to_owned(), value.into());
    }

    pub fn contains(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    pub fn remove_prefixed(&mut self, prefix: &str) {
        self.0.retain(|key, _| !key.starts_with(prefix));
    }

    pub(crate) fn take_over(&mut self, other: &Self) {
        self.0.extend(other.0.clone());
    }

    pub(crate) fn shorten_lists(&mut self, prefix: &str, len: usize) {
        for (_, value) in self.0.iter_mut().filter(|(key, _)| key.starts_with(prefix)) {
            if let Value::Numbers(kind, bytes) = value {
                bytes.truncate(len * kind.size());
            }
        }
    }

    fn get<'a, T>(&'a self, key: &str, kind: &str, read: impl Fn(&'a Value) -> Option<T>) -> Result<Option<T>> {
        let wrong = || Error::Invalid(format!("{key} must be {kind}"));
        self.0.get(key).map(|value| read(value).ok_or_else(wrong)).transpose()
    }

    pub fn number(&self, key: &str) -> Result<Option<f64>> {
        self.get(key, "a finite number", |value| value.as_number().filter(|x| x.is_finite()))
    }

    pub fn whole(&self, key: &str) -> Result<Option<u32>> {
        let fits = |x: &f64| f64::from(*x as u32) == *x;
        self.get(key, "one whole number below 2³²", |value| value.as_number().filter(fits).map(|x| x as u32))
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.get(key, "true or false", |value| value.as_number().map(|x| x != 0.0))
    }

    pub fn text(&self, key: &str) -> Result<Option<&str>> {
        self.get(key, "a string", |value| if let Value::Text(text) = value { Some(&text[..]) } else { None })
    }

    pub fn texts(&self, key: &str) -> Result<Option<&[String]>> {
        self.get(key, "a list of strings", |value| if let Value::Texts(list) = value { Some(&list[..]) } else { None })
    }

    pub fn numbers(&self, key: &str) -> Result<Option<Vec<f64>>> {
        self.get(key, "a list of numbers", |value| match value {
            Value::Numbers(kind, bytes) => Some(bytes.chunks_exact(kind.size()).map(|x| kind.decode(x)).collect()),
            _ => None,
        })
    }

    /// Reads a key that must be there, with one of the getters above.
    pub fn required<'a, T>(&'a self, key: &str, getter: fn(&'a Self, &str) -> Result<Option<T>>) -> Result<T> {
        getter(self, key)?.ok_or_else(|| Error::Invalid(format!("{key} is missing")))
    }
}

impl Value {
    fn as_number(&self) -> Option<f64> {
        if let Self::Number(kind, bytes) = self { Some(kind.decode(bytes)) } else { None }
    }
}
