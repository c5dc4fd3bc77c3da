//! OpenAI's `/v1/moderations`, whose categories here are the input rails.

use axum::Json;
use axum::body::Body;
use hone_rails::{Assessment, Stage};
use serde_json::{Map, Value, json};

use crate::call::Caller;
use crate::error::{ApiError, Result};
use crate::generation::text_of;
use crate::models::Served;

const MAX_TEXTS: usize = 256;

fn result(assessments: Vec<Assessment>) -> Value {
    let each = |value: fn(&Assessment) -> Value| {
        Map::from_iter(assessments.iter().map(|own| (own.decision.rail.clone(), value(own))))
    };
    json!({
        "flagged": assessments.iter().any(|own| own.decision.action.is_catch()),
        "categories": each(|own| own.decision.action.is_catch().into()),
        "category_scores": each(|own| own.risk().into()),
        "category_applied_input_types": each(|_| json!(["text"])),
    })
}

pub(crate) async fn create(call: Caller, body: Body) -> Result<Json<Value>> {
    let guard = call.app.guard()?;
    if !guard.rails.checks(Stage::Input) && !guard.rails.checks(Stage::Dialog) {
        return Err(ApiError::bad_request(
            "this server has no input or dialogue rails to moderate with; start it with --rails",
        ));
    }
    let needs_model = guard.rails.needs_main_model();
    let read = call.with_fields(body, "input", move |call, fields| {
        let texts = match fields.require("input", "")? {
            Value::Array(items) if items.iter().all(Value::is_string) => items.iter().map(text_of).collect(),
            one => text_of(&one).map(|text| vec![text]),
        };
        let wrong = || {
            ApiError::invalid(
                "input",
                format!("input must be a text, parts that are all text, or from 1 to {MAX_TEXTS} texts"),
            )
        };
        // Clients name one of OpenAI's moderation models by themselves.
        let name = fields.text("model")?.filter(|name| !name.contains("-moderation-")).unwrap_or_default();
        let model =
            (needs_model || !name.is_empty()).then(|| call.app.models.choose(&name, Served::generates)).transpose()?;
        Ok((texts.filter(|own| (1..=MAX_TEXTS).contains(&own.len())).ok_or_else(wrong)?, model))
    });
    let (texts, model) = read.await?;
    let assessed = call.on_thread(move |call, is_wanted| {
        let texts = texts.iter().take_while(|_| is_wanted());
        let results: Value = guard.with_turn(call, model.as_deref(), |turn| {
            texts.map(|own| result(turn.assess(Stage::Input, own))).collect()
        });
        Ok(json!({"id": crate::new_id("modr-"), "model": "rails", "results": results}))
    });
    assessed.await.map(Json)
}
