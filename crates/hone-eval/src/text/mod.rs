//! Predicted texts against references.

mod alignment;
mod meteor;
pub(crate) mod ngrams;
mod porter;
mod wordnet;
mod words;

use hone_io::rows::Row;
use hone_report::FileRecord;

pub use self::porter::stem;
pub use self::wordnet::WordNet;
pub use self::words::Splitting;
use crate::data::{id_of, wanting};
use crate::evaluation::Run;
use crate::scores::{Better, Formula, Metric, Outcome};
use crate::{Data, Evaluation, Result};

/// Aligning two texts takes the product of their lengths.
const MAX_TEXT_BYTES: usize = 100_000;
const CHRF: usize = ngrams::BLEU_COLUMNS;
const ROUGE: usize = CHRF + ngrams::CHRF_COLUMNS;
const METEOR: usize = ROUGE + 3;
const EXACT: usize = METEOR + 1;
const ERRORS: usize = EXACT + 2;

pub struct Settings {
    /// Each is a run.
    pub predictions: Vec<String>,
    /// Each holds a text or a list of them.
    pub references: Vec<String>,
    pub bleu_words: Splitting,
    pub meteor_words: Splitting,
    pub stems_for_rouge: bool,
    pub wordnet: Option<WordNet>,
}

impl Settings {
    fn metrics(&self) -> Vec<Metric> {
        let mean = |name, column| Metric::higher(name, Formula::Mean(column));
        let stems = if self.stems_for_rouge { "stems" } else { "whole words" };
        let synonyms = if self.wordnet.is_some() { "WordNet" } else { "no synonyms" };
        vec![
            Metric::higher("bleu", Formula::Bleu(0)).on(self.bleu_words.describe()),
            Metric::higher("chrf", Formula::Chrf(CHRF)),
            mean("rouge1", ROUGE).on(stems),
            mean("rouge2", ROUGE + 1).on(stems),
            mean("rouge_l", ROUGE + 2).on(stems),
            mean("meteor", METEOR).on(format!("{} and {synonyms}", self.meteor_words.describe())),
            Metric::higher("exact_match", Formula::Share(EXACT)),
            mean("f1", EXACT + 1),
            Metric::new("wer", Better::Lower, Formula::Ratio(ERRORS, ERRORS + 1)),
        ]
    }

    fn method(&self) -> Vec<String> {
        let stems = if self.stems_for_rouge { "with" } else { "without" };
        vec![
            format!("BLEU is sacrebleu's, with {}, case kept and exponential smoothing.", self.bleu_words.describe()),
            "chrF is sacrebleu's, with 6 orders of characters, none of words, and beta 2.".into(),
            format!(
                "ROUGE is rouge-score's F-measure, {stems} stemming. METEOR is NLTK's, with {}.",
                self.meteor_words.describe()
            ),
            "Exact match and F1 are SQuAD's, which ignore case, punctuation and articles.".into(),
            "WER splits at blanks, and keeps case and punctuation. It and all but BLEU take each row's best reference."
                .into(),
        ]
    }

    fn parse(&self, row: &Row) -> Result<(Vec<String>, Vec<String>), String> {
        let predictions = self.predictions.iter().map(|name| row.text(name)).collect::<Result<Vec<_>, _>>()?;
        let references = self.references.iter().map(|name| row.texts(name)).collect::<Result<Vec<_>, _>>()?.concat();
        if predictions.iter().chain(&references).any(|text| text.len() > MAX_TEXT_BYTES) {
            return Err(format!("has a text of over {}", hone_io::bytes_text(MAX_TEXT_BYTES as u64)));
        }
        if references.is_empty() {
            Err("has no reference, or only blank ones".into())
        } else {
            Ok((predictions, references))
        }
    }

