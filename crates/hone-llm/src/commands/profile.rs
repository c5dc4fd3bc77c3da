use std::path::PathBuf;

use hone_engine::{LoadOptions, Model};
use hone_eval::{Profile, Rates, Run, WORKLOADS, kernel_rates};
use hone_graph::{Format, Fusion};
use hone_io::{AtomicFile, Progress, with_suffix};

use super::bench::{can_run, workload_names};
use crate::Result;
use crate::computing::DeviceArgs;
use crate::options::{CacheArgs, ModelArg, Usage};
use crate::terminal::{Bars, print, say};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// The workloads to profile
    #[arg(long, value_name = "WORKLOAD,…", value_delimiter = ',', value_parser = workload_names())]
    #[arg(default_value = "prefill_512,decode")]
    only: Vec<String>,
    /// Also run without fusion, taking turns, and show what fusion is worth
    #[arg(long)]
    no_fusion: bool,
    /// Each workload is run this many times, and the run of middle speed is shown
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..=100))]
    repeats: u16,
    /// Writes NAME.profile.json, NAME.profile.html and NAME.trace.json [default: the model's name]
    #[arg(short, long, value_name = "NAME")]
    output: Option<PathBuf>,
    /// Seeds the random tokens
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Print the profile as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cache: CacheArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn run(args: Args) -> Result {
    let device = args.device.start(&args.model.model)?.device;
    let checkpoint = args.model.open()?;
    checkpoint.require_decoder("profiling")?;
    let name = match args.output {
        Some(folder) if folder.is_dir() => folder.join(checkpoint.short_name()),
        output => output.unwrap_or_else(|| checkpoint.short_name().into()),
    };
    let paths = [".profile.json", ".profile.html", ".trace.json"].map(|suffix| with_suffix(&name, suffix));
    // A place that cannot be written should show before the timing, not after it.
    AtomicFile::create(&paths[0])?;

    let (bars, mut runs) = (Bars::default(), Vec::new());
    let ceilings = Rates::measure(&*device)?;
    let load = |fusion| Model::load(&checkpoint, &device, LoadOptions { fusion, ..args.cache.load_options() });
    let mut models = vec![load(Fusion::On)?];
    models.extend(args.no_fusion.then(|| load(Fusion::Off)).transpose()?);
    for &workload in WORKLOADS.iter().filter(|workload| args.only.iter().any(|name| name == workload.name)) {
        if !can_run(workload, &checkpoint, &models)? {
            continue;
        }
        bars.begin(workload.name, args.repeats.into());
        let mut repeats: Vec<_> = models.iter().map(|_| Vec::new()).collect();
        for _ in 0..args.repeats {
            for (index, model) in models.iter_mut().enumerate() {
                repeats[index].push(Run::measure(model, index == 0, workload, ceilings, args.seed)?);
            }
            bars.advance(1);
        }
        bars.end();
        runs.extend(repeats.into_iter().map(Run::median));
    }
    if runs.is_empty() {
        return Err(Usage("no workload was left to profile; choose others with --only".into()).into());
    }
    let profile = Profile::new(&checkpoint.name, &models[0], ceilings, runs);
    let profile = profile.with_kernels(kernel_rates(&device, &Format::ALL, checkpoint.graph.values_held())?);
    for (path, contents) in paths.iter().zip([profile.to_json(), profile.to_html(), profile.to_trace()]) {
        hone_io::write_atomically(path, contents.as_bytes())?;
    }
    print(if args.json { profile.to_json() } else { profile.to_text() })?;
    let [json, page, trace] = paths.each_ref().map(|path| path.display());
    say(format_args!("Wrote {json}, the roofline in {page}, and {trace} for ui.perfetto.dev"));
    Ok(())
}
