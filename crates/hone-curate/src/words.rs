//! Words for comparing texts: without case, accents or punctuation.

use unicode_normalization::char::{decompose_canonical, is_combining_mark};
use xxhash_rust::xxh3::xxh3_64;

pub(crate) type Map<K, V> = std::collections::HashMap<K, V, foldhash::fast::RandomState>;
pub(crate) type Set<K> = std::collections::HashSet<K, foldhash::fast::RandomState>;

/// Thai, Lao, Myanmar, Khmer, kana and Han, in which each character has to stand for a word.
pub(crate) fn is_unspaced(letter: char) -> bool {
    matches!(letter as u32, 0xe00..=0xeff | 0x1000..=0x109f | 0x1780..=0x17ff | 0x3040..=0x30ff | 0x3400..=0x9fff | 0x20000..=0x323af)
}

/// In lower case and without accents. Search indexes store these words.
pub fn each_word(text: &str, mut take: impl FnMut(&str)) {
    let mut word = String::new();
    let mut end = |word: &mut String| {
        if !word.is_empty() {
            take(word);
            word.clear();
        }
    };
    for letter in text.chars() {
        match letter {
            _ if letter.is_ascii_alphanumeric() => word.push(letter.to_ascii_lowercase()),
            _ if letter.is_ascii() => end(&mut word),
            '\u{300}'..='\u{36f}' => {}
            _ if is_unspaced(letter) => {
                end(&mut word);
                word.push(letter);
                end(&mut word);
            }
            '\u{c0}'..='\u{24f}' | '\u{1e00}'..='\u{1eff}' if letter.is_alphabetic() => {
                decompose_canonical(letter, |part| {
                    word.extend(part.to_lowercase().filter(|&part| !is_combining_mark(part)));
                })
            }
            _ if letter.is_alphanumeric() || is_combining_mark(letter) => word.extend(letter.to_lowercase()),
            _ => end(&mut word),
        }
    }
    end(&mut word);
}

/// Gives the hash of any run of words at once.
pub(crate) struct Grams {
    /// Of each beginning.
    sums: Vec<u64>,
}

const BASE: u64 = 0x9e37_79b9_7f4a_7c15;

pub(crate) fn mix(hash: u64) -> u64 {
    let hash = (hash ^ (hash >> 32)).wrapping_mul(BASE);
    hash ^ (hash >> 29)
}

impl Grams {
    pub(crate) fn new() -> Self {
        Self { sums: vec![0] }
    }

    pub(crate) fn of(text: &str) -> Self {
        let mut grams = Self::new();
        each_word(text, |word| grams.push(word));
        grams
    }

    pub(crate) fn push(&mut self, word: &str) {
        self.sums.push(self.sums[self.words()].wrapping_mul(BASE).wrapping_add(xxh3_64(word.as_bytes())));
    }

    pub(crate) fn words(&self) -> usize {
        self.sums.len() - 1
    }

    /// Of every run of `len` words.
    pub(crate) fn hashes(&self, len: usize) -> impl Iterator<Item = u64> {
        let power = BASE.wrapping_pow(len as u32);
        self.sums.windows(len + 1).map(move |sums| mix(sums[len].wrapping_sub(sums[0].wrapping_mul(power))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_lose_case_accents_and_punctuation() {
        let mut words = Vec::new();
        each_word("Crème—BRÛLE\u{301}E, №5 Мой 東京", |word| words.push(word.to_owned()));
        assert_eq!(words, ["creme", "brulee", "5", "мой", "東", "京"]);
    }

    #[test]
    fn a_run_has_one_hash_wherever_it_stands() {
        let hashes = |text| Vec::from_iter(Grams::of(text).hashes(3));
        assert_eq!(hashes("x y a b c")[2], hashes("A, b; c!")[0]);
        assert_ne!(hashes("a c b"), hashes("a b c"));
    }
}
