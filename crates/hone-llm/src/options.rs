//! Arguments that mean the same in every command.

use std::path::PathBuf;
use std::sync::Arc;

use hone_cpu::Cpu;
use hone_models::{Checkpoint, Hub};

use crate::Result;
use crate::terminal::Bars;

/// A wrong command line that the parser could not see. It exits with 2.
#[derive(Debug)]
pub struct Usage(pub String);

impl std::fmt::Display for Usage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

#[derive(clap::Args)]
pub struct ModelArg {
    /// A hub id such as HuggingFaceTB/SmolLM2-135M-Instruct, a checkpoint folder, or a GGUF file
    pub model: PathBuf,
}

impl ModelArg {
    pub fn open(&self) -> Result<Checkpoint> {
        Ok(Checkpoint::open(&self.model, &Hub::from_env(), &Bars::default())?)
    }
}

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

impl DeviceArgs {
    pub fn start(&self) -> Result<Arc<Cpu>> {
        let threads = self.threads.map_or_else(hone_io::machine::default_threads, usize::from);
        match self.device {
            DeviceName::Auto | DeviceName::Cpu => Ok(Arc::new(Cpu::new(threads)?)),
        }
    }
}
