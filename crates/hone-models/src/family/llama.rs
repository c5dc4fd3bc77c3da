//! Llama 2 and 3 with their kin, such as SmolLM2, and the families that differ little: Mistral, Mixtral, SmolLM3, Phi-3.

use std::sync::Arc;

use super::layout::{Change, in_layer};
use super::mapping::Mapping;
use super::rotary::Dialect;
use super::{Family, Names};
use crate::Result;
use crate::architecture::{self, Layer, Mixer, Settings};
use crate::config::unsupported_option;

/// Most other decoders use these too.
pub(super) const NAMES: Names = &[
    ("embed_tokens", "token_embd"),
    ("norm", "output_norm"),
    ("lm_head", "output"),
    ("score", "cls.output"),
    ("layers.{}.input_layernorm", "blk.{}.attn_norm"),
    ("layers.{}.self_attn.q_proj", "blk.{}.attn_q"),
    ("layers.{}.self_attn.k_proj", "blk.{}.attn_k"),
    ("layers.{}.self_attn.v_proj", "blk.{}.attn_v"),
    ("layers.{}.self_attn.qkv_proj", "blk.{}.attn_qkv"),
    ("layers.{}.self_attn.q_norm", "blk.{}.attn_q_norm"),
    ("layers.{}.self_attn.k_norm", "blk.{}.attn_k_norm"),
    ("layers.{}.self_attn.o_proj", "blk.{}.attn_output"),
    ("layers.{}.post_attention_layernorm", "blk.{}.ffn_norm"),
    ("layers.{}.mlp.gate_proj", "blk.{}.ffn_gate"),
    ("layers.{}.mlp.up_proj", "blk.{}.ffn_up"),
    ("layers.{}.mlp.gate_up_proj", "blk.{}.ffn_up"),
    ("layers.{}.mlp.down_proj", "blk.{}.ffn_down"),
    ("layers.{}.mlp.gate", "blk.{}.ffn_gate_inp"),
    ("layers.{}.mlp.experts.{}.gate_proj", "blk.{}.ffn_gate_exps.{}"),
    ("layers.{}.mlp.experts.{}.up_proj", "blk.{}.ffn_up_exps.{}"),
    ("layers.{}.mlp.experts.{}.down_proj", "blk.{}.ffn_down_exps.{}"),
    ("layers.{}.mlp.experts.gate_up_proj", "blk.{}.ffn_gate_up_exps.weight"),
    ("layers.{}.mlp.experts.down_proj", "blk.{}.ffn_down_exps.weight"),
];

const MIXTRAL_NAMES: Names = &[
    ("layers.{}.block_sparse_moe.gate", "blk.{}.ffn_gate_inp"),
    ("layers.{}.block_sparse_moe.experts.{}.w1", "blk.{}.ffn_gate_exps.{}"),
    ("layers.{}.block_sparse_moe.experts.{}.w2", "blk.{}.ffn_down_exps.{}"),
    ("layers.{}.block_sparse_moe.experts.{}.w3", "blk.{}.ffn_up_exps.{}"),
    ("layers.{}.block_sparse_moe.experts.gate_up_proj", "blk.{}.ffn_gate_up_exps.weight"),
    ("layers.{}.block_sparse_moe.experts.down_proj", "blk.{}.ffn_down_exps.weight"),
];

pub(super) const SILU: (&str, &str) = ("hidden_act", "silu");
pub(super) const DEFAULTS: &str = r#"{
    "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
    "num_attention_heads": 32, "max_position_embeddings": 2048, "rms_norm_eps": 1e-6
}"#;
const MISTRAL_DEFAULTS: &str =
    r#"{"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}"#;

pub(super) const LLAMA: Family = Family {
    model_types: &["llama"],
    architecture: &architecture::LLAMA,
    defaults: &[DEFAULTS],
    map_config: |mapping| {
        // A Llama of `transformers` ignores this, and its makers cannot have meant that.
        if mapping
            .config
            .count("sliding_window")?
            .is_some_and(|window| mapping.count("max_position_embeddings").is_ok_and(|context| window < context))
        {
            return Err(unsupported_option("sliding_window"));
        }
        llama(mapping)
    },
    names: &[NAMES],
    rearrange: interleave_halves,
};

