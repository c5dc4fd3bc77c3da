//! How a folder's tensor differs from GGUF's. Each difference can be applied and undone.

use std::sync::Arc;

use crate::architecture::{Layer, Settings};
use crate::tensors::Tensor;

/// For each of GGUF's rows or columns, the folder's.
type Source = Arc<dyn Fn(usize) -> usize + Send + Sync>;

pub(crate) enum Change {
    Rows {
        len: usize,
        source: Source,
    },
    /// They move in runs of `run`.
    Columns {
        len: usize,
        run: usize,
        source: Source,
    },
    /// The folder has a row for each input, unless a quantizer has rewritten it.
    Transposed,
    /// The folder has a convolution's kernel as channels × 1 × taps.
    Kernel,
    /// To GGUF's values, and back.
    Values([fn(f32) -> f32; 2]),
}

fn inverse(len: usize, source: &Source) -> impl Fn(usize) -> usize + Send + Sync + use<> {
    let mut places = vec![0; len];
    (0..len).for_each(|place| places[source(place)] = place);
    move |at| places[at]
}

impl Change {
    /// A tensor of another shape is left for the graph to refuse.
    pub(crate) fn apply(&self, tensor: Tensor) -> Tensor {
        let dims = tensor.dims.clone();
        match (self, &dims[..]) {
            (Self::Rows { len, source }, [rows, _]) if rows == len => {
                let source = Arc::clone(source);
                tensor.with_rows(dims, move |at| source(at))
            }
            (Self::Columns { len, run, source }, [.., columns]) if columns == len => {
                let source = Arc::clone(source);
                tensor.with_columns(*run, move |at| source(at))
            }
            (Self::Transposed, [_, _]) if tensor.extent().is_some() => tensor.transposed(),
            (Self::Kernel, &[channels, 1, taps]) => tensor.reshaped(vec![channels, taps]),
            (Self::Values([change, _]), _) => tensor.map(*change),
            _ => tensor,
        }
    }

    /// Of a tensor of floats.
    pub(crate) fn undo(&self, tensor: Tensor) -> Tensor {
        let dims = tensor.dims.clone();
        match self {
            Self::Rows { len, source } => tensor.with_rows(dims, inverse(*len, source)),
            Self::Columns { len, run, source } => tensor.with_columns(*run, inverse(*len, source)),
            Self::Transposed => tensor.transposed(),
            Self::Kernel => tensor.reshaped(vec![dims[0], 1, dims[1]]),
            Self::Values([_, back]) => tensor.map(*back),
        }
    }
}

/// The layer that a tensor belongs to, and the rest of its name.
pub(super) fn in_layer<'a>(settings: &'a Settings, name: &'a str) -> Option<(&'a Layer, &'a str)> {
    let (block, part) = name.strip_prefix("blk.")?.split_once('.')?;
    Some((settings.layers.get(block.parse::<usize>().ok()?)?, part))
}
