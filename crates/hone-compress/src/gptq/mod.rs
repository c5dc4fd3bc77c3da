//! GPTQ, in the form that needs one Cholesky factor and no inverse.
//!
//! With `H = L Lᵀ`, a row's error `e` costs `‖e L‖²`, and `(e L)ⱼ` involves only the errors from column `j` on.
//! So columns are rounded from last to first, each aiming at the value that cancels the errors already made.

mod refine;

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::matmul::matmul;
use faer::linalg::triangular_solve::{solve_unit_lower_triangular_in_place, solve_unit_upper_triangular_in_place};
use faer::{Accum, Mat, MatMut, Par};
use hone_report::number;

const DAMPING_TRIES: i32 = 12;
/// The share of the least-squares correction that is applied. Half keeps three quarters of what the fit gains, and
/// a quarter of the noise that it picks up from a finite text.
const CORRECTION: f32 = 0.5;
/// Columns rounded between two matrix products.
pub(crate) const BAND: usize = 128;

/// Whatever takes weights to values that can be stored, one at a time.
pub(crate) trait Rounder {
    /// How many columns it looks at together before it rounds any of them. It divides [`BAND`].
    fn span(&self) -> usize {
        1
    }

    /// Gets the values that a span from column `first` would have if they needed no rounding.
    fn prepare(&mut self, _row: usize, _first: usize, _ideal: &[f32]) {}

    fn round(&mut self, row: usize, column: usize, target: f32) -> f32;
}

/// The sum of `xᵀx` over the inputs of a linear op.
pub(crate) struct Hessian {
    pub width: usize,
    pub tokens: usize,
    pub values: Vec<f32>,
}

impl Hessian {
    /// From its row-major lower triangle.
    pub(crate) fn of_lower(width: usize, tokens: usize, mut values: Vec<f32>) -> Self {
        // A few columns at a time stay in cache.
        for first in (0..width).step_by(16) {
            for row in first..width {
                (first..row.min(first + 16))
                    .for_each(|column| values[column * width + row] = values[row * width + column]);
            }
        }
        Self { width, tokens: tokens.max(1), values }
    }

    pub(crate) fn at(&self, a: usize, b: usize) -> f32 {
        self.values[a * self.width + b]
    }

