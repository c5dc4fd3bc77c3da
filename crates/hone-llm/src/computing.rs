//! Where a command computes.

use std::sync::Arc;

use hone_cpu::Cpu;
use hone_graph::Device;
use hone_train::Resources;

use crate::Result;
use crate::terminal::Bars;

#[derive(Clone, Copy, clap::ValueEnum)]
enum DeviceName {
    /// The best that this build has, which is the CPU
    Auto,
    Cpu,
}

#[derive(clap::Args)]
pub struct DeviceArgs {
    /// Threads to compute with [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// Where to compute
    #[arg(long, value_enum, default_value = "auto")]
    device: DeviceName,
}

/// A device, with the host's threads for the work that stays there.
pub struct Computer {
    pub device: Arc<dyn Device>,
    pub host: Arc<Cpu>,
    pub bars: Bars,
}

impl DeviceArgs {
    pub fn has_threads(&self) -> bool {
        self.threads.is_some()
    }

    pub fn start(&self) -> Result<Computer> {
        let host = Arc::new(Cpu::new(self.threads.map_or_else(hone_io::machine::default_threads, usize::from))?);
        let device = match self.device {
            DeviceName::Auto | DeviceName::Cpu => host.clone(),
        };
        Ok(Computer { device, host, bars: Bars::default() })
    }
}

impl Computer {
    pub fn resources(&self) -> Resources<'_> {
        Resources { device: &self.device, host: self.host.kernels(), progress: &self.bars }
    }
}
