//! The replies to a request as they come, divided into thinking, answer and calls.

use std::sync::Arc;
use std::time::Instant;

use hone_engine::{Event, Finish, Request, Savings};
use hone_graph::Logprobs;
use hone_models::{Piece, ReplyLayout, ReplyParser, TextStream, Tokenizer};
use hone_ops::Timing;
use serde_json::{Map, Value};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::listener::{Channel, News, Progress};
use super::logprobs::{Scored, Wanted};
use super::{Ending, Order, Relay};
use crate::call::Call;
use crate::error::{ApiError, Result};
use crate::models::Served;

/// Dropping it cancels whatever is unfinished.
pub(crate) struct Replies {
    pub call: Arc<Call>,
    pub model: Arc<Served>,
    /// `None` if they are relayed.
    pub tokenizer: Option<Arc<Tokenizer>>,
    pub wanted: Wanted,
    /// For each prompt, `n` of them.
    pub choices: Vec<Choice>,
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
    pub thinking_tokens: usize,
    /// Further fields of the response, known at its end.
    extras: Map<String, Value>,
    /// For each prompt.
    savings: Vec<Savings>,
    keeps_stop_string: bool,
    keeps_thinking: bool,
    news: UnboundedReceiver<(usize, Instant, News)>,
    /// When it was submitted, left the queue, had its first token and had its latest event.
    times: [Option<Instant>; 4],
}

pub(crate) struct Choice {
    /// Those whose log-probabilities have not been sent yet.
    pub tokens: Vec<Scored>,
    pub prompt_logprobs: Option<Arc<[Logprobs]>>,
    pub finish: Option<Finish>,
    pub stop_string: Option<String>,
    pub calls: usize,
    /// Whether a rail ended it.
    pub is_blocked: bool,
    parser: ReplyParser,
    echo: String,
    /// The characters of all its tokens so far.
    offset: usize,
    characters: TextStream,
}

/// More of a choice, or its end.
pub(crate) struct Update {
    pub index: usize,
    pub pieces: Vec<Piece>,
}

impl Choice {
    fn new(layout: &Arc<ReplyLayout>) -> Self {
        let (tokens, prompt_logprobs, finish, stop_string, calls, is_blocked, echo, offset, characters) =
            Default::default();
        let parser = ReplyParser::new(Arc::clone(layout));
        Self { tokens, prompt_logprobs, finish, stop_string, calls, is_blocked, parser, echo, offset, characters }
    }

    /// Notes where a token starts, and gives its text.
    fn place(&mut self, token: u32, logprobs: Option<Logprobs>, tokenizer: &Tokenizer) -> String {
        self.tokens.push(Scored { token, offset: self.offset, logprobs });
        let text = self.characters.push(&tokenizer.token_bytes(token));
        self.offset += text.chars().count();
        text
    }

    /// The same for a token of the prompt. A control token is spelt out, as it was sent.
    fn echo(&mut self, token: u32, tokenizer: &Tokenizer) -> String {
        let text = self.place(token, None, tokenizer);
        let name = tokenizer.token_text(token).filter(|name| tokenizer.is_control(name)).unwrap_or_default();
        self.offset += name.chars().count();
        text + &name
    }

    /// As OpenAI gives it.
    pub(crate) fn finish_reason(&self) -> Option<&'static str> {
        self.finish.map(|finish| match finish {
            _ if self.is_blocked => "content_filter",
            Finish::Stop if self.calls > 0 => "tool_calls",
            _ => finish.name(),
        })
    }
}

