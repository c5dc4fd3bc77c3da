//! What is asked of a model, checked and with every default filled in.

use std::path::Path;

use hone_io::{Sha256, warn_once};
use hone_models::diffusion::{Pipeline, Spacing};
use serde_json::{Value, json};

use super::sampler::{Sampler, Step};
use crate::images::Picture;
use crate::{Error, Result};

pub const MOST_SIDE: usize = 4096;
pub const MOST_GUIDANCE: f32 = 100.0;
/// Raised when a field of an image's settings changes its meaning or goes; new fields do not raise it.
const FORMAT_VERSION: u32 = 1;

/// Noise to start from, for one image or more.
#[derive(Clone)]
pub struct Latents {
    /// Channels, height and width.
    dims: [usize; 3],
    values: Vec<f32>,
}

impl Latents {
    pub fn read(path: &Path) -> Result<Self> {
        match hone_models::read_floats(path, "latents")? {
            (dims, values) if let [_, channels, height, width] | [channels, height, width] = dims[..] => {
                Ok(Self { dims: [channels, height, width], values })
            }
            (dims, _) => Err(Error::unreadable(
                &path.display().to_string(),
                format!("its latents have the shape {dims:?}, and not [images, channels, height, width]"),
            )),
        }
    }

    pub fn count(&self) -> usize {
        self.values.len() / self.dims.iter().product::<usize>()
    }

    /// Pixel by pixel.
    pub(super) fn of_image(&self, number: usize) -> Vec<f32> {
        let [channels, height, width] = self.dims;
        let own = &self.values[number * channels * height * width..];
        (0..height * width)
            .flat_map(|pixel| (0..channels).map(move |channel| own[channel * height * width + pixel]))
            .collect()
    }
}

/// Whatever is `None` gets a default that suits the model.
#[derive(Clone, Default)]
pub struct Wishes {
    /// A text, or the name of a class.
    pub prompt: Option<String>,
    pub negative_prompt: Option<String>,
    pub truncates: bool,
    pub sampler: Option<Sampler>,
    pub steps: Option<usize>,
    pub guidance: Option<f32>,
    /// Height, then width.
    pub sides: Option<[usize; 2]>,
    /// An image to start from, and the share of the steps that change it.
    pub start: Option<(Picture, f32)>,
    /// What a ControlNet follows, and the thresholds if that is its edges.
    pub control: Option<(Picture, Option<[f32; 2]>)>,
    pub latents: Option<Latents>,
}

/// Reads `WIDTHxHEIGHT`, or the side of a square, as a height and a width.
pub fn parse_size(text: &str) -> Result<[usize; 2], String> {
    let (width, height) = text.split_once(['x', 'X', '×']).unwrap_or((text, text));
    let [height, width] =
        [height, width].map(|side| side.trim().parse().ok().filter(|own| (1..=MOST_SIDE).contains(own)));
    height
        .zip(width)
        .map(Into::into)
        .ok_or_else(|| format!("write a width and a height of at most {MOST_SIDE}, such as 512x768"))
}

pub struct Order {
    pub sides: [usize; 2],
    pub guidance: f32,
    pub sampler: Sampler,
    /// The prompt's tokens, and under guidance those that are steered away from.
    pub(super) tokens: Vec<Vec<u32>>,
    pub(super) steps: Vec<Step>,
    pub(super) start: Option<Picture>,
    pub control: Option<Picture>,
    pub(super) latents: Option<Latents>,
    settings: Value,
}

fn refuse<T>(problem: String) -> Result<T> {
    Err(Error::Usage(problem))
}

