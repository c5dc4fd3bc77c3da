//! Chooses and ranks tokens from one row of logits, without sorting the vocabulary.

use std::borrow::Cow;

use hone_graph::{Draw, Logprobs, Query, Sampling, Steering};
use hone_kernels::Kernels;

pub(crate) fn choose(kernels: &Kernels, logits: &[f32], draw: &Draw) -> Option<u32> {
    let Sampling { temperature, top_k, top_p, min_p, .. } = draw.sampling;
    let (mut logits, mut largest) = (Cow::from(logits), kernels.finite_max(logits));
    if largest.is_nan() {
        return None;
    }
    if draw.steering != Steering::default() {
        steer(logits.to_mut(), &draw.steering);
        largest = logits.iter().fold(f32::MIN, |largest, &logit| largest.max(logit));
    }
    if !temperature.recip().is_finite() || top_k == 1 {
        return logits.iter().position(|&logit| logit == largest).map(|token| token as u32);
    }
    let mut weights = vec![0.0; logits.len()];
    kernels.shifted_exp(&logits, largest, temperature.recip(), &mut weights);
    let limits_count = (1..logits.len()).contains(&top_k);
    if !limits_count && top_p >= 1.0 {
        if min_p > 0.0 {
            weights.iter_mut().for_each(|weight| *weight = if *weight < min_p { 0.0 } else { *weight });
        }
        return pick((0..).zip(weights.iter().copied()), draw.uniform() * sum(&weights));
    }
    let all = (0..).zip(weights.iter().copied());

    let (mut kept, total) = if limits_count {
        let kept = likeliest(all, top_k, 0.0);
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
    kept.retain(|(_, weight)| *weight >= min_p);
    let total: f64 = kept.iter().map(|(_, weight)| f64::from(*weight)).sum();
    pick(kept.into_iter(), draw.uniform() * total)
}

pub(crate) fn logprobs(kernels: &Kernels, logits: &[f32], query: &Query) -> Option<Logprobs> {
    let (largest, mut scores) = (kernels.finite_max(logits), vec![0.0; logits.len()]);
    if largest.is_nan() {
        return None;
    }
    kernels.shifted_exp(logits, largest, 1.0, &mut scores);
    let log_total = sum(&scores).ln() as f32;
    scores.iter_mut().zip(logits).for_each(|(score, logit)| *score = (logit - largest) - log_total);
    steer(&mut scores, &query.steering);
    let mut top = match query.top {
        0 => Vec::new(),
        count => likeliest((0..).zip(scores.iter().copied()), count, f32::NEG_INFINITY),
    };
    top.sort_unstable_by(likelier);
    let logprob = scores[query.token as usize];
    Some(Logprobs { token: query.token, logprob, rank: 1 + scores.iter().filter(|&&s| s > logprob).count(), top })
}

fn steer(scores: &mut [f32], steering: &Steering) {
    for nudge in &steering.nudges {
        scores[nudge.token as usize] = nudge.apply(scores[nudge.token as usize]);
    }
    for (scores, bits) in scores.chunks_mut(32).zip(steering.allowed.iter().flatten()) {
        for (bit, score) in scores.iter_mut().enumerate() {
            *score = if bits >> bit & 1 == 0 { f32::NEG_INFINITY } else { *score };
        }
    }
}

fn likelier(a: &(u32, f32), b: &(u32, f32)) -> std::cmp::Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

/// The `count` likeliest above `floor`, in one pass: most tokens fall below the floor that earlier ones raise.
fn likeliest(tokens: impl Iterator<Item = (u32, f32)>, count: usize, mut floor: f32) -> Vec<(u32, f32)> {
    let mut kept = Vec::new();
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
