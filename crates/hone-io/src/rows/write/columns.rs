//! The one type that holds a field's values in every row.

use std::sync::Arc;

use indexmap::IndexMap;
use parquet::basic::{ConvertedType, Repetition};
use parquet::schema::types::Type;
use serde_json::Value;

/// A float holds whole numbers up to this exactly.
const EXACT: u64 = 1 << 53;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) enum Column {
    #[default]
    Null,
    Truth,
    Whole {
        fits_float: bool,
    },
    Float,
    Text,
    /// Values of several types, each stored as its text or its JSON.
    Mixed,
    List(Box<Column>),
    Object(IndexMap<String, Column>),
    /// The type that it had in a Parquet file, and the one to take if a value does not fit that.
    Kept(Arc<Type>, Box<Column>),
}

impl Column {
    pub(super) fn widen(&mut self, value: &Value) {
        let fits = value.as_i64().map(|whole| whole.unsigned_abs() <= EXACT);
        if *self == Self::Null {
            *self = match value {
                Value::Null => Self::Null,
                Value::Bool(_) => Self::Truth,
                Value::Number(_) => Self::Whole { fits_float: true },
                Value::String(_) => Self::Text,
                Value::Array(_) => Self::List(Box::default()),
                Value::Object(_) => Self::Object(IndexMap::new()),
            };
        }
        match (&mut *self, value) {
            (_, Value::Null) | (Self::Truth, Value::Bool(_)) | (Self::Text, Value::String(_)) => {}
            (Self::Kept(own, _), _) if super::stored::fits(own, value) => {}
            (Self::Kept(_, other), _) => *self = std::mem::take(other),
            (Self::Whole { fits_float }, _) if fits.is_some() => *fits_float &= fits == Some(true),
            (Self::Whole { fits_float: true } | Self::Float, _) if value.is_f64() || fits == Some(true) => {
                *self = Self::Float
            }
            (Self::List(item), Value::Array(items)) => items.iter().for_each(|value| item.widen(value)),
            (Self::Object(known), Value::Object(fields)) if known.len() <= super::MAX_COLUMNS => {
                fields.iter().for_each(|(name, value)| known.entry(name.clone()).or_default().widen(value));
            }
            _ => *self = Self::Mixed,
        }
    }

    /// Takes the types of a column that its values were read from. Widening by them all again tells which still fit.
    pub(super) fn adopt(&mut self, source: &Arc<Type>) {
        let facts = source.get_basic_info();
        match self {
            _ if facts.converted_type() == ConvertedType::MAP => {
                tracing::warn!("the map {:?} is written as an object with a field for each key", source.name());
            }
            Self::List(item) => match source.is_group().then(|| source.get_fields()) {
                Some([items]) if facts.converted_type() == ConvertedType::LIST => {
                    let only = items.is_group().then(|| items.get_fields()).filter(|fields| fields.len() == 1);
                    item.adopt(only.map_or(items, |fields| &fields[0]));
                }
                _ if facts.has_repetition() && facts.repetition() == Repetition::REPEATED => item.adopt(source),
                _ => {}
            },
            Self::Object(fields) if source.is_group() => {
                for field in source.get_fields() {
                    fields.get_mut(field.name()).into_iter().for_each(|own| own.adopt(field));
                }
            }
            Self::Object(_) | Self::Kept(..) => {}
            _ if source.is_primitive() => *self = Self::Kept(Arc::clone(source), std::mem::take(self).into()),
            _ => {}
        }
    }

    /// Its fields, unless it is stored as one value. Parquet has no type for an object without any.
    pub(super) fn fields(&self) -> Option<&IndexMap<String, Self>> {
        if let Self::Object(fields) = self { Some(fields).filter(|fields| !fields.is_empty()) } else { None }
    }

    pub(super) fn leaves(&self) -> usize {
        match self {
            Self::List(item) => item.leaves(),
            _ => self.fields().map_or(1, |fields| fields.values().map(Self::leaves).sum()),
        }
    }
}
