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
pub(super) const PLAIN: [&str; 6] = ["txt", "text", "md", "markdown", "rst", "raw"];
/// What a data set's folder holds beside its data.
const NOT_DATA: [&str; 6] = ["readme", "license", "licence", "notice", "dataset_info", "dataset_infos"];

pub(super) type Text = Decoded<Box<dyn Read>>;

/// In lower case, and under any ending for compression.
pub(super) fn ending(path: &Path) -> String {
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

/// If `is_lenient`, a row that is too large or leaves a quote open is a bad one, and reading goes on after it.
pub(super) fn open(
    path: Arc<Path>,
    mut file: File,
    options: &ReadOptions,
    is_lenient: bool,
) -> Result<Box<dyn Format>, Error> {
    let mut magic = Vec::new();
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
        open_text(Arc::clone(&path), &ending, Decoded::new(bytes).lenient(is_lenient), options)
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
        (_, PlainText::Lines) => Ok(Box::new(Lines::of(path, text))),
        (_, PlainText::Document) => Ok(Box::new(Document(Some((path, text))))),
    }
}

pub(super) fn too_large(line: u64, limit: usize) -> Fault {
    Fault::File(format!("the row at line {line} is over the limit of {}", bytes_text(limit as u64)))
}

/// The fault of a row that was passed over, and the start of its text.
pub(super) fn passed_over(place: Place, bytes: &[u8]) -> (Fault, String) {
    let problem = format!("{TOO_LARGE} {}", bytes_text(MAX_ROW_BYTES as u64));
    (Fault::Row(place, problem), String::from_utf8_lossy(&bytes[..1000]).into_owned())
}

pub(super) const TOO_LARGE: &str = "is over the limit of";

pub(super) struct Lines {
    path: Arc<Path>,
    text: Text,
    line: u64,
    spoilt: Option<String>,
}

impl Lines {
    pub(super) fn of(path: Arc<Path>, text: Text) -> Self {
        Self { path, text, line: 0, spoilt: None }
    }

    /// The next that is not blank.
    pub(super) fn next_line(&mut self) -> Result<Option<(Place, String)>, Fault> {
        loop {
            let mut bytes = Vec::new();
            self.line += 1;
            match self.text.by_ref().take(MAX_ROW_BYTES as u64 + 1).read_until(b'\n', &mut bytes)? {
                0 => return Ok(None),
                len if len > MAX_ROW_BYTES && !self.text.is_lenient() => {
                    return Err(too_large(self.line, MAX_ROW_BYTES));
                }
                len if len > MAX_ROW_BYTES => {
                    if !bytes.ends_with(b"\n") {
                        self.text.skip_until(b'\n')?;
                    }
                    let (fault, start) = passed_over(Place::line(&self.path, self.line), &bytes);
                    self.spoilt = Some(start);
                    return Err(fault);
                }
                _ => bytes.pop_if(|last| *last == b'\n'),
            };
            let place = Place::line(&self.path, self.line);
            match String::from_utf8(bytes) {
                Ok(line) if line.trim().is_empty() => {}
                // Files that were joined keep their byte-order marks.
                Ok(line) => return Ok(Some((place, line.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(line)))),
                Err(error) => {
                    self.spoilt = Some(String::from_utf8_lossy(error.as_bytes()).into_owned());
                    return Err(Fault::Row(place, UNDECODABLE.into()));
                }
            }
        }
    }
}

impl Format for Lines {
    fn next_row(&mut self) -> Result<Option<Row>, Fault> {
        self.next_line()?.map(|(place, line)| Row::from_json(place, line.into())).transpose()
    }

    fn take_spoilt(&mut self) -> Option<String> {
        self.spoilt.take()
    }
}

struct Document(Option<(Arc<Path>, Text)>);

impl Format for Document {
    fn next_row(&mut self) -> Result<Option<Row>, Fault> {
        let (Some((path, text)), mut bytes) = (self.0.take(), Vec::new()) else { return Ok(None) };
        let is_lenient = text.is_lenient();
        if text.take(MAX_DOCUMENT_BYTES as u64 + 1).read_to_end(&mut bytes)? > MAX_DOCUMENT_BYTES {
            return Err(too_large(1, MAX_DOCUMENT_BYTES));
        }
        let fault = |problem| match is_lenient {
            true => Fault::Row(Place::line(&path, 1), format!("starts a text whose {problem}")),
            false => Fault::File(problem),
        };
        let text = Some(whole_text(bytes).map_err(fault)?).filter(|text| !text.trim().is_empty());
        text.map(|text| Row::from_json(Place::line(&path, 1), text.into())).transpose()
    }
}
