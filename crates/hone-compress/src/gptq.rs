//! GPTQ, in the form that needs one Cholesky factor and no inverse.
//!
//! With `H = L Lᵀ`, a row's error `e` costs `‖e L‖²`, and `(e L)ⱼ` involves only the errors from column `j` on.
//! So columns are rounded from last to first, each aiming at the value that cancels the errors already made.

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::matmul::matmul;
use faer::linalg::triangular_solve::{solve_unit_lower_triangular_in_place, solve_unit_upper_triangular_in_place};
use faer::{Accum, Mat, Par};
use hone_kernels::{BLOCK, Grid};
use hone_report::number;

const DAMPING_TRIES: i32 = 12;
/// The share of the least-squares correction that is applied. Half keeps three quarters of what the fit gains, and
/// a quarter of the noise that it picks up from a finite text.
const CORRECTION: f32 = 0.5;
/// Columns rounded between two matrix products.
const BAND: usize = 64;

/// The sum of `xᵀx` over the inputs of a linear op, as a row-major lower triangle.
pub(crate) struct Hessian {
    pub width: usize,
    pub tokens: usize,
    pub lower: Vec<f32>,
}

impl Hessian {
    fn at(&self, a: usize, b: usize) -> f32 {
        self.lower[a.max(b) * self.width + a.min(b)]
    }

    pub(crate) fn is_finite(&self) -> bool {
        (0..self.width).all(|i| self.at(i, i).is_finite())
    }

    /// The median, since the mean would be swamped by a few outlier channels.
    fn typical_diagonal(&self) -> f32 {
        let mut live: Vec<_> = (0..self.width).map(|i| self.at(i, i)).filter(|&energy| energy > 0.0).collect();
        live.sort_by(f32::total_cmp);
        live.get(live.len() / 2).copied().unwrap_or(1.0)
    }

    /// As a share of the typical diagonal. The fewer tokens there are for each column, the less they are believed.
    fn usual_damping(&self) -> f32 {
        (2.0 * self.width as f32 / self.tokens as f32).max(0.01)
    }

    /// What an error in each column costs when nothing makes up for it.
    pub(crate) fn importance(&self) -> Vec<f32> {
        let typical = self.typical_diagonal();
        (0..self.width).map(|i| self.at(i, i) / typical + 0.01).collect()
    }

