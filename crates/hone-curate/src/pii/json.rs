//! A text that is JSON, such as a tool call's arguments, stays JSON when its finds are replaced.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

use super::Span;

static VALUE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#""((?:[^"\\]|\\.)*)"(\s*:)?|-?[0-9][0-9.eE+-]*"#).expect("it is valid"));

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Key,
    Text,
    Number,
}

/// Where its keys and values are, without their quotes.
pub(super) struct Json(Vec<(Kind, Range<usize>)>);

pub(super) fn is_json(text: &str) -> bool {
    text.trim_start().starts_with(['{', '[']) && serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok()
}

fn unescaped(text: &str) -> Option<String> {
    serde_json::from_str(&format!("\"{text}\"")).ok()
}

/// What the escape at the start of `text` stands for, and its length.
pub(super) fn escape(text: &str) -> Option<(char, usize)> {
    let of_len = |len: usize| Some((unescaped(text.get(..len)?)?.chars().next()?, len));
    [2, 6, 12].into_iter().find_map(of_len)
}

impl Json {
    /// Only worth reading if there are `spans`.
    pub(super) fn of(text: &str, spans: &[Span]) -> Option<Self> {
        let value = |parts: regex::Captures<'_>| match parts.get(1) {
            Some(inside) => (if parts.get(2).is_some() { Kind::Key } else { Kind::Text }, inside.range()),
            None => (Kind::Number, parts.get_match().range()),
        };
        (!spans.is_empty() && is_json(text)).then(|| Self(VALUE.captures_iter(text).map(value).collect()))
    }

    fn meeting(&self, bytes: &Range<usize>) -> impl Iterator<Item = &(Kind, Range<usize>)> {
        let end = bytes.end;
        self.0[self.0.partition_point(|own| own.1.end <= bytes.start)..].iter().take_while(move |own| own.1.start < end)
    }

    /// Cuts spans to the texts that they are in. A number is taken whole, and a key that is only words is left.
    pub(super) fn confine(&self, text: &str, spans: &[Span]) -> Vec<Span> {
        let mut all = Vec::<Span>::new();
        for Span { kind, bytes } in spans {
            for (place, range) in self.meeting(bytes) {
                let shared = bytes.start.max(range.start)..bytes.end.min(range.end);
                let bytes = if *place == Kind::Number { range.clone() } else { shared };
                let is_data =
                    *place != Kind::Key || text[bytes.clone()].contains(|own: char| own.is_numeric() || own == '@');
                if is_data && !bytes.is_empty() && all.last().is_none_or(|last| last.bytes.end <= bytes.start) {
                    all.push(Span { kind: kind.clone(), bytes });
                }
            }
        }
        all
    }

    /// What `other` gives for the value at `bytes`, as it must be spelt there.
    pub(super) fn in_place_of(&self, text: &str, bytes: &Range<usize>, other: impl Fn(&str) -> String) -> String {
        let spelt = &text[bytes.clone()];
        let quoted = serde_json::Value::from(other(unescaped(spelt).as_deref().unwrap_or(spelt))).to_string();
        let is_number = self.meeting(bytes).any(|own| own.0 == Kind::Number);
        if is_number { quoted } else { quoted[1..quoted.len() - 1].into() }
    }
}
