//! Learning to give a text one label, or several.

use std::collections::BTreeSet;

use hone_engine::TextReader;
use hone_io::rows::{PlainText, Row};
use hone_models::{Checkpoint, Scoring};
use hone_report::Unit;

use super::{Lesson, Objective, Pupil};
use crate::data::{Census, Chat, Key, Split, Unusable};
use crate::figures::{Figure, Validation};
use crate::losses::{self, Loss};
use crate::{Error, Method, Outputs, Reading, Result, Sequence, Settings};

pub(super) const LABEL_FIELDS: [&str; 4] = ["label", "labels", "category", "class"];
/// Fewer held-out answers say too little of a threshold.
const FEWEST_ANSWERS: usize = 20;
const MOST_LABELS: usize = 100_000;

pub(super) struct Labelled {
    split: Split<(Sequence, Vec<String>)>,
    names: Vec<String>,
    is_multi_label: bool,
    target_accuracy: f64,
}

/// A text that is built from columns, or else the one in its own.
pub(super) fn text_of(chat: &Chat, row: &Row, field: &str) -> Result<String, Unusable> {
    if row.get(field).is_some_and(|value| value.is_null()) {
        return Err(Unusable::Empty);
    }
    let text = chat.built(row)?.map_or_else(|| row.text_for(field, "--text-field"), Ok)?;
    if text.trim().is_empty() { Err(Unusable::Empty) } else { Ok(text) }
}

/// With whether they came as a list.
pub(super) fn labels_of(row: &Row, field: Option<&str>, splits: bool) -> Result<(Vec<String>, bool), String> {
    let field = field.or_else(|| LABEL_FIELDS.into_iter().find(|name| row.get(name).is_some()));
    let field = field.ok_or_else(|| format!("has no label; name one of these with --label-field: {}", row.names()))?;
    let (texts, is_list) = match row.unpacked(row.require(field)?) {
        serde_json::Value::Array(items) => (
            items
                .iter()
                .map(hone_io::rows::text_of)
                .collect::<Option<_>>()
                .ok_or(format!("has more than labels in {field:?}"))?,
            true,
        ),
        _ if splits => (row.label(field)?.split([',', ';', '|']).map(str::to_owned).collect(), true),
        _ => (vec![row.label(field)?], false),
    };
    Ok((texts.iter().map(|text| Row::plain_label(text)).filter(|label| !label.is_empty()).collect(), is_list))
}

/// Lists of one length with only zeros and ones say for each label in turn whether it applies. Otherwise they name it.
fn settle_labels(split: &mut Split<(Sequence, Vec<String>)>) {
    let len = split.training[0].1.len();
    let is_flag = |label: &String| ["0", "1", "false", "true"].contains(&&label[..]);
    let are_flags = len > 1 && split.all().all(|(_, labels)| labels.len() == len && labels.iter().all(is_flag));
    for (_, labels) in split.training.iter_mut().chain(&mut split.held_out) {
        if are_flags {
            *labels =
                (0..len).filter(|&at| ["1", "true"].contains(&&labels[at][..])).map(|at| at.to_string()).collect();
        }
        labels.sort();
        labels.dedup();
    }
}

