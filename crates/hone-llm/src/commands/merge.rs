use std::path::PathBuf;
use std::sync::Arc;

use hone_graph::Device;
use hone_train::{Resources, merge};

use crate::Result;
use crate::options::{AdapterArg, DeviceArgs};
use crate::results::print_report;
use crate::terminal::{Bars, say};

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
    /// Replace an earlier result there
    #[arg(long)]
    overwrite: bool,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn run(args: Args) -> Result {
    let cpu = args.device.start()?;
    let device: Arc<dyn Device> = cpu.clone();
    let source = AdapterArg { adapter: args.second.or(args.adapter.adapter) }.open(&args.model)?;
    let report = merge(
        &source,
        &args.output,
        args.overwrite,
        Resources { device: &device, host: cpu.kernels(), progress: &Bars::default() },
    )?;
    print_report(&report, args.json)?;
    say(format_args!("Wrote {}", args.output.display()));
    Ok(())
}
