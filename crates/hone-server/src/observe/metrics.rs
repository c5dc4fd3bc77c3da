//! What is counted as requests run, under vLLM's names where it has one.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use prometheus::core::Collector;
use prometheus::{Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, Opts, Registry};

use super::window::Window;
use crate::lock;

pub(super) const MODEL: &str = "model_name";
const SECONDS: [f64; 24] = [
    0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0, 20.0,
    40.0, 80.0, 160.0, 640.0, 2560.0,
];
const TOKENS: [f64; 16] = [1.0, 2.0, 5.0, 10.0, 20.0, 50.0, 100.0, 200.0, 500.0, 1e3, 2e3, 5e3, 1e4, 2e4, 5e4, 1e5];

pub(crate) struct Metrics {
    pub(super) registry: Registry,
    requests: IntCounterVec,
    errors: IntCounterVec,
    pub trial_requests: IntCounterVec,
    pub withdrawals: IntCounterVec,
    by_model: Mutex<HashMap<String, Arc<Meters>>>,
}

/// Those of one name. They go on through reloads.
pub(crate) struct Meters {
    pub prompt_tokens: IntCounter,
    pub generation_tokens: IntCounter,
    pub prefix_queries: IntCounter,
    pub prefix_hits: IntCounter,
    pub guessed_tokens: IntCounter,
    pub accepted_tokens: IntCounter,
    /// By why the reply ended.
    pub finished: IntCounterVec,
    pub prompt_lengths: Histogram,
    pub reply_lengths: Histogram,
    pub first_token: Timer,
    pub between_tokens: Timer,
    pub whole: Timer,
    pub queue: Timer,
    pub prefill: Timer,
    pub decode: Timer,
    pub inference: Timer,
    pub each_token: Timer,
}

pub(crate) struct Timer {
    pub(super) histogram: Histogram,
    pub(super) window: Window,
}

impl Timer {
    pub(crate) fn note(&self, time: Duration) {
        self.histogram.observe(time.as_secs_f64());
        self.window.add(time.as_secs_f64());
    }
}

pub(super) fn registered<C: Collector + Clone + 'static>(registry: &Registry, made: prometheus::Result<C>) -> C {
    let made = made.and_then(|collector| registry.register(Box::new(collector.clone())).map(|()| collector));
    made.expect("its name is valid and new")
}

impl Metrics {
    pub(crate) fn new() -> Self {
        let registry = Registry::new();
        let counter =
            |name, help, labels: &[&str]| registered(&registry, IntCounterVec::new(Opts::new(name, help), labels));
        let requests = counter(
            "hone_requests_total",
            "Requests by route and status; 499 is a client that left.",
            &["route", "status"],
        );
        let errors = counter("hone_request_errors_total", "Requests that were refused or failed.", &[MODEL, "status"]);
        ["400", "429", "500"].into_iter().for_each(|status| drop(errors.with_label_values(&["", status])));
        let trial_requests = counter(
            "hone_canary_requests_total",
            "Requests during a trial, by who got them.",
            &[MODEL, "role", "outcome"],
        );
        let withdrawals = counter("hone_canary_withdrawals_total", "Canaries that did worse.", &[MODEL, "reason"]);
        Self { registry, requests, errors, trial_requests, withdrawals, by_model: Mutex::default() }
    }

    pub(crate) fn counter(&self, name: &str, help: &str, labels: &[&str]) -> IntCounterVec {
        registered(&self.registry, IntCounterVec::new(Opts::new(name, help), labels))
    }

    pub(crate) fn timer(&self, name: &str, help: &str, labels: &[&str]) -> HistogramVec {
        registered(&self.registry, HistogramVec::new(HistogramOpts::new(name, help).buckets(SECONDS.to_vec()), labels))
    }

    pub(crate) fn count_request(&self, route: &str, status: u16, model: Option<&str>) {
        self.requests.with_label_values(&[route, &status.to_string()]).inc();
        if status >= 400 && ![499, 503].contains(&status) {
            self.errors.with_label_values(&[model.unwrap_or_default(), &status.to_string()]).inc();
        }
    }

    pub(crate) fn of_model(&self, name: &str) -> Arc<Meters> {
        // A series that starts at its first event hides that event from `increase`.
        ["errors", "latency", "golden", "loading"]
            .iter()
            .for_each(|own| drop(self.withdrawals.with_label_values(&[name, own])));
        Arc::clone(
            lock(&self.by_model).entry(name.to_owned()).or_insert_with(|| Arc::new(Meters::new(&self.registry, name))),
        )
    }
}

impl Meters {
    fn new(registry: &Registry, model: &str) -> Self {
        let options = |name: &str, help: &str| Opts::new(format!("vllm:{name}"), help).const_label(MODEL, model);
        let counter = |name, help| registered(registry, IntCounter::with_opts(options(name, help)));
        let histogram = |name, help, buckets: &[f64]| {
            registered(
                registry,
                Histogram::with_opts(HistogramOpts::from(options(name, help)).buckets(buckets.to_vec())),
            )
        };
        let timer = |name, help| Timer { histogram: histogram(name, help, &SECONDS), window: Window::default() };
        let finished =
            IntCounterVec::new(options("request_success_total", "Replies that have ended."), &["finished_reason"]);
        let finished = registered(registry, finished);
        ["stop", "length", "abort", "error"].into_iter().for_each(|reason| drop(finished.with_label_values(&[reason])));
        Self {
            prompt_tokens: counter("prompt_tokens_total", "Prompt tokens read, cached ones included."),
            generation_tokens: counter("generation_tokens_total", "Tokens generated."),
            prefix_queries: counter("prefix_cache_queries_total", "Prompt tokens looked for in the prefix cache."),
            prefix_hits: counter("prefix_cache_hits_total", "Prompt tokens found in the prefix cache."),
            guessed_tokens: counter("spec_decode_num_draft_tokens_total", "Tokens that speculation proposed."),
            accepted_tokens: counter("spec_decode_num_accepted_tokens_total", "Proposed tokens that were accepted."),
            finished,
            prompt_lengths: histogram("request_prompt_tokens", "Tokens in a prompt.", &TOKENS),
            reply_lengths: histogram("request_generation_tokens", "Tokens in a reply.", &TOKENS),
            first_token: timer("time_to_first_token_seconds", "From a request's arrival to its first token."),
            between_tokens: timer("inter_token_latency_seconds", "From one token to the next."),
            whole: timer("e2e_request_latency_seconds", "From a request's arrival to its last token or its result."),
            queue: timer("request_queue_time_seconds", "Waiting for the model."),
            prefill: timer("request_prefill_time_seconds", "From leaving the queue to the first token."),
            decode: timer("request_decode_time_seconds", "From the first token to the last."),
            inference: timer("request_inference_time_seconds", "From leaving the queue to the end."),
            each_token: timer(
                "request_time_per_output_token_seconds",
                "A reply's mean time for a token after its first.",
            ),
        }
    }
}
