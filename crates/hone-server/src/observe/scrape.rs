//! Metrics as Prometheus and the page read them. What a model is doing now is looked up at each reading.

use axum::Json;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use prometheus::{CounterVec, Gauge, GaugeVec, Opts, Registry, TextEncoder};
use serde_json::{Value, json};

use super::metrics::{MODEL, registered};
use super::window::SPAN;
use crate::call::Caller;
use crate::error::{ApiError, Result};
use crate::models::Load;

type Reading = fn(&Load) -> f64;

fn text(registries: &[&Registry]) -> Result<Response> {
    let families: Vec<_> = registries.iter().flat_map(|registry| registry.gather()).collect();
    let text = TextEncoder::new().encode_to_string(&families).map_err(ApiError::internal)?;
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response())
}

/// Each figure of the GPU, if there is one: hone's name, Triton's, and what it is.
fn add_gpu(call: &Caller, registry: &Registry, as_triton: bool) {
    let Some(gpu) = call.app.models.vitals() else { return };
    let figures = [
        ("memory_used_bytes", "memory_used_bytes", "The GPU's memory that any process uses.", gpu.used_bytes),
        ("memory_total_bytes", "memory_total_bytes", "The GPU's memory.", gpu.total_bytes),
        ("utilization_ratio", "utilization", "The share of the last moment in which a kernel ran.", gpu.busy_share),
        ("power_watts", "power_usage", "The power that the GPU draws.", gpu.watts),
        ("power_limit_watts", "power_limit", "The most that it may draw.", gpu.most_watts),
        ("temperature_celsius", "temperature", "The temperature of its chip.", gpu.celsius),
    ];
    for (own, tritons, help, value) in figures {
        let name = if as_triton { format!("nv_gpu_{tritons}") } else { format!("hone_gpu_{own}") };
        let gauge = registered(registry, GaugeVec::new(Opts::new(name, help), &["gpu_uuid"]));
        value.into_iter().for_each(|value| gauge.with_label_values(&[&gpu.id]).set(value));
    }
}

pub(crate) async fn scrape(call: Caller) -> Result<Response> {
    let (app, now) = (&call.app, Registry::new());
    let gauge = |name, help, labels: &[&str]| registered(&now, GaugeVec::new(Opts::new(name, help), labels));
    let of_load: [(_, _, Reading); 5] = [
        ("vllm:num_requests_running", "Replies or texts that are running.", |load| load.running as f64),
        ("vllm:num_requests_waiting", "Requests or texts that are waiting.", |load| load.waiting as f64),
        ("vllm:kv_cache_usage_perc", "The share of KV pages that requests hold, from 0 to 1.", Load::kv_share),
        ("vllm:gpu_cache_usage_perc", "The same, under its older name.", Load::kv_share),
        ("hone_kv_pages_in_use", "KV pages that requests hold.", |load| load.pages_in_use as f64),
    ];
    let loads = app.models.loads();
    for (name, help, value) in of_load {
        let gauge = gauge(name, help, &[MODEL]);
        loads.iter().for_each(|(model, load)| gauge.with_label_values(&[&model.name]).set(value(load)));
    }
    let versions = gauge("hone_model_version", "The version that takes a name's requests.", &[MODEL]);
    app.models.latest().iter().for_each(|model| versions.with_label_values(&[&model.name]).set(model.version as f64));
    let drifted = gauge("hone_drift", "1 while a model's last window has this kind of drift.", &[MODEL, "kind"]);
    let moved =
        gauge("hone_drift_share", "The least share of that window that a signal has moved.", &[MODEL, "signal"]);
    for (model, report) in app.monitor.get().iter().flat_map(|monitor| monitor.reports()) {
        ["data", "concept"]
            .iter()
            .for_each(|kind| drifted.with_label_values(&[&model[..], kind]).set((report["kind"] == *kind).into()));
        for signal in report["signals"].as_array().into_iter().flatten() {
            let labels = [&model[..], signal["name"].as_str().unwrap_or_default()];
            moved.with_label_values(&labels).set(signal["share"].as_f64().unwrap_or_default());
        }
    }
    let preemptions = CounterVec::new(Opts::new("vllm:num_preemptions_total", "Requests sent back to wait."), &[MODEL]);
    let preemptions = registered(&now, preemptions);
    let labels = [MODEL, "block_size", "num_gpu_blocks", "enable_prefix_caching"];
    let cache = gauge("vllm:cache_config_info", "The KV cache's pages, on whatever device.", &labels);
    for (model, load) in &loads {
        if let Ok(limits) = model.engine().map(hone_engine::Engine::limits) {
            let (size, count) = (hone_graph::PAGE_TOKENS.to_string(), limits.kv_pages.to_string());
            cache
                .with_label_values(&[
                    &model.name[..],
                    &size,
                    &count,
                    if limits.shares_prefixes { "True" } else { "False" },
                ])
                .set(1.0);
            preemptions.with_label_values(&[&model.name]).inc_by(load.preemptions as f64);
        }
    }
    let resident = registered(&now, Gauge::new("process_resident_memory_bytes", "Memory that the process holds."));
    resident.set(hone_io::machine::Memory::now().resident as f64);
    add_gpu(&call, &now, false);
    text(&[&app.metrics.registry, &now])
}

