//! U-Nets, with or without a text, and the ControlNets that steer them.

use hone_graph::{Index, Shape, Space, Stage, ValueId, Window};
use serde_json::Value as Json;

use super::layers::{Layers, Network, Norms};
use crate::config::{Config, unsupported_option};
use crate::{Error, Result, Tensors};

pub(super) const CONTROL: &str = "controlnet.";
pub(super) const VERSION: &str = "_diffusers_version";
const HINT: &str = "controlnet.controlnet_cond_embedding";
#[rustfmt::skip]
const REFUSED: [&str; 17] = [
    "center_input_sample", "class_embed_type", "addition_embed_type", "encoder_hid_dim", "encoder_hid_dim_type",
    "dual_cross_attention", "only_cross_attention", "mid_block_only_cross_attention", "cross_attention_norm",
    "resnet_skip_time_act", "time_embedding_act_fn", "timestep_post_act", "time_cond_proj_dim", "class_embeddings_concat",
    "reverse_transformer_layers_per_block", "global_pool_conditions", "attn_norm_num_groups",
];
const FIXED: [(&str, &str); 7] = [
    ("act_fn", "silu"),
    ("time_embedding_type", "positional"),
    ("resnet_time_scale_shift", "default"),
    ("downsample_type", "conv"),
    ("upsample_type", "conv"),
    ("attention_type", "default"),
    ("controlnet_conditioning_channel_order", "rgb"),
];

#[derive(Clone)]
pub struct Unet {
    /// Of the images or latents that it was made for: height, then width.
    pub sides: [usize; 2],
    pub channels: usize,
    /// The rows of its table of classes.
    pub classes: Option<usize>,
    /// Of the text's states, if it attends to one.
    pub(super) text_width: Option<usize>,
    pub(super) config: Json,
    widths: Vec<usize>,
    /// For each block on the way down, and on the way up, whether it attends.
    attends: [Vec<bool>; 2],
    /// Whether it has a middle block, and whether that attends.
    middle: Option<bool>,
    layers: usize,
    /// By level. With a text it is the number of heads, and without one their width.
    heads: Option<Vec<usize>>,
    depths: Vec<usize>,
    is_linear: bool,
    norms: Norms,
    before: usize,
    time_width: usize,
    has_cosines_first: bool,
    frequency_shift: f32,
}

/// A ControlNet, and how strongly it steers.
#[derive(Clone)]
pub(super) struct Control {
    pub name: String,
    pub unet: Unet,
    pub scale: f32,
}

/// What the blocks of one U-Net share.
#[derive(Clone, Copy)]
struct Given<'a> {
    prefix: &'a str,
    time: ValueId,
    text: Option<ValueId>,
}

/// Early copies of Stable Diffusion say 32 for their 64, and `diffusers` corrects any so small from before its 0.9.
fn with_true_size(config: &Json) -> Json {
    let minor = config[VERSION].as_str().and_then(|own| own.strip_prefix("0.")?.split('.').next()?.parse::<u32>().ok());
    let mut config = config.clone();
    if minor.is_some_and(|minor| minor < 9) && config["sample_size"].as_u64().is_some_and(|side| side < 64) {
        config["sample_size"] = 64.into();
    }
    config
}

