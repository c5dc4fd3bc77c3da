//! Training by the `tokenizers` crate, set up as GPT-2 and BERT have it.

use std::collections::BTreeSet;
use std::sync::Mutex;

use serde::Serialize;
use serde_json::{Value, json};
use tokenizers::models::bpe::{BPE, BpeTrainer};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::{
    AddedToken, NormalizedString, Normalizer, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer,
    Tokenizer, Trainer,
};

use crate::{Error, Result};

const END: &str = "<|endoftext|>";
const BERT_MARKS: [(&str, &str); 5] = [
    ("pad_token", "[PAD]"),
    ("unk_token", "[UNK]"),
    ("cls_token", "[CLS]"),
    ("sep_token", "[SEP]"),
    ("mask_token", "[MASK]"),
];
/// Merging takes time that grows with the square of a word's length.
const LONGEST_WORD: usize = 100;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Algorithm {
    /// On bytes, so that any text can be written.
    #[default]
    Bpe,
    Wordpiece,
}

pub(super) fn failed(error: impl std::fmt::Display) -> Error {
    hone_models::Error::Tokenizer(error.to_string()).into()
}

/// The words of a corpus, counted once for any number of sizes.
pub(super) struct Counted {
    algorithm: Algorithm,
    trainer: BpeTrainer,
    specials: Vec<String>,
    /// A `tokenizer.json` without a vocabulary.
    blank: Value,
    /// The special tokens and the alphabet.
    pub least_size: usize,
}

impl Algorithm {
    fn blank(self, lowercases: bool) -> Value {
        let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
        match self {
            Self::Bpe => json!({
                "normalizer": lowercases.then(|| json!({"type": "Lowercase"})),
                "pre_tokenizer": bytes,
                "decoder": bytes,
                "model": {"type": "BPE", "vocab": {}, "merges": []},
            }),
            Self::Wordpiece => json!({
                "normalizer": {"type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true, "lowercase": lowercases},
                "pre_tokenizer": {"type": "BertPreTokenizer"},
                "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
                "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
                "model": {"type": "WordPiece", "vocab": {}, "unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": LONGEST_WORD},
            }),
        }
    }

    /// Its `tokenizer_config.json`.
    pub(super) fn settings(self) -> Value {
        let marks = if self == Self::Bpe {
            &[("bos_token", END), ("eos_token", END), ("pad_token", END)][..]
        } else {
            &BERT_MARKS
        };
        Value::from_iter([("tokenizer_class", "PreTrainedTokenizerFast")].into_iter().chain(marks.iter().copied()))
    }

    pub(super) fn count(self, passages: &[String], lowercases: bool, more_specials: &[String]) -> Result<Counted> {
        let blank = self.blank(lowercases);
        let mut specials =
            if self == Self::Bpe { vec![END.to_owned()] } else { BERT_MARKS.map(|own| own.1.into()).into() };
        more_specials.iter().for_each(|own| specials.extend((!specials.contains(own)).then(|| own.clone())));
        let (cutter, alphabet) = (blank.to_string().parse::<Tokenizer>().map_err(failed)?, Mutex::new(BTreeSet::new()));
        let words_of = |passage: &str| {
            let mut text =
                NormalizedString::from(specials.iter().fold(passage.to_owned(), |text, own| text.replace(own, " ")));
            cutter.get_normalizer().map(|own| own.normalize(&mut text)).transpose()?;
            let mut words = PreTokenizedString::from(text);
            cutter.get_pre_tokenizer().map(|own| own.pre_tokenize(&mut words)).transpose()?;
            let words = words.get_splits(OffsetReferential::Normalized, OffsetType::Byte).into_iter().map(|own| own.0);
            let words =
                Vec::from_iter(words.filter(|word| word.chars().nth(LONGEST_WORD).is_none()).map(str::to_owned));
            let letters = words.iter().filter(|_| self == Self::Wordpiece).flat_map(|word| word.char_indices());
            let letters = BTreeSet::from_iter(letters.flat_map(|(at, letter)| [(false, letter), (at > 0, letter)]));
            alphabet.lock().expect("nothing panics while it is held").extend(letters);
            Ok(words)
        };
        let mut trainer = BpeTrainer::builder().show_progress(false).min_frequency(2).build();
        trainer.feed(passages.iter(), words_of).map_err(failed)?;
        // The trainer would number inner letters in the order of a hash table, and break ties by their numbers.
        let mut letters = alphabet.into_inner().expect("nothing panics while it is held");
        letters.extend(ByteLevel::alphabet().into_iter().filter(|_| self == Self::Bpe).map(|own| (false, own)));
        let letters =
            letters.into_iter().map(|(is_inner, letter)| if is_inner { format!("##{letter}") } else { letter.into() });
        trainer.special_tokens =
            specials.iter().cloned().chain(letters).map(|own| AddedToken::from(own, true)).collect();
        trainer.continuing_subword_prefix = (self == Self::Wordpiece).then(|| "##".into());
        Ok(Counted { algorithm: self, least_size: trainer.special_tokens.len(), trainer, specials, blank })
    }
}

impl Counted {
    /// With at most `size` tokens. WordPiece's are found by BPE's merges, as the crate's own trainer does.
    pub(super) fn fit(&mut self, size: usize) -> Result<Tokenizer> {
        let (mut model, mut json) = (BPE::default(), self.blank.clone());
        self.trainer.vocab_size = size;
        self.trainer.train(&mut model).map_err(failed)?;
        let mut model = serde_json::to_value(model).map_err(failed)?;
        match self.algorithm {
            Algorithm::Bpe => json["model"] = model,
            Algorithm::Wordpiece => json["model"]["vocab"] = model["vocab"].take(),
        }
        let mut tokenizer = json.to_string().parse::<Tokenizer>().map_err(failed)?;
        tokenizer.add_special_tokens(self.specials.iter().map(|own| AddedToken::from(own, true))).map_err(failed)?;
        Ok(tokenizer)
    }
}
