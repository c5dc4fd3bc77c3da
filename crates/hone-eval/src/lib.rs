//! Measurements of quality and speed.

mod divergence;
mod speed;

pub use divergence::{Divergence, StageError, compare};
pub use speed::{WORKLOADS, Workload, median};
