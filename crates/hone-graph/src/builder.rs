//! Writes an unfused graph op by op. A shape mismatch here is a bug in a family, so it panics.

use crate::{Form, Graph, KvShape, Node, Norm, Op, Rotary, Space, Stage, Value, ValueId, WeightId, WeightInfo};

pub struct GraphBuilder {
    graph: Graph,
    stage: Stage,
}

impl Default for GraphBuilder {
    fn default() -> Self {
        Self { graph: Graph::default(), stage: Stage::Embedding }
    }
}

impl GraphBuilder {
    /// The ops that follow belong to `stage`.
    pub fn begin(&mut self, stage: Stage) {
        self.stage = stage;
    }

    pub fn weight(&mut self, info: WeightInfo) -> WeightId {
        self.graph.weights.push(info);
        WeightId(self.graph.weights.len() - 1)
    }

    pub fn embed(&mut self, table: WeightId) -> ValueId {
        let width = self.graph.weight(table).shape.columns();
        self.push(Op::Embed { table }, &[], Value { space: Space::Tokens, form: Form::Float, width })
    }

    pub fn linear(&mut self, x: ValueId, weight: WeightId) -> ValueId {
        let (input, shape) = (self.graph.value(x), self.graph.weight(weight).shape);
        assert_eq!(input.width, shape.columns());
        self.push(Op::Linear { weights: vec![weight] }, &[x], Value { width: shape.rows(), ..input })
    }

    pub fn norm(&mut self, x: ValueId, gain: WeightId, epsilon: f32) -> ValueId {
        assert_eq!(self.graph.value(x).width, self.graph.weight(gain).shape.values());
        self.elementwise(Op::Norm(Norm { gain, epsilon }), &[x])
    }

    pub fn rotary(&mut self, x: ValueId, rotary: &Rotary) -> ValueId {
        assert!(self.graph.value(x).width.is_multiple_of(2 * rotary.frequencies.len()));
        self.elementwise(Op::Rotary(rotary.clone()), &[x])
    }

    /// Caches `keys` and `values` in a new layer, and attends to it.
    pub fn attention(&mut self, queries: ValueId, keys: ValueId, values: ValueId, head_dim: usize) -> ValueId {
        let width = self.graph.value(keys).width;
        assert!(self.graph.value(values).width == width && self.graph.value(queries).width.is_multiple_of(width));
        let layer = self.graph.cache_layers.len();
        self.graph.cache_layers.push(KvShape { heads: width / head_dim, head_dim });
        let (op, stage) = (Op::CacheWrite { layer }, self.stage);
        self.graph.nodes.push(Node { op, inputs: vec![keys, values], outputs: Vec::new(), stage });
        self.elementwise(Op::Attention { layer, scale: (head_dim as f32).sqrt().recip() }, &[queries])
    }

    pub fn silu(&mut self, x: ValueId) -> ValueId {
        self.elementwise(Op::Silu, &[x])
    }

    pub fn multiply(&mut self, a: ValueId, b: ValueId) -> ValueId {
        self.elementwise(Op::Multiply, &[a, b])
    }

    pub fn add(&mut self, a: ValueId, b: ValueId) -> ValueId {
        self.elementwise(Op::Add, &[a, b])
    }

    pub fn gather(&mut self, x: ValueId) -> ValueId {
        self.push(Op::Gather, &[x], Value { space: Space::Outputs, ..self.graph.value(x) })
    }

    pub fn finish(mut self, output: ValueId) -> Graph {
        self.graph.outputs.push(output);
        self.graph
    }

    fn elementwise(&mut self, op: Op, inputs: &[ValueId]) -> ValueId {
        let value = self.graph.value(inputs[0]);
        assert!(inputs.iter().all(|&id| self.graph.value(id) == value));
        self.push(op, inputs, value)
    }

    fn push(&mut self, op: Op, inputs: &[ValueId], value: Value) -> ValueId {
        let output = self.graph.add_value(value);
        self.graph.nodes.push(Node { op, inputs: inputs.to_vec(), outputs: vec![output], stage: self.stage });
        output
    }
}
