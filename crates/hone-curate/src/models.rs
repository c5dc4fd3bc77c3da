//! What models make of texts of any length.

use hone_engine::{Encoder, EngineOptions, Resources, Scorer, Window};
use hone_io::cut_at_words;
use hone_models::{Checkpoint, Task};

use crate::{Error, Result};

/// Rows that a job with a model takes at once, so that little is lost to a kill.
pub(crate) const BATCH_ROWS: usize = 32;
const MOST_EXCERPTS: usize = 4;
const EXCERPT_TOKENS: usize = 512;
pub(crate) const EXCERPT_METHOD: &str = "A model reads up to 4 evenly spaced excerpts of a long text, of at most 512 tokens each, and their results are averaged.";

/// Pieces that should fit a model that reads `most` tokens.
fn excerpts(text: &str, most: usize) -> Vec<&str> {
    let count = text.len().div_ceil(3 * most.min(EXCERPT_TOKENS)).max(1);
    let all: Vec<_> = cut_at_words(text, text.len().div_ceil(count).max(1)).map(|range| &text[range]).collect();
    let taken = all.len().min(MOST_EXCERPTS);
    (0..taken).map(|at| all[at * (all.len() - 1) / (taken - 1).max(1)]).collect()
}

/// An embedder or a classifier.
pub(crate) struct Reader<'a> {
    model: &'a Checkpoint,
    encoder: Encoder,
}

impl<'a> Reader<'a> {
    pub(crate) fn load(model: &'a Checkpoint, resources: Resources<'_>) -> Result<Self> {
        Ok(Self { model, encoder: Encoder::load(model, resources.device)? })
    }

    pub(crate) fn width(&self) -> usize {
        self.encoder.width()
    }

    /// For each text, its vector of length one or its labels' scores.
    pub(crate) fn read(&mut self, texts: &[&str]) -> Result<Vec<Vec<f32>>> {
        let (most, mut owners, mut pieces) = (self.encoder.reader.most_tokens, Vec::new(), Vec::new());
        for (index, text) in texts.iter().enumerate() {
            let own = excerpts(text, most);
            for excerpt in &own {
                pieces.push(self.encoder.tokenize(excerpt, None, true)?);
                owners.push((index, own.len() as f32));
            }
        }
        let (mut means, mut owners, embeds) =
            (vec![vec![0.0; self.width()]; texts.len()], owners.into_iter(), self.model.task == Task::Embed);
        self.encoder.run(&pieces, |result| {
            let (index, count) = owners.next().expect("each piece has an owner");
            let result = if embeds { result } else { self.model.labels.scores(&result) };
            means[index].iter_mut().zip(result).for_each(|(mean, value)| *mean += value / count);
            Ok::<_, Error>(())
        })?;
        means.iter_mut().filter(|_| embeds).for_each(|mean| crate::vectors::normalize(mean));
        Ok(means)
    }
}

/// How unlikely a decoder finds a text.
#[derive(Clone, Copy, Default)]
pub(crate) struct Surprise {
    pub nats: f64,
    pub tokens: usize,
    pub bytes: usize,
}

impl Surprise {
    pub(crate) fn perplexity(self) -> f64 {
        (self.nats / self.tokens.max(1) as f64).exp()
    }
}

pub(crate) struct Predictor<'a> {
    model: &'a Checkpoint,
    scorer: Scorer,
}

impl<'a> Predictor<'a> {
    pub(crate) fn load(model: &'a Checkpoint, resources: Resources<'_>) -> Result<Self> {
        let options = EngineOptions { context: Some(model.context.min(EXCERPT_TOKENS)), ..EngineOptions::default() };
        Ok(Self { model, scorer: Scorer::load(model, resources.device, options)? })
    }

    pub(crate) fn read(&mut self, texts: &[&str]) -> Result<Vec<Surprise>> {
        let (codec, context, mut windows, mut owners) =
            (&self.model.codec, self.scorer.context(), Vec::new(), Vec::new());
        for (index, text) in texts.iter().enumerate() {
            for excerpt in excerpts(text, context) {
                let own = codec.tokenizer.encode_with_ends(excerpt)?;
                let own = &own[..own.len().min(context)];
                // With a token before it, the first word is scored too.
                let tokens = Vec::from_iter(
                    codec.leading_token.or(codec.end_token()).into_iter().chain(own.iter().map(|token| token.0)),
                );
                if let Some(&(_, bytes)) = own.last().filter(|_| tokens.len() > 1) {
                    windows.push(Window { tokens, scored_from: 1 });
                    owners.push((index, bytes));
                }
            }
        }
        let mut all = vec![Surprise::default(); texts.len()];
        for (logprobs, (index, bytes)) in self.scorer.score(&windows, |_| {})?.logprobs.iter().zip(owners) {
            let own = &mut all[index];
            own.nats -= logprobs.iter().copied().map(f64::from).sum::<f64>();
            (own.tokens, own.bytes) = (own.tokens + logprobs.len(), own.bytes + bytes);
        }
        Ok(all)
    }
}

/// Tokenizing takes far more memory than the text, so a long one is counted in runs.
pub(crate) fn count_tokens<E>(text: &str, count: impl Fn(&str) -> Result<usize, E>) -> Result<usize, E> {
    cut_at_words(text, 64 << 10).map(|run| count(&text[run])).sum()
}
