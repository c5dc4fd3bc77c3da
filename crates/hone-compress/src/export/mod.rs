//! Writes a model for another engine, reads it again, and measures it.

mod activations;
mod compressed;

use std::path::{Path, PathBuf};

use hone_graph::{Format, WeightInfo};
use hone_io::WorkFolder;
use hone_models::{Checkpoint, Compressed, Compression, stays_float};
use hone_report::{FileRecord, Report};
use hone_train::Output;
use serde_json::json;

use crate::inputs::{self, Record};
use crate::measure::Measured;
use crate::text::{Amounts, GivenTexts, HELD_OUT_TOKENS, Texts};
use crate::{Error, Method, Resources, Result, TextOptions};

const CALIBRATION_TOKENS: usize = 32_768;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scheme {
    /// Without a group size, the largest that fits.
    W4A16 {
        group: Option<usize>,
    },
    W8A8,
    Fp8,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    Safetensors,
    Gguf,
    CompressedTensors(Scheme),
}

#[derive(Clone, Debug)]
pub struct Export {
    pub target: Target,
    /// The float format for whatever is not quantized. Without it, each tensor keeps its own.
    pub dtype: Option<Format>,
    pub text: TextOptions,
    pub output: PathBuf,
    pub overwrites: bool,
}

pub(crate) fn modelfile_path(model: &Path) -> PathBuf {
    hone_io::with_suffix(model, ".Modelfile")
}

/// Small tensors that are F32 may be so because rounding would change them.
fn stored_as(weight: &WeightInfo, dtype: Option<Format>) -> Format {
    dtype.filter(|_| !(stays_float(weight) && weight.format == Format::F32)).unwrap_or(weight.format)
}

struct Job<'a> {
    original: &'a Checkpoint,
    source: &'a Checkpoint,
    export: &'a Export,
    compression: Option<Compression>,
    work: &'a WorkFolder,
    resources: Resources<'a>,
}

/// Writes `export.output` with its report, and beside a GGUF file a Modelfile for Ollama.
pub fn export(original: &Checkpoint, export: &Export, resources: Resources<'_>) -> Result<Report> {
    original.require_decoder("exporting")?;
    let source = &inputs::merged(original)?;
    let paths = inputs::paths_of(source, export.text.paths());
    let output = match export.target {
        Target::Gguf => {
            source.gguf_metadata()?;
            let output = Output::file(&export.output, &paths, export.overwrites)?;
            Output::file(&modelfile_path(&export.output), &paths, export.overwrites).map(|_| output)?
        }
        _ if !source.is_folder() => {
            return Err(Error::Usage(format!(
                "{} is a GGUF file, which has no config for a folder; export the checkpoint that it was made from",
                source.name
            )));
        }
        _ => Output::folder(&export.output, &paths, export.overwrites)?,
    };
    let scheme = if let Target::CompressedTensors(scheme) = export.target { Some(scheme) } else { None };
    let (compression, notes) = scheme.map(|scheme| compressed::settle(source, scheme)).transpose()?.unzip();
    let amounts = match compression {
        Some(_) => Amounts {
            calibration: export.text.calibration_tokens.unwrap_or(CALIBRATION_TOKENS),
            held_out: HELD_OUT_TOKENS,
            training: 0,
        },
        None => Amounts { calibration: 0, held_out: HELD_OUT_TOKENS / 4, training: 0 },
    };
    let given = GivenTexts::read(source, &export.text, amounts)?;
    let mut notes = [notes.unwrap_or_default(), given.notes.clone()].concat();
    notes.iter().for_each(|note| tracing::warn!("{note}"));
    let format = match export.target {
        Target::Safetensors => "safetensors",
        Target::Gguf => "gguf",
        Target::CompressedTensors(_) => "compressed-tensors",
    };
    let settings = json!({
        "format": format,
        "scheme": compression.map(|own| own.name().to_lowercase()),
        "group_size": if let Some(Compression::W4A16 { group }) = compression { Some(group) } else { None },
        "dtype": export.dtype.map(|own| own.name().to_lowercase()),
    });
    let record = Record::of(
        source,
        given.files.clone(),
        &[settings, export.text.recorded(amounts)],
        export.text.seed,
        resources,
    )?;
    inputs::check_memory(source, &given, if compression.is_some() { Method::Gptq } else { Method::Rtn }, 0)?;
    let bytes =
        export.dtype.map_or(source.graph.weight_bytes(), |dtype| dtype.bytes(source.graph.values_held()) as u64);
    let work = output.open_work(
        &record.identity(),
        if compression.is_some() { 6 * source.graph.values_held() as u64 } else { bytes },
    )?;
    let run = || {
        let (job, texts) = (
            Job { original, source, export, compression, work: &work, resources },
            given.complete(source, &work, resources)?,
        );
        let draft = output.draft_in(&work);
        let compressed = job.write(&draft, &texts, &mut notes)?;
        let measured = job.measure(&draft, compressed.as_ref(), &texts)?;
        let written = output.weights_in(&draft)?;
        let title = format!(
            "{} as {format}{}",
            source.name,
            compression.map_or(String::new(), |own| format!(", {}", own.name()))
        );
        let mut report = measured.report("export", title, &texts, notes, record.provenance(source, written, resources));
        report.method.extend(compressed.as_ref().map(describe));
        job.publish(&output, &draft, &mut report).map(|()| report)
    };
    inputs::conclude(run(), work)
}

