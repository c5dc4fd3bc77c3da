//! The pipelines of `diffusers`: Stable Diffusion, and U-Nets that work on pixels.
//!
//! GGUF has no terms for these, so their weights keep their own names.

mod autoencoder;
mod classes;
mod layers;
mod lora;
mod noising;
mod part;
mod text;
mod unet;

use std::path::{Path, PathBuf};

use hone_graph::Space;
use hone_io::{IoContext, Progress};
use serde_json::{Value as Json, json};

use self::autoencoder::Autoencoder;
pub use self::classes::Classes;
pub use self::layers::Network;
pub use self::noising::{Noising, Prediction, Spacing};
pub use self::text::TextEncoder;
pub use self::unet::Unet;
use self::unet::{CONTROL, Control};
use crate::config::Config;
use crate::folder::{CONFIG, Folder, MAX_TEXT_BYTES, Reader};
use crate::safetensors::{self, Entry};
use crate::save::write_json;
use crate::source::{Place, Source};
use crate::{Error, Hub, Result, Tensors};

pub(crate) const INDEX: &str = "model_index.json";
/// In the folder of a LoRA that hone has trained.
const BASE: &str = "base.json";
const SCHEDULER: &str = "scheduler/scheduler_config.json";
const UNETS: [&str; 2] = ["UNet2DModel", "UNet2DConditionModel"];
#[rustfmt::skip]
const PIPELINES: [&str; 6] = [
    "StableDiffusionPipeline", "StableDiffusionImg2ImgPipeline", "DDPMPipeline", "DDIMPipeline", "PNDMPipeline", "DiffusionPipeline",
];

#[derive(Clone)]
pub struct Pipeline {
    /// The hub id, or the name of the folder.
    pub name: String,
    pub revision: Option<String>,
    pub unet: Unet,
    pub noising: Noising,
    pub text: Option<TextEncoder>,
    pub classes: Option<Classes>,
    /// The names and scales of those that have been added to its weights.
    pub loras: Vec<(String, f32)>,
    /// Whether `diffusers` would run a safety checker on its images. hone does not.
    pub names_checker: bool,
    /// Every file that it was read from.
    pub files: Vec<PathBuf>,
    /// Its own folder or hub id, which for a LoRA's is that of the base.
    pub location: String,
    /// The U-Net's weights, and any ControlNet's.
    stored: Tensors,
    /// With one, the U-Net's weights are new.
    seed: Option<u64>,
    autoencoder: Option<Autoencoder>,
    control: Option<Control>,
    is_int8: bool,
    /// What a trained copy takes over as it is, by the paths within the folder.
    kept_files: Vec<(String, PathBuf)>,
}

/// Whether a folder has a pipeline, or a LoRA for one, and no model of `transformers`.
fn is_in(folder: Folder<'_>) -> Result<bool> {
    is_in_with(folder, &folder.reader().optional_json(CONFIG)?)
}

/// The same, given its `config`, which is null if it has none.
fn is_in_with(folder: Folder<'_>, config: &Json) -> Result<bool> {
    let mut reader = folder.reader();
    let mut has = |name: &str| reader.optional(name).map(|path| path.is_some());
    Ok(config.get("model_type").is_none()
        && (has(INDEX)? || has(BASE)? || UNETS.iter().any(|own| config["_class_name"] == *own)))
}

/// Refuses a folder that has a pipeline, or one piece for it, which is no model by itself.
pub(crate) fn refuse_as_checkpoint(folder: Folder<'_>, config: &Json) -> Result<()> {
    if is_in_with(folder, config)? {
        return Err(Error::MakesImages);
    }
    let is_lora = config.is_null() && matches!(folder, Folder::Local(path) if path.join(lora::WEIGHTS).is_file());
    Err(match config["_class_name"].as_str().filter(|_| config.get("model_type").is_none()) {
        Some("ControlNetModel") => {
            Error::PieceOfPipeline("a ControlNet".into(), "give it as --controlnet of `hone imagine`")
        }
        Some(class) => Error::PieceOfPipeline(format!("the {class:.40}"), "give the folder with model_index.json"),
        None if is_lora => Error::PieceOfPipeline("a LoRA".into(), "give it as --lora of `hone imagine`"),
        None => return Ok(()),
    })
}

