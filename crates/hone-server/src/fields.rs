//! Reads the fields of a completion request. None is dropped in silence.

use std::collections::HashSet;
use std::sync::{Mutex, PoisonError};

use axum::http::StatusCode;
use hone_engine::{Engine, Request};
use hone_models::{Codec, Message};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::error::ApiError;
use crate::logprobs::Wanted;

/// OpenAI's default, for `/v1/completions` only.
const DEFAULT_COMPLETION_TOKENS: usize = 16;

/// Fields of OpenAI's, vLLM's and llama.cpp's that would change the reply, with the values, as JSON, at which they do not.
const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("suffix", &["\"\""]),
    ("min_tokens", &["0"]),
    ("stop_token_ids", &["[]"]),
    ("tools", &["[]"]),
    ("tool_choice", &["\"none\"", "\"auto\""]),
    ("functions", &["[]"]),
    ("function_call", &["\"none\"", "\"auto\""]),
    ("chat_template", &[]),
    ("chat_template_kwargs", &["{}"]),
    ("add_generation_prompt", &["true"]),
    ("continue_final_message", &["false"]),
    ("include_stop_str_in_output", &["false"]),
    ("skip_special_tokens", &["true"]),
    ("truncate_prompt_tokens", &[]),
    ("reasoning_effort", &[]),
    ("modalities", &[r#"["text"]"#]),
    ("audio", &[]),
    ("store", &["false"]),
    ("web_search_options", &[]),
    ("grammar", &["\"\""]),
    ("repeat_penalty", &["1"]),
    ("typical_p", &["1"]),
    ("mirostat", &["0"]),
    ("bad_words", &["[]"]),
    ("allowed_token_ids", &[]),
    ("early_stopping", &["false"]),
    ("guided_whitespace_pattern", &[]),
    ("n_predict", &["-1"]),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Route {
    Completions,
    Chat,
}

impl Route {
    pub(crate) fn prompt_field(self) -> &'static str {
        match self {
            Self::Completions => "prompt",
            Self::Chat => "messages",
        }
    }
}

pub(crate) struct Parsed {
    pub request: Request,
    pub replies: usize,
    pub wanted: Wanted,
    pub stream: bool,
    pub include_usage: bool,
}

/// The fields not yet read. A null counts as absent.
pub(crate) struct Fields(Map<String, Value>);

impl Fields {
    pub(crate) fn from_body(body: &[u8]) -> Result<Self, ApiError> {
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        let not_json =
            |error| ApiError::new(StatusCode::BAD_REQUEST, format!("the body must be a JSON object: {error}"));
        let mut fields: Map<_, _> = serde_json::from_slice(body).map_err(not_json)?;
        fields.retain(|_, value| !value.is_null());
        Ok(Self(fields))
    }

    pub(crate) fn take<T: DeserializeOwned>(&mut self, name: &str, kind: &str) -> Result<Option<T>, ApiError> {
        let read = |value| {
            serde_json::from_value(value).map_err(|_| ApiError::invalid(name, format!("{name} must be {kind}")))
        };
        self.0.remove(name).map(read).transpose()
    }

    pub(crate) fn parse(mut self, route: Route, engine: &Engine, unknown: &UnknownFields) -> Result<Parsed, ApiError> {
        for (name, neutral) in UNSUPPORTED {
            if self.0.remove(*name).is_some_and(|value| !neutral.contains(&value.to_string().trim_end_matches(".0"))) {
                return Err(ApiError::invalid(name, format!("{name} is not supported by this server")));
            }
        }
        let wanted = self.wanted(route)?;
        let (settings, replies) = self.sampling(engine.generation(), wanted.logprobs.is_some())?;
        let count = "a positive whole number";
        let max_tokens = self.take("max_completion_tokens", count)?.or(self.take("max_tokens", count)?);
        let stop = match self.take("stop", "a string or a list of strings")? {
            Some(OneOrMany::One(stop)) => vec![stop],
            Some(OneOrMany::Many(stops)) => stops,
            None => Vec::new(),
        };
        let ignore_eos = self.take("ignore_eos", "true or false")?.unwrap_or(false);
        let stream = self.take("stream", "true or false")?.unwrap_or(false);
        let options: Option<StreamOptions> = self.take("stream_options", "an object with include_usage")?;
        if options.is_some() && !stream {
            return Err(ApiError::invalid("stream_options", "stream_options needs stream to be true"));
        }
        let (field, codec, context) = (route.prompt_field(), engine.codec(), engine.limits().context);
        let prompt = self.0.remove(field).ok_or_else(|| ApiError::invalid(field, format!("{field} is required")))?;
        let (prompt, max_tokens) = match route {
            Route::Completions => {
                (prompt_tokens(prompt, codec, context)?, max_tokens.or(Some(DEFAULT_COMPLETION_TOKENS)))
            }
            Route::Chat => (
                codec
                    .encode_chat(&messages(&prompt, unknown)?, context)
                    .map_err(|error| ApiError::from_engine(error.into(), field))?,
                max_tokens,
            ),
        };
        let constraint = self.constraint()?;
        self.0.keys().for_each(|name| unknown.log_once(name));
        let compile = |(field, constraint)| {
            engine.grammars().compile(&constraint).map_err(|error| ApiError::invalid(field, error))
        };
        let (grammar, logprobs) = (constraint.map(compile).transpose()?, wanted.logprobs);
        let (prompt_logprobs, is_new_text) = (wanted.of_prompt(max_tokens), route == Route::Chat);
        let request = Request {
            prompt,
            max_tokens,
            stop,
            ignore_eos,
            is_new_text,
            grammar,
            logprobs,
            prompt_logprobs,
            ..settings
        };
        let include_usage = options.is_some_and(|options| options.include_usage == Some(true));
        Ok(Parsed { request, replies, wanted, stream, include_usage })
    }
}

#[derive(serde::Deserialize)]
#[serde(untagged)]
enum OneOrMany {
    One(String),
    Many(Vec<String>),
}

#[derive(serde::Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

fn prompt_tokens(mut prompt: Value, codec: &Codec, context: usize) -> Result<Vec<u32>, ApiError> {
    // Many clients wrap a single prompt in a list.
    if let Some([only @ (Value::String(_) | Value::Array(_))]) = prompt.as_array_mut().map(Vec::as_mut_slice) {
        prompt = only.take();
    }
    match prompt {
        Value::String(text) => {
            codec.encode_prompt(&text, context).map_err(|error| ApiError::from_engine(error.into(), "prompt"))
        }
        other => serde_json::from_value(other).map_err(|_| {
            ApiError::invalid(
                "prompt",
                "prompt must be one text or one list of token ids; send several as several requests",
            )
        }),
    }
}

fn messages(list: &Value, unknown: &UnknownFields) -> Result<Vec<Message>, ApiError> {
    let list = list.as_array().filter(|list| !list.is_empty());
    let list = list.ok_or_else(|| ApiError::invalid("messages", "messages must be a list of at least one message"))?;
    let read = |(index, message): (usize, &Value)| {
        let invalid = |problem: &str| ApiError::invalid("messages", format!("messages[{index}] {problem}"));
        let role = match message["role"].as_str() {
            Some("system" | "developer") => "system",
            Some(role @ ("user" | "assistant")) => role,
            _ => return Err(invalid("must have the role system, developer, user or assistant")),
        };
        if ![Value::Null, json!([])].contains(&message["tool_calls"]) {
            return Err(invalid("has tool_calls, which this server does not support"));
        }
        for (key, value) in message.as_object().into_iter().flatten() {
            if !value.is_null() && !["role", "content", "tool_calls"].contains(&&key[..]) {
                unknown.log_once(&format!("messages.{key}"));
            }
        }
        let content = match &message["content"] {
            Value::Array(parts) => {
                let texts = parts.iter().map(|part| part["text"].as_str().filter(|_| part["type"] == "text"));
                texts.collect::<Option<Vec<_>>>().map(|texts| texts.join("\n"))
            }
            content => content.as_str().map(str::to_owned),
        };
        Ok(Message::new(role, content.ok_or_else(|| invalid("must have content that is a string or text parts"))?))
    };
    list.iter().enumerate().map(read).collect()
}

/// Clients add fields of their own, so these are logged and not refused.
#[derive(Default)]
pub(crate) struct UnknownFields(Mutex<HashSet<String>>);

impl UnknownFields {
    const MOST: usize = 256;

    fn log_once(&self, name: &str) {
        let name: String = name.chars().take(64).collect();
        let mut seen = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if seen.len() < Self::MOST && seen.insert(name.clone()) {
            tracing::warn!("a request had the field {name:?}, which has no effect here");
        }
    }
}