fn describe(Compressed { compression, input_steps, .. }: &Compressed) -> String {
    let (by_token, all) = (input_steps.values().filter(|step| step.is_none()).count(), input_steps.len());
    match compression {
        Compression::W4A16 { group } => format!(
            "Weights were rounded by GPTQ, with a scale for each {group}. They were measured with float activations."
        ),
        _ => format!(
            "Weights were rounded by GPTQ{}. Of {all} matrices, {} have a calibrated scale for their input, and {by_token}, whose \
             inputs vary too much for that, a scale for each token. The loss shown includes rounding those inputs, as vLLM and \
             transformers do; `hone serve` does not.",
            if *compression == Compression::W8A8 { " after SmoothQuant" } else { "" },
            all - by_token
        ),
    }
}

impl Job<'_> {
    fn write(&self, draft: &Path, texts: &Texts, notes: &mut Vec<String>) -> Result<Option<Compressed>> {
        let Self { source, export, work, resources, .. } = *self;
        let own = Some(source.graph.weights[0].format).filter(|format| format.is_float());
        if let Some(compression) = self.compression {
            let rule = (compression, export.dtype.or(own).unwrap_or(Format::F16));
            let (model, compressed) = compressed::compress(source, rule, (texts, notes), work, resources)?;
            model.write_compressed(draft, &compressed)?;
            return Ok(Some(compressed));
        }
        // A folder is loaded in one format, so sums with an adapter are measured in that.
        let (mut model, dtype) = (
            source.clone(),
            export.dtype.or(own.filter(|_| self.original.has_adapters() && export.target != Target::Gguf)),
        );
        source.graph.weights.iter().for_each(|weight| model.convert(&weight.name, stored_as(weight, dtype)));
        if export.target == Target::Gguf {
            notes.extend([source.llama_cpp_caveats()?, source.modelfile("").1].concat());
            return Ok(model.write_gguf(draft).map(|()| None)?);
        }
        Ok(model.write_folder(draft).map(|()| None)?)
    }

    /// As the engine that it is for would run it.
    fn measure(&self, draft: &Path, compressed: Option<&Compressed>, texts: &Texts) -> Result<Measured> {
        let mut result = Checkpoint::open_path(draft)?;
        if let Some(Compressed { compression, steps, input_steps, .. }) = compressed {
            steps.keys().for_each(|name| result.convert(name, Format::F32));
            result.graph.round_inputs(compression.levels(), |weight| input_steps.get(&weight.name).copied());
        }
        Measured::quality(self.original, &result, texts, self.resources)
    }

    fn publish(&self, output: &Output, draft: &Path, report: &mut Report) -> Result<()> {
        let Export { output: path, overwrites, target, .. } = self.export;
        if *target == Target::Gguf {
            let modelfile = self.source.modelfile(&FileRecord::name_of(path)).0;
            hone_io::write_atomically(&modelfile_path(path), modelfile.as_bytes())?;
        }
        Ok(output.publish(draft, report, *overwrites)?)
    }
}