impl Pipeline {
    /// A folder or a hub id. The folder of a LoRA that hone has trained opens as its base with that.
    pub fn open(model: &Path, hub: &Hub, progress: &dyn Progress) -> Result<Self> {
        if !model.join(BASE).is_file() {
            return Self::find(model, None, None, hub, progress);
        }
        let (about, Source { name, .. }) =
            (hone_io::read_json::<Json>(&model.join(BASE), MAX_TEXT_BYTES)?, Source::local(model)?.0);
        let lost = |problem: String| {
            Error::Invalid(format!(
                "cannot open the base of {name}: {problem}\nGive the base as the model, and this with --lora."
            ))
        };
        let base =
            about["base"].as_str().filter(|_| about["format_version"].as_u64() <= Some(lora::FORMAT_VERSION.into()));
        let base = base.ok_or_else(|| lost(format!("its {BASE} names none, or is from a newer hone")))?;
        let mut pipeline =
            Self::find(base.as_ref(), None, None, hub, progress).map_err(|error| lost(error.to_string()))?;
        pipeline.add_lora(&model.join(lora::WEIGHTS), name.clone(), 1.0).map(|()| Self { name, ..pipeline })
    }

    /// Whether a path has a pipeline, or else is none and has the form of a hub id.
    pub fn may_be_at(model: &Path) -> Result<bool> {
        match model.is_dir() {
            true => is_in(Folder::Local(model)),
            false => Ok(!model.exists()
                && model.iter().next().is_some_and(|owner| !Path::new(owner).exists())
                && model.to_str().and_then(Hub::parse_id).is_some()),
        }
    }

    /// With a U-Net of random weights. `model` is its config, or a pipeline that gives the rest, and the config too
    /// unless there is another.
    pub fn untrained(
        model: &Path,
        config: Option<&Path>,
        seed: u64,
        hub: &Hub,
        progress: &dyn Progress,
    ) -> Result<Self> {
        if !model.is_file() || config.is_some() {
            return Self::find(model, config, Some(seed), hub, progress);
        }
        let (source, none) = (Source::local(model)?.0, Folder::Local(model));
        Self::read(source, none.reader(), Some(model), Some(seed))
    }

    fn find(
        model: &Path,
        config: Option<&Path>,
        seed: Option<u64>,
        hub: &Hub,
        progress: &dyn Progress,
    ) -> Result<Self> {
        Source::find(model, hub, progress, |source, place| match place {
            Place::Folder(folder) if is_in(folder)? => Self::read(source, folder.reader(), config, seed),
            _ => Err(Error::Unsupported(format!(
                "making images with {}, which is no folder of `diffusers` with a {INDEX},",
                source.name
            ))),
        })
    }

    /// The weights come last, so that a model that would be refused is never downloaded.
    fn read(source: Source, mut reader: Reader<'_>, config: Option<&Path>, seed: Option<u64>) -> Result<Self> {
        let index = reader.optional_json(INDEX)?;
        Config { json: &index, file: INDEX }.one_of("_class_name", &PIPELINES)?;
        // The oldest have no folder for each part.
        let folder = if reader.optional(&format!("unet/{CONFIG}"))?.is_some() { "unet/" } else { "" };
        let json = match config {
            Some(path) => hone_io::read_json(path, MAX_TEXT_BYTES)?,
            None => reader.required_json(&format!("{folder}{CONFIG}"))?,
        };
        let unet = Unet::read(Config { json: &json, file: "the U-Net's config" }, &UNETS)?;
        let (mut text, mut autoencoder) = (None, None);
        match unet.text_width {
            Some(_) if index.is_null() => {
                return Err(Error::Invalid(format!(
                    "a U-Net that reads text needs the rest of its pipeline; give the folder with {INDEX}"
                )));
            }
            Some(_) if unet.classes.is_some() => {
                return Err(Error::Unsupported("a U-Net with both a text and classes".into()));
            }
            Some(_) => {
                text = Some(TextEncoder::read(&mut reader)?);
                autoencoder = Some(Autoencoder::read(Config {
                    json: &reader.required_json("vae/config.json")?,
                    file: "vae/config.json",
                })?);
            }
            None if ![1, 3].contains(&unet.channels) => {
                return Err(Error::Unsupported(format!(
                    "an image of {} channels, unlike one of 1 or 3,",
                    unet.channels
                )));
            }
            None => {}
        }
        let scheduler = [SCHEDULER, "scheduler_config.json"]
            .into_iter()
            .find_map(|name| reader.optional(name).transpose())
            .transpose()?;
        let scheduler = match scheduler {
            Some(path) => hone_io::read_python_json(&path, MAX_TEXT_BYTES)?,
            None => seed.map(|_| Noising::usual_config()).ok_or_else(|| reader.lacks(SCHEDULER))?,
        };
        let noising = Noising::read(Config { json: &scheduler, file: "its scheduler's config" }, text.is_some())?;
        let stored = if seed.is_some() { Tensors::default() } else { part::read_weights(&mut reader, folder, "")? };
        if let Some((text, autoencoder)) = text.as_mut().zip(autoencoder.as_mut()) {
            text.read_weights(&mut reader)?;
            autoencoder.tensors = part::read_weights(&mut reader, "vae/", "")?;
        }
        let is_kept = |(name, _): &&(String, PathBuf)| {
            ["vae/", "text_encoder/", "tokenizer/"].iter().any(|own| name.starts_with(own))
        };
        let mut this = Self {
            name: source.name,
            revision: source.revision,
            location: source.location,
            names_checker: index["safety_checker"][1].is_string(),
            kept_files: reader.files().iter().filter(is_kept).cloned().collect(),
            classes: None,
            files: Vec::new(),
            loras: Vec::new(),
            control: None,
            is_int8: false,
            unet,
            noising,
            text,
            stored,
            seed,
            autoencoder,
        };
        this.check()?;
        this.classes =
            this.unet.classes.filter(|_| seed.is_none()).map(|rows| Classes::read(&mut reader, rows)).transpose()?;
        Ok(Self { files: reader.paths().into_iter().chain(config.map(Path::to_owned)).collect(), ..this })
    }

