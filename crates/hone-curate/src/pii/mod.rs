//! The one detector of personal data: patterns that are checked, and a model for names.

mod addresses;
mod casing;
mod checks;
mod context;
mod fields;
mod json;
mod names;
mod patterns;
mod plain;
mod substitutes;

use std::collections::BTreeMap;
use std::ops::Range;

use hone_engine::Resources;
use hone_kernels::Pool;
use hone_models::Checkpoint;

use self::casing::with_capitals;
pub use self::fields::{field_types, type_of_field};
use self::json::Json;
use self::names::{Find, NATIONALITY, OTHER_NAME, Tagger};
pub use self::plain::Plain;
pub use self::substitutes::substitute;
use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    /// Such as `PERSON`.
    pub kind: String,
    pub bytes: Range<usize>,
}

/// The default finds every type that has a pattern, and no names.
#[derive(Default)]
pub struct Detector {
    tagger: Option<Tagger>,
    /// Empty for all but the names of works, laws and events, which are nobody's own.
    wanted: Vec<String>,
}

impl Detector {
    /// `model` labels tokens. A word is a name if it finds that at least `least_score` likely.
    pub fn with_model(model: &Checkpoint, least_score: f32, resources: Resources<'_>) -> Result<Self> {
        Ok(Self { tagger: Some(Tagger::load(model, least_score, resources)?), wanted: Vec::new() })
    }

    pub fn types(&self) -> Vec<&str> {
        Vec::from_iter(self.known_types().into_iter().filter(|kind| wants(&self.wanted, kind)))
    }

    /// Whether that type is to be treated, however it was found.
    pub fn wants(&self, kind: &str) -> bool {
        wants(&self.wanted, kind)
    }

    fn known_types(&self) -> Vec<&str> {
        let named = self.tagger.iter().flat_map(|own| &own.types).map(String::as_str).filter(|kind| !kind.is_empty());
        let mut all = Vec::from_iter(named);
        all.extend(all.contains(&OTHER_NAME).then_some(NATIONALITY));
        patterns::types().for_each(|kind| all.push(kind));
        all.sort_unstable();
        all.dedup();
        all
    }

    /// Finds only these types, in any case and by any word that only one has, such as `email`.
    pub fn only(self, names: &[String]) -> Result<Self> {
        Ok(Self { wanted: self.types_named(names, "--types")?, ..self })
    }

    /// The types that `names` stand for. An error blames `option`.
    pub fn types_named(&self, names: &[String], option: &str) -> Result<Vec<String>> {
        let known = self.known_types();
        let named = |name: &String| {
            let name = name.trim().to_uppercase().replace(['-', ' '], "_");
            let having = Vec::from_iter(known.iter().filter(|kind| kind.split('_').any(|word| word == name)));
            let found =
                known.iter().find(|kind| **kind == name).or(having.first().copied().filter(|_| having.len() == 1));
            let more = if self.tagger.is_none() { ". Names need a model" } else { "" };
            found
                .map(|&kind| kind.to_owned())
                .ok_or_else(|| Error::Usage(format!("{option} has {name}; choose from {}{more}", known.join(", "))))
        };
        names.iter().map(named).collect()
    }

    /// For each text, of any length, what it has: in order, and without overlaps.
    pub fn find(&mut self, texts: &[&str], pool: &Pool) -> Result<Vec<Vec<Span>>> {
        self.find_among(&self.wanted.clone(), texts, pool)
    }

    /// The same for the `wanted` types, in place of its own.
    pub fn find_among(&mut self, wanted: &[String], texts: &[&str], pool: &Pool) -> Result<Vec<Vec<Span>>> {
        let (plain, reader) = (pool.map(texts, |text| Plain::of(text)), self.tagger.as_ref().map(Tagger::reader));
        let cased = pool
            .map(&plain, |Plain { text, .. }| reader.map_or(Ok(text[..].into()), |reader| with_capitals(reader, text)));
        let cased = cased.into_iter().collect::<Result<Vec<_>>>()?;
        let names = match &mut self.tagger {
            Some(tagger) => tagger.find(&Vec::from_iter(cased.iter().map(|own| &**own)))?,
            None => vec![Vec::new(); texts.len()],
        };
        let find = |(at, names): (usize, _)| plain[at].in_original(spans([&plain[at].text, &cased[at]], names, wanted));
        Ok(pool.map(names.into_iter().enumerate(), find))
    }
}

/// What patterns alone find, on any thread.
pub fn find_patterns(text: &str) -> Vec<Span> {
    let plain = Plain::of(text);
    plain.in_original(spans([&plain.text; 2], Vec::new(), &[]))
}

fn wants(wanted: &[String], kind: &str) -> bool {
    (wanted.is_empty() && kind != OTHER_NAME) || wanted.iter().any(|own| own == kind)
}

/// `cased` is the text with its names in capitals.
fn spans([text, cased]: [&str; 2], names: Vec<Find>, wanted: &[String]) -> Vec<Span> {
    let patterned = patterns::find([text, cased], |kind| wants(wanted, kind));
    let patterned = patterned.into_iter().map(|(kind, range)| (kind.to_owned(), range));
    let mut taken = BTreeMap::<usize, Span>::new();
    // A later find gets what the earlier ones have left of it.
    for (kind, range) in patterned.chain(names) {
        let others =
            taken.range(..range.end).rev().map(|own| own.1.bytes.clone()).take_while(|other| other.end > range.start);
        let (mut end, others) = (range.end, Vec::from_iter(others));
        let is_whole = others.is_empty() && !text[range.clone()].starts_with(char::is_whitespace);
        for other in others.into_iter().chain(std::iter::once(range.start..range.start)) {
            let free = text.get(other.end..end).unwrap_or_default();
            let is_edge = |own: char| !is_whole && !own.is_alphanumeric();
            let bytes = end - free.trim_start_matches(is_edge).len()..other.end + free.trim_end_matches(is_edge).len();
            // What follows a password in a URL is a host, and no address.
            if free.contains(char::is_alphanumeric) && (kind != "EMAIL_ADDRESS" || text[bytes.clone()].contains('@')) {
                taken.insert(bytes.start, Span { kind: kind.clone(), bytes });
            }
            end = other.start;
        }
    }
    let apart = taken.into_values().collect();
    let all = if wants(wanted, "ADDRESS") { addresses::joined(cased, apart) } else { apart };
    Vec::from_iter(all.into_iter().filter(|span| wants(wanted, &span.kind)))
}

/// `text` with what `other` gives for each span and its words.
pub fn replaced(text: &str, spans: &[Span], other: impl Fn(&str, &str) -> String) -> String {
    let (mut result, mut done, json) = (String::new(), 0, Json::of(text, spans));
    for Span { kind, bytes } in spans {
        let other = match &json {
            Some(json) => json.in_place_of(text, bytes, |value| other(kind, value)),
            None => other(kind, &text[bytes.clone()]),
        };
        result.extend([&text[done..bytes.start], &other]);
        done = bytes.end;
    }
    result + &text[done..]
}

/// Such as `Write to [EMAIL_ADDRESS].`
pub fn masked(text: &str, spans: &[Span]) -> String {
    replaced(text, spans, |kind, _| format!("[{kind}]"))
}

/// A text's start, masked, since reports get shared.
pub fn preview(text: &str) -> String {
    let start = &text[..text.floor_char_boundary(400)];
    hone_report::preview(&masked(start, &find_patterns(start)))
}

#[cfg(test)]
mod tests;
