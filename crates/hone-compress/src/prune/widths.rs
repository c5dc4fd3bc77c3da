//! Empties the columns by which the least useful heads and neurons reach the hidden state. The others make up for them.

use hone_graph::WeightInfo;
use hone_models::{HeadCounts, Tensors};

use crate::Result;
use crate::blocks::{Fit, Stored, Treatment};
use crate::gptq::{Hessian, Rounder};

pub(super) const HEADS: &str = "attn_output.weight";
pub(super) const NEURONS: &str = "ffn_down.weight";

pub(super) struct Narrowing<'a> {
    pub tensors: &'a Tensors,
    /// Now, and as they are to be.
    pub heads: Option<[HeadCounts; 2]>,
    pub neurons: Option<usize>,
}

/// A one for each column that stays.
struct Emptying<'a> {
    stays: &'a [f32],
    values: Vec<f32>,
}

impl Rounder for Emptying<'_> {
    fn round(&mut self, row: usize, column: usize, target: f32) -> f32 {
        self.values[row * self.stays.len() + column] = target * self.stays[column];
        target * self.stays[column]
    }
}

/// The `count` that score highest.
fn best(scores: &[f32], count: usize) -> Vec<usize> {
    let mut order = Vec::from_iter(0..scores.len());
    order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    order[..count].to_vec()
}

/// Whole groups, or equally many of each group.
fn best_heads(scores: &[f32], [now, wanted]: [HeadCounts; 2]) -> Vec<usize> {
    let (group, each) = (now.heads / now.kv_heads, wanted.heads / wanted.kv_heads);
    let groups = best(&Vec::from_iter(scores.chunks(group).map(|own| own.iter().sum())), wanted.kv_heads).into_iter();
    groups
        .flat_map(|at| best(&scores[at * group..][..group], each).into_iter().map(move |head| at * group + head))
        .collect()
}

impl Narrowing<'_> {
    /// The columns of one head or neuron, and how many of those stay.
    fn units(&self, weight: &WeightInfo) -> Option<(usize, usize)> {
        let heads = self.heads.filter(|_| weight.name.ends_with(HEADS)).map(|[_, wanted]| (wanted.dim, wanted.heads));
        heads.or(self.neurons.filter(|_| weight.name.ends_with(NEURONS)).map(|count| (1, count)))
    }
}

impl Treatment for Narrowing<'_> {
    fn treats(&self, weight: &WeightInfo) -> bool {
        self.units(weight).is_some()
    }

    /// A head or a neuron is worth the summed squares of what it adds to the hidden state.
    fn order(&self, hessian: &Hessian, weights: &[&WeightInfo]) -> Result<Vec<usize>> {
        let (width, (len, count)) = (hessian.width, self.units(weights[0]).expect("it is treated"));
        let mut scores = vec![0.0; width / len];
        for row in self.tensors.floats(&weights[0].name)?.chunks_exact(width) {
            for (column, weight) in row.iter().enumerate() {
                let first = column / len * len;
                let pairs = row[first..][..len].iter().zip(&hessian.values[column * width + first..]);
                scores[column / len] += weight * pairs.map(|(other, entry)| other * entry).sum::<f32>();
            }
        }
        let mut stays = vec![false; scores.len()];
        let kept =
            self.heads.filter(|_| len > 1).map_or_else(|| best(&scores, count), |heads| best_heads(&scores, heads));
        kept.into_iter().for_each(|unit| stays[unit] = true);
        let mut order = Vec::from_iter(0..width);
        order.sort_by_key(|column| !stays[column / len]);
        Ok(order)
    }

    /// Beside the rows it keeps a one for each head or neuron that stays, and a zero for each other.
    fn apply(&self, weight: &WeightInfo, values: Vec<f32>, fit: Fit<'_>) -> Stored {
        let (Fit::Feedback(factor), Some((len, count))) = (fit, self.units(weight)) else {
            return Stored::plain(weight.format, &values);
        };
        let mut stays = vec![0.0; factor.order.len()];
        factor.order[..len * count].iter().for_each(|&column| stays[column] = 1.0);
        let mut rounder = Emptying { stays: &stays, values: values.clone() };
        factor.round(&values, &mut rounder);
        Stored { side: stays.iter().step_by(len).copied().collect(), ..Stored::plain(weight.format, &rounder.values) }
    }
}
