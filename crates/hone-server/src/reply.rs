//! A request's events as one JSON body, or as server-sent events.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Json;
use axum::response::sse::{self, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use hone_engine::{Event, Finish, Listener, Savings};
use hone_graph::Logprobs;
use hone_models::{Codec, TextStream, Tokenizer};
use serde_json::{Value, json};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::error::ApiError;
use crate::fields::{Parsed, Route};
use crate::logprobs::{self, Scored, Wanted};

/// For the choice with this index. When a client leaves, its [`Reply`] is dropped, which closes the channel and so
/// cancels the request.
pub(crate) struct Channel(usize, UnboundedSender<(usize, Event)>);

impl Listener for Channel {
    fn send(&mut self, event: Event) {
        self.1.send((self.0, event)).ok();
    }

    fn is_gone(&self) -> bool {
        self.1.is_closed()
    }
}

pub(crate) fn unix_time() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs())
}

pub(crate) struct Reply {
    route: Route,
    id: String,
    created: u64,
    model: String,
    tokenizer: Arc<Tokenizer>,
    wanted: Wanted,
    prompt_tokens: usize,
    completion_tokens: usize,
    savings: Savings,
    choices: Vec<Choice>,
    events: UnboundedReceiver<(usize, Event)>,
}

/// What has come and has not been sent yet.
#[derive(Default)]
struct Choice {
    text: String,
    tokens: Vec<Scored>,
    prompt_logprobs: Option<Arc<[Logprobs]>>,
    finish: Option<Finish>,
    /// The characters of all its tokens so far.
    offset: usize,
    characters: TextStream,
}

impl Choice {
    /// Notes where a token starts, and gives its text.
    fn place(&mut self, token: u32, logprobs: Option<Logprobs>, tokenizer: &Tokenizer) -> String {
        self.tokens.push(Scored { token, offset: self.offset, logprobs });
        let text = self.characters.push(&tokenizer.token_bytes(token));
        self.offset += text.chars().count();
        text
    }
}

impl Reply {
    pub(crate) fn new(route: Route, model: String, parsed: &Parsed, codec: &Codec) -> (Self, Vec<Channel>) {
        let id = format!("{}-{:032x}", if route == Route::Chat { "chatcmpl" } else { "cmpl" }, fastrand::u128(..));
        let ((sender, events), tokenizer, prompt) =
            (unbounded_channel(), Arc::clone(&codec.tokenizer), &parsed.request.prompt);
        let choice = |_| {
            let mut choice = Choice::default();
            if parsed.wanted.echo {
                choice.characters = TextStream::for_new_text(&tokenizer);
                choice.text = prompt.iter().map(|&token| choice.place(token, None, &tokenizer)).collect();
            }
            choice
        };
        let (choices, created) = ((0..parsed.replies).map(choice).collect(), unix_time());
        let (wanted, prompt_tokens, savings) = (parsed.wanted, prompt.len(), Savings::default());
        let reply = Self {
            route,
            id,
            created,
            model,
            tokenizer,
            wanted,
            prompt_tokens,
            completion_tokens: 0,
            savings,
            choices,
            events,
        };
        (reply, (0..parsed.replies).map(|index| Channel(index, sender.clone())).collect())
    }

    fn is_finished(&self) -> bool {
        self.choices.iter().all(|choice| choice.finish.is_some())
    }

    /// Waits until a choice has more text or has ended, and gives its index.
    async fn next(&mut self) -> Result<usize, ApiError> {
        loop {
            let (index, event) =
                self.events.recv().await.ok_or_else(|| ApiError::internal("the engine dropped the request"))?;
            let choice = &mut self.choices[index];
            match event {
                Event::PromptLogprobs(all) => {
                    choice
                        .tokens
                        .iter_mut()
                        .skip(1)
                        .zip(all.iter())
                        .for_each(|(echoed, found)| echoed.logprobs = Some(found.clone()));
                    choice.prompt_logprobs = Some(all);
                }
                Event::Logprobs(found) => drop(choice.place(found.token, Some(found), &self.tokenizer)),
                Event::Token { text, .. } => {
                    (self.completion_tokens, choice.text) =
                        (self.completion_tokens + 1, std::mem::take(&mut choice.text) + &text);
                    if !text.is_empty() {
                        return Ok(index);
                    }
                }
                Event::Finished(finish, savings) => {
                    choice.finish = Some(finish);
                    self.savings.add_reply(savings);
                    return Ok(index);
                }
                Event::Failed(problem) => return Err(ApiError::internal(problem)),
            }
        }
    }

