//! A bounded, even sample of a file's texts.

use hone_curate::{Language, pii};
use hone_io::rows::{Example, FieldNames, PlainText, Row};

use super::{FEWEST_ROWS, Settings};
use crate::{Data, Error, Evaluation, Result};

/// More than any usual embedder reads.
const KEPT_BYTES: usize = 8 << 10;
const INPUTS: [&str; 6] = ["text", "prompt", "question", "query", "instruction", "input"];

/// A text, without the personal data that patterns find.
#[derive(Clone)]
pub struct Observation {
    /// A row's line, or a request's id.
    pub place: String,
    /// Its start.
    pub text: String,
    pub(super) characters: usize,
    pub(super) language: Option<Language>,
}

/// Higher is better.
#[derive(Clone, serde::Serialize)]
pub struct Scored {
    pub place: String,
    /// The start of what was asked, without personal data.
    pub text: String,
    pub value: f64,
}

impl Observation {
    pub fn of(place: &str, text: &str) -> Self {
        // Far enough past the cut that data which it would halve is found.
        let (start, rest) = text.split_at(text.floor_char_boundary(KEPT_BYTES + 1000));
        let mut text = pii::masked(start, &pii::find_patterns(start));
        let characters = text.chars().count() + rest.chars().count();
        text.truncate(text.floor_char_boundary(KEPT_BYTES));
        Self { place: place.into(), characters, language: Language::of(&text), text }
    }

    pub(super) fn scored(&self, value: f64) -> Scored {
        Scored { place: self.place.clone(), text: hone_report::preview(&self.text), value }
    }
}

/// Each of `rows` has had the same chance to be kept.
#[derive(Clone)]
pub(super) struct Reservoir<T> {
    pub kept: Vec<T>,
    pub rows: usize,
}

impl<T> Default for Reservoir<T> {
    fn default() -> Self {
        Self { kept: Vec::new(), rows: 0 }
    }
}

impl<T> Reservoir<T> {
    pub(super) fn offer(&mut self, most: usize, rng: &mut fastrand::Rng, make: impl FnOnce() -> T) {
        self.rows += 1;
        if self.rows <= most {
            self.kept.push(make());
        } else if let Some(slot) = self.kept.get_mut(rng.usize(..self.rows)) {
            *slot = make();
        }
    }
}

#[derive(Clone, Default)]
pub(super) struct Sample {
    pub texts: Reservoir<Observation>,
    /// Drawn apart, since few rows may have one.
    pub scores: Reservoir<Scored>,
}

/// What was asked: of a conversation, the user's last message.
fn input_of(row: &Row, field: Option<&str>) -> Result<String, String> {
    let asked = || {
        let Ok(Example::Exchange { prompt, .. }) = row.example(&FieldNames::default()) else { return None };
        Some(prompt.iter().rfind(|own| own["role"] == "user")?["content"].as_str()?.to_owned())
    };
    let text = match field.or_else(|| row.first_of(&INPUTS)) {
        Some(name) => row.text_for(name, "--text-field").or_else(|why| asked().filter(|_| field.is_none()).ok_or(why)),
        None => asked().map_or_else(|| row.text_for("text", "--text-field"), Ok),
    }?;
    let text = text.trim().replace("\r\n", "\n");
    if text.is_empty() { Err(Example::EMPTY.into()) } else { Ok(text) }
}

/// Most requests get no feedback.
fn score_of(row: &Row, field: &str) -> Result<Option<f64>, String> {
    match row.get(field).filter(|value| !value.is_null() && value != "") {
        Some(value) => match hone_io::rows::text_of(&value).map(|own| own.trim().to_lowercase()).as_deref() {
            Some("true") => Ok(Some(1.0)),
            Some("false") => Ok(Some(0.0)),
            _ => row.number(field).map(Some),
        },
        None => Ok(None),
    }
}

impl Sample {
    pub(super) fn read(data: &Data, settings: &Settings, seed: u64, record: &mut Evaluation) -> Result<Self> {
        let names = FieldNames { text: settings.text_field.clone(), ..FieldNames::default() };
        let mut options = names.read_options(PlainText::Lines, false);
        options.wanted.extend(settings.score_field.iter().cloned().chain(INPUTS.map(str::to_owned)));
        let parse = |row: &Row| {
            let score = settings.score_field.as_deref().map(|field| score_of(row, field)).transpose()?;
            Ok((input_of(row, settings.text_field.as_deref())?, score.flatten()))
        };
        let (mut this, mut rngs) = (Self::default(), [seed; 2].map(fastrand::Rng::with_seed));
        data.read(options, record, parse, |origin, (text, score)| {
            let observe = || Observation::of(&origin.place, &text);
            this.texts.offer(settings.most_rows, &mut rngs[0], observe);
            score
                .into_iter()
                .for_each(|own| this.scores.offer(settings.most_rows, &mut rngs[1], || observe().scored(own)));
            Ok(())
        })?;
        let scores = settings.score_field.iter().map(|field| (this.scores.rows, format!("rows with {field:?}")));
        match [(this.texts.rows, "texts".into())].into_iter().chain(scores).find(|own| own.0 < FEWEST_ROWS) {
            Some((count, what)) => Err(Error::Invalid(format!(
                "{} has {count} {what}, and drift needs {FEWEST_ROWS}",
                data.path.display()
            ))),
            None => Ok(this),
        }
    }
}
