//! A report on data: the usual one, with counts of its own beside the metrics.

use std::collections::BTreeMap;

use hone_report::{FORMAT_VERSION, Provenance, Report, Sheet, Unit, metric};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Tally(BTreeMap<String, u64>);

impl Tally {
    pub(crate) fn add(&mut self, name: &str, count: u64) {
        match self.0.get_mut(name) {
            Some(known) => *known += count,
            None => drop(self.0.insert(name.into(), count)),
        }
    }

    pub(crate) fn get(&self, name: &str) -> u64 {
        self.0.get(name).copied().unwrap_or(0)
    }

    pub(crate) fn iter(&self) -> impl ExactSizeIterator<Item = (&str, u64)> {
        self.0.iter().map(|(name, &count)| (&name[..], count))
    }

    pub(crate) fn total(&self) -> u64 {
        self.0.values().sum()
    }

    /// Those whose names start with `prefix`, without it.
    pub(crate) fn under(&self, prefix: &str) -> Self {
        Self(self.iter().filter_map(|(name, count)| Some((name.strip_prefix(prefix)?.into(), count))).collect())
    }

    pub(crate) fn largest_first(&self) -> Vec<(String, u64)> {
        let mut all = Vec::from_iter(self.0.clone());
        all.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
        all
    }
}

/// Such as `1 row`.
pub(crate) fn counted(count: u64, thing: &str) -> String {
    format!("{count} {thing}{}", if count == 1 { "" } else { "s" })
}

pub(crate) fn share_text(part: u64, whole: u64) -> String {
    match 100.0 * part as f64 / whole.max(1) as f64 {
        ..0.05 if part > 0 => "<0.1%".into(),
        99.95.. if part < whole => ">99.9%".into(),
        percent => format!("{percent:.1}%"),
    }
}

pub struct Findings {
    pub report: Report,
    facts: Map<String, Value>,
    pub(crate) sheet: Sheet,
}

impl Findings {
    pub(crate) fn new(command: &str, title: String, provenance: Provenance) -> Self {
        let (sheet, (metrics, plots, method, notes)) = (Sheet::new(&title), Default::default());
        let report = Report {
            format_version: FORMAT_VERSION,
            command: command.into(),
            title,
            metrics,
            plots,
            method,
            notes,
            provenance,
        };
        Self { report, facts: Map::new(), sheet }
    }

    /// Adds an object's fields to the JSON.
    pub(crate) fn facts(&mut self, object: Value) {
        self.facts.extend(object.as_object().cloned().unwrap_or_default());
    }

    pub(crate) fn metric(&mut self, key: &str, label: &str, unit: Unit, before: Option<f64>, after: f64) {
        self.report.metrics.insert(key.into(), metric(label, unit, before, after));
    }

    pub(crate) fn method(&mut self, sentence: impl Into<String>) {
        self.report.method.push(sentence.into());
    }

    pub(crate) fn note(&mut self, sentence: impl Into<String>) {
        self.report.notes.push(sentence.into());
    }

    pub(crate) fn note_guarded(&mut self, cells: u64) {
        if cells > 0 {
            self.note(format!(
                "An apostrophe was put before the =, +, - or @ of {}, so that a spreadsheet sees text. \
                 For a file that a program reads, hone too, pass --raw-cells or write .jsonl.",
                counted(cells, "cell")
            ));
        }
    }

    pub(crate) fn table(&mut self, headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) {
        self.sheet.figures(headings.iter().map(|&heading| heading.into()).collect(), rows.into_iter().collect());
    }

    /// A table and its bars.
    pub(crate) fn counts(&mut self, heading: &str, counts: Vec<(String, u64)>, whole: u64) {
        let row = |(name, count): &(String, u64)| vec![name.clone(), count.to_string(), share_text(*count, whole)];
        self.table(&[heading, "count", "share"], counts.iter().map(row));
        self.sheet.bars(counts);
    }

    /// The JSON and the page, for this report or a later state of it.
    pub(crate) fn render(&self, report: &Report) -> [String; 2] {
        let Ok(Value::Object(mut json)) = serde_json::to_value(report) else { unreachable!("a report is plain data") };
        json.extend(self.facts.clone());
        [format!("{:#}\n", Value::from(json)), self.sheet.to_html_with(report)]
    }

    pub fn to_json_and_html(&self) -> [String; 2] {
        self.render(&self.report)
    }

    pub fn to_text(&self) -> String {
        self.report.notes.iter().fold(self.sheet.to_text(), |text, note| format!("{text}Note: {note}\n"))
    }
}
