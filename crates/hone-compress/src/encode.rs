//! Rounding to GGUF's types.

use hone_graph::{Format, WeightInfo};
use hone_kernels::{BLOCK, Grid, Isa, Kernels, Scales};
use hone_models::Tensors;

use crate::Result;
use crate::blocks::{Fit, Stored, Treatment, treat_rows};
use crate::gptq::{Hessian, Rounder};

/// Gives each weight the format that it has in the target graph.
#[derive(Clone, Copy)]
pub(crate) struct Typed {
    pub isa: Isa,
    /// Of refinement, after GPTQ.
    pub sweeps: usize,
    /// Whether the scales are kept beside the bytes, for training.
    pub keeps_scales: bool,
}

/// Some rows on their way through GPTQ.
struct OnGrid<'a> {
    scales: Scales,
    levels: Vec<f32>,
    importance: &'a [f32],
}

impl Rounder for OnGrid<'_> {
    fn span(&self) -> usize {
        if self.scales.levels().is_some() { BLOCK } else { self.scales.format().run_len() }
    }

    /// Earlier errors have moved the values, so their scales are searched again. A codebook's run is rounded whole.
    fn prepare(&mut self, row: usize, first: usize, ideal: &[f32]) {
        let (at, len, importance) =
            (row * self.importance.len() + first, self.scales.group_len(), &self.importance[first..]);
        if self.scales.levels().is_none() {
            return self.scales.round(at / len, ideal, importance, &mut self.levels[at..][..ideal.len()]);
        }
        for (group, (ideal, importance)) in (at / len..).zip(ideal.chunks_exact(len).zip(importance.chunks_exact(len)))
        {
            self.scales.refit(group, ideal, importance);
        }
    }

    fn round(&mut self, row: usize, column: usize, target: f32) -> f32 {
        let at = row * self.importance.len() + column;
        let [step, floor] = self.scales.of(at / self.scales.group_len());
        if let Some(levels) = self.scales.levels() {
            self.levels[at] = levels.nearest((target - floor) * Grid::inverse(step));
        }
        step * self.levels[at] + floor
    }
}

impl Treatment for Typed {
    fn treats(&self, weight: &WeightInfo) -> bool {
        !weight.format.is_float()
    }

    fn order(&self, hessian: &Hessian, weights: &[&WeightInfo]) -> Result<Vec<usize>> {
        let has_runs = weights.iter().any(|weight| weight.format.run_len() > 1);
        Ok(hessian.order(BLOCK, has_runs))
    }

    fn apply(&self, weight: &WeightInfo, values: Vec<f32>, fit: Fit<'_>) -> Stored {
        let (format, importance) = (weight.format, fit.importance());
        let mut scales = Scales::fit(self.isa, format, &values, importance);
        let levels = match fit {
            Fit::Feedback(factor) => {
                let mut rounder = OnGrid { scales, levels: vec![0.0; values.len()], importance: &factor.importance };
                factor.round(&values, &mut rounder);
                scales = rounder.scales;
                factor.refine(&values, &mut scales, &mut rounder.levels, self.sweeps);
                rounder.levels
            }
            _ => scales.round_all(&values, importance),
        };
        let is_kept = self.keeps_scales && format.run_len() == 1;
        Stored { bytes: scales.pack(&levels), side: if is_kept { scales.to_floats() } else { Vec::new() } }
    }
}

/// A tensor rounded to nearest in the format of `target`, or `None` if it is stored so already.
pub(crate) fn encode_if_changed(
    host: &Kernels,
    tensors: &Tensors,
    target: &WeightInfo,
) -> hone_engine::Result<Option<Vec<u8>>> {
    if tensors.info(&target.name)?.format == target.format {
        return Ok(None);
    }
    let encode = |values: Vec<f32>, _| Stored::plain(target.format, &values);
    Ok(Some(treat_rows(host, tensors, target, 0..target.shape.rows(), encode)?.bytes))
}

/// Every format that a matrix of so many columns can be rounded to, most bits first.
pub(crate) fn formats_for(columns: usize) -> Vec<Format> {
    let mut formats = Vec::from_iter(
        Format::ALL.into_iter().filter(|own| !own.is_float() && columns.is_multiple_of(own.block_len())),
    );
    formats.sort_by(|a, b| b.bits_per_value().total_cmp(&a.bits_per_value()));
    formats
}

#[cfg(test)]
mod tests {
    use hone_graph::Shape;

    use super::*;
    use crate::gptq::tests::{cost, hessian, noise};

    #[test]
    fn in_every_format_each_step_of_the_method_lowers_the_error_of_the_products() {
        let mut rng = fastrand::Rng::with_seed(3);
        let (hessian, weights) = (hessian(&mut rng, 256), noise(&mut rng, 32 * 256));
        let weights: Vec<_> = weights.iter().zip(noise(&mut rng, weights.len())).map(|(a, b)| a + b).collect();
        for format in formats_for(256) {
            let weight = WeightInfo { name: String::new(), format, shape: Shape::Matrix { rows: 32, columns: 256 } };
            let typed = |sweeps| Typed { isa: Isa::available()[0], sweeps, keeps_scales: false };
            let factor = hessian.factor(typed(0).order(&hessian, &[&weight]).unwrap()).unwrap();
            let (importance, feedback) = (hessian.importance(), Fit::Feedback(&factor));
            let costs = [(0, Fit::Nothing), (0, Fit::Importance(&importance)), (0, feedback), (2, feedback)].map(
                |(sweeps, fit)| {
                    cost(&hessian, &weights, &format.decode(&typed(sweeps).apply(&weight, weights.clone(), fit).bytes))
                },
            );
            assert!(costs[1] < costs[0] && costs[2] < 0.8 * costs[1] && costs[3] < costs[2], "{format}: {costs:?}");
        }
    }
}