impl Labelled {
    pub(super) fn read(model: &Checkpoint, settings: &Settings) -> Result<Self> {
        let Method::Classify { ref label_field, multi_label, target_accuracy } = settings.method else {
            unreachable!("it is for classifying")
        };
        let reader = TextReader::of(&model.clone().into_classifier(&["".into()], Scoring::Plain, 0)?);
        let (chat, field) = (
            Chat::new(model, &settings.data, reader.most_tokens)?,
            settings.data.text_field.as_deref().unwrap_or("text"),
        );
        let mut options = chat.read_options(PlainText::Structured);
        options.wanted.extend(LABEL_FIELDS.map(String::from).into_iter().chain(label_field.clone()));
        let mut split = Split::read(settings, &options, chat.max_length, |row| {
            let (text, (labels, is_list)) =
                (text_of(&chat, row, field)?, labels_of(row, label_field.as_deref(), multi_label)?);
            if labels.is_empty() && !is_list {
                return Err(Unusable::Empty);
            }
            Ok(vec![(Key::of(&text), (chat.fitting(reader.tokenize(&text, None, false)?.into())?, labels))])
        })?;
        settle_labels(&mut split);
        let mut names = Vec::from_iter(split.all().flat_map(|(_, labels)| labels.clone()).collect::<BTreeSet<_>>());
        if names.iter().all(|name| name.parse::<i64>().is_ok()) {
            names.sort_by_key(|name| name.parse::<i64>().ok());
        }
        if names.iter().all(|name| model.labels.names.contains(name)) && model.labels.names.len() == names.len() {
            names.clone_from(&model.labels.names);
        }
        let (is_multi_label, rows) =
            (multi_label || split.all().any(|(_, labels)| labels.len() != 1), split.all().count());
        if names.len() < 2 - usize::from(is_multi_label)
            || names.len() > MOST_LABELS
            || (names.len() == rows && rows > 20 && !is_multi_label)
        {
            return Err(Error::Usage(format!(
                "the data has {} different label(s) in {rows} rows; check --label-field",
                names.len()
            )));
        }
        Ok(Self { split, names, is_multi_label, target_accuracy })
    }

    fn numbers(&self, labels: &[String]) -> Vec<usize> {
        (0..self.names.len()).filter(|&at| labels.contains(&self.names[at])).collect()
    }

    fn loss(&self, reading: &Reading, labels: &[String], rows: usize) -> Loss {
        let labels = self.numbers(labels);
        if self.is_multi_label {
            losses::several_labels(reading, &labels, rows)
        } else {
            losses::one_label(reading, labels[0], rows)
        }
    }

    /// The labels, and the score of the least certain decision.
    fn decide(&self, logits: &[f32]) -> (Vec<usize>, f64) {
        if self.is_multi_label {
            let nearest = logits.iter().map(|logit| logit.abs()).fold(f32::MAX, f32::min);
            return (
                (0..logits.len()).filter(|&at| logits[at] > 0.0).collect(),
                1.0 / (1.0 + f64::from(-nearest).exp()),
            );
        }
        let best = (0..logits.len()).fold(0, |best, at| if logits[at] > logits[best] { at } else { best });
        (vec![best], 1.0 / logits.iter().map(|logit| f64::from(logit - logits[best]).exp()).sum::<f64>())
    }

    /// The lowest score from which answers are as often right as is wanted, if there is one.
    fn abstaining(&self, mut answers: Vec<(f64, bool)>) -> Vec<Figure> {
        answers.sort_by(|a, b| b.0.total_cmp(&a.0));
        let (mut right, mut best) = (0.0, None);
        for (at, &(score, is_right)) in answers.iter().enumerate() {
            right += f64::from(is_right);
            let (accuracy, is_last_of_equals) =
                (right / (at + 1) as f64, answers.get(at + 1).is_none_or(|next| next.0 < score));
            if is_last_of_equals && at + 1 >= FEWEST_ANSWERS && accuracy >= self.target_accuracy {
                best = Some((score, (at + 1) as f64 / answers.len() as f64, accuracy));
            }
        }
        let Some((threshold, share, accuracy)) = best else {
            return vec![Figure::new("answered", "Texts answered", Unit::Share, 0.0)];
        };
        vec![
            Figure::new("abstain_threshold", "Abstain below a score of", Unit::Number, threshold),
            Figure::new("answered", "Texts answered", Unit::Share, share),
            Figure::new("answered_accuracy", "Accuracy on those", Unit::Share, accuracy),
        ]
    }
}

impl Objective for Labelled {
    fn census(&self) -> &Census {
        &self.split.census
    }

    fn sequences(&self, example: usize) -> Vec<Sequence> {
        vec![self.split.training[example].0.clone()]
    }

