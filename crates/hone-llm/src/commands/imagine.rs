use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use hone_io::{Progress, write_atomically};
use hone_media::drawing::{Latents, Order, Painter, Sampler, Wishes};
use hone_rag::Checker;
use hone_rails::{Action, AuditLog, Decision, Folder, Rails, Speaker, Stage, Stop, Turn};
use serde_json::json;

use crate::Result;
use crate::computing::{Computer, DeviceArgs};
use crate::drawing::{DrawingArgs, MarkingArgs, bytes_of};
use crate::options::{Usage, within};
use crate::results::{Unmet, check_output};
use crate::terminal::{print_json, say};

#[derive(clap::Args)]
pub struct Args {
    /// A folder or hub id of diffusers, such as stabilityai/sd-turbo or google/ddpm-cifar10-32, or a folder from `hone tune diffusion`
    model: PathBuf,
    /// What to draw: a text, or for a model of classes the name of one
    prompt: Option<String>,
    /// That class, as an option
    #[arg(long, value_name = "NAME", conflicts_with = "prompt")]
    class: Option<String>,
    /// The PNG file to write; several are numbered, as OUT-1.png
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// How many images [default: 1, or all of --latents]
    #[arg(short = 'n', long, value_name = "N", conflicts_with = "latents", value_parser = within(1..=100_000))]
    count: Option<usize>,
    /// Seeds the first image's noise; each further one has the next [default: 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Start from the noise in the tensor `latents` of this safetensors file
    #[arg(long, value_name = "FILE")]
    latents: Option<PathBuf>,
    /// Write the image that the ControlNet was given, such as its edges
    #[arg(long, value_name = "FILE", requires = "controlnet")]
    save_control: Option<PathBuf>,
    /// Put the prompt and each image through the rails of this folder; exit with 3 if one is blocked
    #[arg(long, value_name = "DIR")]
    rails: Option<PathBuf>,
    /// Add each decision of a rail to this file, as JSONL [default: violations go to stderr]
    #[arg(long, value_name = "FILE", requires = "rails")]
    audit_log: Option<PathBuf>,
    /// Print each image's file and settings, and the times, as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    drawing: DrawingArgs,
    #[command(flatten)]
    marking: MarkingArgs,
}

fn numbered(output: &Path, number: usize, count: usize) -> PathBuf {
    let stem = output.file_stem().unwrap_or_default().to_string_lossy();
    if count == 1 {
        output.into()
    } else {
        output.with_file_name(format!("{stem}-{:01$}.png", number + 1, count.to_string().len()))
    }
}

/// With the model that they ask, if any does.
fn load_rails(path: &Path, computer: &Computer) -> Result<(Rails, Option<Speaker>)> {
    let folder = Folder::read(path)?;
    let (main, rails) = (folder.main_model().cloned(), Rails::load(folder, computer.loading())?);
    if rails.checks(Stage::Output) || rails.checks(Stage::Retrieval) {
        tracing::warn!("the rails on replies and passages have no effect on images");
    }
    let main = rails
        .needs_main_model()
        .then(|| main.ok_or("these rails ask a language model; name a main one in the folder"))
        .transpose()?;
    Ok((rails, main.map(|address| Speaker::open(&address, computer.loading())).transpose()?))
}

fn refusal(what: &str, Stop { stage, rail, action, .. }: &Stop) -> String {
    format!(
        "the {} rail `{rail}` {} {what}",
        stage.name(),
        if *action == Action::Fail { "failed on, and so blocked," } else { "blocked" }
    )
}

