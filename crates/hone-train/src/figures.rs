//! What is measured on held-out data.

use hone_report::Unit;
use serde::{Deserialize, Serialize};

use crate::losses::spread;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Figure {
    /// Its name in the report's JSON.
    pub key: String,
    pub label: String,
    pub unit: Unit,
    pub value: f64,
    pub standard_error: Option<f64>,
}

impl Figure {
    pub(crate) fn new(key: &str, label: &str, unit: Unit, value: f64) -> Self {
        Self { key: key.into(), label: label.into(), unit, value, standard_error: None }
    }

    /// Of independent samples.
    pub(crate) fn mean(key: &str, label: &str, unit: Unit, samples: &[f64]) -> Self {
        let (mean, deviation) = spread(samples.iter().copied());
        let standard_error = (samples.len() > 1).then(|| deviation / (samples.len() as f64).sqrt());
        Self { standard_error, ..Self::new(key, label, unit, mean) }
    }

    pub(crate) fn loss(value: f64) -> Self {
        Self::new("validation_loss", "Validation loss", Unit::Nats, value)
    }
}

pub(crate) struct Validation {
    /// What decides which step is best. Lower is better.
    pub badness: f64,
    /// The first is the one that is followed through the run.
    pub figures: Vec<Figure>,
}

impl Validation {
    pub(crate) fn by_loss(loss: f64, others: impl IntoIterator<Item = Figure>) -> Self {
        Self { badness: loss, figures: std::iter::once(Figure::loss(loss)).chain(others).collect() }
    }
}
