use std::path::PathBuf;

use hone_curate::{Profiling, profile};

use super::{EMBEDDER, SourceArgs, open, open_embedder, show_and_write};
use crate::Result;
use crate::computing::DeviceArgs;
use crate::options::within;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: SourceArgs,
    /// Count tokens as this model does, and the rows that it would truncate
    #[arg(long, value_name = "MODEL")]
    model: Option<PathBuf>,
    /// The most tokens that a row may have [default: the model's context]
    #[arg(long, value_name = "N", requires = "model", value_parser = within(1..=u32::MAX.into()))]
    max_length: Option<usize>,
    /// The field or column with each row's label [default: label, category, class, intent, sentiment or target]
    #[arg(long, value_name = "NAME")]
    label_field: Option<String>,
    /// Draw a map of the rows by their meaning, with clusters and outliers
    #[arg(long)]
    embed: bool,
    /// The embedder for that map
    #[arg(long, value_name = "MODEL", requires = "embed", default_value = EMBEDDER)]
    embed_model: PathBuf,
    /// The most rows on it
    #[arg(long, value_name = "N", requires = "embed", default_value_t = 1500, value_parser = within(10..=10_000))]
    map_rows: usize,
    /// Chooses those rows
    #[arg(long, value_name = "N", requires = "embed", default_value_t = 0)]
    seed: u64,
    /// Write NAME.report.json and NAME.report.html, or FILE.json and FILE.html, or into a folder [default: INPUT-profile]
    #[arg(short, long, value_name = "NAME")]
    output: Option<PathBuf>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn run(args: Args) -> Result {
    let (source, paths) = (args.source.source()?, args.source.report_paths(args.output, "profile")?);
    let embedder = args.embed.then_some(&args.embed_model);
    let computer = args.device.start_for_any(&Vec::from_iter(embedder))?;
    let (model, embedder) = (open(args.model.as_ref())?, open_embedder(embedder)?);
    let Args { max_length: max_tokens, label_field, map_rows, seed, .. } = args;
    let profiling = Profiling { source, model, max_tokens, label_field, embedder, map_rows, seed };
    show_and_write(&profile(&profiling, &paths[0], computer.resources())?, args.json, Some(&paths))
}
