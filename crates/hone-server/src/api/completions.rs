//! `/v1/completions` and `/v1/chat/completions`.

use axum::body::Body;
use axum::response::Response;
use axum::response::sse::Event;
use hone_models::Piece;
use serde_json::{Value, json};

use crate::call::Caller;
use crate::error::{ApiError, Protocol, Result};
use crate::generation::telling::{Teller, content, data, tell};
use crate::generation::{Replies, Route, Update, logprobs};
use crate::models::Served;
use crate::{new_id, unix_time};

struct Completion {
    route: Route,
    id: String,
    created: u64,
    is_streamed: bool,
    ends_with_usage: bool,
    always_has_usage: bool,
}

pub(crate) async fn text(call: Caller, body: Body) -> Result<Response> {
    complete(call, Route::Completions, body).await
}

pub(crate) async fn chat(call: Caller, body: Body) -> Result<Response> {
    complete(call, Route::Chat, body).await
}

async fn complete(call: Caller, route: Route, body: Body) -> Result<Response> {
    let started = call.with_fields(body, route.prompt_field(), move |call, fields| {
        let (model, is_streamed) = (fields.model(call, Served::generates)?, fields.flag("stream")?.unwrap_or(false));
        if !is_streamed && !fields.get("stream_options").is_null() {
            return Err(ApiError::invalid("stream_options", "stream_options needs stream to be true"));
        }
        let mut options = fields.part("stream_options")?;
        let completion = Completion {
            route,
            id: new_id(if route == Route::Chat { "chatcmpl-" } else { "cmpl-" }),
            created: unix_time(),
            is_streamed,
            ends_with_usage: options.flag("include_usage")?.unwrap_or(false),
            always_has_usage: options.flag("continuous_usage_stats")?.unwrap_or(false),
        };
        options.log_rest("stream_options.", &call.app);
        Ok((fields.submit(route, model, is_streamed, call)?, completion, is_streamed))
    });
    let (pending, completion, is_streamed) = started.await?;
    tell(pending.replies().await?, completion, is_streamed).await
}

fn usage(replies: &Replies) -> Value {
    let (Replies { prompt_tokens, completion_tokens, thinking_tokens, .. }, savings) = (replies, replies.savings());
    json!({
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": savings.cached_tokens},
        "completion_tokens_details": {
            "reasoning_tokens": thinking_tokens,
            "accepted_prediction_tokens": savings.accepted_tokens,
            "rejected_prediction_tokens": savings.guessed_tokens - savings.accepted_tokens,
            "acceptance_rate": savings.acceptance_rate(),
        },
    })
}

impl Completion {
    /// A whole message, or a delta. `calls_so_far` includes those in `pieces`.
    fn message(&self, pieces: &[Piece], calls_so_far: usize) -> Value {
        let joined =
            |is_of_kind: fn(&&Piece) -> bool| pieces.iter().filter(is_of_kind).map(content).collect::<String>();
        let (thinking, answer) =
            (joined(|piece| matches!(piece, Piece::Thinking(_))), joined(|piece| matches!(piece, Piece::Answer(_))));
        let call = |piece: &Piece| match piece {
            Piece::Call(call) => Some(
                json!({"id": new_id("call_"), "type": "function", "function": {"name": call.name, "arguments": content(piece)}}),
            ),
            _ => None,
        };
        let mut calls: Vec<_> = pieces.iter().filter_map(call).collect();
        let mut message = match self.is_streamed {
            true if answer.is_empty() => json!({}),
            true => json!({"content": answer}),
            false => {
                json!({"role": "assistant", "content": (calls.is_empty() || !answer.is_empty()).then_some(answer)})
            }
        };
        if !thinking.is_empty() {
            // vLLM has had both names.
            (message["reasoning_content"], message["reasoning"]) = (thinking.clone().into(), thinking.into());
        }
        if self.is_streamed {
            (calls_so_far - calls.len()..).zip(&mut calls).for_each(|(index, call)| call["index"] = index.into());
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        message
    }

    fn choice(&self, replies: &mut Replies, Update { index, pieces }: Update) -> Value {
        let (choice, tokenizer) = (&mut replies.choices[index], replies.tokenizer.as_deref());
        let (key, content) = match self.route {
            Route::Completions => ("text", pieces.iter().map(content).collect::<String>().into()),
            Route::Chat => (if self.is_streamed { "delta" } else { "message" }, self.message(&pieces, choice.calls)),
        };
        let tokens = std::mem::take(&mut choice.tokens);
        let logprobs = replies.wanted.logprobs.zip(tokenizer).map(|(top, tokenizer)| match self.route {
            Route::Chat => logprobs::for_chat(&tokens, tokenizer),
            Route::Completions => logprobs::for_completion(&tokens, top, tokenizer),
        });
        let mut taken =
            json!({"index": index, key: content, "logprobs": logprobs, "finish_reason": choice.finish_reason()});
        if let Some(stop) = choice.stop_string.as_deref().filter(|_| choice.finish.is_some()) {
            taken["stop_reason"] = stop.into();
        }
        if let Some(((all, top), tokenizer)) =
            choice.prompt_logprobs.take().zip(replies.wanted.prompt_logprobs).zip(tokenizer)
        {
            taken["prompt_logprobs"] = logprobs::for_prompt(&all, top, tokenizer);
        }
        taken
    }

    fn body(&self, replies: &Replies, mut choices: Vec<Value>) -> Value {
        let object = match (self.route, self.is_streamed) {
            (Route::Completions, _) => "text_completion",
            (Route::Chat, false) => "chat.completion",
            (Route::Chat, true) => "chat.completion.chunk",
        };
        let mut body = json!({"id": self.id, "object": object, "created": self.created, "model": replies.model.name});
        // vLLM gives a chat's once, beside the choices.
        for choice in choices.iter_mut().filter_map(Value::as_object_mut).filter(|_| self.route == Route::Chat) {
            choice.remove("prompt_logprobs").into_iter().for_each(|all| body["prompt_logprobs"] = all);
        }
        let has_usage = !self.is_streamed || self.always_has_usage || choices.is_empty();
        let mut body = if choices.is_empty() { body } else { replies.with_extras(body) };
        body["choices"] = choices.into();
        if has_usage {
            body["usage"] = usage(replies);
        }
        body
    }
}

fn done() -> Event {
    Event::default().data("[DONE]")
}

impl Teller for Completion {
    fn whole(self, replies: &mut Replies, pieces: Vec<Vec<Piece>>) -> Value {
        let choices = pieces
            .into_iter()
            .enumerate()
            .map(|(index, pieces)| self.choice(replies, Update { index, pieces }))
            .collect();
        self.body(replies, choices)
    }

    fn opening(&mut self, replies: &Replies) -> Vec<Event> {
        let opening = |index| json!({"index": index, "delta": {"role": "assistant", "content": ""}, "logprobs": null, "finish_reason": null});
        let choices = (0..replies.choices.len()).filter(|_| self.route == Route::Chat);
        choices.map(|index| data(&self.body(replies, vec![opening(index)]))).collect()
    }

    fn update(&mut self, replies: &mut Replies, update: Update) -> Vec<Event> {
        let choice = self.choice(replies, update);
        let mut events = vec![data(&self.body(replies, vec![choice]))];
        if replies.is_finished() {
            events.extend(
                self.ends_with_usage.then(|| data(&self.body(replies, Vec::new()))).into_iter().chain([done()]),
            );
        }
        events
    }

    fn failure(&mut self, _: &Replies, error: &ApiError) -> Vec<Event> {
        vec![data(&error.body(Protocol::OpenAi)), done()]
    }
}
