//! KV pages and recurrent states. Kernels get their addresses, so they can be allocated as they are needed.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use hone_graph::{Batch, KvShape, KvType, PAGE_TOKENS};

use crate::Result;
use crate::lane::Lane;
use crate::memory::{Address, Lifetime, Memory};

const SLAB_BYTES: usize = 32 << 20;

/// A head's dimensions as they are stored, which the tensor cores take 16 at a time.
pub(crate) fn padded(head_dim: usize) -> usize {
    head_dim.next_multiple_of(16)
}

pub(crate) struct GpuCache {
    pub kv_type: KvType,
    /// Where each layer starts in a page, and then where the page ends.
    pub layers: Vec<usize>,
    slabs: Vec<Memory>,
    pages: Vec<Address>,
    states: HashMap<u32, Memory>,
}

impl GpuCache {
    pub(crate) fn new(kv_type: KvType, shapes: &[KvShape]) -> Self {
        let mut layers = vec![0];
        for shape in shapes {
            let bytes = KvShape { head_dim: padded(shape.head_dim), ..*shape }.bytes_per_token(kv_type);
            layers.push(layers[layers.len() - 1] + PAGE_TOKENS * bytes);
        }
        Self { kv_type, layers, slabs: Vec::new(), pages: Vec::new(), states: HashMap::new() }
    }

    /// Makes room for all that a batch names, and copies its pages.
    pub(crate) fn prepare(&mut self, lane: &mut Lane<'_>, batch: &Batch, state_bytes: usize) -> Result<()> {
        let page_bytes = self.layers[self.layers.len() - 1];
        let pages = batch.segments.iter().flat_map(|segment| &segment.pages);
        let highest = pages.chain(batch.page_copies.iter().flat_map(|(from, to)| [from, to])).max();
        while highest.is_some_and(|&highest| highest as usize >= self.pages.len()) {
            let count = self.pages.len().clamp(1, SLAB_BYTES.div_ceil(page_bytes.max(1)));
            let slab = lane.allocate_for(count * page_bytes, Lifetime::Lasting)?;
            self.pages.extend((0..count).map(|page| slab.address.after_bytes(page * page_bytes)));
            self.slabs.push(slab);
        }
        batch.page_copies.iter().for_each(|&(from, to)| lane.copy(self.page(from), self.page(to), page_bytes / 4));
        for &(_, slot) in batch.courses.iter().flat_map(|course| &course.saves).filter(|_| state_bytes > 0) {
            if let Entry::Vacant(entry) = self.states.entry(slot) {
                entry.insert(lane.allocate_for(state_bytes, Lifetime::Lasting)?);
            }
        }
        Ok(())
    }

    pub(crate) fn page(&self, number: u32) -> Address {
        self.pages[number as usize]
    }

    /// A model without recurrent ops has none.
    pub(crate) fn state(&self, slot: u32) -> Address {
        self.states.get(&slot).map_or(Address::NONE, |memory| memory.address)
    }
}
