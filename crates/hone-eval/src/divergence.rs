//! How far a changed model's predictions are from the original's, with one stage of each in memory at a time.

use std::sync::Arc;

use hone_engine::{Error, Layerwise, LoadOptions, Model, Result, Window};
use hone_graph::{Device, KvType, Stage};
use hone_io::Progress;
use hone_models::Checkpoint;

#[derive(Clone, Debug)]
pub struct Divergence {
    /// The mean over scored tokens of KL(original ‖ changed), in nats.
    pub kl: f64,
    /// Its standard error, taking each window as one independent sample; `None` with a single window.
    pub kl_standard_error: Option<f64>,
    pub original_perplexity: f64,
    pub changed_perplexity: f64,
    /// The share of scored tokens at which both models find the same token likeliest.
    pub top_token_agreement: f64,
    pub scored_tokens: usize,
    pub blocks: Vec<StageError>,
}

/// The error in a block's output, relative to that output's length, as a mean over tokens.
#[derive(Clone, Copy, Debug, Default)]
pub struct StageError {
    /// With the original's input: what this block alone adds.
    pub own: f64,
    /// With the changed model's input: everything so far.
    pub accumulated: f64,
}

/// Sums over the scored tokens of one window.
#[derive(Clone, Copy, Default)]
struct Totals {
    tokens: f64,
    kl: f64,
    original_surprise: f64,
    changed_surprise: f64,
    agreements: f64,
}

/// The models must have one vocabulary. Blocks are compared where theirs are alike. The original keeps its cache in f32, and the changed one runs as served.
pub fn compare(
    original: &Checkpoint,
    changed: &Checkpoint,
    windows: &[Window],
    device: &Arc<dyn Device>,
    progress: &dyn Progress,
) -> Result<Divergence> {
    let load = |checkpoint: &Checkpoint, stage, kv_type| {
        let options = LoadOptions { kv_type, ..LoadOptions::default() };
        Model::load_changed(checkpoint.graph.stage(stage), &checkpoint.tensors, device, options, |_| Ok(None))
    };
    let mut stages = original.graph.stages();
    progress.begin("Measuring the loss", (stages.len() * windows.len()) as u64);
    let (mut truth, mut ours) = (Layerwise::new(&original.graph, windows), Layerwise::new(&changed.graph, windows));
    let all_tokens = truth.tokens() as f64;
    let (mut blocks, mut totals) = (Vec::new(), Vec::new());
    let carried = |model: &Checkpoint| {
        let (graph, stages) = (&model.graph, model.graph.stages().into_iter().filter(|&stage| stage != Stage::Head));
        Vec::from_iter(stages.flat_map(|stage| graph.carried_after(stage)).map(|id| (id, graph.value(id))))
    };
    if carried(original) != carried(changed) {
        for (model, text, kv_type) in [(original, &mut truth, KvType::F32), (changed, &mut ours, KvType::default())] {
            for stage in model.graph.stages().into_iter().filter(|&stage| stage != Stage::Head) {
                let mut stage = load(model, stage, kv_type)?;
                text.windows().try_for_each(|window| text.advance(&mut stage, window).map(drop))?;
                progress.advance(windows.len() as u64 / 2);
            }
        }
        stages = vec![Stage::Head];
    }
    for stage in stages {
        let (mut exact, mut rough) = (load(original, stage, KvType::F32)?, load(changed, stage, KvType::default())?);
        let mut error = StageError::default();
        for (index, window) in windows.iter().enumerate() {
            if stage == Stage::Head {
                let expected = device.download(&truth.peek(&mut exact, index)?[0])?;
                totals.push(score(&expected, &device.download(&ours.peek(&mut rough, index)?[0])?, window.targets()));
            } else {
                let alone = device.download(&truth.peek(&mut rough, index)?[0])?;
                truth.advance(&mut exact, index)?;
                ours.advance(&mut rough, index)?;
                let (expected, so_far) = (device.download(truth.state(index))?, device.download(ours.state(index))?);
                let width = expected.len() / window.tokens.len();
                error.own += summed_relative_error(&expected, &alone, width) / all_tokens;
                error.accumulated += summed_relative_error(&expected, &so_far, width) / all_tokens;
            }
            progress.advance(1);
        }
        blocks.extend(matches!(stage, Stage::Block(_)).then_some(error));
    }
    progress.end();
    Some(summarize(&totals, blocks)).filter(|found| found.kl.is_finite()).ok_or(Error::NotFinite)
}

