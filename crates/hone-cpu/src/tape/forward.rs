//! The forward pass. Ops without a product or a cache run just as they do for inference.

use hone_graph::{Keeping, KvType, Op, Results, ValueId};
use hone_kernels::{KvCache, LinearInput};

use super::Pass;
use crate::program::CpuCache;
use crate::step::{Rows, Step};

impl Pass<'_> {
    fn begin(&mut self, is_oversized: bool) {
        self.store.begin(is_oversized);
        for (&id, values) in self.graph.inputs.iter().zip(&self.pack.inputs) {
            let mut copy = self.buffer(id);
            copy.copy_from_slice(values);
            self.store.put(id, copy, self.width(id));
        }
    }

    pub(super) fn forward(&mut self, keeping: Option<Keeping>) -> Results {
        let (is_kept, is_oversized) =
            keeping.map_or_else(Default::default, |keeping| self.backward.kept(&self.pack.batch, keeping));
        self.begin(is_oversized);
        for (index, node) in self.graph.nodes.iter().enumerate() {
            self.run_node(index);
            for &id in node.inputs.iter().chain(&node.outputs).filter(|&&id| self.backward.is_done_with(id, index)) {
                match keeping.filter(|_| is_kept[id.0]) {
                    Some(Keeping { as_bf16: true, .. }) if self.backward.may_round(id) => self.store.round(id),
                    Some(_) => {}
                    None => self.store.release(id),
                }
            }
        }
        let outputs = self.graph.outputs.iter().map(|&id| self.store.get(id).to_vec()).collect();
        Results { logprobs: self.backward.head.map_or(Vec::new(), |head| self.logprobs(head)), outputs }
    }

    pub(super) fn first_not_finite(&mut self) -> Option<usize> {
        self.begin(false);
        self.graph.nodes.iter().enumerate().position(|(index, node)| {
            self.run_node(index);
            node.inputs
                .iter()
                .filter(|&&id| self.backward.is_done_with(id, index))
                .for_each(|&id| self.store.release(id));
            !self.store.get(node.outputs[0]).iter().all(|value| value.is_finite())
        })
    }

    /// Computes a value again if it was not kept.
    pub(super) fn ensure(&mut self, id: ValueId) {
        if !self.store.restore(id) {
            let index = self.backward.writer(id);
            self.graph.nodes[index].inputs.iter().for_each(|&input| self.ensure(input));
            self.run_node(index);
        }
    }

    fn run_node(&mut self, index: usize) {
        let node = &self.graph.nodes[index];
        let (id, value) = (node.outputs[0], self.graph.value(node.outputs[0]));
        // Nothing else reads the product that an adapter adds to.
        let mut output = if let Op::Adapt(_) = node.op { self.store.take(node.inputs[1]) } else { self.buffer(id) };
        let mut second = node.outputs.get(1).map_or(Vec::new(), |&id| self.buffer(id));
        let tokens = self.pack.batch.rows(value.space);
        match &node.op {
            _ if tokens == 0 => {}
            Op::Linear(projections) => self.linear(node.inputs[0], projections[0], &mut output),
            Op::Adapt(changes) => self.adapt(node.inputs[0], changes[0], &mut second, &mut output),
            Op::ExpertLinear { weight } => self.expert_linear(node, *weight, &mut output),
            Op::Attention(attention) => self.attend(node, attention, &mut output, &mut second),
            _ => {
                let inputs =
                    node.inputs.iter().map(|&id| LinearInput { tokens, floats: self.store.get(id), int8: &[] });
                let Self { kernels, graph, weights, pack, ref turns, .. } = *self;
                let (batch, space, inputs) = (&pack.batch, value.space, inputs.collect());
                let mut cache = CpuCache { pages: KvCache::new(KvType::F32, &[]), states: Default::default() };
                let step = Step { kernels, graph, weights, batch, turns, node, space, tokens, inputs };
                step.run(&mut cache, vec![Rows { floats: &mut output, int8: &mut [] }]);
            }
        }
        for (&id, values) in node.outputs.iter().zip([output, second]) {
            self.store.put(id, values, self.width(id));
        }
    }
}
