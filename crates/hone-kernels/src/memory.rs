//! Memory for weights and cache pages.
//!
//! Streaming through small pages costs a page-table walk every 4 kB, and a fault for each at start-up. So allocations
//! are cut from large mappings, which Linux backs with huge pages.

use std::alloc::{Layout, handle_alloc_error};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use memmap2::{MmapMut, MmapRaw};

const HUGE_PAGE: usize = 2 << 20;
const CACHE_LINE: usize = 64;
const MAPPING_BYTES: usize = 64 << 20;

/// A mapping goes back to the system when the last allocation in it is dropped.
#[derive(Default)]
pub(crate) struct Arena {
    /// The mapping being cut up, and its first unused byte.
    open: Mutex<(Weak<MmapRaw>, usize)>,
}

impl Arena {
    pub(crate) fn zeroed(&self, len: usize) -> AlignedBytes {
        let mut open = self.open.lock().unwrap_or_else(PoisonError::into_inner);
        let (mapping, start) = match open.0.upgrade() {
            Some(mapping) if len <= mapping.len() - open.1 => (mapping, open.1),
            _ => map(len.max(MAPPING_BYTES)),
        };
        *open = (Arc::downgrade(&mapping), (start + len).next_multiple_of(CACHE_LINE));
        let start = NonNull::new(mapping.as_mut_ptr().wrapping_add(start)).expect("a mapping is never at zero");
        AlignedBytes { start, len, _mapping: mapping }
    }
}

/// A mapping with room for `len` bytes from its first huge page, and where that starts.
fn map(len: usize) -> (Arc<MmapRaw>, usize) {
    let len = len.next_multiple_of(HUGE_PAGE) + HUGE_PAGE;
    let mapping = MmapMut::map_anon(len)
        .unwrap_or_else(|_| handle_alloc_error(Layout::array::<u8>(len).unwrap_or(Layout::new::<u8>())));
    // Where huge pages are switched off, small ones do.
    #[cfg(target_os = "linux")]
    mapping.advise(memmap2::Advice::HugePage).ok();
    let start = mapping.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
    (Arc::new(mapping.into()), start)
}

/// Bytes that start on a cache line. They take no memory until they are touched.
pub(crate) struct AlignedBytes {
    start: NonNull<u8>,
    len: usize,
    _mapping: Arc<MmapRaw>,
}

// SAFETY: no two allocations overlap, so each owns its bytes as a `Box` would.
unsafe impl Send for AlignedBytes {}
// SAFETY: as above.
unsafe impl Sync for AlignedBytes {}

impl AlignedBytes {
    #[inline(always)]
    pub(crate) fn as_slice<T: bytemuck::Pod>(&self) -> &[T] {
        // SAFETY: the bytes lie in the mapping, which lives as long as `self`.
        bytemuck::cast_slice(unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) })
    }

    #[inline(always)]
    pub(crate) fn as_mut_slice<T: bytemuck::Pod>(&mut self) -> &mut [T] {
        // SAFETY: as above, and `self` is borrowed exclusively.
        bytemuck::cast_slice_mut(unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn allocations_are_aligned_zeroed_and_disjoint_and_free_their_mapping() {
        let arena = Arena::default();
        let sizes = [1, 0, 100, MAPPING_BYTES - 4096, HUGE_PAGE, HUGE_PAGE, MAPPING_BYTES + 1, 7];
        let all = sizes.map(|len| arena.zeroed(len));
        let mut ranges = all.each_ref().map(|bytes| bytes.as_slice::<u8>().as_ptr_range());
        ranges.sort_by_key(|range| (range.start, range.end));
        assert!(ranges.windows(2).all(|pair| pair[0].end <= pair[1].start));
        assert!(ranges.iter().all(|range| range.start.addr() % CACHE_LINE == 0));
        assert!(all.iter().all(|bytes| bytes.as_slice::<u8>().last().is_none_or(|&last| last == 0)));
        drop(all);
        assert!(arena.open.lock().unwrap().0.upgrade().is_none());
    }
}
