use std::path::PathBuf;

use hone_curate::Source;
use hone_curate::tokenizer::{Algorithm, Extension, Training, compare, extend, train};

use super::data::{SourceArgs, open, show, show_and_write};
use crate::Result;
use crate::computing::DeviceArgs;
use crate::options::{FieldArgs, ModelArg, ResultArgs, Usage, one_of, within};

const ALGORITHMS: &[(&str, Algorithm)] = &[("bpe", Algorithm::Bpe), ("wordpiece", Algorithm::Wordpiece)];
const SIZES: std::ops::RangeInclusive<u64> = 2..=1_000_000;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Fit a tokenizer to a corpus
    Train(TrainArgs),
    /// Show what each size of vocabulary saves in tokens and costs in bytes
    Compare(CompareArgs),
    /// Give a domain's terms tokens of their own in a model
    Extend(ExtendArgs),
}

#[derive(clap::Args)]
struct FitArgs {
    #[command(flatten)]
    source: SourceArgs,
    /// Byte-level BPE as in GPT-2, or WordPiece as in BERT
    #[arg(long = "type", value_name = "TYPE", default_value = "bpe", ignore_case = true, value_parser = one_of(ALGORITHMS))]
    algorithm: Algorithm,
    /// Read all text in lower case
    #[arg(long)]
    lowercase: bool,
    /// More control tokens, such as '<|im_start|>,<|im_end|>'
    #[arg(long, value_name = "TOKEN,…", value_delimiter = ',', value_parser = clap::builder::NonEmptyStringValueParser::new())]
    special_tokens: Vec<String>,
    /// Measure this model's tokenizer on the same text
    #[arg(long, value_name = "MODEL")]
    model: Option<PathBuf>,
    /// The width of the embedding whose size is given [default: the model's, or 768]
    #[arg(long, value_name = "N", value_parser = within(1..=1 << 20))]
    width: Option<usize>,
    #[command(flatten)]
    device: DeviceArgs,
}

impl FitArgs {
    fn training(&self, sizes: Vec<usize>) -> Result<Training> {
        let (source, special_tokens, model) =
            (self.source.source()?, self.special_tokens.clone(), open(self.model.as_ref())?);
        Ok(Training {
            source,
            algorithm: self.algorithm,
            sizes,
            lowercases: self.lowercase,
            special_tokens,
            model,
            width: self.width,
        })
    }
}

#[derive(clap::Args)]
pub struct TrainArgs {
    #[command(flatten)]
    fit: FitArgs,
    /// The most tokens, special ones included
    #[arg(long, value_name = "N", default_value_t = 16_000, value_parser = within(SIZES))]
    vocab_size: usize,
    /// The folder for tokenizer.json, its settings and the report
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    #[command(flatten)]
    result: ResultArgs,
}

#[derive(clap::Args)]
pub struct CompareArgs {
    #[command(flatten)]
    fit: FitArgs,
    /// The sizes to try
    #[arg(long, value_name = "N,…", value_delimiter = ',', default_value = "2000,4000,8000,16000,32000", value_parser = within(SIZES))]
    vocab_sizes: Vec<usize>,
    /// Write NAME.report.json and NAME.report.html, or FILE.json and FILE.html, or into a folder [default: INPUT-tokenizers]
    #[arg(short, long, value_name = "NAME")]
    output: Option<PathBuf>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("which").required(true).multiple(true))]
pub struct ExtendArgs {
    #[command(flatten)]
    model: ModelArg,
    /// A file with a term on each line, or in a field called term
    #[arg(long, value_name = "FILE", group = "which")]
    terms: Option<PathBuf>,
    /// The domain's text, to measure on. Without --terms, the words that save the most tokens in it are taken
    #[arg(long, value_name = "FILE", group = "which")]
    data: Option<PathBuf>,
    /// How many such words
    #[arg(long, value_name = "N", default_value_t = 100, conflicts_with = "terms", value_parser = within(1..=100_000))]
    count: usize,
    #[command(flatten)]
    fields: FieldArgs,
    /// The checkpoint folder to write, with its report
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    #[command(flatten)]
    result: ResultArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn run(command: Command) -> Result {
    match command {
        Command::Train(TrainArgs { fit, vocab_size, output, result }) => {
            let (computer, training) = (fit.device.start_for_any(&[])?, fit.training(vec![vocab_size])?);
            show(&train(&training, &output, result.overwrite, computer.resources())?, result.json, &output)
        }
        Command::Compare(CompareArgs { fit, vocab_sizes, output, json }) => {
            let (computer, training) = (fit.device.start_for_any(&[])?, fit.training(vocab_sizes)?);
            let paths = fit.source.report_paths(output, "tokenizers")?;
            show_and_write(&compare(&training, &paths[0], computer.resources())?, json, Some(&paths))
        }
        Command::Extend(ExtendArgs { model, terms, data, count, fields, output, result, device }) => {
            if data.is_none() && fields.names() != Default::default() {
                return Err(Usage("naming a field does nothing without --data".into()).into());
            }
            let (computer, data) =
                (device.start(&model.model)?, data.map(|path| Source { paths: vec![path], fields: fields.names() }));
            let extension = Extension { terms, data, count, output, overwrites: result.overwrite };
            show(&extend(&model.open()?, &extension, computer.resources())?, result.json, &extension.output)
        }
    }
}
