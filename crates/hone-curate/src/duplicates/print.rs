//! A row's fingerprint: hashes that must be equal, and a MinHash signature that must be alike.

use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use crate::texts::Content;
use crate::words::Grams;

const KEY_BYTES: usize = 16;
const KEYS: usize = 3;
/// Of the single words in a conversation's reply.
const REPLY_HASHES: usize = 32;
/// Two questions on one long passage are alike as texts. Their replies tell them apart.
const LEAST_REPLY_SIMILARITY: f64 = 0.5;
/// In a text with fewer, one sign may be all the difference, as between `3+5` and `3*5`.
const FEW_WORDS: usize = 20;
const REPLY_AT: usize = KEYS * KEY_BYTES;
const SIGNATURE_AT: usize = REPLY_AT + 2 * REPLY_HASHES;

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub struct MinHash {
    /// Words in a shingle.
    pub shingle: usize,
    pub bands: usize,
    pub band_size: usize,
    /// The share of all hashes in which two rows must agree, once they do in a band.
    pub similarity: f64,
}

impl Default for MinHash {
    fn default() -> Self {
        Self { shingle: 5, bands: 20, band_size: 6, similarity: 0.75 }
    }
}

impl std::fmt::Display for MinHash {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { shingle, bands, band_size, similarity } = self;
        write!(
            f,
            "Near-duplicates are found by MinHash over runs of {shingle} words, without case, accents or punctuation: they agree \
             in one of {bands} bands of {band_size} hashes, and in at least {similarity} of all."
        )
    }
}

pub(crate) struct Printer {
    is_exact: bool,
    /// Whether conversations are alike by their prompts, whatever their replies. Those have a second signature.
    ignores_replies: bool,
    minhash: Option<MinHash>,
    /// For each hash function, what it multiplies by and what it flips first.
    functions: [Vec<u32>; 2],
}

/// Operators, currencies and emoji.
fn is_sign(letter: char) -> bool {
    "+#*/=<>%$&^×÷£¥€".contains(letter) || matches!(letter as u32, 0x2190..=0x2bff | 0x1f000..=0x1faff)
}

fn similarity([a, b]: [&[u8]; 2]) -> f64 {
    let pairs = a.as_chunks::<2>().0.iter().zip(b.as_chunks::<2>().0);
    pairs.filter(|(a, b)| a == b).count() as f64 / (a.len() / 2) as f64
}

impl Printer {
    pub(crate) fn new(is_exact: bool, minhash: Option<MinHash>, seed: u64) -> Self {
        let (mut rng, count) = (fastrand::Rng::with_seed(seed), minhash.map_or(0, |own| own.bands * own.band_size));
        let functions = [1, 0].map(|odd| (0..count.max(REPLY_HASHES)).map(|_| rng.u32(..) | odd).collect());
        Self { is_exact, ignores_replies: false, minhash, functions }
    }

    /// Takes no seed: which rows are alike must not change with it, or a check would find others.
    pub(crate) fn for_parts(minhash: MinHash) -> Self {
        Self { ignores_replies: true, ..Self::new(true, Some(minhash), 0) }
    }

    fn bands(&self) -> usize {
        self.minhash.map_or(0, |own| own.bands << usize::from(self.ignores_replies))
    }

    pub(crate) fn bytes(&self) -> usize {
        self.minhash
            .map_or(usize::from(self.is_exact) * REPLY_AT, |own| SIGNATURE_AT + 2 * self.bands() * own.band_size)
    }

    /// A text with fewer words than a shingle is one shingle. One with none keeps a signature of zeros.
    fn sign(&self, text: &str, shingle: usize, signature: &mut [u8]) {
        let (mut grams, mut least) = (Grams::of(text), vec![i32::MAX; signature.len() / 2]);
        if grams.words() < FEW_WORDS && text.contains(is_sign) {
            let spelt = |own| if is_sign(own) { format!(" u{:x} ", own as u32) } else { own.into() };
            grams = Grams::of(&String::from_iter(text.chars().map(spelt)));
        }
        if grams.words() == 0 {
            return;
        }
        for hash in grams.hashes(shingle.min(grams.words())) {
            for ((least, factor), flip) in least.iter_mut().zip(&self.functions[0]).zip(&self.functions[1]) {
                *least =
                    (*least).min((hash as u32 ^ flip).wrapping_mul(*factor).wrapping_add((hash >> 32) as u32) as i32);
            }
        }
        for (bytes, least) in signature.as_chunks_mut().0.iter_mut().zip(least) {
            *bytes = (((least as u32).wrapping_mul(0x9e37_79b1) >> 16) as u16).to_le_bytes();
        }
    }

