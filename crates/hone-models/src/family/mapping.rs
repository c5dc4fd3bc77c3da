//! The parts that config mappings share.

use crate::architecture::{ARCHITECTURE_KEY, Architecture, MAX_BLOCKS, activation_named};
use crate::config::{Config, unsupported_option};
use crate::gguf::{Metadata, Value};
use crate::{Error, Result, Task, Tensors};

pub(super) const ATTENTION_LINEARS: [&str; 4] = ["attn_q", "attn_k", "attn_v", "attn_output"];

/// A config, and what has been made of it so far.
pub(super) struct Mapping<'a> {
    pub config: Config<'a>,
    pub task: Task,
    pub metadata: Metadata,
    /// Tensors that follow from the config.
    pub constants: Tensors,
    /// The last part of the name of each module that has a bias.
    pub biased: Vec<&'static str>,
    /// Tensors that the graph could do without, but that this config calls for.
    pub required: Vec<String>,
    pub is_tied: bool,
    architecture: &'static Architecture,
}

impl<'a> Mapping<'a> {
    pub(super) fn new(config: Config<'a>, architecture: &'static Architecture, task: Task) -> Self {
        let (mut metadata, constants, biased, required) = <(Metadata, _, _, _)>::default();
        metadata.set(ARCHITECTURE_KEY, architecture.name);
        let is_tied = config.json["tie_word_embeddings"] == true;
        Self { config, task, metadata, constants, biased, required, is_tied, architecture }
    }

    pub(super) fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.metadata.set(&format!("{}.{name}", self.architecture.name), value);
    }

    pub(super) fn count(&self, key: &str) -> Result<u32> {
        self.config.required(key, Config::count)
    }

    /// Copies counts from the config's keys to GGUF's.
    pub(super) fn copy(&mut self, keys: &[(&str, &str)]) -> Result<()> {
        keys.iter().try_for_each(|(from, to)| self.count(from).map(|count| self.set(to, count)))
    }

    pub(super) fn epsilon(&mut self, from: &str, to: &str) -> Result<()> {
        self.set(&format!("attention.{to}"), self.config.required(from, Config::positive)?);
        Ok(())
    }

    pub(super) fn blocks(&self) -> Result<usize> {
        match self.count("num_hidden_layers")? as usize {
            blocks if blocks > MAX_BLOCKS => {
                Err(Error::Invalid(format!("it has {blocks} blocks, over the limit of {MAX_BLOCKS}")))
            }
            blocks => Ok(blocks),
        }
    }

    pub(super) fn head_dim(&self) -> Result<u32> {
        Ok(self.config.count("head_dim")?.unwrap_or(self.count("hidden_size")? / self.count("num_attention_heads")?))
    }

    /// The sizes that most configs call by these names.
    pub(super) fn sizes(&mut self) -> Result<()> {
        self.blocks()?;
        self.copy(&[
            ("num_hidden_layers", "block_count"),
            ("max_position_embeddings", "context_length"),
            ("hidden_size", "embedding_length"),
            ("intermediate_size", "feed_forward_length"),
            ("vocab_size", "vocab_size"),
            ("num_attention_heads", "attention.head_count"),
        ])
    }

    /// What a Llama has, less its rotary settings. `activation` is the key for that, and the architecture's own.
    pub(super) fn decoder(&mut self, activation: (&str, &str)) -> Result<()> {
        self.sizes()?;
        self.config.refuse(&["rope_interleaved", "attn_logit_softcapping"])?;
        self.require_causal()?;
        self.activation(activation)?;
        let (heads, head_dim) = (self.count("num_attention_heads")?, self.head_dim()?);
        self.set("attention.head_count_kv", self.config.count("num_key_value_heads")?.unwrap_or(heads));
        if head_dim != self.count("hidden_size")? / heads {
            self.head_size("", head_dim);
        }
        self.biases_if("attention_bias", &ATTENTION_LINEARS)?;
        self.epsilon(
            // Only LFM2 has no default for the usual key.
            if self.config.get("rms_norm_eps").is_some() { "rms_norm_eps" } else { "norm_eps" },
            "layer_norm_rms_epsilon",
        )
    }

    pub(super) fn require_causal(&self) -> Result<()> {
        if self.config.flag("is_causal")? == Some(false) {
            Err(unsupported_option("is_causal = false"))
        } else {
            Ok(())
        }
    }

    pub(super) fn head_size(&mut self, suffix: &str, size: u32) {
        ["key", "value"].iter().for_each(|part| self.set(&format!("attention.{part}_length{suffix}"), size));
    }

    /// Records the activation under `key`, unless it is `usual`.
    pub(super) fn activation(&mut self, (key, usual): (&str, &str)) -> Result<()> {
        let name = self.config.text(key)?.unwrap_or(usual);
        if activation_named(name)? != activation_named(usual)? {
            self.set("hidden_activation", name);
        }
        Ok(())
    }

    pub(super) fn biases_if(&mut self, option: &str, modules: &[&'static str]) -> Result<()> {
        self.biased.extend(if self.config.is_on(option)? { modules } else { &[] });
        Ok(())
    }

    /// For each block, whether `layer_types` calls it `kind`; the other kind is full attention.
    pub(super) fn layers_of_kind(&self, kind: &str, default: impl Fn(usize) -> bool) -> Result<Vec<bool>> {
        let blocks = self.blocks()?;
        let Some(types) = self.config.texts("layer_types")? else { return Ok((0..blocks).map(default).collect()) };
        if types.len() != blocks {
            return Err(Error::Invalid(format!("layer_types has {} entries for {blocks} layers", types.len())));
        }
        match types.iter().find(|found| ![kind, "full_attention"].contains(found)) {
            Some(other) => Err(unsupported_option(&format!("layer_types = {other:?}"))),
            None => Ok(types.iter().map(|found| *found == kind).collect()),
        }
    }

    /// Gives the config's `sliding_window`, if it has one, to the blocks that are marked.
    pub(super) fn window(&mut self, has_window: Vec<bool>) -> Result<()> {
        if let Some(window) =
            self.config.whole("sliding_window")?.filter(|&window| window > 0 && has_window.contains(&true))
        {
            self.set("attention.sliding_window", window);
            self.set("attention.sliding_window_pattern", has_window);
        }
        Ok(())
    }

    pub(super) fn experts(&mut self, chosen_key: &str) -> Result<()> {
        let count_key =
            if self.config.get("num_local_experts").is_some() { "num_local_experts" } else { "num_experts" };
        self.copy(&[(count_key, "expert_count"), (chosen_key, "expert_used_count")])
    }
}
