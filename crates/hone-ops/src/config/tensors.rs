//! The tensors in a config.

use std::path::Path;

use super::{Backend, Config, wrong};
use crate::proto::{self, ModelConfig, ModelInput, ModelOutput, ModelTensorReshape};
use crate::repository::file_in;
use crate::{DataType, Result, Signature, TensorSpec};

const MAX_LABEL_BYTES: u64 = 16_000_000;

pub(crate) fn spec(name: &str, code: proto::DataType, dims: &[i64]) -> Result<TensorSpec> {
    match DataType::of_config(code) {
        Some(datatype) if !name.is_empty() && dims.iter().all(|&dim| dim == -1 || (1..1 << 31).contains(&dim)) => {
            Ok(TensorSpec::new(name, datatype, dims))
        }
        _ => Err(wrong(format_args!(
            "needs a name, a data_type, and dims that are positive or -1, for the tensor {name:?}"
        ))),
    }
}

fn with_reshape(spec: TensorSpec, reshape: Option<&ModelTensorReshape>) -> Result<TensorSpec> {
    let outline = |dims: &[i64]| {
        let fixed = dims.iter().filter(|&&dim| dim != -1).fold(1i64, |all, &dim| all.saturating_mul(dim.max(0)));
        (fixed, dims.iter().filter(|&&dim| dim == -1).count())
    };
    match reshape.map(|reshape| reshape.shape.clone()) {
        Some(other) if outline(&other) != outline(&spec.dims) => {
            Err(wrong(format_args!("reshapes {} from {:?} to {other:?}, which has another size", spec.name, spec.dims)))
        }
        reshape => Ok(TensorSpec { reshape, ..spec }),
    }
}

impl Config {
    /// What it declares. Files of labels are in the model's `folder`.
    pub fn signature(&self, folder: &Path) -> Result<Signature> {
        let input = |input: &ModelInput| {
            let spec = with_reshape(spec(&input.name, input.data_type(), &input.dims)?, input.reshape.as_ref())?;
            Ok(TensorSpec { is_optional: input.optional, ..spec })
        };
        let output = |output: &ModelOutput| {
            let mut spec =
                with_reshape(spec(&output.name, output.data_type(), &output.dims)?, output.reshape.as_ref())?;
            if !output.label_filename.is_empty() {
                let text = hone_io::read_text(&file_in(folder, &output.label_filename)?, MAX_LABEL_BYTES)?;
                spec.labels = text.lines().map(str::to_owned).collect();
            }
            Ok(spec)
        };
        Ok(Signature {
            max_batch: self.max_batch(),
            inputs: self.0.input.iter().map(input).collect::<Result<_>>()?,
            outputs: self.0.output.iter().map(output).collect::<Result<_>>()?,
        })
    }

    /// With what it left out filled in from the model that was loaded.
    pub fn completed(&self, name: &str, backend: Backend, signature: &Signature) -> ModelConfig {
        let mut config = ModelConfig { name: name.to_owned(), ..self.0.clone() };
        [config.backend, config.platform] = backend.names().map(str::to_owned);
        for TensorSpec { name, datatype, dims, is_optional, .. } in signature.inputs.iter().cloned() {
            if config.input.iter().all(|input| input.name != name) {
                config.input.push(ModelInput {
                    name,
                    data_type: datatype.config_code(),
                    dims,
                    optional: is_optional,
                    ..Default::default()
                });
            }
        }
        for TensorSpec { name, datatype, dims, .. } in signature.outputs.iter().cloned() {
            if config.output.iter().all(|output| output.name != name) {
                config.output.push(ModelOutput { name, data_type: datatype.config_code(), dims, ..Default::default() });
            }
        }
        config
    }
}
