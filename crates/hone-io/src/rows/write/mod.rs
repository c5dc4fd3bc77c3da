//! Turns a file of JSON lines into the kind of file that a name asks for.

mod columns;
mod parquet;
mod stored;

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use indexmap::{IndexMap, IndexSet};
use serde_json::value::RawValue;

use super::files::{PLAIN, ending};
use crate::{Error, IoContext};

/// Rows whose fields all differ would otherwise make a table of their number squared.
const MAX_COLUMNS: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Shape {
    Lines,
    List,
    Table(u8),
    Parquet,
    Text,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Packing {
    None,
    Gzip,
    Zstd,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileKind {
    shape: Shape,
    packing: Packing,
}

fn each_line(path: &Path, mut take: impl FnMut(&str) -> io::Result<()>) -> io::Result<()> {
    BufReader::with_capacity(1 << 20, File::open(path)?).lines().try_for_each(|line| take(&line?))
}

fn too_wide() -> io::Error {
    io::Error::other(format!("the rows have over {MAX_COLUMNS} different fields; write them as .jsonl"))
}

fn spelt_fields(line: &str) -> io::Result<IndexMap<String, &RawValue>> {
    Ok(serde_json::from_str(line)?)
}

/// A list or an object stays JSON.
fn cell(raw: Option<&&RawValue>) -> String {
    match raw.map(|raw| raw.get()) {
        None | Some("null") => String::new(),
        Some(json) => serde_json::from_str(json).unwrap_or_else(|_| json.into()),
    }
}

/// Whether a spreadsheet would work it out.
fn is_formula(cell: &str) -> bool {
    let start = cell.trim_start();
    start.starts_with(['=', '+', '-', '@']) && start.len() > 1 && !start.parse().is_ok_and(f64::is_finite)
}

fn write_table(lines: &Path, out: &mut dyn Write, separator: u8, guards: bool) -> io::Result<u64> {
    let mut names = IndexSet::new();
    each_line(lines, |line| {
        names.extend(spelt_fields(line)?.into_keys());
        if names.len() > MAX_COLUMNS { Err(too_wide()) } else { Ok(()) }
    })?;
    let (mut table, mut guarded) = (csv::WriterBuilder::new().delimiter(separator).from_writer(out), 0);
    let mut guard = |cell: String| {
        let needs_it = guards && is_formula(&cell);
        guarded += u64::from(needs_it);
        if needs_it { format!("'{cell}") } else { cell }
    };
    if !names.is_empty() {
        table.write_record(names.iter().cloned().map(&mut guard))?;
    }
    each_line(lines, |line| {
        let fields = spelt_fields(line)?;
        Ok(table.write_record(names.iter().map(|name| guard(cell(fields.get(name)))))?)
    })?;
    table.flush().map(|()| guarded)
}

impl FileKind {
    /// A name without an ending gives JSON lines.
    pub fn of(name: &Path) -> Result<Self, String> {
        let packing = match &*name.extension().unwrap_or_default().to_string_lossy().to_lowercase() {
            "gz" => Packing::Gzip,
            "zst" | "zstd" => Packing::Zstd,
            _ => Packing::None,
        };
        let shape = match &*ending(name) {
            "jsonl" | "ndjson" | "" => Shape::Lines,
            "json" => Shape::List,
            "csv" => Shape::Table(b','),
            "tsv" | "tab" => Shape::Table(b'\t'),
            "parquet" if packing == Packing::None => Shape::Parquet,
            plain if PLAIN.contains(&plain) => Shape::Text,
            _ => {
                let known = "parquet, or in jsonl, json, csv, tsv or txt, which gz or zst may follow";
                return Err(format!("{} must end in {known}", name.display()));
            }
        };
        Ok(Self { shape, packing })
    }

    pub fn is_table(self) -> bool {
        matches!(self.shape, Shape::Table(_))
    }

    /// Whether only each row's `text` is written.
    pub fn is_text(self) -> bool {
        self.shape == Shape::Text
    }

    /// Replaces the JSON lines at `path` with a file of this kind. If it `guards`, a table's cells that a spreadsheet
    /// would take for formulas get an apostrophe in front; it gives how many did. Parquet takes its types from the
    /// first of the `sources` that is Parquet too.
    pub fn convert(self, path: &Path, sources: &[PathBuf], guards: bool) -> Result<u64, Error> {
        if (self.shape, self.packing) == (Shape::Lines, Packing::None) {
            return Ok(0);
        }
        let other = crate::with_suffix(path, ".converted");
        let written = File::create(&other).and_then(|file| {
            let mut out = BufWriter::new(&file);
            let guarded = match self.packing {
                _ if self.shape == Shape::Parquet => {
                    let schema = sources.iter().find_map(|source| super::parquet::schema_of(source));
                    parquet::write(path, schema, &mut out).map(|()| 0)
                }
                Packing::None => self.write_text(path, &mut out, guards),
                Packing::Gzip => {
                    let mut packer = flate2::write::GzEncoder::new(&mut out, flate2::Compression::default());
                    self.write_text(path, &mut packer, guards).and_then(|guarded| packer.finish().map(|_| guarded))
                }
                Packing::Zstd => {
                    let mut packer = zstd::Encoder::new(&mut out, 0)?;
                    self.write_text(path, &mut packer, guards).and_then(|guarded| packer.finish().map(|_| guarded))
                }
            }?;
            out.flush().and_then(|()| file.sync_all()).map(|()| guarded)
        });
        written.and_then(|guarded| std::fs::rename(&other, path).map(|()| guarded)).doing("write", path)
    }

    fn write_text(self, lines: &Path, out: &mut dyn Write, guards: bool) -> io::Result<u64> {
        match self.shape {
            Shape::Table(separator) => return write_table(lines, out, separator, guards),
            Shape::List => {
                let mut separator = "";
                out.write_all(b"[")?;
                each_line(lines, |line| write!(out, "{}\n{line}", std::mem::replace(&mut separator, ",")))?;
                out.write_all(b"\n]\n")?;
            }
            Shape::Text => each_line(lines, |line| {
                let text = cell(spelt_fields(line)?.get("text"));
                writeln!(out, "{}", text.strip_suffix('\n').unwrap_or(&text))
            })?,
            Shape::Lines | Shape::Parquet => drop(io::copy(&mut File::open(lines)?, out)?),
        }
        Ok(0)
    }
}