pub(super) const MISTRAL: Family = Family {
    model_types: &["mistral"],
    defaults: &[DEFAULTS, MISTRAL_DEFAULTS, r#"{"sliding_window": 4096}"#],
    map_config: mistral,
    ..LLAMA
};

pub(super) const MIXTRAL: Family = Family {
    model_types: &["mixtral"],
    defaults: &[
        DEFAULTS,
        MISTRAL_DEFAULTS,
        r#"{"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts": 8, "num_experts_per_tok": 2}"#,
    ],
    map_config: |mapping| mistral(mapping).and(mapping.experts("num_experts_per_tok")),
    names: &[MIXTRAL_NAMES, NAMES],
    ..LLAMA
};

pub(super) const SMOLLM3: Family = Family {
    model_types: &["smollm3"],
    architecture: &architecture::SMOLLM3,
    defaults: &[
        DEFAULTS,
        r#"{
        "vocab_size": 128256, "hidden_size": 2048, "num_hidden_layers": 36, "num_attention_heads": 16,
        "num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6, "no_rope_layer_interval": 4,
        "tie_word_embeddings": true
    }"#,
    ],
    map_config: smollm3,
    ..LLAMA
};

pub(super) const PHI3: Family = Family {
    model_types: &["phi3"],
    architecture: &architecture::PHI3,
    defaults: &[
        DEFAULTS,
        r#"{
        "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5
    }"#,
    ],
    map_config: |mapping| {
        mapping.decoder(SILU)?;
        mapping.window(vec![true; mapping.blocks()?])?;
        mapping.rotary(Dialect { may_be_partial: true, has_old_names: true, ..Dialect::PLAIN })
    },
    ..LLAMA
};

fn llama(mapping: &mut Mapping<'_>) -> Result<()> {
    mapping.decoder(SILU)?;
    mapping.biases_if("mlp_bias", &["ffn_gate", "ffn_up", "ffn_down"])?;
    mapping.rotary(Dialect::PLAIN)
}

fn mistral(mapping: &mut Mapping<'_>) -> Result<()> {
    llama(mapping)?;
    mapping.window(mapping.layers_of_kind("sliding_attention", |_| true)?)
}

fn smollm3(mapping: &mut Mapping<'_>) -> Result<()> {
    llama(mapping)?;
    let blocks = mapping.blocks()?;
    let all_but_each = |period: u32| (1..=blocks as u32).map(|count| !count.is_multiple_of(period)).collect::<Vec<_>>();
    // In spite of its name, this list marks the layers that do have positions.
    let turns = match mapping.config.wholes("no_rope_layers")? {
        Some(list) => list.into_iter().take(blocks).map(|flag| flag > 0).collect(),
        None => all_but_each(mapping.count("no_rope_layer_interval")?),
    };
    let uses_window = mapping.config.is_on("use_sliding_window")?;
    mapping.window(
        mapping.layers_of_kind("sliding_attention", |block| uses_window && turns.get(block) == Some(&false))?,
    )?;
    if turns != all_but_each(4) {
        mapping.set("rope.layers", turns);
    }
    Ok(())
}

/// A folder turns a value from each half of a head together, but GGUF's Llama turns neighbours.
fn interleave_halves(settings: &Settings, name: &str) -> Vec<Change> {
    let layer = in_layer(settings, name).filter(|_| settings.architecture.pairs_neighbours());
    let Some((Layer { mixer: Mixer::Attention(heads), .. }, part)) = layer else { return Vec::new() };
    let (dim, count) = (heads.dim, if part.starts_with("attn_q.") { heads.heads } else { heads.kv_heads });
    let (len, source) = (count * dim, Arc::new(move |at: usize| at / dim * dim + at % 2 * (dim / 2) + at % dim / 2));
    match part {
        "attn_q.weight" | "attn_k.weight" => vec![Change::Rows { len, source }],
        "attn_q.bias" | "attn_k.bias" => vec![Change::Columns { len, run: 1, source }],
        _ => Vec::new(),
    }
}
