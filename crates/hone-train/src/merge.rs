//! Folds an adapter into its base, and measures the result against the two apart.

use std::path::Path;
use std::time::Instant;

use hone_engine::{Encoder, LoadOptions, Model, Window, cosine};
use hone_eval::{Workload, median};
use hone_graph::Format;
use hone_io::Quiet;
use hone_models::{Checkpoint, Task};
use hone_report::{FORMAT_VERSION, FileRecord, Metric, Output, Report, Unit, metric};

use crate::losses::spread;
use crate::report::provenance;
use crate::{Error, Outputs, Resources, Result, drift};

type Metrics = Vec<(&'static str, Metric)>;

/// A folder gives a folder, unless `output` is named as a GGUF file, which a GGUF file always gives.
pub fn merge(source: &Checkpoint, output: &Path, overwrites: bool, resources: Resources<'_>) -> Result<Report> {
    let (started, is_gguf) =
        (Instant::now(), output.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("gguf")));
    if !source.has_adapters() {
        return Err(Error::Usage(format!(
            "{} is a whole model; give an adapter's folder, alone or after its base",
            source.name
        )));
    }
    if is_gguf {
        source.require_decoder("writing as GGUF")?;
    } else if !source.is_folder() {
        return Err(Error::Usage("the base is a GGUF file, so the output must be one too, such as merged.gguf".into()));
    }
    let inputs: Vec<_> = source.files.iter().map(|file| file.as_path()).collect();
    let place = if is_gguf { Output::file } else { Output::folder }(output, &inputs, overwrites)?;
    // Rounding to four bits again would lose most of what a small change adds.
    let stored = |format: Format| {
        if format.is_float() {
            format
        } else if is_gguf {
            Format::Q8_0
        } else {
            Format::F16
        }
    };
    let (base, merged) = (source.without_adapters()?, source.merged(stored)?);
    let work = place.open_work("merge", merged.graph.weight_bytes())?;
    let draft = place.draft_in(&work);
    resources.progress.begin("Merging", 1);
    if is_gguf { merged.write_gguf(&draft) } else { merged.write_folder(&draft) }?;
    let result = Checkpoint::open_path(&draft)?;

    resources.progress.begin("Measuring", 1);
    let is_decoder = source.task == Task::Generate && !source.graph.has_source();
    let mut metrics = if is_decoder {
        compare_decoders(source, [&base, &result], resources)
    } else {
        compare_encoders(source, [&base, &result], resources)
    }?;
    resources.progress.end();
    let [before, after] = [&base, &result].map(|model| model.graph.weight_bytes() as f64);
    metrics.push(("weight_bytes", metric("Weights", Unit::Bytes, Some(before), after)));
    let widened = format!(
        "The base is quantized, and rounding the sums to its types would lose the tuning, so they are stored as {}, which is \
         larger and slower. For a small file, run `hone optimize` on the unquantized base with --adapter.",
        stored(Format::Q4_0)
    );
    let distance = |value: f64| if is_decoder { value } else { 1.0 - value };
    let is_lost = metrics[0].1.before.is_some_and(|before| distance(metrics[0].1.after) > distance(before) / 2.0);
    let lost = "Rounding moves this model about as far as its adapter does, so little of the tuning may be left. Keep the \
                adapter apart, or merge it into a base in float.";
    let records = source.files.iter().map(|file| FileRecord::of(file)).collect::<Result<_, _>>()?;
    let written = place.weights_in(&draft)?;
    let mut report = Report {
        format_version: FORMAT_VERSION,
        command: "merge".into(),
        title: format!("{}, merged", source.name),
        metrics: metrics.into_iter().map(|(key, metric)| (key.into(), metric)).collect(),
        plots: Vec::new(),
        method: vec!["Before is the base alone and after is the merged model, each against the base with its adapter, on built-in English text.".into()],
        notes: (after > 1.01 * before).then_some(widened).into_iter().chain(is_lost.then(|| lost.into())).collect(),
        provenance: provenance(source, resources, started, records, written),
    };
    Ok(place.publish(&draft, &mut report, overwrites).map(|()| report)?)
}

fn compare_decoders(source: &Checkpoint, models: [&Checkpoint; 2], resources: Resources<'_>) -> Result<Metrics> {
    let sequences = drift::sequences(source, Outputs::Logprobs, drift::GENERAL_TEXT)?;
    let windows: Vec<_> = sequences.into_iter().map(|own| Window { tokens: own.tokens, scored_from: 1 }).collect();
    let workload = Workload { steps: (Workload::DECODE.steps / 2).min(source.context - 1), ..Workload::DECODE };
    let measure = |model: &Checkpoint| {
        let kl = hone_eval::compare(source, model, &windows, resources.device, &Quiet)?.kl;
        Ok::<_, Error>((
            kl,
            median(workload.measure(&mut Model::load(model, resources.device, LoadOptions::default())?, 3, 0)?),
        ))
    };
    let (before, after) = (measure(models[0])?, measure(models[1])?);
    Ok(vec![
        ("kl", metric("KL from the unmerged model", Unit::Nats, Some(before.0), after.0)),
        ("decode", metric("Decode, tokens a second", Unit::TokensPerSecond, Some(before.1), after.1)),
    ])
}

/// Of an encoder-decoder, only the encoder is compared.
fn compare_encoders(source: &Checkpoint, models: [&Checkpoint; 2], resources: Resources<'_>) -> Result<Metrics> {
    let vectors = |model: &Checkpoint| {
        let model = if model.task == Task::Generate { model.clone().into_embedder(None)? } else { model.clone() };
        let (mut encoder, mut vectors) = (Encoder::load(&model, resources.device)?, Vec::new());
        let texts = drift::GENERAL_TEXT
            .split("\n\n")
            .map(|text| encoder.tokenize(text, None, true))
            .collect::<Result<Vec<_>, _>>()?;
        encoder.run(&texts, |vector| {
            vectors.push(vector);
            Ok::<_, Error>(())
        })?;
        Ok::<_, Error>(vectors)
    };
    let unmerged = vectors(source)?;
    let likeness =
        |model| Ok::<_, Error>(spread(vectors(model)?.iter().zip(&unmerged).map(|(a, b)| f64::from(cosine(a, b)))).0);
    Ok(vec![(
        "cosine",
        metric("Cosine with the unmerged model", Unit::Number, Some(likeness(models[0])?), likeness(models[1])?),
    )])
}