    fn lesson(&self, _: &mut Pupil, examples: &[usize], _: u64) -> Result<Lesson<'_>> {
        let (sequences, labels): (_, Vec<_>) =
            examples.iter().map(|&example| self.split.training[example].clone()).unzip();
        Ok(Lesson::new(sequences, 1, move |index, own| self.loss(&own[0], &labels[index], labels.len())))
    }

    fn validate(&self, pupil: &mut Pupil, _: bool) -> Result<Validation> {
        let held_out = &self.split.held_out;
        let (readings, mut loss) = (pupil.learner.read(&Vec::from_iter(held_out.iter().map(|(text, _)| text)))?, 0.0);
        // For each label: twice the times that it was rightly given, and the times that it was given or right.
        let (mut counts, mut answers) = (vec![[0.0; 2]; self.names.len()], Vec::new());
        for (reading, (_, labels)) in readings.iter().zip(held_out) {
            let ((given, score), right) = (self.decide(&reading.values), self.numbers(labels));
            loss += self.loss(reading, labels, held_out.len()).0;
            given.iter().filter(|label| right.contains(label)).for_each(|&label| counts[label][0] += 2.0);
            given.iter().chain(&right).for_each(|&label| counts[label][1] += 1.0);
            answers.push((score, given == right));
        }
        let scores: Vec<_> = counts.iter().filter(|[_, all]| *all > 0.0).map(|[hits, all]| hits / all).collect();
        let accuracy = Figure::mean(
            "accuracy",
            "Accuracy",
            Unit::Share,
            &Vec::from_iter(answers.iter().map(|own| f64::from(own.1))),
        );
        let macro_f1 = scores.iter().sum::<f64>() / scores.len().max(1) as f64;
        // The loss rises with confidence while accuracy still improves, so it only breaks ties.
        let badness = 1e-6 * loss - if self.is_multi_label { macro_f1 } else { accuracy.value };
        let figures = vec![Figure::loss(loss), accuracy, Figure::new("macro_f1", "Macro F1", Unit::Share, macro_f1)];
        Ok(Validation { badness, figures: [figures, self.abstaining(answers)].concat() })
    }

    fn method(&self) -> Vec<String> {
        let rule = match self.is_multi_label {
            true => {
                "A text gets each label whose score is over 0.5, and is right if it gets just its own; its own score is that of its least certain label, or one less that. The best step is by macro F1."
            }
            false => "A text gets the label with the highest score. The best step is by accuracy.",
        };
        let threshold = format!(
            "A threshold is the lowest score from which {:.1}% of at least {FEWEST_ANSWERS} held-out answers are right; with \
             no such score, none is given and no text counts as answered. It is fitted on those rows, so expect a little less \
             on new ones.",
            100.0 * self.target_accuracy
        );
        vec![format!("There are {} labels. {rule}", self.names.len()), threshold]
    }

    fn outputs(&self) -> Outputs {
        Outputs::Pooled
    }

    fn with_head(&self, model: Checkpoint, seed: u64) -> Result<Checkpoint> {
        Ok(model.into_classifier(
            &self.names,
            if self.is_multi_label { Scoring::Sigmoid } else { Scoring::Softmax },
            seed,
        )?)
    }

    fn describe_target(&self, example: usize) -> Option<String> {
        Some(format!("The loss is on its labels: {:?}", self.split.training[example].1))
    }

    fn notes(&self) -> Vec<String> {
        let seen: BTreeSet<_> = self.split.training.iter().flat_map(|(_, labels)| labels).collect();
        let unseen: Vec<_> = self.names.iter().filter(|name| !seen.contains(name)).collect();
        let unseen = unseen.first().map(|first| {
            format!(
                "{} label(s), such as {first:?}, are only among the held-out rows, and cannot be learnt.",
                unseen.len()
            )
        });
        let unlabelled = "-1 is learnt as a label like any other. If it marks rows without one, take those out.";
        unseen.into_iter().chain(self.names.iter().any(|name| name == "-1").then(|| unlabelled.into())).collect()
    }
}
