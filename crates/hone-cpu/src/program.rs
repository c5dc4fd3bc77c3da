//! Runs a plan's nodes in order.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use hone_graph::{
    Batch, Buffer, Cache, DeviceError, Form, Node, Norm, Op, Plan, Program, Rotary, Slot, ValueId, Weight, WeightId,
};
use hone_kernels::{BLOCK, Int8Block, Kernels, KvCache, LinearInput, Matrix};

/// The fewest and the most rows in one task of a row-wise op.
const TASK_ROWS: (usize, usize) = (4, 16);

/// A scratch buffer. Only the field of its form is used, and it never shrinks.
#[derive(Default)]
struct Storage {
    floats: Vec<f32>,
    int8: Vec<Int8Block>,
}

/// Some rows of an output.
struct Rows<'a> {
    floats: &'a mut [f32],
    int8: &'a mut [Int8Block],
}

pub(crate) struct CpuProgram {
    kernels: Arc<Kernels>,
    plan: Plan,
    weights: Vec<Weight>,
    scratch: Vec<Storage>,
}

impl CpuProgram {
    pub(crate) fn new(kernels: Arc<Kernels>, plan: Plan, weights: Vec<Weight>) -> Self {
        let scratch = plan.scratch.iter().map(|_| Storage::default()).collect();
        Self { kernels, plan, weights, scratch }
    }
}

impl Program for CpuProgram {
    fn run(
        &mut self,
        batch: &Batch,
        cache: &mut Cache,
        inputs: &[&Buffer],
        outputs: &mut [Buffer],
    ) -> Result<(), DeviceError> {
        self.run_nodes(batch, cache, inputs, outputs, &mut || ());
        Ok(())
    }

    fn run_timed(
        &mut self,
        batch: &Batch,
        cache: &mut Cache,
        outputs: &mut [Buffer],
    ) -> Result<Vec<Range<Instant>>, DeviceError> {
        let mut marks = vec![Instant::now()];
        self.run_nodes(batch, cache, &[], outputs, &mut || marks.push(Instant::now()));
        Ok(marks.windows(2).map(|pair| pair[0]..pair[1]).collect())
    }
}

impl CpuProgram {
    fn run_nodes(
        &mut self,
        batch: &Batch,
        cache: &mut Cache,
        inputs: &[&Buffer],
        outputs: &mut [Buffer],
        after_each: &mut dyn FnMut(),
    ) {
        let Self { kernels, plan, weights, scratch } = self;
        let cache = cache.get_mut::<KvCache>();
        let pages = batch.segments.iter().flat_map(|segment| &segment.pages);
        cache.grow_to(pages.max().map_or(0, |&highest| highest as usize + 1));
        let turns = Turns::for_batch(plan, batch);
        let rows = |id| batch.rows(plan.graph.value(id).space);
        let len = |id| rows(id) * plan.graph.value(id).width;

        for node in &plan.graph.nodes {
            // Outputs leave their slots while they are written, so that the inputs can be borrowed beside them.
            let mut written: Vec<_> = node.outputs.iter().map(|_| Storage::default()).collect();
            exchange(plan, node, &mut written, scratch, outputs);
            let write = node.outputs.iter().zip(&mut written).map(|(&id, storage)| {
                let exact = matches!(plan.slot(id), Slot::Output(_));
                match plan.graph.value(id).form {
                    Form::Float => Rows { floats: sized(&mut storage.floats, len(id), exact), int8: &mut [] },
                    Form::Int8 => Rows { floats: &mut [], int8: sized(&mut storage.int8, len(id) / BLOCK, exact) },
                }
            });
            let tokens = rows(*node.outputs.first().unwrap_or_else(|| &node.inputs[0]));
            let read = node.inputs.iter().map(|&id| {
                let (floats, int8): (&[f32], &[Int8Block]) = match (plan.slot(id), plan.graph.value(id).form) {
                    (Slot::Input(index), _) => (&inputs[index].get::<Vec<f32>>()[..len(id)], &[]),
                    (Slot::Output(index), _) => (outputs[index].get::<Vec<f32>>(), &[]),
                    (Slot::Scratch(index), Form::Float) => (&scratch[index].floats[..len(id)], &[]),
                    (Slot::Scratch(index), Form::Int8) => (&[], &scratch[index].int8[..len(id) / BLOCK]),
                };
                LinearInput { tokens, floats, int8 }
            });
            let step = Step { kernels, plan, weights, batch, turns: &turns, node, tokens, inputs: read.collect() };
            let write = write.collect();
            if tokens > 0 {
                step.run(cache, write);
            }
            exchange(plan, node, &mut written, scratch, outputs);
            after_each();
        }
    }
}

