//! The text in a row, to judge it by or to change.

use hone_io::rows::{Example, Record, role_of, same_name, text_of};
use serde_json::{Map, Value};

/// What a row says. A conversation's messages are paragraphs.
#[derive(Default)]
pub(crate) struct Content {
    /// Without the system's messages, which many rows share.
    pub text: String,
    pub system: String,
    /// For a conversation, where in `text` its last replies start.
    reply_at: Option<usize>,
}

impl Content {
    pub(crate) fn of(example: Example) -> Self {
        let Example::Exchange { prompt, response, rejected } = example else {
            return Self { text: example.into_text(), ..Self::default() };
        };
        let mut content = Self::default();
        let add = |text: &mut String, part: &str| text.extend([if text.is_empty() { "" } else { "\n\n" }, part]);
        for message in &prompt {
            let text = if message["role"] == "system" { &mut content.system } else { &mut content.text };
            add(text, message["content"].as_str().unwrap_or_default());
            message.get("tool_calls").into_iter().for_each(|calls| add(text, &calls.to_string()));
        }
        content.reply_at = Some(content.text.len());
        response.iter().chain(&rejected).for_each(|reply| add(&mut content.text, reply));
        content
    }

    pub(crate) fn is_chat(&self) -> bool {
        self.reply_at.is_some()
    }

    /// All of a text.
    pub(crate) fn prompt(&self) -> &str {
        &self.text[..self.reply_at.unwrap_or(self.text.len())]
    }

    pub(crate) fn reply(&self) -> &str {
        &self.text[self.prompt().len()..]
    }

    /// Whether there is no text, or a reply with none.
    pub(crate) fn is_blank(&self) -> bool {
        self.text.trim().is_empty() || (!self.reply().is_empty() && self.reply().trim().is_empty())
    }
}

/// The fields that say what a message or a tool call is, and not what it says.
fn structure(fields: &Map<String, Value>) -> Vec<&'static str> {
    let text = |name: &str| fields.get(name).and_then(Value::as_str).unwrap_or_default();
    let marks = [
        ("role", role_of(text("role")).is_some()),
        ("from", role_of(text("from")).is_some()),
        // Such as `{"type": "text", "text": …}`.
        ("type", fields.contains_key(text("type"))),
        ("id", fields.contains_key("function")),
        ("name", fields.contains_key("arguments") || role_of(text("role")) == Some("tool")),
        ("tool_call_id", true),
    ];
    marks.into_iter().filter(|own| own.1).map(|own| own.0).collect()
}

/// Gives `change` every text below `value` that `rest` leads to, with its path. Gives whether any changed.
fn walk(value: &mut Value, path: &str, rest: &[&str], change: &mut dyn FnMut(&str, &str) -> Option<String>) -> bool {
    let (wanted, below) = rest.split_first().map_or((None, rest), |(name, below)| (Some(*name), below));
    let mut is_changed = false;
    match value {
        Value::Object(fields) => {
            let structure = structure(fields);
            let is_wanted = |name: &str| wanted.map_or(!structure.contains(&name), |wanted| same_name(wanted, name));
            for (name, value) in fields.iter_mut().filter(|(name, _)| is_wanted(name)) {
                is_changed |= walk(value, &format!("{path}.{name}"), below, change);
            }
        }
        Value::Array(items) => {
            let only = wanted.and_then(|name| name.parse::<usize>().ok());
            for (index, item) in
                items.iter_mut().enumerate().filter(|(index, _)| only.is_none_or(|only| only == *index))
            {
                is_changed |= walk(item, &format!("{path}.{index}"), if only.is_some() { below } else { rest }, change);
            }
        }
        _ => {
            if let Some(changed) = text_of(value).and_then(|text| change(path, &text)) {
                (*value, is_changed) = (changed.into(), true);
            }
        }
    }
    is_changed
}

/// Gives `change` the path and the text of all that is in a field, and keeps what it gives back.
pub(crate) fn edit(record: &mut Record, name: &str, mut change: impl FnMut(&str, &str) -> Option<String>) -> bool {
    let path = if record.key(name).is_some() { vec![name] } else { name.split('.').collect() };
    let Some(key) = record.key(path[0]).cloned() else { return false };
    let stored = &record.row().fields[&key];
    // A table's cell may spell out messages, which go back into it as JSON.
    let unpacked = Some(record.row().unpacked(stored.clone()));
    let has_parts = |value: &Value| path.len() > 1 || !stored.is_string() || value.is_string() || value[0].is_object();
    let mut value = unpacked.filter(has_parts).unwrap_or_else(|| stored.clone());
    let (is_packed, is_changed) =
        (stored.is_string() && !value.is_string(), walk(&mut value, &key, &path[1..], &mut change));
    if is_changed {
        record.set(&key, if is_packed { value.to_string().into() } else { value });
    }
    is_changed
}
