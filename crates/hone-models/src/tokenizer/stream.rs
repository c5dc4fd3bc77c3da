//! Tokens to text as they arrive, in whole characters only.

use super::Tokenizer;

#[derive(Default)]
pub struct TextStream {
    /// The start of a character whose other bytes are still to come.
    pending: Vec<u8>,
    drops_space: bool,
}

impl TextStream {
    /// For a text of its own, such as a chat reply, and not the continuation of one.
    pub fn for_new_text(tokenizer: &Tokenizer) -> Self {
        Self { pending: Vec::new(), drops_space: tokenizer.adds_leading_space() }
    }

    /// The characters that `bytes` complete. Bytes that can never form one become U+FFFD.
    pub fn push(&mut self, mut bytes: &[u8]) -> String {
        if !bytes.is_empty() && std::mem::take(&mut self.drops_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        self.pending.extend(bytes);
        let tail = self.pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = std::str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let held = self.pending.split_off(self.pending.len() - if unfinished { tail.len() } else { 0 });
        String::from_utf8_lossy(&std::mem::replace(&mut self.pending, held)).into_owned()
    }

    /// What is left when no more tokens come.
    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.pending)).into_owned()
    }
}
