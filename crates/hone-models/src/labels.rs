//! What a classifier's outputs mean.

use hone_graph::Pooling;

use crate::architecture::Kind;
use crate::config::Config;
use crate::{Error, Result};

const MAX_LABELS: u32 = 1 << 20;

/// How a classifier's logits become scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    /// The labels exclude each other.
    Softmax,
    Sigmoid,
    /// The output is a quantity.
    Plain,
}

#[derive(Clone, Debug)]
pub struct Labels {
    /// Empty for a model that does not classify.
    pub names: Vec<String>,
    pub(crate) pooling: Pooling,
    pub scoring: Scoring,
}

impl Default for Labels {
    fn default() -> Self {
        Self { names: Vec::new(), pooling: Pooling::First, scoring: Scoring::Plain }
    }
}

impl Labels {
    pub(crate) fn read(config: Config<'_>, kind: Kind) -> Result<Self> {
        let listed = config.part("id2label");
        let count =
            listed.json.as_object().map(|names| names.len() as u32).or(config.count("num_labels")?).unwrap_or(2);
        if !(1..=MAX_LABELS).contains(&count) {
            return Err(Error::Invalid(format!("it has {count} labels")));
        }
        let name = |id: u32| match listed.get(&id.to_string()) {
            Some(name) => name.as_str().map_or_else(|| name.to_string(), str::to_owned),
            None => format!("LABEL_{id}"),
        };
        let scoring = match config.text("problem_type")? {
            Some("regression") => Scoring::Plain,
            Some("multi_label_classification") => Scoring::Sigmoid,
            _ if count == 1 => Scoring::Sigmoid,
            _ => Scoring::Softmax,
        };
        let pooling = match config.text("classifier_pooling")? {
            _ if kind == Kind::Decoder => Pooling::Last,
            Some("mean") => Pooling::Mean,
            _ => Pooling::First,
        };
        Ok(Self { names: (0..count).map(name).collect(), pooling, scoring })
    }

    pub fn scoring(&self) -> Scoring {
        self.scoring
    }

    /// The label with the highest score, and that score.
    pub fn best(&self, logits: &[f32]) -> (&str, f32) {
        let best = (0..logits.len()).fold(0, |best, label| if logits[label] > logits[best] { label } else { best });
        (&self.names[best], self.scores(logits)[best])
    }

    /// As `transformers`' pipelines score them.
    pub fn scores(&self, logits: &[f32]) -> Vec<f32> {
        let largest = logits.iter().copied().fold(f32::MIN, f32::max);
        let total: f32 = logits.iter().map(|logit| (logit - largest).exp()).sum();
        let score = |&logit: &f32| match self.scoring {
            Scoring::Softmax => (logit - largest).exp() / total,
            Scoring::Sigmoid => 1.0 / (1.0 + (-logit).exp()),
            Scoring::Plain => logit,
        };
        logits.iter().map(score).collect()
    }
}
