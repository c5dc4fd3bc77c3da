use std::path::PathBuf;

use hone_engine::TextModel;
use hone_eval::Data;
use hone_eval::drift::{FEWEST_ROWS, MOST_ROWS, Samples, Settings};
use hone_models::{Checkpoint, Hub};

use crate::Result;
use crate::computing::DeviceArgs;
use crate::options::{between, within};
use crate::results::{ResultArgs, enforce};

#[derive(clap::Args)]
#[command(after_help = "Gates:
  'drifted<=0'         no drift was found
  'unfamiliar<=0.1'    the share of rows that a signal has moved")]
pub struct Args {
    /// Texts or conversations from a time when all was well
    #[arg(long, value_name = "FILE")]
    reference: PathBuf,
    /// Those to hold against them
    #[arg(long, value_name = "FILE")]
    current: PathBuf,
    /// The field or column with each row's text [default: text, a prompt, or a conversation's last user message]
    #[arg(long, value_name = "NAME")]
    text_field: Option<String>,
    /// The one with feedback or a score, where higher is better; a row may lack it
    #[arg(long, value_name = "NAME")]
    score_field: Option<String>,
    /// The model that tells what texts mean
    #[arg(long, value_name = "MODEL", default_value = hone_rag::DEFAULT_EMBEDDER)]
    embedder: PathBuf,
    /// The most rows of each side, drawn at random
    #[arg(long, value_name = "N", default_value_t = Settings::default().most_rows, value_parser = within(FEWEST_ROWS as u64..=MOST_ROWS as u64))]
    sample: usize,
    /// The share of comparisons that may be called drift when nothing has changed
    #[arg(long, value_name = "RATE", default_value_t = Settings::default().false_alarm_rate, value_parser = between(0.0005..=0.5))]
    false_alarm_rate: f64,
    /// The least share of the current rows that must have moved
    #[arg(long, value_name = "SHARE", default_value_t = Settings::default().least_share, value_parser = between(0.0..=1.0))]
    min_share: f64,
    /// Leave out and count rows that cannot be read, in place of stopping
    #[arg(long)]
    skip_bad_rows: bool,
    #[command(flatten)]
    results: ResultArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn run(args: Args) -> Result {
    let Args { text_field, score_field, sample: most_rows, false_alarm_rate, min_share: least_share, results, .. } =
        args;
    let paths = results.paths(None, &[&args.reference, &args.current])?;
    let settings = Settings { text_field, score_field, most_rows, false_alarm_rate, least_share, seed: results.seed };
    let [reference, current] =
        [args.reference, args.current].map(|path| Data { path, skips_bad_rows: args.skip_bad_rows, ..Data::default() });
    let samples = Samples::read(&reference, &current, settings, &results.require)?;
    let computer = args.device.start(&args.embedder)?;
    let embedder = Checkpoint::open(&args.embedder, &Hub::from_env(), &computer.bars)?.into_embedder(None)?;
    let mut drift = samples.compare(&TextModel::load(embedder, &computer.device)?, computer.resources())?;
    drift.require(&results.require)?;
    results.deliver(paths.as_ref(), &drift.to_json(), &drift.sheet())?;
    enforce(drift.verdicts())
}
