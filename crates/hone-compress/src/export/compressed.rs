//! Rounds a model for compressed-tensors, after checking that vLLM's kernels take its shapes.

use std::collections::HashSet;

use hone_graph::{Format, WeightInfo};
use hone_io::WorkFolder;
use hone_models::{Checkpoint, Compressed, Compression};

use super::Scheme;
use super::activations::Activations;
use crate::blocks::{BlockPass, Fit, Stored, Treatment};
use crate::folding::folded;
use crate::gptq::{Hessian, Rounder};
use crate::text::Texts;
use crate::{Error, Method, Resources, Result};

/// Those that vLLM has kernels for, the one with the fewest scales first.
const GROUPS: [usize; 3] = [128, 64, 32];
/// What Marlin, its fastest 4-bit kernel, wants the rows and the columns to be a multiple of; and the same for 8 bits.
const MARLIN: [usize; 2] = [64, 128];
const CUTLASS: [usize; 2] = [16, 16];
/// F16, in which the values wait to be written, must tell their levels apart.
const LEAST_STEP: f32 = 1.0 / 65_536.0;

/// The rule that `scheme` becomes for this model, and what the user should know of it.
pub(super) fn settle(source: &Checkpoint, scheme: Scheme) -> Result<(Compression, Vec<String>)> {
    let matrices = source.compressible()?;
    let runs = matrices.iter().map(|weight| source.column_run(weight)).collect::<Result<Vec<_>, _>>()?;
    let misfit = |group: usize| matrices.iter().zip(&runs).find(|(_, run)| !run.is_multiple_of(group));
    let fitting = GROUPS.into_iter().find(|&group| misfit(group).is_none());
    let compression = match scheme {
        Scheme::W8A8 => Compression::W8A8,
        Scheme::Fp8 => Compression::Fp8,
        Scheme::W4A16 { group: Some(group) } if !GROUPS.contains(&group) => {
            return Err(Error::Usage(format!("vLLM has no kernel for groups of {group}; choose 128, 64 or 32")));
        }
        Scheme::W4A16 { group } => {
            let group = group.or(fitting).unwrap_or(GROUPS[2]);
            if let Some((weight, run)) = misfit(group) {
                let remedy = fitting.map_or("no group size fits, so use --scheme w8a8 or fp8".into(), |own| {
                    format!("pass --group-size {own}")
                });
                return Err(Error::Usage(format!(
                    "groups of {group} do not divide the {run} columns of {}; {remedy}",
                    weight.name
                )));
            }
            Compression::W4A16 { group }
        }
    };
    let (kernel, [rows, columns]) =
        if let Compression::W4A16 { .. } = compression { ("Marlin", MARLIN) } else { ("CUTLASS", CUTLASS) };
    let odd = matrices
        .iter()
        .find(|own| !own.shape.rows().is_multiple_of(rows) || !own.shape.columns().is_multiple_of(columns));
    let note = odd.map(|WeightInfo { name, shape, .. }| {
        format!(
            "vLLM's {kernel} kernel wants outputs in multiples of {rows} and inputs in multiples of {columns}, and {name} is \
             {} × {}. vLLM may use a slower kernel for this model, or refuse it.",
            shape.rows(),
            shape.columns()
        )
    });
    Ok((compression, Vec::from_iter(note)))
}

struct Grouped {
    compression: Compression,
    step_format: Format,
    names: HashSet<String>,
}

struct OnSteps<'a> {
    compression: Compression,
    width: usize,
    steps: &'a [f32],
    values: Vec<f32>,
}

impl Rounder for OnSteps<'_> {
    fn round(&mut self, row: usize, column: usize, target: f32) -> f32 {
        let at = row * self.width + column;
        let step = self.steps[at / self.compression.group(self.width)];
        self.values[at] = step * self.compression.levels().nearest(target / step);
        self.values[at]
    }
}

fn storable(format: Format, step: f32) -> f32 {
    format.decode(&format.encode(&[step.clamp(LEAST_STEP, 6e4)]).expect("floats have an encoder"))[0]
}

