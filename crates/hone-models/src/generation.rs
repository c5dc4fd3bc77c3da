//! The sampling settings that come with a model.

use crate::Result;
use crate::config::Config;
use crate::gguf::Metadata;

/// `generation_config.json`'s keys for numbers, and GGUF's.
const NUMBERS: [(&str, &str); 5] = [
    ("temperature", "general.sampling.temp"),
    ("top_p", "general.sampling.top_p"),
    ("min_p", "general.sampling.min_p"),
    ("repetition_penalty", "general.sampling.penalty_repeat"),
    ("length_penalty", "hone.sampling.length_penalty"),
];
const TOP_K_KEY: &str = "general.sampling.top_k";
const BEAMS_KEY: &str = "hone.sampling.beams";
const UNAPPLIED: [&str; 17] = [
    "bad_words_ids",
    "begin_suppress_tokens",
    "early_stopping",
    "epsilon_cutoff",
    "eta_cutoff",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "frequency_penalty",
    "max_new_tokens",
    "min_length",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "penalty_alpha",
    "presence_penalty",
    "sequence_bias",
    "stop_strings",
    "suppress_tokens",
];

/// Each is `None` where the model has no opinion.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
pub struct Generation {
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub beams: Option<usize>,
    pub length_penalty: Option<f32>,
}

impl Generation {
    /// These settings, with the gaps filled from `other`.
    pub fn or(&self, other: &Self) -> Self {
        // Whoever gives a top-p wants sampling, even from a model that is greedy by default.
        let other_temperature = other.temperature.filter(|&value| value != 0.0 || self.sampling_option().is_none());
        Self {
            temperature: self.temperature.or(other_temperature),
            top_k: self.top_k.or(other.top_k),
            top_p: self.top_p.or(other.top_p),
            min_p: self.min_p.or(other.min_p),
            repetition_penalty: self.repetition_penalty.or(other.repetition_penalty),
            beams: self.beams.or(other.beams),
            length_penalty: self.length_penalty.or(other.length_penalty),
        }
    }

    /// The first setting that asks for a random choice.
    pub fn sampling_option(&self) -> Option<&'static str> {
        let options = [
            ("temperature", self.temperature.is_some_and(|temperature| temperature != 0.0)),
            ("top_k", self.top_k.is_some_and(|count| count != 0)),
            ("top_p", self.top_p.is_some_and(|share| share != 1.0)),
            ("min_p", self.min_p.is_some_and(|share| share != 0.0)),
        ];
        options.into_iter().find(|(_, is_set)| *is_set).map(|(name, _)| name)
    }

    pub(crate) fn map_config(config: Config<'_>, metadata: &mut Metadata) -> Result<()> {
        for (from, to) in NUMBERS {
            config.number(from)?.into_iter().for_each(|value| metadata.set(to, value));
        }
        config.number("top_k")?.into_iter().for_each(|count| metadata.set(TOP_K_KEY, count as i32));
        let samples = config.flag("do_sample")?;
        if samples == Some(false) {
            metadata.set(NUMBERS[0].1, 0f32);
        }
        let beams = config.count("num_beams")?.filter(|&beams| beams > 1);
        beams.filter(|_| samples != Some(true)).into_iter().for_each(|beams| metadata.set(BEAMS_KEY, beams));

        let mut unapplied: Vec<_> = UNAPPLIED.into_iter().filter(|key| config.is_set(key)).collect();
        unapplied.extend(config.number("typical_p")?.filter(|&share| share < 1.0).map(|_| "typical_p"));
        unapplied.extend(beams.filter(|_| samples == Some(true)).map(|_| "num_beams"));
        if !unapplied.is_empty() {
            tracing::warn!("hone does not apply these settings of {}: {}", config.file, unapplied.join(", "));
        }
        Ok(())
    }

    pub(crate) fn read(metadata: &Metadata) -> Result<Self> {
        let [temperature, top_p, min_p, repetition_penalty, length_penalty] =
            NUMBERS.map(|(_, key)| metadata.number(key).map(|x| x.map(|x| x as f32)));
        Ok(Self {
            temperature: temperature?,
            top_k: metadata.number(TOP_K_KEY)?.map(|count| count as usize),
            top_p: top_p?,
            min_p: min_p?,
            repetition_penalty: repetition_penalty?,
            beams: metadata.whole(BEAMS_KEY)?.map(|beams| beams as usize),
            length_penalty: length_penalty?,
        })
    }
}
