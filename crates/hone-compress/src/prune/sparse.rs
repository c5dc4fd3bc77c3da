//! SparseGPT: sets weights to zero, and moves the others to make up for them.

use hone_graph::WeightInfo;
use hone_models::stays_float;

use crate::Result;
use crate::blocks::{Fit, Stored, Treatment};
use crate::gptq::{BAND, Hessian, Rounder};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sparsity {
    /// This share of each row.
    Unstructured(f32),
    /// Two of each four neighbours, which NVIDIA's sparse tensor cores can skip.
    TwoOfFour,
}

impl std::fmt::Display for Sparsity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if let Self::Unstructured(share) = self { share.fmt(f) } else { f.write_str("2:4") }
    }
}

struct Thinning<'a> {
    share: f32,
    span: usize,
    importance: &'a [f32],
    /// Until its turn, a value only says whether it stays.
    values: Vec<f32>,
}

impl Rounder for Thinning<'_> {
    fn span(&self) -> usize {
        self.span
    }

    fn prepare(&mut self, row: usize, first: usize, ideal: &[f32]) {
        let (cost, mut order) =
            (|at: usize| ideal[at] * ideal[at] * self.importance[first + at], Vec::from_iter(0..ideal.len()));
        order.sort_by(|&a, &b| cost(a).total_cmp(&cost(b)));
        // Rounding by the place in the row lets the row as a whole come out right.
        let [before, after] =
            [first, first + ideal.len()].map(|columns| (self.share * columns as f32).round() as usize);
        let values = &mut self.values[row * self.importance.len() + first..];
        order.into_iter().enumerate().for_each(|(rank, at)| values[at] = f32::from(rank >= after - before));
    }

    fn round(&mut self, row: usize, column: usize, target: f32) -> f32 {
        let value = &mut self.values[row * self.importance.len() + column];
        *value = if *value == 0.0 { 0.0 } else { target };
        *value
    }
}

impl Sparsity {
    /// The share that goes, and the columns among which it is chosen, unless those are all.
    fn rule(self, unstructured: usize) -> (f32, usize) {
        if let Self::Unstructured(share) = self { (share, unstructured) } else { (0.5, 4) }
    }
}

impl Treatment for Sparsity {
    fn treats(&self, weight: &WeightInfo) -> bool {
        weight.name.starts_with("blk.") && !stays_float(weight)
    }

    fn order(&self, hessian: &Hessian, _: &[&WeightInfo]) -> Result<Vec<usize>> {
        Ok(hessian.order(self.rule(BAND).1, false))
    }

    /// Without feedback, the smallest go and nothing makes up for them.
    fn apply(&self, weight: &WeightInfo, values: Vec<f32>, fit: Fit<'_>) -> Stored {
        let (width, uniform) = (weight.shape.columns(), vec![1.0; weight.shape.columns()]);
        let (share, span) = self.rule(if let Fit::Feedback(_) = fit { BAND } else { width });
        let mut rounder =
            Thinning { share, span, importance: fit.importance().unwrap_or(&uniform), values: values.clone() };
        if let Fit::Feedback(factor) = fit {
            factor.round(&values, &mut rounder);
            return Stored::plain(weight.format, &rounder.values);
        }
        for (row, values) in values.chunks_exact(width).enumerate() {
            values.chunks(span).enumerate().for_each(|(at, own)| rounder.prepare(row, at * span, own));
            values.iter().enumerate().for_each(|(column, &value)| _ = rounder.round(row, column, value));
        }
        Stored::plain(weight.format, &rounder.values)
    }
}

#[cfg(test)]
mod tests {
    use hone_graph::{Format, Shape};

    use super::*;
    use crate::gptq::tests::{cost, hessian, noise};

    #[test]
    fn every_row_has_its_zeros_and_feedback_beats_magnitude() {
        let mut rng = fastrand::Rng::with_seed(4);
        let (hessian, weights) = (hessian(&mut rng, 200), noise(&mut rng, 8 * 200));
        let weight =
            WeightInfo { name: String::new(), format: Format::F32, shape: Shape::Matrix { rows: 8, columns: 200 } };
        for (sparsity, run, zeros) in [(Sparsity::TwoOfFour, 4, 2), (Sparsity::Unstructured(0.3), 200, 60)] {
            let factor = hessian.factor(sparsity.order(&hessian, &[]).unwrap()).unwrap();
            let [plain, fed] = [Fit::Nothing, Fit::Feedback(&factor)].map(|fit| {
                let thinned = Format::F32.decode(&sparsity.apply(&weight, weights.clone(), fit).bytes);
                assert!(thinned.chunks(run).all(|own| own.iter().filter(|&&x| x == 0.0).count() == zeros));
                cost(&hessian, &weights, &thinned)
            });
            assert!(fed < 0.3 * plain, "{sparsity}: {fed} against {plain}");
        }
    }
}
