//! Gives a domain's terms tokens of their own, and measures what the model makes of that before any tuning.

use std::path::{Path, PathBuf};

use hone_engine::{Resources, cosine};
use hone_io::rows::{PlainText, ReadOptions, Rows};
use hone_io::{IoContext, bytes_text};
use hone_models::{Checkpoint, NewTerms, Task};
use hone_report::{Output, Unit};
use serde_json::json;

use super::corpus::Corpus;
use crate::curate::content_of;
use crate::job::{Input, Job, Terms};
use crate::models::{Predictor, Reader};
use crate::words::Map;
use crate::{Error, Findings, Result, Source};

const MAX_TERMS: usize = 100_000;
const LONGEST_TERM: usize = 100;
/// A shorter word is part of too many others.
const SHORTEST_CHOSEN: usize = 5;
const MEASURED_BYTES: usize = 16_000;
const MOST_NAMED: usize = 10;

#[derive(Default)]
pub struct Extension {
    /// A term on each line or row.
    pub terms: Option<PathBuf>,
    /// The domain's text: to measure on, and without `terms` to choose `count` from.
    pub data: Option<Source>,
    pub count: usize,
    pub output: PathBuf,
    pub overwrites: bool,
}

fn read_terms(path: &Path) -> Result<Vec<String>> {
    let options =
        ReadOptions { wanted: vec!["term".into(), "text".into()], plain: PlainText::Lines, skips_bad_rows: false };
    let terms = Rows::open(path, options)?.collect(|row| {
        match row.text(row.first_of(&["term", "text"]).unwrap_or("term"))?.trim() {
            term if (1..=LONGEST_TERM).contains(&term.chars().count()) => Ok(term.to_owned()),
            _ => Err(format!("has no term of 1 to {LONGEST_TERM} characters")),
        }
    })?;
    if terms.len() > MAX_TERMS {
        Err(hone_io::Error::content(path, format!("it has over {MAX_TERMS} terms")).into())
    } else {
        Ok(terms)
    }
}

/// The words that would save the most tokens.
fn choose_terms(model: &Checkpoint, passages: &[String], count: usize) -> Result<Vec<String>> {
    let (mut counts, mut savings) = (Map::<&str, usize>::default(), Vec::new());
    let words = passages.iter().flat_map(|own| own.split(|letter: char| !letter.is_alphabetic()));
    words
        .filter(|word| (SHORTEST_CHOSEN..=LONGEST_TERM).contains(&word.len()))
        .for_each(|word| *counts.entry(word).or_default() += 1);
    for (word, count) in counts.into_iter().filter(|own| own.1 > 1) {
        savings.push((
            std::cmp::Reverse(count * model.codec.tokenizer.encode(&format!(" {word}"))?.len().saturating_sub(1)),
            word,
        ));
    }
    savings.sort_unstable();
    Ok(savings.into_iter().take(count).filter(|own| own.0.0 > 0).map(|own| own.1.into()).collect())
}

/// Perplexity by token cannot be compared between vocabularies, so a decoder is measured by byte.
fn measure(models: [&Checkpoint; 2], texts: &[&str], findings: &mut Findings, resources: Resources<'_>) -> Result<()> {
    if models[0].require_decoder("").is_ok() {
        let bits = |model| {
            let all = Predictor::load(model, resources)?.read(texts)?;
            Ok::<_, Error>(
                all.iter().map(|own| own.nats).sum::<f64>()
                    / std::f64::consts::LN_2
                    / all.iter().map(|own| own.bytes).sum::<usize>() as f64,
            )
        };
        findings.metric(
            "bits_per_byte",
            "Bits for each byte (less is better)",
            Unit::Number,
            Some(bits(models[0])?),
            bits(models[1])?,
        );
    } else if models[0].task != Task::ClassifyTokens {
        let (before, after) =
            (Reader::load(models[0], resources)?.read(texts)?, Reader::load(models[1], resources)?.read(texts)?);
        let mean = before.iter().zip(&after).map(|(a, b)| f64::from(cosine(a, b))).sum::<f64>() / texts.len() as f64;
        findings.metric("cosine", "Cosine with the original's output", Unit::Number, Some(1.0), mean);
    }
    Ok(())
}

