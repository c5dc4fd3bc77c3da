//! Any classifier from the hub, such as one for toxicity or for prompt injection.

use std::sync::Arc;

use hone_engine::{TextModel, entities};
use hone_models::Task;

use super::{Check, Finding, Text, Threshold};
use crate::rails::Library;
use crate::{Result, Turn};

struct Classifier {
    model: TextModel,
    blocked: Vec<String>,
    threshold: Threshold,
}

impl Library<'_> {
    /// One that several flows name is loaded once.
    pub(super) fn classifier(&mut self, name: &str) -> Result<Arc<dyn Check>> {
        if let Some(known) = self.classifiers.get(name) {
            return Ok(Arc::clone(known));
        }
        let mut keys = self.section("hf_classifier")?.part(name)?;
        keys.only("engine", "local")?;
        let (model, blocked) = (keys.required_text("model")?, keys.texts("blocked_labels")?);
        let (task, threshold) = (keys.text("task")?, Threshold::read(&mut keys, "threshold", 0.5, 1.0, true)?);
        keys.part("parameters")?.finish()?;
        keys.clone().finish()?;
        let model = self.open(&model)?;
        model.require(&[Task::ClassifyText, Task::ClassifyTokens], "be a rail's classifier")?;
        let own_task = if model.task == Task::ClassifyText { "text-classification" } else { "token-classification" };
        if task.is_some_and(|task| task != own_task) {
            return Err(keys.wrong("task", format!("must be {own_task} for this model")));
        }
        let names = Vec::from_iter(model.labels.names.iter().map(|own| match model.task {
            Task::ClassifyTokens => own.trim_start_matches("B-").trim_start_matches("I-"),
            _ => own,
        }));
        if blocked.is_empty() || blocked.iter().any(|own| !names.contains(&&own[..])) {
            return Err(
                keys.wrong("blocked_labels", format!("must list some of the model's: {:.300}", names.join(", ")))
            );
        }
        let check = Arc::new(Classifier { model: TextModel::load(model, self.loading.device)?, blocked, threshold });
        self.classifiers.insert(name.to_owned(), check.clone());
        Ok(check)
    }
}

impl Check for Classifier {
    /// The highest score of a blocked label, anywhere in the text.
    fn inspect(&self, text: Text<'_>, _: &Turn<'_>) -> Result<Finding> {
        let (Self { model, blocked, threshold }, text, mut worst) = (self, text.recent(), (String::new(), 0.0));
        for window in model.windows(text)? {
            let marked = model.reader.tokenize(&text[window], None, false)?;
            let logits = model.run(std::slice::from_ref(&marked))?.swap_remove(0);
            let scored: Vec<_> = match model.task {
                Task::ClassifyTokens => {
                    entities(&marked, &logits, &model.labels).into_iter().map(|own| (own.label, own.score)).collect()
                }
                _ => model.labels.names.iter().cloned().zip(model.labels.scores(&logits)).collect(),
            };
            let listed = scored.into_iter().filter(|own| blocked.contains(&own.0));
            worst = listed.fold(worst, |worst, own| if own.1 > worst.1 { own } else { worst });
        }
        Ok(threshold.judge(worst.1.into(), &format!("it is {}", worst.0)))
    }

    fn threshold(&self) -> Option<&Threshold> {
        Some(&self.threshold)
    }
}
