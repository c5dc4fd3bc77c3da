//! Sequence batching: each sequence's requests take turns, and its state is kept between them.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hone_io::IoContext;
use serde_json::{Value, json};
use tokio::sync::OwnedMutexGuard;

use crate::config::{spec, wrong};
use crate::proto::ModelSequenceBatching;
use crate::proto::model_sequence_batching::control::Kind;
use crate::proto::model_sequence_batching::initial_state::StateData;
use crate::proto::model_sequence_batching::{ControlInput, State};
use crate::repository::file_in;
use crate::{DataType, Error, Result, Signature, Tensor, TensorSpec, lock};

const MAX_SEQUENCES: usize = 1024;
const MAX_STATE_BYTES: usize = 16 << 20;
/// Triton's.
const DEFAULT_IDLE: Duration = Duration::from_secs(1);

/// A request's place in its sequence.
#[derive(Clone, Debug)]
pub struct SequenceStep {
    /// Who sent it. No one else can reach the sequence.
    pub owner: String,
    /// A number or a string.
    pub id: Value,
    pub is_first: bool,
    pub is_last: bool,
}

type OwnerAndId = (String, String);

struct Control {
    spec: TensorSpec,
    kind: Kind,
    false_and_true: Value,
}

struct Kept {
    input: TensorSpec,
    output_name: String,
    initial: Tensor,
}

struct Sequence {
    /// `None` before its start and after its end.
    state: Option<Vec<Tensor>>,
    last_used: Instant,
}

pub(crate) struct Sequences {
    controls: Vec<Control>,
    kept: Vec<Kept>,
    has_batch: bool,
    most_idle: Duration,
    open: Mutex<HashMap<OwnerAndId, Arc<tokio::sync::Mutex<Sequence>>>>,
}

/// If it is dropped unfinished, the sequence is as it was.
pub(crate) struct Turn<'a> {
    all: &'a Sequences,
    step: &'a SequenceStep,
    sequence: OwnedMutexGuard<Sequence>,
}

fn control(input: &ControlInput) -> Result<Control> {
    let (name, [control]) = (&input.name, &input.control[..]) else {
        return Err(wrong(format_args!("must have one control for {}", input.name)));
    };
    let (datatype, false_and_true) =
        match (&control.int32_false_true[..], &control.fp32_false_true[..], &control.bool_false_true[..]) {
            ([], [], []) if control.kind() == Kind::ControlSequenceCorrid => {
                (spec(name, control.data_type(), &[])?.datatype, Value::Null)
            }
            (pair @ [_, _], [], []) => (DataType::I32, json!(pair)),
            ([], pair @ [_, _], []) => (DataType::F32, json!(pair)),
            ([], [], pair @ [_, _]) => (DataType::Bool, json!(pair)),
            _ => return Err(wrong(format_args!("must give one pair of values, false and true, for {name}"))),
        };
    Ok(Control { spec: TensorSpec::new(name, datatype, &[1]), kind: control.kind(), false_and_true })
}

/// Without an `initial_state` it starts as zeros, with a size of 1 wherever that may vary.
fn kept(state: &State, has_batch: bool, folder: &Path) -> Result<Kept> {
    let (input, first) = (spec(&state.input_name, state.data_type(), &state.dims)?, state.initial_state.first());
    let dims = first.map_or(&input.dims, |first| &first.dims).iter().map(|&dim| usize::try_from(dim).unwrap_or(1));
    let shape: Vec<_> = has_batch.then_some(1).into_iter().chain(dims).collect();
    let len = shape.iter().fold(input.datatype.size(), |len, &dim| len.saturating_mul(dim));
    let is_alike = first.is_none_or(|first| first.data_type == state.data_type)
        && crate::signature::fits(&shape[has_batch.into()..], &input.dims);
    if len > MAX_STATE_BYTES || !is_alike || state.initial_state.len() > 1 {
        return Err(wrong(format_args!(
            "may have one initial_state for {}, of its type and dims and up to 16 MiB",
            input.name
        )));
    }
    let bytes = match first.and_then(|first| first.state_data.as_ref()) {
        Some(StateData::DataFile(name)) => {
            let path = file_in(&folder.join("initial_state"), name)?;
            std::fs::read(&path).doing("read", &path)?
        }
        _ => vec![0; len],
    };
    let initial = Tensor::new(&input.name, input.datatype, shape, bytes)?;
    Ok(Kept { input, output_name: state.output_name.clone(), initial })
}

