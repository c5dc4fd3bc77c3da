//! What can be asked of the engine, and what it answers.

use std::sync::mpsc;

use hone_graph::Sampling;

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

/// The work that a request was spared. Unlike its tokens, this depends on what else the engine did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Savings {
    /// Prompt tokens that were found in the prefix cache.
    pub cached_tokens: usize,
    /// Tokens that speculation proposed, and those of them that the model chose too.
    pub guessed_tokens: usize,
    pub accepted_tokens: usize,
}

impl Savings {
    /// `None` if nothing was guessed.
    pub fn acceptance_rate(&self) -> Option<f64> {
        (self.guessed_tokens > 0).then(|| self.accepted_tokens as f64 / self.guessed_tokens as f64)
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
    Finished(Finish, Savings),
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
