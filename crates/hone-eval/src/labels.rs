//! Predicted classes and scores against true classes.

use std::collections::{BTreeSet, HashMap};

use hone_io::rows::Row;
use hone_report::{FileRecord, Plot, Series};
use serde_json::{Value, json};

use crate::data::{Origin, id_of, wanting};
use crate::evaluation::show::{figure, texts};
use crate::evaluation::{Run, Table};
use crate::scores::{Average, Better, Curve, Formula, Measure, Metric, Outcome, Sample, curve_points};
use crate::{Data, Error, Evaluation, Result};

pub(crate) const MOST_CLASSES: usize = 1000;
/// With more, only the JSON has the matrix.
const MOST_SHOWN_CLASSES: usize = 30;
/// Negative and positive.
const YES_AND_NO: [[&str; 2]; 6] =
    [["0", "1"], ["-1", "1"], ["false", "true"], ["no", "yes"], ["negative", "positive"], ["neg", "pos"]];
const MEASURES: [(&str, Measure); 3] =
    [("f1", Measure::F1), ("precision", Measure::Precision), ("recall", Measure::Recall)];
/// Fields that name a row.
const KEYS: [&str; 5] = ["id", "idx", "index", "uid", "key"];
const TRUTH: usize = 0;
const PREDICTED: usize = 1;
const IS_RIGHT: usize = 2;
const IS_SELECTED: usize = 3;
const SCORES: usize = 4;

#[derive(Clone, Debug)]
pub struct Settings {
    pub reference: String,
    /// Without it, the scores decide.
    pub prediction: Option<String>,
    /// The positive class's score; or each class's, by name or in their sorted order.
    pub score: Option<String>,
    pub positive: Option<String>,
    pub threshold: Option<f64>,
    /// Shown beside a failure.
    pub text: Option<String>,
}

struct Case {
    origin: Origin,
    truth: String,
    predicted: Option<String>,
    scores: Vec<f64>,
    text: String,
    key: Option<String>,
}

/// Numbers go by their value.
fn sorted(labels: impl IntoIterator<Item = String>) -> Vec<String> {
    let mut labels = Vec::from_iter(BTreeSet::from_iter(labels));
    if labels.iter().all(|label| label.parse::<i64>().is_ok()) {
        labels.sort_by_key(|label| label.parse::<i64>().ok());
    }
    labels
}

impl Settings {
    /// `scored` are the names of the first row's scores, which every row must have.
    fn parse(&self, row: &Row, scored: &mut Option<Vec<Option<String>>>) -> Result<Case, String> {
        let label = |name: &String| match row.label(name)? {
            label if label.is_empty() => Err(format!("has no label in {name:?}")),
            label if label.starts_with("0.") && label.len() > 3 && label.parse::<f64>().is_ok() => {
                Err(format!("has the score {label} in place of a label in {name:?}; pass a field of scores as --score"))
            }
            label => Ok(label),
        };
        let (truth, predicted) = (label(&self.reference)?, self.prediction.as_ref().map(label).transpose()?);
        let mut given: Vec<_> =
            match self.score.as_ref().map(|name| row.require(name)).transpose()?.map(|value| row.unpacked(value)) {
                Some(Value::Object(scores)) => {
                    scores.into_iter().map(|(name, score)| (Some(Row::plain_label(&name)), score)).collect()
                }
                Some(Value::Array(scores)) => scores.into_iter().map(|score| (None, score)).collect(),
                single => single.into_iter().map(|score| (None, score)).collect(),
            };
        given.sort_by(|a, b| a.0.cmp(&b.0));
        let number = |(_, score): &(_, Value)| {
            row.number_in(score).ok_or_else(|| format!("has {:.40} in place of a score", score.to_string()))
        };
        let (scores, names) = (
            given.iter().map(number).collect::<Result<_, _>>()?,
            Vec::from_iter(given.into_iter().map(|(name, _)| name)),
        );
        if *scored.get_or_insert_with(|| names.clone()) != names {
            return Err("has scores for other classes than the first row has".into());
        }
        let text = self.text.as_ref().map_or(Ok(row.text("text").unwrap_or_default()), |name| row.text(name))?;
        let key = KEYS.iter().find_map(|name| row.label(name).ok());
        Ok(Case { origin: Origin::default(), truth, predicted, scores, text, key })
    }

