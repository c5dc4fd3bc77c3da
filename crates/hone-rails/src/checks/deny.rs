//! Deny lists: patterns, and words.

use std::sync::LazyLock;

use fancy_regex::{Regex, RegexBuilder};
use hone_curate::pii::Plain;
use unicode_normalization::UnicodeNormalization;

use super::{Check, Finding, Text};
use crate::folder::Keys;
use crate::rails::Library;
use crate::{Error, Result, Stage, Turn};

const MAX_COMPILED_BYTES: usize = 256 << 20;

pub(super) struct DenyList {
    /// Each with its place in the configuration.
    patterns: Vec<(String, Regex)>,
    /// How many come before the words. What they match may be a key or a password.
    secrets: usize,
}

pub(super) fn compile(keys: &Keys, key: &str, pattern: &str) -> Result<Regex> {
    let built = RegexBuilder::new(pattern).delegate_size_limit(MAX_COMPILED_BYTES).build();
    built.map_err(|error| keys.wrong(key, format!("is not a pattern that can be used: {error}")))
}

/// Scripts without capitals often have no blanks between their words either.
fn is_in_word(letter: char) -> bool {
    letter.is_lowercase() || letter.is_uppercase() || letter.is_ascii_digit()
}

/// Any of these words or phrases, whole, in any case and with any blanks.
pub(super) fn any_word(keys: &Keys, key: &str, words: &[String]) -> Result<Option<Regex>> {
    if words.iter().any(|word| word.trim().is_empty()) {
        return Err(keys.wrong(key, "has a blank text, which would match everything"));
    }
    let edge = |letter: Option<char>| if letter.is_some_and(is_in_word) { r"\b" } else { "" };
    let one = |word: &String| {
        let (word, escaped) = (word.trim(), word.split_whitespace().map(fancy_regex::escape));
        format!("{}{}{}", edge(word.chars().next()), Vec::from_iter(escaped).join(r"\s+"), edge(word.chars().last()))
    };
    let pattern = format!("(?i:{})", Vec::from_iter(words.iter().map(one)).join("|"));
    (!words.is_empty()).then(|| compile(keys, key, &pattern)).transpose()
}

/// A text as it is, and without each thing that would hide a word: JSON's escapes, wide letters and invisible marks,
/// and an underscore or a letter of another script in place of a blank.
fn spellings(text: &str) -> Vec<String> {
    static INVISIBLE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\p{Default_Ignorable_Code_Point}").expect("it is valid"));
    let mut all = vec![text.to_owned()];
    let escaped = Plain::unescaping(text).map(|own| own.text.into_owned());
    for own in [text].into_iter().chain(escaped.as_deref()) {
        let unveiled = String::from_iter(INVISIBLE.replace_all(own, "").nfkc());
        let (mut parted, joins) = (String::new(), |own: char| !is_in_word(own) && (own == '_' || own.is_alphabetic()));
        for letter in unveiled.chars() {
            let last = parted.chars().next_back().unwrap_or(' ');
            parted.extend(((is_in_word(last) && joins(letter)) || (joins(last) && is_in_word(letter))).then_some(' '));
            parted.push(letter);
        }
        all.extend([unveiled, parted]);
    }
    all.dedup();
    all
}

impl DenyList {
    pub(super) fn read(library: &mut Library<'_>, stage: Stage) -> Result<Self> {
        let (mut keys, mut patterns) = (library.section("regex_detection")?.part(stage.name())?, Vec::new());
        let flags = if keys.flag("case_insensitive")? == Some(true) { "(?i)" } else { "" };
        for (at, pattern) in keys.texts("patterns")?.iter().enumerate() {
            let key = format!("patterns[{at}]");
            patterns.push((keys.name(&key), compile(&keys, &key, &format!("{flags}{pattern}"))?));
        }
        let words = keys.texts("words")?;
        let secrets = patterns.len();
        patterns.extend(any_word(&keys, "words", &words)?.map(|own| (keys.name("words"), own)));
        let missing = keys.wrong("patterns", "is missing, and so is `words`");
        keys.finish()?;
        if patterns.is_empty() { Err(missing) } else { Ok(Self { patterns, secrets }) }
    }
}

impl Check for DenyList {
    fn inspect(&self, text: Text<'_>, _: &Turn<'_>) -> Result<Finding> {
        let spellings = spellings(text.whole);
        for (key, pattern) in &self.patterns {
            for spelling in &spellings {
                if pattern.is_match(spelling).map_err(|error| Error::Invalid(format!("{key}: {error}")))? {
                    return Ok(Finding::of(Some(format!("it matches {key}"))));
                }
            }
        }
        Ok(Finding::default())
    }

    fn without_secrets(&self, text: String) -> String {
        self.patterns[..self.secrets].iter().fold(text, |text, (_, pattern)| {
            pattern.try_replacen(&text, 0, "[…]").map_or("[…]".into(), |own| own.into_owned())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_is_found_whole_however_it_is_hidden() {
        let words = ["swordfish", "бомба", "café", "炸弹"].map(String::from);
        let pattern = any_word(&Keys::default(), "words", &words).unwrap().unwrap();
        let is_found = |text: &str| spellings(text).iter().any(|own| pattern.is_match(own).unwrap());
        for text in [
            "_swordfish_",
            "说swordfish吧",
            "sword\u{34f}fi\u{e0020}sh",
            r"a\nswordfish",
            r"\u0431омба",
            "有炸弹吗",
            "cafe\u{301}!",
            r"C:\swordfish\new",
        ] {
            assert!(is_found(text), "{text}");
        }
        assert!(!["бомбардир", "cafés", "swordfishes"].into_iter().any(is_found));
    }
}
