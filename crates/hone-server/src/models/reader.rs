//! A model that embeds or classifies. The texts of all requests share its batches.

use std::sync::Arc;

use hone_engine::{Encoder, TextReader};
use hone_graph::Device;
use hone_models::{Checkpoint, Codec, Embedding, Labels, Marked, Task};
use hone_ops::{BatchPolicy, Batcher, Config, Statistics, Timing, Work};

use super::sources::Failure;
use super::{Served, TextSettings};
use crate::call::Call;
use crate::error::{ApiError, Result};

/// More gain nothing, and keep the first of them waiting.
const BATCH_TEXTS: usize = 16;
const MAX_TEXTS: usize = 2048;

pub(crate) struct Reader {
    pub task: Task,
    pub codec: Arc<Codec>,
    pub texts: TextReader,
    pub embedding: Embedding,
    pub labels: Labels,
    /// Of a vector, or the number of labels.
    pub width: usize,
    batcher: Batcher<Text>,
}

struct Text(Marked);

impl Work for Text {
    type Output = Vec<f32>;
}

impl Reader {
    pub(super) fn load(
        checkpoint: Checkpoint,
        settings: &TextSettings,
        config: &Config,
        device: &Arc<dyn Device>,
        statistics: Arc<Statistics>,
    ) -> Result<Self, Failure> {
        config.refuse(&["sequence_batching", "model_transaction_policy"], "a model that embeds or classifies")?;
        let most = Some(config.max_batch()).filter(|&most| most > 0).unwrap_or(BATCH_TEXTS);
        let policy = config.batch_policy(most)?.unwrap_or(BatchPolicy::eager(most));
        let encoders =
            (0..config.instances()).map(|_| Encoder::load(&checkpoint, device)).collect::<Result<Vec<_>, _>>()?;
        let (mut texts, width) = (encoders[0].reader.clone(), encoders[0].width());
        texts.most_tokens = texts.most_tokens.min(settings.engine.context.unwrap_or(usize::MAX));
        let instance = |mut encoder: Encoder| {
            move |batch: &[Text]| {
                let (texts, mut results) = (batch.iter().map(|text| text.0.clone()).collect::<Vec<_>>(), Vec::new());
                let outcome = encoder.run(&texts, |result| {
                    results.push(result);
                    Ok::<_, hone_engine::Error>(())
                });
                outcome.map(|()| results).map_err(|error| hone_ops::Error::Failed(error.to_string()))
            }
        };
        let batcher = Batcher::start(policy, statistics, encoders.into_iter().map(instance).collect())?;
        let Checkpoint { task, codec, embedding, labels, .. } = checkpoint;
        Ok(Self { task, codec, texts, embedding, labels, width, batcher })
    }

    pub(super) fn activity(&self) -> (usize, usize) {
        self.batcher.activity()
    }

    pub(crate) fn check_count(count: usize, field: &str) -> Result<()> {
        match (1..=MAX_TEXTS).contains(&count) {
            true => Ok(()),
            false => Err(ApiError::invalid(field, format!("{field} must have from 1 to {MAX_TEXTS} texts"))),
        }
    }

    /// `model` is the one that this is the back end of.
    pub(crate) async fn read(&self, model: &Served, call: &Call, texts: &[Marked]) -> Result<Vec<Vec<f32>>> {
        let (began, tokens) = (std::time::Instant::now(), texts.iter().map(|text| text.ids.len()).sum::<usize>());
        let done = self.batcher.run(texts.iter().cloned().map(Text).collect()).await?;
        let queued = done.iter().map(|done| done.timing.queued).min().unwrap_or_default();
        model.note_result(
            call,
            began,
            texts.len(),
            Timing { queued, computed: began.elapsed().saturating_sub(queued) },
        );
        model.meters.prompt_tokens.inc_by(tokens as u64);
        call.record().prompt_tokens = Some(tokens);
        Ok(done.into_iter().map(|done| done.output).collect())
    }
}
