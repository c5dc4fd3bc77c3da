//! The whole job: check, choose types, quantize, measure against the limits, publish.

mod attempt;
mod request;
mod story;

use std::path::{Path, PathBuf};

use hone_graph::Graph;
use hone_io::{IoContext, bytes_text, is_same_file};
use hone_models::gguf::{self, Metadata};
use hone_models::{Checkpoint, with_one_format};
use hone_report::{FileRecord, Report};
use hone_train::{Healing, Output};

pub use self::request::{Effort, Goal, Request, TaskGate};
use crate::blocks::tensor_list;
use crate::budget::{Figures, Planner, as_q4_k_m};
use crate::calibration::Calibration;
use crate::export::modelfile_path;
use crate::inputs::{self, Record};
use crate::survey::Survey;
use crate::text::GivenTexts;
use crate::{Error, Resources, Result};

/// Room for the reports, the saved text and the file system's own needs.
const SPARE_DISK_BYTES: u64 = 2_000_000;
/// The setting in a report that has each limit with what was found.
const CHECKS: &str = "limits";

pub struct Outcome {
    pub report: Report,
    /// The output that was asked for, unless this misses a limit and would have replaced a file that does not.
    pub path: PathBuf,
    /// Whether the output was already there, made from the same inputs and settings, so that nothing was done.
    pub was_up_to_date: bool,
}

impl Outcome {
    /// The limits and gates that the file misses, in words, if there are any.
    pub fn unmet(&self) -> Option<String> {
        unmet(&self.report)
    }
}

fn unmet(report: &Report) -> Option<String> {
    let settings = &report.provenance.settings;
    let missed = settings.get(CHECKS)?.as_array()?.iter().filter(|check| check["met"] == false);
    let missed: Vec<_> = missed
        .filter_map(|own| Some(format!("{} (found {})", own["limit"].as_str()?, own["found"].as_str()?)))
        .collect();
    let nearest = settings.get("nearest").and_then(|own| own.as_str());
    let nearest = nearest.map_or(String::new(), |options| format!("; the nearest that can be met is {options}"));
    (!missed.is_empty()).then(|| missed.join("; ") + &nearest)
}

fn aside(output: &Path) -> PathBuf {
    output.with_extension("unmet.gguf")
}

/// What is known before the long work starts.
struct Job<'a> {
    source: &'a Checkpoint,
    /// The same with any adapter still apart, which is what the result is measured against.
    original: &'a Checkpoint,
    request: &'a Request,
    resources: Resources<'a>,
    metadata: &'a Metadata,
    record: Record,
}

