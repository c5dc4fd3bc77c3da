//! OpenAI's `/v1/responses`.

mod input;
mod output;

use axum::Json;
use axum::body::Body;
use axum::http::Uri;
use axum::response::Response;
use serde_json::{Value, json};

use crate::call::Caller;
use crate::error::Result;
use crate::generation::Route;
use crate::generation::telling::tell;
use crate::models::Served;

pub(crate) async fn create(call: Caller, body: Body) -> Result<Response> {
    let started = call.with_fields(body, "input", |call, fields| {
        let (model, is_streamed) = (fields.model(call, Served::generates)?, fields.flag("stream")?.unwrap_or(false));
        let (settings, items) = input::into_chat(fields, call)?;
        let pending = fields.submit(Route::Chat, model, is_streamed, call)?;
        Ok((pending, output::Output::new(settings, items), is_streamed))
    });
    let (pending, output, is_streamed) = started.await?;
    tell(pending.replies().await?, output, is_streamed).await
}

fn id_in(uri: &Uri) -> &str {
    uri.path().rsplit('/').next().unwrap_or_default()
}

pub(crate) async fn retrieve(call: Caller, uri: Uri) -> Result<Json<Value>> {
    Ok(Json(call.app.responses.get(&call, id_in(&uri))?.0))
}

pub(crate) async fn delete(call: Caller, uri: Uri) -> Result<Json<Value>> {
    call.app.responses.remove(&call, id_in(&uri))?;
    Ok(Json(json!({"id": id_in(&uri), "object": "response.deleted", "deleted": true})))
}