/// Triton's names break Prometheus' conventions, so they have a route of their own.
pub(crate) async fn scrape_as_triton(call: Caller) -> Result<Response> {
    let (now, labels) = (Registry::new(), ["model", "version"]);
    let counters = [
        ("request_success", "Requests that succeeded."),
        ("request_failure", "Requests that failed."),
        ("count", "Rows or texts in the requests that succeeded."),
        ("exec_count", "Batches that were run."),
        ("request_duration_us", "The time of the requests that succeeded."),
        ("queue_duration_us", "The part of it in the queue."),
        ("compute_infer_duration_us", "The part of it in the model."),
    ];
    let counters = counters.map(|(name, help)| {
        registered(&now, CounterVec::new(Opts::new(format!("nv_inference_{name}"), help), &labels))
    });
    let pending = registered(
        &now,
        GaugeVec::new(Opts::new("nv_inference_pending_request_count", "Requests that are waiting."), &labels),
    );
    for model in call.app.models.all() {
        let report = model.statistics.report(&model.name, model.version);
        let (own, times) = ([&report.name, &report.version], report.inference_stats.unwrap_or_default());
        let [success, fail, queue, compute] =
            [times.success, times.fail, times.queue, times.compute_infer].map(Option::unwrap_or_default);
        let values = [
            success.count,
            fail.count,
            report.inference_count,
            report.execution_count,
            success.ns / 1000,
            queue.ns / 1000,
            compute.ns / 1000,
        ];
        counters.iter().zip(values).for_each(|(counter, value)| counter.with_label_values(&own).inc_by(value as f64));
        pending.with_label_values(&own).set(model.load().waiting as f64);
    }
    add_gpu(&call, &now, true);
    text(&[&now])
}

pub(crate) async fn stats(call: Caller) -> Json<Value> {
    let models = call.app.models.loads().into_iter().map(|(model, load)| {
        let meters = &model.meters;
        json!({
            "name": model.name,
            "task": model.task(),
            "running": load.running,
            "waiting": load.waiting,
            "kv_pages_used": load.pages_in_use,
            "kv_pages": load.pages,
            "prompt_tokens_total": meters.prompt_tokens.get(),
            "generation_tokens_total": meters.generation_tokens.get(),
            "requests_total": meters.whole.histogram.get_sample_count(),
            "time_to_first_token": meters.first_token.window.percentiles(),
            "time_between_tokens": meters.between_tokens.window.percentiles(),
            "latency": meters.whole.window.percentiles(),
        })
    });
    let time = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
    Json(json!({"time": time, "window_seconds": SPAN.as_secs(), "models": models.collect::<Value>()}))
}
