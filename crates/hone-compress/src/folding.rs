//! Scales the columns of matrices, and whatever makes their input by the inverse. The model computes just what it did.

use std::collections::HashMap;

use hone_graph::{Graph, Node, Op, Stage, ValueId, WeightId};
use hone_models::Checkpoint;
use serde::{Deserialize, Serialize};

/// A value that only products read, and whose channels each come from one number or row of some weights.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Site {
    pub readers: Vec<String>,
    makers: Vec<String>,
}

/// What each channel is divided by.
pub(crate) type Fold = (Site, Vec<f32>);

impl Site {
    pub(crate) fn all(graph: &Graph) -> HashMap<ValueId, Self> {
        let (mut readers, mut uses) = (HashMap::<_, Vec<&Node>>::new(), HashMap::<_, usize>::new());
        for node in &graph.nodes {
            node.inputs.iter().for_each(|&id| readers.entry(id).or_default().push(node));
            node.op.weights().into_iter().for_each(|id| *uses.entry(id).or_default() += 1);
        }
        let site = |(value, matrices): (ValueId, Vec<WeightId>)| {
            let writer = graph.writer(value).filter(|writer| matches!(writer.stage, Stage::Block(_)))?;
            let maker = match writer.op {
                Op::Norm(norm) if norm.gain.is_some() && norm.group == graph.value(value).width => writer,
                Op::Multiply if readers[&writer.inputs[1]].len() == 1 => {
                    graph.writer(writer.inputs[1]).filter(|node| matches!(node.op, Op::Linear(_)))?
                }
                _ => return None,
            };
            let (makers, names) =
                (maker.op.weights(), |ids: &[WeightId]| ids.iter().map(|&id| graph.weight(id).name.clone()).collect());
            let is_private = matrices.iter().chain(&makers).all(|id| uses[id] == 1);
            let is_only_multiplied = readers[&value].iter().all(|node| !node.op.matrices().is_empty());
            (is_private && is_only_multiplied)
                .then(|| (value, Self { readers: names(&matrices), makers: names(&makers) }))
        };
        graph.linear_inputs().into_iter().filter_map(site).collect()
    }
}

pub(crate) fn folded(model: &Checkpoint, folds: &[Fold]) -> hone_models::Result<Checkpoint> {
    let mut model = model.clone();
    for (site, factors) in folds {
        site.readers.iter().for_each(|name| model.multiply(name, Vec::new(), factors.clone()));
        for name in &site.makers {
            let inverses = factors.iter().map(|factor| factor.recip()).collect();
            match model.tensors.info(name)?.shape.rows() {
                1 => model.multiply(name, Vec::new(), inverses),
                _ => model.multiply(name, inverses, Vec::new()),
            }
        }
    }
    Ok(model)
}

/// Each ratio to a power, over their geometric mean. One that says nothing gives one.
pub(crate) fn factors(ratios: &[f32], power: f32, most: f32) -> Vec<f32> {
    let known = || ratios.iter().filter(|ratio| ratio.is_normal());
    let middle = known().map(|ratio| ratio.ln()).sum::<f32>() / known().count().max(1) as f32;
    let factor = |ratio: &f32| {
        if ratio.is_normal() { (power * (ratio.ln() - middle)).exp().clamp(most.recip(), most) } else { 1.0 }
    };
    ratios.iter().map(factor).collect()
}
