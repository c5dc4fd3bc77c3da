//! A model as a graph of coarse ops, the passes over it, and the trait of the devices that run it. No I/O.

mod builder;
mod cost;
mod device;
mod graph;
mod passes;
mod plan;
pub mod reference;

pub use builder::GraphBuilder;
pub use cost::Cost;
pub use device::{Batch, Buffer, Cache, Device, DeviceError, Draw, Program, ReadRows, Sampling, Weight};
pub use graph::{Form, Graph, Node, Norm, Op, Rotary, Shape, Space, Stage, Value, ValueId, WeightId, WeightInfo};
pub use hone_kernels::{Ceilings, Format, KvShape, KvType, PAGE_TOKENS, Segment};
pub use plan::{Fusion, Plan, Slot};
