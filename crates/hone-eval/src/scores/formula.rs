//! How a figure follows from rows of numbers, in any resample of them. Reports store this, so that two can be compared.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::ranks::{self, Curve};
use super::{Metric, Outcome};
use crate::text::ngrams;

/// Numbers are columns, unless they are said to be classes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Formula {
    Mean(usize),
    /// The mean of zeros and ones.
    Share(usize),
    /// Of two sums.
    Ratio(usize, usize),
    ExpOfRatio(usize, usize),
    /// From their first column on.
    Bleu(usize),
    Chrf(usize),
    /// The weighted mean of each section's mean.
    Weighted {
        value: usize,
        section: usize,
        weights: Vec<f64>,
    },
    Classes {
        truth: usize,
        predicted: usize,
        measure: Measure,
        average: Average,
    },
    /// The mean over classes, each with the column of its score, against the rest.
    Area {
        truth: usize,
        curve: Curve,
        scores: Vec<(usize, usize)>,
    },
    Spearman(usize, usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Measure {
    Precision,
    Recall,
    F1,
    /// Cohen's, which has no average.
    Kappa,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Average {
    /// This class alone.
    Class(usize),
    Macro,
    Weighted,
}

impl Formula {
    pub(crate) fn columns(&self) -> Vec<usize> {
        let from = |first: usize, count: usize| (0..count).map(|offset| first.saturating_add(offset)).collect();
        match *self {
            Self::Mean(a) | Self::Share(a) => vec![a],
            Self::Bleu(first) => from(first, ngrams::BLEU_COLUMNS),
            Self::Chrf(first) => from(first, ngrams::CHRF_COLUMNS),
            Self::Ratio(a, b)
            | Self::ExpOfRatio(a, b)
            | Self::Spearman(a, b)
            | Self::Weighted { value: a, section: b, .. }
            | Self::Classes { truth: a, predicted: b, .. } => vec![a, b],
            Self::Area { truth, .. } => [vec![truth], self.ranked_columns()].concat(),
        }
    }

    pub(crate) fn last_column(&self) -> usize {
        self.columns().into_iter().max().unwrap_or(0)
    }

    fn ranked_columns(&self) -> Vec<usize> {
        match self {
            Self::Area { scores, .. } => scores.iter().map(|&(_, column)| column).collect(),
            &Self::Spearman(a, b) => vec![a, b],
            _ => Vec::new(),
        }
    }
}

/// Of one class: its true rows, its predicted rows, and those that are both.
type Tally = [f64; 3];

/// Rows, ready to be measured under any counts.
pub(crate) struct Sample<'a> {
    metrics: &'a [Metric],
    width: usize,
    values: Vec<f64>,
    /// For some columns, the rows from the largest value down.
    orders: HashMap<usize, Vec<(usize, f64)>>,
    /// Columns of classes that are read in those orders, small enough to stay in cache.
    classes: HashMap<usize, Vec<u16>>,
}

impl<'a> Sample<'a> {
    pub(crate) fn new(metrics: &'a [Metric], rows: &[&Outcome]) -> Self {
        let width = metrics.iter().map(|metric| metric.formula.last_column() + 1).max().unwrap_or(1);
        let ranked = metrics.iter().flat_map(|metric| metric.formula.ranked_columns());
        let orders =
            ranked.map(|column| (column, ranks::descending(rows.iter().map(|row| row.values[column])))).collect();
        let truths = metrics
            .iter()
            .filter_map(|metric| if let Formula::Area { truth, .. } = metric.formula { Some(truth) } else { None });
        let classes =
            truths.map(|column| (column, rows.iter().map(|row| row.values[column] as u16).collect())).collect();
        Self {
            metrics,
            width,
            classes,
            values: rows.iter().flat_map(|row| &row.values[..width]).copied().collect(),
            orders,
        }
    }

    pub(crate) fn whole(&self) -> Vec<Option<f64>> {
        self.values(&vec![1; self.values.len() / self.width])
    }

    /// Each metric, with each row counted so often.
    pub(crate) fn values(&self, counts: &[u32]) -> Vec<Option<f64>> {
        let rows = || self.values.chunks_exact(self.width).zip(counts.iter().map(|&count| f64::from(count)));
        let (mut sums, mut total, mut tallies) = (vec![0.0; self.width], 0.0, HashMap::new());
        for (row, count) in rows() {
            sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += count * value);
            total += count;
        }
        let value = |metric: &Metric| match metric.formula {
            Formula::Mean(column) | Formula::Share(column) => sums[column] / total,
            Formula::Ratio(over, under) => sums[over] / sums[under],
            Formula::ExpOfRatio(over, under) => (sums[over] / sums[under]).exp(),
            Formula::Bleu(first) => ngrams::bleu(&sums[first..]),
            Formula::Chrf(first) => ngrams::chrf(&sums[first..]),
            Formula::Weighted { value, section, ref weights } => {
                let mut parts = vec![[0.0; 2]; weights.len()];
                for (row, count) in rows() {
                    if let Some([sum, rows]) = parts.get_mut(row[section] as usize) {
                        (*sum, *rows) = (*sum + count * row[value], *rows + count);
                    }
                }
                let present = parts.iter().zip(weights).filter(|([_, rows], _)| *rows > 0.0);
                weighted_mean(present.map(|([sum, rows], &weight)| (sum / rows, weight)))
            }
            Formula::Classes { truth, predicted, measure, average } => {
                let tally = || tally(rows().map(|(row, count)| (row[truth] as usize, row[predicted] as usize, count)));
                of_classes(tallies.entry((truth, predicted)).or_insert_with(tally), measure, average)
            }
            Formula::Area { truth, curve, ref scores } => {
                let classes = &self.classes[&truth];
                let area = |&(class, column): &(usize, usize)| {
                    let is_positive = |row: usize| usize::from(classes[row]) == class;
                    curve.area(&self.orders[&column], counts, is_positive)
                };
                weighted_mean(scores.iter().map(area).filter(|area| area.is_finite()).map(|area| (area, 1.0)))
            }
            Formula::Spearman(a, b) => ranks::spearman([&self.orders[&a], &self.orders[&b]], counts),
        };
        self.metrics.iter().map(value).map(|value| value.is_finite().then_some(value)).collect()
    }
}

