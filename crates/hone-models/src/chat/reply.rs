//! Divides a reply into thinking, answer and tool calls as it arrives. Where its tokens are cut makes no difference.

use super::{CallSyntax, Tool, ToolCall};

/// How a reply that is a call starts, in Llama's syntax.
const BARE_CALLS: [&str; 2] = ["{\"name\"", "{\"type\": \"function\""];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Thinking {
    pub opening: &'static str,
    /// A word that follows the opening mark.
    pub label: &'static str,
    pub closing: &'static str,
    /// Whether the prompt ends inside the thinking.
    pub is_open: bool,
}

impl Thinking {
    pub(super) fn of_template(source: &str) -> Option<Self> {
        let kinds = [["<|channel>", "thought", "<channel|>"], ["[THINK]", "", "[/THINK]"], ["<think>", "", "</think>"]];
        let is_used = |[opening, _, closing]: &[&str; 3]| source.contains(closing) || source.contains(opening);
        let [opening, label, closing] = kinds.into_iter().find(is_used)?;
        Some(Self { opening, label, closing, is_open: false })
    }

    /// `None` if the prompt has ended the thinking already. `begun` is what it holds of the reply.
    pub(super) fn after(self, prompt: &str, begun: &str) -> Option<Self> {
        let tail = if begun.is_empty() { prompt.trim_end() } else { begun };
        let is_open = match begun {
            "" => tail.strip_suffix(self.label).is_some_and(|tail| tail.ends_with(self.opening)),
            _ => begun.rfind(self.opening) > begun.rfind(self.closing),
        };
        (is_open || (begun.is_empty() && !tail.ends_with(self.closing))).then_some(Self { is_open, ..self })
    }
}

/// What a reply to one prompt may hold.
#[derive(Clone, Debug, Default)]
pub struct ReplyLayout {
    pub thinking: Option<Thinking>,
    /// With the tools that may be called.
    pub calls: Option<(CallSyntax, Vec<Tool>)>,
}

impl ReplyLayout {
    /// The marks that a parser must see, even where they are control tokens.
    pub fn marks(&self) -> Vec<&'static str> {
        let of_thinking = self.thinking.iter().flat_map(|thinking| [thinking.opening, thinking.closing]);
        of_thinking.chain(self.calls.iter().flat_map(|(syntax, _)| syntax.marks())).collect()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Piece {
    Thinking(String),
    Answer(String),
    Call(ToolCall),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    BeforeThinking,
    InThinking,
    BeforeAnswer,
    InAnswer,
    InCall,
}

pub struct ReplyParser {
    layout: std::sync::Arc<ReplyLayout>,
    place: Place,
    /// What cannot be assigned yet.
    held: String,
    /// Line breaks that only set a part off from its mark are dropped.
    follows_mark: bool,
    /// In a call: where its body starts in `held`, and up to where no end of it was found.
    body: usize,
    searched: usize,
    has_called: bool,
    pieces: Vec<Piece>,
}

/// Where a suffix of `text` starts that may grow into `mark`, with the characters before it that go with the mark.
fn undecided(text: &str, mark: &str, is_padding: fn(char) -> bool) -> usize {
    let nearest = text.ceil_char_boundary(text.len().saturating_sub(mark.len()));
    let start = (nearest..text.len()).find(|&at| text.get(at..).is_some_and(|tail| mark.starts_with(tail)));
    text[..start.unwrap_or(text.len())].trim_end_matches(is_padding).len()
}

fn is_line_break(character: char) -> bool {
    character == '\n'
}

impl ReplyParser {
    pub fn new(layout: std::sync::Arc<ReplyLayout>) -> Self {
        let (place, follows_mark) = match layout.thinking {
            Some(Thinking { is_open: true, .. }) => (Place::InThinking, true),
            Some(_) => (Place::BeforeThinking, false),
            None => (Place::BeforeAnswer, false),
        };
        Self {
            layout,
            place,
            held: String::new(),
            follows_mark,
            body: 0,
            searched: 0,
            has_called: false,
            pieces: Vec::new(),
        }
    }

    pub fn is_thinking(&self) -> bool {
        self.place == Place::InThinking
    }

    /// The pieces that `text` settles. A call comes whole, once it has ended.
    pub fn push(&mut self, text: &str) -> Vec<Piece> {
        self.held += text;
        while self.advance() {}
        std::mem::take(&mut self.pieces)
    }

