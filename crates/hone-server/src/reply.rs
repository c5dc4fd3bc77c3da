//! A request's events as one JSON body, or as server-sent events.

use std::convert::Infallible;

use axum::Json;
use axum::response::sse::{self, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use hone_engine::{Event, Finish, Listener, Savings};
use serde_json::{Value, json};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};

use crate::error::ApiError;
use crate::fields::Route;

/// When a client leaves, its [`Reply`] is dropped, which closes the channel and so cancels the request.
pub(crate) struct Channel(pub UnboundedSender<Event>);

impl Listener for Channel {
    fn send(&mut self, event: Event) {
        self.0.send(event).ok();
    }

    fn is_gone(&self) -> bool {
        self.0.is_closed()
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
    prompt_tokens: usize,
    completion_tokens: usize,
    savings: Savings,
    events: UnboundedReceiver<Event>,
}

enum Step {
    Text(String),
    End(Finish),
}

impl Reply {
    pub(crate) fn new(route: Route, model: String, prompt_tokens: usize, events: UnboundedReceiver<Event>) -> Self {
        let id = format!("{}-{:032x}", if route == Route::Chat { "chatcmpl" } else { "cmpl" }, fastrand::u128(..));
        Self {
            route,
            id,
            created: unix_time(),
            model,
            prompt_tokens,
            completion_tokens: 0,
            savings: Savings::default(),
            events,
        }
    }

    async fn next(&mut self) -> Result<Step, ApiError> {
        loop {
            match self.events.recv().await {
                Some(Event::Token { text, .. }) => {
                    self.completion_tokens += 1;
                    if !text.is_empty() {
                        return Ok(Step::Text(text));
                    }
                }
                Some(Event::Finished(finish, savings)) => {
                    self.savings = savings;
                    return Ok(Step::End(finish));
                }
                Some(Event::Failed(problem)) => return Err(ApiError::internal(problem)),
                None => return Err(ApiError::internal("the engine dropped the request")),
            }
        }
    }

    /// `chat` is the choice's `message` or `delta`, and `text` is what the other route has in its place.
    fn body(&self, streamed: bool, chat: Value, text: &str, finish: Option<Finish>) -> Value {
        let (object, key, content) = match (self.route, streamed) {
            (Route::Completions, _) => ("text_completion", "text", json!(text)),
            (Route::Chat, false) => ("chat.completion", "message", chat),
            (Route::Chat, true) => ("chat.completion.chunk", "delta", chat),
        };
        let choice = json!({"index": 0, key: content, "logprobs": null, "finish_reason": finish.map(Finish::name)});
        json!({"id": self.id, "object": object, "created": self.created, "model": self.model, "choices": [choice]})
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
        let mut all = String::new();
        loop {
            match self.next().await? {
                Step::Text(text) => all += &text,
                Step::End(finish) => {
                    let body = self.body(false, json!({"role": "assistant", "content": all}), &all, Some(finish));
                    return Ok(Json(self.with_usage(body)).into_response());
                }
            }
        }
    }

    pub(crate) fn streamed(self, include_usage: bool) -> Response {
        let opening = json!({"role": "assistant", "content": ""});
        let opening = (self.route == Route::Chat).then(|| self.body(true, opening, "", None));
        let rest = stream::unfold(Some(self), move |reply| async move {
            let mut reply = reply?;
            Some(match reply.next().await {
                Ok(Step::Text(text)) => (vec![reply.body(true, json!({"content": text}), &text, None)], Some(reply)),
                Ok(Step::End(finish)) => {
                    let last = reply.body(true, json!({}), "", Some(finish));
                    let mut usage = reply.with_usage(last.clone());
                    usage["choices"] = json!([]);
                    (std::iter::once(last).chain(include_usage.then_some(usage)).collect(), None)
                }
                Err(error) => (vec![error.body()], None),
            })
        });
        let chunks = stream::iter(opening).chain(rest.flat_map(stream::iter)).map(|chunk| chunk.to_string());
        let lines = chunks.chain(stream::iter(["[DONE]".to_owned()]));
        Sse::new(lines.map(|line| Ok::<_, Infallible>(sse::Event::default().data(line)))).into_response()
    }
}