fn weighted_mean(values: impl Iterator<Item = (f64, f64)>) -> f64 {
    let (sum, total) = values.fold((0.0, 0.0), |(sum, total), (value, weight)| (sum + value * weight, total + weight));
    sum / total
}

fn tally(rows: impl Iterator<Item = (usize, usize, f64)>) -> Vec<Tally> {
    let mut classes = Vec::new();
    for (truth, predicted, count) in rows.filter(|row| row.0.max(row.1) < crate::labels::MOST_CLASSES) {
        classes.resize(classes.len().max(truth.max(predicted) + 1), [0.0; 3]);
        classes[truth][0] += count;
        classes[predicted][1] += count;
        classes[truth][2] += if truth == predicted { count } else { 0.0 };
    }
    classes
}

/// As in scikit-learn, a class counts if it is true or predicted anywhere, and 0 / 0 is 0.
fn of_classes(classes: &[Tally], measure: Measure, average: Average) -> f64 {
    let of_class = |&[truth, predicted, both]: &Tally| match measure {
        _ if both == 0.0 => 0.0,
        Measure::Precision => both / predicted,
        Measure::Recall => both / truth,
        _ => 2.0 * both / (truth + predicted),
    };
    let sum = |term: fn(&Tally) -> f64| classes.iter().map(term).sum::<f64>();
    match average {
        _ if measure == Measure::Kappa => {
            let (rows, by_chance) = (sum(|class| class[0]), sum(|class| class[0] * class[1]));
            (rows * sum(|class| class[2]) - by_chance) / (rows * rows - by_chance)
        }
        Average::Class(class) => classes.get(class).filter(|own| own[0] + own[1] > 0.0).map_or(f64::NAN, of_class),
        Average::Macro => {
            weighted_mean(classes.iter().map(|class| (of_class(class), f64::from(class[0] + class[1] > 0.0))))
        }
        Average::Weighted => weighted_mean(classes.iter().map(|class| (of_class(class), class[0]))),
    }
}
