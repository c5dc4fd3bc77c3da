//! Rows for commands that write them out again: each keeps its own spelling, and a bad one does not stop the rest.

use std::collections::VecDeque;
use std::fs::File;
use std::io::Seek;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use indexmap::IndexMap;
use serde_json::Value;
use serde_json::value::RawValue;

use super::{EMPTY, Fault, Format, Place, PlainText, ReadOptions, Row, files, json, same_name};
use crate::{Error, IoContext};

#[derive(Clone)]
pub(super) enum Content {
    Json(Place, String),
    Row(Row),
}

/// A row that could not be read.
#[derive(Clone, Debug)]
pub struct Spoilt {
    pub place: Place,
    /// Goes on a sentence that starts with the place.
    pub problem: String,
    /// Its text, or the start of one that is too large.
    pub text: Option<String>,
}

impl Spoilt {
    pub fn is_too_large(&self) -> bool {
        self.problem.starts_with(files::TOO_LARGE)
    }
}

/// A row whose parsing is left to any thread.
#[derive(Clone)]
pub struct Unparsed {
    /// The number of its file, among all that are read.
    pub file: usize,
    content: Result<Content, Spoilt>,
}

fn weight(value: &Value) -> usize {
    8 + match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(weight).sum(),
        Value::Object(fields) => fields.values().map(weight).sum(),
        _ => 0,
    }
}

impl Unparsed {
    pub fn place(&self) -> &Place {
        match &self.content {
            Ok(Content::Json(place, _) | Content::Row(Row { place, .. })) | Err(Spoilt { place, .. }) => place,
        }
    }

    /// Roughly, as JSON.
    pub fn bytes(&self) -> usize {
        match &self.content {
            Ok(Content::Json(_, json)) => json.len() + 1,
            Ok(Content::Row(row)) => row.fields.values().map(weight).sum(),
            Err(spoilt) => spoilt.text.as_ref().map_or(0, String::len),
        }
    }

    pub fn parse(self) -> Result<Record, Spoilt> {
        let (place, mut text) = match self.content? {
            Content::Row(row) => return Ok(Record { row, json: None, changed: Vec::new() }),
            Content::Json(place, text) => (place, text),
        };
        let value = serde_json::from_str(&text)
            .or_else(|_| json::parse(&place, &text).inspect(|_| text = json::without_nan(&text)));
        match value.and_then(|value| Ok((value.is_object(), Row::from_json(place.clone(), value)?))) {
            Ok((is_object, row)) => {
                let json = is_object.then(|| if text.contains('\n') { json::on_one_line(&text) } else { text });
                Ok(Record { row, json, changed: Vec::new() })
            }
            Err(Fault::Row(_, problem) | Fault::File(problem)) => Err(Spoilt { place, problem, text: Some(text) }),
        }
    }
}

/// A row that remembers how its fields were spelt, to the digit.
#[derive(Clone, Debug)]
pub struct Record {
    row: Row,
    json: Option<String>,
    changed: Vec<String>,
}

impl Record {
    pub fn row(&self) -> &Row {
        &self.row
    }

    /// The field's name as the row spells it.
    pub fn key(&self, name: &str) -> Option<&String> {
        let exact = self.row.fields.keys().find(|key| *key == name);
        exact.or_else(|| self.row.fields.keys().find(|key| same_name(key, name)))
    }

    pub fn set(&mut self, key: &str, value: Value) {
        self.row.fields.insert(key.into(), value);
        self.changed.push(key.into());
    }

    pub fn remove(&mut self, name: &str) {
        if let Some(key) = self.key(name).cloned() {
            self.row.fields.shift_remove(&key);
            self.changed.push(key);
        }
    }

    /// On one line.
    pub fn into_json(self) -> String {
        let json = match self.json {
            Some(json) if self.changed.is_empty() => return json,
            json => json.unwrap_or_default(),
        };
        let spelt: IndexMap<String, &RawValue> = serde_json::from_str(&json).unwrap_or_default();
        let field = |(key, value): (&String, &Value)| match spelt.get(key).filter(|_| !self.changed.contains(key)) {
            Some(raw) => format!("{}:{raw}", Value::from(&key[..])),
            None => format!("{}:{value}", Value::from(&key[..])),
        };
        format!("{{{}}}", Vec::from_iter(self.row.fields.iter().map(field)).join(","))
    }
}

struct Open {
    path: Arc<Path>,
    format: Box<dyn Format>,
    /// Shares its position with the reader's.
    twin: File,
    row_bytes: u64,
}

/// The rows of several files and folders in turn.
pub struct Records {
    files: Vec<PathBuf>,
    unread: VecDeque<(PathBuf, PlainText)>,
    options: ReadOptions,
    current: Option<Open>,
    finished_bytes: u64,
    has_given: bool,
}

impl Records {
    /// A text file within a folder is always one row.
    pub fn open(paths: &[PathBuf], options: ReadOptions) -> Result<Self, Error> {
        let mut unread = VecDeque::new();
        for path in paths {
            let plain =
                if path.is_dir() && options.plain == PlainText::Lines { PlainText::Document } else { options.plain };
            unread.extend(files::list(path)?.into_iter().map(|file| (file, plain)));
        }
        let files = unread.iter().map(|(file, _)| file.clone()).collect();
        Ok(Self { files, unread, options, current: None, finished_bytes: 0, has_given: false })
    }

    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// About how many bytes of the files have become rows.
    pub fn bytes_read(&self) -> u64 {
        let within = |open: &Open| (&open.twin).stream_position().unwrap_or(0).min(open.row_bytes);
        self.finished_bytes + self.current.as_ref().map_or(0, within)
    }

    /// Files without any row are an error, as is damage to a whole file.
    pub fn next_unparsed(&mut self) -> Result<Option<Unparsed>, Error> {
        loop {
            let Some(open) = &mut self.current else {
                let Some((path, plain)) = self.unread.pop_front() else {
                    let first = self.files.first().filter(|_| !self.has_given);
                    return first.map_or(Ok(None), |path| Err(Error::content(path, EMPTY)));
                };
                let (path, options) = (Arc::<Path>::from(path), ReadOptions { plain, ..self.options.clone() });
                let file = File::open(&path).doing("open", &path)?;
                let twin = file.try_clone().doing("open", &path)?;
                let format = files::open(Arc::clone(&path), file, &options, true)?;
                self.current = Some(Open { path, format, twin, row_bytes: 0 });
                continue;
            };
            let content = match open.format.next_content() {
                Ok(Some(content)) => Ok(content),
                Ok(None) => {
                    self.finished_bytes += open.twin.metadata().map_or(0, |facts| facts.len());
                    self.current = None;
                    continue;
                }
                Err(Fault::Row(place, problem)) => Err(Spoilt { place, problem, text: open.format.take_spoilt() }),
                Err(Fault::File(problem)) => return Err(Error::content(&open.path, problem)),
            };
            let row = Unparsed { file: self.files.len() - self.unread.len() - 1, content };
            (open.row_bytes, self.has_given) = (open.row_bytes + row.bytes() as u64, true);
            return Ok(Some(row));
        }
    }
}
