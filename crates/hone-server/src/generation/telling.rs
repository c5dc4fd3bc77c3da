//! Sends replies whole or as server-sent events, in the words of any protocol.

use std::convert::Infallible;

use axum::Json;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use hone_models::Piece;
use serde_json::Value;

use super::{Replies, Update};
use crate::error::{ApiError, Result};

pub(crate) trait Teller: Send + 'static {
    /// `pieces` are those of each choice.
    fn whole(self, replies: &mut Replies, pieces: Vec<Vec<Piece>>) -> Value;

    fn opening(&mut self, replies: &Replies) -> Vec<Event>;

    /// With the stream's last events, if all replies are now finished.
    fn update(&mut self, replies: &mut Replies, update: Update) -> Vec<Event>;

    fn failure(&mut self, replies: &Replies, error: &ApiError) -> Vec<Event>;
}

pub(crate) fn data(value: &Value) -> Event {
    Event::default().data(value.to_string())
}

/// An event that is named after its `type`.
pub(crate) fn named(value: &Value) -> Event {
    Event::default().event(value["type"].as_str().unwrap_or_default()).data(value.to_string())
}

/// Joins text to earlier text of its kind. Says whether it made a new piece instead.
pub(crate) fn append(pieces: &mut Vec<Piece>, piece: Piece) -> bool {
    let before = pieces.len();
    match (pieces.last_mut(), piece) {
        (Some(Piece::Thinking(text)), Piece::Thinking(more)) | (Some(Piece::Answer(text)), Piece::Answer(more)) => {
            *text += &more
        }
        (_, piece) => pieces.push(piece),
    }
    pieces.len() > before
}

/// Its text, or a call's arguments as JSON.
pub(crate) fn content(piece: &Piece) -> String {
    match piece {
        Piece::Thinking(text) | Piece::Answer(text) => text.clone(),
        Piece::Call(call) => Value::from(call.arguments.clone()).to_string(),
    }
}

pub(crate) fn event_stream(events: impl Stream<Item = Event> + Send + 'static) -> Response {
    // nginx would otherwise hold the events back.
    ([("x-accel-buffering", "no")], Sse::new(events.map(Ok::<_, Infallible>))).into_response()
}

pub(crate) async fn tell(mut replies: Replies, mut teller: impl Teller, is_streamed: bool) -> Result<Response> {
    if !is_streamed {
        let pieces = replies.gather().await?;
        return Ok(Json(teller.whole(&mut replies, pieces)).into_response());
    }
    let opening = teller.opening(&replies);
    let rest = stream::unfold(Some((replies, teller)), |state| async move {
        let (mut replies, mut teller) = state?;
        Some(match replies.next().await {
            Ok(update) => (teller.update(&mut replies, update), (!replies.is_finished()).then_some((replies, teller))),
            Err(error) => {
                replies.call.note_error(&error);
                (teller.failure(&replies, &error), None)
            }
        })
    });
    Ok(event_stream(stream::iter(opening).chain(rest.flat_map(stream::iter))))
}
