//! A model's reply, read on a thread that may wait.

use hone_engine::Finish;
use hone_models::Piece;
use tokio::runtime::Handle;

use crate::error::{ApiError, Result};
use crate::generation::{Ending, Relay, Replies};

/// Dropping it cancels the reply.
pub(super) trait Writer {
    /// `None` after its end. It stops waiting, if it can, once `client` has left.
    fn next(&mut self, client: &Relay) -> Result<Option<Vec<Piece>>>;
    /// With the tokens so far, if it has not ended.
    fn ending(&self) -> Ending;
}

pub(super) struct Local(pub Replies, pub Handle);

impl Writer for Local {
    fn next(&mut self, client: &Relay) -> Result<Option<Vec<Piece>>> {
        let Self(replies, runtime) = self;
        if replies.is_finished() {
            return Ok(None);
        }
        runtime.block_on(async {
            tokio::select! {
                update = replies.next() => Ok(Some(update?.pieces)),
                () = client.closed() => Err(ApiError::internal("the client has left")),
            }
        })
    }

    fn ending(&self) -> Ending {
        let (Replies { prompt_tokens, completion_tokens, thinking_tokens, .. }, choice) = (&self.0, &self.0.choices[0]);
        Ending {
            was_cut_off: choice.finish == Some(Finish::Length),
            stop_string: choice.stop_string.clone(),
            tokens: [*prompt_tokens, *completion_tokens, *thinking_tokens],
            savings: self.0.savings(),
            ..Ending::default()
        }
    }
}