fn summed_relative_error(expected: &[f32], found: &[f32], width: usize) -> f64 {
    let row_error = |(expected, found): (&[f32], &[f32])| {
        let squares = |(error, length): (f32, f32), (a, b): (&f32, &f32)| (error + (a - b) * (a - b), length + a * a);
        let (error, length) = expected.iter().zip(found).fold((0.0, f32::MIN_POSITIVE), squares);
        f64::from(error / length).sqrt()
    };
    expected.chunks_exact(width).zip(found.chunks_exact(width)).map(row_error).sum()
}

/// The likeliest token, and what to subtract from a logit to get its log-probability.
fn normalize(logits: &[f32]) -> (usize, f64) {
    let top = (0..logits.len()).fold(0, |top, token| if logits[token] > logits[top] { token } else { top });
    let total: f64 = logits.iter().map(|logit| f64::from((logit - logits[top]).exp())).sum();
    (top, f64::from(logits[top]) + total.ln())
}

fn score(original: &[f32], changed: &[f32], targets: &[u32]) -> Totals {
    let vocabulary = original.len() / targets.len();
    let mut totals = Totals::default();
    for ((p, q), &target) in original.chunks_exact(vocabulary).zip(changed.chunks_exact(vocabulary)).zip(targets) {
        let ((p_top, p_shift), (q_top, q_shift)) = (normalize(p), normalize(q));
        let term = |(&p, &q): (&f32, &f32)| {
            let (log_p, log_q) = (f64::from(p) - p_shift, f64::from(q) - q_shift);
            f64::from((log_p as f32).exp()) * (log_p - log_q)
        };
        totals.tokens += 1.0;
        totals.kl += p.iter().zip(q).map(term).sum::<f64>();
        totals.original_surprise += p_shift - f64::from(p[target as usize]);
        totals.changed_surprise += q_shift - f64::from(q[target as usize]);
        totals.agreements += f64::from(p_top == q_top);
    }
    totals
}

/// For each token: its KL, its surprise to the original and to the changed model, and whether their likeliest agree.
pub(crate) fn of_token(original: &[f32], changed: &[f32], target: u32) -> [f32; 4] {
    let Totals { kl, original_surprise, changed_surprise, agreements, .. } = score(original, changed, &[target]);
    [kl.max(0.0), original_surprise, changed_surprise, agreements].map(|value| value as f32)
}

fn summarize(windows: &[Totals], blocks: Vec<StageError>) -> Divergence {
    let tokens: f64 = windows.iter().map(|window| window.tokens).sum();
    let mean = |field: fn(&Totals) -> f64| windows.iter().map(field).sum::<f64>() / tokens;
    let (kl, count) = (mean(|window| window.kl), windows.len() as f64);
    // Tokens of one window are not independent, so the spread is taken between windows, weighted by their length.
    let squares: f64 = windows.iter().map(|window| (window.kl - kl * window.tokens).powi(2)).sum();
    Divergence {
        kl,
        kl_standard_error: (windows.len() > 1).then(|| (squares * count / (count - 1.0)).sqrt() / tokens),
        original_perplexity: mean(|window| window.original_surprise).exp(),
        changed_perplexity: mean(|window| window.changed_surprise).exp(),
        top_token_agreement: mean(|window| window.agreements),
        scored_tokens: tokens as usize,
        blocks,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_match_a_case_worked_out_by_formula() {
        let logits = |p: [f32; 2], shift: f32| p.map(|p| p.ln() + shift);
        let differing = score(&logits([0.8, 0.2], 3.0), &logits([0.4, 0.6], -7.0), &[0]);
        let equal = score(&logits([0.5, 0.5], 0.0), &logits([0.5, 0.5], 1.0), &[1]);
        let found = summarize(&[differing, equal], Vec::new());
        let kl = 0.8 * 2f64.ln() + 0.2 * (1.0f64 / 3.0).ln();
        // Two samples, kl and 0, have the mean kl / 2 and the same standard error.
        for (found, expected) in [
            (found.kl, kl / 2.0),
            (found.kl_standard_error.unwrap(), kl / 2.0),
            (found.original_perplexity, (0.8f64 * 0.5).sqrt().recip()),
            (found.changed_perplexity, (0.4f64 * 0.5).sqrt().recip()),
            (found.top_token_agreement, 0.5),
        ] {
            assert!((found - expected).abs() < 1e-5, "{found} is not {expected}");
        }
    }
}
