//! An ONNX model as its config has it served: checked, reshaped, batched, and with any state kept for it.

use std::path::Path;
use std::sync::Arc;

use crate::config::wrong;
use crate::onnx::{Onnx, Port};
use crate::sequences::Sequences;
use crate::signature::{fits, names};
use crate::{
    BatchPolicy, Batcher, Done, Entry, Error, Result, SequenceStep, Signature, Statistics, Tensor, TensorSpec, Work,
};

pub struct TensorModel {
    pub signature: Signature,
    batcher: Batcher<Inputs>,
    sequences: Option<Sequences>,
}

/// One request's, in the order of their names.
struct Inputs {
    tensors: Vec<Tensor>,
    rows: usize,
}

impl Work for Inputs {
    type Output = Vec<Tensor>;

    fn size(&self) -> usize {
        self.rows
    }

    fn can_join(&self, other: &Self) -> bool {
        self.tensors.iter().zip(&other.tensors).all(|(own, other)| own.shape().get(1..) == other.shape().get(1..))
    }
}

impl TensorModel {
    /// `path` is that of one of the entry's versions.
    pub fn load(entry: &Entry, path: &Path, threads: usize, statistics: Arc<Statistics>) -> Result<Self> {
        let config = &entry.config;
        config.refuse(&["model_transaction_policy"], "an ONNX model")?;
        let threads = config.parameters().try_fold(threads, |threads, (key, value)| match (key, value.parse()) {
            ("intra_op_thread_count", Ok(0)) | ("inter_op_thread_count", Ok(0 | 1)) => Ok(threads),
            ("intra_op_thread_count", Ok(count @ ..=1024)) => Ok(count),
            _ => Err(wrong(format_args!(
                "has the parameter {key} = {value:?}; an ONNX model takes only intra_op_thread_count, up to 1024"
            ))),
        })?;
        let (mut signature, policy) = (config.signature(&entry.folder)?, config.batch_policy(config.max_batch())?);
        let sequences = config
            .sequence_batching()
            .map(|batching| Sequences::new(batching, &signature, &entry.folder))
            .transpose()?;
        let (own_inputs, own_outputs) = sequences.as_ref().map(Sequences::tensors).unwrap_or_default();
        let (onnx, has_batch) = (Arc::new(Onnx::load(path, threads)?), signature.max_batch > 0);
        reconcile(&mut signature.inputs, &own_inputs, &onnx.inputs, has_batch, true)?;
        reconcile(&mut signature.outputs, &own_outputs, &onnx.outputs, has_batch, false)?;
        let wanted: Vec<_> = signature.outputs.iter().chain(&own_outputs).map(|spec| spec.name.clone()).collect();
        let instance = move |batch: &[Inputs]| run_batch(&onnx, batch, &wanted, has_batch);
        let batcher =
            Batcher::start(policy.unwrap_or(BatchPolicy::eager(0)), statistics, vec![instance; config.instances()])?;
        Ok(Self { signature, batcher, sequences })
    }

    pub fn activity(&self) -> (usize, usize) {
        self.batcher.activity()
    }

    /// A model without state takes no notice of `step`, which may be meant for another in its ensemble.
    pub async fn infer(&self, mut inputs: Vec<Tensor>, step: Option<&SequenceStep>) -> Result<Done<Vec<Tensor>>> {
        let (signature, rows) = (&self.signature, self.signature.check(&inputs)?);
        for spec in &signature.inputs {
            if let Some((to, at)) = spec.reshape.as_ref().zip(inputs.iter().position(|input| input.name == spec.name)) {
                let reshaped = signature.reshape(inputs.remove(at), &spec.dims, to)?;
                inputs.push(reshaped);
            }
        }
        let run = async |mut tensors: Vec<Tensor>| {
            tensors.sort_by(|a, b| a.name.cmp(&b.name));
            Ok::<_, Error>(self.batcher.run(vec![Inputs { tensors, rows }]).await?.remove(0))
        };
        let Done { mut output, timing } = match &self.sequences {
            Some(_) if rows > 1 => return Err(Error::Request("a request in a sequence must have a batch of 1".into())),
            Some(sequences) => {
                let mut turn = sequences.wait_for_turn(step).await?;
                inputs.extend(turn.inputs()?);
                let done = run(inputs).await?;
                turn.finish(&done.output);
                done
            }
            None => run(inputs).await?,
        };
        let declared = |spec: &TensorSpec| {
            let tensor = output
                .swap_remove(output.iter().position(|tensor| tensor.name == spec.name).expect("it was asked for"));
            let own_dims = spec.reshape.as_ref().unwrap_or(&spec.dims);
            match fits(tensor.shape(), &signature.whole_dims(own_dims)) {
                true if spec.reshape.is_some() => signature.reshape(tensor, own_dims, &spec.dims),
                true => Ok(tensor),
                false => Err(Error::Failed(format!(
                    "its output {} has the shape {:?}, which is not as its config says",
                    spec.name,
                    tensor.shape()
                ))),
            }
        };
        Ok(Done { output: signature.outputs.iter().map(declared).collect::<Result<_>>()?, timing })
    }
}

