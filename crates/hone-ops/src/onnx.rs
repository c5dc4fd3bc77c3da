//! An ONNX file, run by `rten`.

use std::path::Path;
use std::sync::Arc;

use hone_io::IoContext;
use rten::{NodeId, RunOptions, ThreadPool, Value};
use rten_onnx::onnx::{ModelProto, ValueInfoProto};
use rten_tensor::{AsView, Layout};

use crate::{DataType, Error, Result, Scalar, Tensor, TensorSpec};

pub(crate) struct Onnx {
    model: rten::Model,
    pool: Arc<ThreadPool>,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
}

pub(crate) struct Port {
    id: NodeId,
    /// With all of its dimensions.
    pub spec: TensorSpec,
    /// Whether the file gives them.
    pub has_shape: bool,
}

fn unreadable(error: impl std::fmt::Display) -> Error {
    Error::Repository(format!("its ONNX file cannot be run: {error}"))
}

fn port(id: NodeId, model: &rten::Model, declared: &[ValueInfoProto]) -> Result<Port> {
    let name = model.node_info(id).and_then(|node| node.name()).unwrap_or_default();
    let info = declared.iter().find(|info| info.name.as_deref() == Some(name));
    let tensor = info.and_then(|info| info.r#type.as_ref()?.tensor_type.as_ref());
    let datatype = match tensor.and_then(|tensor| tensor.elem_type).map(|code| code.0) {
        Some(1) => DataType::F32,
        Some(2) => DataType::U8,
        Some(3) => DataType::I8,
        Some(6) => DataType::I32,
        Some(7) => DataType::I64,
        Some(9) => DataType::Bool,
        Some(10) => DataType::F16,
        _ => {
            return Err(unreadable(format_args!(
                "{name} is not a tensor of FP32, FP16, INT64, INT32, INT8, UINT8 or BOOL"
            )));
        }
    };
    let shape = tensor.and_then(|tensor| tensor.shape.as_ref());
    let dims: Vec<_> = shape
        .iter()
        .flat_map(|shape| &shape.dim)
        .map(|dim| dim.dim_value.filter(|&size| size > 0).unwrap_or(-1))
        .collect();
    Ok(Port { id, spec: TensorSpec::new(name, datatype, &dims), has_shape: shape.is_some() })
}

impl Onnx {
    pub(crate) fn load(path: &Path, threads: usize) -> Result<Self> {
        // `rten` narrows types as it loads, so the file's own are read apart.
        let file = ModelProto::parse_file(std::fs::File::open(path).doing("read", path)?).map_err(unreadable)?;
        let (inputs, outputs) = file.graph.map(|graph| (graph.input, graph.output)).unwrap_or_default();
        let model = rten::Model::load_file(path).map_err(unreadable)?;
        let ports = |ids: &[NodeId], declared: &[ValueInfoProto]| {
            ids.iter().map(|&id| port(id, &model, declared)).collect::<Result<Vec<_>>>()
        };
        let (inputs, outputs) = (ports(model.input_ids(), &inputs)?, ports(model.output_ids(), &outputs)?);
        if outputs.is_empty() {
            return Err(unreadable("it has no graph with an output"));
        }
        Ok(Self { model, pool: Arc::new(ThreadPool::with_num_threads(threads)), inputs, outputs })
    }

    /// Gives the outputs named in `wanted`.
    pub(crate) fn run(&self, inputs: &[Tensor], wanted: &[String]) -> Result<Vec<Tensor>> {
        let given = self
            .inputs
            .iter()
            .filter_map(|port| Some((port.id, inputs.iter().find(|input| input.name == port.spec.name)?)));
        let given = given.map(|(id, input)| Ok((id, to_value(input)?.into()))).collect::<Result<_>>()?;
        let ports: Vec<_> = self.outputs.iter().filter(|port| wanted.contains(&port.spec.name)).collect();
        let options = RunOptions::default().with_thread_pool(Some(Arc::clone(&self.pool)));
        let ids: Vec<_> = ports.iter().map(|port| port.id).collect();
        // Some operators panic on a value, such as a division that overflows.
        let values =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| self.model.run(given, &ids, Some(options))));
        let values = values
            .map_err(|_| "an operator failed".to_owned())
            .and_then(|values| values.map_err(|error| error.to_string()));
        // The graph loaded, so the likely cause is a value or a size in the request.
        let values =
            values.map_err(|error| Error::Request(format!("the model cannot run on these inputs: {error}")))?;
        ports.iter().zip(values).map(|(port, value)| of_value(value, &port.spec)).collect()
    }
}

fn to_value(tensor: &Tensor) -> Result<Value> {
    let (shape, bytes) = (tensor.shape(), tensor.bytes().iter());
    let whole = |scalar: Scalar| scalar.as_whole().and_then(|whole| i32::try_from(whole).ok());
    Ok(match tensor.datatype() {
        DataType::U8 => rten_tensor::Tensor::from_data(shape, bytes.copied().collect::<Vec<_>>()).into(),
        DataType::I8 => {
            rten_tensor::Tensor::from_data(shape, bytes.map(|byte| byte.cast_signed()).collect::<Vec<_>>()).into()
        }
        float if float.is_float() => rten_tensor::Tensor::from_data(
            shape,
            tensor.scalars().map(|value| value.as_f64() as f32).collect::<Vec<_>>(),
        )
        .into(),
        _ => {
            let too_wide = || {
                Error::Request(format!(
                    "the input {} has a value beyond 32 bits, in which ONNX models compute here",
                    tensor.name
                ))
            };
            rten_tensor::Tensor::from_data(
                shape,
                tensor.scalars().map(whole).collect::<Option<Vec<_>>>().ok_or_else(too_wide)?,
            )
            .into()
        }
    })
}

fn of_value(value: Value, spec: &TensorSpec) -> Result<Tensor> {
    let (name, datatype, shape) = (&spec.name, spec.datatype, value.shape().to_vec());
    let whole = |value: i32| Scalar::Whole(value.into());
    match value {
        Value::FloatTensor(all) if datatype == DataType::F32 => Tensor::of_floats(name, shape, &all.into_data()),
        Value::FloatTensor(all) => {
            Tensor::of_scalars(name, datatype, shape, all.iter().map(|&value| Scalar::Float(value.into())))
        }
        Value::Int32Tensor(all) => Tensor::of_scalars(name, datatype, shape, all.iter().map(|&value| whole(value))),
        Value::Int8Tensor(all) => {
            Tensor::of_scalars(name, datatype, shape, all.iter().map(|&value| whole(value.into())))
        }
        Value::UInt8Tensor(all) => {
            Tensor::of_scalars(name, datatype, shape, all.iter().map(|&value| whole(value.into())))
        }
        _ => Err(Error::Failed(format!("its output {name} is not a tensor"))),
    }
}
