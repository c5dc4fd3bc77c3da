//! The whole job: check, calibrate, quantize, measure, publish.

use std::path::Path;
use std::time::Instant;

use hone_graph::{Format, Graph, Shape, WeightInfo};
use hone_io::{IoContext, Sha256, WorkFolder, bytes_text, is_same_file, machine};
use hone_kernels::Grid;
use hone_models::gguf::{self, Metadata};
use hone_models::{Checkpoint, stays_float};
use hone_report::{FileRecord, Provenance, Report};
use serde_json::json;

use crate::blocks::Quantizer;
use crate::calibration::Calibration;
use crate::encode::with_target_formats;
use crate::text::GivenTexts;
use crate::{Error, Method, Resources, Result, Settings, report};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// Room for the reports, the saved text and the file system's own needs.
const SPARE_DISK_BYTES: u64 = 2_000_000;

/// Read at once while checking a tensor.
const CHECKED_VALUES: usize = 1 << 22;

pub struct Outcome {
    pub report: Report,
    /// Whether the output was already there, made from the same inputs and settings, so that nothing was done.
    pub was_up_to_date: bool,
}

/// What is known before the long work starts.
struct Job<'a> {
    source: &'a Checkpoint,
    /// The same with any adapter still apart, which is what the result is measured against.
    original: &'a Checkpoint,
    settings: &'a Settings,
    resources: Resources<'a>,
    target: Graph,
    metadata: Metadata,
    tensors: Vec<WeightInfo>,
    inputs: Vec<FileRecord>,
    started: Instant,
}

