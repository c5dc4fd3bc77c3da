//! Gives a model other values or formats, in the shapes that it has.

use std::path::Path;

use hone_graph::{Format, Graph, Op, WeightInfo};

use crate::tensors::{Opened, Tensor};
use crate::{Checkpoint, Result, gguf, stays_float};

/// What stands in for a type whose blocks are longer than a row allows: one with as many bits or more.
fn fitting(format: Format, columns: usize) -> Option<Format> {
    let shorter = match format.bits_per_value() {
        ..4.4 => Format::Iq4Nl,
        ..5.0 => Format::Q5_0,
        ..6.0 => Format::Q5_1,
        _ => Format::Q8_0,
    };
    [format, shorter].into_iter().find(|format| columns.is_multiple_of(format.block_len()))
}

/// `graph` with each matrix in the format that `choose` gives for it, or in one that fits its rows.
pub fn with_formats(graph: &Graph, choose: impl Fn(&WeightInfo) -> Format) -> Graph {
    let mut target = graph.clone();
    for weight in &mut target.weights {
        let chosen = if stays_float(weight) { Format::F32 } else { choose(weight) };
        weight.format = fitting(chosen, weight.shape.columns()).unwrap_or(weight.format);
    }
    target
}

/// The matrix that gives a decoder's logits, which may be its embedding too.
pub fn head_of(graph: &Graph) -> Option<&WeightInfo> {
    let last = graph.nodes.iter().rev().find(|node| matches!(node.op, Op::Linear(_)))?;
    Some(graph.weight(last.op.matrices()[0]))
}

/// `graph` in one format. The output head, and so a tied embedding, keeps 8 bits: every logit depends on it directly.
pub fn with_one_format(graph: &Graph, format: Format) -> Graph {
    let head = head_of(graph);
    with_formats(graph, |weight| if Some(weight) == head && !format.is_float() { Format::Q8_0 } else { format })
}

impl Checkpoint {
    fn replace(&mut self, name: &str, change: impl FnOnce(Tensor) -> Tensor) {
        let Some(tensor) = self.tensors.by_name.get_mut(name) else { return };
        *tensor = change(tensor.clone());
        self.graph.weights.iter_mut().filter(|own| own.name == name).for_each(|own| own.format = tensor.format);
    }

    /// Replaces the values of one of the graph's weights. `format` is a float format.
    pub fn set_values(&mut self, name: &str, format: Format, values: Vec<f32>) {
        self.replace(name, |old| Tensor::holding(format, old.dims, values));
    }

    /// The same from its stored bytes, in any format.
    pub fn set_bytes(&mut self, name: &str, format: Format, bytes: Vec<u8>) {
        self.replace(name, |old| Tensor::of_bytes(format, old.dims, bytes));
    }

    /// Rounds a weight to `format` whenever it is read.
    pub fn convert(&mut self, name: &str, format: Format) {
        self.replace(name, |old| old.converted(format));
    }

    /// Multiplies each row of a weight by a factor, or each column. An empty list changes nothing. It becomes F32.
    pub fn multiply(&mut self, name: &str, by_row: Vec<f32>, by_column: Vec<f32>) {
        self.replace(name, |old| {
            Tensor::of_floats(Format::F32, old.dims.clone(), move |rows| {
                let mut values = old.floats(rows.clone())?;
                for (row, values) in rows.zip(values.chunks_exact_mut(old.columns())) {
                    by_row.get(row).into_iter().for_each(|factor| values.iter_mut().for_each(|x| *x *= factor));
                    values.iter_mut().zip(&by_column).for_each(|(x, factor)| *x *= factor);
                }
                Ok(values)
            })
        });
    }

    /// The model with the tensors of a GGUF file, whose settings are not looked at.
    pub fn with_weights_from(&self, path: &Path) -> Result<Self> {
        let (mut changed, open) = (self.clone(), |_: &_| Opened::local(path));
        for (name, tensor) in gguf::read(path.as_os_str(), open, |_| Ok(()))?.1.by_name {
            changed.replace(&name, |old| tensor.reshaped(old.dims));
        }
        Ok(changed)
    }
}