impl Order {
    pub(super) fn submit(self, call: &Arc<Call>) -> Result<Replies> {
        let Self { model, route, request, prompts, replies, wanted, layout, keeps_stop_string, keeps_thinking } = self;
        let ((sender, news), engine) = (unbounded_channel(), model.engine()?);
        let (tokenizer, submitted) = (Arc::clone(&engine.codec().tokenizer), Instant::now());
        let leading = engine.codec().leading_token;
        let choice = |prompt: &Vec<u32>| {
            let mut choice = Choice::new(&layout);
            if wanted.echo {
                choice.characters = TextStream::for_new_text(&tokenizer);
                let (added, own) =
                    prompt.split_at(usize::from(leading.is_some_and(|token| prompt.starts_with(&[token]))));
                added.iter().for_each(|&token| drop(choice.place(token, None, &tokenizer)));
                choice.echo = own.iter().map(|&token| choice.echo(token, &tokenizer)).collect();
            }
            choice
        };
        let choices = prompts.iter().flat_map(|prompt| std::iter::repeat_n(prompt, replies)).map(choice).collect();
        let (prompt_tokens, savings) = (prompts.iter().map(Vec::len).sum(), vec![Savings::default(); prompts.len()]);
        for (number, prompt) in prompts.into_iter().enumerate() {
            let channel = |reply: usize| Channel {
                index: number * replies + reply,
                sender: sender.clone(),
                meters: Arc::clone(&model.meters),
                arrived: call.started,
                prompt_tokens: (reply == 0).then_some(prompt.len()),
                progress: Progress::default(),
            };
            let channels = (0..replies).map(channel).collect();
            let queued = engine.submit_many(Request { prompt, adapter: model.adapter(), ..request.clone() }, channels);
            queued.map_err(|error| ApiError::from_engine(error, route.prompt_field()))?;
        }
        Ok(Replies {
            call: Arc::clone(call),
            model,
            tokenizer: Some(tokenizer),
            wanted,
            choices,
            prompt_tokens,
            completion_tokens: 0,
            thinking_tokens: 0,
            extras: Map::new(),
            savings,
            keeps_stop_string,
            keeps_thinking,
            news,
            times: [Some(submitted), None, None, None],
        })
    }
}

impl Replies {
    /// One reply, made of what the relay is given.
    pub(crate) fn relayed(call: &Arc<Call>, model: &Arc<Served>) -> (Relay, Self) {
        let (sender, news) = unbounded_channel();
        let replies = Self {
            call: Arc::clone(call),
            model: Arc::clone(model),
            tokenizer: None,
            wanted: Wanted::default(),
            choices: vec![Choice::new(&Arc::default())],
            prompt_tokens: 0,
            completion_tokens: 0,
            thinking_tokens: 0,
            extras: Map::new(),
            savings: vec![Savings::default()],
            keeps_stop_string: false,
            keeps_thinking: true,
            news,
            times: [None; 4],
        };
        (Relay(sender), replies)
    }

    /// Adds what the guard has to say, such as citations.
    pub(crate) fn with_extras(&self, mut response: Value) -> Value {
        self.extras.iter().for_each(|(name, value)| response[name] = value.clone());
        response
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.choices.iter().all(|choice| choice.finish.is_some())
    }

    pub(crate) fn savings(&self) -> Savings {
        self.savings.iter().fold(Savings::default(), |mut all, own| {
            all.add_reply(Savings { cached_tokens: all.cached_tokens + own.cached_tokens, ..*own });
            all
        })
    }

    /// Waits until a choice has more to say or has ended.
    pub(crate) async fn next(&mut self) -> Result<Update> {
        loop {
            let (index, at, news) =
                self.news.recv().await.ok_or_else(|| ApiError::internal("the engine dropped the request"))?;
            let mut pieces = self.take(index, at, news)?;
            pieces.retain(|piece| self.keeps_thinking || !matches!(piece, Piece::Thinking(_)));
            let choice = &mut self.choices[index];
            choice.calls += pieces.iter().filter(|piece| matches!(piece, Piece::Call(_))).count();
            if !pieces.is_empty() || choice.finish.is_some() {
                pieces.splice(
                    ..0,
                    Some(std::mem::take(&mut choice.echo)).filter(|echo| !echo.is_empty()).map(Piece::Answer),
                );
                return Ok(Update { index, pieces });
            }
        }
    }

