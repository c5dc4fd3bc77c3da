//! The card's memory. The driver is slow to allocate and to free, so blocks are used again.
//!
//! All work is on one stream, so a block can be given out again as soon as its owner drops it.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Address(pub u64);

impl Address {
    pub(crate) const NONE: Self = Self(0);

    pub(crate) fn after_bytes(self, bytes: usize) -> Self {
        Self(self.0 + bytes as u64)
    }

    pub(crate) fn after_floats(self, count: usize) -> Self {
        self.after_bytes(4 * count)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Lifetime {
    /// Its size is rounded up, and it waits for another user afterwards.
    Passing,
    /// It goes back to the driver.
    Lasting,
}

#[derive(Default)]
pub(crate) struct Blocks {
    /// By size, then by address. So a step that is repeated gets the same addresses, and its graph can be replayed.
    idle: BTreeSet<(usize, Address)>,
    discarded: Vec<(usize, Address)>,
    /// What has an owner.
    pub bytes_in_use: usize,
}

impl Blocks {
    pub(crate) fn idle_bytes(&self) -> usize {
        self.idle.iter().chain(&self.discarded).map(|(bytes, _)| bytes).sum()
    }

    /// The blocks to give back to the driver.
    pub(crate) fn drain(&mut self, idle_too: bool) -> Vec<Address> {
        let idle = if idle_too { std::mem::take(&mut self.idle) } else { BTreeSet::new() };
        self.discarded.drain(..).chain(idle).map(|(_, address)| address).collect()
    }
}

#[derive(Clone, Default)]
pub(crate) struct Pool(Arc<Mutex<Blocks>>);

impl Pool {
    pub(crate) fn blocks(&self) -> MutexGuard<'_, Blocks> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sizes come in four steps to each doubling.
    pub(crate) fn rounded(bytes: usize) -> usize {
        bytes.next_multiple_of((bytes.next_power_of_two() / 8).max(512))
    }

    pub(crate) fn reuse(&self, least: usize, most: usize) -> Option<Memory> {
        let mut blocks = self.blocks();
        let (bytes, address) = *blocks.idle.range((least, Address::NONE)..(most + 1, Address::NONE)).next()?;
        blocks.idle.remove(&(bytes, address));
        drop(blocks);
        Some(self.adopt(address, bytes, Lifetime::Passing))
    }

    pub(crate) fn adopt(&self, address: Address, bytes: usize, lifetime: Lifetime) -> Memory {
        self.blocks().bytes_in_use += bytes;
        Memory { address, bytes, home: Some((self.clone(), lifetime)) }
    }
}

/// By default it has no bytes, and no address.
#[derive(Default)]
pub(crate) struct Memory {
    pub address: Address,
    pub bytes: usize,
    home: Option<(Pool, Lifetime)>,
}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Some((pool, lifetime)) = &self.home {
            let (mut blocks, block) = (pool.blocks(), (self.bytes, self.address));
            blocks.bytes_in_use -= self.bytes;
            match lifetime {
                Lifetime::Passing => _ = blocks.idle.insert(block),
                Lifetime::Lasting => blocks.discarded.push(block),
            }
        }
    }
}

/// What a [`Buffer`](hone_graph::Buffer) holds.
#[derive(Default)]
pub(crate) struct Floats {
    pub memory: Memory,
    pub len: usize,
}
