//! Writes a tokenizer as a GGUF vocabulary, and proves that it reads back the same.

use std::collections::HashMap;

use tokenizers::{OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, PreTokenizerWrapper};

use super::splitting::Splitting;
use super::{
    IGNORE_MERGES_KEY, NFC_KEY, PREPEND_SCHEME_KEY, STRIPPING_KEYS, Spelling, TokenType, Tokenizer, failed,
    fallback_byte,
};
use crate::architecture::{ARCHITECTURE_KEY, GEMMA4};
use crate::gguf::Metadata;
use crate::{Error, Result};

/// Text on which splitting rules and normalizers differ.
const PROBE: &str = "It's 3.14159, WE'LL say: 1234567 x2y! camelCase a/\n/b\n\n  def f(a_b):\r\n\treturn a[-1]**2  # ok?!\n\
                     Ünï cafe\u{301} ﬁ 日本語のテキスト Привет, мир 🙂👍🏽   end.  \n";

#[derive(serde::Deserialize)]
struct Bpe {
    merges: Vec<(String, String)>,
    unk_token: Option<String>,
    ignore_merges: bool,
}

impl Tokenizer {
    /// Adds the vocabulary to `metadata`, padded to the embedding's `rows`.
    pub(crate) fn write_gguf(&self, rows: usize, metadata: &mut Metadata) -> Result<()> {
        let unwritable = |what: &str| Error::Unsupported(format!("writing to GGUF a tokenizer {what}"));
        let model = serde_json::to_value(self.inner.get_model()).map_err(failed)?;
        let bpe: Bpe = serde_json::from_value(model).map_err(|_| unwritable("that is not BPE"))?;
        if self.spelling == Spelling::Words {
            return Err(unwritable("that is neither byte-level nor SentencePiece-style"));
        }
        let mut added = self.inner.get_added_vocabulary().get_added_tokens_decoder().clone();
        added.retain(|&id, _| (id as usize) < rows);
        let describe = |id: u32| {
            let Some(text) = self.token_text(id) else { return (format!("[PAD{id}]"), TokenType::Unused as i32) };
            let pieces = self.spelling == Spelling::Pieces;
            let kind = match added.get(&id) {
                _ if pieces && bpe.unk_token.as_ref() == Some(&text) => TokenType::Unknown,
                Some(token) if token.special => TokenType::Control,
                Some(_) => TokenType::UserDefined,
                None if pieces && fallback_byte(&text).is_some() => TokenType::Byte,
                None => TokenType::Normal,
            };
            (text, kind as i32)
        };
        let (tokens, types): (Vec<_>, Vec<_>) = (0..rows as u32).map(describe).unzip();

        let merges = || bpe.merges.iter().map(|(left, right)| format!("{left} {right}")).collect::<Vec<_>>();
        if self.spelling == Spelling::ByteLevel {
            let own = self.inner.get_pre_tokenizer().and_then(words);
            let splitting = Splitting::ALL.into_iter().find(|splitting| words(&splitting.pre_tokenizer()) == own);
            let splitting = splitting.ok_or_else(|| unwritable("with this model's pre-tokenizer"))?;
            metadata.set("tokenizer.ggml.model", "gpt2");
            metadata.set("tokenizer.ggml.pre", splitting.names[0]);
            metadata.set("tokenizer.ggml.merges", merges());
            let composes = self.encode("e\u{301}")? == self.encode("é")?;
            for (key, own, implied) in [
                (NFC_KEY, composes, splitting.composes),
                (IGNORE_MERGES_KEY, bpe.ignore_merges, splitting.ignores_merges),
            ] {
                if own != implied {
                    metadata.set(key, own);
                }
            }
        } else if metadata.text(ARCHITECTURE_KEY)? == Some(GEMMA4.name) && !self.adds_leading_space() {
            metadata.set("tokenizer.ggml.model", "gemma4");
            metadata.set("tokenizer.ggml.merges", merges());
            metadata.set("tokenizer.ggml.add_space_prefix", false);
        } else {
            // A piece's score is its place in the order of merging; its first merge counts.
            let ranks = bpe.merges.iter().enumerate().rev();
            let ranks: HashMap<_, _> = ranks.map(|(rank, (left, right))| (format!("{left}{right}"), rank)).collect();
            let scores: Vec<_> =
                tokens.iter().map(|token| ranks.get(token).map_or(-1e9, |&rank| -(rank as f32))).collect();
            metadata.set("tokenizer.ggml.model", "llama");
            metadata.set("tokenizer.ggml.scores", scores);
            metadata.set("tokenizer.ggml.add_space_prefix", self.adds_leading_space());
            if let Some(PreTokenizerWrapper::Metaspace(marker)) = self.inner.get_pre_tokenizer() {
                metadata.set(PREPEND_SCHEME_KEY, &marker.get_prepend_scheme().to_string()[..]);
            }
        }
        metadata.set("tokenizer.ggml.tokens", tokens);
        metadata.set("tokenizer.ggml.token_type", types);
        for (side, key) in STRIPPING_KEYS.into_iter().enumerate() {
            let mut ids: Vec<_> =
                added.iter().filter(|(_, token)| [token.lstrip, token.rstrip][side]).map(|(&id, _)| id).collect();
            ids.sort_unstable();
            if !ids.is_empty() || metadata.text(ARCHITECTURE_KEY)? == Some(crate::architecture::PHI3.name) {
                metadata.set(key, ids);
            }
        }

        let copy = Self::from_gguf(metadata)?;
        let around_added = added.values().map(|token| format!("a{0}b {0} c", token.content));
        for probe in [PROBE.to_owned(), format!(" {PROBE}")].into_iter().chain(around_added) {
            if copy.encode(&probe)? != self.encode(&probe)? {
                return Err(unwritable("whose rules GGUF cannot express"));
            }
        }
        Ok(())
    }
}

fn words(pre_tokenizer: &PreTokenizerWrapper) -> Option<Vec<String>> {
    let mut text = PreTokenizedString::from(PROBE);
    pre_tokenizer.pre_tokenize(&mut text).ok()?;
    Some(
        text.get_splits(OffsetReferential::Original, OffsetType::Byte).iter().map(|split| split.0.to_owned()).collect(),
    )
}
