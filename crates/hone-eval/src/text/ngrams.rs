//! Metrics that count shared runs of words or characters. BLEU and chrF are figures of counts summed over all rows.

use std::cmp::Ordering;

use super::words::is_blank;

const BLEU_ORDERS: usize = 4;
const CHRF_ORDERS: usize = 6;
const CHRF_BETA_SQUARED: f64 = 4.0;
/// The prediction's length and the closest reference's; then the matched runs and all runs of each order.
pub(crate) const BLEU_COLUMNS: usize = 2 + 2 * BLEU_ORDERS;
/// For each order: the prediction's runs, the reference's, and those that match.
pub(crate) const CHRF_COLUMNS: usize = 3 * CHRF_ORDERS;

/// Each run as one number, sorted. Six characters of 21 bits fit.
fn runs(items: &[u32], order: usize) -> Vec<u128> {
    let mut runs: Vec<_> =
        items.windows(order).map(|run| run.iter().fold(0, |key, &item| key << 21 | u128::from(item))).collect();
    runs.sort_unstable();
    runs
}

/// Marks those of `ours` that have a partner, starting with the first of equal ones, and counts them.
fn pair_off(ours: &[u128], theirs: &[u128], mut mark: impl FnMut(usize)) -> f64 {
    let (mut a, mut b, mut pairs) = (0, 0, 0.0);
    while a < ours.len() && b < theirs.len() {
        match ours[a].cmp(&theirs[b]) {
            Ordering::Less => a += 1,
            Ordering::Greater => b += 1,
            Ordering::Equal => {
                mark(a);
                (a, b, pairs) = (a + 1, b + 1, pairs + 1.0);
            }
        }
    }
    pairs
}

/// The F-measure of shared runs.
pub(super) fn overlap(a: &[u32], b: &[u32], order: usize) -> f64 {
    let (a, b) = (runs(a, order), runs(b, order));
    2.0 * pair_off(&a, &b, drop) / (a.len() + b.len()).max(1) as f64
}

/// For a prediction, and then its references.
pub(super) fn bleu_counts(texts: &[Vec<u32>]) -> Vec<f64> {
    let (ours, references) = (&texts[0], &texts[1..]);
    let closest = references.iter().map(Vec::len).min_by_key(|&len| (len.abs_diff(ours.len()), len));
    let mut counts = vec![ours.len() as f64, closest.unwrap_or(0) as f64];
    for order in 1..=BLEU_ORDERS {
        let ours = runs(ours, order);
        let mut is_matched = vec![false; ours.len()];
        for reference in references {
            pair_off(&ours, &runs(reference, order), |run| is_matched[run] = true);
        }
        counts.extend([is_matched.iter().filter(|&&is| is).count() as f64, ours.len() as f64]);
    }
    counts
}

pub(crate) fn bleu(counts: &[f64]) -> f64 {
    let (mut smoothing, mut log_sum) = (1.0, 0.0);
    for &[matched, all] in counts[2..BLEU_COLUMNS].as_chunks().0 {
        if all == 0.0 || counts[2] == 0.0 {
            return 0.0;
        }
        smoothing /= if matched == 0.0 { 2.0 } else { 1.0 };
        log_sum += (if matched == 0.0 { smoothing } else { matched } / all).ln();
    }
    100.0 * ((1.0 - counts[1] / counts[0]).min(0.0) + log_sum / BLEU_ORDERS as f64).exp()
}

/// With the best reference.
pub(super) fn chrf_counts(prediction: &str, references: &[String]) -> Vec<f64> {
    let all_runs = |text: &str| {
        let characters: Vec<_> = text.chars().filter(|&character| !is_blank(character)).map(u32::from).collect();
        (1..=CHRF_ORDERS).map(move |order| runs(&characters, order))
    };
    let ours: Vec<_> = all_runs(prediction).collect();
    let counts = |reference: &String| {
        let order = |(ours, theirs): (&Vec<_>, Vec<_>)| {
            [
                if theirs.is_empty() { 0.0 } else { ours.len() as f64 },
                theirs.len() as f64,
                pair_off(ours, &theirs, drop),
            ]
        };
        ours.iter().zip(all_runs(reference)).flat_map(order).collect::<Vec<_>>()
    };
    references.iter().rev().map(counts).max_by(|a, b| chrf(a).total_cmp(&chrf(b))).expect("there is a reference")
}

pub(crate) fn chrf(counts: &[f64]) -> f64 {
    let orders = || counts[..CHRF_COLUMNS].as_chunks::<3>().0.iter().filter(|[ours, theirs, _]| ours * theirs > 0.0);
    let [precision, recall] =
        [0, 1].map(|side| orders().map(|order| order[2] / order[side]).sum::<f64>() / orders().count() as f64);
    if precision > 0.0 {
        100.0 * ((1.0 + CHRF_BETA_SQUARED) * precision * recall / (CHRF_BETA_SQUARED * precision + recall))
    } else {
        0.0
    }
}
