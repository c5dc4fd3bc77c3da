//! What a device must do. Its memory is opaque: nothing above this trait sees a host slice without asking for a copy.

use std::any::Any;
use std::borrow::Cow;
use std::ops::Range;
use std::time::Instant;

use crate::{Ceilings, Format, KvShape, KvType, Plan, Segment, WeightInfo};

/// A failure of the device itself, such as running out of its memory.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct DeviceError(pub String);

macro_rules! opaque {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        pub struct $name(Box<dyn Any + Send + Sync>);

        impl $name {
            pub fn new(contents: impl Any + Send + Sync) -> Self {
                Self(Box::new(contents))
            }

            /// The contents, for the device that made them.
            pub fn get<T: Any>(&self) -> &T {
                self.0.downcast_ref().expect("memory is used on the device that made it")
            }

            pub fn get_mut<T: Any>(&mut self) -> &mut T {
                self.0.downcast_mut().expect("memory is used on the device that made it")
            }
        }
    };
}

opaque!(
    /// Rows of f32.
    Buffer
);
opaque!(
    /// A weight, in the device's own layout.
    Weight
);
opaque!(
    /// KV pages. It grows to hold the highest page that a batch names.
    Cache
);

/// Tokens of any number of sequences, side by side and never padded.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Batch {
    pub tokens: Vec<u32>,
    /// Consecutive runs of `tokens`. One may read pages that another writes; two that write the same position
    /// write the same values.
    pub segments: Vec<Segment>,
    /// The rows whose result is wanted.
    pub outputs: Vec<usize>,
}

impl Batch {
    /// Continues the sequence that owns `pages` at `start`, and asks for the results of its last `outputs` tokens.
    pub fn push(&mut self, tokens: &[u32], start: usize, pages: Vec<u32>, outputs: usize) {
        self.tokens.extend(tokens);
        self.segments.push(Segment { start, len: tokens.len(), pages });
        self.outputs.extend(self.tokens.len() - outputs..self.tokens.len());
    }

    /// The pages and the position of each row.
    pub fn places(&self) -> impl Iterator<Item = (&[u32], usize)> {
        self.segments.iter().flat_map(|s| (s.start..s.start + s.len).map(|position| (&s.pages[..], position)))
    }
}

/// How a token is chosen from logits. The limits apply in this order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// Zero takes the likeliest token.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens; zero keeps all.
    pub top_k: usize,
    /// Keeps the fewest likeliest tokens that hold this share of the probability.
    pub top_p: f32,
    pub seed: u64,
}

impl Sampling {
    pub const GREEDY: Self = Self { temperature: 0.0, top_k: 0, top_p: 1.0, seed: 0 };
}

/// One token to choose.
#[derive(Clone, Copy, Debug)]
pub struct Draw {
    pub sampling: Sampling,
    /// Where in its sequence the token will stand.
    pub position: usize,
}

impl Draw {
    /// A number in [0, 1) that depends on the seed and the position alone, so no other request can disturb it.
    pub fn uniform(&self) -> f64 {
        let mix = |mut x: u64| {
            x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
            x ^ (x >> 31)
        };
        let step = (self.position as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (mix(mix(self.sampling.seed).wrapping_add(step)) >> 11) as f64 / (1u64 << 53) as f64
    }
}

/// A plan with its weights and scratch buffers.
pub trait Program: Send {
    /// Runs one batch. `inputs` and `outputs` follow the graph's lists; outputs take the size they need.
    fn run(
        &mut self,
        batch: &Batch,
        cache: &mut Cache,
        inputs: &[&Buffer],
        outputs: &mut [Buffer],
    ) -> Result<(), DeviceError>;

    /// Runs one batch of a graph without inputs, and says when each of the plan's nodes ran.
    fn run_timed(
        &mut self,
        batch: &Batch,
        cache: &mut Cache,
        outputs: &mut [Buffer],
    ) -> Result<Vec<Range<Instant>>, DeviceError>;
}

/// Gives the stored bytes of some rows of a weight, to any number of threads at once.
pub type ReadRows<'a> = dyn Fn(Range<usize>) -> Result<Cow<'a, [u8]>, DeviceError> + Sync + 'a;

pub trait Device: Send + Sync {
    /// What runs the work, for reports.
    fn describe(&self) -> String;

    /// Measures how fast it can read and multiply, with a buffer of `buffer_bytes`.
    fn ceilings(&self, buffer_bytes: usize) -> Result<Ceilings, DeviceError>;

    /// Whether products with weights of `format` read int8 activations.
    fn takes_int8(&self, format: Format) -> bool;

    /// Takes a weight from its stored bytes.
    fn weight(&self, info: &WeightInfo, bytes: &[u8]) -> Result<Weight, DeviceError> {
        let row_bytes = info.bytes() / info.shape.rows();
        self.weight_from(info, &|rows| Ok(bytes[rows.start * row_bytes..rows.end * row_bytes].into()))
    }

    /// The same, reading the bytes as they are needed.
    fn weight_from(&self, info: &WeightInfo, read: &ReadRows<'_>) -> Result<Weight, DeviceError>;

    /// `weights` follow the plan's list.
    fn program(&self, plan: Plan, weights: Vec<Weight>) -> Result<Box<dyn Program>, DeviceError>;

    fn cache(&self, kv_type: KvType, layers: &[KvShape]) -> Cache;

    fn upload(&self, values: Vec<f32>) -> Result<Buffer, DeviceError>;

    fn zeros(&self, len: usize) -> Result<Buffer, DeviceError> {
        self.upload(vec![0.0; len])
    }

    fn download(&self, buffer: &Buffer) -> Result<Vec<f32>, DeviceError>;

    /// Adds `xᵀx` to the lower triangle of the `width` × `width` matrix `sum`.
    fn add_gram(&self, x: &Buffer, width: usize, sum: &mut Buffer) -> Result<(), DeviceError>;

    /// The sums for a least-squares fit of `wanted − found` on `x`: adds `xᵀx` to `gram` as above, and
    /// `(wanted − found)ᵀx` to `products`. Each row is first divided by the root mean square of its `wanted`, because
    /// the norm that reads it next sees only relative error.
    fn add_regression(
        &self,
        x: &Buffer,
        width: usize,
        found: &Buffer,
        wanted: &Buffer,
        gram: &mut Buffer,
        products: &mut Buffer,
    ) -> Result<(), DeviceError>;

    /// Chooses a token from each row of `logits`, or `None` for a row that is not finite.
    fn sample(&self, logits: &Buffer, draws: &[Draw]) -> Result<Vec<Option<u32>>, DeviceError>;
}
