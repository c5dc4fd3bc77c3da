//! Arguments of the commands that draw images.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use hone_media::drawing::{MOST_GUIDANCE, Marking, Sampler, Signer, Wishes, parse_size};
use hone_media::images::Picture;
use hone_models::Hub;
use hone_models::diffusion::Pipeline;

use crate::Result;
use crate::options::{Usage, between, first_given, one_of};
use crate::terminal::Bars;

const MAX_PEM_BYTES: u64 = 1_000_000;
const MOST_SCALE: f32 = 10.0;
const USUAL_STRENGTH: f32 = 0.8;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Drawing")]
pub struct DrawingArgs {
    /// What guidance steers away from: a text, or a class [default: no text, or the blank class]
    #[arg(long, visible_alias = "negative", value_name = "TEXT")]
    negative_prompt: Option<String>,
    /// How noise is taken off [default: dpm++ for Stable Diffusion, euler for Turbo, ddim for pixels]
    #[arg(long, ignore_case = true, value_parser = one_of(&Sampler::ALL.map(|own| (own.name(), own))))]
    sampler: Option<Sampler>,
    /// In how many steps [default: 20 for Stable Diffusion, 1 for Turbo, 50 for pixels]
    #[arg(long, value_name = "N", value_parser = steps)]
    steps: Option<usize>,
    /// How strongly to follow the prompt; up to 1 is no guidance [default: 7.5 for Stable Diffusion, 1 for Turbo, 2 for classes]
    #[arg(long, visible_alias = "guidance-scale", value_name = "X", value_parser = between(0.0..=MOST_GUIDANCE))]
    guidance: Option<f32>,
    /// In pixels, such as 512x768 [default: the model's, or that of --image or --control-image]
    #[arg(long, value_name = "WxH", value_parser = parse_size)]
    size: Option<[usize; 2]>,
    /// Start from this image
    #[arg(long, visible_alias = "init-image", value_name = "FILE")]
    image: Option<PathBuf>,
    /// The share of the steps that change it [default: 0.8]
    #[arg(long, value_name = "X", requires = "image", value_parser = between(0.001..=1f32))]
    strength: Option<f32>,
    /// A LoRA's safetensors file, folder or hub id; may be given several times
    #[arg(long, visible_alias = "adapter", value_name = "FILE")]
    lora: Vec<PathBuf>,
    /// How strongly: once for all, or once for each [default: 1]
    #[arg(long, value_name = "X", requires = "lora", allow_negative_numbers = true, value_parser = between(-MOST_SCALE..=MOST_SCALE))]
    lora_scale: Vec<f32>,
    /// A ControlNet's folder or hub id
    #[arg(long, value_name = "MODEL", requires = "control_image")]
    controlnet: Option<PathBuf>,
    /// The image that it follows
    #[arg(long, value_name = "FILE", requires = "controlnet")]
    control_image: Option<PathBuf>,
    /// Follow that image's Canny edges, with these thresholds if they are given [default: 100,200]
    #[arg(long, value_name = "LOW,HIGH", requires = "controlnet", num_args = 0..=1, require_equals = true, default_missing_value = "100,200", value_parser = thresholds)]
    canny: Option<[f32; 2]>,
    /// How strongly it steers [default: 1]
    #[arg(long, value_name = "X", requires = "controlnet", value_parser = between(0.0..=MOST_SCALE))]
    control_scale: Option<f32>,
    /// Cut a prompt that is too long, in place of refusing it
    #[arg(long)]
    truncate: bool,
    /// Round the U-Net's weights to 8 bits as they are loaded, for memory
    #[arg(long)]
    int8: bool,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Marks on images")]
pub struct MarkingArgs {
    /// Leave the pixels as the model drew them; the file still says that it is generated
    #[arg(long)]
    no_watermark: bool,
    /// Sign a C2PA manifest with this chain of certificates, in PEM; it needs a build with the feature c2pa
    #[arg(long, value_name = "FILE", requires = "sign_key")]
    sign_cert: Option<PathBuf>,
    /// And with this private key
    #[arg(long, value_name = "FILE", requires = "sign_cert")]
    sign_key: Option<PathBuf>,
}

fn steps(text: &str) -> std::result::Result<usize, String> {
    between(1..=100_000)(text)
}

fn thresholds(text: &str) -> std::result::Result<[f32; 2], &'static str> {
    let both = text.split_once(',').and_then(|(low, high)| low.trim().parse().ok().zip(high.trim().parse().ok()));
    both.filter(|(low, high)| 0.0 <= *low && low <= high)
        .map(Into::into)
        .ok_or("write two rising numbers, such as 100,200")
}

