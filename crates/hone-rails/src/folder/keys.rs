//! Reads settings so that any which nothing asked for is refused by name.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{Error, Result};

/// The keys not yet read. A null counts as absent.
#[derive(Clone, Default)]
pub(crate) struct Keys {
    /// Such as `rails.input.`.
    path: String,
    rest: Map<String, Value>,
}

impl Keys {
    pub(crate) fn new(path: String, mut rest: Map<String, Value>) -> Self {
        rest.retain(|_, value| !value.is_null());
        Self { path, rest }
    }

    /// `problem` goes on a sentence that starts with the key.
    pub(crate) fn wrong(&self, key: &str, problem: impl std::fmt::Display) -> Error {
        Error::Invalid(format!("{} {problem}", self.name(key)))
    }

    pub(crate) fn name(&self, key: &str) -> String {
        format!("{}{key:.100}", self.path)
    }

    pub(crate) fn take<T: DeserializeOwned>(&mut self, key: &str, kind: &str) -> Result<Option<T>> {
        let value = self.rest.shift_remove(key);
        value.map(|own| serde_json::from_value(own).map_err(|_| self.wrong(key, format!("must be {kind}")))).transpose()
    }

    pub(crate) fn text(&mut self, key: &str) -> Result<Option<String>> {
        self.take(key, "a text")
    }

    pub(crate) fn required_text(&mut self, key: &str) -> Result<String> {
        self.text(key)?.ok_or_else(|| self.wrong(key, "is missing"))
    }

    pub(crate) fn flag(&mut self, key: &str) -> Result<Option<bool>> {
        self.take(key, "true or false")
    }

    /// YAML reads `no` as false and `007` as 7, so neither is taken for a text.
    pub(crate) fn texts(&mut self, key: &str) -> Result<Vec<String>> {
        let all: Vec<Value> = self.take(key, "a list of texts")?.unwrap_or_default();
        let texts = all.iter().map(|own| own.as_str().filter(|text| !text.is_empty()).map(str::to_owned));
        texts.collect::<Option<_>>().ok_or_else(|| {
            self.wrong(key, "must be a list of texts, with none empty; put numbers, and words such as no, in quotes")
        })
    }

    pub(crate) fn number(&mut self, key: &str, range: std::ops::RangeInclusive<f64>) -> Result<Option<f64>> {
        let kind = format!("a number from {} to {}", range.start(), range.end());
        match self.take::<f64>(key, &kind)? {
            Some(number) if !range.contains(&number) => Err(self.wrong(key, format!("must be {kind}"))),
            number => Ok(number),
        }
    }

    pub(crate) fn count(&mut self, key: &str) -> Result<Option<usize>> {
        Ok(self.take::<u32>(key, "a whole number")?.map(|own| own as usize))
    }

    pub(crate) fn part(&mut self, key: &str) -> Result<Self> {
        let rest = self.take(key, "a mapping")?.unwrap_or_default();
        Ok(Self::new(format!("{}.", self.name(key)), rest))
    }

    pub(crate) fn list(&mut self, key: &str) -> Result<Vec<Self>> {
        let all: Vec<Map<_, _>> = self.take(key, "a list of mappings")?.unwrap_or_default();
        Ok(all.into_iter().enumerate().map(|(at, own)| Self::new(format!("{}[{at}].", self.name(key)), own)).collect())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.rest.is_empty()
    }

    pub(crate) fn names(&self) -> Vec<String> {
        self.rest.keys().cloned().collect()
    }

    /// A key that is supported only at the value which asks for nothing.
    pub(crate) fn only(&mut self, key: &str, neutral: impl Into<Value>) -> Result<()> {
        let neutral = neutral.into();
        match self.rest.shift_remove(key) {
            Some(value) if value != neutral => {
                Err(self.wrong(key, format!("is not supported, other than as {neutral}")))
            }
            _ => Ok(()),
        }
    }

    /// A key that would change no decision.
    pub(crate) fn pass_over(&mut self, key: &str, reason: &str) {
        if self.rest.shift_remove(key).is_some_and(|value| value != false) {
            tracing::warn!("{} has no effect, since {reason}", self.name(key));
        }
    }

    pub(crate) fn finish(self) -> Result<()> {
        self.rest.keys().next().map_or(Ok(()), |key| Err(self.wrong(key, "is not supported")))
    }
}
