//! What every request passes through, whatever its protocol.

use std::net::IpAddr;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::FutureExt;

use crate::access::header_text;
use crate::app::{App, Phase};
use crate::body::watched;
use crate::call::{Call, Head};
use crate::error::{ApiError, Protocol, Result};
use crate::routes::{Kind, classify};

/// The address that a connection came from.
#[derive(Clone, Copy)]
pub(crate) struct Peer(pub IpAddr);

pub(crate) async fn gate(State(app): State<Arc<App>>, mut request: Request, next: Next) -> Response {
    let (protocol, kind, route) = classify(&request, request.extensions().get().map(MatchedPath::as_str));
    let (headers, Peer(peer)) = (request.headers(), *request.extensions().get().expect("its connection sets it"));
    let is_plain = |id: &&str| (1..=128).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_graphic());
    let id = header_text(headers, "x-request-id").filter(is_plain).map_or_else(|| crate::new_id(""), str::to_owned);
    let origin =
        header_text(headers, header::ORIGIN).filter(|origin| app.access.allows_origin(origin)).map(str::to_owned);
    let client = app.access.identify(headers, peer);
    let head = Head {
        id,
        route,
        client: client.clone().unwrap_or_default(),
        peer,
        trace_parent: header_text(headers, "traceparent").map(str::to_owned),
        is_routine: kind != Kind::Work,
    };
    let call = Call::new(app, head);
    request.extensions_mut().insert(Arc::clone(&call));
    let answered = AssertUnwindSafe(answer(&call, kind, client.err(), request, next)).catch_unwind().await;
    let answered = answered.unwrap_or_else(|_| Err(ApiError::internal("the request panicked, which is a bug in hone")));
    let mut response = answered.unwrap_or_else(|error| {
        call.note_error(&error);
        error.to_response(protocol)
    });
    add_headers(response.headers_mut(), &call.head.id, origin, protocol);
    let status = response.status().as_u16();
    // The call stays open until its answer has gone.
    response.map(|body| watched(body, move |is_whole| call.record().status = is_whole.then_some(status)))
}

async fn answer(call: &Call, kind: Kind, refusal: Option<ApiError>, request: Request, next: Next) -> Result<Response> {
    let (app, headers) = (&call.app, request.headers());
    let host = request.uri().authority().map(|authority| authority.as_str()).or(header_text(headers, header::HOST));
    app.access.check_origin(host.unwrap_or_default(), header_text(headers, header::ORIGIN))?;
    if request.method() == Method::OPTIONS && headers.contains_key(header::ORIGIN) {
        let asked =
            headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned().unwrap_or(HeaderValue::from_static(""));
        let allowed =
            [(header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST, DELETE"), (header::ACCESS_CONTROL_MAX_AGE, "600")];
        return Ok((StatusCode::NO_CONTENT, allowed, [(header::ACCESS_CONTROL_ALLOW_HEADERS, asked)]).into_response());
    }
    let is_public = kind == Kind::Public || (kind == Kind::Metrics && app.options.has_public_metrics);
    refusal.filter(|_| !is_public).map_or(Ok(()), Err)?;
    if kind == Kind::Work {
        call.admit()?;
    }
    if matches!(kind, Kind::Work | Kind::Lookup) {
        app.reaches(Phase::Serving).await;
    }
    let mut response = next.run(request).await;
    response.extensions_mut().remove::<ApiError>().map_or(Ok(response), Err)
}

fn add_headers(headers: &mut HeaderMap, id: &str, allowed_origin: Option<String>, protocol: Protocol) {
    let mut add =
        |name: &'static str, value: &str| HeaderValue::from_str(value).map(|value| headers.insert(name, value)).ok();
    add("x-request-id", id);
    if protocol == Protocol::Anthropic {
        add("request-id", id);
    }
    if protocol != Protocol::Grpc {
        add("x-content-type-options", "nosniff");
        add("vary", "origin");
    }
    if let Some(origin) = allowed_origin {
        add("access-control-allow-origin", &origin);
        add("access-control-expose-headers", "x-request-id, retry-after");
    }
}
