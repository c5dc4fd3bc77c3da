//! Slots for recurrent state. One that several hold is never written: whoever goes on takes another.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, PoisonError};

/// The numbers that were given back, and the first that has never been used.
#[derive(Default)]
struct Free(Vec<u32>, u32);

#[derive(Clone, Default)]
pub(crate) struct Slots(Arc<Mutex<Free>>);

struct Lease(u32, Slots);

#[derive(Clone)]
pub(crate) struct Slot(Arc<Lease>);

impl Slots {
    pub(crate) fn take(&self) -> Slot {
        let Free(returned, unused) = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let number = returned.pop().unwrap_or_else(|| std::mem::replace(unused, *unused + 1));
        Slot(Arc::new(Lease(number, self.clone())))
    }

    /// The slot for the state that follows `before`: the same one if nobody else holds it.
    pub(crate) fn after(&self, before: Option<&Slot>) -> Slot {
        before.filter(|slot| Arc::strong_count(&slot.0) == 1).cloned().unwrap_or_else(|| self.take())
    }

    /// The most that have been held at once.
    pub(crate) fn peak(&self) -> usize {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).1 as usize
    }
}

impl Slot {
    pub(crate) fn number(&self) -> u32 {
        self.0.0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.1.0.lock().unwrap_or_else(PoisonError::into_inner).0.push(self.0);
    }
}

/// States at the ends of cached prefixes. The least recently used goes first.
#[derive(Default)]
pub(crate) struct Snapshots {
    by_prefix: HashMap<u64, (Slot, u64)>,
    by_use: BTreeMap<u64, u64>,
    clock: u64,
}

impl Snapshots {
    pub(crate) fn len(&self) -> usize {
        self.by_prefix.len()
    }

    pub(crate) fn contains(&self, prefix: u64) -> bool {
        self.by_prefix.contains_key(&prefix)
    }

    pub(crate) fn get(&mut self, prefix: u64) -> Option<Slot> {
        let slot = self.by_prefix.get(&prefix)?.0.clone();
        self.insert(prefix, slot.clone());
        Some(slot)
    }

    pub(crate) fn insert(&mut self, prefix: u64, slot: Slot) {
        self.clock += 1;
        if let Some((_, used)) = self.by_prefix.insert(prefix, (slot, self.clock)) {
            self.by_use.remove(&used);
        }
        self.by_use.insert(self.clock, prefix);
    }

    /// False if there is none.
    pub(crate) fn evict(&mut self) -> bool {
        self.by_use.pop_first().is_some_and(|(_, prefix)| self.by_prefix.remove(&prefix).is_some())
    }
}
