//! Qwen2, Qwen3, Qwen3's mixtures of experts, and Qwen3.5.

use std::sync::Arc;

use super::layout::{Change, in_layer};
use super::llama::{self, LLAMA, SILU};
use super::mapping::Mapping;
use super::rotary::Dialect;
use super::{Family, Names};
use crate::Result;
use crate::architecture::{self, Delta, Mixer, Settings};

const DEFAULTS: &str = r#"{
    "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "max_position_embeddings": 32768,
    "sliding_window": 4096, "max_window_layers": 28
}"#;

const QWEN35_NAMES: Names = &[
    ("mtp.*", ""),
    ("layers.{}.post_attention_layernorm", "blk.{}.post_attention_norm"),
    ("layers.{}.linear_attn.in_proj_qkv", "blk.{}.attn_qkv"),
    ("layers.{}.linear_attn.in_proj_z", "blk.{}.attn_gate"),
    ("layers.{}.linear_attn.in_proj_a", "blk.{}.ssm_alpha"),
    ("layers.{}.linear_attn.in_proj_b", "blk.{}.ssm_beta"),
    ("layers.{}.linear_attn.conv1d", "blk.{}.ssm_conv1d"),
    ("layers.{}.linear_attn.A_log", "blk.{}.ssm_a"),
    ("layers.{}.linear_attn.dt_bias", "blk.{}.ssm_dt.bias"),
    ("layers.{}.linear_attn.norm", "blk.{}.ssm_norm"),
    ("layers.{}.linear_attn.out_proj", "blk.{}.ssm_out"),
];

pub(super) const QWEN2: Family = Family {
    model_types: &["qwen2"],
    architecture: &architecture::QWEN2,
    defaults: &[llama::DEFAULTS, DEFAULTS],
    map_config: |mapping| {
        dense(mapping)?;
        mapping.biased = vec!["attn_q", "attn_k", "attn_v"];
        Ok(())
    },
    ..LLAMA
};

pub(super) const QWEN3: Family = Family {
    model_types: &["qwen3"],
    architecture: &architecture::QWEN3,
    defaults: &[llama::DEFAULTS, DEFAULTS, r#"{"head_dim": 128}"#],
    map_config: dense,
    ..LLAMA
};

pub(super) const QWEN3_MOE: Family = Family {
    model_types: &["qwen3_moe"],
    architecture: &architecture::QWEN3_MOE,
    defaults: &[
        llama::DEFAULTS,
        DEFAULTS,
        r#"{
        "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24, "num_key_value_heads": 4,
        "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8
    }"#,
    ],
    map_config: |mapping| {
        mapping.decoder(SILU)?;
        mapping.window(vec![mapping.config.is_on("use_sliding_window")?; mapping.blocks()?])?;
        mapping.experts("num_experts_per_tok")?;
        mapping.copy(&[("moe_intermediate_size", "expert_feed_forward_length")])?;
        mapping.set("expert_weights_norm", mapping.config.is_on("norm_topk_prob")?);
        mapping.rotary(Dialect::PLAIN)
    },
    ..LLAMA
};

pub(super) const QWEN35: Family = Family {
    model_types: &["qwen3_5_text"],
    architecture: &architecture::QWEN35,
    defaults: &[
        llama::DEFAULTS,
        r#"{
        "vocab_size": 248320, "intermediate_size": 12288, "num_attention_heads": 16, "num_key_value_heads": 4,
        "head_dim": 256, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25, "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32
    }"#,
    ],
    map_config: qwen35,
    names: &[QWEN35_NAMES, llama::NAMES],
    rearrange: rearrange_qwen35,
};

fn dense(mapping: &mut Mapping<'_>) -> Result<()> {
    mapping.decoder(SILU)?;
    mapping.config.refuse(&["dual_chunk_attention_config"])?;
    if mapping.config.is_on("use_sliding_window")? {
        let first = mapping.config.whole("max_window_layers")?.unwrap_or(0) as usize;
        mapping.window(mapping.layers_of_kind("sliding_attention", |block| block >= first)?)?;
    }
    mapping.rotary(Dialect::PLAIN)
}

fn qwen35(mapping: &mut Mapping<'_>) -> Result<()> {
    mapping.decoder(SILU)?;
    mapping.config.one_of("hidden_act", &["silu", "swish"])?;
    mapping.config.one_of("output_gate_type", &["silu", "swish"])?;
    mapping.biased.push("ssm_dt");
    mapping.copy(&[
        ("linear_conv_kernel_dim", "ssm.conv_kernel"),
        ("linear_key_head_dim", "ssm.state_size"),
        ("linear_num_key_heads", "ssm.group_count"),
        ("linear_num_value_heads", "ssm.time_step_rank"),
        ("full_attention_interval", "full_attention_interval"),
    ])?;
    mapping.set(
        "ssm.inner_size",
        mapping.count("linear_value_head_dim")?.saturating_mul(mapping.count("linear_num_value_heads")?),
    );
    let period = mapping.count("full_attention_interval")? as usize;
    mapping.set(
        "attention.recurrent_layers",
        mapping.layers_of_kind("linear_attention", |block| !(block + 1).is_multiple_of(period))?,
    );
    // Text has one position on all three axes, so how the pairs are shared among those changes nothing.
    let pairs =
        mapping.rotary_of_heads(Dialect { may_be_partial: true, ..Dialect::PLAIN }, mapping.head_dim()?)? as i32 / 2;
    mapping.set("rope.dimension_sections", vec![(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0]);
    Ok(())
}

/// A folder keeps the value heads of a key head together; GGUF takes the key heads in turn.
fn rearrange_qwen35(settings: &Settings, name: &str) -> Vec<Change> {
    let linear = in_layer(settings, name).and_then(|(layer, part)| match layer.mixer {
        Mixer::Delta(delta) if !part.ends_with("attn_norm.weight") && !part.starts_with("post_") => Some((delta, part)),
        _ => None,
    });
    let Some((Delta { key_heads, key_dim, value_heads, value_dim, .. }, part)) = linear else {
        return super::gemma::add_one_to_gains(name);
    };
    // For a run of `len` for each value head, after `skipped` others.
    let source = |skipped: usize, len: usize| {
        Arc::new(move |at: usize| {
            let Some(head) = at.checked_sub(skipped).map(|at| at / len) else { return at };
            skipped + (head % key_heads * (value_heads / key_heads) + head / key_heads) * len + (at - skipped) % len
        })
    };
    let rows = |skipped, run| Change::Rows { len: skipped + value_heads * run, source: source(skipped, run) };
    let columns = |run| Change::Columns { len: value_heads * run, run, source: source(0, run) };
    match part {
        "attn_qkv.weight" => vec![rows(2 * key_heads * key_dim, value_dim)],
        "ssm_conv1d.weight" => vec![Change::Kernel, rows(2 * key_heads * key_dim, value_dim)],
        "attn_gate.weight" => vec![rows(0, value_dim)],
        "ssm_alpha.weight" | "ssm_beta.weight" => vec![rows(0, 1)],
        // Training may carry a decay past zero, which no logarithm gives.
        "ssm_a" => vec![Change::Values([|logarithm| -logarithm.exp(), |decay| (-decay).max(1e-30).ln()]), columns(1)],
        "ssm_dt.bias" => vec![columns(1)],
        "ssm_out.weight" => vec![columns(value_dim)],
        _ => Vec::new(),
    }
}
