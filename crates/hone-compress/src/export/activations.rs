//! Steps for 8-bit activations, and SmoothQuant: moving an input's outliers into the weights that read it.

use std::collections::HashMap;

use hone_engine::Window;
use hone_graph::{Graph, Levels, Stage, WeightId};
use hone_models::{Checkpoint, Compression};
use serde::{Deserialize, Serialize};

use crate::calibration::Calibration;
use crate::folding::{Fold, Site, factors};
use crate::{Method, Resources, Result};

/// The shares of the outliers that are tried for the weights to take.
const STRENGTHS: [f32; 4] = [0.35, 0.5, 0.65, 0.8];
const LARGEST_FACTOR: f32 = 256.0;
/// An input that one step for all tokens would add more noise to than this share of its signal gets a step for each.
const MOST_NOISE: f32 = 0.002;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Activations {
    pub folds: Vec<Fold>,
    /// By the name of each matrix that reads it.
    pub steps: HashMap<String, Option<f32>>,
}

/// What the text showed of one input.
#[derive(Clone)]
struct Seen {
    largest: Vec<f32>,
    /// Each channel's share of a token's squared length, summed. So a few huge tokens do not decide it.
    shares: Vec<f32>,
    lengths: Vec<f32>,
}

impl Seen {
    fn add(&mut self, rows: &[f32]) {
        for row in rows.chunks_exact(self.largest.len()) {
            let length = row.iter().map(|x| x * x).sum::<f32>() + f32::MIN_POSITIVE;
            self.largest.iter_mut().zip(row).for_each(|(largest, x)| *largest = largest.max(x.abs()));
            self.shares.iter_mut().zip(row).for_each(|(share, x)| *share += x * x / length);
            self.lengths.push(length);
        }
    }

    /// Each channel's mean square in a usual token.
    fn usual(&mut self) -> Vec<f32> {
        self.lengths.sort_by(f32::total_cmp);
        self.shares
            .iter()
            .map(|share| share / self.lengths.len() as f32 * self.lengths[self.lengths.len() / 2])
            .collect()
    }
}

/// The best factors for an input that `weights` read, and its step if one will do for all tokens.
fn settle(mut seen: Seen, weights: &[f32], levels: Levels, may_smooth: bool) -> (Vec<f32>, Option<f32>) {
    let (usual, width, top) = (seen.usual(), seen.largest.len(), levels.range().1);
    // The finest distance between two levels.
    let gap = if levels == Levels::Fp8 { 1.0 / 512.0 } else { 1.0 };
    let (mut squares, mut peaks) = (vec![0.0; width], vec![0.0f32; width]);
    for row in weights.chunks_exact(width) {
        squares.iter_mut().zip(row).for_each(|(sum, x)| *sum += x * x);
        peaks.iter_mut().zip(row).for_each(|(peak, x)| *peak = peak.max(x.abs()));
    }
    let noise_of = |step: f32| (step * gap).powi(2) / 12.0;
    let judge = |factors: Vec<f32>| {
        let step =
            seen.largest.iter().zip(&factors).map(|(largest, factor)| largest / factor).fold(0.0, f32::max) / top;
        let of_input =
            noise_of(step) * squares.iter().zip(&factors).map(|(square, factor)| square * factor * factor).sum::<f32>();
        let row_step =
            |row: &[f32]| row.iter().zip(&factors).map(|(x, factor)| (x * factor).abs()).fold(0.0, f32::max) / top;
        let of_weights = weights.chunks_exact(width).map(|row| noise_of(row_step(row))).sum::<f32>()
            * usual.iter().zip(&factors).map(|(usual, factor)| usual / (factor * factor)).sum::<f32>();
        (of_input + of_weights, of_input, step, factors)
    };
    // Powers of two change no bit of a weight but its exponent.
    let smoothed = STRENGTHS.into_iter().filter(|_| may_smooth).map(|strength| {
        let ratios =
            seen.largest.iter().zip(&peaks).map(|(largest, peak)| largest.powf(strength) / peak.powf(1.0 - strength));
        factors(&Vec::from_iter(ratios), 1.0, LARGEST_FACTOR)
            .into_iter()
            .map(|factor| factor.log2().round().exp2())
            .collect()
    });
    let tried = [vec![1.0; width]].into_iter().chain(smoothed).map(judge);
    let (_, noise, step, factors) = tried.min_by(|a, b| a.0.total_cmp(&b.0)).expect("one is always tried");
    let signal: f32 = usual.iter().zip(&squares).map(|(usual, square)| usual * square).sum();
    (factors, (noise <= MOST_NOISE * signal && step > 0.0).then_some(step))
}

impl Activations {
    pub(super) fn find(
        source: &Checkpoint,
        compression: Compression,
        windows: &[Window],
        resources: Resources<'_>,
    ) -> Result<Self> {
        let (graph, device, mut found) = (&source.graph, resources.device, Self::default());
        let (mut text, mut sites) = (Calibration::new(source, device, windows, Method::Ptq), Site::all(graph));
        resources.progress.begin("Finding the activations' ranges", graph.blocks() as u64 + 1);
        for stage in graph.stages().into_iter().filter(|&stage| stage != Stage::Head) {
            let (part, width) = (graph.stage(stage), |id| graph.value(id).width);
            let inputs: Vec<_> = part.linear_inputs().into_iter().filter(|_| stage != Stage::Embedding).collect();
            let empty = |(id, _): &(_, Vec<WeightId>)| Seen {
                largest: vec![0.0; width(*id)],
                shares: vec![0.0; width(*id)],
                lengths: Vec::new(),
            };
            let outputs = part.outputs.iter().copied().chain(inputs.iter().map(|(id, _)| *id)).collect();
            let (mut all, mut loaded) = (
                Vec::from_iter(inputs.iter().map(empty)),
                text.load(Graph { outputs, ..part.clone() }, &|_| Ok(None))?,
            );
            for window in text.original.windows() {
                for (seen, x) in all.iter_mut().zip(text.original.advance(&mut loaded, window)?) {
                    seen.add(&device.download(x)?);
                }
            }
            for ((input, ids), seen) in inputs.iter().zip(all) {
                let (names, site) =
                    (Vec::from_iter(ids.iter().map(|&id| part.weight(id).name.clone())), sites.remove(input));
                let weights =
                    names.iter().map(|name| source.tensors.floats(name)).collect::<Result<Vec<_>, _>>()?.concat();
                let (factors, step) =
                    settle(seen, &weights, compression.levels(), site.is_some() && compression == Compression::W8A8);
                found
                    .folds
                    .extend(site.filter(|_| factors.iter().any(|&factor| factor != 1.0)).map(|site| (site, factors)));
                found.steps.extend(names.into_iter().map(|name| (name, step)));
            }
            resources.progress.advance(1);
        }
        resources.progress.end();
        Ok(found)
    }
}
