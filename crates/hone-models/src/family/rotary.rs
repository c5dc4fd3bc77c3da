//! From a config's rotary settings, as older and current `transformers` write them, to metadata.

use std::f32::consts::TAU;

use super::mapping::Mapping;
use crate::architecture::rotary::{
    DEFAULT_BASE, DIVISORS, LONG_DIVISORS, SHORT_DIVISORS, STILL, plain_frequencies, yarn_magnitude,
};
use crate::config::{Config, unsupported_option};
use crate::tensors::Tensor;
use crate::{Error, Result};

/// What differs between families.
#[derive(Clone, Copy)]
pub(super) struct Dialect {
    /// The key for the base, where it stands outside the rotary object.
    pub base_key: &'static str,
    /// Whether `partial_rotary_factor` is followed; elsewhere `transformers` ignores it or fails.
    pub may_be_partial: bool,
    /// Phi-3 once called LongRoPE `yarn` or `su`.
    pub has_old_names: bool,
}

impl Dialect {
    pub(super) const PLAIN: Self = Self { base_key: "rope_theta", may_be_partial: false, has_old_names: false };
}

fn kind(parameters: Config<'_>) -> Result<&str> {
    Ok(parameters.text("rope_type")?.or(parameters.text("type")?).unwrap_or("default"))
}

