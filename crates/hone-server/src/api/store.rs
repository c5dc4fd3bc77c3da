//! The latest responses, kept in memory for `previous_response_id`.

use std::collections::VecDeque;
use std::sync::Mutex;

use axum::http::StatusCode;
use serde_json::Value;

use crate::call::Call;
use crate::error::{ApiError, Result};
use crate::lock;

const MAX_BYTES: usize = 8_000_000;

struct Kept {
    id: String,
    /// Only the same key can reach it.
    owner: String,
    /// As text, which takes far less memory.
    json: String,
}

#[derive(Default)]
pub(crate) struct ResponseStore(Mutex<VecDeque<Kept>>);

impl ResponseStore {
    /// `items` are the whole conversation, the response's output included. The oldest make room.
    pub(super) fn put(&self, call: &Call, response: &Value, items: &[Value]) {
        let (id, owner) = (response["id"].as_str().unwrap_or_default().to_owned(), call.head.client.key_id.clone());
        let mut all = lock(&self.0);
        all.push_back(Kept { id, owner, json: serde_json::to_string(&(response, items)).expect("plain data") });
        let mut bytes: usize = all.iter().map(|kept| kept.json.len()).sum();
        while bytes > MAX_BYTES {
            bytes -= all.pop_front().map_or(bytes, |oldest| oldest.json.len());
        }
    }

    fn place(all: &VecDeque<Kept>, call: &Call, id: &str) -> Result<usize> {
        all.iter().position(|kept| kept.id == id && kept.owner == call.head.client.key_id).ok_or_else(|| {
            let message =
                format!("there is no response {id:.64?}; only the latest are kept, and only until the server stops");
            ApiError::new(StatusCode::NOT_FOUND, message).with_code("previous_response_not_found")
        })
    }

    pub(super) fn get(&self, call: &Call, id: &str) -> Result<(Value, Vec<Value>)> {
        let all = lock(&self.0);
        serde_json::from_str(&all[Self::place(&all, call, id)?].json).map_err(ApiError::internal)
    }

    pub(super) fn remove(&self, call: &Call, id: &str) -> Result<()> {
        let mut all = lock(&self.0);
        Self::place(&all, call, id).map(|at| drop(all.remove(at)))
    }
}
