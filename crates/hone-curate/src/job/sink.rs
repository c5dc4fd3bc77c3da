//! Where rows go: kept ones to the output, and dropped ones to a side file.

use std::path::{Path, PathBuf};

use hone_io::rows::FileKind;
use hone_io::{AtomicFile, IoContext, with_suffix};
use hone_report::{FileRecord, Output, Report, Unit};
use serde_json::{Value, json};

use super::{Findings, Input, Job, Spool, Stored, Tally, counted, share_text};
use crate::{Error, Result};

const SIDE_FILE_VERSION: u32 = 1;
/// Beyond these, bad rows are named only in the side file.
const MOST_NAMED: usize = 5;

#[derive(Clone, Debug, Default)]
pub struct Destination {
    pub path: PathBuf,
    pub overwrites: bool,
    /// Whether a table's cells are written as they are, even those that a spreadsheet would work out.
    pub has_raw_cells: bool,
}

impl Destination {
    pub fn side_file(&self) -> PathBuf {
        with_suffix(&self.path, ".dropped.jsonl")
    }

    /// Of a file called `name`.
    pub(crate) fn kind(&self, name: &Path, input: &Input) -> Result<FileKind> {
        match FileKind::of(name).map_err(Error::Usage)? {
            kind if self.has_raw_cells && !kind.is_table() => {
                Err(Error::Usage("--raw-cells does nothing unless the output is CSV or TSV".into()))
            }
            kind if kind.is_text() && !input.is_plain_text() => Err(Error::Usage(format!(
                "{} would hold only texts, and these rows have fields; use .jsonl",
                name.display()
            ))),
            kind => Ok(kind),
        }
    }

    /// Checks that it is free as one file. What hone wrote there before is replaced without asking.
    pub(crate) fn claim(&self, input: &Input, others: &[&Path]) -> Result<(Output, FileKind)> {
        let inputs = Vec::from_iter(input.files().chain(others.iter().copied()));
        let (kind, bytes) = (self.kind(&self.path, input)?, self.path.metadata().map_or(0, |facts| facts.len()));
        if self.path.exists() && !self.path.is_file() && !self.path.is_dir() {
            return Err(Error::Usage(format!(
                "{} is not a plain file, and the output must be one",
                self.path.display()
            )));
        }
        let folder = self.path.parent().map(|own| Path::new(".").join(own)).and_then(|own| own.canonicalize().ok());
        let holds_it = |path: &&PathBuf| {
            path.canonicalize().is_ok_and(|path| folder.as_ref().is_some_and(|own| own.starts_with(path)))
        };
        if let Some(path) = input.source.paths.iter().find(holds_it) {
            return Err(Error::Usage(format!(
                "the output would be inside the input {}; write it elsewhere",
                path.display()
            )));
        }
        for beside in Report::paths(&self.path).iter().chain([&self.side_file()]) {
            Output::file(beside, &inputs, true)?;
        }
        let is_own =
            bytes == 0 || Report::read_beside(&self.path).is_ok_and(|report| report.provenance.output.bytes == bytes);
        Ok((Output::file(&self.path, &inputs, self.overwrites || is_own)?, kind))
    }

    /// Writes the draft, and the side file with the rows that were dropped or that meet an `objection`.
    pub(crate) fn write(
        &self,
        job: &Job<'_>,
        spool: &Spool<'_>,
        (output, kind): (&Output, FileKind),
        title: String,
        mut objection: impl FnMut(&Stored<'_>) -> Option<(&'static str, Value)>,
    ) -> Result<Findings> {
        let (draft, side) = (output.draft_in(&job.work), job.work.path().join("dropped"));
        let (mut sink, mut dropped) = (Sink::create(&draft, kind)?, Dropped::create(&side)?);
        spool.each("Writing", |row| match row.reason.is_none().then(|| objection(&row)) {
            Some(None) => sink.write(row.json),
            objection => dropped.write(spool, &row, objection.flatten()),
        })?;
        let (kept, guarded) = (sink.rows, sink.finish(self, job)?);
        let mut findings = job.findings(title);
        findings.report.provenance.output = output.weights_in(&draft)?;
        findings.metric("rows", "Rows", Unit::Number, Some(spool.rows as f64), kept as f64);
        dropped.finish(&mut findings, spool.rows, &self.side_file())?;
        findings.note_guarded(guarded);
        std::fs::rename(&side, self.side_file()).doing("write", &self.side_file())?;
        Ok(findings)
    }
}

