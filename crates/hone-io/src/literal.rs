//! Reads values that are nearly JSON: Python's literals, as in a table's cell or a tool call, and Gemma's with bare keys
//! and its own quote.

use serde_json::{Map, Value};

pub const GEMMA_QUOTE: &str = "<|\"|>";
const MAX_DEPTH: usize = 64;

/// The text not yet read. Each method gives `None` if that is not what it expects.
pub struct Reader<'a>(pub &'a str);

impl Reader<'_> {
    pub fn is_at_end(&self) -> bool {
        self.0.trim().is_empty()
    }

    pub fn skip(&mut self, expected: &str) -> Option<()> {
        self.0 = self.0.trim_start().strip_prefix(expected)?;
        Some(())
    }

    /// A name, a bare key, a number or a keyword.
    pub fn word(&mut self) -> Option<&str> {
        let text = self.0.trim_start();
        let end = text.find(|c: char| c.is_whitespace() || ",:=()[]{}<'\"".contains(c)).unwrap_or(text.len());
        self.0 = &text[end..];
        (end > 0).then(|| &text[..end])
    }

    /// What `item` reads, between commas and up to `close`.
    pub fn list<T>(&mut self, close: &str, mut item: impl FnMut(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut items = Vec::new();
        while self.skip(close).is_none() {
            items.push(item(self)?);
            if self.skip(",").is_none() {
                return self.skip(close).map(|()| items);
            }
        }
        Some(items)
    }

    pub fn fields(&mut self, between: &str, close: &str, depth: usize) -> Option<Map<String, Value>> {
        let field = |reader: &mut Self| {
            let key = reader.text().or_else(|| reader.word().map(str::to_owned))?;
            reader.skip(between)?;
            Some((key, reader.value(depth + 1)?))
        };
        Some(self.list(close, field)?.into_iter().collect())
    }

    pub fn value(&mut self, depth: usize) -> Option<Value> {
        if depth > MAX_DEPTH {
            return None;
        }
        if self.skip("{").is_some() {
            return self.fields(":", "}", depth).map(Value::Object);
        }
        if let Some(close) = self.skip("[").map(|()| "]").or_else(|| self.skip("(").map(|()| ")")) {
            return self.list(close, |reader| reader.value(depth + 1)).map(Value::Array);
        }
        self.text().map(Value::String).or_else(|| match self.word()? {
            "True" => Some(true.into()),
            "False" => Some(false.into()),
            "None" => Some(Value::Null),
            word => serde_json::from_str(word).ok(),
        })
    }

    fn text(&mut self) -> Option<String> {
        let start = self.0.trim_start();
        if let Some(inner) = start.strip_prefix(GEMMA_QUOTE) {
            let (text, rest) = inner.split_once(GEMMA_QUOTE)?;
            self.0 = rest;
            return Some(text.to_owned());
        }
        let mut characters = start.chars();
        let quote = characters.next().filter(|quote| ['"', '\''].contains(quote))?;
        // In UTF-16, since JSON escapes a character as a pair of surrogates.
        let mut units = Vec::new();
        loop {
            let character = match characters.next()? {
                '\\' => match characters.next()? {
                    'u' => {
                        units.push(u16::from_str_radix(&characters.by_ref().take(4).collect::<String>(), 16).ok()?);
                        continue;
                    }
                    'n' => '\n',
                    't' => '\t',
                    'r' => '\r',
                    'b' => '\u{8}',
                    'f' => '\u{c}',
                    same @ ('\\' | '/' | '"' | '\'') => same,
                    other => {
                        units.push(b'\\'.into());
                        other
                    }
                },
                end if end == quote => break,
                plain => plain,
            };
            units.extend(character.encode_utf16(&mut [0; 2]).iter());
        }
        self.0 = characters.as_str();
        Some(String::from_utf16_lossy(&units))
    }
}
