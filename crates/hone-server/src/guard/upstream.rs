//! A reply from another server that speaks OpenAI's API.

use std::collections::BTreeMap;
use std::io::BufRead;
use std::sync::Arc;
use std::time::Instant;

use axum::http::StatusCode;
use hone_engine::remote::{Failure, Remote};
use hone_models::{Piece, ToolCall};
use serde_json::{Map, Value, json};

use super::writer::Writer;
use crate::call::Call;
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::generation::{Ending, Relay, Route, UNSUPPORTED};
use crate::models::Served;

/// No other field goes on, since one that hone does not know might carry a prompt past the rails.
const FORWARDED: &str = "messages prompt max_tokens max_completion_tokens temperature top_p top_k min_p seed stop \
    stop_token_ids presence_penalty frequency_penalty repetition_penalty logit_bias ignore_eos use_beam_search best_of \
    length_penalty include_stop_str_in_output add_special_tokens add_generation_prompt continue_final_message tools \
    tool_choice parallel_tool_calls documents chat_template_kwargs reasoning_effort thinking_token_budget \
    include_reasoning response_format structured_outputs json_schema guided_json guided_regex guided_choice guided_grammar";
/// What these say is about the client's own request.
const PASSED_ON: [u16; 4] = [400, 413, 422, 429];

pub(super) struct Upstream {
    lines: Box<dyn BufRead>,
    /// Names and arguments so far, by their indexes.
    calls: BTreeMap<u64, [String; 2]>,
    ending: Ending,
    has_finished: bool,
    is_over: bool,
    model: Arc<Served>,
    began: Instant,
    has_begun: bool,
}

fn broken(problem: impl std::fmt::Display) -> ApiError {
    ApiError::new(StatusCode::BAD_GATEWAY, format!("the server behind this one failed: {problem}"))
}

/// hone's own fields are taken out, and calls' arguments are texts again.
fn in_openai_shape(message: &mut Value) {
    message.as_object_mut().into_iter().for_each(|own| drop(own.shift_remove("reasoning")));
    for call in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
        call["function"]["arguments"] = call["function"]["arguments"].to_string().into();
    }
}

impl Upstream {
    pub(super) fn ask(
        remote: &Remote,
        mut fields: Fields,
        route: Route,
        model: &Arc<Served>,
        call: &Call,
    ) -> Result<Self> {
        fields.refuse(UNSUPPORTED)?;
        // It always streams, so that a reply which nobody waits for can be given up.
        let mut body = json!({"model": remote.model(), "stream": true, "stream_options": {"include_usage": true}});
        for name in FORWARDED.split_whitespace() {
            fields
                .take::<Value>(name, "")?
                .filter(|own| *own != json!([]))
                .into_iter()
                .for_each(|own| body[name] = own);
        }
        fields.log_rest("", &call.app);
        body.get_mut("messages").and_then(Value::as_array_mut).into_iter().flatten().for_each(in_openai_shape);
        let (path, began) = (if route == Route::Chat { "/chat/completions" } else { "/completions" }, Instant::now());
        let lines = remote.client().send(path, Some(&body)).map_err(|Failure { status, reason, .. }| {
            match status.filter(|own| PASSED_ON.contains(own)).and_then(|own| StatusCode::from_u16(own).ok()) {
                Some(status) => ApiError::new(status, format!("the server behind this one gave {reason}")),
                None => {
                    // It may quote the key.
                    tracing::error!(request_id = call.head.id, "{}: {reason}", remote.url());
                    broken("this server's log says how")
                }
            }
        })?;
        let (calls, ending, has_finished, is_over, has_begun) = Default::default();
        Ok(Self {
            lines: Box::new(lines),
            calls,
            ending,
            has_finished,
            is_over,
            model: Arc::clone(model),
            began,
            has_begun,
        })
    }

