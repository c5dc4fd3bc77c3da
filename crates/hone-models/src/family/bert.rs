//! The encoders: BERT, RoBERTa with XLM-R, DistilBERT and ModernBERT.

use super::mapping::{ATTENTION_LINEARS, Mapping};
use super::rotary::Dialect;
use super::{Family, Names};
use crate::config::Config;
use crate::{Result, Task, architecture};

const DEFAULTS: &str = r#"{
    "vocab_size": 30522, "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12,
    "intermediate_size": 3072, "hidden_act": "gelu", "max_position_embeddings": 512, "type_vocab_size": 2,
    "layer_norm_eps": 1e-12
}"#;

const NAMES: Names = &[
    ("embeddings.word_embeddings", "token_embd"),
    ("embeddings.position_embeddings", "position_embd"),
    ("embeddings.token_type_embeddings", "token_types"),
    ("embeddings.LayerNorm", "token_embd_norm"),
    ("encoder.layer.{}.attention.self.query", "blk.{}.attn_q"),
    ("encoder.layer.{}.attention.self.key", "blk.{}.attn_k"),
    ("encoder.layer.{}.attention.self.value", "blk.{}.attn_v"),
    ("encoder.layer.{}.attention.output.dense", "blk.{}.attn_output"),
    ("encoder.layer.{}.attention.output.LayerNorm", "blk.{}.attn_norm"),
    ("encoder.layer.{}.intermediate.dense", "blk.{}.ffn_up"),
    ("encoder.layer.{}.output.dense", "blk.{}.ffn_down"),
    ("encoder.layer.{}.output.LayerNorm", "blk.{}.ffn_norm"),
    ("pooler.dense", "cls"),
    ("classifier", "cls.output"),
    ("cls.predictions.transform.dense", "cls.mlm"),
    ("cls.predictions.transform.LayerNorm", "cls.mlm_norm"),
    ("cls.predictions", "cls.vocab"),
    ("cls.*", ""),
];

const ROBERTA_NAMES: Names = &[
    ("classifier.dense", "cls"),
    ("classifier.out_proj", "cls.output"),
    ("pooler.*", ""),
    ("lm_head.dense", "cls.mlm"),
    ("lm_head.layer_norm", "cls.mlm_norm"),
    ("lm_head", "cls.vocab"),
    ("lm_head.*", ""),
];

const DISTILBERT_NAMES: Names = &[
    ("layer.{}.attention.q_lin", "blk.{}.attn_q"),
    ("layer.{}.attention.k_lin", "blk.{}.attn_k"),
    ("layer.{}.attention.v_lin", "blk.{}.attn_v"),
    ("layer.{}.attention.out_lin", "blk.{}.attn_output"),
    ("layer.{}.sa_layer_norm", "blk.{}.attn_norm"),
    ("layer.{}.ffn.lin1", "blk.{}.ffn_up"),
    ("layer.{}.ffn.lin2", "blk.{}.ffn_down"),
    ("layer.{}.output_layer_norm", "blk.{}.ffn_norm"),
    ("pre_classifier", "cls"),
    ("vocab_transform", "cls.mlm"),
    ("vocab_layer_norm", "cls.mlm_norm"),
    ("vocab_projector", "cls.vocab"),
];

const MODERN_NAMES: Names = &[
    ("embeddings.tok_embeddings", "token_embd"),
    ("embeddings.norm", "token_embd_norm"),
    ("layers.{}.attn_norm", "blk.{}.attn_norm"),
    ("layers.{}.attn.Wqkv", "blk.{}.attn_qkv"),
    ("layers.{}.attn.Wo", "blk.{}.attn_output"),
    ("layers.{}.mlp_norm", "blk.{}.ffn_norm"),
    ("layers.{}.mlp.Wi", "blk.{}.ffn_up"),
    ("layers.{}.mlp.Wo", "blk.{}.ffn_down"),
    ("final_norm", "output_norm"),
    ("head.dense", "cls"),
    ("head.norm", "cls.norm"),
    ("classifier", "cls.output"),
    ("decoder", "cls.vocab"),
];

pub(super) const BERT: Family = Family {
    model_types: &["bert"],
    architecture: &architecture::BERT,
    defaults: &[DEFAULTS],
    map_config: bert,
    names: &[NAMES],
    rearrange: |_, _| Vec::new(),
};

