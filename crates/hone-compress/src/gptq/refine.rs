//! Goes over rounded weights again: each level and each scale takes the value that is best with all others fixed.

use faer::linalg::matmul::matmul;
use faer::{Accum, MatMut, MatRef, Par};
use hone_kernels::{Grid, Scales};

use super::Factor;

const BAND: usize = 64;
/// As a share of the typical diagonal. With less damping, a refinement fits the calibration text and loses on other text.
const LEAST_DAMPING: f32 = 0.05;

/// Some columns of one row.
struct Band<'a> {
    /// The damped Hessian among those columns.
    hessian: &'a [f32],
    errors: &'a mut [f32],
    /// The whole row's errors times the damped Hessian: half of how the cost falls as a value rises.
    pulls: &'a mut [f32],
}

impl Band<'_> {
    fn row(&self, column: usize) -> &[f32] {
        &self.hessian[column * self.errors.len()..][..self.errors.len()]
    }

    /// Raises the values from `first` by a multiple of `direction`. `allow` gets the best multiple, and gives the nearest
    /// that can be had. Says whether that lowered the cost, for otherwise nothing is changed.
    fn shift(&mut self, first: usize, direction: &[f32], allow: impl FnOnce(f32) -> f32) -> bool {
        let response = &mut [0.0; BAND][..self.errors.len()];
        for (column, part) in (first..).zip(direction) {
            response.iter_mut().zip(self.row(column)).for_each(|(sum, entry)| *sum += part * entry);
        }
        let along = |values: &[f32]| direction.iter().zip(&values[first..]).map(|(a, b)| a * b).sum::<f32>();
        let (pull, stiffness) = (along(self.pulls), along(response));
        let amount = if stiffness > 0.0 { allow(pull / stiffness) } else { 0.0 };
        let helps = amount * (2.0 * pull - amount * stiffness) > 0.0;
        if helps {
            self.pulls.iter_mut().zip(response).for_each(|(pull, response)| *pull -= amount * *response);
            self.errors[first..].iter_mut().zip(direction).for_each(|(error, part)| *error -= amount * part);
        }
        helps
    }

    fn refine_group(&mut self, first: usize, scales: &mut Scales, group: usize, levels: &mut [f32]) {
        let step = scales.of(group)[0];
        for (column, level) in (first..).zip(levels.iter_mut()) {
            let Some(own) = scales.levels() else { break };
            let best = own.nearest(*level + self.pulls[column] / self.row(column)[column] * Grid::inverse(step));
            if best != *level && self.shift(column, &[1.0], |_| step * (best - *level)) {
                *level = best;
            }
        }
        let ones = [1.0; BAND];
        for (part, direction) in
            [&*levels, &ones[..levels.len()]].into_iter().enumerate().take(1 + usize::from(scales.has_floor()))
        {
            let before = scales.of(group)[part];
            let allow = |wanted: f32| {
                scales.aim(group, part, before + wanted);
                scales.of(group)[part] - before
            };
            if !self.shift(first, direction, allow) {
                scales.aim(group, part, before);
            }
        }
    }
}

impl Factor<'_> {
    /// `levels` and `scales` stand for the row-major `weights`.
    pub(crate) fn refine(&self, weights: &[f32], scales: &mut Scales, levels: &mut [f32], sweeps: usize) {
        let (width, group, mut errors) = (self.order.len(), scales.group_len(), levels.to_vec());
        let (rows, damping) = (weights.len() / width, self.unit * self.damping.max(LEAST_DAMPING));
        scales.apply(&mut errors);
        errors.iter_mut().zip(weights).for_each(|(value, weight)| *value = weight - *value);
        for start in (0..sweeps).flat_map(|_| (0..width).step_by(BAND)) {
            let len = BAND.min(width - start);
            let (mut pulls, part) = (vec![0.0; rows * len], &self.hessian.values[start * width..][..len * width]);
            let (left, right) =
                (MatRef::from_row_major_slice(&errors, rows, width), MatRef::from_column_major_slice(part, width, len));
            matmul(MatMut::from_row_major_slice_mut(&mut pulls, rows, len), Accum::Replace, left, right, 1.0, Par::Seq);
            let mut hessian = Vec::from_iter(part.chunks_exact(width).flat_map(|row| &row[start..][..len]).copied());
            hessian.iter_mut().step_by(len + 1).for_each(|diagonal| *diagonal += damping);
            for (row, pulls) in pulls.chunks_exact_mut(len).enumerate() {
                let (at, errors) = (row * width + start, &mut errors[row * width + start..][..len]);
                pulls.iter_mut().zip(&*errors).for_each(|(pull, error)| *pull += damping * error);
                let mut band = Band { hessian: &hessian, errors, pulls };
                for first in (0..len).step_by(group) {
                    band.refine_group(first, scales, (at + first) / group, &mut levels[at + first..][..group]);
                }
            }
        }
    }
}
