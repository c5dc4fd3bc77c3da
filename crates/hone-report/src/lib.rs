//! The report that every command which changes a model ends with: as JSON, as a page, and as terminal text.

mod html;
mod output;
mod page;
mod plot;
mod sheet;
mod text;

use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

pub use output::Output;
pub use page::{Page, STYLE};
pub use plot::{Plot, Range, Series};
pub use sheet::Sheet;
pub use text::{number, preview, table};

/// Raised when a field changes its meaning or goes; new fields do not raise it.
pub const FORMAT_VERSION: u32 = 1;
pub const HONE_VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub format_version: u32,
    pub command: String,
    pub title: String,
    pub metrics: IndexMap<String, Metric>,
    pub plots: Vec<Plot>,
    /// How the figures were measured, in sentences.
    pub method: Vec<String>,
    /// Whatever did not go as asked, or limits what the figures mean.
    pub notes: Vec<String>,
    pub provenance: Provenance,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Metric {
    pub label: String,
    pub unit: Unit,
    /// `None` where it could not be measured.
    #[serde(serialize_with = "whole_as_integer")]
    pub before: Option<f64>,
    #[serde(serialize_with = "whole_as_integer")]
    pub after: f64,
    /// Of `after`.
    pub standard_error: Option<f64>,
}

pub fn metric(label: &str, unit: Unit, before: Option<f64>, after: f64) -> Metric {
    Metric { label: label.into(), unit, before, after, standard_error: None }
}

/// So that a count, such as bytes, can be read into an integer.
fn whole_as_integer<S: serde::Serializer>(value: &(impl Into<Option<f64>> + Copy), out: S) -> Result<S::Ok, S::Error> {
    match (*value).into() {
        Some(value) if value as i64 as f64 == value => out.serialize_i64(value as i64),
        other => other.serialize(out),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    Number,
    Nats,
    /// From 0 to 1, shown as a percentage.
    Share,
    Bytes,
    TokensPerSecond,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Provenance {
    pub hone_version: String,
    pub created: String,
    pub machine: String,
    pub parent_model: String,
    pub parent_revision: Option<String>,
    pub seed: u64,
    pub settings: serde_json::Map<String, serde_json::Value>,
    pub inputs: Vec<FileRecord>,
    pub output: FileRecord,
    pub seconds: f64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileRecord {
    /// The file's name alone: reports get shared, and paths are private.
    pub name: String,
    pub bytes: u64,
    pub sha256: String,
}

impl FileRecord {
    pub fn of(path: &Path) -> Result<Self, hone_io::Error> {
        let bytes = hone_io::IoContext::doing(path.metadata(), "read", path)?.len();
        Ok(Self { name: Self::name_of(path), bytes, sha256: hone_io::sha256_file(path)? })
    }

    pub fn name_of(path: &Path) -> String {
        path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }
}

/// The present time, as RFC 3339 to the second.
pub fn now() -> String {
    format!("{:.0}", jiff::Timestamp::now())
}

impl Report {
    /// Where the JSON and the page of an output file go.
    pub fn paths(output: &Path) -> [PathBuf; 2] {
        [".report.json", ".report.html"].map(|suffix| hone_io::with_suffix(output, suffix))
    }

    pub fn write_beside(&self, output: &Path) -> Result<(), hone_io::Error> {
        let [json, html] = Self::paths(output);
        hone_io::write_atomically(&json, (self.to_json() + "\n").as_bytes())?;
        hone_io::write_atomically(&html, self.to_html().as_bytes())
    }

    pub fn read_beside(output: &Path) -> Result<Self, hone_io::Error> {
        Self::read(&Self::paths(output)[0])
    }

    pub fn read(path: &Path) -> Result<Self, hone_io::Error> {
        let report: Self = hone_io::read_json(path, 64_000_000)?;
        if report.format_version > FORMAT_VERSION {
            return Err(hone_io::Error::content(path, "this report was written by a newer hone"));
        }
        Ok(report)
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("a report is plain data")
    }
}