pub(super) const ROBERTA: Family = Family {
    model_types: &["roberta", "xlm-roberta", "camembert"],
    defaults: &[DEFAULTS, r#"{"vocab_size": 50265, "pad_token_id": 1}"#],
    map_config: |mapping| {
        bert(mapping)?;
        // Positions are counted from after the padding token's number.
        let offset = mapping.config.required("pad_token_id", Config::whole)?.saturating_add(1);
        mapping.set("position_offset", offset);
        mapping.set("context_length", mapping.count("max_position_embeddings")?.saturating_sub(offset));
        Ok(())
    },
    names: &[ROBERTA_NAMES, NAMES],
    ..BERT
};

pub(super) const DISTILBERT: Family = Family {
    model_types: &["distilbert"],
    defaults: &[DEFAULTS, r#"{"n_layers": 6, "n_heads": 12, "dim": 768, "hidden_dim": 3072, "activation": "gelu"}"#],
    map_config: |mapping| {
        mapping.sizes()?;
        mapping.copy(&[
            ("n_layers", "block_count"),
            ("dim", "embedding_length"),
            ("hidden_dim", "feed_forward_length"),
            ("n_heads", "attention.head_count"),
        ])?;
        mapping.set("attention.layer_norm_epsilon", 1e-12f32);
        with_norms_after(mapping, "activation", "relu")
    },
    names: &[DISTILBERT_NAMES, NAMES],
    ..BERT
};

pub(super) const MODERN_BERT: Family = Family {
    model_types: &["modernbert"],
    architecture: &architecture::MODERN_BERT,
    defaults: &[r#"{
        "vocab_size": 50368, "hidden_size": 768, "intermediate_size": 1152, "num_hidden_layers": 22,
        "num_attention_heads": 12, "hidden_activation": "gelu", "max_position_embeddings": 8192, "norm_eps": 1e-5,
        "local_attention": 128, "global_attn_every_n_layers": 3, "global_rope_theta": 160000, "local_rope_theta": 10000,
        "classifier_activation": "gelu"
    }"#],
    map_config: modern_bert,
    names: &[MODERN_NAMES],
    ..BERT
};

fn bert(mapping: &mut Mapping<'_>) -> Result<()> {
    mapping.sizes()?;
    mapping.config.refuse(&["is_decoder", "add_cross_attention"])?;
    mapping.config.one_of("position_embedding_type", &["absolute"])?;
    mapping.copy(&[("type_vocab_size", "token_type_count")])?;
    mapping.epsilon("layer_norm_eps", "layer_norm_epsilon")?;
    with_norms_after(mapping, "hidden_act", "tanh")
}

fn with_norms_after(mapping: &mut Mapping<'_>, activation_key: &str, classifier_activation: &str) -> Result<()> {
    let others =
        ["token_embd_norm", "attn_norm", "ffn_norm", "ffn_up", "ffn_down", "cls", "output", "mlm", "mlm_norm", "vocab"];
    mapping.biased.extend(ATTENTION_LINEARS.iter().chain(&others));
    mapping.set("hidden_activation", mapping.config.required(activation_key, Config::text)?);
    if mapping.task == Task::ClassifyText {
        mapping.set("classifier.activation", classifier_activation);
    }
    Ok(())
}

fn modern_bert(mapping: &mut Mapping<'_>) -> Result<()> {
    let config = mapping.config;
    mapping.sizes()?;
    config.refuse(&["rope_scaling", "is_causal"])?;
    mapping.epsilon("norm_eps", "layer_norm_epsilon")?;
    mapping.set("hidden_activation", config.required("hidden_activation", Config::text)?);
    mapping.biased.extend(["output", "vocab"]);
    mapping.biases_if("norm_bias", &["token_embd_norm", "attn_norm", "ffn_norm", "output_norm", "norm"])?;
    mapping.biases_if("attention_bias", &["attn_qkv", "attn_output"])?;
    mapping.biases_if("mlp_bias", &["ffn_up", "ffn_down"])?;
    mapping.biases_if("classifier_bias", &["cls"])?;
    mapping.set("classifier.activation", config.required("classifier_activation", Config::text)?);
    config.one_of("classifier_pooling", &["cls", "mean"])?;

    let period = mapping.count("global_attn_every_n_layers")? as usize;
    let whole_window = config.count("sliding_window")?.map(|half| half.saturating_mul(2));
    mapping.set("attention.sliding_window", whole_window.unwrap_or(mapping.count("local_attention")?));
    mapping.set(
        "attention.sliding_window_pattern",
        mapping.layers_of_kind("sliding_attention", |block| !block.is_multiple_of(period))?,
    );
    mapping.local_rotary(if config.get("local_rope_theta").is_some() {
        "local_rope_theta"
    } else {
        "global_rope_theta"
    })?;
    mapping.rotary(Dialect { base_key: "global_rope_theta", ..Dialect::PLAIN })
}
