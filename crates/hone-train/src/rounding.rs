//! Quantization-aware training: products read rounded weights, and their gradient moves the unrounded ones.

use std::collections::HashMap;
use std::sync::Arc;

use hone_graph::{Format, WeightInfo};
use hone_kernels::{Isa, Scales};
use hone_models::{Checkpoint, with_one_format};

use crate::Result;

/// By the names of the weights.
pub(crate) type Roundings = Arc<HashMap<String, Rounding>>;

/// How one weight is rounded. Its levels come from scales that stay as they were at the start. Those are then stretched
/// to the weights, so that moves too small to change a level still count.
#[derive(Clone)]
pub(crate) struct Rounding {
    scales: Scales,
    /// The levels, if they are to stay as they are.
    held: Option<Vec<f32>>,
}

impl Rounding {
    /// For `values` that were rounded with `scales`, and keep their levels.
    pub(crate) fn holding(scales: Scales, values: &[f32]) -> Self {
        Self { held: Some(scales.round_all(values, None)), scales }
    }

    fn fit(&self, values: &[f32]) -> (Scales, Vec<f32>) {
        let levels = self.held.clone().unwrap_or_else(|| self.scales.round_all(values, None));
        let mut scales = self.scales.clone();
        scales.stretch(&levels, values);
        (scales, levels)
    }

    pub(crate) fn rounded(&self, values: &[f32]) -> Vec<f32> {
        let (scales, mut levels) = self.fit(values);
        scales.apply(&mut levels);
        levels
    }

    /// Gives `model` just the values that training read.
    pub(crate) fn store(&self, name: &str, values: &[f32], model: &mut Checkpoint) {
        let (scales, levels) = self.fit(values);
        model.set_bytes(name, scales.format(), scales.pack(&levels));
    }

    /// For each weight of a float model that is to end up in `format`.
    pub(crate) fn of_all(model: &Checkpoint, format: Option<Format>, isa: Isa) -> Result<Roundings> {
        let fit = |WeightInfo { name, format, shape }: WeightInfo| {
            let scales = Scales::fit(isa, format, &model.tensors.floats(&name)?, Some(&vec![1.0; shape.columns()]));
            Ok((name, Self { scales, held: None }))
        };
        let weights = format.into_iter().flat_map(|format| with_one_format(&model.graph, format).weights);
        weights.filter(|weight| !weight.format.is_float()).map(fit).collect::<Result<_>>().map(Arc::new)
    }
}
