//! Builds a tokenizer from a GGUF vocabulary.

use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::normalizers::{NFC, Prepend, Replace, Sequence};
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{AddedToken, NormalizerWrapper};

use super::splitting::Splitting;
use super::{
    IGNORE_MERGES_KEY, NFC_KEY, PREPEND_SCHEME_KEY, SPACE_MARK, STRIPPING_KEYS, Spelling, TokenType, Tokenizer, failed,
};
use crate::architecture::{ARCHITECTURE_KEY, PHI3};
use crate::gguf::Metadata;
use crate::{Error, Result};

/// Finding a piece's merges takes the square of its length.
const MAX_PIECE_BYTES: usize = 1024;

impl Tokenizer {
    pub(crate) fn from_gguf(metadata: &Metadata) -> Result<Self> {
        let tokens = metadata.required("tokenizer.ggml.tokens", Metadata::texts)?;
        let per_token = |key: &str, default: f64| match metadata.numbers(key)? {
            Some(values) if values.len() != tokens.len() => Err(Error::Invalid(format!("{key} has the wrong length"))),
            values => Ok(values.unwrap_or_else(|| vec![default; tokens.len()])),
        };
        let types = per_token("tokenizer.ggml.token_type", 1.0)?;
        let is = |id: usize, kind: TokenType| types[id] == f64::from(kind as u8);
        let mut vocab = Vocab::with_capacity(tokens.len());
        vocab.extend(
            (0..tokens.len()).filter(|&id| !is(id, TokenType::Unused)).map(|id| (tokens[id].clone(), id as u32)),
        );

        let unknown = (0..tokens.len()).find(|&id| is(id, TokenType::Unknown)).map(|id| tokens[id].clone());
        let (mut inner, spelling) = match metadata.required("tokenizer.ggml.model", Metadata::text)? {
            "gpt2" => (byte_level(metadata, vocab)?, Spelling::ByteLevel),
            "llama" => {
                let scores = per_token("tokenizer.ggml.scores", 0.0)?;
                let mut ranked: Vec<_> = (0..tokens.len())
                    .filter(|&id| is(id, TokenType::Normal) || is(id, TokenType::UserDefined))
                    .collect();
                ranked.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
                let merges =
                    ranked.into_iter().map(|id| merges_into(&tokens[id], &vocab)).collect::<Result<Vec<_>>>()?;
                (pieces(metadata, vocab, merges.concat(), unknown)?, Spelling::Pieces)
            }
            "gemma4" => {
                let merges = listed_merges(metadata, &vocab)?;
                (pieces(metadata, vocab, merges, unknown)?, Spelling::Pieces)
            }
            other => return Err(Error::Unsupported(format!("the tokenizer model {other:?}"))),
        };
        let [left, right] = [metadata.numbers(STRIPPING_KEYS[0])?, metadata.numbers(STRIPPING_KEYS[1])?];
        let is_listed = |list: &Option<Vec<f64>>, id: usize| list.as_ref().map(|list| list.contains(&(id as f64)));
        // Other writers do not record that Phi-3's markers swallow the blanks after them.
        let is_phi3 = spelling == Spelling::Pieces && metadata.text(ARCHITECTURE_KEY)? == Some(PHI3.name);
        let added = (0..tokens.len()).filter_map(|id| {
            let special = is(id, TokenType::Control) || is(id, TokenType::Unknown);
            (special || is(id, TokenType::UserDefined)).then(|| {
                let usually = is_phi3 && !["<unk>", "<s>", "<|endoftext|>"].contains(&&tokens[id][..]);
                let token = AddedToken::from(&tokens[id], special).normalized(false);
                token.lstrip(is_listed(&left, id) == Some(true)).rstrip(is_listed(&right, id).unwrap_or(usually))
            })
        });
        inner.add_tokens(added).map_err(failed)?;
        let id_limit = (0..tokens.len()).rfind(|&id| !is(id, TokenType::Unused)).map_or(0, |id| id + 1);
        Ok(Self { inner, spelling, id_limit })
    }
}