fn run_batch(onnx: &Onnx, batch: &[Inputs], wanted: &[String], has_batch: bool) -> Result<Vec<Vec<Tensor>>> {
    let joined = |index| Tensor::stack(&batch.iter().map(|inputs| &inputs.tensors[index]).collect::<Vec<_>>());
    let outputs = onnx.run(&(0..batch[0].tensors.len()).map(joined).collect::<Vec<_>>(), wanted)?;
    if !has_batch {
        return Ok(vec![outputs]);
    }
    let (rows, mut start) = (batch.iter().map(Work::size).sum(), 0);
    if let Some(output) = outputs.iter().find(|output| output.shape().first() != Some(&rows)) {
        return Err(Error::Failed(format!(
            "its output {} has no batch dimension; set max_batch_size to 0",
            output.name
        )));
    }
    let own = |inputs: &Inputs| {
        start += inputs.rows;
        outputs.iter().map(|output| output.rows(start - inputs.rows..start)).collect()
    };
    Ok(batch.iter().map(own).collect())
}

/// Fills `declared` from the file if it is empty, and checks it against the file. `own` are a sequence's tensors.
fn reconcile(
    declared: &mut Vec<TensorSpec>,
    own: &[TensorSpec],
    ports: &[Port],
    has_batch: bool,
    are_inputs: bool,
) -> Result<()> {
    let without_batch = |port: &Port| match (has_batch, &port.spec.dims[..]) {
        (false, dims) | (true, [-1, dims @ ..]) => Ok(dims.to_vec()),
        _ => Err(wrong(format_args!(
            "has a max_batch_size, but the first dimension of {} is fixed; set it to 0",
            port.spec.name
        ))),
    };
    let is_filled = declared.is_empty();
    for port in ports.iter().filter(|port| own.iter().all(|spec| spec.name != port.spec.name)) {
        let is_missing = declared.iter().all(|spec| spec.name != port.spec.name);
        if is_filled && port.has_shape {
            declared.push(TensorSpec { dims: without_batch(port)?, ..port.spec.clone() });
        } else if is_missing && (are_inputs || is_filled) {
            return Err(wrong(format_args!("must declare the tensor {}", port.spec.name)));
        }
    }
    for spec @ TensorSpec { name, .. } in declared.iter().chain(own) {
        let Some(port) = ports.iter().find(|port| port.spec.name == *name) else {
            let known = names(&ports.iter().map(|port| port.spec.clone()).collect::<Vec<_>>());
            return Err(wrong(format_args!("has the tensor {name}, but the file has {known}")));
        };
        if spec.datatype != port.spec.datatype || spec.is_optional {
            return Err(wrong(format_args!("must have {name} as {}, and not optional", port.spec.datatype.name())));
        }
        let (dims, of_file) =
            (spec.reshape.as_ref().unwrap_or(&spec.dims), port.has_shape.then(|| without_batch(port)).transpose()?);
        let differs = |of_file: &Vec<i64>| {
            of_file.len() != dims.len() || of_file.iter().zip(dims).any(|(&fixed, &dim)| fixed != -1 && fixed != dim)
        };
        if let Some(of_file) = of_file.filter(differs) {
            return Err(wrong(format_args!("gives {name} the dims {dims:?}, but the file has {of_file:?}")));
        }
    }
    Ok(())
}
