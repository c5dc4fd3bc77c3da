//! Rotary settings: from a config to metadata, and from metadata to frequencies.

use std::f32::consts::TAU;

use hone_graph::{Format, Rotary, Shape};

use super::Config;
use crate::gguf::Metadata;
use crate::tensors::{Location, Tensor};
use crate::{Error, Result, Tensors};

/// GGUF's tensor of one divisor for each frequency, which is how it expresses Llama 3's scaling.
pub(super) const DIVISORS: &str = "rope_freqs.weight";
const DEFAULT_BASE: f32 = 10_000.0;

/// The rotary object of a config, its kind and the base, as current and older `transformers` write them.
fn parameters<'a>(config: &Config<'a>) -> Result<(Config<'a>, &'a str, f32)> {
    let object = config.get("rope_scaling").or(config.get("rope_parameters"));
    let parameters = Config(object.unwrap_or(&serde_json::Value::Null));
    let kind = parameters.text("rope_type")?.or(parameters.text("type")?).unwrap_or("default");
    let base = parameters.positive("rope_theta")?.or(config.positive("rope_theta")?).unwrap_or(DEFAULT_BASE);
    for holder in [config, &parameters] {
        if holder.positive("partial_rotary_factor")?.is_some_and(|factor| factor != 1.0) {
            return Err(Error::Unsupported("the config option partial_rotary_factor".into()));
        }
    }
    Ok((parameters, kind, base))
}

pub(super) fn map_config(config: &Config<'_>, architecture: &str, metadata: &mut Metadata) -> Result<()> {
    let (parameters, kind, base) = parameters(config)?;
    metadata.set(&format!("{architecture}.rope.freq_base"), base);
    match kind {
        "default" | "llama3" => {}
        "linear" => {
            metadata.set(&format!("{architecture}.rope.scaling.type"), "linear");
            let factor = parameters.required("factor", Config::positive)?;
            metadata.set(&format!("{architecture}.rope.scaling.factor"), factor);
        }
        other => return Err(Error::Unsupported(format!("{other:?} rotary scaling"))),
    }
    Ok(())
}

/// Llama 3 slows the long waves by `factor`, leaves the short ones, and blends between.
pub(super) fn add_divisors(config: &Config<'_>, head_dim: usize, tensors: &mut Tensors) -> Result<()> {
    let (parameters, "llama3", base) = parameters(config)? else { return Ok(()) };
    let setting = |key| parameters.required(key, Config::positive);
    let (factor, low, high) = (setting("factor")?, setting("low_freq_factor")?, setting("high_freq_factor")?);
    let trained_context = setting("original_max_position_embeddings")?;
    let divisors = plain_frequencies(base, head_dim).map(|frequency| {
        let turns = trained_context * frequency / TAU;
        let kept = if turns >= high { 1.0 } else { ((turns - low) / (high - low)).max(0.0) };
        1.0 / ((1.0 - kept) / factor + kept)
    });
    let bytes = divisors.flat_map(f32::to_le_bytes).collect();
    tensors.insert(DIVISORS.into(), Tensor::new(Format::F32, vec![head_dim / 2], Location::Memory(bytes)))
}

fn plain_frequencies(base: f32, head_dim: usize) -> impl Iterator<Item = f32> {
    (0..head_dim).step_by(2).map(move |index| 1.0 / base.powf(index as f32 / head_dim as f32))
}

/// The frequencies that the metadata gives, before any divisors.
pub(super) fn frequencies(metadata: &Metadata, architecture: &str, head_dim: usize) -> Result<Vec<f32>> {
    let key = |name: &str| format!("{architecture}.rope.{name}");
    if metadata.whole(&key("dimension_count"))?.is_some_and(|dims| dims as usize != head_dim) {
        return Err(Error::Unsupported(format!("a {} other than the head size", key("dimension_count"))));
    }
    let factor = match metadata.text(&key("scaling.type"))?.unwrap_or("linear") {
        "none" => None,
        "linear" => metadata.number(&key("scaling.factor"))?.or(metadata.number(&key("scale_linear"))?),
        other => return Err(Error::Unsupported(format!("{other:?} rotary scaling"))),
    };
    let factor = factor.filter(|&factor| factor != 0.0).unwrap_or(1.0) as f32;
    let base = metadata.number(&key("freq_base"))?.map_or(DEFAULT_BASE, |base| base as f32);
    Ok(plain_frequencies(base, head_dim).map(|frequency| frequency / factor).collect())
}

pub(super) fn with_divisors(frequencies: &[f32], tensors: &Tensors) -> Result<Rotary> {
    let mut frequencies = frequencies.to_vec();
    if tensors.contains(DIVISORS) {
        let divisors =
            tensors.shaped(DIVISORS, Shape::Vector(frequencies.len()))?.format.decode(&tensors.read(DIVISORS)?);
        frequencies.iter_mut().zip(divisors).for_each(|(frequency, divisor)| *frequency /= divisor);
    }
    if !frequencies.iter().all(|frequency| frequency.is_finite() && *frequency > 0.0) {
        return Err(Error::Invalid("its rotary base and scaling must be positive".into()));
    }
    Ok(Rotary { frequencies: frequencies.into() })
}
