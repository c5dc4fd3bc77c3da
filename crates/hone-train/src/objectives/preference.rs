//! Learning from a chosen reply and a rejected one: by DPO, or as a reward model that scores each.

use std::cell::OnceCell;

use hone_engine::TextReader;
use hone_io::rows::PlainText;
use hone_models::{Checkpoint, Scoring};
use hone_report::Unit;

use super::{Lesson, Objective, Pupil, Work};
use crate::data::{Census, Chat, Split, Unusable};
use crate::figures::{Figure, Validation};
use crate::losses::{self, sum};
use crate::{Outputs, Reading, Result, Sequence, Settings};

struct Pair {
    sequences: [Sequence; 2],
    /// Their log-probabilities under the model that training started from.
    reference: OnceCell<[f64; 2]>,
}

pub(super) struct Preferences {
    split: Split<Pair>,
    /// `None` for a reward model.
    beta: Option<f32>,
}

fn scorer(model: Checkpoint, seed: u64) -> Result<Checkpoint> {
    // One that already gives a single score keeps its head.
    let names = if model.labels.names.len() == 1 { model.labels.names.clone() } else { vec!["reward".into()] };
    Ok(model.into_classifier(&names, Scoring::Plain, seed)?)
}

/// Counts a tie as half.
fn won(margin: f64) -> f64 {
    if margin == 0.0 { 0.5 } else { f64::from(margin > 0.0) }
}

impl Preferences {
    pub(super) fn read(model: &Checkpoint, settings: &Settings, beta: Option<f32>) -> Result<Self> {
        let reader =
            beta.is_none().then(|| scorer(model.clone(), 0).map(|scorer| TextReader::of(&scorer))).transpose()?;
        let chat =
            Chat::new(model, &settings.data, reader.as_ref().map_or(model.context, |reader| reader.most_tokens))?;
        let mut options = chat.read_options(PlainText::Structured);
        options.wanted.extend(["chosen", "rejected"].map(String::from));
        let split = Split::read(settings, &options, chat.max_length, |row| {
            row.require("rejected")?;
            let exchange = chat.exchange(row)?;
            if exchange.response.is_none() && row.get("chosen").is_none() {
                return Err(
                    format!("has no \"chosen\"; name one of these with --response-field: {}", row.names()).into()
                );
            }
            let sequence = |reply: &Option<String>| {
                let reply = reply.as_deref().filter(|reply| !reply.trim().is_empty()).ok_or(Unusable::Empty)?;
                match &reader {
                    Some(reader) => chat.fitting(exchange.for_scoring(reply, &chat.codec, reader)?.into()),
                    None => chat.replying(&exchange, reply),
                }
            };
            let sequences = [sequence(&exchange.response)?, sequence(&exchange.rejected)?];
            // Equal replies say nothing.
            if sequences[0] == sequences[1] {
                Err(Unusable::Empty)
            } else {
                Ok(vec![(exchange.key(), Pair { sequences, reference: OnceCell::new() })])
            }
        })?;
        Ok(Self { split, beta })
    }

    fn lesson_of<'a>(&self, pupil: &mut Pupil, pairs: Vec<&'a Pair>) -> Result<Lesson<'a>> {
        if let Some(reference) = &mut pupil.reference {
            let unknown: Vec<_> = pairs.iter().filter(|pair| pair.reference.get().is_none()).collect();
            let readings = reference.read(&Vec::from_iter(unknown.iter().flat_map(|pair| &pair.sequences)))?;
            for (pair, own) in unknown.into_iter().zip(readings.chunks(2)) {
                pair.reference.get_or_init(|| [0, 1].map(|side| sum(&own[side].logprobs)));
            }
        }
        let (sequences, beta) = (pairs.iter().flat_map(|pair| pair.sequences.clone()).collect(), self.beta);
        Ok(Lesson::new(sequences, 2, move |index, own| match beta.zip(pairs[index].reference.get()) {
            Some((beta, reference)) => losses::dpo(own, *reference, beta, pairs.len()),
            None => losses::ranking(own, pairs.len()),
        }))
    }
}

impl Objective for Preferences {
    fn census(&self) -> &Census {
        &self.split.census
    }

    fn sequences(&self, example: usize) -> Vec<Sequence> {
        self.split.training[example].sequences.to_vec()
    }

    fn lesson(&self, pupil: &mut Pupil, examples: &[usize], _: u64) -> Result<Lesson<'_>> {
        self.lesson_of(pupil, examples.iter().map(|&example| &self.split.training[example]).collect())
    }

    fn validate(&self, pupil: &mut Pupil, _: bool) -> Result<Validation> {
        let mut lesson = self.lesson_of(pupil, self.split.held_out.iter().collect())?;
        let readings = pupil.learner.read(&Vec::from_iter(&lesson.sequences))?;
        let loss = readings.chunks(2).enumerate().map(|(index, own)| (lesson.loss)(index, own).0).sum();
        let share = |key, label, margin: &dyn Fn(&Pair, &[Reading]) -> f64| {
            let wins = self.split.held_out.iter().zip(readings.chunks(2)).map(|(pair, own)| won(margin(pair, own)));
            Figure::mean(key, label, Unit::Share, &wins.collect::<Vec<_>>())
        };
        let accuracy = share("preference_accuracy", "Preference accuracy", &|pair, own| match pair.reference.get() {
            Some(reference) => losses::margin(own, *reference),
            None => f64::from(own[0].values[0] - own[1].values[0]),
        });
        let mean = |own: &Reading| sum(&own.logprobs) / own.logprobs.len() as f64;
        let likelier = self
            .beta
            .map(|_| share("chosen_likelier", "Chosen is likelier per token", &|_, own| mean(&own[0]) - mean(&own[1])));
        // What a model must beat to have learnt more than length.
        let longer = share("chosen_longer", "Chosen is longer", &|pair, _| {
            pair.sequences[0].tokens.len() as f64 - pair.sequences[1].tokens.len() as f64
        });
        Ok(Validation::by_loss(loss, [Some(accuracy), likelier, Some(longer)].into_iter().flatten()))
    }

    fn method(&self) -> Vec<String> {
        vec![match self.beta {
            Some(_) => "A pair counts as right if its chosen reply has gained more log-probability since the start than its rejected one, and a tie as half.",
            None => "A pair counts as right if its chosen reply gets the higher score.",
        }.into()]
    }

    fn outputs(&self) -> Outputs {
        if self.beta.is_some() { Outputs::Logprobs } else { Outputs::Pooled }
    }

    fn with_head(&self, model: Checkpoint, seed: u64) -> Result<Checkpoint> {
        if self.beta.is_some() { Ok(model) } else { scorer(model, seed) }
    }

    fn begin(&self, pupil: &mut Pupil) -> Result<()> {
        pupil.reference = self.beta.map(|_| pupil.learner.frozen_copy()).transpose()?;
        Ok(())
    }

    fn work(&self, rows: f64, _: usize) -> Work {
        Work { read: if self.beta.is_some() { rows } else { 0.0 }, learnt: rows }
    }

    fn describe_target(&self, _: usize) -> Option<String> {
        Some("The first is chosen, and the second rejected.".into())
    }
}
