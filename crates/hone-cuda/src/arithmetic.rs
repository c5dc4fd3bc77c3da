//! Which kind of number a product's factors are rounded to. Sums and all other values are f32.

use hone_graph::{Format, Graph};

/// The first three are numbered as in the kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Element {
    F32,
    F16,
    Bf16,
    /// E4M3, with a scale for each tensor.
    Fp8,
}

impl Element {
    pub const ALL: [Self; 4] = [Self::F32, Self::Bf16, Self::F16, Self::Fp8];

    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::Fp8 => "fp8",
        }
    }

    pub(crate) fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::Fp8 => 1,
        }
    }

    pub(crate) fn stored_in(format: Format) -> Option<Self> {
        match format {
            Format::F32 => Some(Self::F32),
            Format::F16 => Some(Self::F16),
            Format::Bf16 => Some(Self::Bf16),
            _ => None,
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Arithmetic {
    asked: Option<Element>,
    /// That of the largest matrix. Adapters and attention follow it.
    pub usual: Element,
    /// Whether the blocks' forward products are in FP8.
    pub narrows: bool,
}

impl Arithmetic {
    pub(crate) fn new(asked: Option<Element>, graph: &Graph) -> Self {
        let narrows = asked == Some(Element::Fp8);
        let own = Self { asked: if narrows { Some(Element::Bf16) } else { asked }, usual: Element::F32, narrows };
        let matrices = graph.nodes.iter().flat_map(|node| node.op.matrices()).map(|id| graph.weight(id));
        let largest = matrices.max_by_key(|weight| weight.shape.values());
        Self { usual: own.of(largest.map_or(Format::F32, |weight| weight.format)), ..own }
    }

    /// Quantized weights take BF16, which no activation overflows.
    pub(crate) fn of(self, format: Format) -> Element {
        self.asked.or(Element::stored_in(format)).unwrap_or(Element::Bf16)
    }

    pub(crate) fn uses_f16(self, graph: &Graph) -> bool {
        graph.weights.iter().any(|weight| self.of(weight.format) == Element::F16)
    }
}
