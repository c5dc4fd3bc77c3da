//! The graph and its ops.

use std::collections::HashMap;
use std::sync::Arc;

use hone_kernels::{BLOCK, Format, Int8Block, KvShape, KvType};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ValueId(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WeightId(pub usize);

/// What the rows of a value are. Their number is known only when a batch runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    /// Every token of the batch.
    Tokens,
    /// The tokens whose result was asked for.
    Outputs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Float,
    /// Blocks of 32 bytes with a scale each, which only linear ops read.
    Int8,
}

/// Rows of a fixed width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value {
    pub space: Space,
    pub form: Form,
    pub width: usize,
}

impl Value {
    pub fn row_bytes(self) -> usize {
        match self.form {
            Form::Float => self.width * size_of::<f32>(),
            Form::Int8 => self.width / BLOCK * size_of::<Int8Block>(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Vector(usize),
    /// One row for each output, or for each entry of a table.
    Matrix {
        rows: usize,
        columns: usize,
    },
}

impl Shape {
    pub fn rows(self) -> usize {
        match self {
            Self::Vector(_) => 1,
            Self::Matrix { rows, .. } => rows,
        }
    }

    pub fn columns(self) -> usize {
        match self {
            Self::Vector(columns) | Self::Matrix { columns, .. } => columns,
        }
    }

    pub fn values(self) -> usize {
        self.rows() * self.columns()
    }

    /// The dimensions, outermost first.
    pub fn dims(self) -> Vec<usize> {
        match self {
            Self::Vector(len) => vec![len],
            Self::Matrix { rows, columns } => vec![rows, columns],
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WeightInfo {
    /// The stable name, which is GGUF's.
    pub name: String,
    pub format: Format,
    pub shape: Shape,
}

impl WeightInfo {
    pub fn bytes(&self) -> usize {
        self.format.bytes(self.shape.values())
    }
}

/// Root-mean-square normalization, then a gain.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    pub gain: WeightId,
    pub epsilon: f32,
}

/// Turns pair `i` of neighbours in each head by `position × frequencies[i]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Rotary {
    pub frequencies: Arc<[f32]>,
}

impl Rotary {
    /// The cosine and sine for each pair. The angle is rounded to f32, as it was in training.
    pub fn turns(&self, position: usize) -> impl Iterator<Item = [f32; 2]> {
        self.frequencies.iter().map(move |frequency| {
            let (sine, cosine) = (position as f32 * frequency).sin_cos();
            [cosine, sine]
        })
    }
}

/// The closed set of ops. "The forms of x" are its float value, its int8 value or both, in that order.
#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    /// The batch's token ids → their rows of the table.
    Embed {
        table: WeightId,
    },
    /// The forms of x → one product for each weight.
    Linear {
        weights: Vec<WeightId>,
    },
    /// x → the forms of its norm.
    Norm(Norm),
    /// x → x turned.
    Rotary(Rotary),
    /// Keys, values → nothing: they go to the cache.
    CacheWrite {
        layer: usize,
    },
    /// Queries → the cached values, mixed causally.
    Attention {
        layer: usize,
        scale: f32,
    },
    Silu,
    Multiply,
    Add,
    /// Every token's row → the rows that were asked for.
    Gather,
    /// Float x → int8 x.
    Quantize,
    /// The forms of x → `silu(gate · x) × (up · x)`.
    GatedLinear {
        gate: WeightId,
        up: WeightId,
    },
    /// a, b → their sum, then the forms of its norm.
    AddNorm(Norm),
    /// Queries, keys, values → the queries turned. The keys are turned on their way to the cache.
    RotaryCacheWrite {
        rotary: Rotary,
        layer: usize,
    },
}

impl Op {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Embed { .. } => "embed",
            Self::Linear { .. } => "linear",
            Self::Norm(_) => "norm",
            Self::Rotary(_) => "rotary",
            Self::CacheWrite { .. } => "cache_write",
            Self::Attention { .. } => "attention",
            Self::Silu => "silu",
            Self::Multiply => "multiply",
            Self::Add => "add",
            Self::Gather => "gather",
            Self::Quantize => "quantize",
            Self::GatedLinear { .. } => "gated_linear",
            Self::AddNorm(_) => "add_norm",
            Self::RotaryCacheWrite { .. } => "rotary_cache_write",
        }
    }

    /// Whether a row of its output depends on that row of its inputs alone, wherever in a sequence it stands.
    pub(crate) fn is_row_by_row(&self) -> bool {
        match self {
            Self::Linear { .. } | Self::GatedLinear { .. } | Self::Norm(_) | Self::AddNorm(_) => true,
            Self::Silu | Self::Multiply | Self::Add | Self::Quantize => true,
            Self::Embed { .. } | Self::Rotary(_) | Self::Gather => false,
            Self::CacheWrite { .. } | Self::Attention { .. } | Self::RotaryCacheWrite { .. } => false,
        }
    }

    /// The weights that this op multiplies its input by.
    pub fn matrices(&self) -> Vec<WeightId> {
        match self {
            Self::Linear { weights } => weights.clone(),
            Self::GatedLinear { gate, up } => vec![*gate, *up],
            _ => Vec::new(),
        }
    }

    /// The weights and the cache layer that this op names.
    fn references(&mut self) -> (Vec<&mut WeightId>, Option<&mut usize>) {
        match self {
            Self::Embed { table } => (vec![table], None),
            Self::Linear { weights } => (weights.iter_mut().collect(), None),
            Self::GatedLinear { gate, up } => (vec![gate, up], None),
            Self::Norm(norm) | Self::AddNorm(norm) => (vec![&mut norm.gain], None),
            Self::CacheWrite { layer } | Self::Attention { layer, .. } | Self::RotaryCacheWrite { layer, .. } => {
                (Vec::new(), Some(layer))
            }
            Self::Rotary(_) | Self::Silu | Self::Multiply | Self::Add | Self::Gather | Self::Quantize => {
                (Vec::new(), None)
            }
        }
    }
}

/// A part of a model that can run alone, given the previous part's output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Embedding,
    Block(usize),
    Head,
}

