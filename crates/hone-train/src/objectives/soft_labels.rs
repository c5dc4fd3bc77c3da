//! Distilling a classifier: giving a text the scores that a teacher gives it.

use std::cell::OnceCell;
use std::time::Instant;

use hone_engine::{Encoder, TextReader};
use hone_eval::median;
use hone_io::rows::PlainText;
use hone_models::{Checkpoint, Marked, Scoring};
use hone_report::{Metric, Unit};

use super::classify::{LABEL_FIELDS, labels_of, text_of};
use super::{Lesson, Objective, Pupil};
use crate::data::{Census, Chat, Key, Split};
use crate::figures::{Figure, Validation};
use crate::metric;
use crate::{Error, Method, Outputs, Reading, Resources, Result, Sequence, Settings, losses};

const USUAL_TEMPERATURE: f32 = 3.0;
/// The second text, for a model that reads pairs.
const PAIR_FIELD: &str = "text_pair";
const TIMED_TEXTS: usize = 512;
const TIMED_ROUNDS: usize = 3;

struct Example {
    /// As the teacher reads it, and as the student does.
    texts: [Marked; 2],
    /// Only for measuring.
    labels: Option<Vec<usize>>,
}

pub(super) struct SoftLabels<'a> {
    split: Split<Example>,
    teacher: &'a Checkpoint,
    /// The teacher's for the training texts, and then for the held-out ones.
    logits: OnceCell<Vec<Vec<f32>>>,
    temperature: f32,
    resources: Resources<'a>,
}

fn logits_of(encoder: &mut Encoder, texts: &[Marked], mut each: impl FnMut()) -> Result<Vec<Vec<f32>>> {
    let mut all = Vec::new();
    encoder.run(texts, |logits| {
        all.push(logits);
        each();
        Ok::<_, Error>(())
    })?;
    Ok(all)
}

impl<'a> SoftLabels<'a> {
    pub(super) fn read(
        teacher: &'a Checkpoint,
        student: &Checkpoint,
        settings: &Settings,
        resources: Resources<'a>,
    ) -> Result<Self> {
        let Method::Distill { ref label_field, temperature } = settings.method else {
            unreachable!("it is for distilling")
        };
        let (names, scoring) = (&teacher.labels.names, teacher.labels.scoring);
        let readers = [TextReader::of(teacher), TextReader::of(&student.clone().into_classifier(names, scoring, 0)?)];
        let chat = Chat::new(student, &settings.data, readers[0].most_tokens.min(readers[1].most_tokens))?;
        let mut options = chat.read_options(PlainText::Lines);
        options
            .wanted
            .extend(LABEL_FIELDS.map(String::from).into_iter().chain(label_field.clone()).chain([PAIR_FIELD.into()]));
        let split = Split::read(settings, &options, chat.max_length, |row| {
            let text = text_of(&chat, row, settings.data.text_field.as_deref().unwrap_or("text"))?;
            let pair =
                row.get(PAIR_FIELD).filter(|pair| !pair.is_null()).map(|_| row.text_for(PAIR_FIELD, "")).transpose()?;
            let tokenize = |reader: &TextReader| reader.tokenize(&text, pair.as_deref(), false);
            let texts = [tokenize(&readers[0])?, tokenize(&readers[1])?];
            chat.fitting(texts[1].clone().into())?;
            let numbers =
                labels_of(row, label_field.as_deref(), scoring == Scoring::Sigmoid).and_then(|(labels, _)| {
                    let unknown = labels.iter().find(|label| !names.contains(label));
                    let known = (0..names.len()).filter(|&at| labels.contains(&names[at])).collect();
                    unknown.map_or(Ok(known), |label| {
                        Err(format!("has the label {label:?}, which the teacher does not know"))
                    })
                });
            // Labels that were not asked for may be about something else.
            let labels = if label_field.is_some() { Some(numbers?) } else { numbers.ok() };
            Ok(vec![(Key::of(&text), Example { texts, labels })])
        })?;
        Ok(Self {
            split,
            teacher,
            logits: OnceCell::new(),
            temperature: temperature.unwrap_or(USUAL_TEMPERATURE),
            resources,
        })
    }

    /// The labels that these logits choose.
    fn decide(&self, logits: &[f32]) -> Vec<usize> {
        match self.teacher.labels.scoring {
            Scoring::Softmax => {
                Vec::from_iter((0..logits.len()).rev().max_by(|&a, &b| logits[a].total_cmp(&logits[b])))
            }
            _ => (0..logits.len()).filter(|&at| logits[at] > 0.0).collect(),
        }
    }