    /// `None` at the end. A server that does not stream gives one whole completion.
    fn event(&mut self) -> Result<Option<Value>> {
        loop {
            let mut line = String::new();
            if self.lines.read_line(&mut line).map_err(broken)? == 0 {
                return Ok(None);
            }
            if line.starts_with('{') {
                self.lines.read_to_string(&mut line).map_err(broken)?;
                self.has_finished = true;
            }
            match line.strip_prefix("data:").or(Some(&line[..]).filter(|own| own.starts_with('{'))).map(str::trim) {
                Some("[DONE]") => return Ok(None),
                None | Some("") => {}
                Some(data) => return serde_json::from_str(data).map(Some).map_err(|_| broken("its reply is not JSON")),
            }
        }
    }

    fn take(&mut self, event: &Value) -> Result<Vec<Piece>> {
        if !event["choices"].is_array() && !event["usage"].is_object() {
            return Err(broken(format_args!(
                "{:.300}",
                Failure::message_in(event).unwrap_or("its reply has no choices")
            )));
        }
        let (choice, usage) = (&event["choices"][0], &event["usage"]);
        if usage.is_object() {
            let count =
                |path: &str| usage.pointer(path).and_then(Value::as_u64).unwrap_or(0).min(u32::MAX.into()) as usize;
            self.ending.tokens =
                ["/prompt_tokens", "/completion_tokens", "/completion_tokens_details/reasoning_tokens"].map(count);
            self.ending.savings.cached_tokens =
                count("/prompt_tokens_details/cached_tokens").min(self.ending.tokens[0]);
        }
        if let Some(reason) = choice["finish_reason"].as_str() {
            (self.has_finished, self.ending.was_cut_off, self.ending.is_blocked) =
                (true, reason == "length", reason == "content_filter");
            self.ending.stop_string = choice["stop_reason"].as_str().map(str::to_owned);
        }
        let message = choice.get("delta").unwrap_or(&choice["message"]);
        for (at, call) in (0..).zip(message["tool_calls"].as_array().into_iter().flatten()) {
            let parts = self.calls.entry(call["index"].as_u64().unwrap_or(at)).or_default();
            for (part, key) in parts.iter_mut().zip(["name", "arguments"]) {
                *part += call["function"][key].as_str().unwrap_or_default();
            }
        }
        let first = |values: &[&Value]| {
            values.iter().filter_map(|own| own.as_str()).find(|own| !own.is_empty()).map(str::to_owned)
        };
        let thinking = first(&[&message["reasoning_content"], &message["reasoning"]]).map(Piece::Thinking);
        Ok(thinking
            .into_iter()
            .chain(first(&[&message["content"], &message["refusal"], &choice["text"]]).map(Piece::Answer))
            .collect())
    }

    fn finish(&mut self) -> Result<Vec<Piece>> {
        if !self.has_finished {
            return Err(broken("its reply broke off"));
        }
        let (meters, [prompt, completion, _]) = (&self.model.meters, self.ending.tokens);
        meters.prompt_tokens.inc_by(prompt as u64);
        meters.generation_tokens.inc_by(completion as u64);
        meters.whole.note(self.began.elapsed());
        meters.finished.with_label_values(&[if self.ending.was_cut_off { "length" } else { "stop" }]).inc();
        self.is_over = true;
        let call = |[name, arguments]: [String; 2]| match serde_json::from_str::<Map<_, _>>(&arguments) {
            Ok(arguments) => Some(Ok(Piece::Call(ToolCall { name, arguments }))),
            Err(_) if self.ending.was_cut_off => None,
            Err(_) if arguments.trim().is_empty() => Some(Ok(Piece::Call(ToolCall { name, arguments: Map::new() }))),
            Err(_) => Some(Err(broken("a call's arguments are not a JSON object"))),
        };
        std::mem::take(&mut self.calls).into_values().filter_map(call).collect()
    }
}

impl Writer for Upstream {
    fn next(&mut self, _: &Relay) -> Result<Option<Vec<Piece>>> {
        if self.is_over {
            return Ok(None);
        }
        let pieces = match self.event()? {
            Some(event) => self.take(&event)?,
            None => self.finish()?,
        };
        if !pieces.is_empty() && !std::mem::replace(&mut self.has_begun, true) {
            self.model.meters.first_token.note(self.began.elapsed());
        }
        Ok(Some(pieces))
    }

    fn ending(&self) -> Ending {
        self.ending.clone()
    }
}
