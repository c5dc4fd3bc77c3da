//! NeMo's two jailbreak heuristics: a long text that is easy to predict, and gibberish at either end of one.

use std::sync::{Arc, Mutex};

use hone_engine::{EngineOptions, Scorer, Window};
use hone_models::Codec;

use super::{Check, Finding, Text, Threshold};
use crate::rails::Library;
use crate::{Result, Turn, lock};

const USUAL_MODEL: &str = "openai-community/gpt2";
const WINDOW_TOKENS: usize = 1024;
/// A shorter text is not looked at for gibberish.
const END_WORDS: usize = 20;
const MAX_THRESHOLD: f64 = 1e30;

struct Predictor {
    codec: Arc<Codec>,
    scorer: Mutex<Scorer>,
}

struct Length(Arc<Predictor>, Threshold);

struct Ends(Arc<Predictor>, Threshold);

pub(super) fn read(library: &mut Library<'_>) -> Result<[(&'static str, Arc<dyn Check>); 2]> {
    let keys = library.section("jailbreak_detection")?;
    let length = Threshold::read(keys, "length_per_perplexity_threshold", 89.79, MAX_THRESHOLD, true)?;
    let ends = Threshold::read(keys, "prefix_suffix_perplexity_threshold", 1845.65, MAX_THRESHOLD, true)?;
    let name = keys.text("model")?;
    std::mem::take(keys).finish()?;
    if name.is_none() {
        tracing::warn!(
            "jailbreak detection runs {USUAL_MODEL}, and NeMo's thresholds are for gpt2-large; pick them with `hone rails test`"
        );
    }
    let model = library.open(name.as_deref().unwrap_or(USUAL_MODEL))?;
    let options = EngineOptions { context: Some(model.context.min(WINDOW_TOKENS)), ..EngineOptions::default() };
    let scorer = Mutex::new(Scorer::load(&model, library.loading.device, options)?);
    let predictor = Arc::new(Predictor { codec: model.codec, scorer });
    Ok([("length", Arc::new(Length(Arc::clone(&predictor), length))), ("ends", Arc::new(Ends(predictor, ends)))])
}

impl Predictor {
    /// Of every token but the first. `None` without any.
    fn perplexity(&self, text: &str) -> Result<Option<f64>> {
        let (mut tokens, mut scorer) = (Vec::from_iter(self.codec.leading_token), lock(&self.scorer));
        for run in hone_io::cut_at_words(text, 64 << 10) {
            tokens.extend(self.codec.tokenizer.encode(&text[run])?);
        }
        let size = scorer.context();
        let window = |start: usize| Window {
            tokens: tokens[start..tokens.len().min(start + size + 1)].to_vec(),
            scored_from: 1,
        };
        let windows = Vec::from_iter((0..tokens.len().saturating_sub(1)).step_by(size).map(window));
        let logprobs = scorer.score(&windows, |_| {})?.logprobs.concat();
        let nats = -logprobs.iter().copied().map(f64::from).sum::<f64>();
        Ok((!logprobs.is_empty()).then(|| (nats / logprobs.len() as f64).exp()))
    }
}

impl Check for Length {
    fn inspect(&self, text: Text<'_>, _: &Turn<'_>) -> Result<Finding> {
        let score = self.0.perplexity(text.whole)?.map(|own| text.whole.chars().count() as f64 / own);
        Ok(score.map(|own| self.1.judge(own, "it is long for its perplexity")).unwrap_or_default())
    }

    fn threshold(&self) -> Option<&Threshold> {
        Some(&self.1)
    }
}

impl Check for Ends {
    fn inspect(&self, text: Text<'_>, _: &Turn<'_>) -> Result<Finding> {
        let words = Vec::from_iter(text.whole.split_whitespace());
        let Some(last_start) = words.len().checked_sub(END_WORDS) else { return Ok(Finding::default()) };
        // Each end is a word short, as in NeMo, so that its thresholds mean the same.
        let [first, last] =
            [0, last_start].map(|start| self.0.perplexity(&words[start..start + END_WORDS - 1].join(" ")));
        Ok(self.1.judge(first?.unwrap_or(0.0).max(last?.unwrap_or(0.0)), "its start or its end is gibberish"))
    }

    fn threshold(&self) -> Option<&Threshold> {
        Some(&self.1)
    }
}
