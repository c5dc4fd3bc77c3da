//! How fast products are in each weight format.

use std::collections::BTreeMap;
use std::sync::Arc;

use hone_engine::{LoadOptions, Model, Result};
use hone_graph::{Device, Format, Graph, GraphBuilder, Index, Shape, Space, WeightInfo};
use serde::{Deserialize, Serialize};

use crate::{Workload, median};

const SIDE: usize = 1024;
/// More than most caches hold.
const MOST_BYTES: usize = 64 << 20;
const PROMPT_TOKENS: usize = 128;
const PROMPT_MATRICES: usize = 4;
const REPEATS: usize = 5;

/// Weights a second, for each token.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct KernelRate {
    pub decode: f64,
    pub prefill: f64,
}

/// By the name of a format.
pub type KernelRates = BTreeMap<String, KernelRate>;

/// Bytes with the look of a real weight's, since some kernels choose their path by the values.
pub fn stand_in(weight: &WeightInfo) -> Vec<u8> {
    let (mut rng, len) = (fastrand::Rng::with_seed(0), weight.format.block_len());
    let values: Vec<_> = (0..8 * len).map(|_| (rng.f32() - 0.5) / 16.0).collect();
    let blocks = weight.format.encode(&values).expect("they are whole blocks");
    let mut bytes = blocks.repeat(weight.bytes().div_ceil(blocks.len()));
    bytes.truncate(weight.bytes());
    bytes
}

/// So many products of one input, added up.
fn products(format: Format, rows: usize, count: usize) -> Graph {
    let mut graph = GraphBuilder::default();
    let matrix = |name: String, format, rows| WeightInfo { name, format, shape: Shape::Matrix { rows, columns: SIDE } };
    let table = graph.weight(matrix("table".into(), Format::F32, rows));
    let (x, mut sum) = (graph.embed(table, Index::Token, Space::Tokens), None);
    for index in 0..count {
        let weight = graph.weight(matrix(index.to_string(), format, rows));
        let product = graph.linear(x, weight, None);
        sum = Some(sum.map_or(product, |sum| graph.add(sum, product)));
    }
    graph.finish(sum.expect("there is a product"))
}

/// On as many weights as a model of `values` has, up to a limit, so that they come from where its weights would.
pub fn kernel_rates(device: &Arc<dyn Device>, formats: &[Format], values: usize) -> Result<KernelRates> {
    let rows = (values / SIDE).next_multiple_of(16).clamp(16, SIDE);
    let rate = |format, count, workload: Workload| {
        let read = |weight: &WeightInfo| Ok(stand_in(weight));
        let mut model = Model::from_graph(products(format, rows, count), device, LoadOptions::default(), read)?;
        Result::<_>::Ok(median(workload.measure(&mut model, REPEATS, 0)?) * (count * rows * SIDE) as f64)
    };
    let measure = |&format: &Format| {
        // Decoding rows takes far longer than fetching them.
        let most =
            if format.is_decoded_for_products() { PROMPT_MATRICES } else { MOST_BYTES / format.bytes(rows * SIDE) };
        let count = (values / (rows * SIDE)).clamp(1, most);
        let decode = rate(format, count, Workload { steps: 2, ..Workload::DECODE })?;
        let prefill = rate(format, count.min(PROMPT_MATRICES), Workload { depth: PROMPT_TOKENS, ..Workload::PREFILL })?;
        Ok((format.name().to_owned(), KernelRate { decode, prefill }))
    };
    formats.iter().map(measure).collect()
}
