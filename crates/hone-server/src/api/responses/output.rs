//! A reply as a response, or as the events that build one.

use axum::response::sse::Event;
use hone_engine::Finish;
use hone_models::Piece;
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::generation::telling::{Teller, append, content, named};
use crate::generation::{Replies, Update, logprobs};
use crate::{new_id, unix_time};

pub(super) struct Output {
    /// Its fields that do not change.
    response: Value,
    /// The conversation before it.
    items: Vec<Value>,
    pieces: Vec<Piece>,
    /// For each piece: the unique part of its id, and its tokens' log-probabilities.
    extras: Vec<(String, Vec<Value>)>,
    events: usize,
}

fn merged(mut base: Value, more: Value) -> Value {
    base.as_object_mut().into_iter().zip(more.as_object()).for_each(|(base, more)| base.extend(more.clone()));
    base
}

fn take_logprobs(replies: &mut Replies) -> Vec<Value> {
    let tokens = std::mem::take(&mut replies.choices[0].tokens);
    let all = replies.tokenizer.as_ref().map(|own| logprobs::for_chat(&tokens, own)).unwrap_or_default();
    all["content"].as_array().cloned().unwrap_or_default()
}

impl Output {
    pub(super) fn new(settings: Value, items: Vec<Value>) -> Self {
        let response =
            merged(json!({"id": new_id("resp_"), "object": "response", "created_at": unix_time()}), settings);
        Self { response, items, pieces: Vec::new(), extras: Vec::new(), events: 0 }
    }

