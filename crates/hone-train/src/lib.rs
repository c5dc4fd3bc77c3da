//! Fine-tuning and distilling: one loop, with a loss for each method. And folding an adapter into its base.

mod data;
mod drift;
mod estimate;
mod figures;
mod healing;
mod job;
mod learner;
pub mod losses;
mod merge;
mod objectives;
mod output;
mod packing;
mod recipe;
mod report;
mod rewards;
mod rollouts;
mod rounding;
mod search;
mod settings;
mod trial;

use std::sync::Arc;

pub use healing::Healing;
pub use job::{Outcome, distill, tune};
pub use learner::{Blueprint, Learner, Outputs};
pub use merge::merge;
pub use output::Output;
pub use packing::{Packing, Reading, Sequence};
pub use report::{metric, provenance};
pub use rewards::{Check, Reward};
use rounding::Rounding;
pub use settings::{Data, Decay, Method, Policy, Precision, Schedule, Settings, Weights};

#[derive(Clone, Copy)]
pub struct Resources<'a> {
    pub device: &'a Arc<dyn hone_graph::Device>,
    /// For the work that stays on the host whatever the device.
    pub host: &'a hone_kernels::Kernels,
    pub progress: &'a dyn hone_io::Progress,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Engine(#[from] hone_engine::Error),
    #[error(transparent)]
    Model(#[from] hone_models::Error),
    #[error(transparent)]
    Device(#[from] hone_graph::DeviceError),
    #[error(transparent)]
    Graph(#[from] hone_graph::NotDifferentiable),
    #[error("{source}{}", source.hint())]
    Io {
        #[from]
        source: hone_io::Error,
    },
    /// The settings contradict each other, the model or the data.
    #[error("{0}")]
    Usage(String),
    #[error("{0}")]
    Invalid(String),
    #[error("{0} became NaN or infinite; lower --learning-rate")]
    NotFinite(String),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;
