//! One timed, streamed request to a server that speaks OpenAI's API.

use std::io::{BufRead, BufReader, Read};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};

/// Each is one token in most vocabularies.
const WORDS: &str = "time year people way day man thing woman life child world school state family student group country \
                     problem hand part place case week company system program question work number night point home water \
                     room mother area money story fact month lot right study book eye job word business issue side kind head";
const MAX_REPLY_BYTES: u64 = 256_000_000;

/// A server, and what each request asks of it.
#[derive(Clone)]
pub struct Target {
    agent: Agent,
    /// Up to and with `/v1`.
    pub(super) url: String,
    key: Option<String>,
    pub(super) model: String,
    is_chat: bool,
    prompt_words: usize,
    output_tokens: usize,
    ignores_eos: bool,
}

pub struct TargetSettings {
    pub url: String,
    pub key: Option<String>,
    /// By default the first that the server lists as one that generates.
    pub model: Option<String>,
    pub is_chat: bool,
    pub prompt_words: usize,
    pub output_tokens: usize,
    pub timeout: Duration,
}

/// In seconds from when the request was due.
#[derive(Clone, Debug, Default)]
pub(super) struct Reply {
    /// When each piece of text came.
    pub pieces: Vec<f64>,
    pub end: f64,
    /// As the server counts them, if it does.
    pub tokens: Option<(u64, u64)>,
}

#[derive(Clone, Debug)]
pub(super) struct Failure {
    pub status: Option<u16>,
    pub reason: String,
}

fn failed(reason: impl std::fmt::Display) -> Failure {
    Failure { status: None, reason: format!("{reason:.300}") }
}

fn message_in(body: &Value) -> Option<&str> {
    [&body["error"]["message"], &body["error"], &body["message"], &body["detail"]].into_iter().find_map(Value::as_str)
}

impl Target {
    /// Tries one request, which also warms the server up. `notes` get whatever limits the figures.
    pub fn connect(settings: TargetSettings, notes: &mut Vec<String>) -> Result<Self, String> {
        let TargetSettings { url, key, model, is_chat, prompt_words, output_tokens, timeout } = settings;
        let url = if url.contains("://") { url } else { format!("http://{url}") };
        let url = ["/", "/completions", "/chat"].iter().fold(&url[..], |url, end| url.trim_end_matches(end));
        let url = if url.matches('/').count() == 2 { format!("{url}/v1") } else { url.to_owned() };
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .http_status_as_error(false)
            .max_redirects(0)
            .max_idle_connections(super::MOST_AT_ONCE)
            .max_idle_connections_per_host(super::MOST_AT_ONCE)
            .timeout_global(Some(timeout));
        let is_local = ["://localhost", "://127.", "://[::1]"].iter().any(|host| url.contains(host));
        let agent = if is_local { config.proxy(None) } else { config }.build().into();
        let mut this = Self {
            agent,
            url,
            key,
            model: model.unwrap_or_default(),
            is_chat,
            prompt_words,
            output_tokens,
            ignores_eos: true,
        };
        let explain =
            |url: &str, failure: Failure| format!("{url} did not answer as an OpenAI server: {}", failure.reason);
        if this.model.is_empty() {
            this.model = this
                .first_model()
                .map_err(|failure| explain(&this.url, failure) + "; if it lists no models, name one")?;
        }
        let mut trial = this.ask(fastrand::u64(..), Instant::now());
        if trial.as_ref().is_err_and(|failure| matches!(failure.status, Some(400 | 422))) {
            this.ignores_eos = false;
            trial = this.ask(fastrand::u64(..), Instant::now());
            notes.push("The server refuses ignore_eos, so replies may be shorter than was asked.".into());
        }
        let hint = if is_chat { "; for a model that cannot chat, pass --raw" } else { "" };
        let reply = trial.map_err(|failure| {
            let is_refusal = failure.status == Some(400) && failure.reason.contains("template");
            explain(&this.url, failure) + if is_refusal { hint } else { "" }
        })?;
        notes.extend(
            reply
                .tokens
                .is_none()
                .then(|| "The server does not count tokens, so each piece of a stream counts as one.".into()),
        );
        Ok(this)
    }

