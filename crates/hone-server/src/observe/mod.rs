//! Metrics and traces.

mod metrics;
mod scrape;
mod traces;
mod window;

pub(crate) use metrics::{Meters, Metrics};
pub(crate) use scrape::{scrape, scrape_as_triton, stats};
pub(crate) use traces::Traces;
