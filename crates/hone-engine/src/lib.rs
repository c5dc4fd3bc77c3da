//! Models loaded on a device, and the scheduler that generates text with them.

mod engine;
mod layerwise;
mod model;
mod request;
mod scheduler;
mod stop;

pub use engine::Engine;
pub use layerwise::{Layerwise, Window};
pub use model::{LoadOptions, Model};
pub use request::{Event, Finish, Limits, Listener, Request, RequestError};
pub use scheduler::Scheduler;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] hone_io::Error),
    #[error(transparent)]
    Model(#[from] hone_models::Error),
    #[error(transparent)]
    Device(#[from] hone_graph::DeviceError),
    #[error(transparent)]
    Request(#[from] RequestError),
    #[error("the model's activations became NaN or infinite; its weights are probably damaged")]
    NotFinite,
    #[error("the engine failed: {0}")]
    Engine(String),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;