    /// Its one part of content. A call has none.
    fn part(&self, index: usize, is_done: bool) -> Option<Value> {
        let (text, logprobs) =
            if is_done { (content(&self.pieces[index]), &self.extras[index].1[..]) } else { (String::new(), &[][..]) };
        match self.pieces[index] {
            Piece::Thinking(_) => Some(json!({"type": "reasoning_text", "text": text})),
            Piece::Answer(_) => {
                Some(json!({"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}))
            }
            Piece::Call(_) => None,
        }
    }

    fn item(&self, index: usize, is_done: bool) -> Value {
        let (piece, id) = (&self.pieces[index], &self.extras[index].0);
        let parts = Vec::from_iter(self.part(index, true).filter(|_| is_done));
        let item = match piece {
            Piece::Thinking(_) => {
                json!({"type": "reasoning", "id": format!("rs_{id}"), "summary": [], "content": parts})
            }
            Piece::Answer(_) => {
                json!({"type": "message", "id": format!("msg_{id}"), "role": "assistant", "content": parts})
            }
            Piece::Call(call) => {
                let arguments = if is_done { content(piece) } else { String::new() };
                json!({"type": "function_call", "id": format!("fc_{id}"), "call_id": format!("call_{id}"), "name": call.name, "arguments": arguments})
            }
        };
        merged(item, json!({"status": if is_done { "completed" } else { "in_progress" }}))
    }

    fn response(&self, replies: &Replies) -> Value {
        let (status, reason) = match replies.choices[0].finish {
            None => ("in_progress", None),
            _ if replies.choices[0].is_blocked => ("incomplete", Some(json!({"reason": "content_filter"}))),
            Some(Finish::Stop) => ("completed", None),
            Some(Finish::Length) => ("incomplete", Some(json!({"reason": "max_output_tokens"}))),
        };
        let usage = replies.is_finished().then(|| {
            json!({
                "input_tokens": replies.prompt_tokens,
                "input_tokens_details": {"cached_tokens": replies.savings().cached_tokens, "cache_write_tokens": 0},
                "output_tokens": replies.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": replies.thinking_tokens},
                "total_tokens": replies.prompt_tokens + replies.completion_tokens,
            })
        });
        let output: Vec<_> = (0..self.pieces.len()).map(|index| self.item(index, true)).collect();
        let rest = json!({"model": replies.model.name, "status": status, "error": null, "incomplete_details": reason, "output": output, "usage": usage});
        let response = replies.with_extras(merged(self.response.clone(), rest));
        if replies.is_finished() && response["store"] == true {
            replies.call.app.responses.put(&replies.call, &response, &[&self.items[..], &output].concat());
        }
        response
    }

    fn event(&mut self, kind: &str, fields: Value) -> Event {
        self.events += 1;
        named(&merged(json!({"type": format!("response.{kind}"), "sequence_number": self.events - 1}), fields))
    }

    /// An event about the content of an item.
    fn within(&mut self, index: usize, kind: &str, fields: Value) -> Event {
        let place = json!({"item_id": self.item(index, false)["id"], "output_index": index, "content_index": 0});
        self.event(kind, merged(place, fields))
    }

    fn stem(&self, index: usize) -> &'static str {
        match self.pieces[index] {
            Piece::Thinking(_) => "reasoning_text",
            Piece::Answer(_) => "output_text",
            Piece::Call(_) => "function_call_arguments",
        }
    }

    fn open(&mut self, index: usize, events: &mut Vec<Event>) {
        events.push(self.event("output_item.added", json!({"output_index": index, "item": self.item(index, false)})));
        events.extend(
            self.part(index, false).map(|part| self.within(index, "content_part.added", json!({"part": part}))),
        );
    }

    fn close(&mut self, index: usize, events: &mut Vec<Event>) {
        let whole = match &self.pieces[index] {
            piece @ Piece::Call(call) => json!({"name": call.name, "arguments": content(piece)}),
            piece => json!({"text": content(piece), "logprobs": self.extras[index].1}),
        };
        events.push(self.within(index, &format!("{}.done", self.stem(index)), whole));
        events
            .extend(self.part(index, true).map(|part| self.within(index, "content_part.done", json!({"part": part}))));
        events.push(self.event("output_item.done", json!({"output_index": index, "item": self.item(index, true)})));
    }
}

impl Teller for Output {
    fn whole(mut self, replies: &mut Replies, mut pieces: Vec<Vec<Piece>>) -> Value {
        self.pieces = pieces.swap_remove(0);
        let extras = |piece: &Piece| {
            (new_id(""), if matches!(piece, Piece::Answer(_)) { take_logprobs(replies) } else { Vec::new() })
        };
        self.extras = self.pieces.iter().map(extras).collect();
        self.response(replies)
    }

    fn opening(&mut self, replies: &Replies) -> Vec<Event> {
        ["created", "in_progress"].map(|kind| self.event(kind, json!({"response": self.response(replies)}))).into()
    }

    fn update(&mut self, replies: &mut Replies, update: Update) -> Vec<Event> {
        let mut events = Vec::new();
        for piece in update.pieces {
            let (delta, before) = (content(&piece), self.pieces.len());
            let logprobs = if matches!(piece, Piece::Answer(_)) { take_logprobs(replies) } else { Vec::new() };
            if append(&mut self.pieces, piece) {
                before.checked_sub(1).into_iter().for_each(|last| self.close(last, &mut events));
                self.extras.push((new_id(""), Vec::new()));
                self.open(before, &mut events);
            }
            let index = self.pieces.len() - 1;
            events.push(self.within(
                index,
                &format!("{}.delta", self.stem(index)),
                json!({"delta": delta, "logprobs": logprobs}),
            ));
            self.extras[index].1.extend(logprobs);
        }
        if replies.is_finished() {
            self.pieces.len().checked_sub(1).into_iter().for_each(|last| self.close(last, &mut events));
            let response = self.response(replies);
            events.push(self.event(response["status"].as_str().unwrap_or_default(), json!({"response": response})));
        }
        events
    }

    fn failure(&mut self, replies: &Replies, error: &ApiError) -> Vec<Event> {
        let failed = json!({"status": "failed", "error": {"code": "server_error", "message": error.message}});
        vec![self.event("failed", json!({"response": merged(self.response(replies), failed)}))]
    }
}
