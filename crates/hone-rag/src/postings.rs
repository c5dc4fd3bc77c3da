//! BM25 over lists that the store keeps as bytes, so that every store ranks alike.
//!
//! A row holds one term's chunks within a block of 16,384 numbers. An entry is the chunk's place in the block, as a
//! little-endian u16, and the term's count in it as a u8.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::Result;
use crate::catalog::{Catalog, Ranked, View, best};
use crate::store::{Cell, Database};
use crate::words::{term, terms};

pub(crate) const BLOCK: i64 = 1 << 14;
const SATURATION: f32 = 1.2;
const LENGTH_WEIGHT: f32 = 0.75;
/// Entries that are gathered before they are written.
const MOST_PENDING: usize = 4_000_000;
const TERMS_AT_ONCE: usize = 1000;

type Entry = [u8; 3];

fn number_of(block: i64, [low, high, _]: &Entry) -> i64 {
    block.saturating_mul(BLOCK).saturating_add(u16::from_le_bytes([*low, *high]).into())
}

/// Changes to the lists, within a transaction.
#[derive(Default)]
pub(crate) struct Editor {
    /// By block and term, what to add. A list that only loses entries has none here.
    touched: BTreeMap<i64, HashMap<String, Vec<Entry>>>,
    removed: HashSet<i64>,
    pending: usize,
    /// Words' terms, since stemming is the dearest part.
    known: HashMap<String, String>,
}

impl Editor {
    fn counts(&mut self, text: &str) -> HashMap<String, u8> {
        let mut counts = HashMap::<String, u8>::new();
        hone_curate::each_word(text, |word| {
            let own = self
                .known
                .get(word)
                .cloned()
                .unwrap_or_else(|| self.known.entry(word.to_owned()).insert_entry(term(word)).get().clone());
            let count = counts.entry(own).or_default();
            *count = count.saturating_add(1);
        });
        self.pending += counts.len();
        counts
    }

    /// Gives its length in words.
    pub(crate) fn add(&mut self, number: i64, text: &str) -> i64 {
        let (counts, [low, high]) = (self.counts(text), ((number % BLOCK) as u16).to_le_bytes());
        let (words, lists) =
            (counts.values().map(|&own| i64::from(own)).sum(), self.touched.entry(number / BLOCK).or_default());
        counts.into_iter().for_each(|(term, count)| lists.entry(term).or_default().push([low, high, count]));
        words
    }

    pub(crate) fn remove(&mut self, number: i64, text: &str) {
        let (counts, lists) = (self.counts(text), self.touched.entry(number / BLOCK).or_default());
        counts.into_keys().for_each(|term| _ = lists.entry(term).or_default());
        self.removed.insert(number);
    }

    pub(crate) fn write_if_full(&mut self, database: &Database<'_>) -> Result<()> {
        if self.pending > MOST_PENDING { self.write(database) } else { Ok(()) }
    }

    pub(crate) fn write(&mut self, database: &Database<'_>) -> Result<()> {
        let Self { touched, removed, .. } = std::mem::take(self);
        for (block, lists) in touched {
            let mut lists = BTreeMap::from_iter(lists);
            while !lists.is_empty() {
                let mut part = BTreeMap::from_iter(std::iter::from_fn(|| lists.pop_first()).take(TERMS_AT_ONCE));
                let names = Vec::from_iter(part.keys().cloned().map(Cell::Text));
                let sql = format!("DELETE FROM hone_postings WHERE block = {block} AND term IN");
                database.among(&sql.replace("DELETE", "SELECT term, entries"), names.clone(), |row| {
                    let earlier = database.bytes(&row[1])?.as_chunks().0.iter();
                    let kept = earlier.filter(|entry| !removed.contains(&number_of(block, entry))).copied();
                    part.entry(database.text(&row[0])?.to_owned()).or_default().splice(..0, kept);
                    Ok(())
                })?;
                database.among(&sql, names, |_| Ok(()))?;
                let row = |(term, list): (_, Vec<Entry>)| {
                    [Cell::Text(term), Cell::Number(block), Cell::Bytes(list.into_flattened())]
                };
                let rows = Vec::from_iter(part.into_iter().filter(|(_, list)| !list.is_empty()).map(row));
                database.insert("hone_postings", "", &rows)?;
            }
        }
        Ok(())
    }
}

/// The counts behind each weight are those of the chunks in view, so a score tells nothing of the others.
pub(crate) fn search(
    database: &Database<'_>,
    catalog: &Catalog,
    view: &View,
    query: &str,
    most: usize,
) -> Result<Ranked> {
    let mut lists = BTreeMap::from_iter(terms(query).into_iter().map(|term| (term, Vec::new())));
    let names = Vec::from_iter(lists.keys().cloned().map(Cell::Text));
    database.among("SELECT term, block, entries FROM hone_postings WHERE term IN", names, |row| {
        let (list, slots) = (lists.get_mut(database.text(&row[0])?), catalog.slots_of(database.number(&row[1])?));
        let found = |&[low, high, count]: &Entry| {
            let slot = (*slots.get(usize::from(u16::from_le_bytes([low, high])))?)?;
            view.has(slot as usize).then_some((slot, count))
        };
        list.ok_or_else(|| database.damaged())?.extend(database.bytes(&row[2])?.as_chunks().0.iter().filter_map(found));
        Ok(())
    })?;
    let (mut scores, mean_words) = (vec![0.0f32; catalog.words.len()], view.words as f32 / view.count as f32);
    for list in lists.values() {
        let (having, all) = (list.len() as f32, view.count as f32);
        let weight = (1.0 + (all - having + 0.5) / (having + 0.5)).ln();
        for &(slot, count) in list {
            let (count, length) = (f32::from(count), catalog.words[slot as usize] as f32 / mean_words);
            let damping = SATURATION * (1.0 - LENGTH_WEIGHT + LENGTH_WEIGHT * length);
            scores[slot as usize] += weight * count * (SATURATION + 1.0) / (count + damping);
        }
    }
    Ok(best(catalog.numbers.iter().copied().zip(scores).filter(|(_, score)| *score > 0.0), most))
}
