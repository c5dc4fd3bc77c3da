//! Errors in OpenAI's shape.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use hone_engine::RequestError;
use serde_json::{Value, json};

#[derive(Debug)]
pub(crate) struct ApiError {
    status: StatusCode,
    message: String,
    param: Option<String>,
    code: Option<&'static str>,
}

impl ApiError {
    pub(crate) fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string(), param: None, code: None }
    }

    pub(crate) fn invalid(param: &str, message: impl ToString) -> Self {
        Self { param: Some(param.to_owned()), ..Self::new(StatusCode::BAD_REQUEST, message) }
    }

    pub(crate) fn internal(message: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    pub(crate) fn overloaded(message: impl ToString) -> Self {
        Self { code: Some("overloaded"), ..Self::new(StatusCode::SERVICE_UNAVAILABLE, message) }
    }

    pub(crate) fn too_long(prompt_field: &str, message: impl ToString) -> Self {
        Self { code: Some("context_length_exceeded"), ..Self::invalid(prompt_field, message) }
    }

    pub(crate) fn unknown_model(asked: &str, served: &str) -> Self {
        let error = Self::invalid("model", format!("the model {asked:?} is not served here; use {served:?}"));
        Self { status: StatusCode::NOT_FOUND, code: Some("model_not_found"), ..error }
    }

    /// `prompt_field` is the field that the prompt came from.
    pub(crate) fn from_engine(error: hone_engine::Error, prompt_field: &str) -> Self {
        match &error {
            hone_engine::Error::Request(RequestError::Setting { name, .. }) => Self::invalid(name, &error),
            hone_engine::Error::Request(RequestError::PromptTooLong { .. } | RequestError::ReplyTooLong { .. })
            | hone_engine::Error::Model(
                hone_models::Error::PromptTooLong { .. } | hone_models::Error::PromptTooLarge { .. },
            ) => Self::too_long(prompt_field, &error),
            hone_engine::Error::QueueFull => Self::overloaded(&error),
            hone_engine::Error::Request(_) | hone_engine::Error::Model(_) => Self::invalid(prompt_field, &error),
            _ => Self::internal(&error),
        }
    }

    pub(crate) fn body(&self) -> Value {
        let kind = if self.status.is_server_error() { "server_error" } else { "invalid_request_error" };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, Json(self.body())).into_response()
    }
}