pub(crate) struct Sink {
    file: AtomicFile,
    path: PathBuf,
    kind: FileKind,
    pub rows: u64,
}

impl Sink {
    pub(crate) fn create(path: &Path, kind: FileKind) -> Result<Self> {
        Ok(Self { file: AtomicFile::create(path)?, path: path.into(), kind, rows: 0 })
    }

    pub(crate) fn write(&mut self, json: &str) -> Result<()> {
        self.rows += 1;
        self.file.write(json.as_bytes())?;
        Ok(self.file.write(b"\n")?)
    }

    /// Gives how many cells were guarded against a spreadsheet.
    pub(crate) fn finish(self, destination: &Destination, job: &Job<'_>) -> Result<u64> {
        self.file.commit()?;
        Ok(self.kind.convert(&self.path, &job.sources, !destination.has_raw_cells)?)
    }
}

pub(crate) struct Dropped {
    file: AtomicFile,
    reasons: Tally,
    bad: Vec<String>,
}

impl Dropped {
    pub(crate) fn create(path: &Path) -> Result<Self> {
        Ok(Self { file: AtomicFile::create(path)?, reasons: Tally::default(), bad: Vec::new() })
    }

    /// A row that was kept so far needs an `objection`: a reason, and an object with more about it.
    pub(crate) fn write(
        &mut self,
        spool: &Spool<'_>,
        row: &Stored<'_>,
        objection: Option<(&str, Value)>,
    ) -> Result<()> {
        let (reason, more) = objection.unwrap_or((row.reason.unwrap_or_default(), Value::Null));
        let mut head = json!({"format_version": SIDE_FILE_VERSION, "reason": reason, "source": spool.source_of(row), "number": row.number + 1});
        more.as_object().into_iter().flatten().for_each(|(key, value)| head[key] = value.clone());
        self.reasons.add(reason, 1);
        if ["malformed", "too_large"].contains(&reason) && self.bad.len() < MOST_NAMED {
            self.bad.push(spool.source_of(row));
            tracing::warn!("{} is {}, and is left out", spool.source_of(row), reason.replace('_', " "));
        }
        let (head, key) = (head.to_string(), if row.reason.is_none() { r#""row":"# } else { "" });
        Ok([&head[..head.len() - 1], ",", key, row.json, "}\n"]
            .iter()
            .try_for_each(|part| self.file.write(part.as_bytes()))?)
    }

    /// Tells what was dropped. The file will be called `name`.
    pub(crate) fn finish(self, findings: &mut Findings, rows: usize, name: &Path) -> Result<()> {
        let (rows, dropped, name) = (rows as u64, self.reasons.total(), FileRecord::name_of(name));
        self.file.commit()?;
        findings.facts(json!({"rows_in": rows, "rows_kept": rows - dropped, "rows_dropped": dropped, "reasons": self.reasons, "dropped_file": name}));
        let kept = rows - dropped;
        findings.sheet.sentence(format!(
            "{} in: {kept} kept ({}) and {dropped} dropped.",
            counted(rows, "row"),
            share_text(kept, rows)
        ));
        if dropped > 0 {
            findings.counts("Dropped as", self.reasons.largest_first(), rows);
            findings.sheet.sentence(format!("Each is in {name}, with its reason."));
        }
        if !self.bad.is_empty() {
            findings.note(format!("Some rows could not be used. The first: {}.", self.bad.join("; ")));
        }
        Ok(())
    }
}
