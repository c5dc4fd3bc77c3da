//! GPT-2.

use super::Family;
use super::layout::Change;
use super::mapping::Mapping;
use crate::Result;
use crate::architecture::{self, Settings};

const LINEARS: [&str; 4] = ["attn_qkv", "attn_output", "ffn_up", "ffn_down"];

pub(super) const GPT2: Family = Family {
    model_types: &["gpt2"],
    architecture: &architecture::GPT2,
    defaults: &[r#"{
        "vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12,
        "layer_norm_epsilon": 1e-5, "tie_word_embeddings": true
    }"#],
    map_config,
    names: &[&[
        ("wte", "token_embd"),
        ("wpe", "position_embd"),
        ("ln_f", "output_norm"),
        ("lm_head", "output"),
        ("score", "cls.output"),
        ("h.{}.ln_1", "blk.{}.attn_norm"),
        ("h.{}.attn.c_attn", "blk.{}.attn_qkv"),
        ("h.{}.attn.c_proj", "blk.{}.attn_output"),
        ("h.{}.ln_2", "blk.{}.ffn_norm"),
        ("h.{}.mlp.c_fc", "blk.{}.ffn_up"),
        ("h.{}.mlp.c_proj", "blk.{}.ffn_down"),
    ]],
    rearrange: transpose,
};

fn map_config(mapping: &mut Mapping<'_>) -> Result<()> {
    mapping.config.refuse(&["scale_attn_by_inverse_layer_idx", "add_cross_attention"])?;
    mapping.require_causal()?;
    mapping.copy(&[
        ("n_layer", "block_count"),
        ("n_positions", "context_length"),
        ("n_embd", "embedding_length"),
        ("n_head", "attention.head_count"),
        ("vocab_size", "vocab_size"),
    ])?;
    mapping.set(
        "feed_forward_length",
        mapping.config.count("n_inner")?.unwrap_or(mapping.count("n_embd")?.saturating_mul(4)),
    );
    if mapping.config.flag("scale_attn_weights")? == Some(false) {
        mapping.set("attention.scale", 1f32);
    }
    mapping.biased.extend(LINEARS.iter().chain(&["attn_norm", "ffn_norm", "output_norm"]));
    mapping.activation(("activation_function", "gelu_new"))?;
    mapping.epsilon("layer_norm_epsilon", "layer_norm_epsilon")
}

fn transpose(_: &Settings, name: &str) -> Vec<Change> {
    let is_linear = LINEARS.iter().any(|linear| name.ends_with(&format!("{linear}.weight")));
    Vec::from_iter(is_linear.then_some(Change::Transposed))
}
