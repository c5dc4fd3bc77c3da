//! A text without the typography that hides a pattern: special spaces and dashes, wide forms, loose accents and
//! JSON's escapes.

use std::borrow::Cow;

use super::Span;
use super::json::{self, Json};

pub struct Plain<'a> {
    original: &'a str,
    pub text: Cow<'a, str>,
    /// After each character that was changed, its end here and in the original.
    shifts: Vec<[usize; 2]>,
}

fn plain(letter: char) -> Option<char> {
    match letter {
        '\u{300}'..='\u{36f}'
        | '\u{ad}'
        | '\u{200b}'..='\u{200f}'
        | '\u{202a}'..='\u{202e}'
        | '\u{2060}'
        | '\u{feff}' => None,
        '\u{a0}' | '\u{2000}'..='\u{200a}' | '\u{202f}' | '\u{3000}' => Some(' '),
        '\u{2010}'..='\u{2013}' | '\u{2212}' => Some('-'),
        '\u{ff01}'..='\u{ff5e}' => char::from_u32(letter as u32 - 0xfee0),
        _ => Some(letter),
    }
}

impl<'a> Plain<'a> {
    pub(super) fn of(original: &'a str) -> Self {
        Self::read(original, original.contains('\\') && json::is_json(original))
    }

    /// For a text that may have JSON within it, or a part of some. `None` if it has no escape.
    pub fn unescaping(original: &'a str) -> Option<Self> {
        let has_escapes = original.match_indices('\\').any(|(at, _)| json::escape(&original[at..]).is_some());
        has_escapes.then(|| Self::read(original, true))
    }

    fn read(original: &'a str, has_escapes: bool) -> Self {
        if original.is_ascii() && !has_escapes {
            return Self { original, text: original.into(), shifts: Vec::new() };
        }
        let (mut text, mut shifts, mut at) = (String::with_capacity(original.len()), Vec::new(), 0);
        while let Some(first) = original[at..].chars().next() {
            let escape = (has_escapes && first == '\\').then(|| json::escape(&original[at..])).flatten();
            let (is_escape, (letter, len)) = (escape.is_some(), escape.unwrap_or((first, first.len_utf8())));
            at += len;
            text.extend(plain(letter));
            shifts.extend((is_escape || plain(letter) != Some(letter)).then_some([text.len(), at]));
        }
        Self { original, text: text.into(), shifts }
    }

    /// A character that was left out goes with the one before it, as an accent does.
    pub fn in_original(&self, mut spans: Vec<Span>) -> Vec<Span> {
        for at in spans.iter_mut().flat_map(|span| [&mut span.bytes.start, &mut span.bytes.end]) {
            let [here, there] =
                self.shifts[..self.shifts.partition_point(|own| own[0] <= *at)].last().unwrap_or(&[0; 2]);
            *at += there - here;
        }
        Json::of(self.original, &spans).map(|json| json.confine(self.original, &spans)).unwrap_or(spans)
    }
}
