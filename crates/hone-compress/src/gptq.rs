//! GPTQ, in the form that needs one Cholesky factor and no inverse.
//!
//! With `H = L Lᵀ`, a row's error `e` costs `‖e L‖²`, and `(e L)ⱼ` involves only the errors from column `j` on.
//! So columns are rounded from last to first, each aiming at the value that cancels the errors already made.

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::matmul::matmul;
use faer::{Accum, Mat, Par};
use hone_kernels::{BLOCK, Grid};

/// The usual damping, as a share of the median diagonal. The mean would be swamped by a few outlier channels.
pub(crate) const DAMPING: f32 = 0.01;
const DAMPING_TRIES: i32 = 12;
/// Columns rounded between two matrix products.
const BAND: usize = 64;

/// The sum of `xᵀx` over the inputs of a linear op, as a row-major lower triangle.
pub(crate) struct Hessian {
    pub width: usize,
    pub lower: Vec<f32>,
}

impl Hessian {
    fn at(&self, a: usize, b: usize) -> f32 {
        self.lower[a.max(b) * self.width + a.min(b)]
    }

    pub(crate) fn is_finite(&self) -> bool {
        (0..self.width).all(|i| self.at(i, i).is_finite())
    }

    fn typical_diagonal(&self) -> f32 {
        let mut live: Vec<_> = (0..self.width).map(|i| self.at(i, i)).filter(|&energy| energy > 0.0).collect();
        live.sort_by(f32::total_cmp);
        live.get(live.len() / 2).copied().unwrap_or(1.0)
    }

    /// What an error in each column costs when nothing makes up for it.
    pub(crate) fn importance(&self) -> Vec<f32> {
        let typical = self.typical_diagonal();
        (0..self.width).map(|i| self.at(i, i) / typical + DAMPING).collect()
    }

    /// Raises the damping tenfold until the matrix factors. `None` if no damping helps.
    pub(crate) fn factor(&self) -> Option<Factor> {
        let (width, typical) = (self.width, self.typical_diagonal());
        // The busiest columns stand last and are rounded first, while the most others remain to make up for them.
        let mut order: Vec<_> = (0..width).collect();
        order.sort_by(|&a, &b| self.at(a, a).total_cmp(&self.at(b, b)));
        let mut scratch = MemBuffer::new(cholesky_in_place_scratch::<f32>(width, Par::Seq, Default::default()));
        (0..DAMPING_TRIES).map(|tries| DAMPING * 10f32.powi(tries)).find_map(|damping| {
            let mut feedback = Mat::from_fn(width, width, |i, j| match i.cmp(&j) {
                std::cmp::Ordering::Less => 0.0,
                std::cmp::Ordering::Equal => self.at(order[i], order[j]) / typical + damping,
                std::cmp::Ordering::Greater => self.at(order[i], order[j]) / typical,
            });
            let stack = MemStack::new(&mut scratch);
            cholesky_in_place(feedback.as_mut(), Default::default(), Par::Seq, stack, Default::default()).ok()?;
            let mut importance = vec![0.0; width];
            for j in 0..width {
                let pivot = feedback[(j, j)];
                importance[order[j]] = pivot * pivot;
                feedback.col_as_slice_mut(j)[j..].iter_mut().for_each(|entry| *entry /= pivot);
            }
            // Damping is a floor under every pivot, so one far below it is rounding noise.
            let sound = importance.iter().all(|&cost| cost > damping / 2.0);
            sound.then(|| Factor { order: order.clone(), feedback, importance, damping })
        })
    }
}

pub(crate) struct Factor {
    order: Vec<usize>,
    /// `L` in that order, with each column divided by its diagonal.
    feedback: Mat<f32>,
    /// What an error in each column costs once the remaining columns have made up for it.
    pub importance: Vec<f32>,
    pub damping: f32,
}

impl Factor {
    /// The levels for some row-major `weights`, whose blocks have the given `scales`.
    pub(crate) fn round(&self, grid: Grid, weights: &[f32], scales: &[f32]) -> Vec<f32> {
        let width = self.order.len();
        let rows = weights.len() / width;
        let mut levels = vec![0.0; weights.len()];
        let mut errors = Mat::<f32>::zeros(rows, width);
        for start in (0..width).step_by(BAND).rev() {
            let (len, end) = (BAND.min(width - start), width.min(start + BAND));
            let mut targets = Mat::from_fn(rows, len, |row, j| weights[row * width + self.order[start + j]]);
            let earlier = self.feedback.submatrix(end, start, width - end, len);
            matmul(&mut targets, Accum::Add, errors.subcols(end, width - end), earlier, 1.0, Par::Seq);
            for j in (start..end).rev() {
                let column_errors = errors.col_as_slice_mut(j);
                for (row, (error, target)) in column_errors.iter_mut().zip(targets.col_as_slice(j - start)).enumerate()
                {
                    let at = row * width + self.order[j];
                    levels[at] = grid.nearest(target * Grid::inverse(scales[at / BLOCK]));
                    *error = weights[at] - levels[at] * scales[at / BLOCK];
                }
                for next in start..j {
                    let share = self.feedback[(j, next)];
                    let targets = targets.col_as_slice_mut(next - start).iter_mut();
                    targets.zip(&*column_errors).for_each(|(target, error)| *target += share * error);
                }
            }
        }
        levels
    }
}