impl Unet {
    /// `classes` are the names in `diffusers` that it may have.
    pub(super) fn read(config: Config<'_>, classes: &[&'static str]) -> Result<Self> {
        let has_text = config.one_of("_class_name", classes)? != "UNet2DModel";
        let corrected = has_text.then(|| with_true_size(config.json));
        let config = Config { json: corrected.as_ref().unwrap_or(config.json), ..config };
        config.refuse(&REFUSED)?;
        config.require_ones(&["mid_block_scale_factor", "resnet_out_scale_factor"])?;
        FIXED.iter().try_for_each(|(key, only)| config.one_of(key, &[only]).map(drop))?;
        let widths = config
            .widths("block_out_channels", if has_text { &[320, 640, 1280, 1280] } else { &[224, 448, 672, 896] })?;
        let attending = if has_text { "CrossAttn" } else { "Attn" };
        let attends = |key: &str, plain: &str| {
            let usual =
                if has_text == (plain == "UpBlock2D") { [false, true, true, true] } else { [true, true, true, false] };
            let kind = |name: &&str| match name.strip_suffix(plain) {
                Some(start) if ["", attending].contains(&start) => Ok(start == attending),
                _ => Err(unsupported_option(&format!("{key} = {name:.40?}"))),
            };
            let all = config.texts(key)?.map_or(Ok(usual.to_vec()), |all| all.iter().map(kind).collect())?;
            let wrong =
                || Error::Invalid(format!("{key} in {} must have one for each of block_out_channels", config.file));
            Some(all).filter(|all| all.len() == widths.len()).ok_or_else(wrong)
        };
        let is_control = config.json["_class_name"] == "ControlNetModel";
        let up = if is_control { Vec::new() } else { attends("up_block_types", "UpBlock2D")? };
        let is_null = |key: &str| config.json.get(key).is_some_and(Json::is_null);
        config.one_of("mid_block_type", &[if has_text { "UNetMidBlock2DCrossAttn" } else { "UNetMidBlock2D" }])?;
        let channels = config.channels("in_channels")?.unwrap_or(if has_text { 4 } else { 3 });
        if !is_control && config.channels("out_channels")?.unwrap_or(if has_text { 4 } else { 3 }) != channels {
            return Err(Error::Unsupported(
                "a U-Net whose in_channels and out_channels differ, as for inpainting,".into(),
            ));
        }
        let heads =
            config.each("num_attention_heads", widths.len())?.or(config.each("attention_head_dim", widths.len())?);
        let sides = config.each("sample_size", 2)?.or(is_control.then(|| vec![1; 2]));
        let sides = sides.ok_or_else(|| Error::Invalid(format!("{} has no sample_size", config.file)))?;
        let (before, depths) = (
            config.whole("downsample_padding")?.unwrap_or(1) as usize,
            config.each("transformer_layers_per_block", widths.len())?,
        );
        if before > 1 || depths.iter().flatten().any(|depth| *depth > 32) {
            return Err(unsupported_option(if before > 1 {
                "downsample_padding"
            } else {
                "transformer_layers_per_block"
            }));
        }
        Ok(Self {
            sides: [sides[0], sides[1]],
            channels,
            classes: config.count("num_class_embeds")?.map(|count| count as usize),
            text_width: has_text.then_some(config.channels("cross_attention_dim")?.unwrap_or(1280)),
            config: config.json.clone(),
            attends: [attends("down_block_types", "DownBlock2D")?, up],
            middle: (!is_null("mid_block_type")).then_some(config.flag("add_attention")?.unwrap_or(true)),
            layers: config.layers("layers_per_block", 2)?,
            heads: heads.or((has_text || !is_null("attention_head_dim")).then(|| vec![8; widths.len()])),
            depths: depths.unwrap_or(vec![1; widths.len()]),
            is_linear: config.is_on("use_linear_projection")?,
            norms: Norms {
                groups: config.channels("norm_num_groups")?.unwrap_or(32),
                epsilon: config.positive("norm_eps")?.unwrap_or(1e-5),
            },
            before,
            time_width: config.channels("time_embedding_dim")?.unwrap_or(4 * widths[0]),
            has_cosines_first: config.flag("flip_sin_to_cos")?.unwrap_or(true),
            frequency_shift: config.number("freq_shift")?.unwrap_or(0.0),
            widths,
        })
    }

    /// What the sides of its input must be multiples of. Only with a text does `diffusers` fit odd ones together.
    pub(super) fn side_step(&self) -> usize {
        if self.text_width.is_some() && self.before == 1 { 1 } else { 1 << (self.widths.len() - 1) }
    }

    /// The row that tells it a timestep.
    pub fn time_features(&self, time: f32) -> Vec<f32> {
        let half = self.widths[0] / 2;
        let angle =
            |at: usize| time * (-(10_000f64.ln() as f32) * at as f32 / (half as f32 - self.frequency_shift)).exp();
        let waves: [fn(f32) -> f32; 2] =
            if self.has_cosines_first { [f32::cos, f32::sin] } else { [f32::sin, f32::cos] };
        let both = waves.into_iter().flat_map(|wave| (0..half).map(angle).map(wave));
        both.chain([0.0]).take(self.widths[0]).collect()
    }

    /// Whether a ControlNet's outputs fit its blocks.
    pub(super) fn suits(&self, control: &Self) -> bool {
        let key = |own: &Self| {
            (own.widths.clone(), own.layers, own.channels, own.text_width, own.has_cosines_first, own.frequency_shift)
        };
        key(self) == key(control) && control.classes.is_none()
    }

    fn embed_time(&self, layers: &mut Layers<'_>, prefix: &str, features: ValueId) -> Result<ValueId> {
        let x = layers.linear(features, &format!("{prefix}time_embedding.linear_1"), self.time_width)?;
        let x = layers.silu(x);
        let mut x = layers.linear(x, &format!("{prefix}time_embedding.linear_2"), self.time_width)?;
        if let Some(rows) = self.classes {
            let table = layers.weight(
                "class_embedding.weight",
                Shape::Small { rows, columns: self.time_width },
                [0.0, 3f32.sqrt()],
            )?;
            let class = layers.graph.embed(table, Index::Token, Space::Sequences);
            x = layers.graph.add(x, class);
        }
        Ok(layers.silu(x))
    }

    fn attend(
        &self,
        layers: &mut Layers<'_>,
        x: ValueId,
        name: &str,
        level: usize,
        text: Option<ValueId>,
    ) -> Result<ValueId> {
        match (text, self.heads.as_ref().map(|all| all[level])) {
            (Some(text), Some(heads)) => {
                layers.transformer([x, text], name, [heads, self.depths[level]], self.is_linear)
            }
            (_, dim) => layers.attention(x, name, dim),
        }
    }

    /// Gives what each step leaves for the way up, and last the middle's result.
    fn descend(
        &self,
        layers: &mut Layers<'_>,
        mut x: ValueId,
        Given { prefix, time, text }: Given<'_>,
    ) -> Result<Vec<ValueId>> {
        let (mut left, last) = (vec![x], self.widths.len() - 1);
        for (level, &width) in self.widths.iter().enumerate() {
            let block = format!("{prefix}down_blocks.{level}");
            for layer in 0..self.layers {
                x = layers.resnet(x, &format!("{block}.resnets.{layer}"), width, Some(time))?;
                if self.attends[0][level] {
                    x = self.attend(layers, x, &format!("{block}.attentions.{layer}"), level, text)?;
                }
                left.push(x);
            }
            if level < last {
                x = layers.halve(x, &block, self.before)?;
                left.push(x);
            }
        }
        if let Some(attends) = self.middle {
            x = layers.resnet(x, &format!("{prefix}mid_block.resnets.0"), self.widths[last], Some(time))?;
            if attends {
                x = self.attend(layers, x, &format!("{prefix}mid_block.attentions.0"), last, text)?;
            }
            x = layers.resnet(x, &format!("{prefix}mid_block.resnets.1"), self.widths[last], Some(time))?;
        }
        Ok([left, vec![x]].concat())
    }

    /// Its inputs are the noisy pixels, the [time](Self::time_features), any text's states, and any ControlNet's hint.
    /// An image's one token is its class.
    pub(super) fn network(&self, stored: &Tensors, control: Option<&Control>, seed: Option<u64>) -> Result<Network> {
        let mut all = Layers::new(stored, self.norms, seed);
        let (layers, first) = (&mut all, self.widths[0]);
        let [noisy, features] =
            [(Space::Pixels(0), self.channels), (Space::Sequences, first)].map(|own| layers.graph.input(own.0, own.1));
        let text = self.text_width.map(|width| layers.graph.input(Space::Tokens, width));
        let given = Given { prefix: "", time: self.embed_time(layers, "", features)?, text };
        let x = layers.convolve(noisy, "conv_in", first)?;
        let mut left = self.descend(layers, x, given)?;
        if let Some(Control { unet, scale, .. }) = control {
            let (hint, time) =
                (layers.graph.input(Space::Pixels(0), first), unet.embed_time(layers, CONTROL, features)?);
            let x = layers.convolve(noisy, &format!("{CONTROL}conv_in"), first)?;
            let x = layers.graph.add(x, hint);
            layers.norms = unet.norms;
            let theirs = unet.descend(layers, x, Given { prefix: CONTROL, time, text })?;
            layers.norms = self.norms;
            for (at, (own, &x)) in left.iter_mut().zip(&theirs).enumerate() {
                let name = if at + 1 == theirs.len() { "mid_block".into() } else { format!("down_blocks.{at}") };
                let more = layers.pointwise(x, &format!("{CONTROL}controlnet_{name}"), layers.graph.width(x))?;
                let more = layers.graph.scale(more, *scale);
                *own = layers.graph.add(*own, more);
            }
        }
        let mut take = || left.pop().expect("the way down left one for each");
        let mut x = take();
        for (number, (level, &width)) in self.widths.iter().enumerate().rev().enumerate() {
            let block = format!("up_blocks.{number}");
            for layer in 0..=self.layers {
                let both = layers.graph.concatenate(x, take());
                x = layers.resnet(both, &format!("{block}.resnets.{layer}"), width, Some(given.time))?;
                if self.attends[1][number] {
                    x = self.attend(layers, x, &format!("{block}.attentions.{layer}"), level, text)?;
                }
            }
            if level > 0 {
                x = layers.double(x, &block)?;
            }
        }
        layers.graph.begin(Stage::Head);
        let output = layers.normed_convolution(x, ["conv_norm_out", "conv_out"], self.channels)?;
        all.finish(output, |name| !name.starts_with(HINT))
    }

    /// Of a ControlNet: from an image's RGB, between 0 and 1, to the hint that is added to its latents.
    pub(super) fn hint_network(&self, stored: &Tensors) -> Result<Network> {
        let config = Config { json: &self.config, file: "its config.json" };
        let widths = config.widths("conditioning_embedding_out_channels", &[16, 32, 96, 256])?;
        let mut layers = Layers::new(stored, self.norms, None);
        let x = layers.graph.input(Space::Pixels(0), 3);
        let mut x = layers.convolve(x, &format!("{HINT}.conv_in"), widths[0])?;
        for (block, &width) in widths.windows(2).flatten().enumerate() {
            let activated = layers.silu(x);
            x = layers.convolve_by(
                activated,
                &format!("{HINT}.blocks.{block}"),
                width,
                Window { stride: 1 + block % 2, before: 1 },
            )?;
        }
        let x = layers.silu(x);
        let hint = layers.convolve(x, &format!("{HINT}.conv_out"), self.widths[0])?;
        layers.finish(hint, |name| name.starts_with(HINT))
    }
}
