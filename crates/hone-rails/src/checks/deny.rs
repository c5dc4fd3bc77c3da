//! Deny lists: patterns, and words.

use fancy_regex::{Regex, RegexBuilder};
use unicode_normalization::UnicodeNormalization;

use super::{Check, Finding, Text};
use crate::folder::Keys;
use crate::rails::Library;
use crate::{Error, Result, Stage, Turn};

const MAX_COMPILED_BYTES: usize = 256 << 20;

pub(super) struct DenyList {
    /// Each with its place in the configuration.
    patterns: Vec<(String, Regex)>,
}

pub(super) fn compile(keys: &Keys, key: &str, pattern: &str) -> Result<Regex> {
    let built = RegexBuilder::new(pattern).delegate_size_limit(MAX_COMPILED_BYTES).build();
    built.map_err(|error| keys.wrong(key, format!("is not a pattern that can be used: {error}")))
}

/// Any of these words or phrases, whole, in any case and with any blanks.
pub(super) fn any_word(words: &[String]) -> String {
    let edge = |letter: Option<char>| if letter.is_some_and(|own| own.is_ascii_alphanumeric()) { r"\b" } else { "" };
    let one = |word: &String| {
        let (word, escaped) = (word.trim(), word.split_whitespace().map(fancy_regex::escape));
        format!("{}{}{}", edge(word.chars().next()), Vec::from_iter(escaped).join(r"\s+"), edge(word.chars().last()))
    };
    format!("(?i:{})", Vec::from_iter(words.iter().map(one)).join("|"))
}

/// Without the wide letters and invisible marks that would hide a word.
fn unveiled(text: &str) -> String {
    let is_invisible = |own: char| matches!(own as u32, 0xad | 0x200b..=0x200f | 0x202a..=0x202e | 0x2060..=0x2069 | 0xfe00..=0xfe0f | 0xfeff);
    text.nfkc().filter(|&own| !is_invisible(own)).collect()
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
        if !words.is_empty() {
            patterns.push((keys.name("words"), compile(&keys, "words", &any_word(&words))?));
        }
        let missing = keys.wrong("patterns", "is missing, and so is `words`");
        keys.finish()?;
        if patterns.is_empty() { Err(missing) } else { Ok(Self { patterns }) }
    }
}

impl Check for DenyList {
    fn inspect(&self, text: Text<'_>, _: &Turn<'_>) -> Result<Finding> {
        let other = (!text.whole.is_ascii()).then(|| unveiled(text.whole));
        for (key, pattern) in &self.patterns {
            for spelling in [text.whole].into_iter().chain(other.as_deref()) {
                if pattern.is_match(spelling).map_err(|error| Error::Invalid(format!("{key}: {error}")))? {
                    return Ok(Finding::of(Some(format!("it matches {key}"))));
                }
            }
        }
        Ok(Finding::default())
    }
}
