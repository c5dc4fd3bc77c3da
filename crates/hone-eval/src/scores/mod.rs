//! From rows of numbers to figures with their uncertainty.

mod formula;
mod groups;
mod ranks;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

pub(crate) use self::formula::{Average, Formula, Measure, Sample};
pub(crate) use self::groups::{FOUR_FIFTHS, Grouping};
pub(crate) use self::ranks::{Curve, curve_points, descending};
use crate::data::Origin;

pub(crate) const DRAWS: usize = 1000;
/// Below this, a bootstrap's interval tends to be too narrow.
pub(crate) const FEW_ROWS: usize = 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Better {
    Higher,
    Lower,
    Neither,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Metric {
    pub name: String,
    pub formula: Formula,
    pub better: Better,
    /// Whatever else decides what it means. Two figures are compared only if this is the same.
    pub basis: String,
}

impl Metric {
    pub(crate) fn new(name: &str, better: Better, formula: Formula) -> Self {
        Self { name: name.into(), formula, better, basis: String::new() }
    }

    pub(crate) fn higher(name: &str, formula: Formula) -> Self {
        Self::new(name, Better::Higher, formula)
    }

    pub(crate) fn on(self, basis: impl Into<String>) -> Self {
        Self { basis: basis.into(), ..self }
    }
}

/// One row's part in every metric.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Outcome {
    pub id: String,
    #[serde(flatten)]
    pub origin: Origin,
    pub values: Vec<f64>,
}

/// A figure is `None` where it is not defined, such as ROC-AUC with one class.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Scores {
    pub rows: usize,
    #[serde(flatten)]
    pub values: IndexMap<String, Option<f64>>,
    pub intervals: IndexMap<String, Option<[f64; 2]>>,
}

impl Scores {
    pub(crate) fn of(metrics: &[Metric], rows: &[&Outcome], seed: u64) -> Self {
        let sample = Sample::new(metrics, rows);
        let (values, drawn) = (sample.whole(), bootstrap(rows.len(), seed, |counts| sample.values(counts)));
        let mut scores = Self { rows: rows.len(), ..Self::default() };
        for (index, (metric, value)) in metrics.iter().zip(values).enumerate() {
            let interval = match metric.formula {
                Formula::Share(_) => value.map(|share| wilson(share, rows.len() as f64)),
                // A few rows that all agree are no certainty.
                _ => middle(drawn.iter().map(|draw| draw[index]))
                    .filter(|[low, high]| low < high || rows.len() >= FEW_ROWS),
            };
            scores.values.insert(metric.name.clone(), value);
            scores.intervals.insert(metric.name.clone(), interval);
        }
        scores
    }

    pub(crate) fn get(&self, name: &str) -> Option<f64> {
        *self.values.get(name)?
    }
}

/// Gives `measure` how often each row was drawn, with replacement, for each draw.
pub(crate) fn bootstrap<T>(rows: usize, seed: u64, measure: impl Fn(&[u32]) -> T) -> Vec<T> {
    let (mut rng, mut counts) = (fastrand::Rng::with_seed(seed), vec![0; rows]);
    let draw = |_| {
        counts.fill(0);
        (0..rows).for_each(|_| counts[rng.usize(..rows)] += 1);
        measure(&counts)
    };
    (0..DRAWS).map(draw).collect()
}

/// The middle 95% of the draws in which a figure is defined, if those are most.
pub(crate) fn middle(draws: impl Iterator<Item = Option<f64>>) -> Option<[f64; 2]> {
    let mut values: Vec<_> = draws.flatten().collect();
    values.sort_by(f64::total_cmp);
    let tail = values.len() / 40;
    (2 * values.len() > DRAWS).then(|| [values[tail], values[values.len() - 1 - tail]])
}

/// Unlike a bootstrap's, this interval stays honest when all rows or none are right.
fn wilson(share: f64, rows: f64) -> [f64; 2] {
    const Z: f64 = 1.959_963_984_540_054;
    let (centre, scale) = (share + Z * Z / (2.0 * rows), 1.0 + Z * Z / rows);
    let reach = Z * (share * (1.0 - share) / rows + (Z / (2.0 * rows)).powi(2)).sqrt();
    [((centre - reach) / scale).clamp(0.0, share), ((centre + reach) / scale).clamp(share, 1.0)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn intervals_cover_the_truth_about_as_often_as_they_claim() {
        let metrics = [Metric::higher("mean", Formula::Mean(0)), Metric::higher("share", Formula::Share(1))];
        let (mut rng, mut covered) = (fastrand::Rng::with_seed(1), [0; 2]);
        for seed in 0..200 {
            let row = |_| Outcome {
                id: String::new(),
                origin: Origin::default(),
                values: vec![rng.f64(), f64::from(rng.bool())],
            };
            let rows: Vec<_> = (0..60).map(row).collect();
            let scores = Scores::of(&metrics, &Vec::from_iter(&rows), seed);
            for (count, interval) in covered.iter_mut().zip(scores.intervals.values()) {
                *count += usize::from(interval.is_some_and(|[low, high]| (low..high).contains(&0.5)));
            }
        }
        assert!(covered.iter().all(|count| (180..198).contains(count)), "{covered:?}");
        assert!((wilson(1.0, 10.0)[0] - 0.722_467).abs() < 1e-6);
    }
}
