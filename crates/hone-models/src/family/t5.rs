//! T5 and Flan-T5.

use super::mapping::Mapping;
use super::{Family, Names};
use crate::architecture::{self, EMBEDDING};
use crate::codec::REPLY_START_KEY;
use crate::config::Config;
use crate::{Result, Task, Tensors};

const NAMES: Names = &[
    ("shared", "token_embd"),
    ("lm_head", "output"),
    ("encoder.embed_tokens", "enc.token_embd"),
    ("decoder.embed_tokens", ""),
    ("encoder.final_layer_norm", "enc.output_norm"),
    ("decoder.final_layer_norm", "dec.output_norm"),
    ("encoder.block.{}.layer.0.SelfAttention.q", "enc.blk.{}.attn_q"),
    ("encoder.block.{}.layer.0.SelfAttention.k", "enc.blk.{}.attn_k"),
    ("encoder.block.{}.layer.0.SelfAttention.v", "enc.blk.{}.attn_v"),
    ("encoder.block.{}.layer.0.SelfAttention.o", "enc.blk.{}.attn_output"),
    ("encoder.block.{}.layer.0.layer_norm", "enc.blk.{}.attn_norm"),
    ("encoder.block.{}.layer.0.SelfAttention.relative_attention_bias", "enc.blk.{}.attn_rel_b"),
    ("encoder.block.{}.layer.1.DenseReluDense.wi", "enc.blk.{}.ffn_up"),
    ("encoder.block.{}.layer.1.DenseReluDense.wi_0", "enc.blk.{}.ffn_gate"),
    ("encoder.block.{}.layer.1.DenseReluDense.wi_1", "enc.blk.{}.ffn_up"),
    ("encoder.block.{}.layer.1.DenseReluDense.wo", "enc.blk.{}.ffn_down"),
    ("encoder.block.{}.layer.1.layer_norm", "enc.blk.{}.ffn_norm"),
    ("decoder.block.{}.layer.0.SelfAttention.q", "dec.blk.{}.attn_q"),
    ("decoder.block.{}.layer.0.SelfAttention.k", "dec.blk.{}.attn_k"),
    ("decoder.block.{}.layer.0.SelfAttention.v", "dec.blk.{}.attn_v"),
    ("decoder.block.{}.layer.0.SelfAttention.o", "dec.blk.{}.attn_output"),
    ("decoder.block.{}.layer.0.layer_norm", "dec.blk.{}.attn_norm"),
    ("decoder.block.{}.layer.0.SelfAttention.relative_attention_bias", "dec.blk.{}.attn_rel_b"),
    ("decoder.block.{}.layer.1.EncDecAttention.q", "dec.blk.{}.cross_attn_q"),
    ("decoder.block.{}.layer.1.EncDecAttention.k", "dec.blk.{}.cross_attn_k"),
    ("decoder.block.{}.layer.1.EncDecAttention.v", "dec.blk.{}.cross_attn_v"),
    ("decoder.block.{}.layer.1.EncDecAttention.o", "dec.blk.{}.cross_attn_output"),
    ("decoder.block.{}.layer.1.layer_norm", "dec.blk.{}.cross_attn_norm"),
    ("decoder.block.{}.layer.1.EncDecAttention.relative_attention_bias", ""),
    ("decoder.block.{}.layer.2.DenseReluDense.wi", "dec.blk.{}.ffn_up"),
    ("decoder.block.{}.layer.2.DenseReluDense.wi_0", "dec.blk.{}.ffn_gate"),
    ("decoder.block.{}.layer.2.DenseReluDense.wi_1", "dec.blk.{}.ffn_up"),
    ("decoder.block.{}.layer.2.DenseReluDense.wo", "dec.blk.{}.ffn_down"),
    ("decoder.block.{}.layer.2.layer_norm", "dec.blk.{}.ffn_norm"),
];

pub(super) const T5: Family = Family {
    model_types: &["t5"],
    architecture: &architecture::T5,
    defaults: &[r#"{
        "vocab_size": 32128, "d_model": 512, "d_kv": 64, "d_ff": 2048, "num_layers": 6, "num_heads": 8,
        "n_positions": 512, "relative_attention_num_buckets": 32, "relative_attention_max_distance": 128,
        "layer_norm_epsilon": 1e-6, "feed_forward_proj": "relu", "tie_word_embeddings": true, "pad_token_id": 0
    }"#],
    map_config,
    names: &[NAMES],
    rearrange: |_, _| Vec::new(),
};

fn map_config(mapping: &mut Mapping<'_>) -> Result<()> {
    let config = mapping.config;
    mapping.copy(&[
        ("num_layers", "block_count"),
        ("d_model", "embedding_length"),
        ("d_ff", "feed_forward_length"),
        ("vocab_size", "vocab_size"),
        ("num_heads", "attention.head_count"),
        ("relative_attention_num_buckets", "attention.relative_buckets_count"),
        ("relative_attention_max_distance", "attention.relative_max_distance"),
    ])?;
    mapping.set("decoder_block_count", config.count("num_decoder_layers")?.unwrap_or(mapping.count("num_layers")?));
    // The context holds a source and its reply.
    mapping.set(
        "context_length",
        mapping.count("n_positions")?.saturating_mul(if mapping.task == Task::Generate { 2 } else { 1 }),
    );
    mapping.head_size("", mapping.count("d_kv")?);
    mapping.set("attention.scale", 1f32);
    let feed_forward = config.required("feed_forward_proj", Config::text)?;
    mapping.set("feed_forward_gated", config.flag("is_gated_act")?.unwrap_or(feed_forward.starts_with("gated-")));
    let implied = if feed_forward == "gated-gelu" { "gelu_new" } else { feed_forward.trim_start_matches("gated-") };
    mapping.set("hidden_activation", config.text("dense_act_fn")?.unwrap_or(implied));
    if config.flag("scale_decoder_outputs")?.unwrap_or(mapping.is_tied) {
        mapping.set("output_scale", 1.0 / (mapping.count("d_model")? as f32).sqrt());
    }
    let start = config.whole("decoder_start_token_id")?.or(config.whole("pad_token_id")?);
    mapping.metadata.set(REPLY_START_KEY, start.unwrap_or(0));
    mapping.epsilon("layer_norm_epsilon", "layer_norm_rms_epsilon")
}

/// It may be saved under up to three names.
pub(super) fn keep_one_embedding(tensors: &mut Tensors) {
    if let Some(copy) = tensors.by_name.remove("enc.token_embd.weight") {
        tensors.by_name.entry(EMBEDDING.into()).or_insert(copy);
    }
}
