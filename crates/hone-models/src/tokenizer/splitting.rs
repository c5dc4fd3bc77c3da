//! The rules that cut text into words before byte-level BPE. GGUF stores only a rule's name.

use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::digits::Digits;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{PreTokenizerWrapper, SplitDelimiterBehavior};

const LLAMA_3_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Splitting {
    Gpt2,
    SmolLm,
    Llama3,
}

impl Splitting {
    pub(super) const ALL: [Self; 3] = [Self::Gpt2, Self::SmolLm, Self::Llama3];

    /// llama.cpp's names for the rule; the first is the one written.
    pub(super) fn names(self) -> &'static [&'static str] {
        match self {
            Self::Gpt2 => &["gpt-2"],
            Self::SmolLm => &["smollm"],
            Self::Llama3 => &["llama-bpe", "llama3", "llama-v3"],
        }
    }

    pub(super) fn pre_tokenizer(self) -> PreTokenizerWrapper {
        let bytes = |with_gpt2_words| ByteLevel::new(false, true, with_gpt2_words).into();
        let steps = match self {
            Self::Gpt2 => vec![bytes(true)],
            Self::SmolLm => vec![Digits::new(true).into(), bytes(true)],
            Self::Llama3 => {
                let words =
                    Split::new(SplitPattern::Regex(LLAMA_3_WORDS.into()), SplitDelimiterBehavior::Isolated, false);
                vec![words.expect("the pattern is valid").into(), bytes(false)]
            }
        };
        Sequence::new(steps).into()
    }
}
