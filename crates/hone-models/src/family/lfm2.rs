//! LFM2, most of whose layers are short convolutions.

use super::layout::Change;
use super::mapping::Mapping;
use super::rotary::Dialect;
use super::{Family, Names, llama};
use crate::{Result, architecture};

const NAMES: Names = &[
    ("embedding_norm", "token_embd_norm"),
    ("layers.{}.operator_norm", "blk.{}.attn_norm"),
    ("layers.{}.self_attn.q_layernorm", "blk.{}.attn_q_norm"),
    ("layers.{}.self_attn.k_layernorm", "blk.{}.attn_k_norm"),
    ("layers.{}.self_attn.out_proj", "blk.{}.attn_output"),
    ("layers.{}.conv.in_proj", "blk.{}.shortconv.in_proj"),
    ("layers.{}.conv.conv", "blk.{}.shortconv.conv"),
    ("layers.{}.conv.out_proj", "blk.{}.shortconv.out_proj"),
    ("layers.{}.ffn_norm", "blk.{}.ffn_norm"),
    ("layers.{}.feed_forward.w1", "blk.{}.ffn_gate"),
    ("layers.{}.feed_forward.w2", "blk.{}.ffn_down"),
    ("layers.{}.feed_forward.w3", "blk.{}.ffn_up"),
];

pub(super) const LFM2: Family = Family {
    model_types: &["lfm2"],
    architecture: &architecture::LFM2,
    defaults: &[r#"{
        "vocab_size": 65536, "hidden_size": 2560, "intermediate_size": 12288, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 128000, "norm_eps": 1e-5,
        "rope_theta": 1e6, "tie_word_embeddings": true, "conv_L_cache": 3, "block_multiple_of": 256,
        "block_ffn_dim_multiplier": 1, "block_auto_adjust_ff_dim": true
    }"#],
    map_config,
    names: &[NAMES, llama::NAMES],
    rearrange: |_, name| Vec::from_iter(name.ends_with("shortconv.conv.weight").then_some(Change::Kernel)),
};

fn map_config(mapping: &mut Mapping<'_>) -> Result<()> {
    let config = mapping.config;
    mapping.decoder(llama::SILU)?;
    config.refuse(&["conv_bias", "sliding_window", "rms_norm_eps"])?;
    config.one_of("hidden_act", &["silu"])?;
    mapping.is_tied = config.flag("tie_embedding")?.unwrap_or(mapping.is_tied);
    mapping.copy(&[("conv_L_cache", "shortconv.l_cache")])?;

    let mut inner = u64::from(config.count("block_ff_dim")?.unwrap_or(mapping.count("intermediate_size")?));
    if config.is_on("block_auto_adjust_ff_dim")? {
        inner = 2 * inner / 3;
        if let Some(multiplier) = config.get("block_ffn_dim_multiplier").and_then(|multiplier| multiplier.as_f64()) {
            inner = u64::from((multiplier * inner as f64) as u32)
                .next_multiple_of(mapping.count("block_multiple_of")?.into());
        }
    }
    mapping.set("feed_forward_length", u32::try_from(inner).unwrap_or(u32::MAX));

    let (attending, kv_heads) = (config.wholes("full_attn_idxs")?, mapping.count("num_key_value_heads")?);
    let convolves = mapping
        .layers_of_kind("conv", |block| attending.as_ref().is_some_and(|list| !list.contains(&(block as u32))))?;
    mapping.set(
        "attention.head_count_kv",
        convolves.iter().map(|&convolves| if convolves { 0 } else { kv_heads }).collect::<Vec<_>>(),
    );
    mapping.rotary(Dialect::PLAIN)
}
