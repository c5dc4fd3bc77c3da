//! A small model that guesses for a large one.

use std::sync::Arc;
use std::time::Instant;

use hone_graph::{Batch, Course, Run, Segment, Steering};
use hone_models::Checkpoint;

use super::odds::Odds;
use super::pace::Pace;
use crate::pages::{PageList, PagePool};
use crate::sequence::Sequence;
use crate::states::{Slot, Slots};
use crate::{Error, Model, Result};

const FIRST_CHANCE: f64 = 0.65;

pub struct DraftModel {
    pub(super) model: Model,
    context: usize,
    /// One of its steps, in steps of the large model: first the ratio of their bytes, then as measured.
    pub(super) cost: f64,
    first_cost: f64,
    pub(super) odds: Odds,
    /// If it has recurrent layers.
    slots: Option<Slots>,
}

impl DraftModel {
    /// Refuses a draft model whose tokens mean something else.
    pub fn check(draft: &Checkpoint, target: &Checkpoint) -> Result<()> {
        [draft, target].iter().try_for_each(|model| model.require_decoder("a draft model with"))?;
        match draft.first_other_token(target) {
            Some(id) => Err(Error::DraftVocabulary { draft: draft.name.clone(), target: target.name.clone(), id }),
            None => Ok(()),
        }
    }

    pub fn new(model: Model, context: usize, target: &Model) -> Self {
        let cost = model.plan().graph.weight_bytes() as f64 / target.plan().graph.weight_bytes() as f64;
        let slots = (model.plan().graph.state_bytes() > 0).then(Slots::default);
        Self { model, context, cost, first_cost: cost, odds: Odds::new(FIRST_CHANCE), slots }
    }

    /// A recurrent model goes back to its last state that had no guess in it.
    pub(super) fn rewind(&self, pages: &mut PageList) {
        if self.slots.is_some() {
            pages.draft_state.take_if(|(len, _)| *len > pages.draft_filled);
            pages.draft_filled = pages.draft_state.as_ref().map_or(0, |(len, _)| *len);
        }
    }

    /// Sure tokens, up to `end`, advance the sequence's own state. Guesses advance `trial`.
    fn course(&self, pages: &mut PageList, trial: &mut Option<Slot>, end: usize, is_guess: bool) -> Course {
        let Some(slots) = &self.slots else { return Course { len: end, ..Course::default() } };
        let resumes = trial.as_ref().or(pages.draft_state.as_ref().map(|(_, slot)| slot)).map(Slot::number);
        let slot = match is_guess {
            true => &*trial.get_or_insert_with(|| slots.take()),
            false => {
                let slot = pages.draft_state.take().map_or_else(|| slots.take(), |(_, slot)| slot);
                &pages.draft_state.insert((end, slot)).1
            }
        };
        Course { len: end, resumes, saves: vec![(end - pages.draft_filled, slot.number())], adapter: 0 }
    }

    /// A model that is not used is not timed, so a cost that came out too high would otherwise stay.
    pub(super) fn doubt_cost(&mut self) {
        self.cost = self.cost.midpoint(self.first_cost);
    }

    /// The most guesses that it can make for a sequence. Its embedding may have less padding than the large model's.
    pub(super) fn reach(&self, sequence: &Sequence) -> usize {
        let unread = &sequence.tokens[sequence.pages.draft_filled..];
        let knows_all = unread.iter().all(|&id| (id as usize) < self.model.vocabulary());
        if knows_all { self.context.saturating_sub(sequence.tokens.len()) } else { 0 }
    }

    /// Gives each sequence up to its count of guesses, below `vocabulary`. It reads at most `room` tokens in a run,
    /// so a sequence with much that it has not seen gets its first guess some steps later.
    pub(super) fn guess(
        &mut self,
        wanted: Vec<(&mut Sequence, usize)>,
        pages: &mut PagePool,
        pace: &Pace,
        room: usize,
        vocabulary: usize,
    ) -> Result<()> {
        let mut wanted: Vec<_> = wanted.into_iter().map(|(sequence, count)| (sequence, count, None)).collect();
        wanted.sort_by_key(|(sequence, ..)| sequence.tokens.len() - sequence.pages.draft_filled);
        while !wanted.is_empty() {
            let (mut batch, mut draws) = (Batch::default(), Vec::new());
            wanted.retain_mut(|(sequence, _, trial)| {
                let (start, known) = (sequence.pages.draft_filled, sequence.tokens.len());
                let unread = sequence.tokens.iter().chain(&sequence.guesses.tokens).skip(start);
                let tokens: Vec<_> = unread.take(room - batch.tokens.len()).copied().collect();
                let end = start + tokens.len();
                let guesses_now = end == known + sequence.guesses.tokens.len();
                if !tokens.is_empty() {
                    let course = self.course(&mut sequence.pages, trial, end, end > known);
                    let segment =
                        Segment { start, len: tokens.len(), pages: sequence.pages.ids.clone(), source_len: 0 };
                    batch.push_run(Run { tokens: &tokens, segment, course, outputs: guesses_now.into() });
                }
                sequence.pages.draft_filled = end;
                pages.note_draft_filled(&sequence.pages, end.min(known));
                // The same random number as the large model's makes the same choice likely at any temperature.
                let (row, ahead) = (draws.len(), sequence.guesses.tokens.len());
                draws.extend(guesses_now.then(|| sequence.draw(row, ahead, Steering::default())));
                guesses_now
            });
            let (device, width, started) = (Arc::clone(self.model.device()), self.model.vocabulary(), Instant::now());
            let mut chosen = device.sample(&self.model.run(&batch, &[])?[0], width, &draws)?.into_iter();
            if let Some(unit) = pace.unit().filter(|_| batch.tokens.len() == draws.len()) {
                let measured = started.elapsed().as_secs_f64() / unit / pace.step(draws.len());
                self.cost += 0.1 * (measured.min(2.0 * self.cost) - self.cost);
            }
            wanted.retain_mut(|(sequence, count, _)| {
                let (guess, before) = (chosen.next().flatten(), sequence.guesses.tokens.len());
                sequence.guesses.tokens.extend(guess.filter(|&id| (id as usize) < vocabulary));
                sequence.steerer.trim(&mut sequence.guesses.tokens);
                (before + 1..*count).contains(&sequence.guesses.tokens.len())
            });
        }
        Ok(())
    }
}
