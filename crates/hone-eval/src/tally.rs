//! Evaluations made by other crates, whose figures are means over the rows that they apply to.

use hone_engine::{Answer, Question};
use hone_io::rows::Row;
use hone_report::Plot;
use serde::Serialize;
use serde_json::json;

use crate::data::{Origin, id_of, wanting};
use crate::evaluation::{Run, Table};
use crate::scores::{Better, Formula, Metric, Outcome};
use crate::{Bench, Data, Evaluation, Result, Subject, Verdict};

pub use crate::evaluation::show::figure;

pub struct Tally {
    evaluation: Evaluation,
    run: Run,
}

/// What was made of one row.
pub struct Case<T> {
    origin: Origin,
    pub value: T,
}

/// One row's part in a figure, if that applies to it.
pub struct Figure {
    name: String,
    better: Better,
    value: Option<f64>,
}

impl Figure {
    pub fn higher(name: &str, value: Option<impl Into<f64>>) -> Self {
        Self { name: name.into(), better: Better::Higher, value: value.map(Into::into) }
    }

    pub fn lower(name: &str, value: Option<impl Into<f64>>) -> Self {
        Self { better: Better::Lower, ..Self::higher(name, value) }
    }
}

impl<T> Case<T> {
    /// Such as `line 7`.
    pub fn place(&self) -> &str {
        &self.origin.place
    }
}

impl Tally {
    pub fn new(command: &'static str, title: String, run: &str, seed: u64) -> Self {
        Self { evaluation: Evaluation::new(command, title, seed), run: Run::new(run, Vec::new()) }
    }

    /// `fields` are those that `parse` looks for.
    pub fn read<T>(
        &mut self,
        data: &Data,
        fields: &[&String],
        parse: impl FnMut(&Row) -> Result<T, String>,
    ) -> Result<Vec<Case<T>>> {
        let mut cases = Vec::new();
        data.read(wanting(fields.iter().copied()), &mut self.evaluation, parse, |origin, value| {
            cases.push(Case { origin, value });
            Ok(())
        })?;
        Ok(cases)
    }

    /// Every row gives the same figures, the main one first. `identity` pairs it with its like in another evaluation.
    pub fn add<T>(&mut self, case: &Case<T>, identity: &impl Serialize, figures: &[Figure]) {
        if self.run.metrics.is_empty() {
            let metric =
                |(at, own): (usize, &Figure)| Metric::new(&own.name, own.better, Formula::Ratio(2 * at, 2 * at + 1));
            self.run.metrics = figures.iter().enumerate().map(metric).collect();
        }
        let values = figures.iter().flat_map(|own| own.value.map_or([0.0; 2], |value| [value, 1.0])).collect();
        self.run.outcomes.push(Outcome { id: id_of(identity), origin: case.origin.clone(), values });
    }

    /// `texts` are the input, what was expected, and what came.
    pub fn note_failure<T>(&mut self, case: &Case<T>, badness: f64, texts: [&str; 3]) {
        self.run.note_failure(&case.origin, badness, || texts.map(str::to_owned));
    }

    /// A model's answers, kept so that a killed run resumes. Each question comes with the place of its row.
    pub fn ask(
        &mut self,
        model: &Subject<'_>,
        questions: Vec<(&str, Question)>,
        phase: &str,
        bench: Bench<'_>,
    ) -> Result<Vec<Answer>> {
        let (places, questions): (Vec<_>, Vec<_>) = questions.into_iter().unzip();
        if !self
            .evaluation
            .settings
            .get("models")
            .and_then(|all| all.as_array())
            .is_some_and(|all| all.iter().any(|own| own["name"] == model.name))
        {
            model.record_in(&mut self.evaluation);
        }
        Ok(model.answer_all(&questions, &|_| Ok(()), &|at| places[at].to_owned(), phase, bench)?.0)
    }

    /// For people, and under `key` in the JSON as `data`.
    pub fn table(
        &mut self,
        (key, data): (&str, impl Serialize),
        title: &str,
        headings: &[&str],
        rows: Vec<Vec<String>>,
    ) {
        self.run.details.insert(key.into(), json!(data));
        self.run.tables.push(Table {
            title: title.into(),
            headings: headings.iter().map(|&own| own.into()).collect(),
            rows,
        });
    }

    pub fn plot(&mut self, plot: Plot) {
        self.run.plots.push(plot);
    }

    pub fn set(&mut self, name: &str, value: impl Serialize) {
        self.evaluation.set(name, value);
    }

    pub fn note_if(&mut self, applies: bool, note: impl Into<String>) {
        self.evaluation.note_if(applies, note);
    }

    pub fn method(&mut self, sentence: impl Into<String>) {
        self.evaluation.method.push(sentence.into());
    }

    pub fn verdict(&mut self, requirement: String, passed: bool, found: String) {
        self.evaluation.verdicts.push(Verdict { requirement, run: self.run.name.clone(), passed, found });
    }

    pub fn finish(mut self) -> Evaluation {
        self.evaluation.add_run(self.run);
        self.evaluation
    }
}
