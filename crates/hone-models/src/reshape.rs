//! Smaller models of the same family: with fewer blocks, heads or feed-forward neurons.

use std::collections::BTreeMap;

use serde_json::{Value as Json, json};

use crate::architecture::{Kind, Layer, Mixer, Settings};
use crate::config::Config;
use crate::family::Mapped;
use crate::folder::CONFIG;
use crate::tensors::Tensor;
use crate::{Checkpoint, Error, Result};

/// Those whose config can give a head a size that does not follow from the number of heads.
const WITH_HEAD_SIZE: [&str; 8] =
    ["llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma3_text", "smollm3"];

/// Of every attention layer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HeadCounts {
    pub heads: usize,
    pub kv_heads: usize,
    pub dim: usize,
}

fn layer_type(layer: &Layer) -> &'static str {
    match &layer.mixer {
        Mixer::Attention(heads) if heads.is_local => "sliding_attention",
        Mixer::Attention(_) => "full_attention",
        Mixer::Convolution { .. } => "conv",
        Mixer::Delta(_) => "linear_attention",
    }
}

/// Keeps these outputs of a matrix or of its bias.
fn with_outputs(tensor: Tensor, kept: &[usize]) -> Tensor {
    if tensor.dims.len() == 1 {
        return with_inputs(tensor, kept);
    }
    let (dims, kept) = (vec![kept.len(), tensor.columns()], kept.to_vec());
    tensor.with_rows(dims, move |row| kept[row])
}

fn with_inputs(tensor: Tensor, kept: &[usize]) -> Tensor {
    let (mut dims, kept) = (tensor.dims.clone(), kept.to_vec());
    dims.splice(dims.len() - 1.., [kept.len()]);
    Tensor::of_floats(tensor.float_format(), dims, move |rows| {
        let values = tensor.floats(rows)?;
        Ok(values.chunks_exact(tensor.columns()).flat_map(|row| kept.iter().map(|&at| row[at])).collect())
    })
}

impl Checkpoint {
    /// Its settings and its text model's config, if it can be given another shape. `job` is the subject of a refusal.
    pub(crate) fn shape_for(&self, job: &str) -> Result<(Settings, &Json)> {
        let settings = self.body.settings(&self.tensors)?;
        let kind = match &self.body.origin {
            None => "a GGUF file",
            Some(_) if settings.architecture.kind == Kind::EncoderDecoder => "an encoder-decoder",
            Some(_) if self.architecture == "gemma4" => "a model whose layers share their inputs or caches",
            Some(_) if self.has_adapters() => "a model with an adapter",
            Some(origin) => return Ok((settings, &origin.mapped.config)),
        };
        Err(Error::Unsupported(format!("{job} of {kind}, as {} is,", self.name)))
    }

    /// A null removes its key.
    pub(crate) fn reconfigured(mut self, changes: &Json) -> Result<Self> {
        let origin = self.body.origin.as_mut().expect("its shape can change");
        let part = origin.config.pointer_mut(if origin.mapped.is_multimodal { "/text_config" } else { "" });
        let fields = part.and_then(Json::as_object_mut).expect("it was read as a config");
        for (key, value) in changes.as_object().into_iter().flatten() {
            if value.is_null() {
                fields.shift_remove(key)
            } else {
                fields.insert(key.clone(), value.clone())
            };
        }
        let mapped = Mapped::of(Config { json: &origin.config, file: CONFIG })?;
        for stale in ["attention.sliding_window", "attention.key_length", "attention.value_length", "rope.layers"] {
            self.body.metadata.remove_prefixed(&format!("{}.{stale}", self.architecture));
        }
        self.body.metadata.take_over(&mapped.metadata);
        origin.mapped = mapped;
        self.rebuilt(None)
    }

