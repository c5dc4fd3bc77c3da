//! Tensors and parameters in gRPC's messages.

use std::collections::HashMap;

use hone_ops::proto::infer_parameter::Choice;
use hone_ops::proto::{
    InferParameter, InferTensor, ModelInferRequest, ModelInferResponse, RepositoryParameter, repository_parameter,
};
use hone_ops::{DataType, Scalar, Tensor};
use serde_json::{Map, Value};

use crate::call::Call;
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::kserve::infer::{Inference, Wanted};
use crate::kserve::json::datatype;

fn parameters(all: HashMap<String, InferParameter>) -> Fields {
    let value = |choice| match choice {
        Choice::Flag(flag) => Value::from(flag),
        Choice::Signed(whole) => whole.into(),
        Choice::Unsigned(whole) => whole.into(),
        Choice::Float(float) => float.into(),
        Choice::Text(text) => text.into(),
    };
    all.into_iter().filter_map(|(name, parameter)| Some((name, value(parameter.choice?)))).collect::<Map<_, _>>().into()
}

pub(super) fn repository_parameters(all: HashMap<String, RepositoryParameter>) -> Fields {
    let value = |choice| match choice {
        repository_parameter::Choice::Flag(flag) => Value::from(flag),
        repository_parameter::Choice::Signed(whole) => whole.into(),
        repository_parameter::Choice::Text(text) => text.into(),
        repository_parameter::Choice::File(_) => Value::Array(Vec::new()),
    };
    all.into_iter().filter_map(|(name, parameter)| Some((name, value(parameter.choice?)))).collect::<Map<_, _>>().into()
}

fn tensor(input: InferTensor, raw: Option<Vec<u8>>) -> Result<Tensor> {
    let (name, datatype) = (&input.name, datatype(&input.datatype)?);
    parameters(input.parameters).refuse(&[("shared_memory_region", &[])])?;
    let shape = input.shape.iter().map(|&dim| usize::try_from(dim)).collect::<Result<_, _>>();
    let shape = shape.map_err(|_| ApiError::bad_request(format!("the input {name:.64} has a negative size")))?;
    Ok(match (raw, input.contents.unwrap_or_default()) {
        (Some(bytes), contents) if contents == Default::default() => Tensor::new(name, datatype, shape, bytes)?,
        (Some(_), _) => return Err(ApiError::bad_request("a request has either contents or raw_input_contents")),
        (None, contents) if datatype == DataType::Bytes => Tensor::of_strings(name, shape, contents.bytes_contents)?,
        (None, all) => {
            let narrow =
                all.bool_contents.into_iter().map(i128::from).chain(all.int_contents.into_iter().map(i128::from));
            let wide =
                all.int64_contents.into_iter().map(i128::from).chain(all.uint64_contents.into_iter().map(i128::from));
            let wholes = narrow.chain(all.uint_contents.into_iter().map(i128::from)).chain(wide).map(Scalar::Whole);
            let floats = all.fp32_contents.into_iter().map(f64::from).chain(all.fp64_contents).map(Scalar::Float);
            Tensor::of_scalars(name, datatype, shape, wholes.chain(floats))?
        }
    })
}

/// With the fields that every answer starts with.
pub(super) fn read(
    request: ModelInferRequest,
    call: &Call,
    streams: Option<bool>,
) -> Result<(Inference, ModelInferResponse)> {
    let model = call.app.models.route_to(call, &request.model_name, &request.model_version)?;
    if ![0, request.inputs.len()].contains(&request.raw_input_contents.len()) {
        return Err(ApiError::bad_request("raw_input_contents must have one entry for each input"));
    }
    let mut raw = request.raw_input_contents.into_iter();
    let inputs = request.inputs.into_iter().map(|input| tensor(input, raw.next())).collect::<Result<Vec<_>>>()?;
    if call.app.options.logs_prompts {
        call.note_prompt(
            inputs.iter().filter_map(|input| input.texts().ok()).flatten().collect::<Vec<_>>().join("\n").as_bytes(),
        );
    }
    let wanted = request
        .outputs
        .into_iter()
        .map(|output| Wanted::new(output.name, parameters(output.parameters)))
        .collect::<Result<_>>()?;
    let head = ModelInferResponse {
        model_name: model.name.clone(),
        model_version: model.version.to_string(),
        id: request.id,
        ..Default::default()
    };
    Ok((Inference { model, inputs, parameters: parameters(request.parameters), wanted, streams }, head))
}

/// In a stream, an answer says whether it `is_last`.
pub(super) fn write(head: ModelInferResponse, outputs: Vec<Tensor>, is_last: Option<bool>) -> ModelInferResponse {
    let describe = |output: &Tensor| InferTensor {
        name: output.name.clone(),
        datatype: output.datatype().name().into(),
        shape: output.shape().iter().map(|&dim| dim as i64).collect(),
        ..InferTensor::default()
    };
    let last = |is_last| ("triton_final_response".to_owned(), InferParameter { choice: Some(Choice::Flag(is_last)) });
    ModelInferResponse {
        parameters: is_last.map(last).into_iter().collect(),
        outputs: outputs.iter().map(describe).collect(),
        raw_output_contents: outputs.iter().map(|output| output.bytes().to_vec()).collect(),
        ..head
    }
}
