//! What can be asked of the engine, and what it answers.

use std::sync::mpsc;

use hone_graph::{PAGE_TOKENS, Sampling};
use hone_io::machine;

use crate::Model;

const MAX_STOP_STRINGS: usize = 16;
const MAX_STOP_BYTES: usize = 1024;

#[derive(Clone, Debug)]
pub struct Request {
    pub prompt: Vec<u32>,
    /// Without it, generation may fill the context.
    pub max_tokens: Option<usize>,
    pub sampling: Sampling,
    /// Generation ends before the first of these strings.
    pub stop: Vec<String>,
    /// Whether to go on past the model's stop tokens.
    pub ignore_eos: bool,
    /// Whether the reply is a text of its own, as in chat, and not the prompt's continuation.
    pub is_new_text: bool,
}

impl Request {
    pub fn new(prompt: Vec<u32>, sampling: Sampling) -> Self {
        Self { prompt, max_tokens: None, sampling, stop: Vec::new(), ignore_eos: false, is_new_text: false }
    }

    /// The checks that need no model.
    pub fn check_settings(&self) -> Result<(), RequestError> {
        let Sampling { temperature, top_p, .. } = self.sampling;
        let stops_fit = self.stop.len() <= MAX_STOP_STRINGS
            && self.stop.iter().all(|stop| (1..=MAX_STOP_BYTES).contains(&stop.len()));
        for (holds, name, rule) in [
            (temperature >= 0.0 && temperature.is_finite(), "temperature", "zero or more".to_owned()),
            ((0.0..=1.0).contains(&top_p), "top_p", "from 0 to 1".to_owned()),
            (self.max_tokens != Some(0), "max_tokens", "at least 1".to_owned()),
            (stops_fit, "stop", format!("at most {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_BYTES} bytes")),
        ] {
            if !holds {
                return Err(RequestError::Setting { name, rule });
            }
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// At a stop token or a stop string.
    Stop,
    /// At `max_tokens` or the end of the context.
    Length,
}

impl Finish {
    pub fn name(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::Length => "length",
        }
    }
}

/// A request gets its tokens, then exactly one `Finished` or `Failed`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// `text` may be empty, or include earlier tokens' text that was held back.
    Token {
        id: u32,
        text: String,
    },
    Finished(Finish),
    Failed(String),
}

/// Receives one request's events, on the engine's thread. It must not block.
pub trait Listener: Send {
    fn send(&mut self, event: Event);

    /// Once true, the request is dropped and its memory freed.
    fn is_gone(&self) -> bool {
        false
    }
}

impl Listener for mpsc::Sender<Event> {
    fn send(&mut self, event: Event) {
        mpsc::Sender::send(self, event).ok();
    }
}

/// A request that is refused before any work.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum RequestError {
    #[error("the prompt is empty")]
    EmptyPrompt,
    #[error("the prompt has {prompt} tokens, but the context holds {context}, reply included; shorten the prompt")]
    PromptTooLong { prompt: usize, context: usize },
    #[error(
        "the prompt has {prompt} tokens and {reply} more were asked for, but the context holds {context}; \
         shorten the prompt or ask for fewer tokens"
    )]
    ReplyTooLong { prompt: usize, reply: usize, context: usize },
    #[error("the prompt has the token id {id}, but the model has only {vocabulary} tokens")]
    UnknownToken { id: u32, vocabulary: usize },
    #[error("{name} must be {rule}")]
    Setting { name: &'static str, rule: String },
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most tokens in one sequence.
    pub context: usize,
    pub vocabulary: usize,
    /// The most tokens in one step. A longer prompt takes several, between which other requests decode.
    pub step_tokens: usize,
    /// The most requests that run together.
    pub running: usize,
    pub kv_pages: usize,
}

impl Limits {
    pub const STEP_TOKENS: usize = 256;

    /// Lets the cache have half of the memory that is still free, and shortens the context if that is too little.
    pub fn for_model(model: &Model, context: usize) -> Self {
        let budget = machine::available_memory().map_or(usize::MAX, |bytes| (bytes / 2) as usize);
        let kv_pages = (budget / (model.kv_bytes_per_token() * PAGE_TOKENS)).clamp(1, u32::MAX as usize);
        Self {
            context: context.min(kv_pages.saturating_mul(PAGE_TOKENS)),
            vocabulary: model.vocabulary(),
            step_tokens: Self::STEP_TOKENS,
            running: 64,
            kv_pages,
        }
    }

    pub fn check(&self, request: &Request) -> Result<(), RequestError> {
        let Self { context, vocabulary, .. } = *self;
        let prompt = request.prompt.len();
        request.check_settings()?;
        if let Some(&id) = request.prompt.iter().find(|&&id| id as usize >= vocabulary) {
            return Err(RequestError::UnknownToken { id, vocabulary });
        }
        match request.max_tokens {
            _ if prompt == 0 => Err(RequestError::EmptyPrompt),
            _ if prompt >= context => Err(RequestError::PromptTooLong { prompt, context }),
            Some(reply) if reply > context - prompt => Err(RequestError::ReplyTooLong { prompt, reply, context }),
            _ => Ok(()),
        }
    }
}
