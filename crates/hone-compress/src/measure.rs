//! Measures a result beside its source, and says what the change cost.

use hone_engine::{LoadOptions, Model};
use hone_eval::{Divergence, StageError, Workload, compare, median};
use hone_graph::{Format, Shape, WeightInfo};
use hone_io::IoContext;
use hone_models::{Checkpoint, stays_float};
use hone_report::{FORMAT_VERSION, Metric, Plot, Provenance, Report, Series, Unit};
use hone_train::metric;

use crate::encode::encode_if_changed;
use crate::text::Texts;
use crate::{Resources, Result};

pub(crate) const SPEED_REPEATS: usize = 3;
/// Some repeated boilerplate is normal in real text.
const NOTABLE_OVERLAP: f64 = 0.02;

pub(crate) struct Measured {
    pub divergence: Divergence,
    source_bytes: u64,
    /// Prefill and decode, in tokens a second.
    pub source_speed: Option<[f64; 2]>,
    pub speed: Option<[f64; 2]>,
    workloads: [Workload; 2],
    notes: Vec<String>,
}

/// Prefill and decode, as far as a model's context allows.
pub(crate) fn workloads(model: &Checkpoint) -> [Workload; 2] {
    [Workload::PREFILL, Workload::DECODE].map(|workload| Workload {
        depth: workload.depth.min(model.context),
        steps: workload.steps.min(model.context - 1),
        ..workload
    })
}

fn is_f32_matrix(weight: &WeightInfo) -> bool {
    weight.format == Format::F32 && !stays_float(weight) && !matches!(weight.shape, Shape::Mapped { .. })
}

/// With any f32 matrices as BF16.
pub(crate) fn load(model: &Checkpoint, resources: Resources<'_>) -> hone_engine::Result<Model> {
    let mut graph = model.graph.clone();
    graph.weights.iter_mut().filter(|weight| is_f32_matrix(weight)).for_each(|weight| weight.format = Format::Bf16);
    let changed = |weight: &WeightInfo| encode_if_changed(resources.host, &model.tensors, weight);
    Model::load_changed(graph, &model.tensors, resources.device, LoadOptions::default(), changed)
}

impl Measured {
    pub(crate) fn quality(
        source: &Checkpoint,
        result: &Checkpoint,
        texts: &Texts,
        resources: Resources<'_>,
    ) -> Result<Self> {
        let divergence = compare(source, result, &texts.held_out.windows, resources.device, resources.progress)?;
        let sizes = source.tensors.files().map(|file| Ok(file.metadata().doing("read", file)?.len()));
        let (source_bytes, workloads, overlap) = (sizes.sum::<Result<_>>()?, workloads(source), texts.overlap());
        let repeats = format!(
            "{:.0}% of the held-out text also occurs in the calibration text, so the loss on new text is likely higher than \
             shown. Give other text with --held-out.",
            100.0 * overlap
        );
        let notes = Vec::from_iter((overlap > NOTABLE_OVERLAP).then_some(repeats));
        Ok(Self { divergence, source_bytes, source_speed: None, speed: None, workloads, notes })
    }

    pub(crate) fn time(
        &mut self,
        source: &Checkpoint,
        result: &Checkpoint,
        seed: u64,
        resources: Resources<'_>,
    ) -> Result<()> {
        resources.progress.begin("Timing both models", 4);
        let time = |model: &Checkpoint| {
            let (mut model, mut speeds) = (load(model, resources)?, [0.0; 2]);
            for (speed, workload) in speeds.iter_mut().zip(self.workloads) {
                *speed = median(workload.measure(&mut model, SPEED_REPEATS, seed)?);
                resources.progress.advance(1);
            }
            Ok(speeds)
        };
        match time(source) {
            Err(hone_engine::Error::Io(hone_io::Error::Memory { .. } | hone_io::Error::GpuMemory { .. })) => {
                self.notes.push("The original was not timed, because it does not fit in memory.".to_owned())
            }
            speed => self.source_speed = Some(speed?),
        }
        if self.source_speed.is_some() && source.graph.weights.iter().any(is_f32_matrix) {
            let note = "The original is f32. It was timed as BF16, to keep it out of memory, and is slower than shown.";
            self.notes.push(note.into());
        }
        self.speed = Some(time(result)?);
        resources.progress.end();
        Ok(())
    }

