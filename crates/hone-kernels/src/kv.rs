//! Pages of cached keys and values, laid out for the attention tiles.
//!
//! Within one head of one page, keys stand as `[16 positions]` for each dimension, so that a lane is a position,
//! and values as `[16 dimensions]` for each position, so that a lane is a dimension.

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::simd::{AlignedBytes, Element, LANES};

/// Positions in one page.
pub const PAGE_TOKENS: usize = 32;

/// The type that keys and values are stored in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum KvType {
    F32,
    #[default]
    F16,
}

impl KvType {
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
        }
    }

    fn element_bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 => 2,
        }
    }
}

/// The keys, and likewise the values, of one token in one layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvShape {
    pub heads: usize,
    pub head_dim: usize,
}

impl KvShape {
    pub fn bytes_per_token(self, kv_type: KvType) -> usize {
        self.heads * self.head_vectors() * LANES / PAGE_TOKENS * kv_type.element_bytes()
    }

    fn key_vectors(self) -> usize {
        PAGE_TOKENS / LANES * self.head_dim
    }

    fn head_vectors(self) -> usize {
        self.key_vectors() + self.head_dim.div_ceil(LANES) * PAGE_TOKENS
    }
}

/// Pages that each hold the same 32 positions of every layer. Memory is taken only as pages are asked for.
pub struct KvCache {
    kv_type: KvType,
    /// Each layer's shape, and the vector at which it starts in a page.
    layers: Vec<(KvShape, usize)>,
    page_bytes: usize,
    pages: Vec<AlignedBytes>,
}

impl KvCache {
    pub fn new(kv_type: KvType, shapes: &[KvShape]) -> Self {
        let (mut layers, mut vectors) = (Vec::new(), 0);
        for &shape in shapes {
            layers.push((shape, vectors));
            vectors += shape.heads * shape.head_vectors();
        }
        Self { kv_type, layers, page_bytes: vectors * LANES * kv_type.element_bytes(), pages: Vec::new() }
    }

    /// Makes every page below `count` usable.
    pub fn grow_to(&mut self, count: usize) {
        self.pages.resize_with(count.max(self.pages.len()), || AlignedBytes::zeroed(self.page_bytes));
    }

    pub(crate) fn kv_type(&self) -> KvType {
        self.kv_type
    }

    pub(crate) fn shape(&self, layer: usize) -> KvShape {
        self.layers[layer].0
    }

    /// The keys and the values of one head in one page.
    #[inline(always)]
    pub(crate) fn head<E: Element>(&self, layer: usize, page: u32, head: usize) -> (&[[E; LANES]], &[[E; LANES]]) {
        let (shape, start) = self.layers[layer];
        let vectors = &self.pages[page as usize].as_slice()[start + head * shape.head_vectors()..];
        vectors[..shape.head_vectors()].split_at(shape.key_vectors())
    }

    /// Stores one token's keys and values at `position` of the sequence that owns `pages`.
    pub fn write(&mut self, layer: usize, pages: &[u32], position: usize, keys: &[f32], values: &[f32]) {
        let (page, slot) = (pages[position / PAGE_TOKENS] as usize, position % PAGE_TOKENS);
        match self.kv_type {
            KvType::F32 => self.write_as(layer, page, slot, keys, values, |lanes| lanes),
            KvType::F16 => self.write_as(layer, page, slot, keys, values, |lanes| {
                let mut halves = [f16::ZERO; LANES];
                halves.convert_from_f32_slice(&lanes.map(|x| x.clamp(-65504.0, 65504.0)));
                halves
            }),
        }
    }

    fn write_as<E: Element>(
        &mut self,
        layer: usize,
        page: usize,
        slot: usize,
        keys: &[f32],
        values: &[f32],
        convert: impl Fn([f32; LANES]) -> [E; LANES],
    ) {
        let (shape, start) = self.layers[layer];
        assert!(keys.len() == shape.heads * shape.head_dim && values.len() == keys.len());
        let stored = |part: &[f32]| {
            let padded = || std::array::from_fn(|i| part.get(i).copied().unwrap_or(0.0));
            convert(part.first_chunk().copied().unwrap_or_else(padded))
        };
        let heads = self.pages[page].as_mut_slice::<[E; LANES]>()[start..].chunks_exact_mut(shape.head_vectors());
        for ((keys, values), head) in keys.chunks(shape.head_dim).zip(values.chunks(shape.head_dim)).zip(heads) {
            let (key_vectors, value_vectors) = head.split_at_mut(shape.key_vectors());
            let key_vectors = &mut key_vectors[slot / LANES * shape.head_dim..][..shape.head_dim];
            for (part, vectors) in keys.chunks(LANES).zip(key_vectors.chunks_mut(LANES)) {
                vectors.iter_mut().zip(stored(part)).for_each(|(vector, key)| vector[slot % LANES] = key);
            }
            for (index, part) in values.chunks(LANES).enumerate() {
                value_vectors[index * PAGE_TOKENS + slot] = stored(part);
            }
        }
    }
}
