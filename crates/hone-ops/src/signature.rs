//! The tensors that a model takes and gives, and the check of a request against them.

use crate::{DataType, Error, Result, Tensor};

#[derive(Clone, Debug, PartialEq)]
pub struct TensorSpec {
    pub name: String,
    pub datatype: DataType,
    /// Without a batch dimension. -1 stands for any size.
    pub dims: Vec<i64>,
    /// The dimensions that the model itself uses, if they differ.
    pub reshape: Option<Vec<i64>>,
    pub is_optional: bool,
    /// The names of an output's classes.
    pub labels: Vec<String>,
}

impl TensorSpec {
    pub fn new(name: &str, datatype: DataType, dims: &[i64]) -> Self {
        Self {
            name: name.to_owned(),
            datatype,
            dims: dims.to_vec(),
            reshape: None,
            is_optional: false,
            labels: Vec::new(),
        }
    }

    pub fn optional(self) -> Self {
        Self { is_optional: true, ..self }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Signature {
    /// Above zero, every tensor has a batch dimension before its own.
    pub max_batch: usize,
    pub inputs: Vec<TensorSpec>,
    pub outputs: Vec<TensorSpec>,
}

pub(crate) fn fits(shape: &[usize], dims: &[i64]) -> bool {
    shape.len() == dims.len() && shape.iter().zip(dims).all(|(&size, &dim)| dim == -1 || size as i64 == dim)
}

pub(crate) fn names(specs: &[TensorSpec]) -> String {
    specs.iter().map(|spec| &spec.name[..]).collect::<Vec<_>>().join(", ")
}

impl Signature {
    /// With the batch dimension.
    pub fn whole_dims(&self, dims: &[i64]) -> Vec<i64> {
        (self.max_batch > 0).then_some(-1).into_iter().chain(dims.iter().copied()).collect()
    }

    pub fn output(&self, name: &str) -> Result<&TensorSpec> {
        let unknown =
            || Error::Request(format!("there is no output {name:.64}; the model gives {}", names(&self.outputs)));
        self.outputs.iter().find(|spec| spec.name == name).ok_or_else(unknown)
    }

    /// Checks names and types, but not shapes.
    pub fn check_names(&self, inputs: &[Tensor]) -> Result<()> {
        let refuse = |problem: String| Err(Error::Request(problem));
        for (index, input @ Tensor { name, .. }) in inputs.iter().enumerate() {
            let Some(spec) = self.inputs.iter().find(|spec| spec.name == *name) else {
                return refuse(format!("there is no input {name:.64}; the model takes {}", names(&self.inputs)));
            };
            if inputs[..index].iter().any(|earlier| earlier.name == *name) {
                return refuse(format!("the input {name} is given twice"));
            }
            if input.datatype() != spec.datatype {
                return refuse(format!(
                    "the input {name} is {}, but must be {}",
                    input.datatype().name(),
                    spec.datatype.name()
                ));
            }
        }
        match self.inputs.iter().find(|spec| !spec.is_optional && inputs.iter().all(|input| input.name != spec.name)) {
            Some(spec) => refuse(format!("the input {} is required", spec.name)),
            None => Ok(()),
        }
    }

    /// Gives the size of the batch, which is 1 for a model without one.
    pub fn check(&self, inputs: &[Tensor]) -> Result<usize> {
        self.check_names(inputs)?;
        let first = inputs.first().and_then(|input| input.shape().first());
        let batch = first.copied().filter(|_| self.max_batch > 0).unwrap_or(1);
        for (spec, input) in
            self.inputs.iter().filter_map(|spec| Some((spec, inputs.iter().find(|input| input.name == spec.name)?)))
        {
            let (name, shape, dims) = (&spec.name, input.shape(), self.whole_dims(&spec.dims));
            if !fits(shape, &dims) {
                return Err(Error::Request(format!(
                    "the input {name} has the shape {shape:?}, but must have {dims:?}"
                )));
            }
            if self.max_batch > 0 && (shape[0] != batch || !(1..=self.max_batch).contains(&batch)) {
                let (size, most) = (shape[0], self.max_batch);
                return Err(Error::Request(format!(
                    "the input {name} has a batch of {size}, but all must have one size from 1 to {most}"
                )));
            }
        }
        Ok(batch)
    }

    /// Gives a tensor of the dimensions `from` those of `to`. Sizes that vary keep their order.
    pub(crate) fn reshape(&self, tensor: Tensor, from: &[i64], to: &[i64]) -> Result<Tensor> {
        let (from, shape) = (self.whole_dims(from), tensor.shape().to_vec());
        let mut varying = shape.iter().zip(&from).filter(|(_, dim)| **dim == -1).map(|(size, _)| *size);
        let size = |dim: i64| usize::try_from(dim).ok().or_else(|| varying.next()).unwrap_or(1);
        tensor.reshaped(self.whole_dims(to).into_iter().map(size).collect())
    }
}