impl MarkingArgs {
    pub fn given(&self) -> Option<&'static str> {
        first_given([("--no-watermark", self.no_watermark), ("--sign-cert", self.sign_cert.is_some())])
    }

    pub fn open(&self) -> Result<Marking> {
        let read = |path: &PathBuf| hone_io::read_text(path, MAX_PEM_BYTES);
        let signer = match self.sign_cert.as_ref().zip(self.sign_key.as_ref()) {
            Some((chain, key)) => Some(Arc::new(Signer::new(read(chain)?.as_bytes(), read(key)?.as_bytes())?)),
            None => None,
        };
        Ok(Marking { skips_watermark: self.no_watermark, signer })
    }
}

impl DrawingArgs {
    /// The settings that [`with`](Self::with) changes. The last two change the weights.
    const VARIED: [&str; 8] =
        ["sampler", "steps", "guidance", "negative-prompt", "size", "strength", "lora-scale", "control-scale"];

    fn given_by_name(&self) -> [(&'static str, bool); 13] {
        [
            ("--sampler", self.sampler.is_some()),
            ("--steps", self.steps.is_some()),
            ("--guidance", self.guidance.is_some()),
            ("--negative-prompt", self.negative_prompt.is_some()),
            ("--size", self.size.is_some()),
            ("--strength", self.strength.is_some()),
            ("--lora-scale", !self.lora_scale.is_empty()),
            ("--control-scale", self.control_scale.is_some()),
            ("--image", self.image.is_some()),
            ("--lora", !self.lora.is_empty()),
            ("--controlnet", self.controlnet.is_some()),
            ("--truncate", self.truncate),
            ("--int8", self.int8),
        ]
    }

    pub fn given(&self) -> Option<&'static str> {
        first_given(self.given_by_name())
    }

    /// The same with one setting changed, and whether that changes the model's weights.
    pub fn with(&self, setting: &str, value: &str) -> std::result::Result<(Self, bool), String> {
        let at = Self::VARIED
            .iter()
            .position(|own| *own == setting)
            .ok_or_else(|| format!("vary one of {}", Self::VARIED.join(", ")))?;
        if self.given_by_name()[at].1 {
            return Err(format!("--{setting} is given too"));
        }
        let mut own = self.clone();
        match setting {
            "sampler" => own.sampler = Some(Sampler::named(value).ok_or("choose from ddpm, ddim, euler and dpm++")?),
            "steps" => own.steps = Some(steps(value)?),
            "guidance" => {
                own.guidance = Some(between(0.0..=MOST_GUIDANCE)(value)?);
                own.negative_prompt.take_if(|_| own.guidance <= Some(1.0));
            }
            "negative-prompt" => own.negative_prompt = Some(value.into()),
            "size" => own.size = Some(parse_size(value)?),
            "strength" if self.image.is_some() => own.strength = Some(between(0.001..=1f32)(value)?),
            "lora-scale" if !self.lora.is_empty() => own.lora_scale = vec![between(-MOST_SCALE..=MOST_SCALE)(value)?],
            "control-scale" if self.controlnet.is_some() => own.control_scale = Some(between(0.0..=MOST_SCALE)(value)?),
            _ => return Err(format!("that does nothing without {}", self.given_by_name()[at + 3].0)),
        }
        Ok((own, setting.ends_with("-scale")))
    }

    pub fn inputs(&self) -> impl Iterator<Item = &Path> {
        self.image.iter().chain(&self.control_image).map(PathBuf::as_path)
    }

    /// With no prompt yet.
    pub fn wishes(&self) -> Result<Wishes> {
        let [start, control] =
            [&self.image, &self.control_image].map(|path| path.as_deref().map(Picture::read).transpose());
        Ok(Wishes {
            negative_prompt: self.negative_prompt.clone(),
            truncates: self.truncate,
            sampler: self.sampler,
            steps: self.steps,
            guidance: self.guidance,
            sides: self.size,
            start: start?.map(|picture| (picture, self.strength.unwrap_or(USUAL_STRENGTH))),
            control: control?.map(|picture| (picture, self.canny)),
            ..Wishes::default()
        })
    }

    pub fn open(&self, model: &Path) -> Result<Arc<Pipeline>> {
        if ![0, 1, self.lora.len()].contains(&self.lora_scale.len()) {
            return Err(Usage("give --lora-scale once, or once for each --lora".into()).into());
        }
        let (hub, bars) = (Hub::from_env(), Bars::default());
        let mut pipeline = Pipeline::open(model, &hub, &bars)?;
        for (lora, &scale) in self.lora.iter().zip(self.lora_scale.iter().cycle().chain(std::iter::repeat(&1.0))) {
            pipeline = pipeline.with_lora(lora, scale, &hub, &bars)?;
        }
        if let Some(control) = &self.controlnet {
            pipeline = pipeline.with_control(control, self.control_scale.unwrap_or(1.0), &hub, &bars)?;
        }
        Ok(Arc::new(if self.int8 { pipeline.into_int8() } else { pipeline }))
    }
}

/// What its weights take, for choosing a device.
pub fn bytes_of(pipeline: &Pipeline) -> u64 {
    pipeline.parts().into_iter().flatten().map(|(_, own)| own.graph.resident_bytes()).sum()
}