pub fn run(args: Args) -> Result {
    let (started, latents) = (Instant::now(), args.latents.as_deref().map(Latents::read).transpose()?);
    let count = args.count.or(latents.as_ref().map(Latents::count)).unwrap_or(1);
    let (mut wishes, marking) = (
        Wishes { prompt: args.prompt.or(args.class.clone()), latents, ..args.drawing.wishes()? },
        args.marking.open()?,
    );
    let (outputs, inputs) = (
        Vec::from_iter((0..count).map(|number| numbered(&args.output, number, count))),
        Vec::from_iter(args.drawing.inputs()),
    );
    if [&args.output]
        .into_iter()
        .chain(&args.save_control)
        .any(|path| !path.extension().is_some_and(|own| own.eq_ignore_ascii_case("png")))
    {
        return Err(Usage("hone writes only PNG; end the name with .png".into()).into());
    }
    if args.save_control.as_ref().is_some_and(|path| outputs.contains(path)) {
        return Err(Usage("--save-control and --output are the same file".into()).into());
    }
    outputs.iter().chain(&args.save_control).try_for_each(|path| check_output(path, &inputs))?;
    let (log, pipeline) = (args.audit_log.as_deref().map(AuditLog::open).transpose()?, args.drawing.open(&args.model)?);
    if args.class.is_some() && pipeline.classes.is_none() {
        return Err(Usage(format!("--class does nothing, since {} has no classes", pipeline.name)).into());
    }
    let mut order = Order::new(&pipeline, wishes.clone())?;
    if args.seed.is_some() && args.latents.is_some() && order.sampler != Sampler::Ddpm {
        return Err(Usage("--seed does nothing with --latents, unless the sampler is ddpm".into()).into());
    }
    let seed = args.seed.unwrap_or_default();
    let computer = args.device.start_for(|| bytes_of(&pipeline))?;
    let (rails, speaker) =
        args.rails.as_deref().map(|path| load_rails(path, &computer)).transpose()?.unwrap_or_default();
    (!rails.checks_images()).then(|| pipeline.warn_of_checker());
    let record = |decision: &Decision| {
        if decision.action.is_catch() {
            tracing::warn!(
                "{}, by the {} rail `{}`: {}",
                decision.action.name(),
                decision.stage.name(),
                decision.rail,
                decision.reason.as_deref().unwrap_or_default()
            );
        }
        let written =
            log.iter().try_for_each(|log| log.write(&json!({"route": "imagine", "model": pipeline.name}), decision));
        written
            .map_err(|error| error.to_string())
            .inspect_err(|error| tracing::warn!("the audit log cannot be written: {error}"))
    };
    let checker = Checker::default();
    let mut turn = Turn::new(&rails, speaker.as_ref(), &checker, &record);
    if let Some(prompt) = wishes.prompt.as_mut().filter(|_| args.rails.is_some()) {
        let admitted = turn
            .admit_prompt(prompt)
            .map_err(|stop| Unmet(format!("{}: {}", refusal("the prompt", &stop), stop.message)))?;
        if admitted != *prompt {
            *prompt = admitted;
            order = Order::new(&pipeline, wishes.clone())?;
        }
    }
    for (path, picture) in args.save_control.iter().zip(&order.control) {
        write_atomically(path, &picture.to_png(false, &[]))?;
    }

    let (mut painter, bars) = (Painter::load_for(Arc::clone(&pipeline), &order, &computer.device)?, &computer.bars);
    let (loaded, mut images, mut blocked, mut step_seconds) =
        (started.elapsed().as_secs_f64(), Vec::new(), Vec::new(), Vec::new());
    let (runs, [height, width]) = (Vec::from_iter(painter.runs(&order, count)), order.sides);
    let phase = format!(
        "Drawing {width}x{height} in {} {} step(s), at guidance {}",
        order.step_count(),
        order.sampler.name(),
        order.guidance
    );
    bars.begin(&phase, (runs.len() * order.step_count()) as u64);
    for numbers in runs {
        let mut last = Instant::now();
        let pictures = painter.paint(&order, seed, numbers.clone(), &mut || {
            step_seconds.push(std::mem::replace(&mut last, Instant::now()).elapsed().as_secs_f64());
            bars.advance(1);
            true
        })?;
        for (number, picture) in numbers.zip(&pictures) {
            let (path, mut settings) = (&outputs[number], order.settings(seed.wrapping_add(number as u64), number));
            if let Err(stop) = turn.screen_image(picture, wishes.prompt.as_deref().unwrap_or_default()) {
                blocked.push(refusal(&path.display().to_string(), &stop));
                continue;
            }
            write_atomically(path, &marking.file(picture, pipeline.is_grey(), &mut settings)?)?;
            images.push(json!({"file": path.to_string_lossy(), "settings": settings}));
        }
    }
    bars.end();
    match &images[..] {
        [] => {}
        [only] => say(format_args!("Wrote {}", only["file"].as_str().unwrap_or_default())),
        [first, ..] => {
            say(format_args!("Wrote {} and {} more", first["file"].as_str().unwrap_or_default(), images.len() - 1))
        }
    }
    let facts = json!({
        "images": images, "blocked": blocked.len(), "load_seconds": loaded,
        "step_seconds": hone_eval::median(step_seconds), "seconds": started.elapsed().as_secs_f64(),
    });
    args.json.then(|| print_json(&facts)).transpose()?;
    blocked.first().map_or(Ok(()), |first| {
        Err(Unmet(format!("{first}; {} of {count} image(s) were not written", blocked.len())).into())
    })
}
