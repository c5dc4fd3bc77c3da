//! Models chained in one request. Steps whose inputs are ready run together.

use std::collections::{HashMap, HashSet};

use futures_util::future::try_join_all;

use crate::config::wrong;
use crate::proto::model_config::SchedulingChoice;
use crate::proto::model_ensembling::Step;
use crate::signature::names;
use crate::{Entry, Error, Result, Signature, Tensor, TensorSpec};

/// The model of a step.
#[derive(Clone, Copy, Debug)]
pub struct Member<'a> {
    pub name: &'a str,
    /// `None` for the latest.
    pub version: Option<u64>,
}

pub struct Ensemble {
    pub signature: Signature,
    /// Each needs only what the request and the earlier ones give.
    waves: Vec<Vec<Step>>,
}

fn member(step: &Step) -> Member<'_> {
    Member { name: &step.model_name, version: u64::try_from(step.model_version).ok().filter(|&version| version > 0) }
}

impl Ensemble {
    pub fn new(entry: &Entry) -> Result<Self> {
        entry.config.refuse(
            &["instance_group", "parameters", "default_model_filename", "model_transaction_policy"],
            "an ensemble",
        )?;
        let (signature, mut waves) = (entry.config.signature(&entry.folder)?, Vec::new());
        let mut left = match &entry.config.0.scheduling_choice {
            Some(SchedulingChoice::EnsembleScheduling(ensemble)) if !ensemble.step.is_empty() => ensemble.step.clone(),
            _ => return Err(wrong("has no step")),
        };
        if signature.outputs.is_empty()
            || signature.inputs.iter().chain(&signature.outputs).any(|spec| spec.reshape.is_some())
        {
            return Err(wrong("must declare an ensemble's outputs, and cannot reshape its tensors"));
        }
        let mut known: HashSet<_> = signature.inputs.iter().map(|spec| spec.name.clone()).collect();
        while !left.is_empty() {
            let wave: Vec<_> =
                left.extract_if(.., |step| step.input_map.values().all(|name| known.contains(name))).collect();
            if let Some(name) = left
                .iter()
                .flat_map(|step| step.input_map.values())
                .find(|name| wave.is_empty() && !known.contains(*name))
            {
                return Err(wrong(format_args!("uses the tensor {name}, which nothing gives before it is needed")));
            }
            if let Some(name) =
                wave.iter().flat_map(|step| step.output_map.values()).find(|&name| !known.insert(name.clone()))
            {
                return Err(wrong(format_args!("has the tensor {name} given twice")));
            }
            waves.push(wave);
        }
        match signature.outputs.iter().find(|spec| !known.contains(&spec.name)) {
            Some(spec) => Err(wrong(format_args!("has the output {}, which no step gives", spec.name))),
            None => Ok(Self { signature, waves }),
        }
    }

    pub fn members(&self) -> impl Iterator<Item = Member<'_>> {
        self.waves.iter().flatten().map(member)
    }

    /// Checks names and types along every connection. `signatures` are those of its members, in their order.
    pub fn check(&self, signatures: &[&Signature]) -> Result<()> {
        let mut types = HashMap::new();
        let mut connect =
            |tensor: &String, spec: &TensorSpec| match *types.entry(tensor.clone()).or_insert(spec.datatype) {
                first if first == spec.datatype => Ok(()),
                first => Err(wrong(format_args!(
                    "has the tensor {tensor} as both {} and {}",
                    first.name(),
                    spec.datatype.name()
                ))),
            };
        self.signature.inputs.iter().chain(&self.signature.outputs).try_for_each(|spec| connect(&spec.name, spec))?;
        for (step @ Step { model_name, .. }, signature) in self.waves.iter().flatten().zip(signatures) {
            for (map, specs) in [(&step.input_map, &signature.inputs), (&step.output_map, &signature.outputs)] {
                for (own, tensor) in map {
                    let unknown = || wrong(format_args!("maps {own} of {model_name}, which has only {}", names(specs)));
                    connect(tensor, specs.iter().find(|spec| spec.name == *own).ok_or_else(unknown)?)?;
                }
            }
            if let Some(spec) =
                signature.inputs.iter().find(|spec| !spec.is_optional && !step.input_map.contains_key(&spec.name))
            {
                return Err(wrong(format_args!("does not map the input {} of {model_name}", spec.name)));
            }
        }
        Ok(())
    }

    /// `call` runs a member.
    pub async fn infer<'a, E, F>(
        &'a self,
        inputs: Vec<Tensor>,
        call: impl Fn(Member<'a>, Vec<Tensor>) -> F,
    ) -> Result<Vec<Tensor>, E>
    where
        E: From<Error>,
        F: Future<Output = Result<Vec<Tensor>, E>>,
    {
        self.signature.check(&inputs)?;
        let mut tensors: HashMap<_, _> = inputs.into_iter().map(|input| (input.name.clone(), input)).collect();
        for wave in &self.waves {
            let mut calls = Vec::new();
            for step in wave {
                let inputs =
                    step.input_map.iter().filter_map(|(own, name)| Some(tensors.get(name)?.clone().renamed(own)));
                calls.push(call(member(step), inputs.collect()));
            }
            let results = try_join_all(calls).await?;
            for (step, outputs) in wave.iter().zip(results) {
                let mapped =
                    outputs.into_iter().filter_map(|output| Some((step.output_map.get(&output.name)?, output)));
                tensors.extend(mapped.map(|(name, output)| (name.clone(), output.renamed(name))));
            }
        }
        let lacks = |name: &str| {
            Error::Failed(format!("no step gave {name}; a member has changed, so load the ensemble again"))
        };
        self.signature
            .outputs
            .iter()
            .map(|spec| tensors.remove(&spec.name).ok_or_else(|| lacks(&spec.name).into()))
            .collect()
    }
}