/// Writes `request.output` and its reports. They appear only once the file has been reloaded and measured. A file that
/// misses a limit is written too; see [`Outcome::unmet`].
pub fn optimize_for(original: &Checkpoint, request: &Request, resources: Resources<'_>) -> Result<Outcome> {
    original.require_decoder("optimizing")?;
    let (source, output, amounts) = (&inputs::merged(original)?, &request.output, request.amounts());
    let profile = request.budget().and_then(|budget| budget.profile.as_deref());
    let others: Vec<_> = request.task.iter().flat_map(|own| own.task.files()).chain(profile).collect();
    let paths = inputs::paths_of(source, request.text.paths().chain(others.iter().copied()));
    [output, &aside(output)].into_iter().try_for_each(|path| check_output(path, &paths))?;
    request.task.iter().try_for_each(|own| own.task.check_gates(source.codec.can_chat(), &own.gates))?;
    let given = GivenTexts::read(source, &request.text, amounts)?;
    let mut metadata = source.gguf_metadata()?;
    // Its place in the header counts toward the size.
    gguf::set_file_type(&mut metadata, hone_graph::Format::F32);
    let file_bytes = |graph: &Graph| Result::<_>::Ok(gguf::file_bytes(&metadata, &tensor_list(source, graph)?));
    let usual = match &request.goal {
        Goal::Type(format) => Some(check_shrinks(source, with_one_format(&source.graph, *format), format.name())?),
        Goal::Within(budget) if budget.has_limit() => None,
        Goal::Within(_) => Some(check_shrinks(source, as_q4_k_m(&source.graph), "Q4_K_M")?),
    };
    let usual_bytes = usual.as_ref().map(file_bytes).transpose()?;

    let records = others.into_iter().map(FileRecord::of).collect::<Result<Vec<_>, _>>()?;
    let records =
        [given.files.clone(), request.task.iter().map(|own| own.task.record.clone()).collect(), records].concat();
    let record = Record::of(source, records, &request.recorded(), request.text.seed, resources)?;
    for path in [output.clone(), aside(output)] {
        if let Some(report) = finished_report(&path, &record) {
            return Ok(Outcome { report, path, was_up_to_date: true });
        }
    }
    let limits =
        request.budget().map(|budget| (budget, Figures { size: budget.max_size.or(usual_bytes), ..budget.limits() }));
    let planner =
        limits.map(|(budget, limits)| Planner::new(source, &metadata, budget, limits, resources)).transpose()?;
    let finest = file_bytes(&with_one_format(&source.graph, hone_graph::Format::Q8_0))?;
    let bytes =
        usual_bytes.or(request.budget().and_then(|own| own.max_size)).map_or(finest, |bytes| bytes.min(2 * finest));
    let training = if amounts.training > 0 { Healing::bytes(source.graph.values_held()) } else { 0 };
    inputs::check_memory(source, &given, request.method, bytes.max(training))?;

    // For a while the disk has the old hidden states beside the new, and later the pieces beside the file.
    let tokens = given.calibration_tokens();
    let surveying =
        if request.surveys() { Survey::bytes(&source.graph, tokens.min(request.effort.survey_tokens())) } else { 0 };
    let states = 2 * Calibration::state_bytes(&source.graph, request.method, tokens);
    let needed = surveying.max(bytes + bytes.max(states)) + training + SPARE_DISK_BYTES;
    let work = Output::file(output, &[], true)?.open_work(&record.identity(), needed)?;
    let job = Job { source, original, request, resources, metadata: &metadata, record };
    let result = job.run(given, planner, &work).and_then(|(report, draft)| job.publish(report, &draft));
    inputs::conclude(result, work)
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// What is written beside a model.
fn companions(model: &Path) -> [PathBuf; 3] {
    let [json, page] = Report::paths(model);
    [json, page, modelfile_path(model)]
}

fn check_output(output: &Path, inputs: &[&Path]) -> Result<()> {
    let refuse = |path: &Path, problem: &str| Err(hone_io::Error::content(path, problem).into());
    if !folder_of(output).is_dir() {
        return refuse(folder_of(output), "the output's folder does not exist");
    }
    for path in [output].into_iter().chain(companions(output).iter().map(|path| path.as_path())) {
        if inputs.iter().any(|input| is_same_file(input, path)) {
            return refuse(path, "this is an input, and is never overwritten; choose another output");
        }
        if (path.exists() && !path.is_file()) || path.to_string_lossy().ends_with(std::path::is_separator) {
            return refuse(path, "the output must be an ordinary file, such as model.gguf");
        }
    }
    if output.extension().is_some_and(|extension| extension == "safetensors") {
        return refuse(output, "the result is a GGUF file; for safetensors, use hone export");
    }
    let is_named_gguf = output.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"));
    let has_contents = output.metadata().is_ok_and(|metadata| metadata.len() > 0);
    if has_contents && !is_named_gguf && Report::read_beside(output).is_err() {
        return refuse(output, "this file is not a model, and is not overwritten; choose another output");
    }
    Ok(())
}

fn check_shrinks(source: &Checkpoint, target: Graph, name: &str) -> Result<Graph> {
    let (before, after) = (source.graph.weight_bytes(), target.weight_bytes());
    if after < before {
        return Ok(target);
    }
    Err(Error::Refused(format!(
        "{} would not shrink: its weights take {}, and {} as {name}; start from the unquantized model",
        source.name,
        bytes_text(before),
        bytes_text(after),
    )))
}

/// The report of an earlier run of this very job, if its output is still intact.
fn finished_report(output: &Path, record: &Record) -> Option<Report> {
    Report::read_beside(output).ok().filter(|Report { provenance: old, .. }| {
        record.made(old)
            && companions(output).iter().all(|path| path.exists())
            && FileRecord::of(output)
                .is_ok_and(|own| (own.bytes, own.sha256) == (old.output.bytes, old.output.sha256.clone()))
    })
}

impl Job<'_> {
    /// Everything is written before anything is moved, so a full disk cannot leave a model without its report.
    fn publish(&self, mut report: Report, draft: &Path) -> Result<Outcome> {
        let asked = &self.request.output;
        let is_good = asked.exists() && !Report::read_beside(asked).is_ok_and(|old| unmet(&old).is_some());
        let output = &if is_good && unmet(&report).is_some() { aside(asked) } else { asked.clone() };
        report.provenance.output.name = FileRecord::name_of(output);
        report.write_beside(draft)?;
        let (modelfile, old) = (self.source.modelfile(&FileRecord::name_of(output)).0, modelfile_path(output));
        hone_io::write_atomically(&modelfile_path(draft), modelfile.as_bytes())?;
        // People edit these.
        if let Some(text) = std::fs::read(&old).ok().filter(|text| text != modelfile.as_bytes()) {
            hone_io::write_atomically(&hone_io::with_suffix(&old, ".old"), &text)?;
            tracing::warn!("{} had other contents, which are kept in a copy that ends in .old", old.display());
        }
        for (from, to) in [(draft.to_owned(), output.clone())]
            .into_iter()
            .chain(companions(draft).into_iter().zip(companions(output)))
        {
            std::fs::rename(from, &to).doing("write", &to)?;
        }
        Ok(Outcome { report, path: output.clone(), was_up_to_date: false })
    }
}
