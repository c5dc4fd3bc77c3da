//! Chooses a token from one row of logits, without sorting the vocabulary.

use hone_graph::{Draw, Sampling};
use hone_kernels::Kernels;

pub(crate) fn choose(kernels: &Kernels, logits: &[f32], draw: &Draw) -> Option<u32> {
    let Sampling { temperature, top_k, top_p, .. } = draw.sampling;
    let largest = kernels.finite_max(logits);
    if largest.is_nan() {
        return None;
    }
    if !temperature.recip().is_finite() || top_k == 1 {
        return logits.iter().position(|&logit| logit == largest).map(|token| token as u32);
    }
    let mut weights = vec![0.0; logits.len()];
    kernels.shifted_exp(logits, largest, temperature.recip(), &mut weights);
    let all = (0..).zip(weights.iter().copied());
    let limits_count = (1..logits.len()).contains(&top_k);
    if !limits_count && top_p >= 1.0 {
        return pick(all, draw.uniform() * sum(&weights));
    }

    let (mut kept, total) = if limits_count {
        let kept = likeliest(all, top_k);
        let total = kept.iter().map(|(_, weight)| f64::from(*weight)).sum();
        (kept, total)
    } else {
        // Tokens below this floor together hold less than 1 − top_p, so none of them can be kept.
        let total = sum(&weights);
        let floor = (f64::from(1.0 - top_p) * total / logits.len() as f64) as f32;
        (all.filter(|(_, weight)| *weight >= floor.min(1.0)).collect(), total)
    };
    kept.sort_unstable_by(likelier);
    let mut held = 0.0;
    let last = kept.iter().position(|(_, weight)| {
        held += f64::from(*weight);
        held >= f64::from(top_p) * total
    });
    kept.truncate(last.map_or(kept.len(), |last| last + 1));
    pick(kept.into_iter(), draw.uniform() * held)
}

fn likelier(a: &(u32, f32), b: &(u32, f32)) -> std::cmp::Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

/// The `count` likeliest, in one pass: most tokens fall below the floor that earlier ones set.
fn likeliest(tokens: impl Iterator<Item = (u32, f32)>, count: usize) -> Vec<(u32, f32)> {
    let (mut kept, mut floor) = (Vec::new(), 0.0);
    let cut = |kept: &mut Vec<(u32, f32)>| {
        let floor = kept.select_nth_unstable_by(count - 1, likelier).1.1;
        kept.truncate(count);
        floor
    };
    for token in tokens {
        if token.1 > floor {
            kept.push(token);
            if kept.len() >= 2 * count + 32 {
                floor = cut(&mut kept);
            }
        }
    }
    if kept.len() > count {
        cut(&mut kept);
    }
    kept
}

fn sum(weights: &[f32]) -> f64 {
    // Independent lanes let the additions overlap.
    let mut lanes = [0.0; 8];
    for chunk in weights.chunks(8) {
        lanes.iter_mut().zip(chunk).for_each(|(lane, weight)| *lane += f64::from(*weight));
    }
    lanes.iter().sum()
}

/// The token at which the running sum of weights passes `target`; the last possible one if rounding falls short.
fn pick(tokens: impl Iterator<Item = (u32, f32)>, mut target: f64) -> Option<u32> {
    let mut chosen = None;
    for (token, weight) in tokens.filter(|(_, weight)| *weight > 0.0) {
        chosen = Some(token);
        target -= f64::from(weight);
        if target < 0.0 {
            break;
        }
    }
    chosen
}
