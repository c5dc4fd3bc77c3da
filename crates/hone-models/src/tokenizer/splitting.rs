//! The rules that cut text into words before byte-level BPE. GGUF stores only a rule's name.

use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::digits::Digits;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{PreTokenizerWrapper, SplitDelimiterBehavior};

const CONTRACTIONS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const BLANKS: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";

#[derive(Clone, Copy)]
enum Words {
    Gpt2,
    DigitsThenGpt2,
    /// Runs of letters, with or without their combining marks, and of up to so many digits.
    Letters {
        with_marks: bool,
        digits: u8,
    },
    /// The same, with a new word at each capital.
    Cased {
        with_contractions: bool,
        digits: u8,
    },
}

#[derive(Clone, Copy)]
pub(super) struct Splitting {
    /// llama.cpp's names for the rule; the first is the one written.
    pub names: &'static [&'static str],
    words: Words,
    /// Whether a word that is a token is taken whole.
    pub ignores_merges: bool,
    /// Whether text is put in Unicode's composed form first.
    pub composes: bool,
}

impl Splitting {
    const GPT2: Self = Self { names: &["gpt-2"], words: Words::Gpt2, ignores_merges: false, composes: false };
    pub(super) const ALL: [Self; 7] = [
        Self::GPT2,
        Self { names: &["smollm"], words: Words::DigitsThenGpt2, ..Self::GPT2 },
        Self {
            names: &["llama-bpe", "llama3", "llama-v3", "smaug-bpe", "lfm2"],
            words: Words::Letters { with_marks: false, digits: 3 },
            ignores_merges: true,
            composes: false,
        },
        Self {
            names: &["qwen2", "deepseek-r1-qwen"],
            words: Words::Letters { with_marks: false, digits: 1 },
            composes: true,
            ..Self::GPT2
        },
        Self {
            names: &["qwen35"],
            words: Words::Letters { with_marks: true, digits: 1 },
            composes: true,
            ..Self::GPT2
        },
        Self {
            names: &["tekken", "pixtral"],
            words: Words::Cased { with_contractions: false, digits: 1 },
            ignores_merges: true,
            composes: false,
        },
        Self { names: &["gpt-4o"], words: Words::Cased { with_contractions: true, digits: 3 }, ..Self::GPT2 },
    ];

    pub(super) fn pre_tokenizer(self) -> PreTokenizerWrapper {
        let bytes = |with_gpt2_words| ByteLevel::new(false, true, with_gpt2_words).into();
        let (before_word, pattern) = (r"[^\r\n\p{L}\p{N}]?", |words: String| {
            let split =
                Split::new(SplitPattern::Regex(format!("{words}|{BLANKS}")), SplitDelimiterBehavior::Isolated, false);
            vec![split.expect("the pattern is valid").into(), bytes(false)]
        });
        let steps = match self.words {
            Words::Gpt2 => vec![bytes(true)],
            Words::DigitsThenGpt2 => vec![Digits::new(true).into(), bytes(true)],
            Words::Letters { with_marks, digits } => {
                let letters = if with_marks { r"\p{L}\p{M}" } else { r"\p{L}" };
                pattern(format!(
                    r"{CONTRACTIONS}|{before_word}[{letters}]+|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*"
                ))
            }
            Words::Cased { with_contractions, digits } => {
                let (upper, lower) = (r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]");
                let ending = if with_contractions { format!("{CONTRACTIONS}?") } else { String::new() };
                let words = format!("{before_word}{upper}*{lower}+{ending}|{before_word}{upper}+{lower}*{ending}");
                pattern(format!(r"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*"))
            }
        };
        Sequence::new(steps).into()
    }
}
