//! Takes a reply's events on the engine's thread, where their times are exact.

use std::sync::Arc;
use std::time::Instant;

use hone_engine::{Event, Listener};
use hone_models::Piece;
use tokio::sync::mpsc::UnboundedSender;

use super::Ending;
use crate::error::ApiError;
use crate::observe::Meters;

pub(super) enum News {
    Start,
    StopString(String),
    Event(Event),
    /// These three come from a relay.
    Piece(Piece),
    End(Box<Ending>),
    Error(Box<ApiError>),
}

/// When a client leaves, its replies are dropped, which closes the channel and so cancels the request.
pub(super) struct Channel {
    pub index: usize,
    pub sender: UnboundedSender<(usize, Instant, News)>,
    pub meters: Arc<Meters>,
    pub arrived: Instant,
    /// Only the first reply to a prompt counts it.
    pub prompt_tokens: Option<usize>,
    pub progress: Progress,
}

#[derive(Default)]
pub(super) struct Progress {
    started: Option<Instant>,
    /// The first and the latest.
    token_times: Option<(Instant, Instant)>,
    tokens: usize,
    reason: Option<&'static str>,
}

impl Channel {
    fn pass_on(&self, at: Instant, news: News) {
        self.sender.send((self.index, at, news)).ok();
    }

    fn measure(&mut self, event: &Event, now: Instant) {
        let (meters, progress) = (&self.meters, &mut self.progress);
        let started = progress.started.unwrap_or(now);
        match (event, progress.token_times) {
            (Event::Token { .. }, times) => {
                match times {
                    Some((_, last)) => meters.between_tokens.note(now - last),
                    None => {
                        meters.first_token.note(now - self.arrived);
                        meters.prefill.note(now - started);
                        meters.prompt_tokens.inc_by(self.prompt_tokens.unwrap_or(0) as u64);
                    }
                }
                meters.generation_tokens.inc();
                (progress.token_times, progress.tokens) =
                    (Some((times.map_or(now, |(first, _)| first), now)), progress.tokens + 1);
            }
            (Event::Finished(finish, savings), times) => {
                if let Some(tokens) = self.prompt_tokens {
                    meters.prompt_tokens.inc_by(times.map_or(tokens as u64, |_| 0));
                    meters.prompt_lengths.observe(tokens as f64);
                    meters.prefix_queries.inc_by(tokens as u64);
                    meters.prefix_hits.inc_by(savings.cached_tokens as u64);
                }
                let decoding = times.map(|(first, last)| last - first).unwrap_or_default();
                decoding
                    .checked_div(progress.tokens.saturating_sub(1) as u32)
                    .into_iter()
                    .for_each(|time| meters.each_token.note(time));
                meters.decode.note(decoding);
                meters.inference.note(now - started);
                meters.whole.note(now - self.arrived);
                meters.reply_lengths.observe(progress.tokens as f64);
                meters.guessed_tokens.inc_by(savings.guessed_tokens as u64);
                meters.accepted_tokens.inc_by(savings.accepted_tokens as u64);
                self.end(finish.name());
            }
            (Event::Failed(_), _) => self.end("error"),
            _ => {}
        }
    }

    fn end(&mut self, reason: &'static str) {
        if self.progress.reason.replace(reason).is_none() {
            self.meters.finished.with_label_values(&[reason]).inc();
        }
    }
}

impl Listener for Channel {
    fn send(&mut self, event: Event) {
        let now = Instant::now();
        self.measure(&event, now);
        self.pass_on(now, News::Event(event));
    }

    fn note_start(&mut self) {
        if self.progress.started.is_none() {
            let now = *self.progress.started.insert(Instant::now());
            self.meters.queue.note(now - self.arrived);
            self.pass_on(now, News::Start);
        }
    }

    fn note_stop_string(&mut self, stop: &str) {
        self.pass_on(Instant::now(), News::StopString(stop.to_owned()));
    }

    fn is_gone(&self) -> bool {
        self.sender.is_closed()
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        if self.is_gone() {
            self.end("abort");
        }
    }
}
