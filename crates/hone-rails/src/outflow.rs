//! Holds a reply's text back until the output rails have seen it, with what follows it.

use serde::de::IgnoredAny;
use serde_json::Value;

use crate::checks::{Kind, Rail, Text};
use crate::folder::Keys;
use crate::{Result, Stage, Stop, Turn};

const KINDS: [Kind; 3] = [Kind::Mask, Kind::Pattern, Kind::Judgement];
/// The longest personal data that has blanks in it, such as an address, is shorter than this many words.
const FEWEST_HELD: usize = 16;
/// A reply that still reads as JSON after so many bytes is not parsed again until it ends.
const JSON_TOLD_WITHIN: usize = 1000;

/// In words.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pace {
    /// How many more there must be for another check.
    chunk: usize,
    /// How many at the end are held back, and how many that have gone are read again.
    context: usize,
}

impl Pace {
    /// Without being asked to, only masks let a reply go in parts, since any other rail may block it at its end.
    pub(crate) fn read(mut keys: Keys, rails: &[&Rail]) -> Result<Option<Self>> {
        keys.only("stream_first", false)?;
        let (is_enabled, only_masks) = (keys.flag("enabled")?, rails.iter().all(|rail| rail.kind == Kind::Mask));
        let [chunk, context] = if only_masks { [8, FEWEST_HELD] } else { [200, 50] };
        let (chunk, context) =
            (keys.count("chunk_size")?.unwrap_or(chunk), keys.count("context_size")?.unwrap_or(context));
        if let Some(rail) = rails.iter().find(|rail| is_enabled == Some(true) && !KINDS.contains(&rail.kind)) {
            return Err(
                keys.wrong("enabled", format!("cannot be true beside `{}`, which needs the whole reply", rail.name))
            );
        }
        keys.finish()?;
        Ok(is_enabled.unwrap_or(only_masks).then_some(Self { chunk: chunk.max(1), context: context.max(FEWEST_HELD) }))
    }
}

#[derive(Default)]
pub struct Outflow {
    /// What has gone, as it went, and then what is held.
    text: String,
    gone: usize,
    /// Since the last check.
    new_words: usize,
}

/// Where the last `count` words of `text` start, with the blank before them.
fn last_words(text: &str, count: usize) -> usize {
    (0..count).fold(text, |rest, _| rest.trim_end_matches(|own: char| !own.is_whitespace()).trim_end()).len()
}

impl Outflow {
    /// Takes more of the reply, and gives what may now go.
    pub fn push(&mut self, more: &str, turn: &Turn<'_>) -> Result<String, Stop> {
        if !turn.rails.checks(Stage::Output) {
            return Ok(more.to_owned());
        }
        self.text += more;
        self.new_words += more.matches(char::is_whitespace).count();
        // JSON stays JSON only if it is masked whole.
        let may_parse = || serde_json::from_str::<IgnoredAny>(&self.text).err().is_none_or(|error| error.is_eof());
        let is_json = || {
            let is_short = self.text.len() <= JSON_TOLD_WITHIN;
            self.gone == 0 && self.text.trim_start().starts_with(['{', '[']) && (!is_short || may_parse())
        };
        match turn.rails.pace.filter(|pace| self.new_words >= pace.chunk && !is_json()) {
            Some(pace) => self.release(last_words(&self.text, pace.context + 1), turn),
            None => Ok(String::new()),
        }
    }

    /// Takes the last of the reply, and gives all that has not gone.
    pub fn finish(&mut self, last: &str, turn: &Turn<'_>) -> Result<String, Stop> {
        self.text += last;
        let parsed = serde_json::from_str::<Value>(&self.text).ok().filter(|own| own.is_object() || own.is_array());
        let Some(parsed) = parsed.filter(|_| self.gone == 0 && turn.rails.checks(Stage::Output)) else {
            return self.release(self.text.len(), turn);
        };
        // Escapes would hide its texts from the rails, and a mask could break one.
        let mut screened = Value::from([parsed.clone()]);
        turn.screen(Stage::Output, &mut screened)?;
        let written = screened[0].to_string();
        // The value of a key that comes twice was never screened.
        let is_same = screened[0] == parsed && written.matches(':').count() == self.text.matches(':').count();
        Ok(if is_same { std::mem::take(&mut self.text) } else { written })
    }

    fn release(&mut self, mut end: usize, turn: &Turn<'_>) -> Result<String, Stop> {
        if end <= self.gone {
            return Ok(String::new());
        }
        let from = last_words(&self.text[..self.gone], turn.rails.pace.map_or(0, |pace| pace.context));
        let masks = turn.run(Stage::Output, &KINDS, Text { whole: &self.text, from }, end == self.text.len())?;
        if let Some(cut) = masks.spans.iter().find(|span| span.bytes.start < end && end < span.bytes.end) {
            end = cut.bytes.start.max(self.gone);
        }
        let going = masks.apply(&self.text, self.gone..end);
        self.text.replace_range(self.gone..end, &going);
        (self.gone, self.new_words) = (self.gone + going.len(), 0);
        Ok(going)
    }
}
