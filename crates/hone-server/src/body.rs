//! Reads request bodies within one memory budget, however many connections are open.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::ApiError;

const MAX_BODY_BYTES: usize = 2_000_000;
/// This much of a body is no more than its connection's own buffers, so large ones cannot shut small ones out.
const FREE_BYTES: usize = 16 << 10;
const MAX_READING_TIME: Duration = Duration::from_secs(30);
/// JSON values that a body may have beside a context's worth of token ids.
const MAX_OTHER_VALUES: usize = 20_000;

pub(crate) struct BodyBudget(Arc<Semaphore>);

/// It gives its share of the budget back when dropped.
pub(crate) struct HeldBody {
    pub bytes: Vec<u8>,
    share: OwnedSemaphorePermit,
}

impl BodyBudget {
    /// `bytes` are for all the bodies that have not yet become tokens.
    pub(crate) fn new(bytes: u64) -> Self {
        Self(Arc::new(Semaphore::new(MAX_BODY_BYTES.max(bytes as usize))))
    }

    pub(crate) async fn read(&self, body: Body) -> Result<HeldBody, ApiError> {
        tokio::time::timeout(MAX_READING_TIME, self.read_parts(body)).await.map_err(|_| {
            let message = format!("the body did not arrive within {} seconds", MAX_READING_TIME.as_secs());
            ApiError::new(StatusCode::REQUEST_TIMEOUT, message)
        })?
    }

    async fn read_parts(&self, body: Body) -> Result<HeldBody, ApiError> {
        let take = |len: usize| {
            let busy = "too many request bodies are being read; try again in a moment";
            Arc::clone(&self.0).try_acquire_many_owned(len as u32).map_err(|_| ApiError::overloaded(busy))
        };
        let (mut held, mut parts) = (HeldBody { bytes: Vec::new(), share: take(0)? }, body.into_data_stream());
        while let Some(part) = parts.next().await {
            let part =
                part.map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, format!("cannot read the body: {error}")))?;
            if held.bytes.len() + part.len() > MAX_BODY_BYTES {
                return Err(ApiError::new(
                    StatusCode::PAYLOAD_TOO_LARGE,
                    format!("the body is over {MAX_BODY_BYTES} bytes"),
                ));
            }
            held.share
                .merge(take((held.bytes.len() + part.len()).saturating_sub(FREE_BYTES) - held.share.num_permits())?);
            held.bytes.extend(&part);
        }
        Ok(held)
    }
}

impl HeldBody {
    /// A parsed value takes dozens of times the bytes of its text, so they are counted first.
    pub(crate) fn check_values(&self, context: usize, prompt_field: &str) -> Result<(), ApiError> {
        let (mut values, mut bytes, mut is_in_text) = (0, self.bytes.iter(), false);
        while let Some(byte) = bytes.next() {
            match byte {
                b'"' => is_in_text = !is_in_text,
                b'\\' => _ = bytes.next(),
                b',' | b'[' | b'{' if !is_in_text => values += 1,
                _ => {}
            }
        }
        if values > context + MAX_OTHER_VALUES {
            let message = format!("the body has {values} JSON values, but the context holds {context} tokens");
            return Err(ApiError::too_long(prompt_field, message));
        }
        Ok(())
    }
}