    /// A call that cannot be read is given as text, unless the reply `was_cut_off` in it.
    pub fn finish(&mut self, was_cut_off: bool) -> Vec<Piece> {
        let is_dropped = match self.place {
            Place::InCall => self.take_calls(self.held.len()) || was_cut_off,
            // Only the start of a mark, or blanks before one, can be held here.
            _ => was_cut_off && self.has_called,
        };
        let kind = if self.is_thinking() { Piece::Thinking } else { Piece::Answer };
        self.emit(kind, if is_dropped { 0 } else { self.held.len() });
        self.held.clear();
        std::mem::take(&mut self.pieces)
    }

    fn emit(&mut self, kind: fn(String) -> Piece, len: usize) {
        self.pieces.extend((len > 0).then(|| kind(self.held.drain(..len).collect())));
    }

    fn go(&mut self, place: Place, dropped: usize) -> bool {
        self.held.drain(..dropped);
        (self.place, self.follows_mark) = (place, dropped > 0);
        true
    }

    fn open_call(&mut self, body: usize) -> bool {
        (self.body, self.searched) = (body, body);
        self.go(Place::InCall, 0)
    }

    /// Says whether the place changed.
    fn advance(&mut self) -> bool {
        if self.follows_mark {
            self.held.drain(..self.held.len() - self.held.trim_start_matches(is_line_break).len());
            if self.held.is_empty() {
                return false;
            }
            self.follows_mark = false;
        }
        let (syntax, start) = (self.layout.calls.as_ref().map(|(syntax, _)| *syntax), self.held.trim_start());
        let blanks = self.held.len() - start.len();
        match (self.place, self.layout.thinking, syntax) {
            (Place::BeforeThinking, Some(Thinking { opening, label, .. }), _) => match [opening, label].concat() {
                mark if start.starts_with(&mark) => self.go(Place::InThinking, blanks + mark.len()),
                mark => !mark.starts_with(start) && self.go(Place::BeforeAnswer, 0),
            },
            (Place::InThinking, Some(Thinking { closing, .. }), _) => {
                let found = self.held.find(closing);
                let text = found.map(|at| self.held[..at].trim_end_matches(is_line_break).len());
                let len = text.unwrap_or_else(|| undecided(&self.held, closing, is_line_break));
                self.emit(Piece::Thinking, len);
                found.is_some_and(|at| self.go(Place::BeforeAnswer, at - len + closing.len()))
            }
            (Place::BeforeAnswer, _, Some(CallSyntax::Llama)) => match () {
                () if BARE_CALLS.iter().any(|call| start.starts_with(call)) => self.open_call(blanks),
                () => !BARE_CALLS.iter().any(|call| call.starts_with(start)) && self.go(Place::InAnswer, 0),
            },
            (Place::InCall, _, Some(syntax)) => self.end_call(syntax),
            (_, _, Some(syntax)) => {
                let found = self.held.find(syntax.opening());
                let text = found.map(|at| self.held[..at].trim_end().len());
                let len = text.unwrap_or_else(|| undecided(&self.held, syntax.opening(), char::is_whitespace));
                self.emit(Piece::Answer, len);
                found.is_some_and(|at| self.open_call(at - len + syntax.opening().len()))
            }
            (_, _, None) => {
                self.emit(Piece::Answer, self.held.len());
                false
            }
        }
    }

    /// A mark inside an argument does not end the call, since what is before it cannot be read.
    fn end_call(&mut self, syntax: CallSyntax) -> bool {
        let mark = syntax.closing().unwrap_or(syntax.opening());
        while let Some(at) = self.held[self.searched..].find(mark).map(|at| self.searched + at) {
            self.searched = at + mark.len();
            if self.take_calls(at) {
                return self.go(Place::InAnswer, if syntax.closing().is_some() { self.searched } else { at });
            }
        }
        false
    }

    fn take_calls(&mut self, end: usize) -> bool {
        let read = |(syntax, tools): &(CallSyntax, Vec<Tool>)| syntax.read(&self.held[self.body..end], tools);
        let calls = self.layout.calls.as_ref().and_then(read);
        self.has_called |= calls.is_some();
        calls.map(|calls| self.pieces.extend(calls.into_iter().map(Piece::Call))).is_some()
    }
}
