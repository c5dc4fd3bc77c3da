//! A model's `config.pbtxt`.

mod tensors;
mod text;

use std::time::Duration;

use prost_reflect::DynamicMessage;

pub(crate) use self::tensors::spec;
use crate::proto::model_config::SchedulingChoice;
use crate::proto::model_instance_group::Kind;
use crate::proto::model_sequence_batching::StrategyChoice;
use crate::proto::model_version_policy::PolicyChoice;
use crate::proto::{self, ModelConfig, ModelSequenceBatching};
use crate::{BatchPolicy, Error, Result};

const MAX_INSTANCES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    /// A language model on hone's own engine.
    Hone,
    Onnx,
    Ensemble,
}

impl Backend {
    /// Its `backend` and its `platform`.
    pub fn names(self) -> [&'static str; 2] {
        match self {
            Self::Hone => ["hone", "hone"],
            Self::Onnx => ["onnxruntime", "onnxruntime_onnx"],
            Self::Ensemble => ["", "ensemble"],
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Config(pub ModelConfig);

pub(crate) fn wrong(problem: impl std::fmt::Display) -> Error {
    Error::Repository(format!("its config {problem}"))
}

impl Config {
    pub fn of_text(text: &str) -> Result<Self> {
        Self::checked(text::parse(text))
    }

    /// As a request to load a model may give it.
    pub fn of_json(text: &str) -> Result<Self> {
        let parsed = DynamicMessage::deserialize(
            proto::descriptor::<ModelConfig>(),
            &mut serde_json::Deserializer::from_str(text),
        );
        Self::checked(parsed.map_err(|error| error.to_string()))
    }

    fn checked(parsed: Result<DynamicMessage, String>) -> Result<Self> {
        let message = parsed.and_then(|message| message.transcode_to().map_err(|error| error.to_string()));
        let this = Self(message.map_err(|error| {
            wrong(format_args!("is malformed, or has a key that hone does not support: {error:.300}"))
        })?);
        let ModelConfig { max_batch_size, instance_group, .. } = &this.0;
        if *max_batch_size < 0 {
            return Err(wrong("has a negative max_batch_size"));
        }
        if instance_group.iter().any(|group| group.kind() == Kind::Gpu) {
            return Err(wrong("asks for KIND_GPU, but this build runs on the CPU; use KIND_CPU or KIND_AUTO"));
        }
        if instance_group.iter().any(|group| group.count < 0) || this.instances() > MAX_INSTANCES {
            return Err(wrong(format_args!("must have from 1 to {MAX_INSTANCES} instances in its instance_group")));
        }
        this.named_backend()?;
        Ok(this)
    }

    /// `None` if it is left to the model's files.
    pub(crate) fn named_backend(&self) -> Result<Option<Backend>> {
        let has_steps = matches!(self.0.scheduling_choice, Some(SchedulingChoice::EnsembleScheduling(_)));
        match (&self.0.backend[..], &self.0.platform[..], has_steps) {
            ("", "" | "ensemble", true) => Ok(Some(Backend::Ensemble)),
            (_, "ensemble", _) | (_, _, true) => {
                Err(wrong("needs platform \"ensemble\" and ensemble_scheduling together, and then no backend"))
            }
            ("", "", _) => Ok(None),
            ("hone" | "vllm", "", _) | ("" | "hone", "hone", _) => Ok(Some(Backend::Hone)),
            ("" | "onnxruntime", "" | "onnxruntime_onnx", _) => Ok(Some(Backend::Onnx)),
            (backend, platform, _) => {
                let name = if backend.is_empty() { platform } else { backend };
                Err(wrong(format_args!(
                    "asks for the back end {name:?}; hone has onnxruntime, ensemble, and hone or vllm"
                )))
            }
        }
    }

    /// Those of `present`, in rising order, that its policy serves.
    pub(crate) fn versions(&self, present: &[u64]) -> Result<Vec<u64>> {
        let latest = |count: usize| present[present.len().saturating_sub(count)..].to_vec();
        let chosen = match self.0.version_policy.as_ref().and_then(|policy| policy.policy_choice.as_ref()) {
            None => latest(1),
            Some(PolicyChoice::Latest(policy)) => latest(policy.num_versions as usize),
            Some(PolicyChoice::All(_)) => latest(usize::MAX),
            Some(PolicyChoice::Specific(policy)) => {
                if let Some(version) =
                    policy.versions.iter().find(|&&version| !present.contains(&version.cast_unsigned()))
                {
                    return Err(wrong(format_args!("asks for version {version}, which has no folder")));
                }
                present.iter().copied().filter(|version| policy.versions.contains(&version.cast_signed())).collect()
            }
        };
        if chosen.is_empty() { Err(wrong("has a version_policy that leaves no version")) } else { Ok(chosen) }
    }

    pub fn instances(&self) -> usize {
        self.0.instance_group.iter().map(|group| group.count.max(1) as usize).sum::<usize>().max(1)
    }

    pub fn max_batch(&self) -> usize {
        self.0.max_batch_size as usize
    }

    pub fn parameters(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.parameters.iter().map(|(key, value)| (&key[..], &value.string_value[..]))
    }

    pub(crate) fn sequence_batching(&self) -> Option<&ModelSequenceBatching> {
        match &self.0.scheduling_choice {
            Some(SchedulingChoice::SequenceBatching(batching)) => Some(batching),
            _ => None,
        }
    }

    /// Refuses any of `keys` that it sets, since they mean nothing for `what`.
    pub fn refuse(&self, keys: &[&str], what: &str) -> Result<()> {
        let config = &self.0;
        let is_set = |key: &&&str| match **key {
            "dynamic_batching" => matches!(config.scheduling_choice, Some(SchedulingChoice::DynamicBatching(_))),
            "sequence_batching" => self.sequence_batching().is_some(),
            "instance_group" => self.instances() > 1,
            "parameters" => !config.parameters.is_empty(),
            "default_model_filename" => !config.default_model_filename.is_empty(),
            "model_transaction_policy" => config.model_transaction_policy.is_some_and(|policy| policy.decoupled),
            other => unreachable!("{other} is no key"),
        };
        keys.iter()
            .find(is_set)
            .map_or(Ok(()), |key| Err(wrong(format_args!("sets {key}, which does not apply to {what}"))))
    }

    /// `None` if it asks for no batching of requests.
    pub fn batch_policy(&self, most_size: usize) -> Result<Option<BatchPolicy>> {
        let mut policy = BatchPolicy::eager(most_size);
        let (preferred, delay) = match &self.0.scheduling_choice {
            Some(SchedulingChoice::DynamicBatching(_)) if most_size == 0 => {
                return Err(wrong("has dynamic_batching, which needs a max_batch_size above 0"));
            }
            Some(SchedulingChoice::DynamicBatching(batching)) => {
                let queue = batching.default_queue_policy.unwrap_or_default();
                policy.timeout =
                    Some(Duration::from_micros(queue.default_timeout_microseconds)).filter(|time| !time.is_zero());
                policy.most_waiting =
                    Some(queue.max_queue_size as usize).filter(|&most| most > 0).unwrap_or(policy.most_waiting);
                (&batching.preferred_batch_size[..], batching.max_queue_delay_microseconds)
            }
            Some(SchedulingChoice::SequenceBatching(batching)) => match &batching.strategy_choice {
                Some(StrategyChoice::Oldest(oldest)) => {
                    let candidates = usize::try_from(oldest.max_candidate_sequences).ok().filter(|&most| most > 0);
                    policy.most_size = most_size.min(candidates.unwrap_or(most_size));
                    (&oldest.preferred_batch_size[..], oldest.max_queue_delay_microseconds)
                }
                Some(StrategyChoice::Direct(direct)) => (&[][..], direct.max_queue_delay_microseconds),
                None => (&[][..], 0),
            },
            _ => return Ok(None),
        };
        policy.preferred_sizes = preferred.iter().map(|&size| size.max(0) as usize).collect();
        if !policy.preferred_sizes.iter().all(|size| (1..=most_size).contains(size)) {
            return Err(wrong(format_args!("has a preferred_batch_size that is not from 1 to {most_size}")));
        }
        Ok(Some(BatchPolicy { most_delay: Duration::from_micros(delay), ..policy }))
    }
}
