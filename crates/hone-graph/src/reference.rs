//! The plain interpreter that every pass, kernel and device is compared with: one sequence, no pages, no shared
//! buffers, no SIMD. An int8 value is held as the floats it stands for.

use hone_kernels::BLOCK;

use crate::{Form, Graph, Node, Norm, Op, Rotary, WeightId};

type Rows = Vec<Vec<f32>>;

/// The graph's outputs for every token. `weights` are row-major and follow the graph's list.
pub fn interpret(graph: &Graph, weights: &[Vec<f32>], tokens: &[u32]) -> Vec<Rows> {
    let caches = vec![Default::default(); graph.cache_layers.len()];
    let mut interpreter = Interpreter { graph, weights, tokens, caches };
    let mut values: Vec<Option<Rows>> = vec![None; graph.values.len()];
    for node in &graph.nodes {
        let inputs: Vec<_> = node.inputs.iter().map(|id| values[id.0].as_ref().expect("written before read")).collect();
        let results = interpreter.run(node, &inputs);
        assert_eq!(results.len(), node.outputs.len());
        node.outputs.iter().zip(results).for_each(|(id, rows)| values[id.0] = Some(rows));
    }
    graph.outputs.iter().map(|id| values[id.0].take().expect("every output is written")).collect()
}

struct Interpreter<'a> {
    graph: &'a Graph,
    weights: &'a [Vec<f32>],
    tokens: &'a [u32],
    caches: Vec<(Rows, Rows)>,
}

impl Interpreter<'_> {
    fn run(&mut self, node: &Node, inputs: &[&Rows]) -> Vec<Rows> {
        match &node.op {
            Op::Embed { table } => {
                let rows: Vec<_> = self.weights[table.0].chunks(self.graph.weight(*table).shape.columns()).collect();
                vec![self.tokens.iter().map(|&token| rows[token as usize].to_vec()).collect()]
            }
            Op::Linear { weights } => weights.iter().map(|&weight| self.product(inputs, weight)).collect(),
            Op::Norm(norm) => self.norm(inputs[0], *norm, &node.outputs),
            Op::Rotary(rotary) => vec![rotate(inputs[0], rotary)],
            Op::CacheWrite { layer } => {
                self.caches[*layer] = (inputs[0].clone(), inputs[1].clone());
                Vec::new()
            }
            Op::Attention { layer, scale } => vec![self.attend(inputs[0], *layer, *scale)],
            Op::Silu => vec![combine(inputs[0], inputs[0], |x, _| silu(x))],
            Op::Multiply => vec![combine(inputs[0], inputs[1], |a, b| a * b)],
            Op::Add => vec![combine(inputs[0], inputs[1], |a, b| a + b)],
            Op::Gather => vec![inputs[0].clone()],
            Op::Quantize => vec![quantize(inputs[0])],
            Op::GatedLinear { gate, up } => {
                vec![combine(&self.product(inputs, *gate), &self.product(inputs, *up), |gate, up| silu(gate) * up)]
            }
            Op::AddNorm(norm) => {
                let sum = combine(inputs[0], inputs[1], |a, b| a + b);
                let forms = self.norm(&sum, *norm, &node.outputs[1..]);
                std::iter::once(sum).chain(forms).collect()
            }
            Op::RotaryCacheWrite { rotary, layer } => {
                self.caches[*layer] = (rotate(inputs[1], rotary), inputs[2].clone());
                vec![rotate(inputs[0], rotary)]
            }
        }
    }

    fn product(&self, forms: &[&Rows], weight: WeightId) -> Rows {
        let x = forms[if self.graph.weight(weight).format.takes_int8() { forms.len() - 1 } else { 0 }];
        x.iter().map(|x| self.weights[weight.0].chunks(x.len()).map(|row| dot(row, x)).collect()).collect()
    }

    fn norm(&self, x: &Rows, norm: Norm, forms: &[crate::ValueId]) -> Vec<Rows> {
        let normalize = |x: &Vec<f32>| {
            let root_mean_square = (dot(x, x) / x.len() as f32 + norm.epsilon).sqrt();
            x.iter().zip(&self.weights[norm.gain.0]).map(|(x, gain)| x / root_mean_square * gain).collect()
        };
        let float: Rows = x.iter().map(normalize).collect();
        let in_form = |&id| if self.graph.value(id).form == Form::Int8 { quantize(&float) } else { float.clone() };
        forms.iter().map(in_form).collect()
    }

    fn attend(&self, queries: &Rows, layer: usize, scale: f32) -> Rows {
        let ((keys, values), shape) = (&self.caches[layer], self.graph.cache_layers[layer]);
        let group = queries[0].len() / (shape.heads * shape.head_dim);
        let mut mixed = vec![Vec::new(); queries.len()];
        for (position, row) in queries.iter().enumerate() {
            for (head, query) in row.chunks(shape.head_dim).enumerate() {
                let dims = head / group * shape.head_dim..(head / group + 1) * shape.head_dim;
                let scores: Vec<_> = keys[..=position].iter().map(|k| dot(&k[dims.clone()], query) * scale).collect();
                let largest = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
                let weights: Vec<_> = scores.iter().map(|score| (score - largest).exp()).collect();
                let total: f32 = weights.iter().sum();
                let mix = |dim: usize| weights.iter().zip(values).map(|(w, v)| w * v[dim]).sum::<f32>() / total;
                mixed[position].extend(dims.map(mix));
            }
        }
        mixed
    }
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| f64::from(*a) * f64::from(*b)).sum::<f64>() as f32
}

fn silu(x: f32) -> f32 {
    x / (1.0 + (-x).exp())
}

fn combine(a: &Rows, b: &Rows, each: impl Fn(f32, f32) -> f32) -> Rows {
    a.iter().zip(b).map(|(a, b)| a.iter().zip(b).map(|(&a, &b)| each(a, b)).collect()).collect()
}

fn rotate(x: &Rows, rotary: &Rotary) -> Rows {
    let turn = |(position, row): (usize, &Vec<f32>)| {
        let turns: Vec<_> = rotary.turns(position).collect();
        let pairs = row.chunks(2).zip(turns.iter().cycle());
        pairs.flat_map(|(x, [cosine, sine])| [x[0] * cosine - x[1] * sine, x[1] * cosine + x[0] * sine]).collect()
    };
    x.iter().enumerate().map(turn).collect()
}

fn quantize(x: &Rows) -> Rows {
    let round = |block: &[f32]| {
        let scale = block.iter().fold(0.0, |largest: f32, x| largest.max(x.abs())) / 127.0;
        block.iter().map(|x| if scale == 0.0 { 0.0 } else { (x / scale).round_ties_even() * scale }).collect::<Vec<_>>()
    };
    x.iter().map(|row| row.chunks(BLOCK).flat_map(round).collect()).collect()
}