    fn check(&self) -> Result<()> {
        self.denoiser().and(self.encoder()).and(self.decoder())?;
        let states = self.text_encoder()?.map(|own| own.graph.value(own.graph.outputs[0]).width);
        let hint = self.hint_encoder()?.map(|own| own.graph.value(own.graph.outputs[0]).space);
        Err(Error::Invalid(match &self.autoencoder {
            _ if states != self.unet.text_width => {
                "its text encoder's width is not the U-Net's cross_attention_dim".into()
            }
            Some(own) if own.channels != self.unet.channels => {
                "its VAE's latent_channels are not the U-Net's in_channels".into()
            }
            _ if hint.is_some_and(|own| own != Space::Pixels(self.level())) => {
                "its ControlNet shrinks an image by another factor than its VAE".into()
            }
            _ if self.sides().iter().any(|side| !side.is_multiple_of(self.side_step())) => {
                format!(
                    "its sample_size must be a multiple of {}, to be halved between its blocks",
                    self.unet.side_step()
                )
            }
            _ => return Ok(()),
        }))
    }

    /// Steered by a ControlNet, a folder or a hub id, with this strength.
    pub fn with_control(mut self, model: &Path, scale: f32, hub: &Hub, progress: &dyn Progress) -> Result<Self> {
        Source::find(model, hub, progress, |source, place| {
            let Place::Folder(folder) = place else {
                return Err(Error::Unsupported("a ControlNet in one file, unlike in a folder,".into()));
            };
            let mut reader = folder.reader();
            let unet = Unet::read(
                Config { json: &reader.required_json(CONFIG)?, file: "the ControlNet's config" },
                &["ControlNetModel"],
            )?;
            if !self.unet.suits(&unet) {
                return Err(Error::Invalid(format!(
                    "the ControlNet {} was made for another kind of U-Net than {}'s",
                    source.name, self.name
                )));
            }
            self.stored.by_name.extend(part::read_weights(&mut reader, "", CONTROL)?.by_name);
            self.files.extend(reader.paths());
            self.control = Some(Control { name: source.name, unet, scale });
            self.check().map(|()| self)
        })
    }

    /// For whoever is about to draw with it.
    pub fn warn_of_checker(&self) {
        if self.names_checker {
            tracing::warn!(
                "hone does not run the safety checker of {}; use --rails with `image check output`",
                self.name
            );
        }
    }

    /// Its ControlNet's name and strength.
    pub fn control(&self) -> Option<(&str, f32)> {
        self.control.as_ref().map(|own| (&own.name[..], own.scale))
    }

    /// For a U-Net of random weights, whose table of classes gets a row for each of these.
    pub fn with_classes(mut self, classes: Classes) -> Self {
        (self.unet.classes, self.unet.config["num_class_embeds"]) = (Some(classes.rows()), classes.rows().into());
        Self { classes: Some(classes), ..self }
    }

    /// For images of this height and width.
    pub fn with_sides(mut self, sides: [usize; 2]) -> Self {
        let own @ [height, width] = sides.map(|side| side >> self.level());
        (self.unet.sides, self.unet.config["sample_size"]) =
            (own, if height == width { json!(height) } else { json!(own) });
        self
    }

    /// Its U-Net's matrices are rounded to 8 bits as they are read.
    pub fn into_int8(self) -> Self {
        Self { is_int8: true, ..self }
    }