    /// Rows of one `group` are alike, whatever they say.
    pub(crate) fn print(&self, content: &Content, group: Option<&str>) -> Vec<u8> {
        let mut print = vec![0; self.bytes()];
        let prompt = Some(content.prompt()).filter(|own| self.ignores_replies && content.is_chat() && !own.is_empty());
        let parts = [
            self.is_exact.then(|| [&content.system[..], content.prompt(), content.reply()]),
            prompt.map(|prompt| [prompt, "", ""]),
            group.map(|group| [group, "", ""]),
        ];
        for (key, parts) in print.as_chunks_mut::<KEY_BYTES>().0.iter_mut().zip(parts) {
            let Some(parts) = parts else { continue };
            let mut hash = Xxh3Default::new();
            parts.iter().flat_map(|part| [part.as_bytes(), &[0xff]]).for_each(|bytes| hash.update(bytes));
            *key = hash.digest128().to_le_bytes();
        }
        if let Some(minhash) = self.minhash {
            self.sign(if self.ignores_replies { "" } else { content.reply() }, 1, &mut print[REPLY_AT..SIGNATURE_AT]);
            let signatures = print[SIGNATURE_AT..].chunks_mut(2 * minhash.bands * minhash.band_size);
            for (signature, text) in signatures.zip([&content.text, prompt.unwrap_or_default()]) {
                self.sign(text, minhash.shingle, signature);
            }
        }
        print
    }

    /// The keys, of which the exact one is the first, and then the bands.
    pub(super) fn columns(&self) -> usize {
        KEYS + self.bands()
    }

    pub(super) fn is_band(column: usize) -> bool {
        column >= KEYS
    }

    fn column<'a>(&self, print: &'a [u8], column: usize) -> &'a [u8] {
        match self.minhash.filter(|_| Self::is_band(column)) {
            Some(own) => &print[SIGNATURE_AT + 2 * own.band_size * (column - KEYS)..][..2 * own.band_size],
            None => &print[KEY_BYTES * column..][..KEY_BYTES],
        }
    }

    /// Zero if the row has nothing in this column.
    pub(super) fn key(&self, print: &[u8], column: usize) -> u32 {
        let bytes = self.column(print, column);
        if bytes.iter().all(|&byte| byte == 0) { 0 } else { (xxh3_64(bytes) as u32).max(1) }
    }

    pub(super) fn are_alike(&self, prints: [&[u8]; 2], column: usize) -> bool {
        let is_near = |minhash: MinHash| {
            let len = 2 * minhash.bands * minhash.band_size;
            let at = SIGNATURE_AT + (column - KEYS) / minhash.bands * len;
            similarity(prints.map(|print| &print[at..][..len])) >= minhash.similarity
                && similarity(prints.map(|print| &print[REPLY_AT..SIGNATURE_AT])) >= LEAST_REPLY_SIMILARITY
        };
        self.column(prints[0], column) == self.column(prints[1], column)
            && self.minhash.filter(|_| Self::is_band(column)).is_none_or(is_near)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signatures_estimate_jaccard_as_independent_hashes_would() {
        let (printer, mut rng) = (Printer::new(false, Some(MinHash::default()), 0), fastrand::Rng::with_seed(2));
        let mut estimate = || {
            let first = rng.u32(..1 << 30);
            let [a, b] = [first, first + 25].map(|first| {
                let mut signature = vec![0; 240];
                printer.sign(
                    &String::from_iter((first..first + 75).map(|word| format!("w{word} "))),
                    1,
                    &mut signature,
                );
                signature
            });
            similarity([&a, &b])
        };
        let errors: Vec<_> = (0..1000).map(|_| estimate() - 0.5).collect();
        let (bias, variance) =
            (errors.iter().sum::<f64>() / 1e3, errors.iter().map(|own| own * own).sum::<f64>() / 1e3);
        assert!(bias.abs() < 0.006 && variance < 1.2 * 0.25 / 120.0, "{bias} {variance}");
    }
}
