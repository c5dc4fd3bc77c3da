use std::path::PathBuf;
use std::sync::Arc;

use hone_compress::{DEFAULT_CALIBRATION_TOKENS, Method, Resources, Settings, optimize};
use hone_graph::Device;
use hone_kernels::Grid;
use hone_models::Checkpoint;
use hone_report::Report;
use hone_server::{ModelArgument, Server};

use super::serve::{DEFAULT_PORT, serve, sources};
use crate::Result;
use crate::log::Format;
use crate::options::{AdapterArg, DeviceArgs, ModelArg, Usage};
use crate::results::print_report;
use crate::terminal::{Bars, say};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Type {
    /// 8.5 bits a weight, with almost no loss
    #[value(name = "q8_0")]
    Q8_0,
    /// 4.5 bits a weight, and the fastest
    #[value(name = "q4_0")]
    Q4_0,
    /// 4.5 bits a weight, with less loss than q4_0
    #[value(name = "iq4_nl")]
    Iq4Nl,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum MethodName {
    /// Calibrated scales, with each rounding error made up for by other weights
    Gptq,
    /// Calibrated scales, without error feedback
    Ptq,
    /// Round to nearest, without calibration
    Rtn,
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    #[command(flatten)]
    adapter: AdapterArg,
    /// The format of the weights
    #[arg(long = "type", value_name = "TYPE", value_enum, ignore_case = true, default_value = "iq4_nl")]
    format: Type,
    /// How to round them
    #[arg(long, value_enum, ignore_case = true, default_value = "gptq")]
    method: MethodName,
    /// Text or conversations like what the model will see [default: the model writes its own]
    #[arg(long, value_name = "FILE")]
    calibration: Option<PathBuf>,
    /// The most tokens to calibrate on [default: 32768]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(64..=1 << 24))]
    calibration_tokens: Option<u32>,
    /// The same to measure the loss on [default: the last tenth of the calibration file, which is then not fitted]
    #[arg(long, value_name = "FILE")]
    held_out: Option<PathBuf>,
    #[command(flatten)]
    fields: crate::options::FieldArgs,
    /// Leave out rows of those files that cannot be read, in place of stopping
    #[arg(long)]
    skip_bad_rows: bool,
    /// The file to write, with its reports beside it [default: NAME-TYPE.gguf, with -ptq or -rtn for those]
    #[arg(short, long, value_name = "OUT.gguf")]
    output: Option<PathBuf>,
    /// Serve the result afterwards
    #[arg(long)]
    serve: bool,
    /// The port for --serve [default: 8000]
    #[arg(long, value_name = "N", requires = "serve")]
    port: Option<u16>,
    /// Seeds the text that the model writes, and the tokens that it is timed on
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceArgs,
}

impl Args {
    fn check(&self) -> std::result::Result<(), Usage> {
        let refuse = |message: &str| Err(Usage(message.to_owned()));
        match (self.method, &self.calibration, &self.held_out) {
            (MethodName::Rtn, ..) if self.calibration_tokens.is_some() => {
                refuse("--calibration-tokens does nothing with --method rtn")
            }
            (MethodName::Rtn, Some(_), Some(_)) => {
                refuse("--calibration does nothing with --method rtn and --held-out")
            }
            (_, Some(fitted), Some(scored)) if hone_io::is_same_file(fitted, scored) => {
                refuse("--held-out must not be the calibration file; leave it out, and the file's last tenth is used")
            }
            (_, None, None) if self.skip_bad_rows || self.fields.names() != Default::default() => {
                refuse("--skip-bad-rows and the options that name fields need --calibration or --held-out")
            }
            _ => Ok(()),
        }
    }

    fn settings(&self, source: &Checkpoint) -> Settings {
        let grid = match self.format {
            Type::Q8_0 => Grid::Q8_0,
            Type::Q4_0 => Grid::Q4_0,
            Type::Iq4Nl => Grid::Iq4Nl,
        };
        let method = match self.method {
            MethodName::Gptq => Method::Gptq,
            MethodName::Ptq => Method::Ptq,
            MethodName::Rtn => Method::Rtn,
        };
        // Trying another method must not replace the best result.
        let suffix = if method == Method::Gptq { String::new() } else { format!("-{}", method.name()) };
        let default_output =
            || format!("{}-{}{suffix}.gguf", source.short_name(), grid.format().name().to_lowercase()).into();
        Settings {
            grid,
            method,
            calibration: self.calibration.clone(),
            calibration_tokens: self.calibration_tokens.map_or(DEFAULT_CALIBRATION_TOKENS, |tokens| tokens as usize),
            held_out: self.held_out.clone(),
            fields: self.fields.names(),
            skips_bad_rows: self.skip_bad_rows,
            seed: self.seed,
            output: self.output.clone().unwrap_or_else(default_output),
        }
    }
}

pub fn run(args: Args) -> Result {
    args.check()?;
    let port = args.port.unwrap_or(DEFAULT_PORT);
    if args.serve {
        // A clash should show now, but holding the port for minutes would leave early clients hanging.
        Server::bind(port)?;
    }
    let cpu = args.device.start()?;
    let device: Arc<dyn Device> = cpu.clone();
    let source = args.adapter.open(&args.model.model)?;
    let settings = args.settings(&source);
    let outcome =
        optimize(&source, &settings, Resources { device: &device, host: cpu.kernels(), progress: &Bars::default() })?;
    let source_name = { source }.name;

    let (output, [_, page]) = (settings.output.display(), Report::paths(&settings.output));
    print_report(&outcome.report, args.json)?;
    match outcome.was_up_to_date {
        true => say(format_args!("{output} is up to date, and this is its report; delete it to start again")),
        false => say(format_args!("Wrote {output} and {}", page.display())),
    }
    if !args.serve {
        return Ok(());
    }
    let argument =
        ModelArgument { model: settings.output.clone(), aliases: vec![source_name], ..ModelArgument::default() };
    serve(Server::bind(port)?, sources(vec![argument], cpu), Format::Json, None)
}