    /// Raises the damping tenfold until the matrix factors. `None` if no damping helps.
    pub(crate) fn factor(&self) -> Option<Factor> {
        let (width, unit) = (self.width, self.typical_diagonal());
        // The busiest columns stand last and are rounded first, while the most others remain to make up for them.
        let mut order: Vec<_> = (0..width).collect();
        order.sort_by(|&a, &b| self.at(a, a).total_cmp(&self.at(b, b)));
        let mut scratch = MemBuffer::new(cholesky_in_place_scratch::<f32>(width, Par::Seq, Default::default()));
        (0..DAMPING_TRIES).map(|tries| self.usual_damping() * 10f32.powi(tries)).find_map(|damping| {
            let mut feedback = Mat::from_fn(width, width, |i, j| match i.cmp(&j) {
                std::cmp::Ordering::Less => 0.0,
                std::cmp::Ordering::Equal => self.at(order[i], order[j]) / unit + damping,
                std::cmp::Ordering::Greater => self.at(order[i], order[j]) / unit,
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
            sound.then(|| Factor { order: order.clone(), feedback, importance, unit, damping })
        })
    }

    /// A line for the report if [`Self::factor`] had trouble with the input of `weights`.
    pub(crate) fn damping_note(&self, factor: Option<&Factor>, weights: &str) -> Option<String> {
        let trouble = format!("The Hessian of {weights} would not factor");
        match factor.map(|factor| factor.damping) {
            Some(damping) if damping <= self.usual_damping() => None,
            Some(damping) => Some(format!(
                "{trouble}, so its damping was raised from {} to {} times its median diagonal. \
                 More calibration text, or more varied text, may help.",
                number(self.usual_damping().into(), 2),
                number(damping.into(), 2)
            )),
            None => Some(format!("{trouble} with any damping, so it got no error feedback.")),
        }
    }
}

/// The damped Hessian as `unit × feedback × diag(importance) × feedbackᵀ`, with its columns in `order`.
pub(crate) struct Factor {
    order: Vec<usize>,
    /// Lower triangular, with ones on its diagonal.
    feedback: Mat<f32>,
    /// What an error in each column costs once the remaining columns have made up for it; in the original order.
    pub importance: Vec<f32>,
    unit: f32,
    damping: f32,
}

impl Factor {
    /// Moves row-major `weights` toward those that cancel an error, given its products with their input.
    pub(crate) fn correct(&self, weights: &mut [f32], error_products: &[f32]) {
        let (width, rows) = (self.order.len(), weights.len() / self.order.len());
        let mut steps = Mat::from_fn(width, rows, |j, row| error_products[row * width + self.order[j]]);
        solve_unit_lower_triangular_in_place(self.feedback.as_ref(), steps.as_mut(), Par::Seq);
        let mut steps =
            Mat::from_fn(width, rows, |j, row| steps[(j, row)] / self.unit / self.importance[self.order[j]]);
        solve_unit_upper_triangular_in_place(self.feedback.transpose(), steps.as_mut(), Par::Seq);
        for (row, weights) in weights.chunks_exact_mut(width).enumerate() {
            self.order.iter().zip(steps.col_as_slice(row)).for_each(|(&at, step)| weights[at] += CORRECTION * step);
        }
    }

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

#[cfg(test)]
mod tests {
    use super::*;

    const WIDTH: usize = 160;

    fn noise(rng: &mut fastrand::Rng, len: usize) -> Vec<f32> {
        (0..len).map(|_| rng.f32() - 0.5).collect()
    }

    /// Of inputs with uneven, correlated channels and one dead one.
    fn hessian(rng: &mut fastrand::Rng) -> Hessian {
        let (tokens, sizes) = (2000, noise(rng, WIDTH));
        let (shared, own) = (noise(rng, tokens * 8), noise(rng, tokens * WIDTH));
        let x = Mat::from_fn(tokens, WIDTH, |t, i| {
            (i.min(1) as f32) * sizes[i] * (shared[t * 8 + i % 8] + own[t * WIDTH + i])
        });
        let gram = x.transpose() * &x;
        Hessian { width: WIDTH, tokens, lower: (0..WIDTH * WIDTH).map(|at| gram[(at / WIDTH, at % WIDTH)]).collect() }
    }

    fn damped(hessian: &Hessian, factor: &Factor) -> Mat<f64> {
        let damping = |i, j| if i == j { factor.damping * factor.unit } else { 0.0 };
        Mat::from_fn(WIDTH, WIDTH, |i, j| f64::from(hessian.at(i, j) + damping(i, j)))
    }

    /// The published algorithm: an explicit inverse, from which each column is eliminated after it is rounded.
    #[test]
    fn rounding_equals_the_textbook_update() {
        use faer::linalg::solvers::DenseSolveCore;
        let mut rng = fastrand::Rng::with_seed(1);
        let hessian = hessian(&mut rng);
        let (factor, weights, scales) =
            (hessian.factor().unwrap(), noise(&mut rng, WIDTH), [0.07, -0.06, 0.05, 0.08, 0.07]);
        assert_eq!(hessian.damping_note(Some(&factor), "w"), None);

        let mut inverse = damped(&hessian, &factor).partial_piv_lu().inverse();
        let (mut moving, mut expected): (Vec<f64>, _) = (weights.iter().map(|&w| w.into()).collect(), vec![0.0; WIDTH]);
        for &j in factor.order.iter().rev() {
            expected[j] = Grid::Q4_0.nearest(moving[j] as f32 / scales[j / BLOCK]);
            let error = (moving[j] - f64::from(expected[j] * scales[j / BLOCK])) / inverse[(j, j)];
            (0..WIDTH).for_each(|i| moving[i] -= error * inverse[(i, j)]);
            inverse = Mat::from_fn(WIDTH, WIDTH, |a, b| {
                inverse[(a, b)] - inverse[(a, j)] * inverse[(j, b)] / inverse[(j, j)]
            });
        }
        assert_eq!(factor.round(Grid::Q4_0, &weights, &scales), expected);
    }

    #[test]
    fn a_correction_solves_the_damped_system() {
        let mut rng = fastrand::Rng::with_seed(2);
        let hessian = hessian(&mut rng);
        let (factor, step) = (hessian.factor().unwrap(), noise(&mut rng, 2 * WIDTH));
        let products = Mat::from_fn(2, WIDTH, |row, i| f64::from(step[row * WIDTH + i])) * damped(&hessian, &factor);
        let mut weights = vec![1.0; 2 * WIDTH];
        factor.correct(
            &mut weights,
            &(0..2 * WIDTH).map(|at| products[(at / WIDTH, at % WIDTH)] as f32).collect::<Vec<_>>(),
        );
        assert!(weights.iter().zip(step).all(|(found, step)| (found - 1.0 - CORRECTION * step).abs() < 1e-3));
    }

    #[test]
    fn a_hessian_that_will_not_factor_gets_more_damping_and_a_note() {
        let note = |off_diagonal: f32| {
            let hessian = Hessian { width: 2, tokens: 1000, lower: vec![1.0, 0.0, off_diagonal, 1.0] };
            hessian.damping_note(hessian.factor().as_ref(), "w")
        };
        assert_eq!(note(1.0), None);
        assert!(
            note(1.3).unwrap().contains("Hessian of w would not factor, so its damping was raised from 0.010 to 1.0")
        );
        assert!(note(f32::NAN).unwrap().contains("no error feedback"));
    }
}
