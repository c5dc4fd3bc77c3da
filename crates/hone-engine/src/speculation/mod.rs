//! Speculative decoding: tokens are guessed ahead, and the model checks them all in one step.
//!
//! A guess is made only if it is expected to raise the tokens per second of the whole step, from how often such
//! guesses have been right and what a row and a draft step have cost.

mod draft;
mod lookup;
mod odds;
mod pace;

use hone_graph::PAGE_TOKENS;

pub use self::draft::DraftModel;
use self::lookup::Lookup;
pub(crate) use self::pace::Decoded;
use self::pace::Pace;
use crate::pages::PagePool;
use crate::sequence::Sequence;
use crate::{Limits, Result};

/// The share of time in which a draft model that does not pay is tried again.
const RETRY_SHARE: f64 = 0.01;
/// About the share of decoding time that a draft model saves: reading a prompt must cost it less.
const USUAL_SAVING: f64 = 0.3;

pub struct Speculation {
    /// Whether to guess from the request's own earlier tokens.
    pub lookup: bool,
    pub draft: Option<DraftModel>,
    /// The most guesses for one request in one step.
    pub most_guesses: usize,
    /// Without this, every step makes all the guesses that it can, whatever they cost.
    pub backs_off: bool,
}

impl Speculation {
    pub const MOST_GUESSES: usize = 15;
    pub const OFF: Self = Self { lookup: false, draft: None, most_guesses: Self::MOST_GUESSES, backs_off: true };
}

/// One sequence's part in speculation.
#[derive(Default)]
pub(crate) struct Guesses {
    /// For the coming step.
    pub tokens: Vec<u32>,
    /// How many of them have been found right.
    pub right: usize,
    by_draft_model: bool,
    lookup: Lookup,
}

pub(crate) struct Speculator {
    settings: Speculation,
    limits: Limits,
    pace: Pace,
    /// Time saved up for trying the draft model again, in steps.
    allowance: f64,
}

/// What a step is expected to give and to take, with the guesses chosen so far.
struct Outlook {
    tokens: f64,
    cost: f64,
}

impl Outlook {
    fn gains_by(&self, chance: f64, cost: f64) -> bool {
        chance * self.cost > self.tokens * cost
    }
}

impl Speculator {
    pub(crate) fn new(settings: Speculation, limits: Limits) -> Self {
        Self { settings, limits, pace: Pace::default(), allowance: 0.0 }
    }

    pub(crate) fn clear_cache(&mut self) {
        self.settings.draft.iter_mut().for_each(|draft| draft.model.clear_cache());
    }

    /// `step` is `None` if it read part of a prompt.
    pub(crate) fn note_step(&mut self, step: Option<Decoded>) {
        self.pace.note(step);
        self.allowance += step.map_or(0.0, |step| RETRY_SHARE * self.pace.step(step.rows));
    }

    /// Ends a sequence's guesses. Those after a wrong one say nothing.
    pub(crate) fn note_verdict(&mut self, guesses: &mut Guesses) {
        let (count, right) = (std::mem::take(&mut guesses.tokens).len(), std::mem::take(&mut guesses.right));
        if let Some(draft) = self.settings.draft.as_mut().filter(|_| guesses.by_draft_model) {
            (0..count.min(right + 1)).for_each(|index| draft.odds.note(index < right));
        }
    }