fn byte_level(metadata: &Metadata, vocab: Vocab) -> Result<tokenizers::Tokenizer> {
    let name = metadata.required("tokenizer.ggml.pre", Metadata::text)?;
    let splitting = Splitting::ALL.into_iter().find(|splitting| splitting.names.contains(&name));
    let splitting = splitting.ok_or_else(|| Error::Unsupported(format!("the pre-tokenizer {name:?}")))?;
    let (merges, ignores_merges) = (listed_merges(metadata, &vocab)?, metadata.flag(IGNORE_MERGES_KEY)?);
    let model = BPE::builder()
        .vocab_and_merges(vocab, merges)
        .ignore_merges(ignores_merges.unwrap_or(splitting.ignores_merges));
    let mut inner = tokenizers::Tokenizer::new(model.build().map_err(failed)?);
    inner.with_pre_tokenizer(Some(splitting.pre_tokenizer()));
    inner.with_normalizer(metadata.flag(NFC_KEY)?.unwrap_or(splitting.composes).then_some(NFC)).map_err(failed)?;
    Ok(inner)
}

fn listed_merges(metadata: &Metadata, vocab: &Vocab) -> Result<Merges> {
    // The builder refuses a merge that makes no token, but panics at one that is longer than every token.
    let longest = vocab.keys().map(String::len).max().unwrap_or(0);
    let merges = metadata.required("tokenizer.ggml.merges", Metadata::texts)?.iter().map(|merge| {
        let pair = merge.split_once(' ').filter(|(left, right)| left.len() + right.len() <= longest);
        let (left, right) = pair.ok_or_else(|| Error::Invalid(format!("the merge {merge:?} makes no token")))?;
        Ok((left.to_owned(), right.to_owned()))
    });
    merges.collect()
}

/// SentencePiece joins any two neighbours that make a piece, so every way to cut the piece is a merge.
fn merges_into(piece: &str, vocab: &Vocab) -> Result<Merges> {
    if piece.len() > MAX_PIECE_BYTES {
        return Err(Error::Unsupported(format!("a token of more than {MAX_PIECE_BYTES} bytes")));
    }
    let cuts = piece.char_indices().skip(1).map(|(at, _)| piece.split_at(at));
    let known = cuts.filter(|(left, right)| vocab.contains_key(*left) && vocab.contains_key(*right));
    Ok(known.map(|(left, right)| (left.to_owned(), right.to_owned())).collect())
}

fn pieces(metadata: &Metadata, vocab: Vocab, merges: Merges, unknown: Option<String>) -> Result<tokenizers::Tokenizer> {
    let mut model = BPE::builder().vocab_and_merges(vocab, merges).byte_fallback(true).fuse_unk(true);
    if let Some(unknown) = unknown {
        model = model.unk_token(unknown);
    }
    let mut inner = tokenizers::Tokenizer::new(model.build().map_err(failed)?);
    let scheme = match metadata.text(PREPEND_SCHEME_KEY)? {
        Some("first") => Some(PrependScheme::First),
        Some("always") => Some(PrependScheme::Always),
        Some("never") => Some(PrependScheme::Never),
        Some(other) => return Err(Error::Unsupported(format!("the prepend scheme {other:?}"))),
        None => None,
    };
    if let Some(scheme) = scheme {
        inner.with_pre_tokenizer(Some(Metaspace::new(SPACE_MARK, scheme, false)));
    } else {
        let mut steps: Vec<NormalizerWrapper> = vec![Replace::new(" ", SPACE_MARK).map_err(failed)?.into()];
        if metadata.flag("tokenizer.ggml.add_space_prefix")?.unwrap_or(true) {
            steps.insert(0, Prepend::new(SPACE_MARK.into()).into());
        }
        inner.with_normalizer(Some(Sequence::new(steps))).map_err(failed)?;
    }
    Ok(inner)
}
