//! Asking a model for one whole reply, whether it runs here or behind a URL.

use std::sync::{Arc, mpsc};
use std::time::Instant;

use hone_graph::Sampling;
use hone_models::{Codec, Conversation, Piece, ReplyLayout, ReplyParser, Thinking};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Constraint, Engine, Error, Event, Finish, Request, Result, Window};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub enum Prompt {
    /// To be continued as it is.
    Text(String),
    /// Messages in OpenAI's shape.
    Chat(Vec<Value>),
}

/// The model's own sampling settings and penalties do not apply.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Question {
    pub prompt: Prompt,
    pub max_tokens: Option<usize>,
    pub temperature: f32,
    pub seed: u64,
    pub stop: Vec<String>,
    /// A JSON Schema that the reply must follow. A model that runs here then does not think first.
    pub schema: Option<Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    /// Without any thinking.
    pub text: String,
    /// `None` if a server does not count them.
    pub prompt_tokens: Option<u64>,
    pub completion_tokens: Option<u64>,
    pub seconds: f64,
    pub was_cut_off: bool,
}

/// Many threads may ask at once.
pub trait Respondent: Sync {
    fn answer(&self, question: &Question) -> Result<Answer>;
}

impl Question {
    /// Its prompt's tokens, and the thinking that a reply may have.
    pub fn encode(&self, codec: &Codec, context: usize) -> Result<(Vec<u32>, Option<Thinking>)> {
        let messages = match &self.prompt {
            Prompt::Text(text) => return Ok((codec.encode_prompt(text, context)?, None)),
            Prompt::Chat(messages) => messages.clone(),
        };
        let mut conversation = Conversation { messages, ..Conversation::default() };
        conversation.variables.extend(self.schema.as_ref().map(|_| ("enable_thinking".into(), false.into())));
        let (tokens, thinking) = codec.encode_conversation(conversation, context)?;
        Ok((tokens, thinking.filter(|_| self.schema.is_none())))
    }
}

impl Engine {
    fn submit_in_turn(&self, request: &Request) -> Result<mpsc::Receiver<Event>> {
        let (sender, events) = mpsc::channel();
        while let Err(error) = self.submit(request.clone(), sender.clone()) {
            let Error::QueueFull = error else { return Err(error) };
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        Ok(events)
    }

    /// The log-probability of each of the window's targets, between other requests.
    pub fn likelihoods(&self, window: &Window) -> Result<Vec<f32>> {
        let prompt = Request::new(window.tokens.clone(), Sampling::GREEDY);
        match self.submit_in_turn(&Request { max_tokens: Some(0), prompt_logprobs: Some(0), ..prompt })?.recv() {
            Ok(Event::PromptLogprobs(all)) => Ok(all[window.scored_from - 1..].iter().map(|own| own.logprob).collect()),
            Ok(Event::Failed(problem)) => Err(Error::Engine(problem)),
            _ => Err(Error::Engine("its thread has ended".into())),
        }
    }
}

impl Respondent for Engine {
    fn answer(&self, question: &Question) -> Result<Answer> {
        let started = Instant::now();
        let (prompt, thinking) = question.encode(self.codec(), self.limits().context)?;
        let (layout, prompt_tokens) = (ReplyLayout { thinking, calls: None }, prompt.len() as u64);
        let constraint = question.schema.clone().map(Constraint::JsonSchema);
        let request = Request {
            max_tokens: question.max_tokens,
            stop: question.stop.clone(),
            grammar: constraint.map(|constraint| self.grammars().compile(&constraint)).transpose()?,
            spelt_out: layout.marks().into_iter().filter_map(|mark| self.codec().tokenizer.token_id(mark)).collect(),
            is_new_text: matches!(question.prompt, Prompt::Chat(_)),
            ..Request::new(
                prompt,
                Sampling { temperature: question.temperature, seed: question.seed, ..Sampling::GREEDY },
            )
        };
        let events = self.submit_in_turn(&request)?;
        let (mut parser, mut pieces, mut tokens) = (ReplyParser::new(Arc::new(layout)), Vec::new(), 0);
        let was_cut_off = loop {
            match events.recv().map_err(|_| Error::Engine("its thread has ended".into()))? {
                Event::Token { text, .. } => {
                    pieces.extend(parser.push(&text));
                    tokens += 1;
                }
                Event::Finished(finish, _) => break finish == Finish::Length,
                Event::Failed(problem) => return Err(Error::Engine(problem)),
                Event::PromptLogprobs(_) | Event::Logprobs(_) => {}
            }
        };
        pieces.extend(parser.finish(was_cut_off));
        let text =
            pieces.into_iter().filter_map(|piece| if let Piece::Answer(text) = piece { Some(text) } else { None });
        Ok(Answer {
            text: text.collect(),
            prompt_tokens: Some(prompt_tokens),
            completion_tokens: Some(tokens),
            seconds: started.elapsed().as_secs_f64(),
            was_cut_off,
        })
    }
}
