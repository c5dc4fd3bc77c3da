//! JSON as Python's `json.dumps` writes it, which is what models saw in training.

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind};
use serde_json::Value;

use super::shield::BREAKS;

const MAX_INDENT: usize = 16;

#[derive(Default)]
struct Style {
    indent: Option<usize>,
    /// Between items, and after a key.
    separators: Option<Vec<String>>,
    sorts_keys: bool,
    is_ascii: bool,
}

pub(super) fn dumps(value: &Value) -> String {
    Style::default().text(value, 0)
}

/// The filter as `transformers` defines it. Jinja's own escapes HTML's characters.
pub(super) fn tojson(value: &minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let style = Style {
        indent: options.get::<Option<usize>>("indent")?.map(|indent| indent.min(MAX_INDENT)),
        separators: options.get("separators")?,
        sorts_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        is_ascii: options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false),
    };
    options.assert_all_used()?;
    let value = serde_json::to_value(value).map_err(|error| Error::new(ErrorKind::BadSerialization, error.to_string()));
    Ok(style.text(&value?, 0))
}

impl Style {
    fn text(&self, value: &Value, depth: usize) -> String {
        let (comma, colon) = match self.separators.as_deref() {
            Some([comma, colon]) => (&comma[..], &colon[..]),
            _ => (if self.indent.is_some() { "," } else { ", " }, ": "),
        };
        let line =
            |depth: usize| self.indent.map_or(String::new(), |indent| format!("\n{}", " ".repeat(indent * depth)));
        let enclose = |open: char, items: Vec<String>, close: char| match items.is_empty() {
            true => format!("{open}{close}"),
            false => {
                let inner = line(depth + 1);
                format!("{open}{inner}{}{}{close}", items.join(&format!("{comma}{inner}")), line(depth))
            }
        };
        match value {
            Value::Array(items) => enclose('[', items.iter().map(|item| self.text(item, depth + 1)).collect(), ']'),
            Value::Object(fields) => {
                let mut fields: Vec<_> = fields.iter().collect();
                if self.sorts_keys {
                    fields.sort_by_key(|(key, _)| *key);
                }
                let field = |(key, value): (&String, _)| self.quoted(key) + colon + &self.text(value, depth + 1);
                enclose('{', fields.into_iter().map(field).collect(), '}')
            }
            Value::String(text) => self.quoted(text),
            scalar => scalar.to_string(),
        }
    }

    fn quoted(&self, text: &str) -> String {
        let json = Value::from(text).to_string();
        let escape = |character: char| match character.is_ascii() || BREAKS.contains(&character) {
            true => character.to_string(),
            false => character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect(),
        };
        if self.is_ascii { json.chars().map(escape).collect() } else { json }
    }
}