    /// What was given and what was got, in one sentence.
    pub(crate) fn trade(&self, bytes: u64) -> String {
        let Divergence { top_token_agreement, original_perplexity, changed_perplexity, .. } = self.divergence;
        let speeds = self.source_speed.zip(self.speed);
        let speed = speeds
            .map_or(String::new(), |(before, after)| format!(" and decodes {:.1}× as fast", after[1] / before[1]));
        let tokens = match 1.0 / (1.0 - top_token_agreement) {
            f64::INFINITY => "Its likeliest token was always the original's".into(),
            ..3.0 => format!(
                "Its likeliest token differs from the original's {:.0}% of the time",
                100.0 * (1.0 - top_token_agreement)
            ),
            every => format!("Its likeliest token differs from the original's once in {every:.0} times"),
        };
        let (share, rise) =
            (100.0 * bytes as f64 / self.source_bytes as f64, 100.0 * (changed_perplexity / original_perplexity - 1.0));
        format!(
            "The result takes {share:.0}% of the bytes{speed}. {tokens}, and its perplexity changed by {rise:+.1}%."
        )
    }

    fn metrics(&self, bytes: u64) -> impl Iterator<Item = (&'static str, Metric)> {
        let found = &self.divergence;
        let kl = metric("KL divergence (nats)", Unit::Nats, Some(0.0), found.kl);
        let speeds =
            [("prefill_speed", "Prefill (tokens/s)"), ("decode_speed", "Decode (tokens/s)")].into_iter().enumerate();
        let speeds = speeds.filter_map(|(at, (key, label))| {
            Some((key, metric(label, Unit::TokensPerSecond, self.source_speed.map(|own| own[at]), self.speed?[at])))
        });
        let quality = [
            ("kl_divergence", Metric { standard_error: found.kl_standard_error, ..kl }),
            (
                "perplexity",
                metric("Perplexity", Unit::Number, Some(found.original_perplexity), found.changed_perplexity),
            ),
            ("top_token_agreement", metric("Same top token", Unit::Share, Some(1.0), found.top_token_agreement)),
            ("bytes", metric("Size", Unit::Bytes, Some(self.source_bytes as f64), bytes as f64)),
        ];
        quality.into_iter().chain(speeds)
    }

    pub(crate) fn report(
        &self,
        command: &str,
        title: String,
        texts: &Texts,
        notes: Vec<String>,
        provenance: Provenance,
    ) -> Report {
        let (Texts { calibration, held_out, .. }, scored, machine) =
            (texts, self.divergence.scored_tokens, &provenance.machine);
        let ([Workload { depth, .. }, Workload { steps, .. }], windows) = (self.workloads, held_out.windows.len());
        let mut method = vec![
            match calibration.tokens() {
                0 => "Nothing was calibrated.".to_owned(),
                tokens => format!("Calibrated on {tokens} tokens from {}.", calibration.origin),
            },
            format!(
                "Quality: {scored} held-out tokens in {windows} windows, from {}; ± is one standard error. The original's cache is f32 \
                 and the result's f16, as it is served, so even a copy shows a little loss.",
                held_out.origin
            ),
        ];
        let timed =
            format!("Speed: a {depth}-token prompt and {steps} decode steps, median of {SPEED_REPEATS}, on {machine}.");
        method.extend(self.speed.map(|_| timed).into_iter().chain([self.trade(provenance.output.bytes)]));
        Report {
            format_version: FORMAT_VERSION,
            command: command.into(),
            title,
            metrics: self.metrics(provenance.output.bytes).map(|(key, metric)| (key.into(), metric)).collect(),
            plots: Vec::from_iter((!self.divergence.blocks.is_empty()).then(|| error_plot(&self.divergence.blocks))),
            method,
            notes: [notes, self.notes.clone()].concat(),
            provenance,
        }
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
