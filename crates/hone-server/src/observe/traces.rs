//! OpenTelemetry traces over OTLP: a span for each request, with its phases as children.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use axum::body::Bytes;
use axum::http::{Request, Response, Uri};
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span, SpanBuilder, SpanKind, Status, TraceContextExt, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_otlp::{Protocol, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider, SpanData, SpanExporter};

use crate::Error;
use crate::call::{Head, Record};

const PATIENCE: Duration = Duration::from_secs(5);

pub(crate) struct Traces(Option<(SdkTracerProvider, SdkTracer)>);

fn exporter(endpoint: &str) -> Result<opentelemetry_otlp::SpanExporter, String> {
    let uri = endpoint.parse::<Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("http" | "https" | "grpc")));
    let uri = uri.ok_or("it must start with http://, https:// or grpc://")?;
    let named = ["OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"]
        .into_iter()
        .find_map(|name| std::env::var(name).ok());
    let usual = if uri.scheme_str() == Some("grpc") || uri.port_u16() == Some(4317) { "grpc" } else { "http/protobuf" };
    let builder = opentelemetry_otlp::SpanExporter::builder();
    let built = match named.as_deref().unwrap_or(usual) {
        "grpc" if uri.scheme_str() == Some("https") => return Err("only http/protobuf can use TLS".into()),
        "grpc" => builder.with_tonic().with_endpoint(endpoint.replacen("grpc://", "http://", 1)).build(),
        "http/protobuf" => {
            let url = if uri.path() == "/" {
                format!("{}/v1/traces", endpoint.trim_end_matches('/'))
            } else {
                endpoint.into()
            };
            let client = Client(hone_io::http::config().timeout_global(Some(PATIENCE)).build().into());
            builder.with_http().with_http_client(client).with_protocol(Protocol::HttpBinary).with_endpoint(url).build()
        }
        other => return Err(format!("the protocol {other} is not supported; use grpc or http/protobuf")),
    };
    built.map_err(|error| error.to_string())
}

impl Traces {
    pub(crate) fn new(endpoint: Option<&str>) -> Result<Self, Error> {
        let Some(endpoint) = endpoint else { return Ok(Self(None)) };
        let inner = exporter(endpoint)
            .map_err(|problem| Error::Start(format!("cannot send traces to {endpoint}: {problem}")))?;
        let resource =
            Resource::builder().with_service_name(std::env::var("OTEL_SERVICE_NAME").unwrap_or("hone".into()));
        let provider = SdkTracerProvider::builder().with_batch_exporter(Reporting { inner, is_failing: false.into() });
        let provider = provider.with_resource(resource.build()).build();
        Ok(Self(Some((provider.clone(), provider.tracer("hone")))))
    }

    /// The attributes have vLLM's names, and never any text of the request.
    pub(crate) fn send(&self, head: &Head, started: Instant, record: &Record) {
        let Some((_, tracer)) = &self.0 else { return };
        let (now, status) = (SystemTime::now(), record.status());
        let wall = |instant: Instant| now - instant.elapsed();
        let count = |name, count: Option<usize>| count.map(|count| KeyValue::new(name, count as i64));
        let seconds = |name, time: Option<Duration>| time.map(|time| KeyValue::new(name, time.as_secs_f64()));
        let attributes = [
            Some(KeyValue::new("gen_ai.request.id", head.id.clone())),
            Some(KeyValue::new("http.route", head.route.clone())),
            count("http.response.status_code", Some(status.into())),
            record.model.clone().map(|model| KeyValue::new("gen_ai.response.model", model)),
            count("gen_ai.usage.prompt_tokens", record.prompt_tokens),
            count("gen_ai.usage.completion_tokens", record.completion_tokens),
            seconds("gen_ai.latency.time_in_queue", record.queued),
            seconds("gen_ai.latency.time_to_first_token", record.first_token),
            seconds("gen_ai.latency.e2e", Some(started.elapsed())),
        ];
        let carrier: HashMap<_, _> =
            head.trace_parent.iter().map(|parent| ("traceparent".to_owned(), parent.clone())).collect();
        let span =
            SpanBuilder::from_name(head.route.clone()).with_kind(SpanKind::Server).with_start_time(wall(started));
        let span = span.with_attributes(attributes.into_iter().flatten());
        let context =
            Context::new().with_span(span.start_with_context(tracer, &TraceContextPropagator::new().extract(&carrier)));
        for (name, times) in &record.phases {
            let phase = SpanBuilder::from_name(*name).with_start_time(wall(times.start));
            phase.start_with_context(tracer, &context).end_with_timestamp(wall(times.end));
        }
        if status >= 500 {
            context.span().set_status(Status::error(""));
        }
        context.span().end_with_timestamp(now);
    }

    /// On another thread, since gRPC's connection is driven by this one.
    pub(crate) async fn flush(&self) {
        if let Some((provider, _)) = self.0.clone() {
            tokio::task::spawn_blocking(move || provider.shutdown_with_timeout(PATIENCE)).await.ok();
        }
    }
}

/// It blocks, on the exporter's own thread.
#[derive(Debug)]
struct Client(ureq::Agent);

#[async_trait::async_trait]
impl opentelemetry_http::HttpClient for Client {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, opentelemetry_http::HttpError> {
        let (head, mut body) = self.0.run(request.map(Vec::from))?.into_parts();
        Ok(Response::from_parts(head, body.read_to_vec()?.into()))
    }
}

/// Says when traces begin to be lost.
#[derive(Debug)]
struct Reporting {
    inner: opentelemetry_otlp::SpanExporter,
    is_failing: AtomicBool,
}

impl SpanExporter for Reporting {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let outcome = self.inner.export(batch).await;
        if let (Err(error), false) = (&outcome, self.is_failing.swap(outcome.is_err(), Ordering::Relaxed)) {
            tracing::warn!("traces cannot be sent, and are dropped until they can: {error}");
        }
        outcome
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.inner.set_resource(resource);
    }
}
