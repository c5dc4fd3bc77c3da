//! Masks, replaces or marks the personal data in rows.

use hone_engine::Resources;
use hone_io::rows::{FieldNames, PlainText, Record, Row, Spoilt};
use hone_models::Checkpoint;
use serde::Serialize;
use serde_json::{Value, json};

use crate::job::{Entry, Input, Job, Spool, Terms, counted};
use crate::pii::{self, Detector, Span};
use crate::{Destination, Error, Findings, Result, Source, curate, models, texts};

const SPANS: &str = "pii";
const LEAST_SCORE: f32 = 0.5;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Treatment {
    #[default]
    Mask,
    Substitute,
    /// The text stays, and the row gets a list of what is in it.
    Spans,
}

#[derive(Default)]
pub struct Redaction {
    pub source: Source,
    pub destination: Destination,
    /// Empty for the usual fields of texts and conversations.
    pub fields: Vec<String>,
    pub takes_all_fields: bool,
    pub treatment: Treatment,
    /// Makes substitutes that nobody else can work out.
    pub key: Option<String>,
    /// Empty for all.
    pub types: Vec<String>,
    /// Finds names.
    pub model: Option<Checkpoint>,
    pub least_score: Option<f32>,
}

/// A row with the fields to treat, and the texts in those.
struct Opened {
    record: Record,
    fields: Vec<String>,
    texts: Vec<String>,
    /// For each text, the type that its field's name gives it.
    named_types: Vec<Option<&'static str>>,
}

/// Dates and links are what some fields are for.
fn has_telling_pattern(text: &str) -> bool {
    pii::find_patterns(text).iter().any(|span| !["DATE", "URL"].contains(&&span.kind[..]))
}

impl Redaction {
    fn named(&self) -> Vec<&String> {
        let FieldNames { text, prompt, response } = &self.source.fields;
        self.fields.iter().chain([text, prompt, response].into_iter().flatten()).collect()
    }

    fn fields_of(&self, row: &Row) -> Result<Vec<String>, String> {
        let is_usual = |key: &&String| {
            self.takes_all_fields || FieldNames::usual().iter().any(|own| hone_io::rows::same_name(own, key))
        };
        let mut fields: Vec<_> = match self.named() {
            named if named.is_empty() => row.fields.keys().filter(is_usual).cloned().collect(),
            named => named.into_iter().filter(|name| row.get(name).is_some()).cloned().collect(),
        };
        fields.sort();
        fields.dedup();
        match () {
            () if fields.is_empty() => {
                Err(format!("has no text to redact; name one of these with --text-field or --fields: {}", row.names()))
            }
            () if self.treatment == Treatment::Spans && row.fields.contains_key(SPANS) => {
                Err(format!("has a field {SPANS:?} already"))
            }
            () => Ok(fields),
        }
    }

