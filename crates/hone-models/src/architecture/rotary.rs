//! From metadata to rotary frequencies.

use std::f64::consts::TAU;
use std::sync::Arc;

use hone_graph::{Pairing, Rotary, Shape};

use super::Keys;
use crate::{Error, Result, Tensors};

/// GGUF's tensors of one divisor for each frequency: for any length, and for short and long sequences.
pub(crate) const DIVISORS: &str = "rope_freqs.weight";
pub(crate) const SHORT_DIVISORS: &str = "rope_factors_short.weight";
pub(crate) const LONG_DIVISORS: &str = "rope_factors_long.weight";
pub(crate) const CONSTANTS: [&str; 3] = [DIVISORS, SHORT_DIVISORS, LONG_DIVISORS];
/// The divisor of a pair that does not turn.
pub(crate) const STILL: f32 = 1e30;
pub(crate) const DEFAULT_BASE: f32 = 10_000.0;

pub(crate) fn plain_frequencies(base: f32, dims: usize) -> impl Iterator<Item = f32> {
    (0..dims).step_by(2).map(move |index| 1.0 / base.powf(index as f32 / dims as f32))
}

pub(crate) fn yarn_magnitude(factor: f32, weight: f32) -> f32 {
    0.1 * weight * factor.max(1.0).ln() + 1.0
}

/// A local layer has its own base, and no scaling.
pub(super) fn read(
    keys: &Keys<'_>,
    tensors: &Tensors,
    head_dim: usize,
    pairing: Pairing,
    is_local: bool,
) -> Result<Rotary> {
    let [dims_key, base_key] =
        ["rope.dimension_count", "rope.freq_base"].map(|key| format!("{key}{}", if is_local { "_swa" } else { "" }));
    let (dims, base) = (keys.size(&dims_key)?.unwrap_or(head_dim), keys.number(&base_key)?.unwrap_or(DEFAULT_BASE));
    if dims > head_dim || !dims.is_multiple_of(2) {
        return Err(keys.invalid(&dims_key, "must be even, and no more than the head size"));
    }
    let mut frequencies: Vec<_> = plain_frequencies(base, dims).collect();
    if is_local {
        return Ok(Rotary { head_dim, pairing, frequencies: checked(frequencies)?, beyond: None, magnitude: 1.0 });
    }
    let factor = keys.positive("rope.scaling.factor")?.or(keys.positive("rope.scale_linear")?).unwrap_or(1.0);
    let mut magnitude = keys.positive("rope.scaling.attn_factor")?.unwrap_or(1.0);
    match keys.text("rope.scaling.type")?.unwrap_or("linear") {
        "none" | "longrope" => {}
        "linear" => frequencies.iter_mut().for_each(|frequency| *frequency /= factor),
        "yarn" => {
            slow_long_waves(keys, base, factor, &mut frequencies)?;
            magnitude *= keys.positive("rope.scaling.yarn_attn_factor")?.unwrap_or(yarn_magnitude(factor, 1.0));
        }
        other => return Err(Error::Unsupported(format!("{other:?} rotary scaling"))),
    }
    let divided = |name: &str| {
        let (info, mut divided) = (tensors.shaped(name, Shape::Vector(frequencies.len()))?, frequencies.clone());
        let divisors = if tensors.is_readable(name) { info.format.decode(&tensors.read(name)?) } else { Vec::new() };
        divided
            .iter_mut()
            .zip(divisors)
            .for_each(|(frequency, by)| *frequency = if by >= STILL { 0.0 } else { *frequency / by });
        checked(divided)
    };
    let (frequencies, beyond) = if tensors.contains(SHORT_DIVISORS) || tensors.contains(LONG_DIVISORS) {
        (divided(SHORT_DIVISORS)?, Some((keys.count("rope.scaling.original_context_length")?, divided(LONG_DIVISORS)?)))
    } else if tensors.contains(DIVISORS) {
        (divided(DIVISORS)?, None)
    } else {
        (checked(frequencies)?, None)
    };
    Ok(Rotary { head_dim, pairing, frequencies, beyond, magnitude })
}

fn checked(frequencies: Vec<f32>) -> Result<Arc<[f32]>> {
    match frequencies.iter().all(|frequency| frequency.is_finite() && *frequency >= 0.0) {
        true => Ok(frequencies.into()),
        false => Err(Error::Invalid("its rotary base and scaling must be positive".into())),
    }
}

/// YaRN slows by `factor` the waves that turned seldom in training, leaves the quick ones, and blends between.
fn slow_long_waves(keys: &Keys<'_>, base: f32, factor: f32, frequencies: &mut [f32]) -> Result<()> {
    let trained =
        keys.whole("rope.scaling.original_context_length")?.or(keys.whole("context_length")?).unwrap_or(1) as f64;
    let pairs = frequencies.len() as f64;
    let pair_with = |key: &str, turns: f32| {
        let turns = f64::from(keys.positive(key)?.unwrap_or(turns));
        Ok::<_, Error>(pairs * (trained / (turns * TAU)).ln() / f64::from(base).ln())
    };
    let (mut first, mut last) =
        (pair_with("rope.scaling.yarn_beta_fast", 32.0)?, pair_with("rope.scaling.yarn_beta_slow", 1.0)?);
    if keys.flag("rope.scaling.yarn_truncate")?.unwrap_or(true) {
        (first, last) = (first.floor(), last.ceil());
    }
    (first, last) = (first.max(0.0), last.min(2.0 * pairs - 1.0));
    for (pair, frequency) in frequencies.iter_mut().enumerate() {
        let slowed = ((pair as f64 - first) / if first == last { 0.001 } else { last - first }).clamp(0.0, 1.0) as f32;
        *frequency = *frequency / factor * slowed + *frequency * (1.0 - slowed);
    }
    Ok(())
}