    fn measure(&self, prediction: &str, references: &[String]) -> Vec<f64> {
        let split = |words: &dyn Fn(&str) -> Vec<String>| {
            words::number(std::iter::once(prediction).chain(references.iter().map(String::as_str)).map(words).collect())
        };
        let best = |texts: &[Vec<u32>], score: &dyn Fn(&[u32], &[u32]) -> f64| {
            texts[1..].iter().map(|reference| score(&texts[0], reference)).fold(0.0, f64::max)
        };
        let mut values = ngrams::bleu_counts(&split(&|text| self.bleu_words.split(text)));
        values.extend(ngrams::chrf_counts(prediction, references));
        let rouge = split(&|text| words::for_rouge(text, self.stems_for_rouge));
        values.extend([1, 2].map(|order| best(&rouge, &|a, b| ngrams::overlap(a, b, order))));
        values.push(best(&rouge, &|a, b| {
            2.0 * alignment::common_subsequence(a, b) as f64 / (a.len() + b.len()).max(1) as f64
        }));
        let lowered = |text: &str| self.meteor_words.split(&text.to_lowercase());
        let ours = lowered(prediction);
        values.push(
            references
                .iter()
                .map(|text| meteor::score(&ours, &lowered(text), self.wordnet.as_ref()))
                .fold(0.0, f64::max),
        );
        let squad = split(&words::for_squad);
        values.push(best(&squad, &|a, b| f64::from(a == b)));
        values.push(best(&squad, &|a, b| if a == b { 1.0 } else { ngrams::overlap(a, b, 1) }));
        let plain = split(&|text| Splitting::Blanks.split(text));
        let edits = plain[1..]
            .iter()
            .map(|reference| [alignment::edits(&plain[0], reference), reference.len()].map(|n| n as f64));
        values.extend(edits.min_by(|a, b| (a[0] / a[1]).total_cmp(&(b[0] / b[1]))).expect("there is a reference"));
        values
    }
}

/// The BLEU of predictions, each with its references, as `evaluate` gives it by default.
pub fn bleu<'a>(rows: impl IntoIterator<Item = (&'a str, &'a [String])>) -> f64 {
    let mut sums = [0.0; ngrams::BLEU_COLUMNS];
    for (prediction, references) in rows {
        let texts = std::iter::once(prediction).chain(references.iter().map(String::as_str));
        let counts = ngrams::bleu_counts(&words::number(texts.map(|text| Splitting::Mteval13a.split(text)).collect()));
        sums.iter_mut().zip(counts).for_each(|(sum, count)| *sum += count);
    }
    ngrams::bleu(&sums)
}

/// From 0 to 100, against the best reference.
pub fn chrf(prediction: &str, references: &[String]) -> f64 {
    ngrams::chrf(&ngrams::chrf_counts(prediction, references))
}

pub fn evaluate(data: &Data, settings: &Settings, seed: u64) -> Result<Evaluation> {
    let mut evaluation = Evaluation::new("eval text", format!("Texts in {}", FileRecord::name_of(&data.path)), seed);
    // Groups are held against each other by chrF, since BLEU is 0 for one of short texts.
    let run = |name| Run { fairness_metric: 1, ..Run::new(name, settings.metrics()) };
    let mut runs: Vec<_> = settings.predictions.iter().map(run).collect();
    let (mut foreign, mut empty, options) = (0, 0, wanting(settings.predictions.iter().chain(&settings.references)));
    data.read(
        options,
        &mut evaluation,
        |row| settings.parse(row),
        |origin, (predictions, references)| {
            foreign += usize::from(words::is_mostly_not_latin(&references[0]));
            for (run, prediction) in runs.iter_mut().zip(predictions) {
                empty += usize::from(prediction.trim().is_empty());
                let values = settings.measure(&prediction, &references);
                let chrf = ngrams::chrf(&values[CHRF..]);
                if !references.contains(&prediction) {
                    run.note_failure(&origin, -chrf, || [format!("chrF {chrf:.1}"), references.join("\n"), prediction]);
                }
                run.outcomes.push(Outcome { id: id_of(&references), origin: origin.clone(), values });
            }
            Ok(())
        },
    )?;
    evaluation.method = settings.method();
    evaluation.set("references", &settings.references);
    evaluation.set("wordnet", settings.wordnet.is_some());
    evaluation.note_if(empty > 0, format!("{empty} predictions are empty, and were scored so."));
    evaluation.note_if(
        settings.wordnet.is_none(),
        "METEOR matched no synonyms, so it is a little below NLTK's. Install WordNet, or pass --wordnet FOLDER.",
    );
    evaluation.note_if(
        foreign > 0,
        format!(
            "{foreign} references are mostly not in Latin letters, which are all that ROUGE reads. Go by chrF, and pass \
             --bleu-words characters for a script without blanks."
        ),
    );
    runs.into_iter().for_each(|run| evaluation.add_run(run));
    Ok(evaluation)
}
