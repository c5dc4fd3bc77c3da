//! Llama 2 and 3, and models with their architecture such as SmolLM2 and TinyLlama.

use super::{Config, Family, Name, rotary};
use crate::gguf::Metadata;
use crate::{Error, Result};

const fn name(folder: &'static str, gguf: &'static str) -> Name {
    Name { folder, gguf, split_heads: false }
}

pub(super) const FAMILY: Family = Family {
    model_type: "llama",
    architecture: "llama",
    class: "LlamaForCausalLM",
    map_config,
    names: &[
        name("model.embed_tokens", "token_embd"),
        name("model.layers.{}.input_layernorm", "blk.{}.attn_norm"),
        Name { split_heads: true, ..name("model.layers.{}.self_attn.q_proj", "blk.{}.attn_q") },
        Name { split_heads: true, ..name("model.layers.{}.self_attn.k_proj", "blk.{}.attn_k") },
        name("model.layers.{}.self_attn.v_proj", "blk.{}.attn_v"),
        name("model.layers.{}.self_attn.o_proj", "blk.{}.attn_output"),
        name("model.layers.{}.post_attention_layernorm", "blk.{}.ffn_norm"),
        name("model.layers.{}.mlp.gate_proj", "blk.{}.ffn_gate"),
        name("model.layers.{}.mlp.up_proj", "blk.{}.ffn_up"),
        name("model.layers.{}.mlp.down_proj", "blk.{}.ffn_down"),
        name("model.norm", "output_norm"),
        name("lm_head", "output"),
    ],
};

/// Defaults are those of `transformers`.
fn map_config(config: &Config<'_>, metadata: &mut Metadata) -> Result<()> {
    for option in ["attention_bias", "mlp_bias", "rope_interleaved"] {
        if config.flag(option)? == Some(true) {
            return Err(Error::Unsupported(format!("the config option {option}")));
        }
    }
    if let Some(activation) = config.text("hidden_act")?.filter(|name| !["silu", "swish"].contains(name)) {
        return Err(Error::Unsupported(format!("the activation {activation:?}")));
    }
    let context = config.count("max_position_embeddings")?.unwrap_or(2048);
    if config.count("sliding_window")?.is_some_and(|window| window < context) {
        return Err(Error::Unsupported("the config option sliding_window".into()));
    }
    let width = config.required("hidden_size", Config::count)?;
    let heads = config.required("num_attention_heads", Config::count)?;
    let head_dim = config.count("head_dim")?.unwrap_or(width / heads);
    for (key, value) in [
        ("block_count", config.required("num_hidden_layers", Config::count)?),
        ("context_length", context),
        ("embedding_length", width),
        ("feed_forward_length", config.required("intermediate_size", Config::count)?),
        ("vocab_size", config.required("vocab_size", Config::count)?),
        ("attention.head_count", heads),
        ("attention.head_count_kv", config.count("num_key_value_heads")?.unwrap_or(heads)),
        ("rope.dimension_count", head_dim),
    ] {
        metadata.set(&format!("llama.{key}"), value);
    }
    if head_dim != width / heads {
        metadata.set("llama.attention.key_length", head_dim);
        metadata.set("llama.attention.value_length", head_dim);
    }
    metadata.set("llama.attention.layer_norm_rms_epsilon", config.positive("rms_norm_eps")?.unwrap_or(1e-6));
    rotary::map_config(config, "llama", metadata)
}
