//! Capitals for a text that was typed without any, since models and patterns know names mostly by those.

use std::borrow::Cow;

use hone_engine::TextReader;

use crate::Result;
use crate::words::Map;

/// Longer runs of letters are no names.
const LONGEST_NAME: usize = 40;

/// A vocabulary has common spellings whole and early, and names in lower case hardly at all.
fn is_usually_capital(reader: &TextReader, word: &str, capital: &str) -> Result<bool> {
    let pieces = |word: &str| -> Result<Vec<u32>> {
        let marked = reader.tokenize(&format!(" {word}"), None, true)?;
        Ok(marked.ids.into_iter().zip(marked.places).filter(|own| own.1.is_some()).map(|own| own.0).collect())
    };
    Ok(match (&pieces(word)?[..], &pieces(capital)?[..]) {
        ([lower], [upper]) => upper < lower,
        (lower, upper) => upper.len() <= lower.len(),
    })
}

/// Every character stays at its byte.
pub(super) fn with_capitals<'a>(reader: &TextReader, text: &'a str) -> Result<Cow<'a, str>> {
    if text.contains(char::is_uppercase) {
        return Ok(text.into());
    }
    let (mut cased, mut known) = (String::with_capacity(text.len()), Map::<&str, bool>::default());
    for part in text.split_inclusive(|own: char| !own.is_alphabetic()) {
        let (word, mut rest) = (part.trim_end_matches(|own: char| !own.is_alphabetic()), part.chars());
        let capital = String::from_iter(rest.next().into_iter().flat_map(char::to_uppercase).chain(rest));
        let is_ending = cased.ends_with(['\'', '’']) || cased.ends_with(char::is_numeric);
        let may_be_name =
            !is_ending && !["", "a"].contains(&word) && word.len() <= LONGEST_NAME && capital.len() == part.len();
        if may_be_name && !known.contains_key(word) {
            known.insert(word, is_usually_capital(reader, word, &capital[..word.len()])?);
        }
        cased += if may_be_name && known[word] { &capital } else { part };
    }
    Ok(cased.into())
}
