//! Cuts a graph into stages that run one at a time.

use std::collections::BTreeSet;

use crate::graph::index_in;
use crate::{Graph, Node, Op, Stage, ValueId, WeightId};

impl Graph {
    pub fn stages(&self) -> Vec<Stage> {
        let mut stages: Vec<_> = self.nodes.iter().map(|node| node.stage).collect();
        stages.dedup();
        stages
    }

    pub fn blocks(&self) -> usize {
        self.stages().iter().filter(|stage| matches!(stage, Stage::Block(_))).count()
    }

    /// The write that `node` depends on, if it attends to another stage's keys and values.
    fn borrowed_write(&self, node: &Node) -> Option<&Node> {
        let Op::Attention(attention) = &node.op else { return None };
        let earlier = self.nodes.iter().take_while(|other| !std::ptr::eq(*other, node));
        let write = earlier.filter(|other| other.op == Op::CacheWrite { layer: attention.layer }).last();
        write.filter(|write| write.stage != node.stage)
    }

    /// The values that exist after `stage` and are needed later, newest first. So the hidden state leads.
    pub fn carried_after(&self, stage: Stage) -> Vec<ValueId> {
        let end = self.nodes.iter().rposition(|node| node.stage == stage).map_or(0, |last| last + 1);
        let (done, later) = self.nodes.split_at(end);
        let readers = later.iter().flat_map(|node| std::iter::once(node).chain(self.borrowed_write(node)));
        let needed: BTreeSet<_> = readers.flat_map(|node| &node.inputs).chain(&self.outputs).collect();
        done.iter().rev().flat_map(|node| &node.outputs).filter(|id| needed.contains(id)).copied().collect()
    }

    /// One stage as a graph of its own, with only its weights, cache layers and states. Values keep their numbers.
    pub fn stage(&self, stage: Stage) -> Graph {
        let mut part = Graph { values: self.values.clone(), ..Graph::default() };
        let (mut written, mut weights, mut layers, mut states) = (BTreeSet::new(), Vec::new(), Vec::new(), Vec::new());
        let own = self.nodes.iter().filter(|node| node.stage == stage);
        for node in own.flat_map(|node| self.borrowed_write(node).into_iter().chain([node])) {
            let mut node = Node { stage, ..node.clone() };
            node.inputs.iter().filter(|id| !written.contains(*id)).for_each(|&id| _ = index_in(&mut part.inputs, id));
            written.extend(node.outputs.iter().copied());
            let named = node.op.references();
            named.weights.into_iter().for_each(|id| *id = WeightId(index_in(&mut weights, *id)));
            named.layer.into_iter().for_each(|layer| *layer = index_in(&mut layers, *layer));
            named.state.into_iter().for_each(|state| *state = index_in(&mut states, *state));
            part.nodes.push(node);
        }
        part.outputs = self.carried_after(stage).into_iter().filter(|id| written.contains(id)).collect();
        part.weights = weights.into_iter().map(|id| self.weight(id).clone()).collect();
        part.cache_layers = layers.into_iter().map(|layer| self.cache_layers[layer]).collect();
        part.states = states.into_iter().map(|state| self.states[state]).collect();
        part
    }
}
