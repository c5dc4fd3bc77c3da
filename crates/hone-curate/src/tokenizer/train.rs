//! One tokenizer to keep, or several sizes to choose from.

use std::path::Path;

use hone_engine::Resources;
use hone_io::rows::PlainText;
use hone_io::{IoContext, bytes_text, write_atomically};
use hone_models::Checkpoint;
use hone_report::{FileRecord, Output, Plot, Series, Unit};
use serde_json::json;
use tokenizers::Tokenizer;

use super::corpus::Corpus;
use super::fit::{Algorithm, failed};
use crate::curate::content_of;
use crate::job::{Input, Job, Terms};
use crate::{Error, Findings, Result, Source};

const USUAL_WIDTH: usize = 768;
/// Of a weight in BF16.
const WEIGHT_BYTES: usize = 2;

#[derive(Default)]
pub struct Training {
    pub source: Source,
    pub algorithm: Algorithm,
    pub sizes: Vec<usize>,
    pub lowercases: bool,
    pub special_tokens: Vec<String>,
    /// Its own tokenizer is measured too, and its width prices the embedding.
    pub model: Option<Checkpoint>,
    pub width: Option<usize>,
}

impl Training {
    fn open(&self) -> Result<Input> {
        let input = Input::open(&self.source, PlainText::Document, &[])?;
        input.sample(|row| content_of(row, &self.source)).map(|_| input)
    }

    /// Gives the largest tokenizer.
    fn run<'a>(
        &self,
        command: &'static str,
        input: &mut Input,
        output: &Output,
        resources: Resources<'a>,
    ) -> Result<(Job<'a>, Findings, Tokenizer)> {
        let own_width = self.model.as_ref().map(|model| model.graph.weights[0].shape.columns());
        let (width, mut sizes) = (self.width.or(own_width).unwrap_or(USUAL_WIDTH), self.sizes.clone());
        sizes.sort_unstable();
        let settings = json!({"type": self.algorithm, "vocab_sizes": sizes, "lowercase": self.lowercases, "special_tokens": self.special_tokens, "width": width});
        let job = Job::start(
            Some(input),
            Terms { models: self.model.iter().collect(), ..Terms::new(command, settings) },
            output,
            resources,
        )?;
        let corpus = Corpus::read(&job, input)?;
        let threads =
            rayon::ThreadPoolBuilder::new().num_threads(resources.host.pool().threads()).build().map_err(failed)?;
        resources.progress.begin("Training", 1 + sizes.len() as u64);
        let mut counted =
            threads.install(|| self.algorithm.count(&corpus.fitted, self.lowercases, &self.special_tokens))?;
        if sizes[0] < counted.least_size {
            let least = counted.least_size;
            return Err(Error::Usage(format!(
                "a vocabulary of {} is too small: the letters and special tokens alone are {least}",
                sizes[0]
            )));
        }
        let (mut found, mut largest) = (Vec::<(usize, f64)>::new(), None);
        for &size in &sizes {
            resources.progress.advance(1);
            let tokenizer = largest.insert(threads.install(|| counted.fit(size))?);
            let count = |text: &str| Ok(tokenizer.encode_fast(text, false).map_err(failed)?.len());
            found.push((tokenizer.get_vocab_size(true), corpus.tokens_per_word(&job, count)?));
        }
        resources.progress.end();
        found.dedup();
        let own =
            |model: &Checkpoint| corpus.tokens_per_word(&job, |text| Ok(model.codec.tokenizer.encode(text)?.len()));
        let own = self.model.as_ref().map(|model| own(model).map(|rate| (model.vocabulary(), rate))).transpose()?;

        let (mut findings, (size, rate)) =
            (job.findings(format!("Tokenizers for {}", input.name())), found[found.len() - 1]);
        let bytes = |size: usize| (size * width * WEIGHT_BYTES) as u64;
        findings.metric(
            "vocab_size",
            "Tokens in the vocabulary",
            Unit::Number,
            own.map(|own| own.0 as f64),
            size as f64,
        );
        findings.metric("tokens_per_word", "Tokens for each word", Unit::Number, own.map(|own| own.1), rate);
        findings.metric(
            "embedding_bytes",
            "Embedding",
            Unit::Bytes,
            own.map(|own| bytes(own.0) as f64),
            bytes(size) as f64,
        );
        let facts = |&(size, rate): &(usize, f64)| json!({"vocab_size": size, "tokens_per_word": rate, "embedding_bytes": bytes(size)});
        findings.facts(json!({"sizes": Vec::from_iter(found.iter().map(facts))}));
        let mut all = vec![("trained".to_owned(), found)];
        all.extend(self.model.as_ref().zip(own).map(|(model, own)| (model.short_name(), vec![own])));
        let row = |name: &String, &(size, rate): &(usize, f64)| {
            vec![name.clone(), size.to_string(), format!("{rate:.3}"), bytes_text(bytes(size))]
        };
        findings.table(
            &["Tokenizer", "vocabulary", "tokens a word", "embedding"],
            all.iter().flat_map(|(name, own)| own.iter().map(|own| row(name, own))),
        );
        let series = all.into_iter().map(|(name, own)| Series {
            name,
            points: own.iter().map(|own| (bytes(own.0) as f64 / 1e6, own.1)).collect(),
        });
        let plot = Plot {
            title: "What a larger vocabulary buys".into(),
            x_label: "embedding, MB".into(),
            y_label: "tokens a word".into(),
            series: series.collect(),
        };
        findings.sheet.plot(plot.clone());
        findings.report.plots.push(plot);
        findings
            .sheet
            .sentence(format!("An embedding is {width} wide, at 16 bits; a model with an untied head has two."));
        corpus.describe(&mut findings);
        if size < sizes[sizes.len() - 1] {
            findings.note(format!("The text has only enough repeated pairs for {size} tokens."));
        }
        Ok((job, findings, largest.expect("there is a size")))
    }
}

/// Writes a folder that `transformers` loads as a tokenizer.
pub fn train(training: &Training, folder: &Path, overwrites: bool, resources: Resources<'_>) -> Result<Findings> {
    let mut input = training.open()?;
    let inputs =
        Vec::from_iter(input.files().chain(training.model.iter().flat_map(|model| &model.files).map(|file| &**file)));
    let output = Output::folder(folder, &inputs, overwrites)?;
    let (job, mut findings, tokenizer) = training.run("tokenizer train", &mut input, &output, resources)?;
    let draft = output.draft_in(&job.work);
    std::fs::create_dir_all(&draft).doing("create", &draft)?;
    write_atomically(&draft.join("tokenizer.json"), tokenizer.to_string(true).map_err(failed)?.as_bytes())?;
    write_atomically(
        &draft.join("tokenizer_config.json"),
        format!("{:#}\n", training.algorithm.settings()).as_bytes(),
    )?;
    findings.report.provenance.output = FileRecord::of(&draft.join("tokenizer.json"))?;
    job.publish(&output, findings, overwrites)
}

/// Writes nothing but its work folder, beside `near`.
pub fn compare(training: &Training, near: &Path, resources: Resources<'_>) -> Result<Findings> {
    Ok(training.run("tokenizer compare", &mut training.open()?, &Output::file(near, &[], true)?, resources)?.1)
}
