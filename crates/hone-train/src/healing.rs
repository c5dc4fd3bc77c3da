//! Trains a quantized decoder to predict as its original does, without changing its types.

use std::collections::HashMap;
use std::sync::Arc;

use hone_graph::Format;
use hone_io::WorkFolder;
use hone_kernels::Scales;
use hone_models::Checkpoint;

use crate::data::{Census, Split};
use crate::estimate::Estimate;
use crate::objectives::{Imitation, Pupil};
use crate::recipe::Recipe;
use crate::trial::Trial;
use crate::{Blueprint, Data, Method, Outputs, Resources, Result, Rounding, Schedule, Settings, Weights};

/// A step moves a weight by up to this share of the distance between two levels, over the root of the number of steps.
/// So however long the run, noise alone seldom carries a weight to another level.
const RATE: f32 = 0.2;
/// What stands for that distance in a weight that is not rounded, as a share of its size.
const FLOAT_GAP: f32 = 0.05;
const TEXTS_IN_STEP: usize = 2;

pub struct Healing<'a> {
    pub teacher: &'a Checkpoint,
    pub quantized: &'a Checkpoint,
    /// Those that its weights were rounded with, by name. A quantized weight without any stays as it is.
    pub scales: HashMap<String, Scales>,
    pub texts: Vec<Vec<u32>>,
    /// How many to read in all. The texts are read again if they have fewer.
    pub tokens: usize,
    pub seed: u64,
}

impl Healing<'_> {
    /// The memory that training a model of so many values takes, beside its teacher.
    pub fn bytes(values: usize) -> u64 {
        24 * values as u64 + (1 << 30)
    }

    /// Gives the trained model, and the loss at each step. A killed run resumes from `work`.
    pub fn run(self, work: &WorkFolder, resources: Resources<'_>) -> Result<(Checkpoint, Vec<f64>)> {
        let (mut model, mut paces) = (self.quantized.clone(), HashMap::new());
        for weight in self.quantized.graph.weights.iter().filter(|weight| weight.format.is_float()) {
            let values = model.tensors.floats(&weight.name)?;
            let size = (resources.host.dot(&values, &values) / values.len() as f32).sqrt();
            paces.insert(weight.name.clone(), FLOAT_GAP * size);
        }
        for (name, scales) in &self.scales {
            model.convert(name, Format::F32);
            paces.insert(name.clone(), scales.typical_gap());
        }
        let mut blueprint = Blueprint::new(&model, Outputs::Logprobs, false, None, &**resources.device)?;
        blueprint.roundings =
            Arc::new(self.scales.into_iter().map(|(name, scales)| (name, Rounding(scales))).collect());
        blueprint.paces = paces;

        let (lens, training) = (self.texts.iter().map(Vec::len), self.texts.len());
        let steps = (self.tokens * training / lens.clone().sum::<usize>() / TEXTS_IN_STEP).max(1);
        let census = Census { training, max_length: lens.max().unwrap_or(0), ..Census::default() };
        let objective = Imitation::new(
            Split { training: self.texts, held_out: Vec::new(), census },
            self.teacher,
            &model,
            resources,
        )?;
        let mut estimate = Estimate::new(&objective, &blueprint, TEXTS_IN_STEP, true, false, &**resources.device);
        estimate.bytes += self.teacher.graph.resident_bytes();
        estimate.require(&**resources.device, "lower --effort")?;
        let settings = Settings {
            method: Method::Distill { label_field: None, temperature: None },
            data: Data::default(),
            weights: Weights::default(),
            // A gradient this near the optimum is never too long.
            schedule: Schedule {
                batch: Some(TEXTS_IN_STEP),
                steps: Some(steps),
                max_grad_norm: Some(0.0),
                ..Schedule::default()
            },
            sweep: None,
            seeds: 1,
            seed: self.seed,
            output: Default::default(),
            overwrites: false,
            is_dry_run: false,
        };
        let recipe = Recipe {
            learning_rate: RATE / (steps as f32).sqrt(),
            warmup_steps: steps / 10,
            weight_decay: 0.0,
            rank: None,
            seed: self.seed,
        };
        let mut pupil = Pupil { learner: blueprint.load(&model, resources.device)?, reference: None };
        let (name, progress) = ("training".into(), resources.progress);
        let history =
            Trial { settings: &settings, objective: &objective, recipe, work, name, progress }.run(&mut pupil)?;
        let values = pupil.learner.parts(hone_graph::Part::Value).collect::<Result<_>>()?;
        pupil.learner.blueprint.store(values, &mut model);
        for weight in self.quantized.graph.weights.iter().filter(|weight| weight.format.is_float()) {
            model.convert(&weight.name, weight.format);
        }
        Ok((model, history.losses))
    }
}
