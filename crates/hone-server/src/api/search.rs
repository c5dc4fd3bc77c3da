//! `/v1/search`: the passages of the index that a key may see.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::http::StatusCode;
use hone_rag::Query;
use hone_rails::{Action, Stage, Stop};
use serde_json::{Value, json};

use crate::call::Caller;
use crate::error::{ApiError, Result};

const USUAL_HITS: usize = 5;
const MAX_HITS: usize = 100;

fn blocked(Stop { rail, .. }: Stop) -> ApiError {
    ApiError::new(StatusCode::FORBIDDEN, format!("the rail `{rail}` stopped this search")).with_code("content_filter")
}

pub(crate) async fn search(call: Caller, body: Body) -> Result<Json<Value>> {
    let guard = call.app.guard()?;
    let own = Arc::clone(&guard);
    let read = call.with_fields(body, "query", move |call, fields| {
        let text: String = fields.require("query", "a string")?;
        let (scope, most) = (own.scope(call, fields)?, fields.count("top_k", MAX_HITS)?.unwrap_or(USUAL_HITS));
        // A filter that is misspelt must not widen the search.
        match std::mem::take(fields).into_map().keys().next() {
            Some(name) => {
                Err(ApiError::bad_request(format!("a search takes query, top_k and filters, not {name:.64}")))
            }
            None => Ok((text, scope, most)),
        }
    });
    let (text, scope, most) = read.await?;
    let found = call.on_thread(move |call, _| {
        let missing = || ApiError::bad_request("this server has no index to search; start it with --index");
        let searcher = &guard.grounder.as_ref().ok_or_else(missing)?.searcher;
        let hits = guard.retrieve(call, "query", || searcher.search(&Query::new(&text, &scope, most)))?;
        let model = call.app.models.latest().into_iter().find(|own| own.generates());
        guard.with_turn(call, model.as_deref(), |turn| {
            let mut shown = Vec::new();
            for mut hit in turn.screen_passages(hits).map_err(blocked)?.iter().map(|own| json!(own)) {
                match turn.screen_quotes(Stage::Output, &mut hit) {
                    Err(stop) if stop.action == Action::Fail => return Err(blocked(stop)),
                    outcome => shown.extend(outcome.ok().map(|()| hit)),
                }
            }
            Ok(json!({"hits": shown}))
        })
    });
    found.await.map(Json)
}
