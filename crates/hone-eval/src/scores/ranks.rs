//! Figures that depend on the order of scores. Equal scores share a threshold and a rank.

use serde::{Deserialize, Serialize};

/// Rows with their scores, from the largest down.
type Order = [(usize, f64)];

pub(crate) fn descending(scores: impl Iterator<Item = f64>) -> Vec<(usize, f64)> {
    let mut order: Vec<_> = scores.enumerate().collect();
    order.sort_by(|a, b| b.1.total_cmp(&a.1));
    order
}

/// The positive and the negative rows at or above each threshold.
fn thresholds(order: &Order, counts: &[u32], is_positive: impl Fn(usize) -> bool) -> impl Iterator<Item = [f64; 2]> {
    order.chunk_by(|a, b| a.1 == b.1).scan([0.0; 2], move |seen, tied| {
        tied.iter().for_each(|&(row, _)| seen[usize::from(!is_positive(row))] += f64::from(counts[row]));
        Some(*seen)
    })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Curve {
    Roc,
    /// Its area is taken in steps, as average precision, since straight lines between its points flatter it.
    PrecisionRecall,
}

impl Curve {
    pub(super) fn area(self, order: &Order, counts: &[u32], is_positive: impl Fn(usize) -> bool) -> f64 {
        let (mut area, mut before) = (0.0, [0.0; 2]);
        for [hits, false_alarms] in thresholds(order, counts, is_positive) {
            area += match self {
                Self::Roc => (false_alarms - before[1]) * (hits + before[0]) / 2.0,
                Self::PrecisionRecall => (hits - before[0]) * hits / (hits + false_alarms).max(1.0),
            };
            before = [hits, false_alarms];
        }
        area / before[0] / if self == Self::Roc { before[1] } else { 1.0 }
    }
}

/// Enough points to draw it, for scores with whether their rows are positive.
pub(crate) fn curve_points(curve: Curve, rows: &[(f64, bool)]) -> Vec<(f64, f64)> {
    let (order, counts) = (descending(rows.iter().map(|row| row.0)), vec![1; rows.len()]);
    let all: Vec<_> = thresholds(&order, &counts, |row| rows[row].1).collect();
    let [positives, negatives] = all.last().copied().unwrap_or_default();
    let point = |&[hits, false_alarms]: &[f64; 2]| match curve {
        Curve::Roc => (false_alarms / negatives, hits / positives),
        Curve::PrecisionRecall => (hits / positives, hits / (hits + false_alarms)),
    };
    let chosen = all.iter().step_by(all.len().div_ceil(400).max(1)).chain(all.last()).map(point);
    (curve == Curve::Roc).then_some((0.0, 0.0)).into_iter().chain(chosen).collect()
}

pub(super) fn spearman(orders: [&Order; 2], counts: &[u32]) -> f64 {
    let total: f64 = counts.iter().map(|&count| f64::from(count)).sum();
    let [a, b] = orders.map(|order| {
        let (mut centred, mut above) = (vec![0.0; counts.len()], 0.0);
        for tied in order.chunk_by(|a, b| a.1 == b.1) {
            let size: f64 = tied.iter().map(|&(row, _)| f64::from(counts[row])).sum();
            tied.iter().for_each(|&(row, _)| centred[row] = above + (size - total) / 2.0);
            above += size;
        }
        centred
    });
    let product = |a: &[f64], b: &[f64]| {
        a.iter().zip(b).zip(counts).map(|((a, b), &count)| a * b * f64::from(count)).sum::<f64>()
    };
    product(&a, &b) / (product(&a, &a) * product(&b, &b)).sqrt()
}
