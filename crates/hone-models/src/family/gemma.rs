//! The text models of Gemma 3 and Gemma 4.

use super::layout::Change;
use super::mapping::Mapping;
use super::rotary::Dialect;
use super::{Family, Names, llama};
use crate::Result;
use crate::architecture::{self, rotary::DIVISORS};
use crate::config::{Config, unsupported_option};

const DEFAULTS: &str = r#"{
    "hidden_size": 2304, "intermediate_size": 9216, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
    "max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "tie_word_embeddings": true, "sliding_window_pattern": 6
}"#;

const NAMES: Names = &[
    ("embed_tokens_per_layer", "per_layer_token_embd"),
    ("per_layer_model_projection", "per_layer_model_proj"),
    ("per_layer_projection_norm", "per_layer_proj_norm"),
    ("layers.{}.post_attention_layernorm", "blk.{}.post_attention_norm"),
    ("layers.{}.pre_feedforward_layernorm", "blk.{}.ffn_norm"),
    ("layers.{}.post_feedforward_layernorm", "blk.{}.post_ffw_norm"),
    ("layers.{}.per_layer_input_gate", "blk.{}.inp_gate"),
    ("layers.{}.per_layer_projection", "blk.{}.proj"),
    ("layers.{}.post_per_layer_input_norm", "blk.{}.post_norm"),
    ("layers.{}.layer_scalar", "blk.{}.layer_output_scale.weight"),
    ("layers.{}.router.proj", "blk.{}.ffn_gate_inp"),
    ("layers.{}.router.scale", "blk.{}.ffn_gate_inp.scale"),
    ("layers.{}.router.per_expert_scale", "blk.{}.ffn_down_exps.scale"),
    ("layers.{}.experts.gate_up_proj", "blk.{}.ffn_gate_up_exps.weight"),
    ("layers.{}.experts.down_proj", "blk.{}.ffn_down_exps.weight"),
    ("layers.{}.experts.{}.gate_proj", "blk.{}.ffn_gate_exps.{}"),
    ("layers.{}.experts.{}.up_proj", "blk.{}.ffn_up_exps.{}"),
    ("layers.{}.experts.{}.down_proj", "blk.{}.ffn_down_exps.{}"),
    ("layers.{}.pre_feedforward_layernorm_2", "blk.{}.pre_ffw_norm_2"),
    ("layers.{}.post_feedforward_layernorm_1", "blk.{}.post_ffw_norm_1"),
    ("layers.{}.post_feedforward_layernorm_2", "blk.{}.post_ffw_norm_2"),
];

pub(super) const GEMMA3: Family = Family {
    model_types: &["gemma3_text"],
    architecture: &architecture::GEMMA3,
    defaults: &[
        DEFAULTS,
        r#"{
        "vocab_size": 262208, "num_hidden_layers": 26, "query_pre_attn_scalar": 256, "sliding_window": 4096, "rope_theta": 1e6
    }"#,
    ],
    map_config: gemma3,
    names: &[NAMES, llama::NAMES],
    rearrange: |_, name| add_one_to_gains(name),
};

pub(super) const GEMMA4: Family = Family {
    model_types: &["gemma4_text"],
    architecture: &architecture::GEMMA4,
    defaults: &[
        DEFAULTS,
        r#"{
        "vocab_size": 262144, "num_hidden_layers": 30, "sliding_window": 512, "hidden_size_per_layer_input": 256,
        "global_head_dim": 512,
        "rope_parameters": {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}
    }"#,
    ],
    map_config: gemma4,
    rearrange: |_, _| Vec::new(),
    ..GEMMA3
};

/// For norms that are stored as their difference from one.
pub(super) fn add_one_to_gains(name: &str) -> Vec<Change> {
    Vec::from_iter(
        name.ends_with("norm.weight").then_some(Change::Values([|difference| 1.0 + difference, |gain| gain - 1.0])),
    )
}

/// Gives the layers that have a window.
fn common(mapping: &mut Mapping<'_>) -> Result<Vec<bool>> {
    mapping.decoder(("hidden_activation", "gelu_pytorch_tanh"))?;
    if mapping.config.is_set("use_bidirectional_attention")
        && mapping.config.json["use_bidirectional_attention"] != "vision"
    {
        return Err(unsupported_option("use_bidirectional_attention"));
    }
    if let Some(limit) = mapping.config.positive("final_logit_softcapping")? {
        mapping.set("final_logit_softcapping", limit);
    }
    mapping.local_rotary("rope_local_base_freq")?;
    mapping.copy(&[("sliding_window", "attention.sliding_window")])?;
    let period = mapping.count("sliding_window_pattern")? as usize;
    mapping.layers_of_kind("sliding_attention", |block| !(block + 1).is_multiple_of(period))
}