/// The sampler, steps and guidance that a model is used with unless others are asked for.
pub fn usual_sampling(pipeline: &Pipeline) -> (Sampler, usize, f32) {
    let noising = &pipeline.noising;
    let is_turbo = noising.class.starts_with("Euler") && noising.spacing == Some(Spacing::Trailing);
    match (&pipeline.text, &pipeline.classes) {
        (Some(_), _) if is_turbo => (Sampler::Euler, 1, 1.0),
        (Some(_), _) => (Sampler::DpmPlusPlus, 20, 7.5),
        (_, Some(classes)) if classes.blank.is_some() => (Sampler::DpmPlusPlus, 20, 2.0),
        _ => (Sampler::Ddim, 50, 1.0),
    }
}

fn tokens(pipeline: &Pipeline, wishes: &Wishes, is_guided: bool) -> Result<Vec<Vec<u32>>> {
    let (name, negative) = (&pipeline.name, wishes.negative_prompt.as_deref().filter(|own| !own.is_empty()));
    if negative.is_some() && !is_guided {
        return refuse("a negative prompt does nothing unless the guidance is over 1".into());
    }
    match (&pipeline.text, &pipeline.classes, wishes.prompt.as_deref()) {
        (Some(_), _, None) => refuse(format!("{name} needs a prompt")),
        (Some(text), _, Some(prompt)) => {
            let both = [("the prompt", prompt), ("the negative prompt", negative.unwrap_or_default())];
            let read = |(what, own)| {
                text.tokens(own, wishes.truncates).or_else(|error| refuse(format!("{what} cannot be read: {error}")))
            };
            both.into_iter().take(1 + usize::from(is_guided)).map(read).collect()
        }
        (_, Some(classes), prompt) => {
            let unknown = || Error::Usage(format!("{name} draws a class; name one of {}", classes.listed()));
            let (own, other) = (
                prompt.and_then(|own| classes.find(own)).ok_or_else(unknown)?,
                negative.map(|own| classes.find(own).ok_or_else(unknown)),
            );
            match other.transpose()?.or(classes.blank) {
                _ if !is_guided => Ok(vec![vec![own]]),
                Some(other) => Ok(vec![vec![own], vec![other]]),
                None => refuse(format!(
                    "{name} has no blank class for guidance to steer away from; name one as the negative prompt"
                )),
            }
        }
        (.., prompt) if is_guided || prompt.is_some_and(|own| !own.trim().is_empty()) => {
            refuse(format!("{name} is unconditional, so it takes no prompt and no guidance"))
        }
        _ => Ok(vec![vec![0]]),
    }
}

fn sides(pipeline: &Pipeline, wishes: &Wishes) -> Result<[usize; 2]> {
    let (step, given) =
        (pipeline.side_step(), wishes.start.as_ref().map(|own| &own.0).or(wishes.control.as_ref().map(|own| &own.0)));
    let of_latents = wishes.latents.as_ref().map(|own| [1, 2].map(|axis| own.dims[axis] << pipeline.level()));
    // A model of pixels knows one size. For any other, a photograph is brought down to about its area.
    let of_picture = given.filter(|_| pipeline.text.is_some()).map(|own| {
        let scale = (2.0 * pipeline.sides().iter().product::<usize>() as f64 / (own.width * own.height) as f64).sqrt();
        let scale = if scale >= 1.0 { 1.0 } else { scale / 2f64.sqrt() };
        [own.height, own.width].map(|side| ((side as f64 * scale) as usize / step).max(1) * step)
    });
    let sides @ [height, width] = wishes.sides.or(of_latents).or(of_picture).unwrap_or(pipeline.sides());
    let wanted = [pipeline.unet.channels, height >> pipeline.level(), width >> pipeline.level()];
    match &wishes.latents {
        _ if sides.iter().any(|side| !side.is_multiple_of(step) || *side > MOST_SIDE) => {
            refuse(format!("the size is {width}x{height}, but both must be multiples of {step}, up to {MOST_SIDE}"))
        }
        Some(own) if own.dims != wanted => {
            refuse(format!("the latents of an image have the shape {:?}, and this one needs {wanted:?}", own.dims))
        }
        _ => Ok(sides),
    }
}

