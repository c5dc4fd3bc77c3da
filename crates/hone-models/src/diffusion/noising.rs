//! How a model was taught to take noise off, and what its scheduler's config says about doing so.

use serde_json::{Value as Json, json};

use crate::config::Config;
use crate::{Error, Result};

const MOST_TIMESTEPS: usize = 100_000;
/// Ways of sampling that hone does not have. None changes what the model has learnt.
const TASTES: [&str; 7] = [
    "use_karras_sigmas",
    "use_exponential_sigmas",
    "use_beta_sigmas",
    "use_lu_lambdas",
    "thresholding",
    "euler_at_final",
    "lambda_min_clipped",
];
const USUAL_WAYS: [(&str, &str); 4] = [
    ("algorithm_type", "dpmsolver++"),
    ("solver_type", "midpoint"),
    ("interpolation_type", "linear"),
    ("final_sigmas_type", "zero"),
];

/// What a model's output is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prediction {
    Noise,
    Velocity,
    Image,
}

impl Prediction {
    pub fn name(self) -> &'static str {
        ["noise", "velocity", "image"][self as usize]
    }
}

/// Which of the timesteps a few steps take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spacing {
    Leading,
    Even,
    Trailing,
}

#[derive(Clone)]
pub struct Noising {
    /// By timestep, the share of the variance that is the image's.
    pub signal: Vec<f64>,
    pub prediction: Prediction,
    /// `None` leaves it to the sampler.
    pub spacing: Option<Spacing>,
    /// Added to leading timesteps.
    pub offset: usize,
    /// What DDPM and DDIM keep their estimate of the image within.
    pub limit: Option<f32>,
    /// Whether DDIM ends without noise, and not at the first timestep.
    pub ends_clean: bool,
    pub has_large_variance: bool,
    /// The name of its scheduler in `diffusers`.
    pub class: String,
    pub(super) config: Json,
}

impl Noising {
    /// For a new model. With velocities and this spacing, every sampler works in few steps. Clipping would spoil
    /// guided DDIM.
    pub(super) fn usual_config() -> Json {
        json!({
            "_class_name": "DDPMScheduler", "num_train_timesteps": 1000, "beta_schedule": "squaredcos_cap_v2",
            "prediction_type": "v_prediction", "timestep_spacing": "trailing", "clip_sample": false,
        })
    }

    /// As Stable Diffusion's pipeline has it, latents are never clipped, and their timesteps are offset by one.
    pub(super) fn read(config: Config<'_>, is_latent: bool) -> Result<Self> {
        config.refuse(&["rescale_betas_zero_snr", "use_flow_sigmas", "sigma_data", "original_inference_steps"])?;
        config.one_of("timestep_type", &["discrete"])?;
        let class = config.text("_class_name")?.unwrap_or("DDPMScheduler");
        let unusual = USUAL_WAYS.iter().filter(|(key, usual)| config.one_of(key, &[usual]).is_err()).map(|own| &own.0);
        let order = config.get("solver_order").filter(|own| **own != 2).map(|_| &"solver_order");
        for key in TASTES.iter().filter(|key| config.is_set(key)).chain(unusual).chain(order) {
            tracing::warn!("{key} in {} has no effect, since hone's samplers have no such setting", config.file);
        }
        let count = config.count("num_train_timesteps")?.unwrap_or(1000) as usize;
        let ends = [("beta_start", 1e-4), ("beta_end", 0.02)]
            .map(|(key, usual)| config.positive(key).map(|own| own.map_or(usual, f64::from)));
        let [start, end] = ends;
        let (start, end, steps) = (start?, end?, 0..count.min(MOST_TIMESTEPS + 1));
        let between = |start: f64, end: f64, at: usize| start + (end - start) * at as f64 / (count - 1) as f64;
        let cosine =
            |at: usize| ((at as f64 / count as f64 + 0.008) / 1.008 * std::f64::consts::FRAC_PI_2).cos().powi(2);
        let betas: Vec<f64> = match (
            config.positives("trained_betas")?,
            config.one_of("beta_schedule", &["linear", "scaled_linear", "squaredcos_cap_v2"])?,
        ) {
            (Some(betas), _) => betas.into_iter().map(f64::from).collect(),
            (_, "linear") => steps.map(|at| between(start, end, at)).collect(),
            (_, "scaled_linear") => steps.map(|at| between(start.sqrt(), end.sqrt(), at).powi(2)).collect(),
            _ => steps.map(|at| (1.0 - cosine(at + 1) / cosine(at)).min(0.999)).collect(),
        };
        let mut kept = 1.0;
        let signal = Vec::from_iter(betas.iter().map(|beta| {
            kept *= 1.0 - beta;
            kept
        }));
        if signal.len() != count
            || !(2..=MOST_TIMESTEPS).contains(&count)
            || !signal.iter().all(|own| *own > 1e-30 && *own < 1.0)
        {
            return Err(Error::Invalid(format!(
                "the betas in {} are no schedule of 2 to {MOST_TIMESTEPS} timesteps",
                config.file
            )));
        }
        let spacing = match config.one_of("timestep_spacing", &["leading", "linspace", "trailing"])? {
            "leading" => Spacing::Leading,
            "linspace" => Spacing::Even,
            _ => Spacing::Trailing,
        };
        let is_clipped = !is_latent && config.flag("clip_sample")?.unwrap_or(true);
        Ok(Self {
            signal,
            prediction: match config.one_of("prediction_type", &["epsilon", "v_prediction", "sample"])? {
                "epsilon" => Prediction::Noise,
                "v_prediction" => Prediction::Velocity,
                _ => Prediction::Image,
            },
            spacing: config.get("timestep_spacing").map(|_| spacing),
            offset: if is_latent { 1 } else { config.whole("steps_offset")?.unwrap_or(0) as usize },
            limit: is_clipped.then_some(config.positive("clip_sample_range")?.unwrap_or(1.0)),
            ends_clean: config.flag("set_alpha_to_one")?.unwrap_or(true),
            has_large_variance: config.one_of("variance_type", &["fixed_small", "fixed_small_log", "fixed_large"])?
                == "fixed_large",
            class: class.to_owned(),
            config: config.json.clone(),
        })
    }
}