    fn positive_among(&self, labels: &[String]) -> Result<Option<usize>> {
        let Some(wanted) = self.positive.as_deref().map(Row::plain_label) else {
            let is_among =
                |pair: &[&str; 2]| labels.iter().all(|label| pair.iter().any(|word| label.eq_ignore_ascii_case(word)));
            let pair = YES_AND_NO.into_iter().find(|pair| labels.len() <= 2 && is_among(pair));
            return Ok(pair.and_then(|[_, yes]| labels.iter().position(|label| label.eq_ignore_ascii_case(yes))));
        };
        let unknown = || Error::Usage(format!("--positive {wanted} is none of the labels: {:.300}", labels.join(", ")));
        labels.iter().position(|label| *label == wanted).map(Some).ok_or_else(unknown)
    }
}

struct Classes {
    labels: Vec<String>,
    positive: Option<usize>,
    /// The class of each score.
    scored: Vec<usize>,
}

impl Classes {
    fn of(cases: &[Case], scored: Vec<Option<String>>, settings: &Settings) -> Result<Self> {
        let seen = cases
            .iter()
            .flat_map(|case| [Some(&case.truth), case.predicted.as_ref()])
            .chain(scored.iter().map(Option::as_ref));
        let labels = sorted(BTreeSet::from_iter(seen.flatten()).into_iter().cloned());
        let refuse = |problem: String| Err(Error::Usage(problem));
        if labels.len() > MOST_CLASSES {
            return refuse(format!(
                "there are over {MOST_CLASSES} different labels; use --score for scores, or `hone eval text` for texts"
            ));
        }
        let (positive, all) = (settings.positive_among(&labels)?, format!("{:.300}", labels.join(", ")));
        let scored = match (&scored[..], positive) {
            ([None], Some(class)) if labels.len() <= 2 || settings.prediction.is_some() => vec![class],
            ([None], None) => {
                return refuse(format!("name the class that --score is for with --positive: one of {all}"));
            }
            ([None, ..], _) if scored.len() != labels.len() => {
                return refuse(format!(
                    "rows have {} scores, but the labels are {all}; give an object of scores by label",
                    scored.len()
                ));
            }
            _ => (0..)
                .zip(&scored)
                .map(|(at, name)| labels.iter().position(|label| Some(label) == name.as_ref()).unwrap_or(at))
                .collect(),
        };
        if settings.threshold.is_some() && (labels.len() != 2 || positive.is_none()) {
            return refuse("--threshold needs two classes, one of them positive".into());
        }
        Ok(Self { labels, positive, scored })
    }

    fn decide(&self, scores: &[f64], threshold: Option<f64>) -> usize {
        let of_positive = self.scored.iter().zip(scores).find(|(class, _)| Some(**class) == self.positive);
        match of_positive.filter(|_| threshold.is_some() || scores.len() == 1) {
            Some((&class, &score)) => {
                if score >= threshold.unwrap_or(0.5) {
                    class
                } else {
                    1 - class
                }
            }
            None => {
                self.scored.iter().zip(scores).rev().max_by(|a, b| a.1.total_cmp(b.1)).map_or(0, |(&class, _)| class)
            }
        }
    }

