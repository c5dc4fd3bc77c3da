//! Users' files as documents: texts under their headings and on their pages.

mod docx;
mod html;
mod isolated;
mod markdown;
mod outline;
mod pdf;
mod table;

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

pub use self::isolated::{Isolated, serve_parent};
use self::outline::Outline;

/// Of a file that is not a table, and of what a DOCX file unpacks to.
const MAX_FILE_BYTES: u64 = 256_000_000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Document {
    pub id: Option<String>,
    /// Its number in a table, from 1.
    pub row: Option<u64>,
    pub labels: Vec<String>,
    pub fields: BTreeMap<String, String>,
    pub sections: Vec<Section>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Section {
    pub heading: Option<String>,
    pub page: Option<u32>,
    pub text: String,
}

/// How the rows of a table are read.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Columns {
    pub text: Option<String>,
    pub id: Option<String>,
    pub title: Option<String>,
    pub labels: Option<String>,
    pub skips_bad_rows: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Markdown,
    Html,
    Pdf,
    Docx,
    Text,
    Table,
}

impl Kind {
    pub(crate) fn of(path: &Path) -> Option<Self> {
        Some(match &path.extension()?.to_string_lossy().to_lowercase()[..] {
            "md" | "markdown" | "mdx" => Self::Markdown,
            "html" | "htm" | "xhtml" => Self::Html,
            "pdf" => Self::Pdf,
            "docx" => Self::Docx,
            "txt" | "text" | "rst" | "adoc" => Self::Text,
            _ => return hone_io::rows::is_structured(path).then_some(Self::Table),
        })
    }
}

/// Takes a document, and says whether to go on.
pub type Taker<'a> = &'a mut dyn FnMut(Document) -> bool;

pub trait Parser {
    /// Gives what a reader should know, such as rows that were skipped. An error says what is wrong with the file.
    fn read(&mut self, path: &Path, columns: &Columns, take: Taker<'_>) -> Result<Option<String>, String>;
}

/// Parses in this process, which a damaged file may then crash or hang.
pub struct InProcess;

/// Without the file's name, which the caller adds.
fn problem_in(error: hone_io::Error) -> String {
    match error {
        hone_io::Error::BadRow { problem, .. } => format!("{problem} (--skip-bad-rows leaves such rows out)"),
        hone_io::Error::Content { problem, .. } => problem,
        hone_io::Error::Io { source, .. } => source.to_string(),
        other => other.to_string(),
    }
}

fn read_bytes(path: &Path) -> Result<Vec<u8>, String> {
    match path.metadata().map_err(|error| error.to_string())?.len() {
        0..=MAX_FILE_BYTES => std::fs::read(path).map_err(|error| error.to_string()),
        _ => Err(format!("it is over the limit of {}", hone_io::bytes_text(MAX_FILE_BYTES))),
    }
}

impl Parser for InProcess {
    fn read(&mut self, path: &Path, columns: &Columns, take: Taker<'_>) -> Result<Option<String>, String> {
        let (text, mut outline, mut note) =
            (|| hone_io::read_text(path, MAX_FILE_BYTES).map_err(problem_in), Outline::default(), None);
        match Kind::of(path).unwrap_or(Kind::Text) {
            Kind::Table => return table::read(path, columns, take).map_err(problem_in),
            Kind::Markdown => markdown::read(&text()?, &mut outline),
            Kind::Html => html::read(&text()?, &mut outline),
            Kind::Pdf => note = pdf::read(&read_bytes(path)?, &mut outline)?,
            Kind::Docx => docx::read(&read_bytes(path)?, &mut outline)?,
            Kind::Text => outline.verbatim(&text()?),
        }
        take(Document { sections: outline.finish(), ..Document::default() });
        Ok(note)
    }
}
