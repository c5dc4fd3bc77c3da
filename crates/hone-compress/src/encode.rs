//! Which format each tensor gets, and the rounding of one tensor.

use std::ops::Range;

use hone_graph::{Format, Graph, Op, WeightInfo};
use hone_kernels::{BLOCK, Grid, Kernels};
use hone_models::{Tensors, stays_float};

use crate::gptq::Factor;

/// Rows rounded together. It is fixed, so that the result does not depend on the number of threads.
const TASK_ROWS: usize = 64;

/// `graph` with the formats of its quantized copy. The output head, and so a tied embedding, stays at 8 bits:
/// every logit depends on it directly.
pub(crate) fn with_target_formats(graph: &Graph, grid: Grid) -> Graph {
    let mut target = graph.clone();
    let head = graph.nodes.iter().rev().find(|node| matches!(node.op, Op::Linear { .. }));
    let head = head.map(|node| node.op.matrices()).unwrap_or_default();
    for (index, weight) in target.weights.iter_mut().enumerate() {
        weight.format = match () {
            () if stays_float(weight) => Format::F32,
            () if !weight.shape.columns().is_multiple_of(BLOCK) => weight.format,
            () if head.iter().any(|id| id.0 == index) => Format::Q8_0,
            () => grid.format(),
        };
    }
    target
}

#[derive(Clone, Copy)]
pub(crate) enum Rounding<'a> {
    Nearest,
    /// Scales are searched, with this importance for each column.
    Searched(&'a [f32]),
    /// `error_products`, shaped like the weights, are those of an earlier error for them to make up for.
    Gptq {
        factor: &'a Factor,
        error_products: Option<&'a [f32]>,
    },
}

/// Stores a tensor in the format of `target`.
pub(crate) fn encode(
    host: &Kernels,
    tensors: &Tensors,
    target: &WeightInfo,
    how: Rounding<'_>,
) -> hone_models::Result<Vec<u8>> {
    encode_rows(host, tensors, target, 0..target.shape.rows(), how)
}

/// The same, or `None` if it is stored so already.
pub(crate) fn encode_if_changed(
    host: &Kernels,
    tensors: &Tensors,
    target: &WeightInfo,
) -> hone_engine::Result<Option<Vec<u8>>> {
    let is_changed = tensors.info(&target.name)?.format != target.format;
    Ok(is_changed.then(|| encode(host, tensors, target, Rounding::Nearest)).transpose()?)
}

/// Stores some of a tensor's rows. Only a few of them are read at a time.
pub(crate) fn encode_rows(
    host: &Kernels,
    tensors: &Tensors,
    target: &WeightInfo,
    rows: Range<usize>,
    how: Rounding<'_>,
) -> hone_models::Result<Vec<u8>> {
    let (source, task_len) = (tensors.info(&target.name)?.format, TASK_ROWS * target.shape.columns());
    let mut encoded = vec![0; target.format.bytes(rows.len() * target.shape.columns())];
    let parts = rows.clone().step_by(TASK_ROWS).zip(encoded.chunks_mut(target.format.bytes(task_len)));
    let results = host.pool().map(parts.enumerate(), |(task, (first, part))| {
        let bytes = tensors.read_rows(&target.name, first..rows.end.min(first + TASK_ROWS))?;
        part.copy_from_slice(&match Grid::of(target.format) {
            _ if source == target.format => bytes,
            None => target.format.encode(&source.decode(&bytes)).expect("a target without a grid is a float format"),
            Some(grid) => round(host, grid, source.decode(&bytes), how, task * task_len),
        });
        Ok(())
    });
    results.into_iter().collect::<hone_models::Result<()>>().map(|()| encoded)
}

/// `weights` are whole rows, after `offset` other weights.
fn round(host: &Kernels, grid: Grid, mut weights: Vec<f32>, how: Rounding<'_>, offset: usize) -> Vec<u8> {
    if let Rounding::Gptq { factor, error_products: Some(products) } = how {
        factor.correct(&mut weights, &products[offset..]);
    }
    let blocks = weights.as_chunks::<BLOCK>().0;
    let scales: Vec<_> = match how {
        Rounding::Nearest => blocks.iter().map(|block| grid.plain_scale(block)).collect(),
        Rounding::Searched(importance) => searched_scales(host, grid, blocks, importance),
        Rounding::Gptq { factor, .. } => searched_scales(host, grid, blocks, &factor.importance),
    };
    let mut out = Vec::with_capacity(grid.format().bytes(weights.len()));
    if let Rounding::Gptq { factor, .. } = how {
        let levels = factor.round(grid, &weights, &scales);
        levels.as_chunks().0.iter().zip(scales).for_each(|(levels, scale)| grid.write_block(scale, levels, &mut out));
    } else {
        blocks.iter().zip(scales).for_each(|(block, scale)| grid.round_block(scale, block, &mut out));
    }
    out
}

fn searched_scales(host: &Kernels, grid: Grid, blocks: &[[f32; BLOCK]], importance: &[f32]) -> Vec<f32> {
    let importance = importance.as_chunks().0.iter().cycle();
    blocks
        .iter()
        .zip(importance)
        .map(|(block, importance)| grid.searched_scale(host.isa(), block, importance))
        .collect()
}