    /// The model with only these of its blocks, in this order.
    pub fn with_blocks(&self, kept: &[usize]) -> Result<Self> {
        let (settings, config) = self.shape_for("removing layers")?;
        let (model_type, types) =
            (config["model_type"].as_str(), Vec::from_iter(settings.layers.iter().map(layer_type)));
        let count = match model_type {
            Some("gpt2") => "n_layer",
            Some("distilbert") => "n_layers",
            _ => "num_hidden_layers",
        };
        let mut changes = json!({count: kept.len(), "full_attn_idxs": null});
        if config["layer_types"].is_array()
            || types.iter().any(|kind| *kind != types[0])
            || self.architecture == "gemma3"
        {
            changes["layer_types"] = kept.iter().map(|&block| types[block]).collect();
        }
        if model_type == Some("smollm3") {
            let turns =
                |block: usize| matches!(&settings.layers[block].mixer, Mixer::Attention(own) if own.rotary.is_some());
            changes["no_rope_layers"] = kept.iter().map(|&block| u8::from(turns(block))).collect();
        }
        if settings.experts.is_some() {
            let is_dense = |place: &usize| !self.tensors.contains(&format!("blk.{}.ffn_gate_inp.weight", kept[*place]));
            let dense: Vec<_> = (0..kept.len()).filter(is_dense).collect();
            if config.get("mlp_only_layers").is_some() || config.get("decoder_sparse_step").is_some() {
                (changes["mlp_only_layers"], changes["decoder_sparse_step"]) = (dense.into(), 1.into());
            }
        }
        let renamed = |(name, tensor): (&String, &Tensor)| {
            let Some((block, part)) = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.')) else {
                return Some((name.clone(), tensor.clone()));
            };
            let place = kept.iter().position(|own| own.to_string() == block)?;
            Some((format!("blk.{place}.{part}"), tensor.clone()))
        };
        let mut smaller = self.clone();
        smaller.tensors.by_name = self.tensors.by_name.iter().filter_map(renamed).collect::<BTreeMap<_, _>>();
        smaller.reconfigured(&changes)
    }

    fn keep(&mut self, block: usize, module: &str, parts: &[&str], keep: impl Fn(Tensor) -> Tensor) {
        for part in parts {
            if let Some(tensor) = self.tensors.by_name.get_mut(&format!("blk.{block}.{module}.{part}")) {
                *tensor = keep(tensor.clone());
            }
        }
    }

    /// The neurons in each feed-forward layer, of a model in which their number can be lowered.
    pub fn feed_forward_width(&self) -> Result<usize> {
        let settings = self.shape_for("narrowing the feed-forward layers")?.0;
        match settings.experts {
            Some(_) => Err(Error::Unsupported(format!("narrowing the experts of {}", self.name))),
            None => Ok(settings.layers[0].feed_forward),
        }
    }

    /// The model with these neurons in each block, which are equally many.
    pub fn with_neurons(&self, kept: &[Vec<usize>]) -> Result<Self> {
        let (width, mut smaller) = (self.feed_forward_width()?, self.clone());
        for (block, kept) in kept.iter().enumerate() {
            // One matrix may hold the gate too.
            let both: Vec<_> = kept.iter().copied().chain(kept.iter().map(|at| width + at)).collect();
            for module in ["ffn_gate", "ffn_up"] {
                smaller.keep(block, module, &["weight", "bias"], |tensor| {
                    let kept = if tensor.dims[0] == width { kept } else { &both };
                    with_outputs(tensor, kept)
                });
            }
            smaller.keep(block, "ffn_down", &["weight"], |tensor| with_inputs(tensor, kept));
        }
        let count = kept[0].len();
        smaller.reconfigured(&match self.architecture {
            "gpt2" => json!({"n_inner": count}),
            "lfm2" => json!({"intermediate_size": count, "block_ff_dim": null, "block_auto_adjust_ff_dim": false}),
            _ => json!({"intermediate_size": count}),
        })
    }

    /// Its heads now, and with each smaller number of them that `transformers` would accept, most first.
    pub fn head_choices(&self) -> Result<Vec<HeadCounts>> {
        let (settings, config) = self.shape_for("removing heads")?;
        let model_type = config["model_type"].as_str().unwrap_or_default();
        let (Mixer::Attention(own), true) = (&settings.layers[0].mixer, WITH_HEAD_SIZE.contains(&model_type)) else {
            return Err(Error::Unsupported(format!(
                "removing heads of a {model_type} model, whose config fixes them,"
            )));
        };
        let (group, dim) = (own.heads / own.kv_heads, own.dim);
        // Whole groups go where they can, since that shrinks the cache too.
        let with = |heads: usize| match (heads % group, heads % own.kv_heads) {
            _ if heads < own.heads && !settings.width.is_multiple_of(heads) => None,
            (0, _) => Some(HeadCounts { heads, kv_heads: heads / group, dim }),
            (_, 0) => Some(HeadCounts { heads, kv_heads: own.kv_heads, dim }),
            _ => None,
        };
        Ok((1..=own.heads).rev().filter_map(with).collect())
    }

    /// The model with these query heads in each block: whole groups, or equally many of each group.
    pub fn with_heads(&self, kept: &[Vec<usize>]) -> Result<Self> {
        let (HeadCounts { heads, kv_heads, dim }, mut smaller) = (self.head_choices()?[0], self.clone());
        let spread = |heads: &[usize]| Vec::from_iter(heads.iter().flat_map(|head| head * dim..(head + 1) * dim));
        let mut groups = Vec::new();
        for (block, kept) in kept.iter().enumerate() {
            groups = kept.iter().map(|head| head / (heads / kv_heads)).collect();
            groups.dedup();
            for (module, kept) in [("attn_q", kept), ("attn_k", &groups), ("attn_v", &groups)] {
                smaller.keep(block, module, &["weight", "bias"], |tensor| with_outputs(tensor, &spread(kept)));
            }
            smaller.keep(block, "attn_output", &["weight"], |tensor| with_inputs(tensor, &spread(kept)));
        }
        let changes =
            json!({"num_attention_heads": kept[0].len(), "num_key_value_heads": groups.len(), "head_dim": dim});
        smaller.reconfigured(&changes)
    }
}
