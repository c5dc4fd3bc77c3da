//! Reads the fields of a request. None is dropped in silence.

use std::collections::HashSet;
use std::sync::Mutex;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::app::App;
use crate::error::{ApiError, Result};
use crate::lock;

/// Fields that hone knows and cannot honour, with the values, as JSON, at which they ask for nothing.
pub(crate) type Unsupported = [(&'static str, &'static [&'static str])];

/// The fields not yet read. A null counts as absent.
#[derive(Clone, Default)]
pub(crate) struct Fields(Map<String, Value>);

#[derive(serde::Deserialize)]
#[serde(untagged)]
enum OneOrMany {
    One(String),
    Many(Vec<String>),
}

impl From<Map<String, Value>> for Fields {
    fn from(mut fields: Map<String, Value>) -> Self {
        fields.retain(|_, value| !value.is_null());
        Self(fields)
    }
}

impl Fields {
    pub(crate) fn from_body(body: &[u8]) -> Result<Self> {
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        let not_json = |error| ApiError::bad_request(format!("the body must be a JSON object: {error}"));
        serde_json::from_slice::<Map<_, _>>(body).map(Self::from).map_err(not_json)
    }

    pub(crate) fn take<T: DeserializeOwned>(&mut self, name: &str, kind: &str) -> Result<Option<T>> {
        let read = |value| {
            serde_json::from_value(value).map_err(|_| ApiError::invalid(name, format!("{name} must be {kind}")))
        };
        self.0.remove(name).map(read).transpose()
    }

    pub(crate) fn require<T: DeserializeOwned>(&mut self, name: &str, kind: &str) -> Result<T> {
        self.take(name, kind)?.ok_or_else(|| ApiError::invalid(name, format!("{name} is required")))
    }

    pub(crate) fn flag(&mut self, name: &str) -> Result<Option<bool>> {
        self.take(name, "true or false")
    }

    pub(crate) fn text(&mut self, name: &str) -> Result<Option<String>> {
        self.take(name, "a string")
    }

    pub(crate) fn count(&mut self, name: &str, most: usize) -> Result<Option<usize>> {
        let kind = format!("a whole number from 1 to {most}");
        match self.take(name, &kind)? {
            Some(count) if !(1..=most).contains(&count) => {
                Err(ApiError::invalid(name, format!("{name} must be {kind}")))
            }
            count => Ok(count),
        }
    }

    pub(crate) fn texts(&mut self, name: &str) -> Result<Vec<String>> {
        Ok(match self.take(name, "a string or a list of strings")? {
            Some(OneOrMany::One(text)) => vec![text],
            Some(OneOrMany::Many(texts)) => texts,
            None => Vec::new(),
        })
    }

    /// The fields of an object, which has none if it is absent.
    pub(crate) fn part(&mut self, name: &str) -> Result<Self> {
        Ok(self.take::<Map<_, _>>(name, "an object")?.unwrap_or_default().into())
    }

    pub(crate) fn list(&mut self, name: &str) -> Result<Vec<Self>> {
        let items: Vec<Map<_, _>> = self.take(name, "a list of objects")?.unwrap_or_default();
        Ok(items.into_iter().map(Self::from).collect())
    }

    pub(crate) fn get(&self, name: &str) -> &Value {
        self.0.get(name).unwrap_or(&Value::Null)
    }

    /// For protocols that are read by putting them in OpenAI's terms.
    pub(crate) fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.0.extend(Some(value.into()).filter(|value| !value.is_null()).map(|value| (name.to_owned(), value)));
    }

    pub(crate) fn into_map(self) -> Map<String, Value> {
        self.0
    }

    pub(crate) fn refuse(&mut self, unsupported: &Unsupported) -> Result<()> {
        for (name, neutral) in unsupported {
            let text = |value: Value| value.to_string().strip_suffix(".0").map_or(value.to_string(), str::to_owned);
            if self.0.remove(*name).is_some_and(|value| !neutral.contains(&&text(value)[..])) {
                return Err(ApiError::unsupported(name));
            }
        }
        Ok(())
    }

    /// `prefix` says where they were.
    pub(crate) fn log_rest(&self, prefix: &str, app: &App) {
        self.0.keys().for_each(|name| app.unknown_fields.log_once(&format!("{prefix}{name:.64}")));
    }
}

/// Clients add fields of their own, so these are logged and not refused.
#[derive(Default)]
pub(crate) struct UnknownFields(Mutex<HashSet<String>>);

impl UnknownFields {
    const MOST: usize = 256;

    pub(crate) fn log_once(&self, field: &str) {
        let mut seen = lock(&self.0);
        if seen.len() < Self::MOST && seen.insert(field.to_owned()) {
            tracing::warn!(field, "a request had a field that has no effect here");
        }
    }
}
