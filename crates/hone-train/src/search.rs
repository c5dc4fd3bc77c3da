//! Random search over the settings that the user has left open.

use crate::recipe::Recipe;
use crate::{Error, Result, Settings};

/// Rates are drawn evenly by their logarithm, up to this factor from the usual one.
const RATE_SPAN: f32 = 8.0;
const RANKS: [usize; 5] = [4, 8, 16, 32, 64];
const WEIGHT_DECAYS: [f32; 3] = [0.0, 0.01, 0.1];
const WARMUP_PERCENTS: [usize; 3] = [0, 5, 15];

/// The usual recipe comes first, so that a search is never worse than none.
pub(crate) fn recipes(usual: Recipe, settings: &Settings, steps: usize) -> Result<Vec<Recipe>> {
    let (schedule, mut rng) = (&settings.schedule, fastrand::Rng::with_seed(settings.seed));
    let mut draw = || Recipe {
        learning_rate: schedule.learning_rate.unwrap_or(usual.learning_rate * RATE_SPAN.powf(2.0 * rng.f32() - 1.0)),
        warmup_steps: schedule
            .warmup_steps
            .unwrap_or(steps * WARMUP_PERCENTS[rng.usize(..WARMUP_PERCENTS.len())] / 100),
        weight_decay: schedule.weight_decay.unwrap_or(WEIGHT_DECAYS[rng.usize(..WEIGHT_DECAYS.len())]),
        rank: usual.rank.map(|_| settings.weights.rank.unwrap_or(RANKS[rng.usize(..RANKS.len())])),
        ..usual
    };
    let (mut recipes, wanted) = (vec![usual], settings.sweep.unwrap_or(1));
    for recipe in (0..100 * wanted).map(|_| draw()) {
        if recipes.len() < wanted && !recipes.contains(&recipe) {
            recipes.push(recipe);
        }
    }
    match recipes.len() {
        1 if wanted > 1 => Err(Error::Usage(
            "--sweep has nothing to vary; leave out some of --learning-rate, --rank, --warmup-steps and --weight-decay"
                .into(),
        )),
        _ => Ok(recipes),
    }
}
