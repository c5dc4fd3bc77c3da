//! Continuous batching: each step runs one token of every decoding request, and fills up with prompts.

use std::collections::VecDeque;
use std::sync::Arc;

use hone_graph::{Batch, Draw, PAGE_TOKENS, Sampling};
use hone_models::{Codec, TextStream};

use crate::stop::StopFilter;
use crate::{Error, Event, Finish, Limits, Listener, Model, Request, RequestError, Result};

struct Sequence {
    tokens: Vec<u32>,
    /// How many of the tokens are in the cache.
    cached: usize,
    /// The length at which generation ends.
    end: usize,
    pages: Vec<u32>,
    sampling: Sampling,
    ignore_eos: bool,
    text: TextStream,
    stops: StopFilter,
    listener: Box<dyn Listener>,
    done: bool,
}

impl Sequence {
    fn most_pages(&self) -> usize {
        self.end.div_ceil(PAGE_TOKENS)
    }

    fn accept(&mut self, id: u32, codec: &Codec) {
        self.tokens.push(id);
        let at_stop_token = !self.ignore_eos && codec.stop_tokens.contains(&id);
        let is_last = at_stop_token || self.tokens.len() == self.end;
        let mut text = if at_stop_token { String::new() } else { self.text.push(&codec.tokenizer.token_bytes(id)) };
        if is_last {
            text += &self.text.finish();
        }
        let (mut text, at_stop_string) = self.stops.push(&text);
        if is_last {
            text += &self.stops.finish();
        }
        self.listener.send(Event::Token { id, text });
        if at_stop_token || at_stop_string {
            self.close(Event::Finished(Finish::Stop));
        } else if is_last {
            self.close(Event::Finished(Finish::Length));
        }
    }

    fn close(&mut self, event: Event) {
        self.listener.send(event);
        self.done = true;
    }
}

/// A request starts only when the most pages it could need are unpromised, so it never runs out. It takes them one
/// by one as it grows, and an idle scheduler holds none, so memory follows what is really used.
pub struct Scheduler {
    model: Model,
    codec: Arc<Codec>,
    limits: Limits,
    waiting: VecDeque<Sequence>,
    running: Vec<Sequence>,
    free_pages: Vec<u32>,
    pages_made: u32,
}

impl Scheduler {
    pub fn new(model: Model, codec: Arc<Codec>, limits: Limits) -> Self {
        assert!(limits.context.div_ceil(PAGE_TOKENS) <= limits.kv_pages && limits.running.min(limits.step_tokens) > 0);
        let (waiting, running, free_pages) = Default::default();
        Self { model, codec, limits, waiting, running, free_pages, pages_made: 0 }
    }

    pub fn limits(&self) -> Limits {
        self.limits
    }

    pub fn codec(&self) -> &Arc<Codec> {
        &self.codec
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    pub fn running(&self) -> usize {
        self.running.len()
    }

    pub fn pages_in_use(&self) -> usize {
        self.pages_made as usize - self.free_pages.len()
    }

    pub fn submit(&mut self, request: Request, listener: Box<dyn Listener>) -> Result<(), RequestError> {
        self.limits.check(&request)?;
        self.enqueue(request, listener);
        Ok(())
    }

    /// Takes a request that [`Limits::check`] has passed.
    pub(crate) fn enqueue(&mut self, request: Request, listener: Box<dyn Listener>) {
        let Request { prompt, max_tokens, sampling, stop, ignore_eos, is_new_text } = request;
        self.waiting.push_back(Sequence {
            end: max_tokens.map_or(self.limits.context, |reply| prompt.len() + reply),
            tokens: prompt,
            cached: 0,
            pages: Vec::new(),
            sampling,
            ignore_eos,
            text: if is_new_text { TextStream::for_new_text(&self.codec.tokenizer) } else { TextStream::default() },
            stops: StopFilter::new(stop),
            listener,
            done: false,
        });
    }

    /// Runs one batch. A failure of the device ends the running requests, and the waiting ones go on.
    pub fn step(&mut self) {
        self.release_ended();
        self.admit();
        if let Err(error) = self.run_batch() {
            self.fail_running(&error);
        }
        self.release_ended();
        if self.is_idle() {
            (self.free_pages, self.pages_made) = (Vec::new(), 0);
            self.model.clear_cache();
        }
    }

    pub(crate) fn fail_running(&mut self, error: &Error) {
        for sequence in self.running.iter_mut().filter(|sequence| !sequence.done) {
            sequence.close(Event::Failed(error.to_string()));
        }
    }

    fn release_ended(&mut self) {
        self.waiting.retain(|sequence| !sequence.listener.is_gone());
        for ended in self.running.extract_if(.., |sequence| sequence.done || sequence.listener.is_gone()) {
            self.free_pages.extend(ended.pages.iter().rev());
        }
    }

    fn admit(&mut self) {
        let mut promised: usize = self.running.iter().map(Sequence::most_pages).sum();
        while self.running.len() < self.limits.running.min(self.limits.step_tokens)
            && let Some(next) = self.waiting.pop_front_if(|next| promised + next.most_pages() <= self.limits.kv_pages)
        {
            promised += next.most_pages();
            self.running.push(next);
        }
    }

    fn run_batch(&mut self) -> Result<()> {
        let uncached = |sequence: &Sequence| sequence.tokens.len() - sequence.cached;
        let mut room = self.limits.step_tokens - self.running.iter().filter(|sequence| uncached(sequence) == 1).count();
        let (mut batch, mut draws, mut drawing) = (Batch::default(), Vec::new(), Vec::new());
        for sequence in &mut self.running {
            let mut len = 1;
            if uncached(sequence) > 1 {
                len = uncached(sequence).min(room);
                room -= len;
            }
            if len == 0 {
                continue;
            }
            let (start, end) = (sequence.cached, sequence.cached + len);
            sequence.pages.resize_with(end.div_ceil(PAGE_TOKENS), || {
                self.free_pages.pop().unwrap_or_else(|| {
                    self.pages_made += 1;
                    self.pages_made - 1
                })
            });
            let draws_now = end == sequence.tokens.len();
            batch.push(&sequence.tokens[start..end], start, sequence.pages.clone(), draws_now.into());
            sequence.cached = end;
            if draws_now {
                draws.push(Draw { sampling: sequence.sampling, position: end });
                drawing.push(sequence);
            }
        }
        if batch.tokens.is_empty() {
            return Ok(());
        }
        let device = Arc::clone(self.model.device());
        let chosen = device.sample(&self.model.run(&batch, &[])?[0], &draws)?;
        for (sequence, token) in drawing.into_iter().zip(chosen) {
            match token {
                Some(id) => sequence.accept(id, &self.codec),
                None => sequence.close(Event::Failed(Error::NotFinite.to_string())),
            }
        }
        Ok(())
    }
}