/// Swaps `written` with the contents of the node's output slots.
fn exchange(plan: &Plan, node: &Node, written: &mut [Storage], scratch: &mut [Storage], outputs: &mut [Buffer]) {
    for (&id, storage) in node.outputs.iter().zip(written) {
        match plan.slot(id) {
            Slot::Scratch(index) => std::mem::swap(storage, &mut scratch[index]),
            Slot::Output(index) => std::mem::swap(&mut storage.floats, outputs[index].get_mut()),
            Slot::Input(_) => unreachable!("no node writes an input"),
        }
    }
}

fn sized<T: Clone + Default>(storage: &mut Vec<T>, len: usize, exact: bool) -> &mut [T] {
    if exact || storage.len() < len {
        storage.reserve_exact(len.saturating_sub(storage.len()));
        storage.resize(len, T::default());
    }
    &mut storage[..len]
}

/// The cosines and sines of a batch's positions, worked out once for all the layers that share a rotary setting.
struct Turns<'a>(Vec<(&'a Rotary, Vec<[f32; 2]>)>);

impl<'a> Turns<'a> {
    fn for_batch(plan: &'a Plan, batch: &Batch) -> Self {
        let mut tables: Vec<(&Rotary, Vec<_>)> = Vec::new();
        for node in &plan.graph.nodes {
            if let Op::Rotary(rotary) | Op::RotaryCacheWrite { rotary, .. } = &node.op
                && !tables.iter().any(|(known, _)| *known == rotary)
            {
                tables.push((rotary, batch.places().flat_map(|(_, position)| rotary.turns(position)).collect()));
            }
        }
        Self(tables)
    }

    fn by_row(&self, rotary: &Rotary) -> Vec<&[[f32; 2]]> {
        let (_, table) = self.0.iter().find(|(known, _)| *known == rotary).expect("every rotary op has a table");
        table.chunks_exact(rotary.frequencies.len()).collect()
    }
}

/// One node, with its inputs.
struct Step<'a> {
    kernels: &'a Kernels,
    plan: &'a Plan,
    weights: &'a [Weight],
    batch: &'a Batch,
    turns: &'a Turns<'a>,
    node: &'a Node,
    tokens: usize,
    inputs: Vec<LinearInput<'a>>,
}

