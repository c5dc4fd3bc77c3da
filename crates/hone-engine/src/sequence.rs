//! One request from its arrival to its last event.

use hone_graph::{Draw, Sampling};
use hone_models::{Codec, TextStream};

use crate::pages::PageList;
use crate::speculation::Guesses;
use crate::stop::StopFilter;
use crate::{Event, Finish, Listener, Request, Savings};

pub(crate) struct Sequence {
    pub tokens: Vec<u32>,
    pub prompt_len: usize,
    /// The length at which generation ends.
    pub end: usize,
    pub pages: PageList,
    pub guesses: Guesses,
    pub savings: Savings,
    sampling: Sampling,
    ignore_eos: bool,
    text: TextStream,
    stops: StopFilter,
    listener: Box<dyn Listener>,
    done: bool,
}

impl Sequence {
    pub(crate) fn new(request: Request, listener: Box<dyn Listener>, codec: &Codec, context: usize) -> Self {
        let Request { prompt, max_tokens, sampling, stop, ignore_eos, is_new_text } = request;
        Self {
            prompt_len: prompt.len(),
            end: max_tokens.map_or(context, |reply| prompt.len() + reply),
            // Each prompt token is taken off as it is computed.
            savings: Savings { cached_tokens: prompt.len(), ..Savings::default() },
            tokens: prompt,
            pages: PageList::default(),
            guesses: Guesses::default(),
            sampling,
            ignore_eos,
            text: if is_new_text { TextStream::for_new_text(&codec.tokenizer) } else { TextStream::default() },
            stops: StopFilter::new(stop),
            listener,
            done: false,
        }
    }

    /// Tokens that are not in the cache: one while it decodes.
    pub(crate) fn unread(&self) -> usize {
        self.tokens.len() - self.pages.filled
    }

    pub(crate) fn missing_pages(&self) -> usize {
        self.pages.missing(self.tokens.len())
    }

    /// The draw for the token that comes `ahead` after the next.
    pub(crate) fn draw(&self, ahead: usize) -> Draw {
        Draw { sampling: self.sampling, position: self.tokens.len() + ahead }
    }

    pub(crate) fn is_done(&self) -> bool {
        self.done
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.done || self.listener.is_gone()
    }

    pub(crate) fn accept(&mut self, id: u32, codec: &Codec) {
        self.tokens.push(id);
        let at_stop_token = !self.ignore_eos && codec.stop_tokens.contains(&id);
        let is_last = at_stop_token || self.tokens.len() == self.end;
        let mut text = if at_stop_token { String::new() } else { self.text.push(&codec.tokenizer.token_bytes(id)) };
        if is_last {
            text += &self.text.finish();
        }
        let (mut text, at_stop_string) = self.stops.push(&text);
        if is_last {
            text += &self.stops.finish();
        }
        self.listener.send(Event::Token { id, text });
        if at_stop_token || at_stop_string {
            self.close(Event::Finished(Finish::Stop, self.savings));
        } else if is_last {
            self.close(Event::Finished(Finish::Length, self.savings));
        }
    }

    pub(crate) fn close(&mut self, event: Event) {
        self.listener.send(event);
        self.done = true;
    }
}
