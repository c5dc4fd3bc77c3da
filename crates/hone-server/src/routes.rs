//! The routes and their handlers.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::{Method, StatusCode, Uri};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Json, Router};
use hone_engine::Engine;
use serde_json::{Value, json};

use crate::body::BodyBudget;
use crate::error::ApiError;
use crate::fields::{Fields, Route, UnknownFields};
use crate::reply::{Reply, unix_time};

struct App {
    engine: Engine,
    names: Vec<String>,
    started: u64,
    unknown_fields: UnknownFields,
    bodies: BodyBudget,
}

type Shared = State<Arc<App>>;

pub(crate) fn router(engine: Engine, names: Vec<String>) -> Router {
    let no_route = |status| {
        move |method: Method, uri: Uri| async move {
            ApiError::new(status, format!("there is no route for {method} {}", uri.path()))
        }
    };
    let body_bytes = engine.memory().request_bodies();
    Router::new()
        .route("/health", get(|| async { Json(json!({"status": "ok"})) }))
        .route(
            "/v1/models",
            get(|State(app): Shared| async move { Json(json!({"object": "list", "data": [app.card()]})) }),
        )
        .route("/v1/models/{*name}", get(model))
        .route("/v1/completions", post(|State(app): Shared, body: Body| generate(app, Route::Completions, body)))
        .route("/v1/chat/completions", post(|State(app): Shared, body: Body| generate(app, Route::Chat, body)))
        .fallback(no_route(StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(no_route(StatusCode::METHOD_NOT_ALLOWED))
        .with_state(Arc::new(App {
            engine,
            names,
            started: unix_time(),
            unknown_fields: UnknownFields::default(),
            bodies: BodyBudget::new(body_bytes),
        }))
}

impl App {
    fn card(&self) -> Value {
        let (id, context) = (&self.names[0], self.engine.limits().context);
        json!({"id": id, "object": "model", "created": self.started, "owned_by": "hone", "max_model_len": context})
    }

    fn check_name(&self, asked: &str) -> Result<(), ApiError> {
        let known = asked.is_empty() || self.names.iter().any(|name| name == asked);
        if known { Ok(()) } else { Err(ApiError::unknown_model(asked, &self.names[0])) }
    }
}

async fn model(State(app): Shared, name: Result<Path<String>, PathRejection>) -> Result<Json<Value>, ApiError> {
    let name = name.map_err(|rejection| ApiError::invalid("model", rejection.body_text()))?;
    app.check_name(&name).map(|()| Json(app.card()))
}

async fn generate(app: Arc<App>, route: Route, body: Body) -> Result<Response, ApiError> {
    let body = app.bodies.read(body).await?;
    // Tokenizing a long prompt must not hold up other clients' streams.
    let started = tokio::task::spawn_blocking(move || {
        body.check_values(app.engine.limits().context, route.prompt_field())?;
        let mut fields = Fields::from_body(&body.bytes)?;
        app.check_name(&fields.take::<String>("model", "a string")?.unwrap_or_default())?;
        let parsed = fields.parse(route, &app.engine, &app.unknown_fields)?;
        let checked = app.engine.limits().check(&parsed.request, parsed.replies);
        checked.map_err(|error| ApiError::from_engine(error.into(), route.prompt_field()))?;
        let (reply, channels) = Reply::new(route, app.names[0].clone(), &parsed, app.engine.codec());
        let submitted = app.engine.submit_many(parsed.request, channels);
        submitted.map_err(|error| ApiError::from_engine(error, route.prompt_field()))?;
        Ok::<_, ApiError>((reply, parsed.stream, parsed.include_usage))
    });
    let (reply, stream, include_usage) = started.await.map_err(ApiError::internal)??;
    if stream { Ok(reply.streamed(include_usage)) } else { reply.whole().await }
}
