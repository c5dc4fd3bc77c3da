//! Which files a path stands for, how they are packed, and which format each is in.

use std::fs::File;
use std::io::{BufRead, Cursor, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{
    Fault, Format, MAX_DOCUMENT_BYTES, MAX_ROW_BYTES, Place, PlainText, ReadOptions, Row, json, parquet, table,
};
use crate::text::{Decoded, UNDECODABLE, whole_text};
use crate::{Error, IoContext, bytes_text};

const PACKED: [&str; 3] = ["gz", "zst", "zstd"];
const STRUCTURED: [&str; 7] = ["jsonl", "ndjson", "json", "csv", "tsv", "tab", "parquet"];
const PLAIN: [&str; 6] = ["txt", "text", "md", "markdown", "rst", "raw"];
/// What a data set's folder holds beside its data.
const NOT_DATA: [&str; 6] = ["readme", "license", "licence", "notice", "dataset_info", "dataset_infos"];

pub(super) type Text = Decoded<Box<dyn Read>>;

/// In lower case, and under any ending for compression.
fn ending(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.split('.').skip(1).filter(|part| !PACKED.contains(part)).last().unwrap_or_default().to_owned()
}

/// Whether its name says that it has rows with fields.
pub fn is_structured(path: &Path) -> bool {
    STRUCTURED.contains(&&*ending(path))
}

pub(super) fn list(path: &Path) -> Result<Vec<PathBuf>, Error> {
    if !path.metadata().doing("open", path)?.is_dir() {
        return Ok(vec![path.into()]);
    }
    let is_hidden = |entry: &walkdir::DirEntry| {
        let name = entry.file_name().to_string_lossy();
        entry.depth() > 0 && (name.starts_with('.') || name == "__MACOSX")
    };
    let (mut files, mut others) = (Vec::new(), Vec::new());
    let walk = walkdir::WalkDir::new(path).follow_links(true).sort_by_file_name();
    for entry in walk.into_iter().filter_entry(|entry| !is_hidden(entry)) {
        let entry = entry.map_err(|error| Error::content(path, error.to_string()))?;
        let name = entry.file_name().to_string_lossy().to_lowercase();
        let is_about_data =
            NOT_DATA.contains(&name.split('.').next().unwrap_or_default()) || name.ends_with("report.json");
        match entry.file_type().is_file() {
            true if !is_about_data && (is_structured(entry.path()) || PLAIN.contains(&&*ending(entry.path()))) => {
                files.push(entry.into_path());
            }
            true => others.push(entry.file_name().to_string_lossy().into_owned()),
            false => {}
        }
    }
    if files.is_empty() {
        let endings = [&STRUCTURED[..], &PLAIN].concat().join(", ");
        return Err(Error::content(path, format!("this folder has no file that ends in one of: {endings}")));
    }
    if !others.is_empty() {
        tracing::warn!(
            "{}: left out as not data: {:.200} ({} in all)",
            path.display(),
            others.join(", "),
            others.len()
        );
    }
    Ok(files)
}

pub(super) fn open(path: Arc<Path>, options: &ReadOptions) -> Result<Box<dyn Format>, Error> {
    let (mut file, mut magic) = (File::open(&path).doing("open", &path)?, Vec::new());
    file.by_ref().take(4).read_to_end(&mut magic).doing("read", &path)?;
    let (ending, refuse) = (ending(&path), |problem: &str| Err(Error::content(&path, problem)));
    let opened = if magic == b"PAR1" && !PLAIN.contains(&&*ending) {
        parquet::open(Arc::clone(&path), file)
    } else {
        let whole = Cursor::new(magic.clone()).chain(file);
        let bytes: Box<dyn Read> = match magic[..] {
            [b'P', b'K', 3, 4] | [0xd0, 0xcf, 0x11, 0xe0] => {
                return refuse("it is a workbook or an archive, and not plain text; save it as CSV, or unpack it");
            }
            _ if ending == "parquet" => return refuse("it does not start as a Parquet file does"),
            [0x1f, 0x8b, ..] => Box::new(flate2::read::MultiGzDecoder::new(whole)),
            [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
                let mut decoder = zstd::Decoder::new(whole).doing("unpack", &path)?;
                // Large corpora are often packed with `--long=31`.
                decoder.window_log_max(31).doing("unpack", &path)?;
                Box::new(decoder)
            }
            _ => Box::new(whole),
        };
        open_text(Arc::clone(&path), &ending, Decoded::new(bytes), options)
    };
    opened.map_err(|fault| match fault {
        Fault::Row(place, problem) => place.error(&problem),
        Fault::File(problem) => Error::content(&path, problem),
    })
}

fn open_text(path: Arc<Path>, ending: &str, mut text: Text, options: &ReadOptions) -> Result<Box<dyn Format>, Fault> {
    let start = text.fill_buf()?.trim_ascii_start();
    let looks_like_json = start.starts_with(b"[") || start.starts_with(b"{");
    // Through a pipe there is no ending to go by.
    let is_json_line = || start.split(|&byte| byte == b'\n').next().is_some_and(json::is_object);
    match (ending, options.plain) {
        ("json" | "jsonl" | "ndjson", _) => json::open(path, text, ending == "json"),
        ("csv", _) => table::open(path, text, b",;\t|", &options.wanted),
        ("tsv" | "tab", _) => table::open(path, text, b"\t", &options.wanted),
        (_, PlainText::Structured) if looks_like_json => json::open(path, text, true),
        (_, PlainText::Structured) => table::open(path, text, b"\t,;|", &options.wanted),
        ("", _) if is_json_line() => json::open(path, text, false),
        (_, PlainText::Lines) => Ok(Box::new(Lines { path, text, line: 0 })),
        (_, PlainText::Document) => Ok(Box::new(Document(Some((path, text))))),
    }
}

pub(super) fn too_large(line: u64, limit: usize) -> Fault {
    Fault::File(format!("the row at line {line} is over the limit of {}", bytes_text(limit as u64)))
}

pub(super) struct Lines {
    pub path: Arc<Path>,
    pub text: Text,
    pub line: u64,
}

impl Lines {
    /// The next that is not blank.
    pub(super) fn next_line(&mut self) -> Result<Option<(Place, String)>, Fault> {
        loop {
            let mut bytes = Vec::new();
            self.line += 1;
            match self.text.by_ref().take(MAX_ROW_BYTES as u64 + 1).read_until(b'\n', &mut bytes)? {
                0 => return Ok(None),
                len if len > MAX_ROW_BYTES => return Err(too_large(self.line, MAX_ROW_BYTES)),
                _ => bytes.pop_if(|last| *last == b'\n'),
            };
            let place = Place::line(&self.path, self.line);
            match String::from_utf8(bytes) {
                Ok(line) if line.trim().is_empty() => {}
                // Files that were joined keep their byte-order marks.
                Ok(line) => return Ok(Some((place, line.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(line)))),
                Err(_) => return Err(Fault::Row(place, UNDECODABLE.into())),
            }
        }
    }
}

impl Format for Lines {
    fn next_row(&mut self) -> Result<Option<Row>, Fault> {
        self.next_line()?.map(|(place, line)| Row::from_json(place, line.into())).transpose()
    }
}

struct Document(Option<(Arc<Path>, Text)>);

impl Format for Document {
    fn next_row(&mut self) -> Result<Option<Row>, Fault> {
        let (Some((path, text)), mut bytes) = (self.0.take(), Vec::new()) else { return Ok(None) };
        if text.take(MAX_DOCUMENT_BYTES as u64 + 1).read_to_end(&mut bytes)? > MAX_DOCUMENT_BYTES {
            return Err(too_large(1, MAX_DOCUMENT_BYTES));
        }
        let text = Some(whole_text(bytes).map_err(Fault::File)?).filter(|text| !text.trim().is_empty());
        text.map(|text| Row::from_json(Place::line(&path, 1), text.into())).transpose()
    }
}