impl std::fmt::Display for Stage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Embedding => f.write_str("embedding"),
            Self::Block(index) => write!(f, "block-{index}"),
            Self::Head => f.write_str("head"),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub op: Op,
    pub inputs: Vec<ValueId>,
    pub outputs: Vec<ValueId>,
    pub stage: Stage,
}

/// Nodes in the order they run. Each value is written once, by one node or as an input.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Graph {
    pub nodes: Vec<Node>,
    pub values: Vec<Value>,
    pub weights: Vec<WeightInfo>,
    pub cache_layers: Vec<KvShape>,
    pub inputs: Vec<ValueId>,
    /// Passes keep these as floats, so listing an intermediate here taps it.
    pub outputs: Vec<ValueId>,
}

impl Graph {
    pub fn value(&self, id: ValueId) -> Value {
        self.values[id.0]
    }

    pub fn weight(&self, id: WeightId) -> &WeightInfo {
        &self.weights[id.0]
    }

    pub fn weight_bytes(&self) -> u64 {
        self.weights.iter().map(|weight| weight.bytes() as u64).sum()
    }

    pub fn kv_bytes_per_token(&self, kv_type: KvType) -> usize {
        self.cache_layers.iter().map(|shape| shape.bytes_per_token(kv_type)).sum()
    }

    pub fn stages(&self) -> Vec<Stage> {
        let mut stages: Vec<_> = self.nodes.iter().map(|node| node.stage).collect();
        stages.dedup();
        stages
    }

    /// One stage as a graph of its own, with only its weights and cache layers.
    pub fn stage(&self, stage: Stage) -> Graph {
        let mut part = Graph::default();
        let mut values = HashMap::new();
        let (mut weights, mut layers) = (Vec::new(), Vec::new());
        for mut node in self.nodes.iter().filter(|node| node.stage == stage).cloned() {
            for id in &mut node.inputs {
                *id = *values.entry(*id).or_insert_with(|| {
                    let input = part.add_value(self.value(*id));
                    part.inputs.push(input);
                    input
                });
            }
            for id in &mut node.outputs {
                *id = *values.entry(*id).or_insert(part.add_value(self.value(*id)));
            }
            let (named_weights, layer) = node.op.references();
            named_weights.into_iter().for_each(|id| *id = WeightId(index_in(&mut weights, *id)));
            layer.into_iter().for_each(|layer| *layer = index_in(&mut layers, *layer));
            part.nodes.push(node);
        }
        let read_elsewhere = self.nodes.iter().filter(|node| node.stage != stage).flat_map(|node| &node.inputs);
        for id in read_elsewhere.chain(&self.outputs).filter_map(|id| values.get(id)) {
            if !part.inputs.contains(id) {
                index_in(&mut part.outputs, *id);
            }
        }
        part.weights = weights.into_iter().map(|id| self.weight(id).clone()).collect();
        part.cache_layers = layers.into_iter().map(|layer| self.cache_layers[layer]).collect();
        part
    }

    /// Each value that is multiplied by weights, with those weights.
    pub fn linear_inputs(&self) -> Vec<(ValueId, Vec<WeightId>)> {
        let (mut inputs, mut weights) = (Vec::new(), Vec::<Vec<_>>::new());
        for node in self.nodes.iter().filter(|node| !node.op.matrices().is_empty()) {
            let index = index_in(&mut inputs, node.inputs[0]);
            weights.resize(inputs.len(), Vec::new());
            weights[index].extend(node.op.matrices());
        }
        inputs.into_iter().zip(weights).collect()
    }

    pub(crate) fn add_value(&mut self, value: Value) -> ValueId {
        self.values.push(value);
        ValueId(self.values.len() - 1)
    }
}

/// The place of `item` in `list`, after adding it if it is new.
fn index_in<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    list.iter().position(|other| *other == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}
