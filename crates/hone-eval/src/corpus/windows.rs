//! Documents as sliding windows of tokens, and as passages that are the same for every tokenizer.

use std::ops::Range;

use hone_engine::Window;
use hone_models::Checkpoint;

use crate::{Error, Result};

const PASSAGE_BYTES: usize = 1000;
/// Tokenizing takes a hundred times the text's memory, so it goes in runs.
const RUN_BYTES: usize = 1 << 20;

pub(super) fn passages(text: &str) -> impl Iterator<Item = Range<usize>> {
    hone_io::cut_at_words(text, PASSAGE_BYTES)
}

#[derive(Clone, Copy)]
pub(super) struct Sliding {
    /// The most tokens that the model reads.
    pub window: usize,
    /// The new tokens of each window after the first.
    pub stride: usize,
}

impl Sliding {
    /// Every token but the first is a target once. The last window is as long as the others.
    fn over(self, tokens: &[u32]) -> impl Iterator<Item = Window> {
        let first = 1..tokens.len().min(self.window + 1);
        let next = move |last: &Range<usize>| Some(last.end..tokens.len().min(last.end + self.stride));
        std::iter::successors(Some(first), next).take_while(|targets| !targets.is_empty()).map(move |targets| {
            let start = targets.end.saturating_sub(self.window + 1);
            Window { tokens: tokens[start..targets.end].to_vec(), scored_from: targets.start - start }
        })
    }
}

#[derive(Default, PartialEq)]
pub(super) struct Tokenized {
    pub windows: Vec<Window>,
    /// How many targets end in each passage, document after document.
    pub passage_tokens: Vec<usize>,
}

impl Tokenized {
    pub(super) fn of<'a>(
        documents: impl Iterator<Item = &'a str>,
        model: &Checkpoint,
        sliding: Sliding,
    ) -> Result<Self> {
        let (codec, mut all) = (&model.codec, Self::default());
        // Without a token before it, a document's first token would be free.
        let start = codec.leading_token.or(codec.bos_and_eos[0]).or(codec.bos_and_eos[1]);
        let start =
            start.ok_or_else(|| Error::Invalid(format!("{} has no token to start or end a text", model.name)))?;
        for text in documents {
            let (mut tokens, mut ends) = (vec![start], Vec::new());
            for run in hone_io::cut_at_words(text, RUN_BYTES) {
                for (id, end) in codec.tokenizer.encode_with_ends(&text[run.clone()])? {
                    tokens.push(id);
                    ends.push(run.start + end);
                }
            }
            let mut counted = 0;
            for passage in passages(text) {
                let count = ends[counted..].iter().take_while(|&&end| end <= passage.end).count();
                all.passage_tokens.push(count);
                counted += count;
            }
            all.windows.extend(sliding.over(&tokens));
        }
        Ok(all)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_token_is_a_target_once_and_every_byte_is_in_one_piece() {
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..500 {
            let (tokens, window) = (Vec::from_iter(0..rng.u32(1..90)), rng.usize(1..30));
            let windows: Vec<_> = Sliding { window, stride: rng.usize(1..=window) }.over(&tokens).collect();
            assert_eq!(Vec::from_iter(windows.iter().flat_map(Window::targets).copied()), tokens[1..]);
            assert!(windows.iter().all(|one| one.scored_from > 0 && one.tokens.len() == tokens.len().min(window + 1)));
            let text: String = tokens.iter().map(|_| ['a', ' ', '\n', '語'][rng.usize(..4)]).collect();
            assert_eq!(hone_io::cut_at_words(&text, window).map(|piece| &text[piece]).collect::<String>(), text);
        }
    }
}
