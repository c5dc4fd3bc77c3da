//! The way from a guarded request's thread to its client.

use hone_models::Piece;
use tokio::sync::oneshot;

use crate::error::{ApiError, Result};
use crate::generation::{Ending, Relay, Replies};

pub(super) struct Outlet {
    /// Until the replies are handed over, an error is the answer's status.
    unopened: Option<(oneshot::Sender<Result<Replies>>, Replies)>,
    pub relay: Relay,
    /// Whether any of the answer's text has gone.
    pub has_answered: bool,
}

impl Outlet {
    pub(super) fn new(start: oneshot::Sender<Result<Replies>>, (relay, replies): (Relay, Replies)) -> Self {
        Self { unopened: Some((start, replies)), relay, has_answered: false }
    }

    pub(super) fn require_client(&self) -> Result<()> {
        let has_left = self.unopened.as_ref().map_or_else(|| self.relay.is_closed(), |(start, _)| start.is_closed());
        if has_left { Err(ApiError::internal("the client has left")) } else { Ok(()) }
    }

    pub(super) fn open(&mut self) {
        self.unopened.take().into_iter().for_each(|(start, replies)| drop(start.send(Ok(replies))));
    }

    /// A model's own replies, or an error, in place of all that would be relayed.
    pub(super) fn hand_over(&mut self, outcome: Result<Replies>) {
        match (self.unopened.take(), outcome) {
            (Some((start, _)), outcome) => drop(start.send(outcome)),
            (None, outcome) => outcome.err().into_iter().for_each(|error| self.relay.fail(error)),
        }
    }

    pub(super) fn send(&mut self, piece: Piece) {
        if !matches!(&piece, Piece::Answer(text) | Piece::Thinking(text) if text.is_empty()) {
            self.has_answered |= matches!(piece, Piece::Answer(_));
            self.relay.send(piece);
        }
    }

    pub(super) fn end(&mut self, ending: Ending) {
        self.open();
        self.relay.end(ending);
    }
}
