//! C4's rules, which take lines out of a page before they judge it.

use std::sync::LazyLock;

use regex::Regex;

use super::gopher::is_punctuation;
use super::{ends_sentence, letters, tokens, unless};
use crate::words::is_unspaced;

const LEAST_SENTENCES: usize = 5;
const LEAST_WORDS: usize = 3;
const LONGEST_WORD: usize = 1000;

fn pattern(source: &str) -> Regex {
    Regex::new(source).expect("it is valid")
}

static CITATION: LazyLock<Regex> = LazyLock::new(|| pattern(r"\[([0-9]*|edit|citation needed)\]"));
static PLACEHOLDER: LazyLock<Regex> = LazyLock::new(|| pattern("(?i-u)lorem ipsum"));
static SCRIPT: LazyLock<Regex> = LazyLock::new(|| pattern("(?i-u)javascript"));
static POLICY: LazyLock<Regex> =
    LazyLock::new(|| pattern("(?i-u)terms of use|(privacy|cookie) policy|use(s| of)? cookies"));

fn sentences(line: &str) -> usize {
    let mut has_ended = false;
    let starts_one = |token: &&str| match is_punctuation(token) {
        true => {
            has_ended |= letters(token) == 1 && token.contains(ends_sentence);
            false
        }
        false => std::mem::take(&mut has_ended),
    };
    1 + tokens(line).into_iter().filter(starts_one).count()
}

/// What is left of the text. If it `wants_punctuation`, a line must end as a sentence does.
pub(crate) fn cleaned(text: &str, wants_punctuation: bool) -> Result<String, &'static str> {
    let (mut kept, mut count) = (String::with_capacity(text.len()), 0);
    let is_suspect = [&PLACEHOLDER, &SCRIPT, &POLICY].map(|pattern| pattern.is_match(text));
    for line in text.lines().map(str::trim) {
        let has_long_word = line.len() > LONGEST_WORD
            && line.split_whitespace().any(|word| word.len() > LONGEST_WORD && letters(word) > LONGEST_WORD);
        let is_short = line.split_whitespace().nth(LEAST_WORDS - 1).is_none() && !line.contains(is_unspaced);
        let line = if line.contains('[') { CITATION.replace_all(line, "") } else { line.into() };
        let is_unfinished =
            !line.ends_with(|last| ends_sentence(last) || "\"'".contains(last)) || line.ends_with("...");
        if has_long_word || is_short || (wants_punctuation && is_unfinished) {
            continue;
        }
        unless(is_suspect[0] && PLACEHOLDER.is_match(&line), "lorem_ipsum")?;
        if is_suspect[1] && SCRIPT.is_match(&line) {
            continue;
        }
        unless(line.contains('{'), "curly_bracket")?;
        if !(is_suspect[2] && POLICY.is_match(&line)) {
            count += if count < LEAST_SENTENCES { sentences(&line) } else { 0 };
            kept.extend([&line, "\n"]);
        }
    }
    unless(count < LEAST_SENTENCES, "few_sentences").map(|()| kept.trim().into())
}