    /// Takes what a choice has not sent yet.
    fn take(&mut self, index: usize, streamed: bool) -> Value {
        let (choice, tokenizer) = (&mut self.choices[index], &self.tokenizer);
        let (text, tokens) = (std::mem::take(&mut choice.text), std::mem::take(&mut choice.tokens));
        let (key, content) = match (self.route, streamed) {
            (Route::Completions, _) => ("text", json!(text)),
            (Route::Chat, false) => ("message", json!({"role": "assistant", "content": text})),
            (Route::Chat, true) => ("delta", if text.is_empty() { json!({}) } else { json!({"content": text}) }),
        };
        let logprobs = self.wanted.logprobs.map(|top| match self.route {
            Route::Chat => logprobs::for_chat(&tokens, tokenizer),
            Route::Completions => logprobs::for_completion(&tokens, top, tokenizer),
        });
        let mut taken = json!({"index": index, key: content, "logprobs": logprobs, "finish_reason": choice.finish.map(Finish::name)});
        if let Some((all, top)) = choice.prompt_logprobs.take().zip(self.wanted.prompt_logprobs) {
            taken["prompt_logprobs"] = logprobs::for_prompt(&all, top, tokenizer);
        }
        taken
    }

    fn body(&self, streamed: bool, mut choices: Vec<Value>) -> Value {
        let object = match (self.route, streamed) {
            (Route::Completions, _) => "text_completion",
            (Route::Chat, false) => "chat.completion",
            (Route::Chat, true) => "chat.completion.chunk",
        };
        let mut body = json!({"id": self.id, "object": object, "created": self.created, "model": self.model});
        // vLLM gives a chat's once, beside the choices.
        for choice in choices.iter_mut().filter_map(Value::as_object_mut).filter(|_| self.route == Route::Chat) {
            choice.remove("prompt_logprobs").into_iter().for_each(|all| body["prompt_logprobs"] = all);
        }
        body["choices"] = choices.into();
        body
    }

    fn with_usage(&self, mut body: Value) -> Value {
        let Self { prompt_tokens, completion_tokens, savings, .. } = self;
        body["usage"] = json!({
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": savings.cached_tokens},
            "completion_tokens_details": {
                "accepted_prediction_tokens": savings.accepted_tokens,
                "rejected_prediction_tokens": savings.guessed_tokens - savings.accepted_tokens,
                "acceptance_rate": savings.acceptance_rate(),
            },
        });
        body
    }

    pub(crate) async fn whole(mut self) -> Result<Response, ApiError> {
        while !self.is_finished() {
            self.next().await?;
        }
        let choices = (0..self.choices.len()).map(|index| self.take(index, false)).collect();
        Ok(Json(self.with_usage(self.body(false, choices))).into_response())
    }

    pub(crate) fn streamed(self, include_usage: bool) -> Response {
        let opening = |index| json!({"index": index, "delta": {"role": "assistant", "content": ""}, "logprobs": null, "finish_reason": null});
        let openings = (0..self.choices.len()).filter(|_| self.route == Route::Chat);
        let openings: Vec<_> = openings.map(|index| self.body(true, vec![opening(index)])).collect();
        let rest = stream::unfold(Some(self), move |reply| async move {
            let mut reply = reply?;
            Some(match reply.next().await.map(|index| reply.take(index, true)) {
                Ok(choice) if !reply.is_finished() => (vec![reply.body(true, vec![choice])], Some(reply)),
                Ok(choice) => {
                    let usage = include_usage.then(|| reply.with_usage(reply.body(true, Vec::new())));
                    (std::iter::once(reply.body(true, vec![choice])).chain(usage).collect(), None)
                }
                Err(error) => (vec![error.body()], None),
            })
        });
        let chunks = stream::iter(openings).chain(rest.flat_map(stream::iter)).map(|chunk| chunk.to_string());
        let lines = chunks.chain(stream::iter(["[DONE]".to_owned()]));
        Sse::new(lines.map(|line| Ok::<_, Infallible>(sse::Event::default().data(line)))).into_response()
    }
}