    fn send(&self, route: &str, body: Option<Value>) -> Result<impl BufRead, Failure> {
        let mut request = ureq::http::Request::builder().uri(format!("{}{route}", self.url));
        if let Some(key) = &self.key {
            request = request.header("authorization", format!("Bearer {key}"));
        }
        let response = match body {
            Some(body) => self.agent.run(
                request
                    .method("POST")
                    .header("content-type", "application/json")
                    .body(body.to_string())
                    .map_err(failed)?,
            ),
            None => self.agent.run(request.body(()).map_err(failed)?),
        };
        let response = response.map_err(failed)?;
        let (status, reader) =
            (response.status().as_u16(), BufReader::new(response.into_body().into_reader().take(MAX_REPLY_BYTES)));
        if status == 200 {
            return Ok(reader);
        }
        let body: Value = serde_json::from_reader(reader).unwrap_or_default();
        Err(Failure {
            status: Some(status),
            ..failed(format!("status {status}: {}", message_in(&body).unwrap_or("no message")))
        })
    }

    fn first_model(&self) -> Result<String, Failure> {
        let list: Value = serde_json::from_reader(self.send("/models", None)?).map_err(failed)?;
        let first = list["data"]
            .as_array()
            .into_iter()
            .flatten()
            .find(|model| model.get("task").is_none_or(|task| task == "generation"));
        first
            .and_then(|model| model["id"].as_str())
            .map(str::to_owned)
            .ok_or_else(|| failed("it has no model that generates"))
    }

    /// Its prompt is random from the first word on, so that no prefix cache helps.
    pub(super) fn ask(&self, seed: u64, due: Instant) -> Result<Reply, Failure> {
        let (mut rng, words) = (fastrand::Rng::with_seed(seed), WORDS.split(' ').collect::<Vec<_>>());
        let prompt = (0..self.prompt_words).map(|_| words[rng.usize(..words.len())]).collect::<Vec<_>>().join(" ");
        let mut body = json!({"model": self.model, "max_tokens": self.output_tokens, "stream": true, "stream_options": {"include_usage": true}});
        match self.is_chat {
            true => body["messages"] = json!([{"role": "user", "content": prompt}]),
            false => body["prompt"] = prompt.into(),
        }
        if self.ignores_eos {
            body["ignore_eos"] = true.into();
        }
        let (mut reply, mut has_ended) = (Reply::default(), false);
        for line in self.send(if self.is_chat { "/chat/completions" } else { "/completions" }, Some(body))?.lines() {
            let (line, now) = (line.map_err(failed)?, due.elapsed().as_secs_f64());
            let Some(data) = line.strip_prefix("data:").map(str::trim).filter(|data| *data != "[DONE]") else {
                continue;
            };
            let chunk: Value = serde_json::from_str(data).map_err(failed)?;
            if !chunk["error"].is_null() {
                return Err(failed(message_in(&chunk).unwrap_or("an error in the stream")));
            }
            let (choice, usage) = (&chunk["choices"][0], &chunk["usage"]);
            let texts = ["content", "reasoning_content", "reasoning"].map(|key| &choice["delta"][key]);
            if texts.into_iter().chain([&choice["text"]]).any(|text| text.as_str().is_some_and(|text| !text.is_empty()))
            {
                reply.pieces.push(now);
            }
            has_ended |= choice["finish_reason"].is_string();
            (reply.end, reply.tokens) =
                (now, usage["prompt_tokens"].as_u64().zip(usage["completion_tokens"].as_u64()).or(reply.tokens));
        }
        if has_ended { Ok(reply) } else { Err(failed("the stream ended without a finish_reason")) }
    }
}
