//! The memory that a device computes in: its own, or else the host's.

use hone_graph::Device;
use hone_io::machine::{self, Memory};

/// A GPU's memory is this process's to use, as a cgroup's is.
pub fn memory_of(device: &dyn Device) -> Memory {
    device.memory().map_or_else(Memory::now, |own| Memory { resident: own.held, machine: None, cgroup: Some(own.free) })
}

pub fn require_room(
    device: &dyn Device,
    what: &'static str,
    needed: u64,
    remedy: &'static str,
) -> Result<(), hone_io::Error> {
    match device.memory() {
        Some(own) if own.free < needed => Err(hone_io::Error::GpuMemory { what, needed, free: own.free, remedy }),
        Some(_) => Ok(()),
        None => machine::require_memory(what, needed, remedy),
    }
}
