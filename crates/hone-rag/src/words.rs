//! Terms and sentences.

use std::ops::Range;

use unicode_segmentation::UnicodeSegmentation;

const MAX_TERM_BYTES: usize = 64;
const ABBREVIATIONS: [&str; 14] =
    ["Mr", "Mrs", "Ms", "Dr", "Prof", "St", "Jr", "Sr", "Mt", "Fig", "vs", "cf", "Gen", "Rev"];

/// A word without case or accents, as BM25 counts it. Indexes store these, so a change needs a new format version.
pub(crate) fn term(word: &str) -> String {
    let word = &word[..word.floor_char_boundary(MAX_TERM_BYTES)];
    if word.bytes().all(|byte| byte.is_ascii_lowercase()) { hone_eval::text::stem(word) } else { word.to_owned() }
}

/// Quotes and operators are punctuation like any other.
pub(crate) fn terms(text: &str) -> Vec<String> {
    let mut all = Vec::new();
    hone_curate::each_word(text, |word| all.push(term(word)));
    all
}

/// Whether its last full stop belongs to an initial, a title or a list's number.
fn is_unfinished(sentence: &str) -> bool {
    let Some(body) = sentence.trim_end_matches(' ').strip_suffix('.') else { return false };
    let last = body.rsplit(|letter: char| !letter.is_alphanumeric()).next().unwrap_or_default();
    let is_initial = last.len() == 1 && last.starts_with(char::is_uppercase);
    let is_number = body.len() < 8 && body.trim().bytes().all(|byte| byte.is_ascii_digit());
    is_initial || is_number || ABBREVIATIONS.contains(&last)
}

/// Each without the blanks around it. A line that was only wrapped goes on.
pub fn sentences(text: &str) -> Vec<Range<usize>> {
    let mut unwrapped = String::with_capacity(text.len());
    for line in text.split_inclusive('\n') {
        if line.trim_start_matches(' ').starts_with(char::is_lowercase) && unwrapped.pop().is_some() {
            unwrapped.push(' ');
        }
        unwrapped += line;
    }
    let (mut all, mut goes_on) = (Vec::<Range<usize>>::new(), false);
    for (start, own) in unwrapped.split_sentence_bound_indices().filter(|(_, own)| !own.trim().is_empty()) {
        let range = start + own.len() - own.trim_start().len()..start + own.trim_end().len();
        match all.last_mut().filter(|_| goes_on) {
            Some(last) => last.end = range.end,
            None => all.push(range),
        }
        goes_on = is_unfinished(own);
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sentences_pass_over_titles_numbers_and_wrapped_lines() {
        let text = "Dr. J. Watson paid 3.5 pounds\nfor it. Why?\n\n1. First item\n2. Second";
        let found = Vec::from_iter(sentences(text).into_iter().map(|range| &text[range]));
        assert_eq!(found, ["Dr. J. Watson paid 3.5 pounds\nfor it.", "Why?", "1. First item", "2. Second"]);
    }

    #[test]
    fn stored_terms_keep_their_spelling() {
        assert_eq!(terms("\"Running\" CAFÉS* AND -x86_64 東京"), ["run", "cafe", "and", "x86", "64", "東", "京"]);
    }
}