    fn take(&mut self, index: usize, at: Instant, news: News) -> Result<Vec<Piece>> {
        let (prompt, choice) = (index / (self.choices.len() / self.savings.len()), &mut self.choices[index]);
        self.times[3] = Some(at);
        match news {
            News::Start => _ = self.times[1].get_or_insert(at),
            News::StopString(stop) => choice.stop_string = Some(stop),
            News::Event(Event::PromptLogprobs(all)) => {
                choice
                    .tokens
                    .iter_mut()
                    .skip(1)
                    .zip(all.iter())
                    .for_each(|(echoed, found)| echoed.logprobs = Some(found.clone()));
                choice.prompt_logprobs = Some(all);
            }
            News::Event(Event::Logprobs(found)) => {
                drop(self.tokenizer.as_ref().map(|own| choice.place(found.token, Some(found), own)))
            }
            News::Event(Event::Token { text, .. }) => {
                self.times[2].get_or_insert(at);
                self.completion_tokens += 1;
                self.thinking_tokens += usize::from(choice.parser.is_thinking());
                return Ok(choice.parser.push(&text));
            }
            News::Event(Event::Finished(finish, savings)) => {
                choice.finish = Some(finish);
                self.savings[prompt].add_reply(savings);
                let stop = choice.stop_string.as_deref().filter(|_| self.keeps_stop_string).unwrap_or_default();
                let was_cut_off = finish == Finish::Length || choice.stop_string.is_some();
                return Ok([choice.parser.push(stop), choice.parser.finish(was_cut_off)].concat());
            }
            News::Event(Event::Failed(problem)) => return Err(ApiError::internal(problem)),
            News::Piece(piece) => {
                self.times[2].get_or_insert(at);
                return Ok(vec![piece]);
            }
            News::End(ending) => {
                let Ending { was_cut_off, is_blocked, stop_string, tokens, savings, extras } = *ending;
                choice.finish = Some(if was_cut_off { Finish::Length } else { Finish::Stop });
                (choice.is_blocked, choice.stop_string, self.savings[0], self.extras) =
                    (is_blocked, stop_string, savings, extras);
                [self.prompt_tokens, self.completion_tokens, self.thinking_tokens] = tokens;
            }
            News::Error(error) => return Err(*error),
        }
        Ok(Vec::new())
    }

    /// All of each choice, with text of one kind joined.
    pub(crate) async fn gather(&mut self) -> Result<Vec<Vec<Piece>>> {
        let mut all = vec![Vec::new(); self.choices.len()];
        while !self.is_finished() {
            let Update { index, pieces } = self.next().await?;
            pieces.into_iter().for_each(|piece| _ = super::telling::append(&mut all[index], piece));
        }
        Ok(all)
    }
}

impl Drop for Replies {
    fn drop(&mut self) {
        let (mut record, [submitted, started, first, last]) = (self.call.record(), self.times);
        let between = |from: Option<Instant>, to: Option<Instant>| Some(to? - from?);
        if submitted.is_some() || self.is_finished() {
            (record.prompt_tokens, record.completion_tokens) = (Some(self.prompt_tokens), Some(self.completion_tokens));
        }
        record.first_token = between(Some(self.call.started), first).or(record.first_token);
        // Behind a relay, the model's own replies record the rest.
        if submitted.is_none() {
            return;
        }
        record.queued = between(submitted, started);
        let phases = [("queue", submitted, started), ("prefill", started, first.or(last)), ("decode", first, last)];
        record.phases.extend(phases.into_iter().filter_map(|(name, from, to)| Some((name, from?..to?))));
        if self.is_finished() {
            let timing = Timing {
                queued: record.queued.unwrap_or_default(),
                computed: between(started, last).unwrap_or_default(),
            };
            self.model.statistics.note_batch(self.savings.len(), timing.computed);
            self.model.statistics.note_success(self.savings.len(), timing.queued + timing.computed, timing);
        }
    }
}
