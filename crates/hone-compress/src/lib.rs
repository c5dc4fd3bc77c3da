//! Quantization: calibrated, block by block, resumable, and measured on text that it did not fit.

mod blocks;
mod calibration;
mod encode;
mod gptq;
mod optimize;
mod report;
mod text;

use std::path::PathBuf;
use std::sync::Arc;

use hone_graph::Device;
use hone_io::Progress;
use hone_kernels::{Grid, Kernels};

pub use optimize::{Outcome, optimize};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// Calibrated scales, and each rounding error is made up for by weights still to be rounded.
    Gptq,
    /// Calibrated scales, without error feedback.
    Ptq,
    /// Round to nearest, with no calibration.
    Rtn,
}

impl Method {
    pub fn name(self) -> &'static str {
        match self {
            Self::Gptq => "gptq",
            Self::Ptq => "ptq",
            Self::Rtn => "rtn",
        }
    }
}

pub const DEFAULT_CALIBRATION_TOKENS: usize = 32_768;

#[derive(Clone, Debug)]
pub struct Settings {
    pub grid: Grid,
    pub method: Method,
    /// Text to fit on. Without it, the model writes its own.
    pub calibration: Option<PathBuf>,
    pub calibration_tokens: usize,
    /// Text to measure on. Without it, the end of the calibration text is kept out for that.
    pub held_out: Option<PathBuf>,
    /// Which columns of those two to read, and whether to pass over bad rows.
    pub fields: hone_io::rows::FieldNames,
    pub skips_bad_rows: bool,
    pub seed: u64,
    pub output: PathBuf,
}

/// Where a job runs, and whom it tells.
#[derive(Clone, Copy)]
pub struct Resources<'a> {
    pub device: &'a Arc<dyn Device>,
    /// Rounding stays on the host whatever the device.
    pub host: &'a Kernels,
    pub progress: &'a dyn Progress,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] hone_io::Error),
    #[error(transparent)]
    Model(#[from] hone_models::Error),
    #[error(transparent)]
    Device(#[from] hone_graph::DeviceError),
    #[error(transparent)]
    Engine(#[from] hone_engine::Error),
    #[error("{0}")]
    Refused(String),
    #[error("{source}\nThe finished blocks are kept in {}; the same command resumes from them.", work.display())]
    Interrupted { source: Box<Error>, work: PathBuf },
}

pub type Result<T, E = Error> = std::result::Result<T, E>;
