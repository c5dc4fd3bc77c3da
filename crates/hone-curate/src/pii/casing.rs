//! Usual capitals for what was typed without any or in nothing else, since models and patterns know names mostly by those.

use std::borrow::Cow;
use std::sync::LazyLock;

use hone_engine::TextReader;
use regex::Regex;

use crate::Result;
use crate::words::Map;

/// Longer runs of letters are no names.
const LONGEST_NAME: usize = 40;

/// A greeting or an introduction, and the two words that may be a name after it.
static INTRODUCED: LazyLock<Regex> = LazyLock::new(|| {
    let cue = r"i am|i'm|i’m|name is|name:|call me|dear|hi|(?:thanks|thank you|regards|cheers|sincerely|best),";
    Regex::new(&format!(r"(?i)(?-u:\b)(?:{cue})\s+(\p{{L}}+(?: \p{{L}}+)?)")).expect("it is valid")
});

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

/// Adds `text`, whose letters are all of one case, to `cased`.
fn recase(reader: &TextReader, text: &str, known: &mut Map<String, bool>, cased: &mut String) -> Result<()> {
    for part in text.split_inclusive(|own: char| !own.is_alphabetic()) {
        let word = part.trim_end_matches(|own: char| !own.is_alphabetic());
        let lower = word.to_lowercase();
        let mut letters = lower.chars();
        let capital = String::from_iter(letters.next().into_iter().flat_map(char::to_uppercase).chain(letters));
        let is_ending = cased.ends_with(['\'', '’']) || cased.ends_with(char::is_numeric);
        let may_be_name = !is_ending && !["", "a"].contains(&&lower[..]) && word.len() <= LONGEST_NAME;
        if may_be_name && !known.contains_key(&lower) {
            known.insert(lower.clone(), is_usually_capital(reader, &lower, &capital)?);
        }
        let usual = if may_be_name && known[&lower] { &capital } else { &lower };
        cased.extend([if usual.len() == word.len() { usual } else { word }, &part[word.len()..]]);
    }
    Ok(())
}

/// Every character stays at its byte.
pub(super) fn with_capitals<'a>(reader: &TextReader, text: &'a str) -> Result<Cow<'a, str>> {
    let has_one_case = |own: &str| !own.contains(char::is_uppercase) || !own.contains(char::is_lowercase);
    let introduced = INTRODUCED.captures_iter(text).filter_map(|parts| parts.get(1));
    let ranges = match has_one_case(text) {
        true => Vec::from_iter(std::iter::once(0..text.len())),
        false => introduced.filter(|own| has_one_case(own.as_str())).map(|own| own.range()).collect(),
    };
    if ranges.is_empty() {
        return Ok(text.into());
    }
    let (mut cased, mut known) = (String::with_capacity(text.len()), Map::default());
    for range in ranges {
        cased += &text[cased.len()..range.start];
        recase(reader, &text[range], &mut known, &mut cased)?;
    }
    cased += &text[cased.len()..];
    Ok(cased.into())
}
