//! The first half of a block, which mixes tokens.

use hone_graph::{Activation, Attention, DeltaRule, KvShape, Reach, Shape, ValueId};

use super::blocks::Blocks;
use super::settings::{Delta, Heads, Mixer};
use crate::{Error, Result};

impl Blocks<'_> {
    pub(super) fn mix(&mut self, x: ValueId, mixer: &Mixer) -> Result<ValueId> {
        self.caches.push(None);
        match mixer {
            Mixer::Attention(heads) => self.attention(x, heads),
            Mixer::Convolution { taps } => self.short_convolution(x, *taps),
            Mixer::Delta(delta) => self.delta_net(x, *delta),
        }
    }

    fn attention(&mut self, x: ValueId, settings: &Heads) -> Result<ValueId> {
        let (&Heads { heads, kv_heads, dim, scale, reach, .. }, architecture) = (settings, self.settings.architecture);
        let query = ("attn_q", heads * dim * if architecture.gates_heads { 2 } else { 1 });
        let (key, value) = (("attn_k", kv_heads * dim), ("attn_v", kv_heads * dim));
        let [mut queries, keys, mut values] = if settings.borrows.is_some() {
            [self.linear(x, query.0, query.1)?; 3]
        } else if self.settings.is_gemma4 && self.has("attn_k.weight") && !self.has("attn_v.weight") {
            let [queries, keys] = self.linears(x, "attn_qkv", [query, key])?;
            [queries, keys, keys]
        } else {
            self.linears(x, "attn_qkv", [query, key, value])?
        };
        let mut gate = None;
        if architecture.gates_heads {
            let parts = self.graph.split(queries, [dim; 2]);
            (queries, gate) = (parts[0], Some(parts[1]));
        }
        let queries = self.place(queries, "attn_q_norm", settings)?;
        let layer = match settings.borrows {
            Some(block) => {
                let lent = self.caches[block].filter(|_| matches!(&self.settings.layers[block].mixer, Mixer::Attention(lender) if lender.kv_heads == kv_heads));
                lent.ok_or_else(|| {
                    Error::Invalid(format!("a block shares the keys of block {block}, which has other heads"))
                })?
            }
            None => {
                if self.settings.is_gemma4 {
                    values = self.graph.norm(values, self.bare_norm(dim));
                }
                let keys = self.place(keys, "attn_k_norm", settings)?;
                let layer = self
                    .only_cache
                    .unwrap_or_else(|| self.graph.cache_layer(KvShape { heads: kv_heads, head_dim: dim }));
                self.graph.cache_write(layer, keys, values);
                layer
            }
        };
        *self.caches.last_mut().expect("the block has an entry") = Some(layer);
        let mut mixed =
            self.graph.attention(queries, Attention { layer, scale, reach, bias: self.relative_bias.clone() });
        if let Some(gate) = gate {
            let gate = self.graph.activation(gate, Activation::Sigmoid);
            mixed = self.graph.multiply(gate, mixed);
        }
        self.linear(mixed, "attn_output", self.settings.width)
    }

    /// Gives queries or keys their norm and their position.
    fn place(&mut self, x: ValueId, norm: &str, heads: &Heads) -> Result<ValueId> {
        let x = if self.settings.architecture.has_head_norms { self.norm_groups(x, norm, heads.dim)? } else { x };
        Ok(heads.rotary.as_ref().map_or(x, |rotary| self.graph.rotary(x, rotary)))
    }

    /// The source's keys and values take the first positions of the block's own cache layer.
    pub(super) fn cross_attention(&mut self, x: ValueId, source: ValueId, heads: &Heads) -> Result<ValueId> {
        let (inner, layer) =
            (heads.heads * heads.dim, self.caches.last().copied().flatten().expect("it follows attention"));
        let [keys, values] =
            self.linears(source, "cross_attn_kv", [("cross_attn_k", inner), ("cross_attn_v", inner)])?;
        self.graph.cache_write(layer, keys, values);
        let queries = self.linear(x, "cross_attn_q", inner)?;
        let mixed =
            self.graph.attention(queries, Attention { layer, scale: heads.scale, reach: Reach::Source, bias: None });
        self.linear(mixed, "cross_attn_output", self.settings.width)
    }

    fn convolution(&mut self, x: ValueId, name: &str, taps: usize) -> Result<ValueId> {
        let kernel = self.weight(name, Shape::Small { rows: self.graph.width(x), columns: taps })?;
        Ok(self.graph.convolution(x, kernel))
    }

    /// A convolution with a gate before it and one after.
    fn short_convolution(&mut self, x: ValueId, taps: usize) -> Result<ValueId> {
        let width = self.settings.width;
        let all = self.linear(x, "shortconv.in_proj", 3 * width)?;
        let [before, after, x] = self.graph.split(all, [width; 3]);
        let x = self.graph.multiply(before, x);
        let x = self.convolution(x, "shortconv.conv.weight", taps)?;
        let x = self.graph.multiply(after, x);
        self.linear(x, "shortconv.out_proj", width)
    }

    fn delta_net(&mut self, x: ValueId, delta: Delta) -> Result<ValueId> {
        let Delta { taps, key_heads, key_dim, value_heads, value_dim } = delta;
        let inner = value_heads * value_dim;
        let [all, gate] =
            self.linears(x, "attn_qkv_gate", [("attn_qkv", 2 * key_heads * key_dim + inner), ("attn_gate", inner)])?;
        let [rates, fadings] =
            self.linears(x, "ssm_beta_alpha", [("ssm_beta", value_heads), ("ssm_alpha", value_heads)])?;
        let all = self.convolution(all, "ssm_conv1d.weight", taps)?;
        let all = self.graph.activation(all, Activation::Silu);
        let (decay, fading_bias) = (
            self.weight("ssm_a", Shape::Vector(value_heads))?,
            self.weight("ssm_dt.bias", Shape::Vector(value_heads))?,
        );
        let answers = self.graph.delta_rule(
            [all, fadings, rates],
            DeltaRule { key_heads, key_dim, value_heads, value_dim, decay, fading_bias },
        );
        let answers = self.norm_groups(answers, "ssm_norm", value_dim)?;
        let gated = self.gated(gate, answers);
        self.linear(gated, "ssm_out", self.settings.width)
    }
}