impl<'a> Mapping<'a> {
    /// The rotary object for one kind of layer.
    fn parameters(&self, layers: &str) -> Config<'a> {
        let object =
            self.config.part(if self.config.is_set("rope_scaling") { "rope_scaling" } else { "rope_parameters" });
        if object.get("full_attention").or(object.get("sliding_attention")).is_some() {
            object.part(layers)
        } else {
            object
        }
    }

    /// A setting that stands in the rotary object, or beside it.
    fn either(&self, parameters: Config<'_>, key: &str, outer_key: &str) -> Result<Option<f32>> {
        Ok(parameters
            .positive(key)?
            .or(self.config.part("rope_parameters").positive(key)?)
            .or(self.config.positive(outer_key)?))
    }

    /// For layers with a window, in families where those have a base of their own.
    pub(super) fn local_rotary(&mut self, base_key: &str) -> Result<()> {
        let parameters = self.config.part("rope_parameters").part("sliding_attention");
        if kind(parameters)? != "default"
            || parameters.positive("partial_rotary_factor")?.is_some_and(|part| part != 1.0)
        {
            return Err(unsupported_option("rope_parameters, with scaled or partial rotation in sliding layers,"));
        }
        self.set(
            "rope.freq_base_swa",
            parameters.positive("rope_theta")?.or(self.config.positive(base_key)?).unwrap_or(DEFAULT_BASE),
        );
        Ok(())
    }

    pub(super) fn rotary(&mut self, dialect: Dialect) -> Result<()> {
        self.rotary_of_heads(dialect, self.head_dim()?).map(drop)
    }

    /// Gives how many dimensions of a head are turned.
    pub(super) fn rotary_of_heads(&mut self, dialect: Dialect, head_dim: u32) -> Result<u32> {
        let parameters = self.parameters("full_attention");
        let base = self.either(parameters, "rope_theta", dialect.base_key)?.unwrap_or(DEFAULT_BASE);
        let share = self.either(parameters, "partial_rotary_factor", "partial_rotary_factor")?.unwrap_or(1.0);
        let (kind, turned) = (kind(parameters)?, (head_dim as f32 * share) as u32);
        if share > 1.0 || (share < 1.0 && !dialect.may_be_partial && kind != "proportional") || head_dim > 1 << 16 {
            return Err(unsupported_option(if share == 1.0 { "head_dim" } else { "partial_rotary_factor" }));
        }
        let dims = if kind == "proportional" { head_dim } else { turned };
        self.set("rope.freq_base", base);
        self.set("rope.dimension_count", dims);
        match kind {
            "default" => {}
            "linear" => {
                self.set("rope.scaling.type", "linear");
                self.set("rope.scaling.factor", parameters.required("factor", Config::positive)?);
            }
            "llama3" => self.llama3(parameters, base, dims)?,
            "proportional" => {
                let factor = parameters.positive("factor")?.unwrap_or(1.0);
                self.constant(
                    DIVISORS,
                    (0..dims / 2).map(|pair| if pair < turned / 2 { factor } else { STILL }).collect(),
                )?;
            }
            "longrope" => self.long_rope(parameters)?,
            "su" | "yarn" if dialect.has_old_names => self.long_rope(parameters)?,
            "yarn" => self.yarn(parameters)?,
            other => return Err(Error::Unsupported(format!("{other:?} rotary scaling"))),
        }
        Ok(dims)
    }

    pub(super) fn constant(&mut self, name: &str, values: Vec<f32>) -> Result<()> {
        self.constants.insert(name.into(), Tensor::constant(&values))
    }

    /// The context that it was first trained for, and how many times longer it has been made.
    fn stretch(&mut self, parameters: Config<'_>) -> Result<(f32, f32)> {
        let (key, context) = ("original_max_position_embeddings", self.count("max_position_embeddings")?);
        let trained = self.config.count(key)?.or(parameters.count(key)?).unwrap_or(context);
        self.set("rope.scaling.original_context_length", trained);
        Ok((trained as f32, parameters.positive("factor")?.unwrap_or(context as f32 / trained as f32)))
    }

    /// Slows the long waves by `factor`, leaves the short ones, and blends between.
    fn llama3(&mut self, parameters: Config<'_>, base: f32, dims: u32) -> Result<()> {
        let setting = |key| parameters.required(key, Config::positive);
        let (factor, low, high) = (setting("factor")?, setting("low_freq_factor")?, setting("high_freq_factor")?);
        let key = "original_max_position_embeddings";
        let trained_context = self.config.positive(key)?.map_or_else(|| setting(key), Ok)?;
        let divisors = plain_frequencies(base, dims as usize).map(|frequency| {
            let turns = trained_context * frequency / TAU;
            let kept = if turns >= high { 1.0 } else { ((turns - low) / (high - low)).max(0.0) };
            1.0 / ((1.0 - kept) / factor + kept)
        });
        self.constant(DIVISORS, divisors.collect())
    }

    fn yarn(&mut self, parameters: Config<'_>) -> Result<()> {
        let (trained, factor) = self.stretch(parameters)?;
        self.set("rope.scaling.type", "yarn");
        self.set("rope.scaling.factor", factor);
        // Model cards tell users to add YaRN to a config and to leave its length as it is.
        self.set("context_length", self.count("max_position_embeddings")?.max((trained * factor) as u32));
        let nonzero = |key| Ok::<_, Error>(parameters.number(key)?.filter(|&value| value != 0.0));
        let ratio = nonzero("mscale")?
            .zip(nonzero("mscale_all_dim")?)
            .map(|(a, b)| yarn_magnitude(factor, a) / yarn_magnitude(factor, b));
        if let Some(magnitude) = parameters.positive("attention_factor")?.or(ratio) {
            self.set("rope.scaling.attn_factor", magnitude / yarn_magnitude(factor, 1.0));
        }
        for (key, usual) in [("beta_fast", 32.0), ("beta_slow", 1.0)] {
            nonzero(key)?
                .filter(|&turns| turns != usual)
                .into_iter()
                .for_each(|turns| self.set(&format!("rope.scaling.yarn_{key}"), turns));
        }
        if parameters.flag("truncate")? == Some(false) {
            self.set("rope.scaling.yarn_truncate", false);
        }
        Ok(())
    }

    fn long_rope(&mut self, parameters: Config<'_>) -> Result<()> {
        parameters.refuse(&["short_mscale", "long_mscale"])?;
        let (trained, factor) = self.stretch(parameters)?;
        let usual = (1.0 + factor.max(1.0).ln() / trained.ln()).sqrt();
        self.set("rope.scaling.attn_factor", parameters.positive("attention_factor")?.unwrap_or(usual));
        self.constant(SHORT_DIVISORS, parameters.required("short_factor", Config::positives)?)?;
        self.constant(LONG_DIVISORS, parameters.required("long_factor", Config::positives)?)
    }
}