/// Writes `settings.output` and its reports. They appear only once the file has been reloaded and measured.
pub fn optimize(original: &Checkpoint, settings: &Settings, resources: Resources<'_>) -> Result<Outcome> {
    let started = Instant::now();
    original.require_decoder("optimizing")?;
    // BF16 has too few bits for a small change.
    let source = &original.merged(|format| if format == Format::F32 { format } else { Format::F16 })?;
    check_output(source, settings)?;
    let given = GivenTexts::read(source, settings)?;
    let target = with_target_formats(&source.graph, settings.grid);
    check_shrinks(source, &target, settings.grid)?;
    let mut metadata = source.gguf_metadata()?;
    gguf::set_file_type(&mut metadata, settings.grid.format());
    let mut tensors = source.tensor_list()?;
    tensors.splice(tensors.len() - target.weights.len().., target.weights.iter().cloned());
    let inputs = [check_and_hash(source, resources)?, given.files.clone()].concat();
    let job = Job { source, original, settings, resources, target, metadata, tensors, inputs, started };
    if let Some(report) = job.finished_report() {
        return Ok(Outcome { report, was_up_to_date: true });
    }

    let states = Calibration::state_bytes(&source.graph, settings.method, given.calibration_tokens(settings));
    job.check_memory(given.is_complete(), states)?;
    // For a while the disk has the old hidden states beside the new, and later the pieces beside the file.
    let file_bytes = gguf::file_bytes(&job.metadata, &job.tensors);
    let needed = file_bytes + file_bytes.max(2 * states) + SPARE_DISK_BYTES;
    let identity = json!([VERSION, job.inputs, job.recorded_settings(), settings.seed]).to_string();
    let work = WorkFolder::open(&settings.output, &Sha256::of(identity.as_bytes()))?;
    if work.replaced_other_job() {
        tracing::warn!("starting again: the unfinished work in {} had other inputs or settings", work.path().display());
    }
    let space = machine::require_disk_space(folder_of(&settings.output), needed.saturating_sub(work.saved_bytes()));
    match space.map_err(Error::from).and_then(|()| job.run(given, &work)) {
        Ok(report) => {
            work.discard();
            Ok(Outcome { report, was_up_to_date: false })
        }
        // Running again would only fail again.
        Err(error @ Error::Engine(hone_engine::Error::NotFinite)) => {
            work.discard();
            Err(error)
        }
        Err(error) if work.saved_bytes() == 0 => Err(error),
        Err(error) => Err(Error::Interrupted { source: Box::new(error), work: work.path().to_owned() }),
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn check_output(source: &Checkpoint, settings: &Settings) -> Result<()> {
    let refuse = |path: &Path, problem: &str| Err(hone_io::Error::content(path, problem).into());
    if !folder_of(&settings.output).is_dir() {
        return refuse(folder_of(&settings.output), "the output's folder does not exist");
    }
    for path in std::iter::once(&settings.output).chain(&Report::paths(&settings.output)) {
        let mut inputs = source.files.iter().chain(&settings.calibration).chain(&settings.held_out);
        if inputs.any(|input| is_same_file(input, path)) {
            return refuse(path, "this is an input, and is never overwritten; choose another output");
        }
        if (path.exists() && !path.is_file()) || path.to_string_lossy().ends_with(std::path::is_separator) {
            return refuse(path, "the output must be an ordinary file, such as model.gguf");
        }
    }
    let is_named_gguf = settings.output.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"));
    let has_contents = settings.output.metadata().is_ok_and(|metadata| metadata.len() > 0);
    if has_contents && !is_named_gguf && Report::read_beside(&settings.output).is_err() {
        return refuse(&settings.output, "this file is not a model, and is not overwritten; choose another output");
    }
    Ok(())
}

fn check_shrinks(source: &Checkpoint, target: &Graph, grid: Grid) -> Result<()> {
    let (before, after) = (source.graph.weight_bytes(), target.weight_bytes());
    if after < before {
        return Ok(());
    }
    Err(Error::Refused(format!(
        "{} would not shrink: its weights take {}, and {} as {}; start from the unquantized model",
        source.name,
        bytes_text(before),
        bytes_text(after),
        grid.format()
    )))
}

/// Reads every weight once, so that a damaged one stops the job now and not minutes in.
fn check_and_hash(source: &Checkpoint, resources: Resources<'_>) -> Result<Vec<FileRecord>> {
    let (progress, weights) = (resources.progress, &source.graph.weights);
    progress.begin("Checking the model", 2 * source.graph.weight_bytes());
    for weight in weights {
        let (rows, at_once) = (weight.shape.rows(), (CHECKED_VALUES / weight.shape.columns()).max(1));
        for first in (0..rows).step_by(at_once) {
            progress.advance(source.tensors.read_rows(&weight.name, first..rows.min(first + at_once))?.len() as u64);
        }
    }
    let records = source.files.iter().map(|file| FileRecord::of(file).inspect(|record| progress.advance(record.bytes)));
    let records = records.collect::<Result<_, _>>()?;
    progress.end();
    Ok(records)
}

impl Job<'_> {
    fn recorded_settings(&self) -> serde_json::Map<String, serde_json::Value> {
        let Settings { grid, method, calibration, calibration_tokens, held_out, .. } = self.settings;
        let settings = [
            ("type", json!(grid.format().name().to_lowercase())),
            ("method", json!(method.name())),
            ("calibration", json!(calibration.as_deref().map(FileRecord::name_of))),
            ("calibration_tokens", json!((*method != Method::Rtn).then_some(calibration_tokens))),
            ("held_out", json!(held_out.as_deref().map(FileRecord::name_of))),
        ];
        settings.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
    }

    /// The report of an earlier run of this very job, if its output is still intact.
    fn finished_report(&self) -> Option<Report> {
        let output = &self.settings.output;
        Report::read_beside(output).ok().filter(|Report { provenance: old, .. }| {
            (&old.hone_version[..], &old.inputs, old.seed) == (VERSION, &self.inputs, self.settings.seed)
                && old.settings == self.recorded_settings()
                && Report::paths(output).iter().all(|path| path.exists())
                && FileRecord::of(output).is_ok_and(|record| record == old.output)
        })
    }

    /// The largest of the phases: writing text, one block with its Hessians, and running the result.
    fn check_memory(&self, has_texts: bool, states: u64) -> Result<()> {
        let graph = &self.source.graph;
        let stage_bytes =
            graph.stages().into_iter().map(|stage| graph.stage(stage).resident_bytes()).max().unwrap_or(0);
        // An expert's last matrix has a Hessian of its own, and two more are being worked on.
        let hessians_of = |weight: &WeightInfo| match weight.shape {
            Shape::Stack { count, columns, .. } if weight.name.contains("down") => (count + 2) * columns * columns,
            Shape::Matrix { columns, .. } | Shape::Stack { columns, .. } => 3 * columns * columns,
            _ => 0,
        };
        let most = graph.weights.iter().map(hessians_of).max().unwrap_or(0);
        let hessians = if self.settings.method == Method::Rtn { 0 } else { 4 * most as u64 };
        let calibrating = 2 * stage_bytes + states + hessians;
        let writing = if has_texts { 0 } else { with_target_formats(graph, Grid::Q8_0).resident_bytes() };
        let needed = calibrating.max(writing).max(self.target.weight_bytes());
        let remedy = "give a --calibration file, lower --calibration-tokens, or use a smaller model";
        Ok(machine::require_memory("optimizing this model", needed, remedy)?)
    }

    fn run(&self, given: GivenTexts, work: &WorkFolder) -> Result<Report> {
        let Self { source, settings, resources, .. } = *self;
        let mut notes = [self.input_notes(), given.notes.clone(), source.llama_cpp_caveats()?].concat();
        notes.iter().for_each(|note| tracing::warn!("{note}"));
        let texts = given.complete(source, settings, work, resources)?;
        let quantizer = Quantizer { source, target: &self.target, method: settings.method, work, resources };

        notes.extend(quantizer.run(&texts.calibration.windows)?);

        let draft = work.path().join("draft.gguf");
        quantizer.write(&draft, &self.metadata, &self.tensors)?;
        let measured = report::measure(self.original, &Checkpoint::open_path(&draft)?, &texts, settings, resources)?;
        let provenance = Provenance {
            hone_version: VERSION.into(),
            created: hone_report::now(),
            machine: format!("{}, {}", machine::cpu_name(), resources.device.describe()),
            parent_model: source.name.clone(),
            parent_revision: source.revision.clone(),
            seed: settings.seed,
            settings: self.recorded_settings(),
            inputs: self.inputs.clone(),
            output: FileRecord { name: FileRecord::name_of(&settings.output), ..FileRecord::of(&draft)? },
            seconds: self.started.elapsed().as_secs_f64().round(),
        };
        let report = measured.into_report(source, settings, &texts, notes, provenance);
        // Everything is written before anything is moved, so a full disk cannot leave a model without its report.
        report.write_beside(&draft)?;
        let reports = Report::paths(&draft).into_iter().zip(Report::paths(&settings.output));
        for (from, to) in [(draft, settings.output.clone())].into_iter().chain(reports) {
            std::fs::rename(from, &to).doing("write", &to)?;
        }
        Ok(report)
    }

    fn input_notes(&self) -> Vec<String> {
        let is_float_matrix = |w: &&WeightInfo| w.format.is_float() && !stays_float(w);
        let kept: Vec<_> = self.target.weights.iter().filter(is_float_matrix).collect();
        let unfit = kept.first().map(|first| {
            let count = kept.len();
            format!(
                "{count} matrices, such as {}, were not quantized: their rows are not a multiple of 32 long.",
                first.name
            )
        });
        let requantized =
            self.original.graph.weights.iter().any(|weight| !weight.format.is_float()).then(|| {
                "The source was already quantized. The loss shown comes on top of what it had lost.".to_owned()
            });
        unfit.into_iter().chain(requantized).collect()
    }
}
