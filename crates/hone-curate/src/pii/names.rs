//! Names of people, places and organizations, by a model that labels tokens.

use std::ops::Range;

use hone_engine::{Encoder, Resources, TextReader};
use hone_models::{Checkpoint, Labels, Marked, Task};

use super::context::follows;
use crate::{Error, Result};

/// Such models learn from single sentences, and miss more in a long passage.
const WINDOW_BYTES: usize = 500;
const WINDOWS_AT_ONCE: usize = 64;
pub(super) const TITLES: [&str; 7] = ["Mr", "Mrs", "Ms", "Miss", "Mx", "Dr", "Prof"];

/// CoNLL's class for all other names: peoples, languages, works and events.
pub(super) const OTHER_NAME: &str = "MISC";
pub(super) const NATIONALITY: &str = "NATIONALITY";

pub(super) type Find = (String, Range<usize>);

pub(super) struct Tagger {
    encoder: Encoder,
    labels: Labels,
    /// For each label, its type. It is empty for words that are no name.
    pub types: Vec<String>,
    least_score: f32,
}

fn type_of(label: &str) -> String {
    let bare = label.split_once('-').filter(|(tag, _)| tag.len() == 1).map_or(label, |parts| parts.1).to_uppercase();
    let usual = [("O", ""), ("PER", "PERSON"), ("LOC", "LOCATION"), ("GPE", "LOCATION"), ("ORG", "ORGANIZATION")];
    usual.into_iter().find(|own| own.0 == bare).map_or(bare, |own| own.1.into())
}

/// The window that starts at `start`, and where the next does. Unless it ends with a sentence, they overlap.
fn window(reader: &TextReader, text: &str, start: usize) -> Result<(Marked, usize)> {
    let mut piece = &text[start..text.floor_char_boundary(start + WINDOW_BYTES)];
    let mut marked = reader.tokenize(piece, None, true)?;
    if marked.lost > 0 {
        let end = marked.places.iter().flatten().next_back().map_or(1, |place| place.0.end);
        piece = &piece[..piece.ceil_char_boundary(end.max(1))];
    }
    if start + piece.len() == text.len() {
        return Ok((marked, text.len()));
    }
    let gaps = piece.match_indices(char::is_whitespace).map(|gap| gap.0).filter(|&at| at > piece.len() / 2);
    // A word as short as a title or an initial ends no sentence.
    let ends_sentence = |&at: &usize| {
        piece[..at].strip_suffix(['.', '!', '?']).is_some_and(|rest| rest.chars().rev().take(4).all(char::is_lowercase))
    };
    let (end, next) = match gaps.clone().rfind(ends_sentence) {
        Some(end) => (end, end),
        None => {
            let end = gaps.clone().next_back().unwrap_or(piece.len());
            (end, gaps.clone().rfind(|&at| at < piece.len() * 4 / 5).unwrap_or(end))
        }
    };
    marked = reader.tokenize(&piece[..end], None, true)?;
    Ok((marked, start + next))
}

impl Tagger {
    pub(super) fn load(model: &Checkpoint, least_score: f32, resources: Resources<'_>) -> Result<Self> {
        model.require(&[Task::ClassifyTokens], "find names")?;
        let types: Vec<_> = model.labels.names.iter().map(|label| type_of(label)).collect();
        if !types.iter().any(String::is_empty) {
            return Err(Error::Invalid(format!("{} has no label O, for words that are not names", model.name)));
        }
        Ok(Self { encoder: Encoder::load(model, resources.device)?, labels: model.labels.clone(), types, least_score })
    }

    pub(super) fn reader(&self) -> &TextReader {
        &self.encoder.reader
    }