    fn loss(&self, reading: &Reading, example: usize, rows: usize) -> losses::Loss {
        let wanted = &self.logits.get().expect("training has begun")[example];
        losses::soft_labels(reading, wanted, self.teacher.labels.scoring, self.temperature, rows)
    }
}

impl Objective for SoftLabels<'_> {
    fn census(&self) -> &Census {
        &self.split.census
    }

    fn sequences(&self, example: usize) -> Vec<Sequence> {
        vec![self.split.training[example].texts[1].clone().into()]
    }

    fn begin(&self, _: &mut Pupil) -> Result<()> {
        if self.logits.get().is_none() {
            let (texts, progress) =
                (Vec::from_iter(self.split.all().map(|own| own.texts[0].clone())), self.resources.progress);
            progress.begin("Asking the teacher", texts.len() as u64);
            let logits =
                logits_of(&mut Encoder::load(self.teacher, self.resources.device)?, &texts, || progress.advance(1))?;
            self.logits.get_or_init(|| logits);
            progress.end();
        }
        Ok(())
    }

    fn lesson(&self, _: &mut Pupil, examples: &[usize], _: u64) -> Result<Lesson<'_>> {
        let (sequences, examples) = (examples.iter().flat_map(|&at| self.sequences(at)).collect(), examples.to_vec());
        Ok(Lesson::new(sequences, 1, move |at, own| self.loss(&own[0], examples[at], examples.len())))
    }

    fn validate(&self, pupil: &mut Pupil, _: bool) -> Result<Validation> {
        let (held_out, first) = (&self.split.held_out, self.split.training.len());
        let texts: Vec<Sequence> = held_out.iter().map(|own| own.texts[1].clone().into()).collect();
        let (readings, wanted) =
            (pupil.learner.read(&Vec::from_iter(&texts))?, self.logits.get().expect("training has begun"));
        let (mut loss, mut hits) = (0.0, [(); 3].map(|()| Vec::new()));
        for (at, (reading, example)) in (first..).zip(readings.iter().zip(held_out)) {
            let [own, teachers] = [&reading.values, &wanted[at]].map(|logits| self.decide(logits));
            loss += self.loss(reading, at, held_out.len()).0;
            hits[0].extend(example.labels.iter().map(|right| f64::from(own == *right)));
            hits[1].extend(example.labels.iter().map(|right| f64::from(teachers == *right)));
            hits[2].extend((self.teacher.labels.scoring != Scoring::Plain).then(|| f64::from(own == teachers)));
        }
        let names = [
            ("accuracy", "Accuracy"),
            ("teacher_accuracy", "The teacher's accuracy"),
            ("agreement", "Same answer as the teacher"),
        ];
        let figures = names.into_iter().zip(hits).filter(|(_, hits)| !hits.is_empty());
        Ok(Validation::by_loss(loss, figures.map(|((key, label), hits)| Figure::mean(key, label, Unit::Share, &hits))))
    }

    fn method(&self) -> Vec<String> {
        vec![format!(
            "The loss is the distance from the teacher's scores, at a temperature of {}. Labels in the data are used only to \
             measure; a teacher that was trained on the held-out rows looks better on them than it is.",
            self.temperature
        )]
    }

    fn outputs(&self) -> Outputs {
        Outputs::Pooled
    }

    fn with_head(&self, model: Checkpoint, seed: u64) -> Result<Checkpoint> {
        Ok(model.into_classifier(&self.teacher.labels.names, self.teacher.labels.scoring, seed)?)
    }

    fn describe_target(&self, _: usize) -> Option<String> {
        Some("The loss is on the teacher's scores for it.".into())
    }

    /// The two take turns, so that a busy machine slows both.
    fn against_teacher(&self, result: &Checkpoint) -> Result<Vec<(&'static str, Metric)>> {
        let (device, mut rates) = (self.resources.device, [Vec::new(), Vec::new()]);
        let mut encoders = [Encoder::load(self.teacher, device)?, Encoder::load(result, device)?];
        // The teacher's, since the two may cut a text differently.
        let tokens: usize = self.split.all().take(TIMED_TEXTS).map(|own| own.texts[0].ids.len()).sum();
        for side in (0..2 * TIMED_ROUNDS).map(|turn| turn % 2) {
            let texts: Vec<_> = self.split.all().take(TIMED_TEXTS).map(|own| own.texts[side].clone()).collect();
            let started = Instant::now();
            logits_of(&mut encoders[side], &texts, || ())?;
            rates[side].push(tokens as f64 / started.elapsed().as_secs_f64());
        }
        let [before, after] = rates.map(median);
        Ok(vec![("speed", metric("Tokens a second, teacher and student", Unit::TokensPerSecond, Some(before), after))])
    }
}
