//! Text to tokens and back.

mod added;
mod from_gguf;
mod from_vocabulary;
mod marked;
mod splitting;
mod stream;
mod to_gguf;

use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::whitespace::WhitespaceSplit;
use tokenizers::{DecoderWrapper, Model, ModelWrapper, PreTokenizerWrapper};

pub use self::marked::Marked;
pub use self::stream::TextStream;
use crate::{Error, Result};

/// SentencePiece's stand-in for a space.
const SPACE_MARK: char = '▁';
/// Says which parts of a text are given a leading space. Without it, each part between control tokens is.
const PREPEND_SCHEME_KEY: &str = "tokenizer.ggml.metaspace.prepend_scheme";

/// What a splitting rule's name would otherwise imply.
const NFC_KEY: &str = "hone.tokenizer.composes";
const IGNORE_MERGES_KEY: &str = "hone.tokenizer.ignores_merges";
/// The added tokens that swallow the blanks on their left, and on their right.
const STRIPPING_KEYS: [&str; 2] = ["hone.tokenizer.left_stripping_ids", "hone.tokenizer.right_stripping_ids"];

/// GGUF's token types.
#[derive(Clone, Copy, PartialEq, Eq)]
enum TokenType {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

/// How the text of a token spells its bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Spelling {
    /// One character for each byte, as in GPT-2.
    ByteLevel,
    /// Text with a mark for spaces, or `<0xNN>`.
    Pieces,
    /// A word, or with `##` the rest of one, as in BERT.
    Words,
}

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    spelling: Spelling,
    id_limit: usize,
}

fn failed(error: impl std::fmt::Display) -> Error {
    Error::Tokenizer(error.to_string())
}

impl Tokenizer {
    /// Reads the contents of a `tokenizer.json`.
    pub(crate) fn from_json(json: &str) -> Result<Self> {
        let mut inner: tokenizers::Tokenizer =
            json.parse().map_err(|error| Error::Invalid(format!("tokenizer.json cannot be read: {error}")))?;
        // These are left over from training in some files, and would cut or pad prompts without a word.
        inner.with_padding(None).with_truncation(None).map_err(failed)?;
        // T5 and XLM-R were trained without blanks at a text's ends, but some of their files keep them.
        if let (ModelWrapper::Unigram(_), Some(marks @ PreTokenizerWrapper::Metaspace(_))) =
            (inner.get_model(), inner.get_pre_tokenizer())
        {
            let steps = Sequence::new(vec![WhitespaceSplit.into(), marks.clone()]);
            inner.with_pre_tokenizer(Some(steps));
        }
        let spelling = inner.get_decoder().map_or(Some(Spelling::Words), spelling_of).ok_or_else(|| {
            Error::Unsupported("a tokenizer that is neither byte-level, WordPiece nor SentencePiece-style".into())
        })?;
        // A control token may stand for an image, and have no row in a text model.
        let is_text = |(token, _): &(String, u32)| !inner.get_added_vocabulary().is_special_token(token);
        let id_limit =
            inner.get_vocab(true).into_iter().filter(is_text).map(|(_, id)| id as usize + 1).max().unwrap_or(0);
        Ok(Self { inner, spelling, id_limit })
    }

    /// The tokens of `text` alone. Control tokens spelt out in it become those tokens.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, false).map_err(failed)?.get_ids().to_vec())
    }

    /// The bytes that a token adds to a reply: none for a control token or an id without a token.
    pub fn token_bytes(&self, id: u32) -> Vec<u8> {
        if let Some(added) = self.inner.get_added_vocabulary().get_added_tokens_decoder().get(&id) {
            return match self.spelling {
                _ if added.special => Vec::new(),
                Spelling::Pieces => added.content.replace(SPACE_MARK, " ").into_bytes(),
                _ => added.content.clone().into_bytes(),
            };
        }
        let text = self.inner.get_model().id_to_token(id).unwrap_or_default();
        match (self.spelling, fallback_byte(&text)) {
            (Spelling::ByteLevel, _) => text.chars().map(byte_of).collect::<Option<_>>().unwrap_or_else(|| text.into()),
            (Spelling::Words, _) => {
                text.strip_prefix("##").map_or_else(|| format!(" {text}"), str::to_owned).into_bytes()
            }
            (Spelling::Pieces, Some(byte)) => vec![byte],
            (Spelling::Pieces, None) => text.replace(SPACE_MARK, " ").into_bytes(),
        }
    }

    /// A token for people to read: its text, its name if it has no text, or OpenAI's `bytes:\xe2` for part of a character.
    pub fn token_label(&self, id: u32) -> String {
        match String::from_utf8(self.token_bytes(id)) {
            Ok(text) if text.is_empty() => self.token_text(id).unwrap_or_default(),
            Ok(text) => text,
            Err(error) => {
                error.as_bytes().iter().fold("bytes:".to_owned(), |label, byte| label + &format!("\\x{byte:02x}"))
            }
        }
    }

    pub fn token_text(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id)
    }

    pub fn token_id(&self, text: &str) -> Option<u32> {
        self.inner.token_to_id(text)
    }

    /// Each with whether it is a control token.
    pub(crate) fn added_tokens(&self) -> impl Iterator<Item = (&str, bool)> {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder().values();
        added.map(|token| (&token.content[..], token.special))
    }

    /// The text of tokens, with control tokens spelt out. `None` if an id has no token.
    pub fn decode(&self, ids: &[u32]) -> Option<String> {
        let (mut stream, mut text) = (TextStream::for_new_text(self), String::new());
        for &id in ids {
            match self.token_bytes(id) {
                bytes if bytes.is_empty() => text += &(stream.finish() + &self.token_text(id)?),
                bytes => text += &stream.push(&bytes),
            }
        }
        Some(text + &stream.finish())
    }

    pub fn is_control(&self, text: &str) -> bool {
        self.inner.get_added_vocabulary().is_special_token(text)
    }

    /// One more than the highest id that text can become.
    pub(crate) fn id_limit(&self) -> usize {
        self.id_limit
    }

    /// Whether a text is given a space that it does not have, which a reply then starts with too.
    pub(crate) fn adds_leading_space(&self) -> bool {
        let starts_with_space = |ids: Vec<u32>| ids.first().is_some_and(|&id| self.token_bytes(id).starts_with(b" "));
        self.encode("a").is_ok_and(starts_with_space)
    }
}

fn spelling_of(decoder: &DecoderWrapper) -> Option<Spelling> {
    match decoder {
        DecoderWrapper::ByteLevel(_) => Some(Spelling::ByteLevel),
        DecoderWrapper::ByteFallback(_) | DecoderWrapper::Metaspace(_) => Some(Spelling::Pieces),
        DecoderWrapper::WordPiece(_) => Some(Spelling::Words),
        DecoderWrapper::Sequence(sequence) => sequence.get_decoders().iter().find_map(spelling_of),
        _ => None,
    }
}

fn fallback_byte(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

/// Printable Latin-1 bytes stand for themselves; the other 68 take the characters from U+0100 in order.
fn byte_of(character: char) -> Option<u8> {
    match character as u32 {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        0x143 => Some(0xad),
        _ => None,
    }
}
