//! Typed reading of a checkpoint's JSON files.

use serde_json::Value as Json;

use crate::{Error, Result};

/// A JSON file, or an object in one. A null counts as missing.
#[derive(Clone, Copy)]
pub(crate) struct Config<'a> {
    pub json: &'a Json,
    pub file: &'a str,
}

pub(crate) fn unsupported_option(option: &str) -> Error {
    Error::Unsupported(format!("the config option {option}"))
}

fn as_whole(value: &Json) -> Option<u32> {
    value.as_f64().filter(|x| f64::from(*x as u32) == *x).map(|x| x as u32)
}

fn as_positive(value: &Json) -> Option<f32> {
    value.as_f64().map(|x| x as f32).filter(|x| *x > 0.0 && x.is_finite())
}

impl<'a> Config<'a> {
    pub(crate) fn get(&self, key: &str) -> Option<&'a Json> {
        self.json.get(key).filter(|value| !value.is_null())
    }

    /// An object in this one, which is empty if it is missing.
    pub(crate) fn part(&self, key: &str) -> Self {
        Self { json: self.get(key).unwrap_or(&Json::Null), file: self.file }
    }

    fn typed<T>(&self, key: &str, kind: &str, read: impl Fn(&'a Json) -> Option<T>) -> Result<Option<T>> {
        let wrong = |value| Error::Invalid(format!("{key} in {} must be {kind}, not {value:.80}", self.file));
        self.get(key).map(|value| read(value).ok_or_else(|| wrong(value.to_string()))).transpose()
    }

    pub(crate) fn text(&self, key: &str) -> Result<Option<&'a str>> {
        self.typed(key, "a string", Json::as_str)
    }

    pub(crate) fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.typed(key, "true or false", Json::as_bool)
    }

    pub(crate) fn is_on(&self, key: &str) -> Result<bool> {
        Ok(self.flag(key)? == Some(true))
    }

    pub(crate) fn number(&self, key: &str) -> Result<Option<f32>> {
        self.typed(key, "a number", |value| value.as_f64().map(|x| x as f32).filter(|x| x.is_finite()))
    }

    pub(crate) fn positive(&self, key: &str) -> Result<Option<f32>> {
        self.typed(key, "a positive number", as_positive)
    }

    pub(crate) fn whole(&self, key: &str) -> Result<Option<u32>> {
        self.typed(key, "a whole number", as_whole)
    }

    pub(crate) fn count(&self, key: &str) -> Result<Option<u32>> {
        self.typed(key, "a positive whole number", |value| as_whole(value).filter(|&x| x > 0))
    }

    pub(crate) fn texts(&self, key: &str) -> Result<Option<Vec<&'a str>>> {
        self.typed(key, "a list of strings", |list| list.as_array()?.iter().map(Json::as_str).collect())
    }

    pub(crate) fn wholes(&self, key: &str) -> Result<Option<Vec<u32>>> {
        self.typed(key, "a list of whole numbers", |list| list.as_array()?.iter().map(as_whole).collect())
    }

    pub(crate) fn positives(&self, key: &str) -> Result<Option<Vec<f32>>> {
        self.typed(key, "a list of positive numbers", |list| list.as_array()?.iter().map(as_positive).collect())
    }

    pub(crate) fn required<T>(&self, key: &str, getter: fn(&Self, &str) -> Result<Option<T>>) -> Result<T> {
        getter(self, key)?.ok_or_else(|| Error::Invalid(format!("{} has no {key}", self.file)))
    }

    /// Whether an option has a value other than false, zero or empty.
    pub(crate) fn is_set(&self, key: &str) -> bool {
        self.get(key).is_some_and(|value| match value {
            Json::Array(list) => !list.is_empty(),
            Json::Object(object) => !object.is_empty(),
            other => *other != false && other.as_f64() != Some(0.0),
        })
    }

    /// Refuses the first of `options` that is set.
    pub(crate) fn refuse(&self, options: &[&str]) -> Result<()> {
        options.iter().find(|option| self.is_set(option)).map_or(Ok(()), |option| Err(unsupported_option(option)))
    }

    /// The value of `key`, which must be among `known`. The first is the default.
    pub(crate) fn one_of(&self, key: &str, known: &[&'static str]) -> Result<&'static str> {
        let Some(found) = self.text(key)? else { return Ok(known[0]) };
        let matching = known.iter().find(|name| name.eq_ignore_ascii_case(found));
        matching.copied().ok_or_else(|| unsupported_option(&format!("{key} = {found:?}")))
    }
}
