//! A CPU that remembers the logits of every draw, so that a scheduler can be held to their bits.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use hone_graph::*;

pub struct Watched {
    cpu: Arc<dyn Device>,
    /// The seed, the position and the bits of the logits.
    pub seen: Mutex<HashSet<(u64, usize, Vec<u32>)>>,
}

impl Watched {
    pub fn new(threads: usize) -> Arc<Self> {
        Arc::new(Self { cpu: crate::cpu(threads), seen: Mutex::default() })
    }
}

macro_rules! forward {
    ($($name:ident($($argument:ident: $kind:ty),*) -> $result:ty;)+) => {
        $(fn $name(&self, $($argument: $kind),*) -> $result { self.cpu.$name($($argument),*) })+
    };
}

type Outcome<T = ()> = Result<T, DeviceError>;

impl Device for Watched {
    forward! {
        describe() -> String;
        ceilings(bytes: usize) -> Outcome<Ceilings>;
        takes_int8(format: Format) -> bool;
        weight_from(info: &WeightInfo, read: &ReadRows<'_>) -> Outcome<Weight>;
        mapped_weight(bytes: SharedBytes) -> Outcome<Weight>;
        logprobs(logits: &Buffer, width: usize, queries: &[Query]) -> Outcome<Vec<Option<Logprobs>>>;
        program(plan: Plan, weights: Vec<Weight>) -> Outcome<Box<dyn Program>>;
        cache(kv_type: KvType, layers: &[KvShape]) -> Cache;
        upload(values: Vec<f32>) -> Outcome<Buffer>;
        download(buffer: &Buffer) -> Outcome<Vec<f32>>;
        add_gram(x: &Buffer, width: usize, sum: &mut Buffer) -> Outcome;
        add_regression(x: &Buffer, width: usize, a: &Buffer, b: &Buffer, c: &mut Buffer, d: &mut Buffer) -> Outcome;
    }

    fn sample(&self, logits: &Buffer, width: usize, draws: &[Draw]) -> Outcome<Vec<Option<u32>>> {
        let all = self.download(logits)?;
        for draw in draws {
            let bits = all[draw.row * width..][..width].iter().map(|logit| logit.to_bits()).collect();
            self.seen.lock().unwrap().insert((draw.sampling.seed, draw.position, bits));
        }
        self.cpu.sample(logits, width, draws)
    }
}
