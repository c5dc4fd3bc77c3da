//! What this machine has, and whether a job fits it.

use std::path::Path;

use sysinfo::{CpuRefreshKind, System};

use crate::Error;

/// One thread for each physical core that this process may use.
pub fn default_threads() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    System::physical_core_count().filter(|&cores| cores > 0).map_or(allowed, |cores| cores.min(allowed))
}

pub fn cpu_name() -> String {
    let mut system = System::new();
    system.refresh_cpu_list(CpuRefreshKind::nothing());
    let brand = system.cpus().first().map(|cpu| cpu.brand().trim()).filter(|brand| !brand.is_empty());
    brand.unwrap_or(std::env::consts::ARCH).to_owned()
}

/// Bytes that can be had without swapping, within any cgroup limit; `None` where the system does not say.
pub fn available_memory() -> Option<u64> {
    let mut system = System::new();
    system.refresh_memory();
    // Page cache counts against a cgroup but is given back on demand, so only resident memory is taken off.
    let in_cgroup = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    Some(system.available_memory().min(in_cgroup)).filter(|&bytes| bytes > 0)
}

pub fn require_memory(what: &'static str, needed: u64, remedy: &'static str) -> Result<(), Error> {
    match available_memory() {
        Some(free) if free < needed => Err(Error::Memory { what, needed, free, remedy }),
        _ => Ok(()),
    }
}

/// A file system that does not report its free space passes: the write itself will then tell.
pub fn require_disk_space(folder: &Path, needed: u64) -> Result<(), Error> {
    match fs4::available_space(folder) {
        Ok(free) if free < needed => Err(Error::DiskSpace { folder: folder.to_owned(), needed, free }),
        _ => Ok(()),
    }
}
