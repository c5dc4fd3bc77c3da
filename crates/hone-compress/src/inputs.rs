//! What every job does with its source before the long work.

use std::path::Path;
use std::time::Instant;

use hone_graph::Format;
use hone_io::{WorkFolder, machine};
use hone_models::{Checkpoint, with_one_format};
use hone_report::{FileRecord, HONE_VERSION, Provenance};
use serde_json::{Value, json};

use crate::calibration::Calibration;
use crate::text::GivenTexts;
use crate::{Error, Method, Resources, Result};

/// Read at once while checking a tensor.
const CHECKED_VALUES: usize = 1 << 22;

/// With any adapter folded in. BF16 has too few bits for a small change.
pub(crate) fn merged(original: &Checkpoint) -> Result<Checkpoint> {
    Ok(original.merged(|format| if format == Format::F32 { format } else { Format::F16 })?)
}

/// All that a job's result depends on.
pub(crate) struct Record {
    inputs: Vec<FileRecord>,
    settings: serde_json::Map<String, Value>,
    seed: u64,
    started: Instant,
}

impl Record {
    /// Reads every weight once, so that a damaged one stops the job now and not minutes in. `settings` are objects.
    pub(crate) fn of(
        source: &Checkpoint,
        others: Vec<FileRecord>,
        settings: &[Value],
        seed: u64,
        resources: Resources<'_>,
    ) -> Result<Self> {
        let (progress, started) = (resources.progress, Instant::now());
        progress.begin("Checking the model", 2 * source.graph.weight_bytes());
        for weight in &source.graph.weights {
            let (rows, at_once) = (weight.shape.rows(), (CHECKED_VALUES / weight.shape.columns()).max(1));
            for first in (0..rows).step_by(at_once) {
                progress
                    .advance(source.tensors.read_rows(&weight.name, first..rows.min(first + at_once))?.len() as u64);
            }
        }
        let records =
            source.files.iter().map(|file| FileRecord::of(file).inspect(|record| progress.advance(record.bytes)));
        let inputs = records.chain(others.into_iter().map(Ok)).collect::<Result<_, _>>()?;
        progress.end();
        let settings = settings.iter().filter_map(Value::as_object).flat_map(Clone::clone).collect();
        Ok(Self { inputs, settings, seed, started })
    }

    pub(crate) fn identity(&self) -> String {
        json!([HONE_VERSION, self.inputs, self.settings, self.seed]).to_string()
    }

    /// Whether an earlier result is of this very job.
    pub(crate) fn made(&self, old: &Provenance) -> bool {
        (&old.hone_version[..], &old.inputs, old.seed) == (HONE_VERSION, &self.inputs, self.seed)
            && self.settings.iter().all(|(key, value)| old.settings.get(key) == Some(value))
    }

    pub(crate) fn provenance(&self, source: &Checkpoint, output: FileRecord, resources: Resources<'_>) -> Provenance {
        let usual = hone_train::provenance(source, resources, self.started, self.inputs.clone(), output);
        Provenance { seed: self.seed, settings: self.settings.clone(), ..usual }
    }
}

/// For the largest of the phases: writing text, one block with its Hessians, and whatever else takes `more`.
pub(crate) fn check_memory(source: &Checkpoint, given: &GivenTexts, method: Method, more: u64) -> Result<()> {
    let graph = &source.graph;
    let calibrating =
        Calibration::block_bytes(graph, method) + Calibration::state_bytes(graph, method, given.calibration_tokens());
    let writing = if given.is_complete() { 0 } else { with_one_format(graph, Format::Q8_0).resident_bytes() };
    let remedy = "give a --calibration file, lower --calibration-tokens or --effort, or use a smaller model";
    Ok(machine::require_memory("this job", calibrating.max(writing).max(more), remedy)?)
}

/// Removes the work of a job that has ended, and says of any other where it is kept.
pub(crate) fn conclude<T>(result: Result<T>, work: WorkFolder) -> Result<T> {
    match result {
        // Running again would only fail again.
        Ok(_) | Err(Error::Engine(hone_engine::Error::NotFinite) | Error::Unmet(_) | Error::Usage(_)) => {
            work.discard();
            result
        }
        Err(error) if work.saved_bytes() == 0 => Err(error),
        Err(error) => Err(Error::Interrupted { source: Box::new(error), work: work.path().to_owned() }),
    }
}

pub(crate) fn paths_of<'a>(source: &'a Checkpoint, more: impl Iterator<Item = &'a Path>) -> Vec<&'a Path> {
    source.files.iter().map(|file| file.as_path()).chain(more).collect()
}