    fn metrics(&self) -> Vec<Metric> {
        let of = |suffix: &str, average| {
            MEASURES.map(|(name, measure)| {
                Metric::higher(
                    &format!("{name}{suffix}"),
                    Formula::Classes { truth: TRUTH, predicted: PREDICTED, measure, average },
                )
            })
        };
        let basis = self
            .positive
            .map_or("the mean over classes".into(), |class| format!("the positive class {}", self.labels[class]));
        let mut metrics = Vec::from(of("", self.positive.map_or(Average::Macro, Average::Class)));
        let scores = self
            .scored
            .iter()
            .copied()
            .zip(SCORES..)
            .filter(|(class, _)| self.positive.is_none_or(|positive| positive == *class));
        let scores: Vec<_> = scores.collect();
        for (name, curve) in [("roc_auc", Curve::Roc), ("pr_auc", Curve::PrecisionRecall)] {
            metrics.push(Metric::higher(name, Formula::Area { truth: TRUTH, curve, scores: scores.clone() }));
        }
        metrics.iter_mut().for_each(|metric| metric.basis = basis.clone());
        metrics.push(Metric::higher("accuracy", Formula::Share(IS_RIGHT)));
        metrics.extend([of("_macro", Average::Macro), of("_weighted", Average::Weighted)].map(|[f1, ..]| f1));
        metrics.extend(
            self.positive
                .map(|_| Metric::new("selection_rate", Better::Neither, Formula::Share(IS_SELECTED)).on(basis)),
        );
        metrics
    }

    fn add_details(&self, run: &mut Run) {
        let mut matrix = vec![vec![0u64; self.labels.len()]; self.labels.len()];
        run.outcomes.iter().for_each(|row| matrix[row.values[TRUTH] as usize][row.values[PREDICTED] as usize] += 1);
        let of_class = |class| {
            MEASURES.map(|(name, measure)| {
                Metric::higher(
                    name,
                    Formula::Classes { truth: TRUTH, predicted: PREDICTED, measure, average: Average::Class(class) },
                )
            })
        };
        let metrics: Vec<_> = (0..self.labels.len()).flat_map(of_class).collect();
        let figures = Sample::new(&metrics, &Vec::from_iter(&run.outcomes)).whole();
        let classes =
            || self.labels.iter().zip(figures.as_chunks::<3>().0).zip(matrix.iter().map(|row| row.iter().sum::<u64>()));
        let entry = |((label, &[f1, precision, recall]), rows): ((&String, &[Option<f64>; 3]), u64)| json!({"label": label, "rows": rows, "precision": precision, "recall": recall, "f1": f1});
        run.details.extend([
            ("positive".into(), json!(self.positive.map(|class| &self.labels[class]))),
            ("labels".into(), json!(self.labels)),
            ("confusion_matrix".into(), json!(matrix)),
            ("classes".into(), classes().map(entry).collect()),
        ]);
        let rows = classes().map(|((label, figures), rows)| {
            [label.clone(), rows.to_string()].into_iter().chain(figures.map(figure)).collect()
        });
        run.tables.push(Table {
            title: "By class".into(),
            headings: texts(["", "rows", "f1", "precision", "recall"]),
            rows: rows.collect(),
        });
        if self.labels.len() <= MOST_SHOWN_CLASSES {
            let row = |(label, row): (&String, &Vec<u64>)| {
                [label.clone()].into_iter().chain(row.iter().map(u64::to_string)).collect()
            };
            let (title, headings) =
                ("Confusion matrix".into(), [texts(["true \\ predicted"]), self.labels.clone()].concat());
            run.tables.push(Table { title, headings, rows: self.labels.iter().zip(&matrix).map(row).collect() });
        }
    }

    fn add_curves(&self, run: &mut Run) {
        let Some((&class, column)) = self.scored.iter().zip(SCORES..).find(|(class, _)| Some(**class) == self.positive)
        else {
            return;
        };
        let rows: Vec<_> =
            run.outcomes.iter().map(|row| (row.values[column], row.values[TRUTH] as usize == class)).collect();
        for (curve, [title, x_label, y_label]) in [
            (Curve::Roc, ["ROC curve", "false-positive rate", "true-positive rate"].map(str::to_owned)),
            (Curve::PrecisionRecall, ["Precision against recall", "recall", "precision"].map(str::to_owned)),
        ] {
            let series = vec![Series { name: self.labels[class].clone(), points: curve_points(curve, &rows) }];
            run.plots.extend(rows.iter().any(|row| row.1 != rows[0].1).then_some(Plot {
                title,
                x_label,
                y_label,
                series,
            }));
        }
    }
}

