//! Windows spread evenly over a user's data.

use std::path::Path;

use hone_engine::Window;
use hone_io::Sha256;
use hone_io::rows::{FieldNames, PlainText, Row, Rows};
use hone_models::Checkpoint;
use hone_report::FileRecord;

use super::{Text, TextOptions, WINDOW_TOKENS, spread};
use crate::Result;

const MAX_FILE_BYTES: u64 = 1_000_000_000;
/// A text is tokenized in runs of this size, and a long one only in as many runs as it gives windows.
const RUN_BYTES: usize = 32 * WINDOW_TOKENS;
const MIN_TOKENS: usize = 16;

pub(super) struct TextFile<'a> {
    path: &'a Path,
    text: String,
    /// Of the decoded text, so that a pipe can be recorded too.
    pub record: FileRecord,
    pub notes: Vec<String>,
}

#[derive(Clone)]
pub(super) struct Part<'a> {
    path: &'a Path,
    text: &'a str,
    origin: String,
}

impl<'a> TextFile<'a> {
    pub(super) fn read(path: &'a Path, model: &Checkpoint, settings: &TextOptions) -> Result<Self> {
        let mut rows = Rows::open(path, settings.fields.read_options(PlainText::Document, settings.skips_bad_rows))?;
        let (mut text, mut notes, name) = (String::new(), Vec::new(), FileRecord::name_of(path));
        let parse = |row: &Row| {
            model
                .codec
                .text_of(row.example(&settings.fields)?)
                .map_err(|error| format!("cannot be put to the model: {error}"))
        };
        loop {
            match rows.next_as(parse) {
                Ok(Some(next)) if text.is_empty() => text = next,
                Ok(Some(next)) => text.extend(["\n\n", &next]),
                Ok(None) => break,
                // Rows of no known shape may be just what the model is going to see.
                Err(hone_io::Error::BadRow { problem, .. })
                    if text.is_empty() && settings.fields == FieldNames::default() && path.is_file() =>
                {
                    text = hone_io::read_text(path, MAX_FILE_BYTES)
                        .map_err(|_| hone_io::Error::content(path, &problem))?;
                    notes.push(format!("{name} was read as plain text, with its keys, quotes and escapes: {problem}."));
                    break;
                }
                Err(error) => return Err(error.into()),
            }
            if text.len() as u64 > MAX_FILE_BYTES {
                let limit = hone_io::bytes_text(MAX_FILE_BYTES);
                return Err(hone_io::Error::content(path, format!("its text is over the limit of {limit}")).into());
            }
        }
        notes.extend((rows.skipped() > 0).then(|| format!("{} bad rows of {name} were skipped.", rows.skipped())));
        let record = FileRecord { name, bytes: text.len() as u64, sha256: Sha256::of(text.as_bytes()) };
        Ok(Self { path, text, record, notes })
    }

    pub(super) fn whole(&self) -> Part<'_> {
        Part { path: self.path, text: self.text.trim_end(), origin: self.record.name.clone() }
    }

    /// The part to calibrate on, and the part to measure on.
    pub(super) fn split(&self) -> [Part<'_>; 2] {
        let text = self.text.trim_end();
        let (start, end) = text.split_at(cut_near(text, text.len() / 10 * 9));
        let part = |text, which| Part { path: self.path, text, origin: format!("the {which} of {}", self.record.name) };
        [part(start, "first nine tenths"), part(end, "last tenth")]
    }
}

/// The start of the last word that begins by `at`, if there is one close by.
fn cut_near(text: &str, at: usize) -> usize {
    let at = text.floor_char_boundary(at);
    let from = text.floor_char_boundary(at.saturating_sub(64));
    text[from..at].rfind([' ', '\n']).map_or(at, |space| from + space)
}

impl Part<'_> {
    /// Up to `tokens` tokens, in `least_windows` or more. The second half of each is scored.
    pub(super) fn windows(self, model: &Checkpoint, tokens: usize, least_windows: usize) -> Result<Text> {
        let count = tokens.div_ceil(WINDOW_TOKENS.min(model.context).max(4));
        let (mut runs, mut rest) = (Vec::new(), self.text);
        while !rest.is_empty() {
            let (run, after) =
                rest.split_at(if rest.len() > RUN_BYTES { cut_near(rest, RUN_BYTES) } else { rest.len() });
            runs.push(run);
            rest = after;
        }
        let runs = spread(&runs, count).map(|run| model.codec.tokenizer.encode(run));
        let all = runs.collect::<Result<Vec<_>, _>>()?.concat();
        if all.len() < MIN_TOKENS {
            let problem =
                format!("it is too short: {} has {} tokens, and {MIN_TOKENS} are needed", self.origin, all.len());
            return Err(hone_io::Error::content(self.path, problem).into());
        }
        let leading = model.codec.leading_token.as_slice();
        let len = (tokens / count - leading.len()).min(all.len() / least_windows);
        let bodies: Vec<_> = all.chunks(len).filter(|body| body.len() > len / 2).collect();
        let windows = spread(&bodies, count).map(|body| {
            let tokens = [leading, body].concat();
            Window { scored_from: tokens.len() / 2, tokens }
        });
        Ok(Text { windows: windows.collect(), origin: self.origin })
    }
}
