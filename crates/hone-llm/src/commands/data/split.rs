use std::path::PathBuf;

use hone_curate::{Balance, Layout, Splitting, check_leaks, split};

use super::{MinHashArgs, OutputArgs, SourceArgs, WritingArgs, show, show_and_write};
use crate::Result;
use crate::computing::DeviceArgs;
use crate::options::one_of;
use crate::results::{Unmet, report_paths};

const BALANCES: &[(&str, Balance)] = &[("up", Balance::Up), ("down", Balance::Down)];
const LAYOUTS: &[(&str, Layout)] = &[
    ("text", Layout::Text),
    ("openai", Layout::Openai),
    ("sharegpt", Layout::Sharegpt),
    ("alpaca", Layout::Alpaca),
    ("prompt-completion", Layout::PromptCompletion),
    ("preference", Layout::Preference),
];

/// Two numbers leave the validation part out.
fn parse_shares(text: &str) -> std::result::Result<[f64; 3], &'static str> {
    let number = |part: &str| part.trim().trim_end_matches('%').parse().ok().filter(|own| (0.0..=1e9).contains(own));
    let shares = match text.split([',', '/', ':']).map(number).collect::<Option<Vec<f64>>>().as_deref() {
        Some(&[train, validation, test]) if train > 0.0 => [train, validation, test],
        Some(&[train, test]) if train > 0.0 => [train, 0.0, test],
        _ => return Err("write the shares of train, validation and test, such as 80,10,10, or of train and test"),
    };
    Ok(shares.map(|share| share / shares.iter().sum::<f64>()))
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: SourceArgs,
    /// The folder for the parts and the report; with --check, a name for the report
    #[arg(short, long, value_name = "DIR", required_unless_present = "check")]
    output: Option<PathBuf>,
    /// Of train, validation and test
    #[arg(long, value_name = "A,B,C", default_value = "80,10,10", value_parser = parse_shares)]
    shares: [f64; 3],
    /// Give each part the same mix of this field's values
    #[arg(long, value_name = "FIELD")]
    stratify: Option<String>,
    /// Keep rows with the same value of this field in one part
    #[arg(long, value_name = "FIELD")]
    group_by: Option<String>,
    /// Even out the classes of the training part: up repeats rows, and down drops them
    #[arg(long, value_name = "HOW", requires = "stratify", ignore_case = true, value_parser = one_of(BALANCES))]
    rebalance: Option<Balance>,
    /// Write the rows in this layout
    #[arg(long, ignore_case = true, value_parser = one_of(LAYOUTS))]
    layout: Option<Layout>,
    /// The parts' ending: jsonl, json, csv, tsv, parquet, jsonl.gz and so on
    #[arg(long, value_name = "ENDING", default_value = "jsonl")]
    format: String,
    /// Chooses which rows go where
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Split nothing: take the files as parts, the training part first, and exit with 3 if they share rows
    #[arg(long, conflicts_with_all = ["shares", "stratify", "rebalance", "layout", "format", "seed", "overwrite", "raw_cells"])]
    check: bool,
    #[command(flatten)]
    writing: WritingArgs,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    minhash: MinHashArgs,
}

pub fn run(args: Args) -> Result {
    let (source, minhash, computer) =
        (args.source.source()?, args.minhash.given().unwrap_or_default(), args.device.start_for_any(&[])?);
    let Some(folder) = args.output.as_ref().filter(|_| !args.check) else {
        let paths = report_paths(args.output, None, &Vec::from_iter(source.paths.iter().map(PathBuf::as_path)))?;
        let near = paths
            .as_ref()
            .map_or_else(|| std::env::temp_dir().join(format!("hone-{:x}", fastrand::u64(..))), |own| own[0].clone());
        let findings = check_leaks(&source, args.group_by.as_ref(), minhash, &near, computer.resources())?;
        show_and_write(&findings, args.writing.json, paths.as_ref())?;
        let leaks = findings.report.metrics["leaks"].after;
        return if leaks > 0.0 {
            Err(Unmet(format!("{leaks} rows are like one of an earlier part")).into())
        } else {
            Ok(())
        };
    };
    let (destination, ending) =
        (args.writing.destination(folder), args.format.trim_start_matches('.').replace(['/', '\\'], "_"));
    let Args { shares, stratify: class_field, group_by: group_field, rebalance: balance, layout, seed, .. } = args;
    let splitting =
        Splitting { source, destination, shares, class_field, group_field, balance, layout, ending, minhash, seed };
    show(&split(&splitting, computer.resources())?, args.writing.json, folder)
}

#[derive(clap::Args)]
pub struct ConvertArgs {
    #[command(flatten)]
    source: SourceArgs,
    #[command(flatten)]
    output: OutputArgs,
    /// The layout to write [default: the fields stay as they are]
    #[arg(long, visible_alias = "to", ignore_case = true, value_parser = one_of(LAYOUTS))]
    layout: Option<Layout>,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn convert(args: ConvertArgs) -> Result {
    let (source, computer) = (args.source.source()?, args.device.start_for_any(&[])?);
    args.output.show(&hone_curate::convert(&source, args.layout, &args.output.destination(), computer.resources())?)
}
