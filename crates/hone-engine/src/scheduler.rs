//! Continuous batching: each step runs one token of every decoding request, and fills up with prompts or guesses.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use hone_graph::{Batch, Draw, PAGE_TOKENS};
use hone_models::Codec;

use crate::pages::PagePool;
use crate::sequence::Sequence;
use crate::speculation::{Decoded, Speculator};
use crate::{Error, Event, Limits, Listener, Model, Request, RequestError, Result, Speculation};

/// A request starts when its prompt fits, and takes pages as it grows. When they run out, the newest request gives
/// its own back and waits; the oldest never does, so every request ends.
pub struct Scheduler {
    model: Model,
    codec: Arc<Codec>,
    limits: Limits,
    waiting: VecDeque<Sequence>,
    /// Oldest first.
    running: Vec<Sequence>,
    pages: PagePool,
    speculator: Speculator,
    favours_short_prompts: bool,
    preemptions: usize,
}

/// A batch, with the draws for its outputs and the running sequences that they belong to.
#[derive(Default)]
struct Step {
    batch: Batch,
    draws: Vec<Draw>,
    drawing: Vec<usize>,
}

impl Scheduler {
    pub fn new(model: Model, codec: Arc<Codec>, limits: Limits, speculation: Speculation) -> Self {
        assert!(limits.context.div_ceil(PAGE_TOKENS) <= limits.kv_pages);
        assert!(limits.running.min(limits.step_tokens).min(limits.prompt_tokens_beside_streams) > 0);
        Self {
            model,
            codec,
            limits,
            waiting: VecDeque::new(),
            running: Vec::new(),
            pages: PagePool::new(limits.kv_pages, limits.shares_prefixes),
            speculator: Speculator::new(speculation, limits),
            favours_short_prompts: false,
            preemptions: 0,
        }
    }

