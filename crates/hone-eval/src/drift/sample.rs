//! A bounded, even sample of a file's texts.

use hone_curate::{Language, pii};
use hone_engine::{Resources, TextModel};
use hone_io::rows::{Example, FieldNames, PlainText, Row};

use super::{FEWEST_ROWS, Settings};
use crate::{Data, Error, Evaluation, Result};

/// More than any usual embedder reads.
const KEPT_BYTES: usize = 8 << 10;
const TEXTS_AT_ONCE: usize = 256;
const INPUTS: [&str; 6] = ["text", "prompt", "question", "query", "instruction", "input"];

pub(super) struct Observation {
    pub place: String,
    /// Its start.
    text: String,
    pub characters: usize,
    pub language: Option<Language>,
    pub score: Option<f64>,
}

impl Observation {
    pub(super) fn shown(&self) -> String {
        pii::preview(&self.text)
    }
}

pub(super) struct Sample {
    pub kept: Vec<Observation>,
    pub rows: usize,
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
        let (mut this, mut rng) = (Self { kept: Vec::new(), rows: 0 }, fastrand::Rng::with_seed(seed));
        data.read(options, record, parse, |origin, (text, score)| {
            this.rows += 1;
            let slot = if this.rows <= settings.most_rows { this.rows - 1 } else { rng.usize(..this.rows) };
            if slot < settings.most_rows {
                let (characters, language) = (text.chars().count(), Language::of(&text));
                let text = text[..text.floor_char_boundary(KEPT_BYTES)].to_owned();
                this.kept.push(Observation { place: origin.place, text, characters, language, score });
                if slot + 1 < this.kept.len() {
                    this.kept.swap_remove(slot);
                }
            }
            Ok(())
        })?;
        let (path, scored) = (data.path.display(), this.kept.iter().filter(|own| own.score.is_some()).count());
        if this.rows < FEWEST_ROWS {
            return Err(Error::Invalid(format!("{path} has {} texts, and drift needs {FEWEST_ROWS}", this.rows)));
        }
        match settings.score_field.as_ref().filter(|_| scored < FEWEST_ROWS) {
            Some(field) => Err(Error::Invalid(format!(
                "{scored} of the {} rows sampled from {path} have {field:?}, and drift needs {FEWEST_ROWS}",
                this.kept.len()
            ))),
            None => Ok(this),
        }
    }
}

/// One after another.
pub(super) fn embed(all: &[Observation], model: &TextModel, resources: Resources<'_>) -> Result<Vec<f32>> {
    let mut vectors = Vec::new();
    resources.progress.begin("Embedding", all.len() as u64);
    for part in all.chunks(TEXTS_AT_ONCE) {
        vectors.extend(model.embed(&Vec::from_iter(part.iter().map(|own| &own.text[..])), &["query"])?.concat());
        resources.progress.advance(part.len() as u64);
    }
    resources.progress.end();
    Ok(vectors)
}