impl Step<'_> {
    fn run(&self, cache: &mut KvCache, mut outputs: Vec<Rows<'_>>) {
        let kernels = self.kernels;
        match &self.node.op {
            Op::Embed { table } => self.each_row(outputs, |row, out, _| {
                self.matrix(*table).read_row(self.batch.tokens[row] as usize, out[0].floats);
            }),
            Op::Linear { weights } => {
                let matrices: Vec<_> = weights.iter().map(|&id| self.matrix(id)).collect();
                let mut outputs: Vec<_> = outputs.into_iter().map(|rows| rows.floats).collect();
                kernels.linear(self.forms(), &matrices, &mut outputs);
            }
            Op::GatedLinear { gate, up } => {
                kernels.gated_linear(self.forms(), self.matrix(*gate), self.matrix(*up), outputs[0].floats);
            }
            Op::Norm(norm) => self.each_row(outputs, |row, out, spare| self.norm(*norm, self.row(0, row), out, spare)),
            Op::AddNorm(norm) => self.each_row(outputs, |row, out, spare| {
                let (sum, forms) = out.split_at_mut(1);
                kernels.add(self.row(0, row), self.row(1, row), sum[0].floats);
                self.norm(*norm, sum[0].floats, forms, spare);
            }),
            Op::Rotary(rotary) => self.rotate(&self.turns.by_row(rotary), outputs),
            Op::CacheWrite { layer } => self.write_cache(cache, *layer, 0, None),
            Op::RotaryCacheWrite { rotary, layer } => {
                let turns = self.turns.by_row(rotary);
                self.rotate(&turns, outputs);
                self.write_cache(cache, *layer, 1, Some(&turns));
            }
            Op::Attention { layer, scale } => {
                let queries = self.inputs[0].floats;
                kernels.attention(cache, *layer, &self.batch.segments, *scale, queries, outputs[0].floats);
            }
            Op::Silu => self.each_row(outputs, |row, out, _| kernels.silu(self.row(0, row), out[0].floats)),
            Op::Multiply => self.each_row(outputs, |row, out, _| {
                kernels.multiply(self.row(0, row), self.row(1, row), out[0].floats);
            }),
            Op::Add => self.each_row(outputs, |row, out, _| {
                kernels.add(self.row(0, row), self.row(1, row), out[0].floats);
            }),
            Op::Gather => self.each_row(outputs, |row, out, _| {
                out[0].floats.copy_from_slice(self.row(0, self.batch.outputs[row]));
            }),
            Op::Quantize => self.each_row(outputs, |row, out, _| kernels.quantize(self.row(0, row), out[0].int8)),
        }
    }

    fn matrix(&self, id: WeightId) -> &Matrix {
        self.weights[id.0].get()
    }

    fn width(&self, id: ValueId) -> usize {
        self.plan.graph.value(id).width
    }

    fn row(&self, input: usize, row: usize) -> &[f32] {
        let width = self.width(self.node.inputs[input]);
        &self.inputs[input].floats[row * width..][..width]
    }

    fn forms(&self) -> LinearInput<'_> {
        LinearInput { int8: self.inputs[self.inputs.len() - 1].int8, ..self.inputs[0] }
    }

    fn rotate(&self, turns: &[&[[f32; 2]]], outputs: Vec<Rows<'_>>) {
        self.each_row(outputs, |row, out, _| self.kernels.rotate(self.row(0, row), turns[row], out[0].floats));
    }

    /// The keys are the input with index `keys`, and the values the next.
    fn write_cache(&self, cache: &mut KvCache, layer: usize, keys: usize, turns: Option<&[&[[f32; 2]]]>) {
        self.kernels.pool().map(cache.writers(layer, self.batch.places()), |mut page| {
            let mut turned = vec![0.0; self.width(self.node.inputs[keys])];
            for (index, row) in page.rows().into_iter().enumerate() {
                match turns {
                    Some(turns) => self.kernels.rotate(self.row(keys, row), turns[row], &mut turned),
                    None => turned.copy_from_slice(self.row(keys, row)),
                }
                page.write(index, &turned, self.row(keys + 1, row));
            }
        });
    }

    fn norm(&self, norm: Norm, x: &[f32], forms: &mut [Rows<'_>], spare: &mut Vec<f32>) {
        let gain = self.weights[norm.gain.0].get::<Vec<f32>>();
        let (floats, int8) = match forms {
            [float, quantized] => (&mut *float.floats, &mut *quantized.int8),
            [only] if only.int8.is_empty() => (&mut *only.floats, &mut *only.int8),
            [only] => (sized(spare, x.len(), true), &mut *only.int8),
            _ => unreachable!("a value has one form or two"),
        };
        self.kernels.rms_norm(x, gain, norm.epsilon, floats);
        if !int8.is_empty() {
            self.kernels.quantize(floats, int8);
        }
    }

    /// Calls `task` with each row's index, that row of every output, and a spare buffer of its thread.
    fn each_row(&self, mut outputs: Vec<Rows<'_>>, task: impl Fn(usize, &mut [Rows<'_>], &mut Vec<f32>) + Sync) {
        if self.tokens == 1 {
            return task(0, &mut outputs, &mut Vec::new());
        }
        let task_rows = self.tokens.div_ceil(self.kernels.pool().threads()).clamp(TASK_ROWS.0, TASK_ROWS.1);
        let runs = (0..self.tokens).step_by(task_rows).map(|first| {
            let left = self.tokens - first;
            let run: Vec<_> = outputs.iter_mut().map(|rows| rows.split_off(task_rows.min(left), left)).collect();
            (first, task_rows.min(left), run)
        });
        self.kernels.pool().map(runs, |(first, count, mut run)| {
            let (mut row, mut spare) = (Vec::with_capacity(run.len()), Vec::new());
            for index in 0..count {
                row.clear();
                row.extend(run.iter_mut().map(|rows| rows.split_off(1, count - index)));
                task(first + index, &mut row, &mut spare);
            }
        });
    }
}

impl<'a> Rows<'a> {
    /// Takes the first `count` of these `total` rows.
    fn split_off(&mut self, count: usize, total: usize) -> Rows<'a> {
        let (floats, int8) = (self.floats.len() / total * count, self.int8.len() / total * count);
        Rows {
            floats: self.floats.split_off_mut(..floats).expect("count is at most total"),
            int8: self.int8.split_off_mut(..int8).expect("count is at most total"),
        }
    }
}
