//! Each metric's own idea of a word.

use std::collections::HashMap;
use std::sync::LazyLock;

use regex::Regex;

use super::porter;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Splitting {
    /// WMT's, which sets punctuation apart.
    Mteval13a,
    Blanks,
    Characters,
}

/// Python's, which the reference tools use, takes in four separators more than Unicode's.
pub(super) fn is_blank(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}

fn at_blanks(text: &str) -> Vec<String> {
    text.split(is_blank).filter(|word| !word.is_empty()).map(str::to_owned).collect()
}

impl Splitting {
    pub(super) fn describe(self) -> &'static str {
        match self {
            Self::Mteval13a => "13a's words",
            Self::Blanks => "words between blanks",
            Self::Characters => "characters as words",
        }
    }

    pub(super) fn split(self, text: &str) -> Vec<String> {
        match self {
            Self::Mteval13a => mteval_13a(text),
            Self::Blanks => at_blanks(text),
            Self::Characters => text.chars().filter(|&character| !is_blank(character)).map(String::from).collect(),
        }
    }
}

fn mteval_13a(text: &str) -> Vec<String> {
    let markup = [("<skipped>", ""), ("-\n", ""), ("&quot;", "\""), ("&amp;", "&"), ("&lt;", "<"), ("&gt;", ">")];
    let text =
        markup.iter().fold(text.trim_end_matches(is_blank).to_owned(), |text, (from, to)| text.replace(from, to));
    let mut characters = vec![' '];
    for character in text.chars().chain([' ']) {
        let stands_alone = character.is_ascii_punctuation() && !"',-.".contains(character);
        if stands_alone { characters.extend([' ', character, ' ']) } else { characters.push(character) }
    }
    // Points and commas stay inside numbers. Each rule takes pairs from the left, and no character twice.
    let (is_point, is_digit) =
        (|character| matches!(character, '.' | ','), |character: char| character.is_ascii_digit());
    let rules: [&dyn Fn(char, char) -> Option<[char; 4]>; 3] = [
        &|a, b| (!is_digit(a) && is_point(b)).then_some([a, ' ', b, ' ']),
        &|a, b| (is_point(a) && !is_digit(b)).then_some([' ', a, ' ', b]),
        &|a, b| (is_digit(a) && b == '-').then_some([a, ' ', b, ' ']),
    ];
    for rule in rules {
        let mut rest = std::mem::take(&mut characters).into_iter().peekable();
        while let Some(first) = rest.next() {
            match rest.peek().and_then(|&second| rule(first, second)) {
                Some(spaced) => characters.extend(rest.next().map(|_| spaced).into_iter().flatten()),
                None => characters.push(first),
            }
        }
    }
    at_blanks(&String::from_iter(characters))
}

pub(super) fn for_rouge(text: &str, stems: bool) -> Vec<String> {
    let lowered = text.to_lowercase();
    let words = lowered.split(|character: char| !character.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    words.map(|word| if stems && word.len() > 3 { porter::stem(word) } else { word.to_owned() }).collect()
}

pub(super) fn for_squad(text: &str) -> Vec<String> {
    static ARTICLES: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\b(a|an|the)\b").expect("it is valid"));
    at_blanks(
        &ARTICLES
            .replace_all(&text.to_lowercase().replace(|character: char| character.is_ascii_punctuation(), ""), " "),
    )
}

pub(super) fn is_mostly_not_latin(text: &str) -> bool {
    let letters = || text.chars().filter(|character| character.is_alphabetic());
    2 * letters().filter(char::is_ascii).count() < letters().count()
}

/// The same word gets the same number in all the texts.
pub(super) fn number(texts: Vec<Vec<String>>) -> Vec<Vec<u32>> {
    let mut known = HashMap::new();
    let mut number = |word| {
        let next = known.len() as u32;
        *known.entry(word).or_insert(next)
    };
    texts.into_iter().map(|words| words.into_iter().map(&mut number).collect()).collect()
}