    pub fn limits(&self) -> Limits {
        self.limits
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    pub fn running(&self) -> usize {
        self.running.len()
    }

    /// Pages that running requests hold. Those kept only for their prefix do not count.
    pub fn pages_in_use(&self) -> usize {
        self.pages.in_use()
    }

    /// How often a running request has been sent back to wait.
    pub fn preemptions(&self) -> usize {
        self.preemptions
    }

    pub fn submit(&mut self, request: Request, listener: Box<dyn Listener>) -> Result<(), RequestError> {
        self.limits.check(&request)?;
        self.enqueue(request, listener);
        Ok(())
    }

    /// Takes a request that [`Limits::check`] has passed.
    pub(crate) fn enqueue(&mut self, request: Request, listener: Box<dyn Listener>) {
        self.waiting.push_back(Sequence::new(request, listener, &self.codec, self.limits.context));
    }

    /// Runs one batch. A failure of the device ends the running requests, and the waiting ones go on.
    pub fn step(&mut self) {
        self.release_ended();
        self.preempt();
        self.admit();
        if let Err(error) = self.run_batch() {
            self.fail_running(&error);
        }
        self.release_ended();
        if self.is_idle() && self.pages.shrink() {
            self.model.clear_cache();
            self.speculator.clear_cache();
        }
    }

    pub(crate) fn fail_running(&mut self, error: &Error) {
        self.pages.forget_prefixes();
        for sequence in self.running.iter_mut().filter(|sequence| !sequence.is_done()) {
            sequence.close(Event::Failed(error.to_string()));
        }
    }

    fn release_ended(&mut self) {
        self.waiting.retain(|sequence| !sequence.has_ended());
        for mut ended in self.running.extract_if(.., |sequence| sequence.has_ended()) {
            self.pages.release(&mut ended.pages);
        }
    }

    /// Pages that the running requests need for the tokens that they have.
    fn promised_pages(&self) -> usize {
        self.running.iter().map(Sequence::missing_pages).sum()
    }

    fn preempt(&mut self) {
        while self.promised_pages() > self.pages.available()
            && let Some(mut newest) = self.running.pop()
        {
            self.pages.release(&mut newest.pages);
            self.waiting.push_front(newest);
            self.preemptions += 1;
        }
    }

    fn admit(&mut self) {
        while self.running.len() < self.limits.running.min(self.limits.step_tokens)
            && let Some(mut next) = self.waiting.pop_front()
        {
            self.pages.adopt(&mut next.pages, &next.tokens);
            // A spare page for each running request keeps a newcomer from being preempted at once.
            if self.promised_pages() + next.missing_pages() + self.running.len() > self.pages.available() {
                self.pages.release(&mut next.pages);
                return self.waiting.push_front(next);
            }
            self.running.push(next);
        }
    }

    fn run_batch(&mut self) -> Result<()> {
        let (streams, prompts): (Vec<_>, Vec<_>) =
            (0..self.running.len()).partition(|&i| self.running[i].unread() == 1);
        if self.running.is_empty() {
            return Ok(());
        }
        // Guesses use arithmetic that would otherwise wait for memory. Beside a prompt there is none to spare.
        let only_decodes = prompts.is_empty();
        if only_decodes {
            self.speculator.guess(&mut self.running, &mut self.pages)?;
        }
        let mut step = Step::default();
        streams.iter().for_each(|&index| self.add(&mut step, index, 1));
        self.add_prompts(&mut step, prompts);

        let (device, started) = (Arc::clone(self.model.device()), Instant::now());
        let chosen = device.sample(&self.model.run(&step.batch, &[])?[0], &step.draws)?;
        let decoded = Decoded { sequences: streams.len(), rows: step.draws.len(), time: started.elapsed() };
        self.speculator.note_step(only_decodes.then_some(decoded));
        let mut chosen = &chosen[..];
        for index in step.drawing {
            let rows = 1 + self.running[index].guesses.tokens.len();
            self.settle(index, chosen.split_off(..rows).expect("a row for each draw"));
        }
        Ok(())
    }

    /// Steps go in turn to the oldest prompt and to the shortest, so that neither kind waits for all of the other.
    fn add_prompts(&mut self, step: &mut Step, mut prompts: Vec<usize>) {
        let mut room = match step.batch.tokens.len() {
            0 => self.limits.step_tokens,
            streams => self.limits.prompt_tokens_beside_streams.min(self.limits.step_tokens.saturating_sub(streams)),
        };
        if self.favours_short_prompts {
            prompts.sort_by_key(|&index| self.running[index].unread());
        }
        self.favours_short_prompts ^= true;
        for index in prompts {
            let sequence = &mut self.running[index];
            self.pages.adopt(&mut sequence.pages, &sequence.tokens);
            let mut len = sequence.unread().min(room);
            room -= len;
            // A chunk that ends with a page leaves no part of one for a request with the same prefix to repeat.
            let overhang = (sequence.pages.filled + len) % PAGE_TOKENS;
            if len < sequence.unread() && overhang < len {
                len -= overhang;
            }
            if len > 0 {
                self.add(step, index, len);
            }
        }
    }

    /// Adds the next `len` unread tokens of a running sequence, and its guesses.
    fn add(&mut self, step: &mut Step, index: usize, len: usize) {
        let sequence = &mut self.running[index];
        let (start, end) = (sequence.pages.filled, sequence.pages.filled + len);
        let tokens = [&sequence.tokens[start..end], &sequence.guesses.tokens].concat();
        let draws = if end == sequence.tokens.len() { 1 + sequence.guesses.tokens.len() } else { 0 };
        self.pages.grow(&mut sequence.pages, start + tokens.len());
        step.batch.push(&tokens, start, sequence.pages.ids.clone(), draws);
        step.draws.extend((0..draws).map(|ahead| sequence.draw(ahead)));
        step.drawing.extend((draws > 0).then_some(index));
        sequence.pages.filled = end;
        self.pages.publish(&mut sequence.pages, &sequence.tokens);
        if sequence.tokens.len() == sequence.prompt_len {
            sequence.savings.cached_tokens = sequence.savings.cached_tokens.saturating_sub(len);
        }
    }

    /// Takes the model's own choices for as long as they were guessed, and one more. So guesses change no reply.
    fn settle(&mut self, index: usize, chosen: &[Option<u32>]) {
        let sequence = &mut self.running[index];
        let guesses = std::mem::take(&mut sequence.guesses.tokens);
        let right = guesses.iter().zip(chosen).take_while(|(guess, chosen)| Some(**guess) == **chosen).count();
        self.speculator.note_verdict(&sequence.guesses, guesses.len(), right);
        sequence.savings.guessed_tokens += guesses.len();
        for (row, token) in chosen[..=right].iter().enumerate() {
            sequence.pages.filled = sequence.tokens.len();
            sequence.savings.accepted_tokens += usize::from(row < right);
            match *token {
                Some(id) => sequence.accept(id, &self.codec),
                None => sequence.close(Event::Failed(Error::NotFinite.to_string())),
            }
            if sequence.is_done() {
                break;
            }
        }
        let filled = sequence.pages.filled;
        self.pages.truncate(&mut sequence.pages, filled);
        self.pages.publish(&mut sequence.pages, &sequence.tokens);
    }
}
