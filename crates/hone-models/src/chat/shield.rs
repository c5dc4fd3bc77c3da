//! Keeps control tokens that people type from becoming those tokens.
//!
//! A character that the conversation does not have is put wherever one could start. It goes through the template, keeps
//! the tokenizer from finding the token, and is taken out before the text around it is tokenized.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use serde_json::{Map, Value};

use super::Conversation;
use crate::{Error, Result, Tokenizer};

/// Rare ideographs: no normalizer changes them, and no template escapes them.
pub(super) const BREAKS: RangeInclusive<char> = '\u{2a000}'..='\u{2a6d6}';
const LONGEST_TAG: usize = 40;

pub(crate) struct Shield {
    /// Added tokens that are ordinary text, such as Gemma's `<table>`.
    harmless: HashSet<String>,
    /// Control tokens that start with neither `<` nor `[`.
    unusual: Vec<String>,
    /// What a model writes itself, and so may be in its earlier replies.
    own_marks: Vec<&'static str>,
}

impl Shield {
    /// A token counts as control if the tokenizer says so, or if it is a tag that `template` uses.
    pub(crate) fn new(tokenizer: &Tokenizer, template: &str, own_marks: Vec<&'static str>) -> Self {
        let (mut harmless, mut unusual) = (HashSet::new(), Vec::new());
        for (text, is_control) in tokenizer.added_tokens() {
            match text.starts_with(['<', '[']) {
                true if !is_control && !template.contains(text) && !own_marks.contains(&text) => {
                    harmless.insert(text.to_owned());
                }
                false if is_control && text.chars().count() > 1 => unusual.push(text.to_owned()),
                _ => {}
            }
        }
        Self { harmless, unusual, own_marks }
    }

    /// Gives the character that was put in.
    pub(crate) fn apply(&self, conversation: &mut Conversation) -> Result<char> {
        let Conversation { messages, tools, variables, .. } = conversation;
        let all = serde_json::to_string(&(&messages, &tools, &variables)).expect("plain data");
        let taken: HashSet<char> = all.chars().filter(|character| BREAKS.contains(character)).collect();
        let free = BREAKS.rev().find(|character| !taken.contains(character));
        let mark = free.ok_or_else(|| Error::Tokenizer("the conversation has too many rare ideographs".into()))?;
        for message in messages {
            let kept = if message["role"] == "assistant" { &self.own_marks[..] } else { &[] };
            self.guard_value(message, mark, kept);
        }
        tools.iter_mut().chain(variables.values_mut()).for_each(|value| self.guard_value(value, mark, &[]));
        Ok(mark)
    }

    fn guard_value(&self, value: &mut Value, mark: char, kept: &[&str]) {
        match value {
            Value::String(text) => *text = self.guard(text, mark, kept),
            Value::Array(items) => items.iter_mut().for_each(|item| self.guard_value(item, mark, kept)),
            Value::Object(fields) => {
                fields.values_mut().for_each(|field| self.guard_value(field, mark, kept));
                let guarded =
                    std::mem::take(fields).into_iter().map(|(key, field)| (self.guard(&key, mark, &[]), field));
                *fields = guarded.collect::<Map<_, _>>();
            }
            _ => {}
        }
    }

    /// Every opening bracket is broken, not only whole tokens, since a template may cut text out or join texts.
    fn guard(&self, text: &str, mark: char, kept: &[&str]) -> String {
        let mut guarded = String::with_capacity(text.len());
        for (at, character) in text.char_indices() {
            let rest = &text[at..];
            let starts_control = match character {
                '<' | '[' => {
                    let end = rest.bytes().take(LONGEST_TAG).position(|byte| matches!(byte, b'>' | b']'));
                    let is_harmless = end.is_some_and(|end| self.harmless.contains(&rest[..=end]));
                    !is_harmless && !kept.iter().any(|own| rest.starts_with(own))
                }
                _ => self.unusual.iter().any(|token| rest.starts_with(token)),
            };
            guarded.push(character);
            guarded.extend(starts_control.then_some(mark));
        }
        guarded
    }
}