fn gemma3(mapping: &mut Mapping<'_>) -> Result<()> {
    let has_window = common(mapping)?;
    let implied = match has_window.len() {
        62 => mapping.count("hidden_size")? / mapping.count("num_attention_heads")?,
        _ => mapping.head_dim()?,
    };
    let square = mapping.config.required("query_pre_attn_scalar", Config::positive)?;
    if square != implied as f32 {
        mapping.set("attention.scale", 1.0 / square.sqrt());
    }
    mapping.set("attention.sliding_window_pattern", has_window);
    mapping.rotary(Dialect::PLAIN)
}

fn gemma4(mapping: &mut Mapping<'_>) -> Result<()> {
    let (mut has_window, config) = (common(mapping)?, mapping.config);
    // `transformers` insists on this.
    has_window.last_mut().into_iter().for_each(|last| *last = false);
    let (blocks, local) = (has_window.len(), [mapping.head_dim()?, mapping.count("num_key_value_heads")?]);
    let full = full_attention_heads(mapping, &has_window, local)?;
    mapping.head_size("_swa", local[0]);
    mapping.head_size("", full[0]);
    mapping.set(
        "attention.head_count_kv",
        has_window.iter().map(|&is_local| if is_local { local[1] } else { full[1] }).collect::<Vec<_>>(),
    );
    mapping.set("rope.dimension_count_swa", local[0]);
    mapping.rotary_of_heads(Dialect::PLAIN, full[0])?;
    // llama.cpp wants the divisors even if they do nothing.
    if !mapping.constants.contains(DIVISORS) {
        mapping.constant(DIVISORS, vec![1.0; full[0] as usize / 2])?;
    }

    let (sharing, inner) = (config.whole("num_kv_shared_layers")?.unwrap_or(0), mapping.count("intermediate_size")?);
    let first_sharing = blocks.saturating_sub(sharing as usize);
    mapping.set("attention.shared_kv_layers", sharing);
    if config.is_on("use_double_wide_mlp")? {
        let widths = (0..blocks).map(|block| inner.saturating_mul(if block < first_sharing { 1 } else { 2 }));
        mapping.set("feed_forward_length", widths.collect::<Vec<_>>());
    }
    let values_are_keys = config.is_on("attention_k_eq_v")?;
    let with_values = (0..first_sharing).filter(|&block| has_window[block] || !values_are_keys);
    mapping.required.extend(with_values.map(|block| format!("blk.{block}.attn_v.weight")));
    mapping.set("attention.sliding_window_pattern", has_window);
    mapping.set("embedding_length_per_layer_input", config.whole("hidden_size_per_layer_input")?.unwrap_or(0));
    if config.is_on("enable_moe_block")? {
        mapping.experts("top_k_experts")?;
        let key = if config.get("moe_intermediate_size").is_some() {
            "moe_intermediate_size"
        } else {
            "expert_intermediate_size"
        };
        mapping.copy(&[(key, "expert_feed_forward_length")])?;
        mapping.required.extend((0..blocks).map(|block| format!("blk.{block}.ffn_down_exps.scale")));
    }
    Ok(())
}

/// The head size and the KV heads of the layers without a window, which newer configs list layer by layer.
fn full_attention_heads(mapping: &Mapping<'_>, has_window: &[bool], local: [u32; 2]) -> Result<[u32; 2]> {
    let config = mapping.config;
    let Some(listed) = config.get("per_layer_config").and_then(|listed| listed.as_object()) else {
        let kv_heads = config.count("num_global_key_value_heads")?.filter(|_| config.json["attention_k_eq_v"] == true);
        return Ok([mapping.count("global_head_dim")?, kv_heads.unwrap_or(local[1])]);
    };
    let keys = ["head_dim", "num_key_value_heads"];
    if let Some(key) = listed
        .values()
        .filter_map(|own| own.as_object())
        .flat_map(|own| own.keys())
        .find(|key| !keys.contains(&&key[..]))
    {
        return Err(unsupported_option(&format!("per_layer_config, with {key},")));
    }
    let heads_of = |block: usize| {
        let own = config
            .part("per_layer_config")
            .part(listed.keys().find(|key| key.parse() == Ok(block)).map_or("", |key| key));
        Ok::<_, crate::Error>([own.count(keys[0])?.unwrap_or(local[0]), own.count(keys[1])?.unwrap_or(local[1])])
    };
    let full = heads_of(has_window.len() - 1)?;
    for (block, &is_local) in has_window.iter().enumerate() {
        if heads_of(block)? != if is_local { local } else { full } {
            return Err(unsupported_option("per_layer_config, with layers of one kind that differ,"));
        }
    }
    Ok(full)
}