    /// Sets the guesses of sequences that are all decoding, and gives them the pages for those.
    pub(crate) fn guess(&mut self, sequences: &mut [Sequence], pages: &mut PagePool) -> Result<()> {
        let rows: usize = sequences.iter().map(|sequence| sequence.beams().max(1)).sum();
        let mut outlook = Outlook { tokens: sequences.len() as f64, cost: self.pace.step(rows) };
        let mut spare_rows = self.limits.most_outputs().saturating_sub(rows).min(self.limits.guesses);
        let mut spare_pages =
            pages.available() - sequences.iter().map(|sequence| sequence.missing_pages(pages)).sum::<usize>();
        let mut drafting = Vec::new();
        for sequence in sequences.iter_mut().filter(|sequence| sequence.may_guess()) {
            let len = sequence.tokens.len();
            let in_pages = len.next_multiple_of(PAGE_TOKENS).saturating_add(spare_pages.saturating_mul(PAGE_TOKENS));
            let same_frequencies = self.limits.long_beyond.filter(|&short| len <= short).unwrap_or(usize::MAX);
            let most = self
                .settings
                .most_guesses
                .min(spare_rows)
                .min(in_pages.min(same_frequencies).min(sequence.end - 1) - len);
            self.settings.draft.iter().for_each(|draft| draft.rewind(&mut sequence.pages));
            let mut count = self.guess_by_lookup(sequence, most, &mut outlook);
            sequence.guesses.by_draft_model = count == 0;
            if count == 0 {
                count = self.count_for_draft_model(sequence, most, &mut outlook);
            }
            spare_rows -= count;
            spare_pages -= pages.missing(&sequence.pages, len + count) - sequence.missing_pages(pages);
            pages.grow(&mut sequence.pages, len + count);
            if sequence.guesses.by_draft_model && count > 0 {
                drafting.push((sequence, count));
            }
        }
        match &mut self.settings.draft {
            Some(draft) => draft.guess(drafting, pages, &self.pace, self.limits.step_tokens, self.limits.vocabulary),
            None => Ok(()),
        }
    }

    /// How many guesses are worth `cost` each, given each one's chance if those before it are right.
    fn count_worthwhile(&self, chances: impl Iterator<Item = f64>, cost: f64, outlook: &mut Outlook) -> usize {
        let mut chance = 1.0;
        let worthwhile = chances.take_while(|next| {
            chance *= next;
            let is_worthwhile = !self.settings.backs_off || outlook.gains_by(chance, cost);
            if is_worthwhile {
                *outlook = Outlook { tokens: outlook.tokens + chance, cost: outlook.cost + cost };
            }
            is_worthwhile
        });
        worthwhile.count()
    }

    fn guess_by_lookup(&self, sequence: &mut Sequence, most: usize, outlook: &mut Outlook) -> usize {
        if !self.settings.lookup {
            return 0;
        }
        let lookup = &mut sequence.guesses.lookup;
        lookup.follow(&sequence.tokens, sequence.prompt_len);
        let rival = self.settings.draft.as_ref().map_or(0.0, |draft| draft.odds.chance() - draft.cost);
        if lookup.chance(0).is_none_or(|chance| chance < rival) {
            return 0;
        }
        let count = self.count_worthwhile((0..most).filter_map(|ahead| lookup.chance(ahead)), self.pace.row, outlook);
        sequence.guesses.tokens = lookup.guesses(&sequence.tokens, count);
        sequence.steerer.trim(&mut sequence.guesses.tokens);
        sequence.guesses.tokens.len()
    }

    fn count_for_draft_model(&mut self, sequence: &Sequence, most: usize, outlook: &mut Outlook) -> usize {
        let Some(draft) = &self.settings.draft else { return 0 };
        let (most, cost) = (most.min(draft.reach(sequence)), self.pace.row + draft.cost);
        let catching_up = draft.cost * self.pace.row * (sequence.tokens.len() - sequence.pages.draft_filled) as f64;
        let has_time_left = catching_up < USUAL_SAVING * (sequence.end - sequence.tokens.len()) as f64;
        if most == 0 || (self.settings.backs_off && !has_time_left) {
            return 0;
        }
        let count = self.count_worthwhile(std::iter::repeat_n(draft.odds.chance(), most), cost, outlook);
        if count == 0 && self.allowance >= cost + catching_up {
            self.allowance = 0.0;
            self.settings.draft.iter_mut().for_each(DraftModel::doubt_cost);
            return 1;
        }
        count
    }
}
