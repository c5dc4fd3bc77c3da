//! Turns one reply's tokens into events.

use hone_models::{Codec, TextStream};

use crate::stop::StopFilter;
use crate::{Event, Finish, Listener, Request, Savings};

pub(crate) struct Voice {
    listener: Box<dyn Listener>,
    text: TextStream,
    stops: StopFilter,
    stop_tokens: Vec<u32>,
    spelt_out: Vec<u32>,
    is_done: bool,
}

impl Voice {
    pub(crate) fn new(request: &Request, listener: Box<dyn Listener>, codec: &Codec) -> Self {
        // A constraint is about the very bytes, so it keeps any leading space.
        let is_new_text = (request.is_new_text || codec.reply_start.is_some()) && request.grammar.is_none();
        let text = if is_new_text { TextStream::for_new_text(&codec.tokenizer) } else { TextStream::default() };
        Self {
            listener,
            text,
            stops: StopFilter::new(request.stop.clone()),
            stop_tokens: codec
                .stop_tokens
                .iter()
                .filter(|_| !request.ignore_eos)
                .chain(&request.stop_tokens)
                .copied()
                .collect(),
            spelt_out: request.spelt_out.clone(),
            is_done: false,
        }
    }

    pub(crate) fn is_done(&self) -> bool {
        self.is_done
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.is_done || self.listener.is_gone()
    }

    pub(crate) fn note_start(&mut self) {
        self.listener.note_start();
    }

    pub(crate) fn is_stop_token(&self, id: u32) -> bool {
        self.stop_tokens.contains(&id)
    }

    /// `end` is why this is the last token, if the caller knows that it is.
    pub(crate) fn say(&mut self, id: u32, end: Option<Finish>, codec: &Codec, savings: Savings) {
        let at_stop_token = self.is_stop_token(id);
        let end = at_stop_token.then_some(Finish::Stop).or(end);
        let mut text = match () {
            () if at_stop_token => String::new(),
            () if self.spelt_out.contains(&id) => self.text.finish() + &codec.tokenizer.token_label(id),
            () => self.text.push(&codec.tokenizer.token_bytes(id)),
        };
        if end.is_some() {
            text += &self.text.finish();
        }
        let (mut text, stop_string) = self.stops.push(&text);
        stop_string.iter().for_each(|stop| self.listener.note_stop_string(stop));
        if end.is_some() {
            text += &self.stops.finish();
        }
        self.send(Event::Token { id, text });
        if let Some(finish) = stop_string.map(|_| Finish::Stop).or(end) {
            self.send(Event::Finished(finish, savings));
        }
    }

    /// Nothing is sent after a last event.
    pub(crate) fn send(&mut self, event: Event) {
        if !self.is_done {
            self.is_done = matches!(event, Event::Finished(..) | Event::Failed(_));
            self.listener.send(event);
        }
    }
}