    /// The order in which the busiest columns stand last, and so are rounded first, while the most others remain to make
    /// up for them. Each `span` neighbours stay together, and with `keeps_spans` as they are.
    pub(crate) fn order(&self, span: usize, keeps_spans: bool) -> Vec<usize> {
        let (mut order, energy) = (Vec::from_iter(0..self.width), |column: usize| self.at(column, column));
        let sums: Vec<f32> = order.chunks(span).map(|own| own.iter().copied().map(energy).sum()).collect();
        // A short span must not shift the others.
        let rank = |column: usize| if column >= self.width / span * span { f32::INFINITY } else { sums[column / span] };
        order.sort_by(|&a, &b| {
            let within = if keeps_spans { a.cmp(&b) } else { energy(a).total_cmp(&energy(b)) };
            rank(a).total_cmp(&rank(b)).then((a / span).cmp(&(b / span))).then(within)
        });
        order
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
    pub(crate) fn factor(&self, order: Vec<usize>) -> Option<Factor<'_>> {
        let (width, unit) = (self.width, self.typical_diagonal());
        let mut scratch = MemBuffer::new(cholesky_in_place_scratch::<f32>(width, Par::Seq, Default::default()));
        (0..DAMPING_TRIES).map(|tries| self.usual_damping() * 10f32.powi(tries)).find_map(|damping| {
            let mut feedback = Mat::from_fn(width, width, |i, j| match i.cmp(&j) {
                std::cmp::Ordering::Less => 0.0,
                std::cmp::Ordering::Equal => self.at(order[i], order[j]) / unit + damping,
                std::cmp::Ordering::Greater => self.at(order[j], order[i]) / unit,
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
            sound.then(|| Factor { hessian: self, order: order.clone(), feedback, importance, unit, damping })
        })
    }

    /// A line for the report if [`Self::factor`] had trouble with the input of `weights`.
    pub(crate) fn damping_note(&self, factor: Option<&Factor<'_>>, weights: &str) -> Option<String> {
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
pub(crate) struct Factor<'a> {
    hessian: &'a Hessian,
    pub order: Vec<usize>,
    /// Lower triangular, with ones on its diagonal.
    feedback: Mat<f32>,
    /// What an error in each column costs once the remaining columns have made up for it; in the original order.
    pub importance: Vec<f32>,
    unit: f32,
    damping: f32,
}

impl Factor<'_> {
    /// For each column, the share of an error's cost that is left once later columns have made up for it.
    pub(crate) fn shares_left(&self) -> Vec<f32> {
        let share = |(at, pivot): (usize, &f32)| (pivot - self.damping) * self.unit / self.hessian.at(at, at);
        self.importance
            .iter()
            .enumerate()
            .map(share)
            .map(|share| if share <= 1.0 { share.max(0.0) } else { 1.0 })
            .collect()
    }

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

    /// Adds what the errors of the column at `place` ask of the `targets` before it, which start at the place `start`.
    fn pass_on(&self, place: usize, errors: &[f32], start: usize, mut targets: MatMut<'_, f32>) {
        for next in start..place {
            let (share, targets) = (self.feedback[(place, next)], targets.as_mut().col_mut(next - start));
            let targets = targets.try_as_col_major_mut().expect("a column is in one piece").as_slice_mut();
            targets.iter_mut().zip(errors).for_each(|(target, error)| *target += share * error);
        }
    }

    /// Shows `rounder` the span at the places from `start`, whose targets `ideal` are so far.
    fn show(&self, weights: &[f32], start: usize, mut ideal: Mat<f32>, rounder: &mut impl Rounder) {
        let (width, columns) = (self.order.len(), &self.order[start..][..ideal.ncols()]);
        for (at, column) in columns.iter().enumerate().rev() {
            let own = weights[*column..].iter().step_by(width).zip(ideal.col_as_slice(at));
            self.pass_on(start + at, &Vec::from_iter(own.map(|(weight, ideal)| weight - ideal)), start, ideal.as_mut());
        }
        let (first, mut values) = (start_of(columns), vec![0.0; columns.len()]);
        for row in 0..ideal.nrows() {
            columns.iter().enumerate().for_each(|(at, column)| values[column - first] = ideal[(row, at)]);
            rounder.prepare(row, first, &values);
        }
    }

    /// Has `rounder` round some row-major `weights`. The order must keep its spans together.
    pub(crate) fn round(&self, weights: &[f32], rounder: &mut impl Rounder) {
        let (width, span) = (self.order.len(), rounder.span());
        let rows = weights.len() / width;
        let mut errors = Mat::<f32>::zeros(rows, width);
        for start in (0..width).step_by(BAND).rev() {
            let (len, end) = (BAND.min(width - start), width.min(start + BAND));
            let mut targets = Mat::from_fn(rows, len, |row, j| weights[row * width + self.order[start + j]]);
            let earlier = self.feedback.submatrix(end, start, width - end, len);
            matmul(&mut targets, Accum::Add, errors.subcols(end, width - end), earlier, 1.0, Par::Seq);
            for place in (start..end).rev() {
                if span > 1 && (place + 1 == end || (place + 1).is_multiple_of(span)) {
                    let first = place / span * span;
                    self.show(weights, first, targets.subcols(first - start, place + 1 - first).to_owned(), rounder);
                }
                let (column, errors) = (self.order[place], errors.col_as_slice_mut(place));
                for (row, (error, &target)) in errors.iter_mut().zip(targets.col_as_slice(place - start)).enumerate() {
                    *error = weights[row * width + column] - rounder.round(row, column, target);
                }
                self.pass_on(place, errors, start, targets.as_mut());
            }
        }
    }
}

fn start_of(columns: &[usize]) -> usize {
    columns.iter().copied().min().unwrap_or(0)
}

#[cfg(test)]
pub(crate) mod tests {
    use hone_kernels::{BLOCK, Grid};

    use super::*;

    const WIDTH: usize = 160;

    /// Q4_0's levels for one row, under given scales.
    struct Fixed([f32; 5], Vec<f32>);

    impl Rounder for Fixed {
        fn round(&mut self, _: usize, column: usize, target: f32) -> f32 {
            self.1[column] = Grid::Q4_0.nearest(target / self.0[column / BLOCK]);
            self.1[column] * self.0[column / BLOCK]
        }
    }

    /// The summed squares of what row-major errors do to the products.
    pub(crate) fn cost(hessian: &Hessian, weights: &[f32], rounded: &[f32]) -> f32 {
        let width = hessian.width;
        let errors =
            Mat::from_fn(weights.len() / width, width, |row, j| weights[row * width + j] - rounded[row * width + j]);
        let products = &errors * Mat::from_fn(width, width, |i, j| hessian.at(i, j)) * errors.transpose();
        products.diagonal().column_vector().sum()
    }

    pub(crate) fn noise(rng: &mut fastrand::Rng, len: usize) -> Vec<f32> {
        (0..len).map(|_| rng.f32() - 0.5).collect()
    }

    /// Of inputs with uneven, correlated channels and one dead one.
    pub(crate) fn hessian(rng: &mut fastrand::Rng, width: usize) -> Hessian {
        let (tokens, sizes) = (16 * width, noise(rng, width));
        let (shared, own) = (noise(rng, tokens * 11), noise(rng, tokens * width));
        let x = Mat::from_fn(tokens, width, |t, i| {
            (i.min(1) as f32) * sizes[i] * (2.0 * shared[t * 11 + i % 11] + own[t * width + i])
        });
        let gram = x.transpose() * &x;
        let lower = |at: usize| if at / width < at % width { f32::NAN } else { gram[(at / width, at % width)] };
        Hessian::of_lower(width, tokens, (0..width * width).map(lower).collect())
    }

    fn damped(hessian: &Hessian, factor: &Factor<'_>) -> Mat<f64> {
        let damping = |i, j| if i == j { factor.damping * factor.unit } else { 0.0 };
        Mat::from_fn(WIDTH, WIDTH, |i, j| f64::from(hessian.at(i, j) + damping(i, j)))
    }

    /// The published algorithm: an explicit inverse, from which each column is eliminated after it is rounded.
    #[test]
    fn rounding_equals_the_textbook_update() {
        use faer::linalg::solvers::DenseSolveCore;
        let mut rng = fastrand::Rng::with_seed(1);
        let hessian = hessian(&mut rng, WIDTH);
        let (factor, weights, scales) =
            (hessian.factor(hessian.order(1, false)).unwrap(), noise(&mut rng, WIDTH), [0.07, -0.06, 0.05, 0.08, 0.07]);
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
        let mut rounder = Fixed(scales, vec![0.0; WIDTH]);
        factor.round(&weights, &mut rounder);
        assert_eq!(rounder.1, expected);
    }

    #[test]
    fn a_correction_solves_the_damped_system() {
        let mut rng = fastrand::Rng::with_seed(2);
        let hessian = hessian(&mut rng, WIDTH);
        let (factor, step) = (hessian.factor(hessian.order(1, false)).unwrap(), noise(&mut rng, 2 * WIDTH));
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
            let hessian = Hessian::of_lower(2, 1000, vec![1.0, 0.0, off_diagonal, 1.0]);
            hessian.damping_note(hessian.factor(hessian.order(1, false)).as_ref(), "w")
        };
        assert_eq!(note(1.0), None);
        assert!(
            note(1.3).unwrap().contains("Hessian of w would not factor, so its damping was raised from 0.010 to 1.0")
        );
        assert!(note(f32::NAN).unwrap().contains("no error feedback"));
    }
}
