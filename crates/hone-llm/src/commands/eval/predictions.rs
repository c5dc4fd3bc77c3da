//! Scoring predictions that a file has already.

use std::path::PathBuf;

use hone_eval::text::{Splitting, WordNet};
use hone_eval::{labels, text};

use super::{Common, DataArg};
use crate::Result;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Words {
    /// WMT's, which sets punctuation apart
    #[value(name = "13a")]
    Mteval13a,
    /// Between blanks
    Blanks,
    /// Each character, for scripts without blanks
    Characters,
}

impl From<Words> for Splitting {
    fn from(words: Words) -> Self {
        match words {
            Words::Mteval13a => Self::Mteval13a,
            Words::Blanks => Self::Blanks,
            Words::Characters => Self::Characters,
        }
    }
}

#[derive(clap::Args)]
pub struct TextArgs {
    #[command(flatten)]
    data: DataArg,
    /// The field with the predicted text; several are scored side by side
    #[arg(long, value_name = "FIELD", required = true, num_args = 1.., value_delimiter = ',')]
    prediction: Vec<String>,
    /// Fields with a right text, or a list of them
    #[arg(long, value_name = "FIELD", required = true, num_args = 1.., value_delimiter = ',')]
    reference: Vec<String>,
    /// What BLEU takes as words
    #[arg(long, value_enum, value_name = "WORDS", default_value = "13a")]
    bleu_words: Words,
    /// What METEOR takes as words
    #[arg(long, value_enum, value_name = "WORDS", default_value = "blanks")]
    meteor_words: Words,
    /// Have ROUGE match stems
    #[arg(long)]
    rouge_stems: bool,
    /// WordNet's folder for METEOR's synonyms, or none [default: where WordNet or NLTK installed it]
    #[arg(long, value_name = "FOLDER")]
    wordnet: Option<PathBuf>,
    #[command(flatten)]
    common: Common,
}

pub(super) fn text(args: TextArgs) -> Result {
    let (data, results) = (args.common.data(&args.data.data)?, &args.common.results);
    let paths = results.paths(None, &[&data.path])?;
    let folder = args.wordnet.or_else(WordNet::find).filter(|folder| folder.as_os_str() != "none");
    let settings = text::Settings {
        predictions: args.prediction,
        references: args.reference,
        bleu_words: args.bleu_words.into(),
        meteor_words: args.meteor_words.into(),
        stems_for_rouge: args.rouge_stems,
        wordnet: folder.map(|folder| WordNet::read(&folder)).transpose()?,
    };
    args.common.finish(text::evaluate(&data, &settings, results.seed)?, paths.as_ref(), None)
}

#[derive(clap::Args)]
pub struct LabelArgs {
    #[command(flatten)]
    data: DataArg,
    /// The field with the predicted label [default: the class that --score favours]
    #[arg(long, value_name = "FIELD", required_unless_present = "score")]
    prediction: Option<String>,
    /// The field with the true label
    #[arg(long, value_name = "FIELD")]
    reference: String,
    /// The field with the positive class's score, or with every class's: by label, or as a list in their sorted order
    #[arg(long, value_name = "FIELD")]
    score: Option<String>,
    /// The class that the figures are about [default: 1, true, yes or positive; or else the mean over classes]
    #[arg(long, value_name = "LABEL", allow_negative_numbers = true)]
    positive: Option<String>,
    /// The lowest score that predicts the positive class [default: 0.5]
    #[arg(long, value_name = "X", requires = "score", conflicts_with = "prediction", allow_negative_numbers = true, value_parser = finite)]
    threshold: Option<f64>,
    /// The field to show beside a failure [default: text]
    #[arg(long, value_name = "NAME")]
    text_field: Option<String>,
    #[command(flatten)]
    common: Common,
}

fn finite(text: &str) -> std::result::Result<f64, &'static str> {
    text.trim().parse().ok().filter(|number: &f64| number.is_finite()).ok_or("write a number")
}

pub(super) fn labels(args: LabelArgs) -> Result {
    let LabelArgs { prediction, reference, score, positive, threshold, text_field: text, common, .. } = args;
    let (data, results) = (common.data(&args.data.data)?, &common.results);
    let paths = results.paths(None, &[&data.path])?;
    let settings = labels::Settings { reference, prediction, score, positive, threshold, text };
    common.finish(labels::evaluate(&data, &settings, results.seed)?, paths.as_ref(), None)
}
