use std::path::PathBuf;

use hone_train::merge;

use crate::Result;
use crate::computing::DeviceArgs;
use crate::options::{AdapterArg, ResultArgs};
use crate::results::print_report;
use crate::terminal::say;

#[derive(clap::Args)]
pub struct Args {
    /// The base; or an adapter's folder, which names its base
    model: PathBuf,
    /// The adapter, if MODEL is its base
    #[arg(value_name = "ADAPTER", conflicts_with = "adapter")]
    second: Option<PathBuf>,
    #[command(flatten)]
    adapter: AdapterArg,
    /// The checkpoint folder to write, or a file that ends with .gguf
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    #[command(flatten)]
    result: ResultArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn run(args: Args) -> Result {
    let computer = args.device.start(&args.model)?;
    let source = AdapterArg { adapter: args.second.or(args.adapter.adapter) }.open(&args.model)?;
    let report = merge(&source, &args.output, args.result.overwrite, computer.resources())?;
    print_report(&report, args.result.json)?;
    say(format_args!("Wrote {}", args.output.display()));
    Ok(())
}
