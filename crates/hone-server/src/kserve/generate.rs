//! Triton's `generate` and `generate_stream`, in which inputs, parameters and outputs are plain JSON fields.

use std::sync::Arc;

use axum::Json;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use hone_ops::{Tensor, TensorSpec};
use serde_json::{Value, json};

use super::infer::Inference;
use crate::call::Call;
use crate::error::{ApiError, Protocol, Result};
use crate::fields::Fields;
use crate::generation::telling::{data, event_stream};
use crate::models::Served;

/// With the fields that every answer starts with.
pub(super) fn read(mut fields: Fields, model: Arc<Served>, is_streamed: bool) -> Result<(Inference, Value)> {
    let mut head = json!({"model_name": model.name, "model_version": model.version.to_string()});
    fields.text("id")?.into_iter().for_each(|id| head["id"] = id.into());
    fields.part("parameters")?.into_map().into_iter().for_each(|(name, value)| fields.set(&name, value));
    let mut inputs = Vec::new();
    for spec in &model.signature.inputs {
        inputs.extend(fields.take(&spec.name, "")?.map(|value| tensor(spec, value, &model)).transpose()?);
    }
    Ok((
        Inference { model, inputs, parameters: fields, wanted: Vec::new(), streams: is_streamed.then_some(true) },
        head,
    ))
}

/// Its shape is that of its nesting, with ones in front up to the rank of the input.
fn tensor(spec: &TensorSpec, mut value: Value, model: &Served) -> Result<Tensor> {
    if value.is_object() {
        value = value.to_string().into();
    }
    let levels = std::iter::successors(value.as_array(), |level| level.first()?.as_array());
    let (mut shape, rank): (Vec<_>, _) = (levels.map(Vec::len).collect(), model.signature.whole_dims(&spec.dims).len());
    shape.splice(..0, vec![1; rank.saturating_sub(shape.len())]);
    Ok(Tensor::of_json(&spec.name, spec.datatype, shape, &value)?)
}

fn write(mut answer: Value, outputs: Vec<Tensor>) -> Result<Value> {
    for output in outputs {
        let mut elements = output.to_json()?;
        answer[&output.name] = if elements.len() == 1 { elements.swap_remove(0) } else { elements.into() };
    }
    Ok(answer)
}

pub(super) async fn answer(call: Arc<Call>, inference: Inference, head: Value) -> Result<Response> {
    if inference.streams.is_none() {
        return Ok(Json(write(head, inference.answer(&call).await?)?).into_response());
    }
    let events = inference.start(&call).await?.map(move |answer| {
        let failed = |error: ApiError| {
            call.note_error(&error);
            error.body(Protocol::KServe)
        };
        data(&answer.and_then(|(outputs, _)| write(head.clone(), outputs)).unwrap_or_else(failed))
    });
    Ok(event_stream(events))
}