impl Grouped {
    /// Steps are positive, as every kernel expects. Clipping the largest values may pay for finer levels.
    fn best_step(&self, values: &[f32], importance: &[f32]) -> f32 {
        let (levels, least) =
            (self.compression.levels(), if let Compression::W4A16 { .. } = self.compression { 0.6 } else { 0.9 });
        let widest = values.iter().map(|x| (x / levels.range().0).max(x / levels.range().1)).fold(0.0, f32::max);
        let steps = (0..12).map(|at| storable(self.step_format, widest * (1.04 - (1.04 - least) * at as f32 / 11.0)));
        let error = |step: f32| {
            let errors = values.iter().zip(levels.rounded(values, Some(step))).map(|(x, rounded)| x - rounded);
            errors.zip(importance).map(|(error, weight)| weight * error * error).sum::<f32>()
        };
        steps.map(|step| (error(step), step)).min_by(|a, b| a.0.total_cmp(&b.0)).map_or(widest, |(_, step)| step)
    }
}

impl Treatment for Grouped {
    fn treats(&self, weight: &WeightInfo) -> bool {
        self.names.contains(&weight.name)
    }

    fn order(&self, hessian: &Hessian, _: &[&WeightInfo]) -> Result<Vec<usize>> {
        Ok(hessian.order(1, false))
    }

    fn apply(&self, weight: &WeightInfo, values: Vec<f32>, fit: Fit<'_>) -> Stored {
        let (compression, width, uniform) =
            (self.compression, weight.shape.columns(), vec![1.0; weight.shape.columns()]);
        let importance = fit.importance().unwrap_or(&uniform).chunks(compression.group(width)).cycle();
        let steps: Vec<_> = values
            .chunks(compression.group(width))
            .zip(importance)
            .map(|(own, weights)| self.best_step(own, weights))
            .collect();
        let mut rounder = OnSteps { compression, width, steps: &steps, values: values.clone() };
        match fit {
            Fit::Feedback(factor) => factor.round(&values, &mut rounder),
            _ => values.iter().enumerate().for_each(|(at, &value)| _ = rounder.round(at / width, at % width, value)),
        }
        Stored { bytes: Stored::plain(weight.format, &rounder.values).bytes, side: steps }
    }
}

/// The rounded model, with how it was rounded. Whatever is not rounded is stored as `dtype`.
pub(super) fn compress(
    source: &Checkpoint,
    (compression, dtype): (Compression, Format),
    (texts, notes): (&Texts, &mut Vec<String>),
    work: &WorkFolder,
    resources: Resources<'_>,
) -> Result<(Checkpoint, Compressed)> {
    let windows = &texts.calibration.windows;
    let activations = match work.load("activations").and_then(|bytes| serde_json::from_slice(&bytes).ok()) {
        Some(saved) => saved,
        None if matches!(compression, Compression::W4A16 { .. }) => Activations::default(),
        None => Activations::find(source, compression, windows, resources)?,
    };
    work.save("activations", &serde_json::to_vec(&activations).expect("plain data"))?;
    let names =
        source.compressible()?.into_iter().map(|weight| weight.name.clone()).filter(|name| name.starts_with("blk."));
    let treatment = Grouped { compression, step_format: dtype, names: names.collect() };
    let (smoothed, mut target) = (folded(source, &activations.folds)?, source.graph.clone());
    for weight in &mut target.weights {
        weight.format = if treatment.treats(weight) { Format::F16 } else { super::stored_as(weight, Some(dtype)) };
    }
    let (title, prefix) = ("Quantizing blocks", String::new());
    let pass = BlockPass {
        source: &smoothed,
        target: &target,
        method: Method::Gptq,
        treatment: &treatment,
        head: None,
        work,
        prefix,
        title,
        resources,
    };
    let (model, steps) = pass.into_model(windows, notes)?;
    let input_steps = activations.steps.into_iter().filter(|(name, _)| steps.contains_key(name));
    let input_steps = input_steps.map(|(name, step)| (name, step.map(|step| storable(dtype, step)))).collect();
    Ok((model, Compressed { compression, step_format: dtype, steps, input_steps }))
}
