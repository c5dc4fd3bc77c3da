//! Measures the quantized file beside its source, and says what that cost.

use hone_engine::{LoadOptions, Model};
use hone_eval::{Divergence, StageError, Workload, compare, median};
use hone_graph::{Format, Shape, WeightInfo};
use hone_io::IoContext;
use hone_models::{Checkpoint, stays_float};
use hone_report::{FORMAT_VERSION, Metric, Plot, Provenance, Report, Series, Unit};

use crate::encode::encode_if_changed;
use crate::text::Texts;
use crate::{Method, Resources, Result, Settings};

const SPEED_REPEATS: usize = 3;
/// Some repeated boilerplate is normal in real text.
const NOTABLE_OVERLAP: f64 = 0.02;

pub(crate) struct Measured {
    divergence: Divergence,
    source_bytes: u64,
    workloads: [Workload; 2],
    /// Prefill and decode, in tokens a second.
    source_speed: Option<[f64; 2]>,
    speed: [f64; 2],
    notes: Vec<String>,
}

pub(crate) fn measure(
    source: &Checkpoint,
    result: &Checkpoint,
    texts: &Texts,
    settings: &Settings,
    resources: Resources<'_>,
) -> Result<Measured> {
    let divergence = compare(source, result, &texts.held_out.windows, resources.device, resources.progress)?;
    let workloads = [Workload::PREFILL, Workload::DECODE].map(|workload| Workload {
        depth: workload.depth.min(source.context),
        steps: workload.steps.min(source.context - 1),
        ..workload
    });
    resources.progress.begin("Timing both models", 4);
    let mut notes = Vec::new();
    let source_speed = match time(source, workloads, settings.seed, resources) {
        Err(hone_engine::Error::Io(hone_io::Error::Memory { .. })) => {
            notes.push("The original was not timed, because it does not fit in memory.".to_owned());
            None
        }
        speed => Some(speed?),
    };
    if source_speed.is_some() && source.graph.weights.iter().any(is_f32_matrix) {
        notes.push(
            "The original is f32. It was timed as BF16, to keep it out of memory, and is slower than shown.".into(),
        );
    }
    let speed = time(result, workloads, settings.seed, resources)?;
    resources.progress.end();
    let sizes = source.tensors.files().map(|file| Ok(file.metadata().doing("read", file)?.len()));
    Ok(Measured { divergence, source_bytes: sizes.sum::<Result<_>>()?, workloads, source_speed, speed, notes })
}

fn is_f32_matrix(weight: &WeightInfo) -> bool {
    weight.format == Format::F32 && !stays_float(weight) && !matches!(weight.shape, Shape::Mapped { .. })
}

fn time(
    model: &Checkpoint,
    workloads: [Workload; 2],
    seed: u64,
    resources: Resources<'_>,
) -> hone_engine::Result<[f64; 2]> {
    let mut graph = model.graph.clone();
    graph.weights.iter_mut().filter(|weight| is_f32_matrix(weight)).for_each(|weight| weight.format = Format::Bf16);
    let changed = |weight: &WeightInfo| encode_if_changed(resources.host, &model.tensors, weight);
    let mut model = Model::load_changed(graph, &model.tensors, resources.device, LoadOptions::default(), changed)?;
    let mut speeds = [0.0; 2];
    for (speed, workload) in speeds.iter_mut().zip(workloads) {
        *speed = median(workload.measure(&mut model, SPEED_REPEATS, seed)?);
        resources.progress.advance(1);
    }
    Ok(speeds)
}

impl Measured {
    pub(crate) fn into_report(
        self,
        source: &Checkpoint,
        settings: &Settings,
        texts: &Texts,
        notes: Vec<String>,
        provenance: Provenance,
    ) -> Report {
        let mut notes = [notes, self.notes.clone()].concat();
        let overlap = texts.overlap();
        if overlap > NOTABLE_OVERLAP {
            notes.push(format!(
                "{:.0}% of the held-out text also occurs in the calibration text, so the loss on new text is likely \
                 higher than shown. Give other text with --held-out.",
                100.0 * overlap
            ));
        }
        Report {
            format_version: FORMAT_VERSION,
            command: "optimize".into(),
            title: format!(
                "{} as {}, by {}",
                source.name,
                settings.grid.format(),
                settings.method.name().to_uppercase()
            ),
            metrics: self
                .metrics(provenance.output.bytes)
                .into_iter()
                .map(|(key, metric)| (key.into(), metric))
                .collect(),
            plots: vec![error_plot(&self.divergence.blocks)],
            method: self.method(settings, texts, &provenance.machine),
            notes,
            provenance,
        }
    }

    fn metrics(&self, bytes: u64) -> [(&'static str, Metric); 6] {
        let metric = |label: &str, unit, before, after| Metric {
            label: label.into(),
            unit,
            before,
            after,
            standard_error: None,
        };
        let speed =
            |label, i: usize| metric(label, Unit::TokensPerSecond, self.source_speed.map(|s| s[i]), self.speed[i]);
        let found = &self.divergence;
        let kl = metric("KL divergence (nats)", Unit::Nats, Some(0.0), found.kl);
        [
            ("kl_divergence", Metric { standard_error: found.kl_standard_error, ..kl }),
            (
                "perplexity",
                metric("Perplexity", Unit::Number, Some(found.original_perplexity), found.changed_perplexity),
            ),
            ("top_token_agreement", metric("Same top token", Unit::Share, Some(1.0), found.top_token_agreement)),
            ("bytes", metric("Size", Unit::Bytes, Some(self.source_bytes as f64), bytes as f64)),
            ("prefill_speed", speed("Prefill (tokens/s)", 0)),
            ("decode_speed", speed("Decode (tokens/s)", 1)),
        ]
    }

    fn method(&self, settings: &Settings, texts: &Texts, machine: &str) -> Vec<String> {
        let Texts { calibration, held_out } = texts;
        let fitted = match settings.method {
            Method::Rtn => "Rounded to nearest, without calibration.".to_owned(),
            _ => format!("Calibrated on {} tokens from {}.", calibration.tokens(), calibration.origin),
        };
        let (scored, windows) = (self.divergence.scored_tokens, held_out.windows.len());
        let [Workload { depth, .. }, Workload { steps, .. }] = self.workloads;
        vec![
            fitted,
            format!(
                "Quality: {scored} held-out tokens in {windows} windows, from {}; ± is one standard error.",
                held_out.origin
            ),
            format!("Speed: a {depth}-token prompt and {steps} decode steps, median of {SPEED_REPEATS}, on {machine}."),
        ]
    }
}

fn error_plot(blocks: &[StageError]) -> Plot {
    let series = |name: &str, error: fn(&StageError) -> f64| Series {
        name: name.into(),
        points: blocks.iter().enumerate().map(|(layer, block)| (layer as f64, 100.0 * error(block))).collect(),
    };
    Plot {
        title: "Error by layer, on held-out text".into(),
        x_label: "layer".into(),
        y_label: "error in the hidden state (%)".into(),
        series: vec![
            series("all layers so far", |block| block.accumulated),
            series("this layer alone", |block| block.own),
        ],
    }
}
