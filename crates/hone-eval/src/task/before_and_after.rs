//! A task as the gate on a change to a model.

use super::{Exam, Task};
use crate::comparison::{Comparison, Side};
use crate::drift::Scored;
use crate::scores::Outcome;
use crate::{Bench, Data, Error, Gate, Result, Subject, Verdict};

/// What the task's first prompt gave.
pub struct Change {
    /// The main figure's name, with its value for the original and for the changed model.
    pub figure: (String, [f64; 2]),
    pub rows: usize,
    pub verdicts: Vec<Verdict>,
}

impl Task {
    fn exam(&self, seed: u64) -> Result<Exam<'_>> {
        let path = self.files().next().unwrap_or(self.name.as_ref()).to_owned();
        Exam::read(self, &Data { path, group_by: Vec::new(), limit: None, skips_bad_rows: false }, seed)
    }

    /// Finds whatever would stop [`Self::gate`], but for the models' own failures.
    pub fn check_gates(&self, can_chat: bool, gates: &[Gate]) -> Result<()> {
        let exam = self.exam(0)?;
        if let Some(variant) = self.variants.iter().find(|variant| variant.is_chat() && !can_chat) {
            return Err(Error::Usage(format!(
                "the prompt {} is a chat, but the model has no chat template",
                variant.name
            )));
        }
        for metrics in self.variants.iter().map(|variant| exam.metrics(variant)) {
            let names: Vec<_> = metrics.iter().map(|metric| &metric.name[..]).collect();
            gates.iter().try_for_each(|gate| gate.check_among(&names))?;
        }
        Ok(())
    }

    /// Each question under the first prompt, with 1 if it was answered rightly and 0 if not.
    pub fn marks(&self, subject: &Subject<'_>, bench: Bench<'_>) -> Result<Vec<Scored>> {
        let (evaluation, outputs) = self.exam(0)?.sit(std::slice::from_ref(subject), bench)?;
        let mark = |(outcome, output): (&Outcome, serde_json::Value)| Scored {
            place: outcome.origin.place.clone(),
            text: hone_curate::pii::preview(output["prompt"].as_str().unwrap_or_default()),
            value: outcome.values[super::IS_RIGHT],
        };
        Ok(evaluation.runs[0].outcomes.iter().zip(outputs).map(mark).collect())
    }

    /// Under each prompt, the second subject must reach the task's pass marks and meet `gates`. With neither, it must
    /// not be shown to be worse than the first.
    pub fn gate(&self, subjects: &[Subject<'_>; 2], bench: Bench<'_>, gates: &[Gate], seed: u64) -> Result<Change> {
        let sit = |at: usize| Ok::<_, Error>(self.exam(seed)?.sit(&subjects[at..=at], bench)?.0);
        let (before, after) = (sit(0)?, sit(1)?);
        let mut verdicts = after.verdicts().to_vec();
        for (at, run) in after.runs.iter().enumerate() {
            let usual = format!("not-worse:{}", run.metrics[0].name).parse().map_err(Error::Invalid)?;
            let mut comparison = Comparison::of(&Side::of(&before, at), &Side::of(&after, at), false, seed)?;
            let has_none = gates.is_empty() && after.verdicts().is_empty();
            comparison.require(if has_none { std::slice::from_ref(&usual) } else { gates })?;
            verdicts.extend_from_slice(comparison.verdicts());
        }
        let (runs, name) = ([&before.runs[0], &after.runs[0]], after.runs[0].metrics[0].name.clone());
        let values = runs.map(|run| run.scores.get(&name).unwrap_or(0.0));
        Ok(Change { figure: (name, values), rows: runs[1].outcomes.len(), verdicts })
    }
}