impl Order {
    pub fn new(pipeline: &Pipeline, wishes: Wishes) -> Result<Self> {
        let (usual, sides) = (usual_sampling(pipeline), sides(pipeline, &wishes)?);
        let (sampler, guidance) = (wishes.sampler.unwrap_or(usual.0), wishes.guidance.unwrap_or(usual.2).max(1.0));
        let (most, strength) = (sampler.most_steps(&pipeline.noising), wishes.start.as_ref().map(|own| own.1));
        // Even the fewest steps must leave one that changes the image.
        let steps =
            wishes.steps.unwrap_or(usual.1.max(strength.map_or(1, |own| own.recip().ceil() as usize)).min(most));
        // As it was typed, so that 0.7 of 10 steps are 7.
        let as_typed = |own: f32| own.to_string().parse::<f64>().unwrap_or_default();
        let taken = strength.map_or(steps, |own| (steps as f64 * as_typed(own)) as usize).min(steps);
        if !(1..=most).contains(&steps) {
            return refuse(format!("{} takes from 1 to {most} steps with this model", sampler.name()));
        }
        if taken == 0 {
            return refuse(format!(
                "at this strength none of the {steps} step(s) is taken; raise the strength or the steps"
            ));
        }
        if pipeline.control().is_some() != wishes.control.is_some() {
            return refuse("a ControlNet and the image that it follows go together".into());
        }
        // As in `diffusers`, its noise is not estimated again from the clipped image, so the two drift apart.
        if sampler == Sampler::Ddim && guidance > 1.0 && pipeline.noising.limit.is_some() {
            warn_once!("with guidance and this model's clip_sample, ddim gets worse with more steps; prefer dpm++");
        }
        let (tokens, thresholds) =
            (tokens(pipeline, &wishes, guidance > 1.0)?, wishes.control.as_ref().and_then(|own| own.1));
        let start = wishes.start.map(|(picture, _)| picture.fitted(sides, true));
        let control = wishes.control.map(|(picture, _)| picture.fitted(sides, true));
        let control = control.map(|picture| thresholds.map_or_else(|| picture.clone(), |own| picture.edges(own)));
        let digest = |picture: &Option<Picture>| picture.as_ref().map(|own| Sha256::of(&own.rgb()));
        let scaled = |(name, scale): (&str, f32)| json!({"name": name, "scale": as_typed(scale)});
        let mut settings = json!({
            "format_version": FORMAT_VERSION, "hone_version": env!("CARGO_PKG_VERSION"),
            "model": pipeline.name, "revision": pipeline.revision, "int8": pipeline.is_int8().then_some(true),
            "prompt": wishes.prompt, "negative_prompt": wishes.negative_prompt,
            "sampler": sampler.name(), "steps": steps, "guidance": as_typed(guidance), "width": sides[1], "height": sides[0],
            "loras": (!pipeline.loras.is_empty()).then(|| Value::from_iter(pipeline.loras.iter().map(|own| scaled((&own.0, own.1))))),
            "controlnet": pipeline.control().map(scaled), "canny": thresholds, "control_sha256": digest(&control),
            "strength": strength.map(as_typed), "image_sha256": digest(&start),
        });
        settings.as_object_mut().into_iter().for_each(|all| all.retain(|_, value| !value.is_null()));
        let steps = sampler.plan(&pipeline.noising, steps, taken);
        Ok(Self { sides, guidance, sampler, tokens, steps, start, control, latents: wishes.latents, settings })
    }

    pub fn step_count(&self) -> usize {
        self.steps.len()
    }

    /// What makes one image again. The `number` says which of any given latents it has.
    pub fn settings(&self, seed: u64, number: usize) -> Value {
        let mut own = self.settings.clone();
        own["seed"] = seed.into();
        if let Some(latents) = &self.latents {
            own["latents_sha256"] =
                Sha256::of(&Vec::from_iter(latents.of_image(number).iter().flat_map(|own| own.to_le_bytes()))).into();
        }
        own
    }
}