    /// A word is a name if its first token is likely enough to be one of any type, since a miss costs more than a
    /// wrong type.
    fn add_finds(&self, text: &str, start: usize, marked: &Marked, logits: &[f32], finds: &mut Vec<Find>) {
        let (mut last_word, mut is_name) = (None, false);
        for (place, logits) in marked.places.iter().zip(logits.chunks_exact(self.types.len())) {
            let Some((bytes, word)) = place else { continue };
            let range = text.floor_char_boundary(start + bytes.start)..text.ceil_char_boundary(start + bytes.end);
            if last_word.replace(word) != Some(word) {
                let scores = self.labels.scores(logits);
                let named = self.types.iter().zip(scores).filter(|(kind, _)| !kind.is_empty());
                is_name = named.clone().map(|own| own.1).sum::<f32>() >= self.least_score;
                finds.extend(
                    named
                        .max_by(|a, b| a.1.total_cmp(&b.1))
                        .filter(|_| is_name)
                        .map(|own| (own.0.clone(), range.clone())),
                );
            }
            finds.last_mut().filter(|_| is_name).into_iter().for_each(|last| last.1.end = range.end);
        }
    }

    pub(super) fn find(&mut self, texts: &[&str]) -> Result<Vec<Vec<Find>>> {
        let (mut finds, mut index, mut start) = (vec![Vec::new(); texts.len()], 0, 0);
        while index < texts.len() {
            let (mut places, mut windows, mut logits) = (Vec::new(), Vec::new(), Vec::new());
            while windows.len() < WINDOWS_AT_ONCE && index < texts.len() {
                start = texts[index].len() - texts[index][start..].trim_start().len();
                if start == texts[index].len() {
                    (index, start) = (index + 1, 0);
                    continue;
                }
                let (marked, next) = window(&self.encoder.reader, texts[index], start)?;
                places.push((index, std::mem::replace(&mut start, next)));
                windows.push(marked);
            }
            self.encoder.run(&windows, |own| {
                logits.push(own);
                Ok::<_, Error>(())
            })?;
            for (((index, start), marked), logits) in places.into_iter().zip(&windows).zip(&logits) {
                self.add_finds(texts[index], start, marked, logits, &mut finds[index]);
            }
        }
        Ok(texts.iter().zip(finds).map(|(text, words)| joined(text, words)).collect())
    }
}

/// By the endings that English gives to peoples and faiths.
fn is_nationality(name: &str) -> bool {
    let endings = ["an", "ish", "ese", "ch", "i", "ic", "ek", "iss", "ot", "ine", "lim", "ist", "du"];
    let mut words = name.split([' ', '-']);
    let last = words.next_back().unwrap_or_default();
    let is_people = |word: &str| endings.iter().any(|ending| word.ends_with(ending));
    words.count() < 2 && (is_people(last) || last.strip_suffix('s').is_some_and(is_people))
}

/// Words as whole names, with any title before them.
fn joined(text: &str, mut words: Vec<Find>) -> Vec<Find> {
    words.sort_by_key(|word| word.1.start);
    let mut names = Vec::<Find>::new();
    for (kind, mut range) in words {
        let gap = names.last().map(|last| (last.0 == kind, text.get(last.1.end..range.start).unwrap_or_default()));
        if gap.is_some_and(|(is_same, gap)| gap.is_empty() || (is_same && [" ", "-", "'", "’", " & "].contains(&gap)))
        {
            names.last_mut().into_iter().for_each(|last| last.1.end = last.1.end.max(range.end));
            continue;
        }
        let before = text[..range.start]
            .strip_suffix(' ')
            .map(|own| own.strip_suffix('.').unwrap_or(own))
            .filter(|_| kind == "PERSON");
        let untitled = before.and_then(|own| TITLES.iter().find_map(|title| own.strip_suffix(title)));
        range.start = untitled.filter(|rest| !rest.ends_with(char::is_alphanumeric)).map_or(range.start, str::len);
        names.push((kind, range));
    }
    for (kind, range) in names.iter_mut().filter(|name| name.0 == OTHER_NAME) {
        let is_language = follows(&text[..range.start], &["in", "into"]);
        if is_nationality(&text[range.clone()]) && !is_language {
            *kind = NATIONALITY.into();
        }
    }
    names
}
