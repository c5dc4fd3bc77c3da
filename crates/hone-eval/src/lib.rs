//! Measurements of quality and speed.

mod divergence;
pub mod load;
mod profile;
mod speed;

pub use divergence::{Divergence, StageError, compare};
pub use profile::{Profile, Rates, Run};
pub use speed::{WORKLOADS, Workload, median};
