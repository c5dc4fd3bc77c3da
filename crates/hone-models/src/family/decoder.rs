//! The shared blocks of a decoder-only transformer, over GGUF's keys and tensor names.

use hone_graph::{Graph, GraphBuilder, Rotary, Shape, Stage, ValueId, WeightId};

use super::rotary;
use crate::gguf::Metadata;
use crate::{Error, Result, Tensors};

const EMBEDDING: &str = "token_embd.weight";
const HEAD: &str = "output.weight";
const MAX_BLOCKS: usize = 1024;
const MAX_HEAD_DIM: usize = 4096;

pub(super) struct Settings {
    blocks: usize,
    pub context: usize,
    width: usize,
    feed_forward: usize,
    heads: usize,
    kv_heads: usize,
    pub head_dim: usize,
    vocabulary: Option<usize>,
    epsilon: f32,
    frequencies: Vec<f32>,
}

impl Settings {
    pub(super) fn read(metadata: &Metadata, architecture: &str) -> Result<Self> {
        let key = |name: &str| format!("{architecture}.{name}");
        let optional = |name: &str| Ok::<_, Error>(metadata.whole(&key(name))?.map(|count| count as usize));
        let count = |name: &str| match metadata.required(&key(name), Metadata::whole)? {
            0 => Err(Error::Invalid(format!("{} is zero", key(name)))),
            count => Ok(count as usize),
        };
        for feature in ["expert_count", "attention.sliding_window"] {
            if optional(feature)?.is_some_and(|count| count > 0) {
                return Err(Error::Unsupported(format!("the setting {}", key(feature))));
            }
        }
        let (blocks, width, heads) =
            (count("block_count")?, count("embedding_length")?, count("attention.head_count")?);
        let kv_heads = optional("attention.head_count_kv")?.unwrap_or(heads);
        let head_dim = optional("attention.key_length")?.unwrap_or(width / heads);
        let epsilon = metadata.required(&key("attention.layer_norm_rms_epsilon"), Metadata::number)? as f32;
        for (holds, problem) in [
            (blocks <= MAX_BLOCKS, format!("it has {blocks} blocks, over the limit of {MAX_BLOCKS}")),
            (kv_heads > 0 && heads.is_multiple_of(kv_heads), format!("{heads} heads cannot share {kv_heads} KV heads")),
            (
                head_dim.is_multiple_of(2) && (2..=MAX_HEAD_DIM).contains(&head_dim),
                format!("the head size must be even and at most {MAX_HEAD_DIM}, not {head_dim}"),
            ),
            (epsilon >= 0.0, format!("the norm's epsilon is {epsilon}")),
        ] {
            if !holds {
                return Err(Error::Invalid(problem));
            }
        }
        Ok(Self {
            blocks,
            context: count("context_length")?,
            width,
            feed_forward: count("feed_forward_length")?,
            heads,
            kv_heads,
            head_dim,
            vocabulary: optional("vocab_size")?,
            epsilon,
            frequencies: rotary::frequencies(metadata, architecture, head_dim)?,
        })
    }
}

/// Leaves a tied model with its embedding alone, which is how GGUF says that it is tied.
pub(super) fn tie_head(tensors: &mut Tensors, tied: bool) -> Result<()> {
    match (tied, tensors.contains(EMBEDDING), tensors.contains(HEAD)) {
        (false, _, false) => return Err(Error::Invalid("it has no lm_head.weight, and no tie_word_embeddings".into())),
        (true, false, true) => {
            let head = tensors.by_name.remove(HEAD).expect("it was just found");
            tensors.insert(EMBEDDING.into(), head)?;
        }
        // A head that was saved with other values is kept, as `transformers` keeps it.
        (true, true, true) if tensors.read(EMBEDDING)? == tensors.read(HEAD)? => drop(tensors.by_name.remove(HEAD)),
        _ => {}
    }
    Ok(())
}

pub(super) fn build(settings: &Settings, tensors: &Tensors) -> Result<Graph> {
    let rotary = rotary::with_divisors(&settings.frequencies, tensors)?;
    let mut model = Blocks { graph: GraphBuilder::default(), settings, tensors, rotary };
    let vocabulary = settings.vocabulary.unwrap_or(tensors.info(EMBEDDING)?.shape.rows());
    let table_shape = Shape::Matrix { rows: vocabulary, columns: settings.width };
    let table = model.weight(EMBEDDING, table_shape)?;
    let mut x = model.graph.embed(table);
    for block in 0..settings.blocks {
        model.graph.begin(Stage::Block(block));
        let prefix = format!("blk.{block}");
        let mixed = model.attention(x, &prefix)?;
        x = model.graph.add(x, mixed);
        let transformed = model.feed_forward(x, &prefix)?;
        x = model.graph.add(x, transformed);
    }
    model.graph.begin(Stage::Head);
    let x = model.graph.gather(x);
    let x = model.norm(x, "output_norm")?;
    let head = if tensors.contains(HEAD) { model.weight(HEAD, table_shape)? } else { table };
    let logits = model.graph.linear(x, head);
    Ok(model.graph.finish(logits))
}

struct Blocks<'a> {
    graph: GraphBuilder,
    settings: &'a Settings,
    tensors: &'a Tensors,
    rotary: Rotary,
}

impl Blocks<'_> {
    fn weight(&mut self, name: &str, shape: Shape) -> Result<WeightId> {
        Ok(self.graph.weight(self.tensors.shaped(name, shape)?))
    }

    fn norm(&mut self, x: ValueId, name: &str) -> Result<ValueId> {
        let gain = self.weight(&format!("{name}.weight"), Shape::Vector(self.settings.width))?;
        Ok(self.graph.norm(x, gain, self.settings.epsilon))
    }

    fn linear(&mut self, x: ValueId, name: &str, columns: usize, rows: usize) -> Result<ValueId> {
        let weight = self.weight(&format!("{name}.weight"), Shape::Matrix { rows, columns })?;
        Ok(self.graph.linear(x, weight))
    }

    fn attention(&mut self, x: ValueId, prefix: &str) -> Result<ValueId> {
        let Settings { width, heads, kv_heads, head_dim, .. } = *self.settings;
        let x = self.norm(x, &format!("{prefix}.attn_norm"))?;
        let queries = self.linear(x, &format!("{prefix}.attn_q"), width, heads * head_dim)?;
        let keys = self.linear(x, &format!("{prefix}.attn_k"), width, kv_heads * head_dim)?;
        let values = self.linear(x, &format!("{prefix}.attn_v"), width, kv_heads * head_dim)?;
        let queries = self.graph.rotary(queries, &self.rotary);
        let keys = self.graph.rotary(keys, &self.rotary);
        let mixed = self.graph.attention(queries, keys, values, head_dim);
        self.linear(mixed, &format!("{prefix}.attn_output"), heads * head_dim, width)
    }

    fn feed_forward(&mut self, x: ValueId, prefix: &str) -> Result<ValueId> {
        let Settings { width, feed_forward, .. } = *self.settings;
        let x = self.norm(x, &format!("{prefix}.ffn_norm"))?;
        let gate = self.linear(x, &format!("{prefix}.ffn_gate"), width, feed_forward)?;
        let up = self.linear(x, &format!("{prefix}.ffn_up"), width, feed_forward)?;
        let gate = self.graph.silu(gate);
        let gated = self.graph.multiply(gate, up);
        self.linear(gated, &format!("{prefix}.ffn_down"), feed_forward, width)
    }
}
