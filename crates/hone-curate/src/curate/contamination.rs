//! The passages of evaluation sets, which training data must not have.

use std::path::{Path, PathBuf};

use hone_io::rows::{PlainText, ReadOptions, Row, Rows};
use hone_report::FileRecord;
use serde_json::Value;

use crate::Result;
use crate::texts::Content;
use crate::words::{Grams, Map, Set};

/// A shorter passage turns up by chance, so it counts only as a row's whole text or prompt.
const LEAST_CONTAINED: usize = 8;
/// A passage in more of a set's rows than both of these is its template, and no test of anything.
const TEMPLATE_ROWS: usize = 20;
const TEMPLATE_SHARE: f64 = 0.1;

#[derive(Default)]
pub(super) struct Passages {
    /// With the item that has each.
    contained: Map<u64, usize>,
    whole: Map<u64, usize>,
    lengths: std::collections::BTreeSet<usize>,
    items: Vec<String>,
    pub files: Vec<PathBuf>,
}

fn gather_texts(value: &Value, texts: &mut Vec<String>) {
    match value {
        Value::String(text) => texts.push(text.clone()),
        Value::Array(items) => items.iter().for_each(|item| gather_texts(item, texts)),
        Value::Object(fields) if value["role"] != "system" && value["from"] != "system" => {
            fields.values().for_each(|field| gather_texts(field, texts));
        }
        _ => {}
    }
}

/// Every text in a row, whatever its fields are called, without a lead such as `Question:`.
fn texts_of(row: &Row) -> Vec<Grams> {
    let mut texts = Vec::new();
    row.fields.values().for_each(|value| gather_texts(&row.unpacked(value.clone()), &mut texts));
    let is_lead = |lead: &str| ["question", "q", "answer", "a", "problem"].contains(&&*lead.trim().to_lowercase());
    texts
        .iter()
        .map(|text| Grams::of(text.split_once(':').filter(|(lead, _)| is_lead(lead)).map_or(text, |parts| parts.1)))
        .collect()
}

impl Passages {
    pub(super) fn read(paths: &[PathBuf], words: usize) -> Result<Self> {
        let mut passages = Self::default();
        paths.iter().try_for_each(|path| passages.add(path, words)).map(|()| passages)
    }

    fn add(&mut self, path: &Path, words: usize) -> Result<()> {
        let mut rows = Rows::open(path, ReadOptions { plain: PlainText::Lines, ..ReadOptions::default() })?;
        let (mut counts, first) = (Map::<u64, (usize, usize)>::default(), self.items.len());
        while let Some((place, texts)) = rows.next_as(|row| Ok((row.place.clone(), texts_of(row))))? {
            let (item, mut own) = (self.items.len(), Set::default());
            self.items.push(format!("{}, {} {}", FileRecord::name_of(&place.file), place.unit, place.number));
            for text in texts.iter().filter(|text| text.words() >= LEAST_CONTAINED.min(words)) {
                self.lengths.insert(text.words().min(words));
                own.extend(text.hashes(text.words().min(words)));
            }
            own.into_iter().for_each(|hash| counts.entry(hash).or_insert((item, 0)).1 += 1);
            // Its other short texts are labels and choices.
            let longest = texts.iter().map(Grams::words).max().unwrap_or(0);
            for text in texts.iter().filter(|text| text.words() == longest && longest > 0) {
                for hash in text.hashes(longest) {
                    self.whole.entry(hash).or_insert(item);
                }
            }
        }
        let most = TEMPLATE_ROWS.max((TEMPLATE_SHARE * (self.items.len() - first) as f64) as usize);
        self.contained
            .extend(counts.into_iter().filter(|(_, (_, count))| *count <= most).map(|(hash, (item, _))| (hash, item)));
        self.files.extend_from_slice(rows.files());
        Ok(())
    }

    /// The place of an item that the row overlaps.
    pub(super) fn item_in(&self, content: &Content) -> Option<&str> {
        let (all, prompt) = (Grams::of(&content.text), content.is_chat().then(|| Grams::of(content.prompt())));
        let within =
            self.lengths.iter().rev().find_map(|&len| all.hashes(len).find_map(|hash| self.contained.get(&hash)));
        let as_whole = |text: &Grams| text.hashes(text.words()).find_map(|hash| self.whole.get(&hash));
        within.or_else(|| prompt.iter().chain([&all]).find_map(as_whole)).map(|&item| &self.items[item][..])
    }
}