    pub fn is_int8(&self) -> bool {
        self.is_int8
    }

    /// How often an image's sides are halved to give those of its latents.
    pub fn level(&self) -> usize {
        self.autoencoder.as_ref().map_or(0, Autoencoder::level)
    }

    /// The height and width of the images that it was made for.
    pub fn sides(&self) -> [usize; 2] {
        self.unet.sides.map(|side| side << self.level())
    }

    /// What an image's sides must be multiples of.
    pub fn side_step(&self) -> usize {
        self.unet.side_step() << self.level()
    }

    pub fn is_grey(&self) -> bool {
        self.autoencoder.is_none() && self.unet.channels == 1
    }

    pub fn denoiser(&self) -> Result<Network> {
        let mut network = self.unet.network(&self.stored, self.control.as_ref(), self.seed)?;
        self.is_int8.then(|| network.round_to_int8());
        Ok(network)
    }

    pub fn text_encoder(&self) -> Result<Option<Network>> {
        self.text.as_ref().map(TextEncoder::network).transpose()
    }

    pub fn encoder(&self) -> Result<Option<Network>> {
        self.autoencoder.as_ref().map(Autoencoder::encoder).transpose()
    }

    pub fn decoder(&self) -> Result<Option<Network>> {
        self.autoencoder.as_ref().map(Autoencoder::decoder).transpose()
    }

    pub fn hint_encoder(&self) -> Result<Option<Network>> {
        self.control.as_ref().map(|own| own.unet.hint_network(&self.stored)).transpose()
    }

    /// Its networks, each with its name.
    pub fn parts(&self) -> Result<Vec<(&'static str, Network)>> {
        let all = [
            ("text encoder", self.text_encoder()?),
            ("U-Net", Some(self.denoiser()?)),
            ("VAE encoder", self.encoder()?),
            ("VAE decoder", self.decoder()?),
        ];
        Ok(all.into_iter().filter_map(|(name, own)| Some((name, own?))).collect())
    }

    /// Writes a folder that `diffusers` loads, with these `values` for all the weights of its U-Net.
    pub fn write(&self, network: &Network, values: Vec<(String, Vec<f32>)>, folder: &Path) -> Result<()> {
        let place = |name: &str| {
            let path = folder.join(name);
            std::fs::create_dir_all(path.parent().unwrap_or(folder)).doing("create", folder).map(|()| path)
        };
        for (name, path) in &self.kept_files {
            let mut copy = std::fs::File::create(place(&name.replace(".fp16.", "."))?).doing("write in", folder)?;
            std::fs::File::open(path).and_then(|mut file| std::io::copy(&mut file, &mut copy)).doing("copy", path)?;
        }
        let entry = |(name, values): (String, Vec<f32>)| {
            network.as_stored(&name, values).map(|(tensor, dims)| Entry { dims, ..Entry::of_floats((name, tensor)) })
        };
        safetensors::write(
            &place("unet/diffusion_pytorch_model.safetensors")?,
            values.into_iter().map(entry).collect::<Result<_>>()?,
        )?;
        let (mut config, has_text) = (self.unet.config.clone(), usize::from(self.text.is_some()));
        config["_class_name"] = UNETS[has_text].into();
        // Under an old version, a small sample_size would be taken for a mistake.
        config.as_object_mut().map(|all| all.shift_remove(unet::VERSION));
        write_json(&place("unet/config.json")?, &config)?;
        // An infinity was read as null, and is the default wherever `diffusers` writes one.
        let mut scheduler = self.noising.config.clone();
        scheduler.as_object_mut().into_iter().for_each(|all| all.retain(|_, value| !value.is_null()));
        write_json(&place(SCHEDULER)?, &scheduler)?;
        self.classes.iter().try_for_each(|own| write_json(&place(classes::FILE)?, &json!(own)))?;
        let mut index = json!({
            "_class_name": (["DDPMPipeline", "StableDiffusionPipeline"][has_text]),
            "unet": ["diffusers", UNETS[has_text]],
            "scheduler": ["diffusers", self.noising.class],
        });
        if self.text.is_some() {
            index["vae"] = json!(["diffusers", "AutoencoderKL"]);
            (index["text_encoder"], index["tokenizer"]) =
                (json!(["transformers", "CLIPTextModel"]), json!(["transformers", "CLIPTokenizer"]));
            (index["safety_checker"], index["feature_extractor"]) = (json!([null, null]), json!([null, null]));
            index["requires_safety_checker"] = false.into();
        }
        write_json(&place(INDEX)?, &index)
    }
}