impl Sequences {
    pub(crate) fn new(config: &ModelSequenceBatching, signature: &Signature, folder: &Path) -> Result<Self> {
        let (has_batch, idle) = (signature.max_batch > 0, Duration::from_micros(config.max_sequence_idle_microseconds));
        Ok(Self {
            controls: config.control_input.iter().map(control).collect::<Result<_>>()?,
            kept: config.state.iter().map(|state| kept(state, has_batch, folder)).collect::<Result<_>>()?,
            has_batch,
            most_idle: if idle.is_zero() { DEFAULT_IDLE } else { idle },
            open: Mutex::default(),
        })
    }

    /// The inputs that it supplies, and the outputs that it keeps.
    pub(crate) fn tensors(&self) -> (Vec<TensorSpec>, Vec<TensorSpec>) {
        let inputs = self.controls.iter().map(|control| &control.spec).chain(self.kept.iter().map(|kept| &kept.input));
        let output = |kept: &Kept| TensorSpec { name: kept.output_name.clone(), ..kept.input.clone() };
        (inputs.cloned().collect(), self.kept.iter().map(output).collect())
    }

    /// Turns go in the order of asking.
    pub(crate) async fn wait_for_turn<'a>(&'a self, step: Option<&'a SequenceStep>) -> Result<Turn<'a>> {
        let step =
            step.ok_or_else(|| Error::Request("this model keeps state, so a request needs a sequence_id".into()))?;
        let not_open = || {
            let (id, idle) = (&step.id, self.most_idle);
            Error::Request(format!(
                "the sequence {id} has not started, has ended, or was idle for over {idle:?}; send sequence_start"
            ))
        };
        let sequence = {
            let (mut open, key) = (lock(&self.open), (step.owner.clone(), step.id.to_string()));
            let is_live =
                |sequence: &Sequence| sequence.state.is_some() && sequence.last_used.elapsed() <= self.most_idle;
            open.retain(|_, held| {
                Arc::strong_count(held) > 1 || held.try_lock().is_ok_and(|sequence| is_live(&sequence))
            });
            match open.contains_key(&key) {
                false if !step.is_first => return Err(not_open()),
                false if open.len() >= MAX_SEQUENCES => {
                    return Err(Error::Overloaded(format!("{MAX_SEQUENCES} sequences are open")));
                }
                _ => Arc::clone(
                    open.entry(key)
                        .or_insert_with(|| Arc::new(Sequence { state: None, last_used: Instant::now() }.into())),
                ),
            }
        };
        let sequence = sequence.lock_owned().await;
        if step.is_first || sequence.state.is_some() { Ok(Turn { all: self, step, sequence }) } else { Err(not_open()) }
    }
}

impl Turn<'_> {
    pub(crate) fn inputs(&self) -> Result<Vec<Tensor>> {
        let control = |Control { spec, kind, false_and_true }: &Control| {
            let value = match kind {
                Kind::ControlSequenceStart => &false_and_true[usize::from(self.step.is_first)],
                Kind::ControlSequenceEnd => &false_and_true[usize::from(self.step.is_last)],
                Kind::ControlSequenceReady => &false_and_true[1],
                Kind::ControlSequenceCorrid => &self.step.id,
            };
            Tensor::of_json(&spec.name, spec.datatype, vec![1; 1 + usize::from(self.all.has_batch)], value)
        };
        let initial = || self.all.kept.iter().map(|kept| kept.initial.clone()).collect();
        let state = self.sequence.state.clone().filter(|_| !self.step.is_first).unwrap_or_else(initial);
        self.all.controls.iter().map(control).chain(state.into_iter().map(Ok)).collect()
    }

    pub(crate) fn finish(&mut self, outputs: &[Tensor]) {
        let next = |kept: &Kept| {
            Some(outputs.iter().find(|output| output.name == kept.output_name)?.clone().renamed(&kept.input.name))
        };
        self.sequence.state = (!self.step.is_last).then(|| self.all.kept.iter().filter_map(next).collect());
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.sequence.last_used = Instant::now();
    }
}
