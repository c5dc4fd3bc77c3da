//! Counts that stay small however many rows there are.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::words::{Map, each_word};

/// Beyond so many different words, the rarest are forgotten.
const MOST_WORDS: usize = 2_000_000;
const LONGEST_WORD: usize = 64;

/// How many rows have each length.
#[derive(Default)]
pub(super) struct Lengths(BTreeMap<u64, u64>);

impl Lengths {
    pub(super) fn add(&mut self, length: u64) {
        *self.0.entry(length).or_default() += 1;
    }

    pub(super) fn rows(&self) -> u64 {
        self.0.values().sum()
    }

    pub(super) fn total(&self) -> u64 {
        self.0.iter().map(|(length, rows)| length * rows).sum()
    }

    /// The least length that `percent` of the rows do not exceed.
    fn percentile(&self, percent: u64) -> u64 {
        let mut left = (percent * self.rows()).div_ceil(100);
        let has_reached = |(_, rows): &(&u64, &u64)| {
            left = left.saturating_sub(**rows);
            left == 0
        };
        self.0.iter().find(has_reached).map_or(0, |own| *own.0)
    }

    pub(super) fn summary(&self) -> Value {
        let [min, median, p90, p99, max] = [0, 50, 90, 99, 100].map(|percent| self.percentile(percent));
        let mean = (10.0 * self.total() as f64 / self.rows().max(1) as f64).round() / 10.0;
        json!({"min": min, "median": median, "mean": mean, "p90": p90, "p99": p99, "max": max, "total": self.total()})
    }

    /// The rows that are longer than `most`, and all that they have beyond it.
    pub(super) fn beyond(&self, most: u64) -> [u64; 2] {
        self.0.range(most + 1..).fold([0; 2], |[all, lost], (length, rows)| [all + rows, lost + rows * (length - most)])
    }

    /// In ranges that double.
    pub(super) fn histogram(&self) -> Vec<(String, u64)> {
        let bits = |percent| self.percentile(percent).max(1).ilog2();
        let range = |bit: u32| (if bit == 0 { 0 } else { 1u64 << bit }, (2u64 << bit) - 1);
        (bits(0)..=bits(100))
            .map(range)
            .map(|(low, high)| (format!("{low}–{high}"), self.0.range(low..=high).map(|own| own.1).sum()))
            .collect()
    }
}

#[derive(Default)]
pub(super) struct Vocabulary {
    counts: Map<Box<str>, u64>,
    /// Words that were seen this often or less may have been forgotten.
    pub floor: u64,
}

impl Vocabulary {
    /// Gives the number of words.
    pub(super) fn add(&mut self, text: &str) -> u64 {
        let mut words = 0;
        each_word(text, |word| {
            let word = &word[..word.floor_char_boundary(LONGEST_WORD)];
            match self.counts.get_mut(word) {
                Some(count) => *count += 1,
                None => drop(self.counts.insert(word.into(), 1)),
            }
            words += 1;
            if self.counts.len() > MOST_WORDS {
                self.forget_rarest();
            }
        });
        words
    }

    fn forget_rarest(&mut self) {
        for floor in 1.. {
            self.counts.retain(|_, count| *count > floor);
            self.floor = self.floor.max(floor);
            if self.counts.len() <= MOST_WORDS / 2 {
                break;
            }
        }
    }

    pub(super) fn commonest_first(&self) -> Vec<(&str, u64)> {
        let mut all = Vec::from_iter(self.counts.iter().map(|(word, &count)| (&**word, count)));
        all.sort_unstable_by_key(|&(word, count)| (std::cmp::Reverse(count), word));
        all
    }
}
