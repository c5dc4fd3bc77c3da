//! What errors in one matrix do to the model's predictions, and so what each format would cost.
//!
//! With `g` the gradient of a sampled token's log-probability by a product's result and `x` its input, an error `E` in
//! the matrix adds about `(gᵀ E x)² / 2` of KL. The sum over tokens is taken as a weight for each row times one for each
//! column.

use hone_graph::{Format, Shape, WeightInfo};
use hone_kernels::{BLOCK, Isa, Scales};
use hone_models::Tensors;

/// Rows that stand for a matrix, and those of them that a codebook is tried on.
const SAMPLED_ROWS: usize = 48;
const CODEBOOK_ROWS: usize = 8;

pub(super) struct Exposure {
    /// Their ratios alone count. A stack's experts all have the same.
    pub rows: Vec<f32>,
    /// Twice the summed KL for a squared error of one in that column of every row.
    pub columns: Vec<f32>,
    /// The same for a weight of one, from rounding its input to 8 bits.
    pub noise: Vec<f32>,
}

impl Exposure {
    pub(super) fn new(shape: Shape) -> Self {
        let rows = if let Shape::Stack { rows, .. } = shape { rows } else { shape.rows() };
        Self { rows: vec![0.0; rows], columns: vec![0.0; shape.columns()], noise: vec![0.0; shape.columns()] }
    }

    /// `x` has an input for each gradient, or one for several in a row.
    pub(super) fn add(&mut self, x: &[f32], gradients: &[f32]) {
        let (inputs, rows) = (x.chunks_exact(self.columns.len()), self.rows.len());
        let each = gradients.len() / inputs.len().max(1);
        for (x, gradients) in inputs.zip(gradients.chunks_exact(each.max(1))) {
            let mut weight = 0.0;
            for gradient in gradients.chunks_exact(rows) {
                self.rows.iter_mut().zip(gradient).for_each(|(sum, slope)| *sum += slope * slope);
                weight += gradient.iter().map(|slope| slope * slope).sum::<f32>();
            }
            self.add_input(x, weight);
        }
    }

    pub(super) fn add_input(&mut self, x: &[f32], weight: f32) {
        self.columns.iter_mut().zip(x).for_each(|(sum, x)| *sum += weight * x * x);
        for (noise, block) in self.noise.chunks_mut(BLOCK).zip(x.chunks(BLOCK)) {
            let step = block.iter().fold(0.0, |most, x| x.abs().max(most)) / 127.0;
            noise.iter_mut().for_each(|sum| *sum += weight * step * step / 12.0);
        }
    }

    /// Rows in proportion to their weights, so that a plain mean over them is the weighted one.
    fn chosen_rows(&self, shape: Shape) -> Vec<usize> {
        let least = self.rows.iter().sum::<f32>() / self.rows.len() as f32 / 100.0 + f32::MIN_POSITIVE;
        let sums: Vec<_> = self
            .rows
            .iter()
            .scan(0.0, |sum, &own| Some(*sum + f64::from(own + least)).inspect(|all| *sum = *all))
            .collect();
        let row = |at: usize| {
            // Any first few of them are spread over the whole too.
            let share = (at * 19 % SAMPLED_ROWS) as f64 + 0.5;
            let row = sums.partition_point(|&sum| sum < sums[sums.len() - 1] * share / SAMPLED_ROWS as f64);
            (at * sums.len() + row) % shape.rows()
        };
        (0..SAMPLED_ROWS).map(row).collect()
    }
}

/// Some rows of a matrix, with what their errors cost.
#[derive(Clone)]
pub(super) struct Sample {
    values: Vec<f32>,
    /// In nats a token.
    pub columns: Vec<f32>,
    noise: Vec<f32>,
    /// The mean square of each column.
    pub sizes: Vec<f32>,
}

impl Sample {
    pub(super) fn read(
        tensors: &Tensors,
        weight: &WeightInfo,
        exposure: &Exposure,
        tokens: usize,
    ) -> hone_models::Result<Self> {
        let (WeightInfo { name, format, shape }, rows) = (weight, exposure.chosen_rows(weight.shape));
        let (width, mut sizes, mut values) = (shape.columns(), vec![0.0; shape.columns()], Vec::new());
        // A table may be far larger than a block, and some matrices can only be read whole.
        let whole = name.starts_with("blk.").then(|| tensors.read(name)).transpose()?;
        for row in rows {
            let stored = whole.as_ref().map(|all| all[format.bytes(row * width)..][..format.bytes(width)].to_vec());
            values.extend(format.decode(&stored.map_or_else(|| tensors.read_rows(name, row..row + 1), Ok)?));
        }
        for row in whole.iter().flat_map(|all| all.chunks_exact(format.bytes(width))) {
            sizes.iter_mut().zip(format.decode(row)).for_each(|(sum, x)| *sum += x * x / shape.rows() as f32);
        }
        let [columns, noise] =
            [&exposure.columns, &exposure.noise].map(|sums| sums.iter().map(|sum| sum / 2.0 / tokens as f32).collect());
        Ok(Self { values, columns, noise, sizes })
    }

    /// With each column multiplied by a factor, and its input divided.
    pub(super) fn scaled(&self, factors: &[f32]) -> Self {
        let divided = |all: &[f32]| all.iter().zip(factors).map(|(own, factor)| own / (factor * factor)).collect();
        let values = self.values.iter().zip(factors.iter().cycle()).map(|(value, factor)| value * factor).collect();
        Self { values, columns: divided(&self.columns), noise: divided(&self.noise), sizes: self.sizes.clone() }
    }

    fn mean_over_rows(&self, squares: impl ExactSizeIterator<Item = f32>, costs: &[f32]) -> f64 {
        let rows = squares.len() / costs.len();
        squares.zip(costs.iter().cycle()).map(|(square, cost)| f64::from(square * cost)).sum::<f64>() / rows as f64
    }

    /// The KL that this format would add. Without `is_searched`, its scales are the plain ones.
    pub(super) fn cost(&self, isa: Isa, format: Format, is_searched: bool) -> f64 {
        let values =
            &self.values[..self.columns.len() * if format.run_len() > 1 { CODEBOOK_ROWS } else { SAMPLED_ROWS }];
        let mean = self.columns.iter().sum::<f32>() / self.columns.len() as f32 + f32::MIN_POSITIVE;
        let importance = is_searched.then(|| Vec::from_iter(self.columns.iter().map(|own| own / mean + 0.02)));
        let scales = Scales::fit(isa, format, values, importance.as_deref());
        let mut rounded = scales.round_all(values, importance.as_deref());
        scales.apply(&mut rounded);
        let squares = values.iter().zip(rounded).map(|(value, rounded)| (value - rounded).powi(2));
        self.mean_over_rows(squares, &self.columns) + self.cost_of_input(format)
    }

    fn cost_of_input(&self, format: Format) -> f64 {
        if format.takes_int8() { self.mean_over_rows(self.values.iter().map(|x| x * x), &self.noise) } else { 0.0 }
    }
}
