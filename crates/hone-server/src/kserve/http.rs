//! The `/v2` routes.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::Response;
use hone_ops::proto::to_json;
use serde_json::{Value, json};

use super::control::{self, Change};
use super::{generate, json};
use crate::access::header_text;
use crate::call::{Call, Caller};
use crate::error::{ApiError, Result};
use crate::fields::Fields;

pub(crate) const ACTIONS: [&str; 8] =
    ["ready", "config", "stats", "infer", "generate", "generate_stream", "load", "unload"];

type Rest = Result<Path<String>, PathRejection>;

/// `NAME[/versions/N][/ACTION]`. It is read from the end, since a hub id has a slash of its own.
fn parts(rest: Rest) -> Result<[String; 3]> {
    let Path(rest) = rest.map_err(|rejection| ApiError::bad_request(rejection.body_text()))?;
    let (model, action) = rest.rsplit_once('/').filter(|(_, action)| ACTIONS.contains(action)).unwrap_or((&rest, ""));
    let (name, version) = model.rsplit_once("/versions/").unwrap_or((model, ""));
    Ok([name, version, action].map(str::to_owned))
}

fn no_action(method: &str, known: &str) -> ApiError {
    ApiError::new(
        StatusCode::NOT_FOUND,
        format!("there is no such route; {method} takes a model's name and then {known}"),
    )
}

pub(crate) async fn server() -> Json<Value> {
    Json(to_json(&control::server()))
}

pub(crate) async fn describe(call: Caller, rest: Rest) -> Result<Json<Value>> {
    let ([name, version, action], app) = (parts(rest)?, &call.app);
    Ok(Json(match &action[..] {
        "" if name == "stats" && app.models.versions(&name).is_err() => to_json(&control::statistics(app, "", "")?),
        "" => to_json(&control::metadata(app, &name, &version)?),
        "ready" => json!({"name": app.models.find_ready(&name, &version)?.name, "ready": true}),
        "config" => to_json(&app.models.find(&name, &version)?.config),
        "stats" => to_json(&control::statistics(app, &name, &version)?),
        _ => return Err(no_action("GET", "nothing, ready, config or stats")),
    }))
}

pub(crate) async fn run(call: Caller, rest: Rest, headers: HeaderMap, body: Body) -> Result<Response> {
    let [name, version, action] = parts(rest)?;
    if !["infer", "generate", "generate_stream"].contains(&&action[..]) {
        return Err(no_action("POST", "infer, generate or generate_stream"));
    }
    if header_text(&headers, header::CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
        return Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "a compressed body is not supported"));
    }
    let body = call.app.bodies().read(body).await?;
    let model = call.app.models.route_to(&call, &name, &version)?;
    call.note_prompt(&body.bytes);
    if action == "infer" {
        let read = call.aside(move |call| {
            Ok((
                json::read(&body.bytes, header_text(&headers, json::JSON_LENGTH), model, &call.app)?,
                body.into_share(),
            ))
        });
        // Its tensors stay in memory, so they keep the body's share of that.
        let ((inference, form), _share) = read.await?;
        return form.write(&inference.answer(&call).await?);
    }
    let read =
        call.aside(move |call| generate::read(json::fields_of(&body.bytes, &call.app)?, model, action != "generate"));
    let (inference, head) = read.await?;
    generate::answer(Arc::clone(&call), inference, head).await
}

async fn optional_fields(call: &Call, body: Body) -> Result<Fields> {
    let body = call.app.bodies().read(body).await?;
    body.check_values(0, "parameters")?;
    if body.bytes.trim_ascii().is_empty() { Ok(Fields::default()) } else { Fields::from_body(&body.bytes) }
}

pub(crate) async fn index(call: Caller, body: Body) -> Result<Json<Value>> {
    let only_ready = optional_fields(&call, body).await?.flag("ready")?.unwrap_or(false);
    let mut index: Vec<_> = call.app.models.index(only_ready)?.iter().map(to_json).collect();
    index.iter_mut().filter_map(Value::as_object_mut).for_each(|entry| entry.retain(|_, value| value != ""));
    Ok(Json(index.into()))
}

pub(crate) async fn change(call: Caller, rest: Rest, body: Body) -> Result<Json<Value>> {
    control::check_right_to_change(&call)?;
    let [name, version, action] = parts(rest)?;
    let change = match (&action[..], &version[..]) {
        ("load", "") => Change::Load,
        ("unload", "") => Change::Unload,
        _ => return Err(no_action("POST", "load or unload")),
    };
    let parameters = optional_fields(&call, body).await?.part("parameters")?;
    control::change(&call, change, name, parameters).await.map(|()| Json(json!({})))
}
