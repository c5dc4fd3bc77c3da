//! A reply that another thread puts together, in place of an engine.

use std::time::Instant;

use hone_engine::Savings;
use hone_models::Piece;
use serde_json::{Map, Value};
use tokio::sync::mpsc::UnboundedSender;

use super::listener::News;
use crate::error::ApiError;

pub(crate) struct Relay(pub(super) UnboundedSender<(usize, Instant, News)>);

#[derive(Clone, Default)]
pub(crate) struct Ending {
    pub was_cut_off: bool,
    pub is_blocked: bool,
    pub stop_string: Option<String>,
    /// Of the prompt, of the reply, and of its thinking.
    pub tokens: [usize; 3],
    pub savings: Savings,
    /// Further fields of the response, in any protocol.
    pub extras: Map<String, Value>,
}

impl Relay {
    fn pass_on(&self, news: News) {
        self.0.send((0, Instant::now(), news)).ok();
    }

    pub(crate) fn send(&self, piece: Piece) {
        self.pass_on(News::Piece(piece));
    }

    pub(crate) fn end(&self, ending: Ending) {
        self.pass_on(News::End(Box::new(ending)));
    }

    pub(crate) fn fail(&self, error: ApiError) {
        self.pass_on(News::Error(Box::new(error)));
    }

    /// Whether the client has left.
    pub(crate) fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    pub(crate) async fn closed(&self) {
        self.0.closed().await;
    }
}
