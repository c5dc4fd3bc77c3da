//! One text from each row of a file: JSONL, JSON, CSV, TSV or plain lines, by the file's ending.

use std::path::Path;

use serde_json::Value as Json;

use crate::{Error, read_text};

const MAX_BYTES: u64 = 1_000_000_000;
const USUAL_FIELD: &str = "text";
/// How far down a table's header may be, under titles.
const MAX_HEADER_ROW: usize = 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TextRow {
    /// Where it is, such as `line 7`.
    pub place: String,
    pub text: String,
}

type Rows = Result<Vec<TextRow>, String>;

/// Blank rows are passed over. Any other row without a text is an error.
pub fn read_text_rows(path: &Path, field: Option<&str>) -> Result<Vec<TextRow>, Error> {
    let (text, wanted) = (read_text(path, MAX_BYTES)?, field.unwrap_or(USUAL_FIELD));
    let lines = || {
        (1..)
            .zip(text.lines())
            .filter(|(_, line)| !line.trim().is_empty())
            .map(|(number, line)| (format!("line {number}"), line))
    };
    let json_lines = || {
        let parse = |(place, line): (String, &str)| match serde_json::from_str(line) {
            Ok(row) => json_row(place, &row, wanted),
            Err(error) => Err(format!("{place} is not JSON: {}", error.to_string().replace(" at line 1", " at"))),
        };
        lines().map(parse).collect()
    };
    let rows: Rows = match &path.extension().unwrap_or_default().to_string_lossy().to_lowercase()[..] {
        "json" | "jsonl" | "ndjson" if text.trim_start().starts_with('[') => json_list(&text, wanted),
        "json" | "jsonl" | "ndjson" => json_lines(),
        "csv" => table(&text, b",;\t", wanted),
        "tsv" => table(&text, b"\t", wanted),
        _ if field.is_some() => {
            json_lines().map_err(|problem| format!("{problem}; --text-field needs JSONL, JSON, CSV or TSV"))
        }
        _ => Ok(lines().map(|(place, line)| TextRow { place, text: line.to_owned() }).collect()),
    };
    let rows = rows.and_then(|rows| match rows.iter().find(|row| row.text.trim().is_empty()) {
        Some(row) => Err(format!("{} has an empty text", row.place)),
        None if rows.is_empty() => Err("it has no texts".into()),
        None => Ok(rows),
    });
    rows.map_err(|problem| Error::content(path, problem))
}

fn is_named(name: &str, wanted: &str) -> bool {
    name.trim().to_lowercase() == wanted.trim().to_lowercase()
}

fn lacks<'a>(place: &str, wanted: &str, names: impl Iterator<Item = &'a str>) -> String {
    format!(
        "{place} has no {wanted:?}; name one of these with --text-field: {:.300}",
        names.collect::<Vec<_>>().join(", ")
    )
}

fn json_list(text: &str, wanted: &str) -> Rows {
    let list: Vec<Json> = serde_json::from_str(text).map_err(|error| format!("bad JSON: {error}"))?;
    (1..).zip(&list).map(|(number, row)| json_row(format!("item {number}"), row, wanted)).collect()
}

fn json_row(place: String, row: &Json, wanted: &str) -> Result<TextRow, String> {
    let value = match row {
        Json::Object(fields) => {
            let found =
                fields.get(wanted).or(fields.iter().find(|(name, _)| is_named(name, wanted)).map(|(_, value)| value));
            found.ok_or_else(|| lacks(&place, wanted, fields.keys().map(String::as_str)))?
        }
        other => other,
    };
    match value.as_str() {
        Some(text) => Ok(TextRow { place, text: text.to_owned() }),
        None => Err(format!("{place} has {:.40} in place of a text", value.to_string())),
    }
}

/// The header is the first row, under any of `separators`, that has the wanted column and only titles above it.
fn table(text: &str, separators: &[u8], wanted: &str) -> Rows {
    let records = |separator: u8| {
        // In a TSV file a quote is as likely to be text as not, unless a spreadsheet wrote it.
        let quotes = separator != b'\t'
            || text
                .split(['\t', '\n'])
                .filter(|cell| cell.starts_with('"'))
                .all(|cell| cell.matches('"').count() != 2 || cell.ends_with('"'));
        csv::ReaderBuilder::new()
            .has_headers(false)
            .flexible(true)
            .delimiter(separator)
            .quoting(quotes)
            .from_reader(text.as_bytes())
            .into_records()
    };
    let header = separators.iter().find_map(|&separator| {
        let start: Vec<_> = records(separator).take(MAX_HEADER_ROW).flatten().collect();
        let find = |(row, names): (usize, &csv::StringRecord)| {
            Some((row, names.iter().position(|name| is_named(name, wanted))?))
        };
        let (row, column) = start.iter().enumerate().find_map(find)?;
        let filled = |record: &csv::StringRecord| record.iter().filter(|cell| !cell.trim().is_empty()).count();
        // Over a single column, only a blank line tells a title from the real header.
        let at = start[row].position().map_or(0, |at| at.byte() as usize);
        let name_at = text.len() - text[at..].trim_start().len();
        let is_set_off = text[text[..name_at].trim_end().len()..name_at].matches('\n').count() > 1;
        let has_only_titles = is_set_off || start[..row].iter().all(|above| filled(above) < filled(&start[row]));
        has_only_titles.then(|| (separator, row, column, start[row].len()))
    });
    let Some((separator, header_row, column, width)) = header else {
        let first = separators
            .iter()
            .filter_map(|&separator| records(separator).next()?.ok())
            .max_by_key(csv::StringRecord::len);
        return Err(lacks("its header", wanted, first.unwrap_or_default().iter()));
    };
    let mut rows = Vec::new();
    for record in records(separator).skip(header_row + 1) {
        let record = record.map_err(|error| error.to_string())?;
        let (line, start) = record.position().map_or((0, 0), |at| (at.line() as usize, at.byte() as usize));
        let place = format!("line {}", line + text[start..].bytes().take_while(|&byte| byte == b'\n').count());
        // An open quote takes the rows up to the next quote as one cell.
        if record.iter().any(|cell| cell.trim_end().contains('\n'))
            && !closes_its_quotes(text[start..].trim_start_matches(['\r', '\n']), separator)
        {
            return Err(format!("{place} opens a quote that is never closed"));
        }
        match record.get(column) {
            _ if record.iter().all(|cell| cell.trim().is_empty()) => {}
            _ if record.iter().skip(width).any(|cell| !cell.is_empty()) => {
                return Err(format!(
                    "{place} has more cells than the header; put quotes around a text with a separator in it"
                ));
            }
            Some(cell) => rows.push(TextRow { place, text: cell.to_owned() }),
            None => return Err(format!("{place} ends before its {wanted:?}")),
        }
    }
    Ok(rows)
}

/// Whether each quoted cell of the row that `text` starts with ends in a quote.
fn closes_its_quotes(text: &str, separator: u8) -> bool {
    let (mut bytes, mut starts_cell) = (text.bytes().peekable(), true);
    while let Some(byte) = bytes.next().filter(|&byte| byte != b'\n') {
        if byte == b'"' && starts_cell {
            loop {
                if !bytes.any(|byte| byte == b'"') {
                    return false;
                }
                if bytes.next_if_eq(&b'"').is_none() {
                    break;
                }
            }
            if bytes.peek().is_some_and(|next| ![separator, b'\r', b'\n'].contains(next)) {
                return false;
            }
        }
        starts_cell = byte == separator;
    }
    true
}
