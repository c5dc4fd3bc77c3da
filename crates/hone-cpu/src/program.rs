//! Runs a plan's nodes in order.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use hone_graph::{Batch, Buffer, Cache, DeviceError, Form, Graph, Node, Plan, Program, Rotary, Slot, Weight};
use hone_kernels::{BLOCK, Int8Block, Kernels, KvCache, LinearInput};

use crate::recurrence::States;
use crate::step::{Rows, Step};

pub(crate) struct CpuCache {
    pub pages: KvCache,
    pub states: States,
}

/// A scratch buffer. Only the field of its form is used, and it never shrinks.
#[derive(Default)]
struct Storage {
    floats: Vec<f32>,
    int8: Vec<Int8Block>,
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
        let cache = cache.get_mut::<CpuCache>();
        let pages = batch.segments.iter().flat_map(|segment| &segment.pages);
        let highest = pages.chain(batch.page_copies.iter().flat_map(|(from, to)| [from, to])).max();
        cache.pages.grow_to(highest.map_or(0, |&highest| highest as usize + 1));
        batch.page_copies.iter().for_each(|&(from, to)| cache.pages.copy_page(from, to));
        let turns = Turns::for_batch(&plan.graph, batch);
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
            let space = plan.graph.value(*node.outputs.first().unwrap_or_else(|| &node.inputs[0])).space;
            let tokens = batch.rows(space);
            let read = node.inputs.iter().map(|&id| {
                let (floats, int8): (&[f32], &[Int8Block]) = match (plan.slot(id), plan.graph.value(id).form) {
                    (Slot::Input(index), _) => (&inputs[index].get::<Vec<f32>>()[..len(id)], &[]),
                    (Slot::Output(index), _) => (outputs[index].get::<Vec<f32>>(), &[]),
                    (Slot::Scratch(index), Form::Float) => (&scratch[index].floats[..len(id)], &[]),
                    (Slot::Scratch(index), Form::Int8) => (&[], &scratch[index].int8[..len(id) / BLOCK]),
                };
                LinearInput { tokens, floats, int8 }
            });
            let (graph, inputs) = (&plan.graph, read.collect());
            let step = Step { kernels, graph, weights, batch, turns: &turns, node, space, tokens, inputs };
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

pub(crate) fn sized<T: Clone + Default>(storage: &mut Vec<T>, len: usize, exact: bool) -> &mut [T] {
    if exact || storage.len() < len {
        storage.reserve_exact(len.saturating_sub(storage.len()));
        storage.resize(len, T::default());
    }
    &mut storage[..len]
}

/// The cosines and sines of a batch's positions, worked out once for all the layers that share a rotary setting.
pub(crate) struct Turns<'a>(Vec<(&'a Rotary, Vec<[f32; 2]>)>);

impl<'a> Turns<'a> {
    pub(crate) fn for_batch(graph: &'a Graph, batch: &Batch) -> Self {
        let mut tables: Vec<(&Rotary, Vec<_>)> = Vec::new();
        for rotary in graph.nodes.iter().filter_map(|node| node.op.rotary()) {
            if !tables.iter().any(|(known, _)| *known == rotary) {
                let segments = batch.segments.iter().zip(&batch.courses);
                let rows = segments.flat_map(|(s, course)| (s.start..s.start + s.len).map(|at| (at, course.len)));
                tables.push((rotary, rows.flat_map(|(position, len)| rotary.turns(position, len)).collect()));
            }
        }
        Self(tables)
    }

    pub(crate) fn by_row(&self, rotary: &Rotary) -> Vec<&[[f32; 2]]> {
        let (_, table) = self.0.iter().find(|(known, _)| *known == rotary).expect("every rotary op has a table");
        table.chunks_exact(rotary.frequencies.len()).collect()
    }
}
