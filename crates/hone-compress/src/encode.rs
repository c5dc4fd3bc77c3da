//! Which format each tensor gets, and the rounding of one tensor.

use hone_graph::{Format, Graph, Op, Shape, WeightInfo};
use hone_kernels::{BLOCK, Grid, Kernels};
use hone_models::Tensors;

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
        weight.format = match weight.shape {
            Shape::Vector(_) => Format::F32,
            Shape::Matrix { columns, .. } if !columns.is_multiple_of(BLOCK) => weight.format,
            Shape::Matrix { .. } if head.iter().any(|id| id.0 == index) => Format::Q8_0,
            Shape::Matrix { .. } => grid.format(),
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

/// Stores a tensor in the format of `target`. Only a few of its rows are in memory as f32 at a time.
pub(crate) fn encode(
    host: &Kernels,
    tensors: &Tensors,
    target: &WeightInfo,
    how: Rounding<'_>,
) -> hone_models::Result<Vec<u8>> {
    let (source, bytes) = (tensors.info(&target.name)?.format, tensors.read(&target.name)?);
    if source == target.format {
        return Ok(bytes);
    }
    let Some(grid) = Grid::of(target.format) else {
        let converted = bytes.chunks(source.bytes(1 << 14)).map(|part| target.format.encode(&source.decode(part)));
        return Ok(converted.collect::<Option<Vec<_>>>().expect("a target without a grid is a float format").concat());
    };
    let task_len = TASK_ROWS * target.shape.columns();
    let parts = host.pool().map(bytes.chunks(source.bytes(task_len)).enumerate(), |(task, rows)| {
        let mut weights = source.decode(rows);
        if let Rounding::Gptq { factor, error_products: Some(products) } = how {
            factor.correct(&mut weights, &products[task * task_len..]);
        }
        let blocks = weights.as_chunks::<BLOCK>().0;
        let scales: Vec<_> = match how {
            Rounding::Nearest => blocks.iter().map(|block| grid.plain_scale(block)).collect(),
            Rounding::Searched(importance) => searched_scales(host, grid, blocks, importance),
            Rounding::Gptq { factor, .. } => searched_scales(host, grid, blocks, &factor.importance),
        };
        let mut out = Vec::with_capacity(target.format.bytes(weights.len()));
        if let Rounding::Gptq { factor, .. } = how {
            let levels = factor.round(grid, &weights, &scales);
            levels
                .as_chunks()
                .0
                .iter()
                .zip(scales)
                .for_each(|(levels, scale)| grid.write_block(scale, levels, &mut out));
        } else {
            blocks.iter().zip(scales).for_each(|(block, scale)| grid.round_block(scale, block, &mut out));
        }
        out
    });
    Ok(parts.concat())
}

fn searched_scales(host: &Kernels, grid: Grid, blocks: &[[f32; BLOCK]], importance: &[f32]) -> Vec<f32> {
    let importance = importance.as_chunks().0.iter().cycle();
    blocks
        .iter()
        .zip(importance)
        .map(|(block, importance)| grid.searched_scale(host.isa(), block, importance))
        .collect()
}
