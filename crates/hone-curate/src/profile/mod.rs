//! What a set of rows is like: its lengths, words, labels and faults.

mod census;
mod map;
mod spread;

use std::path::Path;

use hone_engine::{Resources, TextReader};
use hone_io::rows::{Example, PlainText, Row, Unparsed};
use hone_models::{Checkpoint, Task};
use hone_report::Output;
use serde::{Deserialize, Serialize};
use serde_json::json;

use self::census::Census;
use crate::curate::{BATCH_ROWS, content_of};
use crate::duplicates::{Groups, Printer};
use crate::job::{Entry, Input, Job, Spool, Terms};
use crate::models::count_tokens;
use crate::texts::Content;
use crate::{Error, Findings, Language, MinHash, Result, Source, pii, repair};

const LABELS: [&str; 6] = ["label", "category", "class", "intent", "sentiment", "target"];

#[derive(Default)]
pub struct Profiling {
    pub source: Source,
    /// Counts tokens.
    pub model: Option<Checkpoint>,
    pub max_tokens: Option<usize>,
    pub label_field: Option<String>,
    pub embedder: Option<Checkpoint>,
    pub map_rows: usize,
    pub seed: u64,
}

/// What is kept of a row for the second pass.
#[derive(Serialize, Deserialize)]
struct Seen {
    text: String,
    /// The text without its personal data, if it has any.
    public: Option<String>,
    tokens: Option<usize>,
    label: Option<String>,
}

/// As the model would read it: with its marks, and a conversation in its template.
fn tokens_of(model: &Checkpoint, example: Example) -> Result<usize, hone_models::Error> {
    let codec = &model.codec;
    let marks = match model.task == Task::Generate {
        true => codec.encode_prompt("", model.context)?.len(),
        false => codec.encode_whole("", None, model.context, true)?.ids.len(),
    };
    Ok(marks + count_tokens(&codec.text_of(example)?, |run| codec.tokenizer.encode(run).map(|ids| ids.len()))?)
}

impl Profiling {
    fn examine(&self, row: &Row, label_field: Option<&str>, printer: &Printer) -> Result<Entry, String> {
        let example = row.whole_example(&self.source.fields)?;
        let tokens = self.model.as_ref().map(|model| tokens_of(model, example.clone()));
        let (tokens, content) =
            (tokens.transpose().map_err(|error| format!("cannot be tokenized: {error}"))?, Content::of(example));
        if content.is_blank() {
            return Err(Example::EMPTY.into());
        }
        let found = [&content.text, &content.system].map(|text| pii::find_patterns(text));
        let public = (!found[0].is_empty()).then(|| pii::replaced(&content.text, &found[0], |_, _| " ".into()));
        let mut marks = Vec::from_iter(found.iter().flatten().map(|own| format!("type {}", own.kind)));
        marks.sort();
        marks.dedup();
        let faults = [
            ("personal", !marks.is_empty()),
            ("misencoded", repair::is_misencoded(&content.text)),
            ("chat", content.is_chat()),
        ];
        marks.extend(faults.into_iter().filter(|own| own.1).map(|own| own.0.into()));
        marks.push(format!("language {}", Language::of(&content.text).map_or("unclear", Language::name)));
        let (print, label) =
            (printer.print(&content, None), label_field.map(|name| row.label(name).unwrap_or_default()));
        Ok(Entry {
            print,
            marks,
            json: json!(Seen { text: content.text, public, tokens, label }).to_string(),
            ..Entry::default()
        })
    }

    fn entry(&self, row: Unparsed, label_field: Option<&str>, printer: &Printer) -> Entry {
        let entry = row
            .parse()
            .map_err(|spoilt| spoilt.problem)
            .and_then(|record| self.examine(record.row(), label_field, printer));
        entry.unwrap_or_else(|problem| {
            let reason = if problem == Example::EMPTY { "empty" } else { "malformed" };
            Entry {
                reason: reason.into(),
                json: json!(pii::masked(&problem, &pii::find_patterns(&problem))).to_string(),
                ..Entry::default()
            }
        })
    }
}

/// The work is kept beside `near`.
pub fn profile(profiling: &Profiling, near: &Path, resources: Resources<'_>) -> Result<Findings> {
    let Profiling { source, model, embedder, seed, .. } = profiling;
    let mut input = Input::open(source, PlainText::Lines, &Vec::from_iter(&profiling.label_field))?;
    input.sample(|row| content_of(row, source))?;
    let has = |name: &str| input.sample(|row| row.label(name));
    profiling.label_field.iter().try_for_each(|name| has(name).map(drop))?;
    let label_field = profiling.label_field.as_deref().or_else(|| LABELS.into_iter().find(|name| has(name).is_ok()));
    let most_tokens = model.as_ref().map(|model| {
        profiling.max_tokens.unwrap_or_else(|| match model.task {
            Task::Generate => model.context,
            _ => TextReader::of(model).most_tokens,
        })
    });
    let settings = json!({"max_length": most_tokens, "label_field": label_field, "map_rows": embedder.as_ref().map(|_| profiling.map_rows)});
    let terms =
        Terms { seed: *seed, models: model.iter().chain(embedder).collect(), ..Terms::new("data profile", settings) };
    let (job, printer) = (
        Job::start(Some(&input), terms, &Output::file(near, &[], true)?, resources)?,
        Printer::new(true, Some(MinHash::default()), 0),
    );
    let spool = Spool::fill(&job, &mut input, [BATCH_ROWS, printer.bytes()], |batch| {
        Ok(job.map(batch, |row| profiling.entry(row, label_field, &printer)))
    })?;
    let (mut groups, mut census) = (
        Groups::find(&job, &spool, &printer)?,
        Census::new(embedder.as_ref().map_or(0, |_| profiling.map_rows), *seed),
    );
    spool.each("Counting", |row| {
        census.add(&spool, &row, &mut groups).map_err(|error| Error::Invalid(error.to_string()))
    })?;
    let mut findings = job.findings(format!("A profile of {}", input.name()));
    census.describe(&spool, most_tokens, label_field, &mut findings);
    embedder.iter().try_for_each(|model| map::add_map(&mut findings, &census.sampled, model, *seed, resources))?;
    findings.report.provenance.seconds = job.findings(String::new()).report.provenance.seconds;
    job.work.discard();
    Ok(findings)
}
