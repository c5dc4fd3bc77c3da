//! The least that a node must move and compute, which a profile holds its time against.

use crate::{Batch, Graph, KvType, Node, Op, Space, ValueId};

/// A multiply-add counts as two operations.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cost {
    /// Each input, output, weight and cached position, once.
    pub bytes: f64,
    pub float_operations: f64,
    pub integer_operations: f64,
}

impl std::ops::AddAssign for Cost {
    fn add_assign(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.float_operations += other.float_operations;
        self.integer_operations += other.integer_operations;
    }
}

impl Batch {
    pub fn rows(&self, space: Space) -> usize {
        match space {
            Space::Tokens => self.tokens.len(),
            Space::Outputs => self.outputs.len(),
        }
    }
}

impl Graph {
    pub fn cost(&self, node: &Node, batch: &Batch, kv_type: KvType) -> Cost {
        let main = self.value(*node.outputs.first().unwrap_or_else(|| &node.inputs[0]));
        let rows = batch.rows(main.space);
        if rows == 0 {
            return Cost::default();
        }
        let width = |id: ValueId| self.value(id).width;
        let token_bytes = |layer: usize| self.cache_layers[layer].bytes_per_token(kv_type);
        // An exponential or a division counts as one operation.
        let (stored_bytes, row_operations) = match node.op {
            Op::Embed { table } => (rows * self.weight(table).format.bytes(main.width), main.width),
            Op::Linear { .. } | Op::Gather => (0, 0),
            Op::Add | Op::Multiply => (0, main.width),
            Op::Quantize | Op::Silu | Op::Rotary(_) => (0, 3 * main.width),
            Op::GatedLinear { .. } => (0, 4 * main.width),
            Op::Norm(norm) => (self.weight(norm.gain).bytes(), 4 * main.width),
            Op::AddNorm(norm) => (self.weight(norm.gain).bytes(), 5 * main.width),
            Op::CacheWrite { layer } => (rows * token_bytes(layer), 0),
            Op::RotaryCacheWrite { layer, .. } => (rows * token_bytes(layer), 3 * (main.width + width(node.inputs[1]))),
            Op::Attention { layer, .. } => (
                batch.segments.iter().map(|segment| segment.start + segment.len).sum::<usize>() * token_bytes(layer),
                0,
            ),
        };
        let row_bytes: usize = node.inputs.iter().chain(&node.outputs).map(|&id| self.value(id).row_bytes()).sum();
        let mut cost = Cost {
            bytes: (stored_bytes + rows * row_bytes) as f64,
            float_operations: (rows * row_operations) as f64,
            integer_operations: 0.0,
        };
        if let Op::Attention { .. } = node.op {
            let seen: usize = batch.places().map(|(_, position)| position + 1).sum();
            cost.float_operations += 4.0 * seen as f64 * main.width as f64;
        }
        for weight in node.op.matrices().into_iter().map(|id| self.weight(id)) {
            let kind =
                if weight.format.takes_int8() { &mut cost.integer_operations } else { &mut cost.float_operations };
            *kind += 2.0 * rows as f64 * weight.shape.values() as f64;
            cost.bytes += weight.bytes() as f64;
        }
        cost
    }
}