pub fn evaluate(data: &Data, settings: &Settings, seed: u64) -> Result<Evaluation> {
    let mut evaluation = Evaluation::new("eval labels", format!("Labels in {}", FileRecord::name_of(&data.path)), seed);
    let (mut cases, mut scored) = (Vec::new(), None);
    let options = wanting([&settings.prediction, &settings.score].into_iter().flatten().chain([&settings.reference]));
    data.read(
        options,
        &mut evaluation,
        |row| settings.parse(row, &mut scored),
        |origin, case| {
            cases.push(Case { origin, ..case });
            Ok(())
        },
    )?;
    let classes = Classes::of(&cases, scored.unwrap_or_default(), settings)?;
    let Classes { labels, positive, scored } = &classes;
    let is_thresholded = settings.prediction.is_none() && scored.len() == 1;
    if is_thresholded && labels.len() < 2 {
        return Err(Error::Invalid(format!("every row's label is {}, so scores cannot be judged", labels[0])));
    }
    let numbers: HashMap<_, _> = labels.iter().zip(0..).collect();
    let mut run = Run::new(
        settings.prediction.as_ref().or(settings.score.as_ref()).cloned().unwrap_or_default(),
        classes.metrics(),
    );
    run.fairness_metric = positive.map_or(0, |_| run.metrics.len() - 1);
    let true_labels = BTreeSet::from_iter(cases.iter().map(|case| &case.truth));
    let strays: Vec<_> = labels.iter().filter(|label| !true_labels.contains(label)).cloned().collect();
    for (number, Case { origin, truth, predicted, scores, text, key }) in cases.into_iter().enumerate() {
        let class = numbers[&truth];
        let predicted = predicted.map_or_else(|| classes.decide(&scores, settings.threshold), |label| numbers[&label]);
        if predicted != class {
            let signed =
                |(&own, score): (&usize, &f64)| (f64::from(own == predicted) - f64::from(own == class)) * score;
            let sureness = scored.iter().zip(&scores).map(signed).sum::<f64>() + f64::from(scored[..] == [class]);
            run.note_failure(&origin, sureness, || [text.clone(), truth.clone(), labels[predicted].clone()]);
        }
        let known =
            [class as f64, predicted as f64, f64::from(class == predicted), f64::from(Some(predicted) == *positive)];
        // Only its place in the file tells a row without a text or a key from others of its class.
        let id = id_of(&(truth, &text, text.is_empty().then(|| key.unwrap_or(format!("#{number}")))));
        run.outcomes.push(Outcome { id, origin, values: [&known, &scores[..]].concat() });
    }
    classes.add_details(&mut run);
    classes.add_curves(&mut run);
    evaluation.set("reference", &settings.reference);
    evaluation.set("score", &settings.score);
    evaluation
        .method
        .push(format!("The figures are scikit-learn's, for {}. PR-AUC is average precision.", run.metrics[0].basis));
    evaluation.note_if(scored.is_empty(), "ROC-AUC and PR-AUC need scores: pass --score.");
    evaluation.note_if(
        positive.is_none() && labels.len() == 2,
        "The figures are means over both classes; pass --positive for one.",
    );
    evaluation.note_if(
        is_thresholded,
        format!("A score of {} or more was taken as positive.", settings.threshold.unwrap_or(0.5)),
    );
    evaluation.note_if(!strays.is_empty(), format!("These labels are never the true one: {:.200}.", strays.join(", ")));
    evaluation.add_run(run);
    Ok(evaluation)
}