    /// What is left out has not been redacted, so none of it goes to the side file.
    fn open(&self, row: Result<Record, Spoilt>) -> Result<Opened, Box<Entry>> {
        let left_out = |reason: &str, detail: &str| Entry {
            reason: reason.into(),
            json: format!(r#""detail":{}"#, json!(detail)),
            ..Entry::default()
        };
        let mut record = row
            .map_err(|own| left_out(if own.is_too_large() { "too_large" } else { "malformed" }, "it cannot be read"))?;
        let fields = self.fields_of(record.row()).map_err(|problem| left_out("malformed", &format!("it {problem}")))?;
        let (mut texts, mut named_types) = (Vec::new(), Vec::new());
        for name in &fields {
            texts::edit(&mut record, name, |path, text| {
                named_types.push(pii::type_of_field(path, text));
                texts.push(text.to_owned());
                None
            });
        }
        Ok(Opened { record, fields, texts, named_types })
    }

    fn treat(&self, row: Opened, mut found: Vec<Vec<Span>>, unwanted: &[&str]) -> Entry {
        let Opened { mut record, fields, texts, named_types } = row;
        for ((spans, text), kind) in found.iter_mut().zip(texts).zip(named_types) {
            if let Some(kind) = kind.filter(|kind| !unwanted.contains(kind)) {
                let start = text.len() - text.trim_start().len();
                *spans = vec![Span { kind: kind.into(), bytes: start..text.trim_end().len() }];
            }
        }
        let mut marks: Vec<_> = found.iter().flatten().map(|span| format!("type {}", span.kind)).collect();
        marks.extend((!marks.is_empty()).then(|| "rows".into()));
        let is_treated = |key: &String| {
            fields
                .iter()
                .any(|name| record.key(name).or(record.key(name.split('.').next().unwrap_or(name))) == Some(key))
        };
        let has_any = |key: &str, value: &Value| match hone_io::rows::text_of(value) {
            Some(text) => pii::type_of_field(key, &text).is_some() || (value.is_string() && has_telling_pattern(&text)),
            None => has_telling_pattern(&value.to_string()),
        };
        marks.extend(
            record
                .row()
                .fields
                .iter()
                .filter(|(key, value)| !is_treated(key) && has_any(key, value))
                .map(|(key, _)| format!("field {key:.80}")),
        );
        let (is_single, mut found, mut listed) = (found.len() == 1, found.into_iter(), Vec::new());
        for name in &fields {
            texts::edit(&mut record, name, |path, text| {
                let spans = found.next().filter(|spans| !spans.is_empty())?;
                match self.treatment {
                    Treatment::Mask => Some(pii::masked(text, &spans)),
                    Treatment::Substitute => Some(pii::replaced(text, &spans, |kind, value| {
                        pii::substitute(kind, value, self.key.as_deref().unwrap_or_default())
                    })),
                    Treatment::Spans => {
                        listed.extend(in_code_points(text, spans, Some(path).filter(|_| !is_single)));
                        None
                    }
                }
            });
        }
        if self.treatment == Treatment::Spans {
            record.set(SPANS, listed.into());
        }
        Entry { marks, ..Entry::kept(record) }
    }
}

fn in_code_points(text: &str, spans: Vec<Span>, field: Option<&str>) -> impl Iterator<Item = Value> {
    let (mut byte, mut point) = (0, 0);
    spans.into_iter().map(move |Span { kind, bytes }| {
        let [start, end] = [bytes.start, bytes.end].map(|to| {
            point += text[std::mem::replace(&mut byte, to)..to].chars().count();
            point
        });
        let mut span = json!({"start": start, "end": end, "type": kind});
        field.into_iter().for_each(|field| span["field"] = field.into());
        span
    })
}

pub fn redact(redaction: &Redaction, resources: Resources<'_>) -> Result<Findings> {
    let Redaction { source, destination, treatment, model, .. } = redaction;
    let mut input = Input::open(source, PlainText::Document, &redaction.named())?;
    input.sample(|row| redaction.fields_of(row))?;
    input.sample(|row| match row.separator.is_some() && row.fields.keys().any(|name| has_telling_pattern(name)) {
        true => {
            Err("stands under a header with personal data; if that is a row too, add a line of names above it".into())
        }
        false => Ok(()),
    })?;
    // A mistyped name among several would leave its field as it is.
    redaction.named().into_iter().try_for_each(|name| input.sample(|row| row.require(name).map(drop)).map(drop))?;
    let (output, kind) = destination.claim(&input, &[])?;
    if kind.is_text() && *treatment == Treatment::Spans {
        return Err(Error::Usage("a text file has no room for --spans; use .jsonl".into()));
    }
    let least_score = redaction.least_score.unwrap_or(LEAST_SCORE);
    let detector = model
        .as_ref()
        .map_or_else(|| Ok(Detector::default()), |model| Detector::with_model(model, least_score, resources));
    let mut detector = detector?.only(&redaction.types)?;
    let unwanted = Vec::from_iter(pii::field_types().filter(|kind| !detector.wants(kind)));
    let settings = json!({
        "treatment": treatment, "types": detector.types(), "fields": redaction.fields, "all_fields": redaction.takes_all_fields,
        "min_score": model.as_ref().map(|_| least_score.to_string().parse::<f64>().ok()),
    });
    let secret = redaction.key.as_deref().unwrap_or_default();
    let job = Job::start(
        Some(&input),
        Terms { models: model.iter().collect(), secret, ..Terms::new("data redact", settings) },
        &output,
        resources,
    )?;
    let batch_rows = if model.is_some() { models::BATCH_ROWS } else { curate::BATCH_ROWS };
    let spool = Spool::fill(&job, &mut input, [batch_rows, 0], |batch| {
        let rows = job.map(batch, |row| redaction.open(row.parse()));
        let texts = Vec::from_iter(rows.iter().flatten().flat_map(|row| &row.texts).map(String::as_str));
        let mut found = detector.find(&texts, resources.host.pool())?.into_iter();
        let paired =
            rows.into_iter().map(|row| row.map(|row| (Vec::from_iter(found.by_ref().take(row.texts.len())), row)));
        Ok(job
            .map(paired, |row| row.map_or_else(|entry| *entry, |(found, row)| redaction.treat(row, found, &unwanted))))
    })?;
    let mut findings =
        destination.write(&job, &spool, (&output, kind), format!("Personal data in {}", input.name()), |_| None)?;
    let (types, rows, others) = (spool.marks.under("type "), spool.marks.get("rows"), spool.marks.under("field "));
    findings.facts(json!({"rows_with_personal_data": rows, "found": types, "untreated_fields": others}));
    let done = match treatment {
        Treatment::Mask => "masked",
        Treatment::Substitute => "replaced",
        Treatment::Spans => "listed under \"pii\", and left in the text",
    };
    findings.sheet.sentence(format!("{} in {}: {done}.", counted(types.total(), "find"), counted(rows, "row")));
    if rows > 0 {
        findings.counts("Type", types.largest_first(), types.total());
    }
    findings.note(match model {
        Some(_) => "No detector finds everything, so read a sample before you share this.",
        None => "Only patterns were used, so texts were not searched for names of people, places and organizations.",
    });
    for (field, count) in others.largest_first().into_iter().take(5) {
        findings.note(format!(
            "The field {field:?} was left alone, and has personal data in {}; see --fields and --all-fields.",
            counted(count, "row")
        ));
    }
    if *treatment == Treatment::Substitute && redaction.key.is_none() {
        findings.note("Without --key, anybody can test a guess at what a substitute stands for.");
    }
    job.publish(&output, findings, true)
}
