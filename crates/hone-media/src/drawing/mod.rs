//! Diffusion: from a wish to an image, and the marks that say where it came from.

mod encoders;
mod marks;
mod order;
mod painter;
mod sampler;
mod watermark;

pub use hone_c2pa::Signer;

pub use self::encoders::Encoders;
pub use self::marks::{Marking, inspect, noted_settings};
pub use self::order::{Latents, MOST_GUIDANCE, MOST_SIDE, Order, Wishes, parse_size, usual_sampling};
pub use self::painter::Painter;
pub use self::sampler::{Sampler, noise};
