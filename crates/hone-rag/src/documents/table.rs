//! Each row of a table is a document.

use std::path::Path;

use hone_io::rows::{ReadOptions, Row, Rows, same_name, text_of};
use serde_json::Value;

use super::outline::tidy;
use super::{Columns, Document, Section, Taker};
use crate::passage::field_name;

/// A longer value is no use to filter by, and would be stored with every chunk.
const MAX_FIELD_BYTES: usize = 200;

pub(super) fn read(path: &Path, columns: &Columns, take: Taker<'_>) -> Result<Option<String>, hone_io::Error> {
    let wanted = [&columns.text, &columns.id, &columns.title, &columns.labels].into_iter().flatten().cloned().collect();
    let options = ReadOptions { wanted, skips_bad_rows: columns.skips_bad_rows, ..ReadOptions::default() };
    let (mut rows, mut count) = (Rows::open(path, options)?, 0);
    while let Some(document) = rows.next_as(|row| columns.document(row))? {
        count += 1;
        if !take(Document { row: Some((count + rows.skipped()) as u64), ..document }) {
            break;
        }
    }
    Ok((rows.skipped() > 0).then(|| format!("{} bad rows were skipped", rows.skipped())))
}

impl Columns {
    fn document(&self, row: &Row) -> Result<Document, String> {
        let chosen = |given: &Option<String>, usual: &str| {
            given.clone().or_else(|| row.get(usual).as_ref().and_then(text_of).map(|_| usual.to_owned()))
        };
        let (text_name, id_name, title_name) =
            (chosen(&self.text, "text"), chosen(&self.id, "id"), chosen(&self.title, "title"));
        let is_among =
            |name: &str, names: [&Option<String>; 2]| names.into_iter().flatten().any(|own| same_name(own, name));
        let cells =
            row.fields.iter().filter(|(name, value)| !value.is_null() && !is_among(name, [&self.labels, &id_name]));
        let spelt = |value: &Value| tidy(&text_of(value).unwrap_or_else(|| value.to_string()));
        let cells = Vec::from_iter(cells.map(|(name, value)| (name, spelt(value))).filter(|own| !own.1.is_empty()));
        let text = match &text_name {
            Some(name) => tidy(&row.text_for(name, "--text-field")?),
            None => Vec::from_iter(cells.iter().map(|(name, value)| format!("{}: {value}", name.trim()))).join("\n"),
        };
        let id = id_name.map(|name| row.label(&name)).transpose()?.filter(|id| !id.is_empty());
        if id.is_none() && self.id.is_some() {
            return Err("has an empty id".into());
        }
        let heading = title_name.map(|name| row.texts(&name)).transpose()?.map(|parts| tidy(&parts.join(" ")));
        let labels = self.labels.as_ref().map(|name| row.texts(name)).transpose()?.unwrap_or_default();
        let labels = labels.iter().flat_map(|own| own.split([',', ';'])).map(Row::plain_label);
        let is_field =
            |(name, value): &(&String, String)| value.len() <= MAX_FIELD_BYTES && !is_among(name, [&text_name, &None]);
        Ok(Document {
            id,
            row: None,
            labels: labels.filter(|label| !label.is_empty()).collect(),
            fields: cells.into_iter().filter(is_field).map(|(name, value)| (field_name(name), value)).collect(),
            sections: vec![Section { heading: heading.filter(|own| !own.is_empty()), page: None, text }],
        })
    }
}
