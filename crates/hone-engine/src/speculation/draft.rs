//! A small model that guesses for a large one.

use std::sync::Arc;
use std::time::Instant;

use hone_graph::Batch;
use hone_models::Checkpoint;

use super::odds::Odds;
use super::pace::Pace;
use crate::pages::PagePool;
use crate::sequence::Sequence;
use crate::{Error, Model, Result};

const FIRST_CHANCE: f64 = 0.65;

pub struct DraftModel {
    pub(super) model: Model,
    context: usize,
    /// One of its steps, in steps of the large model: first the ratio of their bytes, then as measured.
    pub(super) cost: f64,
    first_cost: f64,
    pub(super) odds: Odds,
}

impl DraftModel {
    /// Refuses a draft model whose tokens mean something else.
    pub fn check(draft: &Checkpoint, target: &Checkpoint) -> Result<()> {
        let differs = |&id: &u32| draft.codec.tokenizer.token_text(id) != target.codec.tokenizer.token_text(id);
        match (0..draft.vocabulary().max(target.vocabulary()) as u32).find(differs) {
            Some(id) => Err(Error::DraftVocabulary { draft: draft.name.clone(), target: target.name.clone(), id }),
            None => Ok(()),
        }
    }

    pub fn new(model: Model, context: usize, target: &Model) -> Self {
        let cost = model.plan().graph.weight_bytes() as f64 / target.plan().graph.weight_bytes() as f64;
        Self { model, context, cost, first_cost: cost, odds: Odds::new(FIRST_CHANCE) }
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
        mut wanted: Vec<(&mut Sequence, usize)>,
        pages: &mut PagePool,
        pace: &Pace,
        room: usize,
        vocabulary: usize,
    ) -> Result<()> {
        wanted.sort_by_key(|(sequence, _)| sequence.tokens.len() - sequence.pages.draft_filled);
        while !wanted.is_empty() {
            let (mut batch, mut draws) = (Batch::default(), Vec::new());
            wanted.retain_mut(|(sequence, _)| {
                let (start, known) = (sequence.pages.draft_filled, sequence.tokens.len());
                let unread = sequence.tokens.iter().chain(&sequence.guesses.tokens).skip(start);
                let tokens: Vec<_> = unread.take(room - batch.tokens.len()).copied().collect();
                let end = start + tokens.len();
                let guesses_now = end == known + sequence.guesses.tokens.len();
                if !tokens.is_empty() {
                    batch.push(&tokens, start, sequence.pages.ids.clone(), guesses_now.into());
                }
                sequence.pages.draft_filled = end;
                pages.note_draft_filled(&sequence.pages, end.min(known));
                // The same random number as the large model's makes the same choice likely at any temperature.
                draws.extend(guesses_now.then(|| sequence.draw(sequence.guesses.tokens.len())));
                guesses_now
            });
            let (device, started) = (Arc::clone(self.model.device()), Instant::now());
            let mut chosen = device.sample(&self.model.run(&batch, &[])?[0], &draws)?.into_iter();
            if let Some(unit) = pace.unit().filter(|_| batch.tokens.len() == draws.len()) {
                let measured = started.elapsed().as_secs_f64() / unit / pace.step(draws.len());
                self.cost += 0.1 * (measured.min(2.0 * self.cost) - self.cost);
            }
            wanted.retain_mut(|(sequence, count)| {
                let guess = chosen.next().flatten().filter(|&id| (id as usize) < vocabulary);
                sequence.guesses.tokens.extend(guess);
                guess.is_some() && sequence.guesses.tokens.len() < *count
            });
        }
        Ok(())
    }
}