fn describe(new: &NewTerms, findings: &mut Findings) {
    let rows = findings.report.metrics.values().map(|own| {
        let show =
            |value: f64| if own.unit == Unit::Bytes { bytes_text(value as u64) } else { hone_report::number(value, 4) };
        vec![own.label.clone(), own.before.map_or(String::new(), show), show(own.after)]
    });
    findings.table(&["", "before", "after"], Vec::from_iter(rows));
    let added = Vec::from_iter(new.tokens.iter().map(|own| own.0.clone()));
    findings
        .sheet
        .sentence(format!("{} tokens were added. Each starts as the mean of the tokens that spelt it.", added.len()));
    findings.sheet.page_only(|sheet| sheet.list("New tokens", &added));
    findings.facts(json!({"added": added, "already_one_token": new.known, "inside_other_words": new.inside_words}));
    for (left, why) in [
        (&new.known, "are one token already"),
        (&new.inside_words, "were left out, since they would cut up words that the model knows"),
    ] {
        if !left.is_empty() {
            findings.note(format!("{} {why}: {:?}.", left.len(), &left[..left.len().min(MOST_NAMED)]));
        }
    }
    findings.note(
        "The model has never seen these tokens. Tune all its weights on the domain's text before you rely on it.",
    );
}

pub fn extend(model: &Checkpoint, extension: &Extension, resources: Resources<'_>) -> Result<Findings> {
    let given = extension.terms.as_deref().map(read_terms).transpose()?;
    let mut input = extension.data.as_ref().map(|source| Input::open(source, PlainText::Document, &[])).transpose()?;
    input.iter().try_for_each(|input| input.sample(|row| content_of(row, &input.source)).map(drop))?;
    let other_files = Vec::from_iter(extension.terms.as_deref());
    let inputs = Vec::from_iter(
        input.iter().flat_map(Input::files).chain(other_files.clone()).chain(model.files.iter().map(|file| &**file)),
    );
    let output = Output::folder(&extension.output, &inputs, extension.overwrites)?;
    let settings = json!({"count": given.is_none().then_some(extension.count)});
    let job = Job::start(
        input.as_ref(),
        Terms { models: vec![model], other_files, ..Terms::new("tokenizer extend", settings) },
        &output,
        resources,
    )?;
    let corpus = input.as_mut().map(|input| Corpus::read(&job, input)).transpose()?;
    let terms = given
        .map_or_else(|| choose_terms(model, corpus.as_ref().map_or(&[], |own| &own.fitted), extension.count), Ok)?;
    let (new, draft) = (model.new_terms(&terms)?, output.draft_in(&job.work));
    if new.tokens.is_empty() {
        return Err(Error::Invalid(
            "there is nothing to add: every term is one token already, or part of words that are".into(),
        ));
    }
    resources.progress.begin("Writing and measuring", 1);
    std::fs::create_dir_all(&draft).doing("create", &draft)?;
    model.write_with_terms(&new, &draft)?;
    let (grown, mut findings) =
        (Checkpoint::open_path(&draft)?, job.findings(format!("{}, with new terms", model.name)));
    let sentences =
        Vec::from_iter(terms.iter().map(|term| format!("The next page is about {term} and what is known of it.")));
    let texts = corpus.as_ref().map_or(&sentences, |own| &own.held_out);
    let tokens = |model: &Checkpoint| {
        texts.iter().map(|text| Ok(model.codec.tokenizer.encode(text)?.len() as f64)).sum::<Result<f64>>()
    };
    findings.metric(
        "vocab_size",
        "Rows of the embedding",
        Unit::Number,
        Some(model.vocabulary() as f64),
        grown.vocabulary() as f64,
    );
    findings.metric(
        "bytes",
        "Weights",
        Unit::Bytes,
        Some(model.graph.weight_bytes() as f64),
        grown.graph.weight_bytes() as f64,
    );
    findings.metric("tokens", "Tokens in the text", Unit::Number, Some(tokens(model)?), tokens(&grown)?);
    let sizes = texts.iter().scan(0, |total, text| Some(std::mem::replace(total, *total + text.len())));
    let measured =
        Vec::from_iter(texts.iter().zip(sizes).take_while(|own| own.1 < MEASURED_BYTES).map(|own| &own.0[..]));
    measure([model, &grown], &measured, &mut findings, resources)?;
    resources.progress.end();
    describe(&new, &mut findings);
    match &corpus {
        Some(corpus) => corpus.describe(&mut findings),
        None => findings
            .sheet
            .sentence("Measured on one plain sentence around each term; --data gives figures for real text."),
    }
    findings.method("The model itself reads the first 16 kB of the text.");
    findings.report.provenance.output = output.weights_in(&draft)?;
    job.publish(&output, findings, extension.overwrites)
}
