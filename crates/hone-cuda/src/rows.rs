//! The small kernels that many ops are made of.

use hone_graph::Activation;

use crate::arithmetic::Element;
use crate::lane::Lane;
use crate::launch::{fields, launch};
use crate::memory::Address;
use crate::nvidia::driver::Grid;

/// What is done to each value of `a`.
#[derive(Clone, Copy)]
pub(crate) enum Change {
    /// These two take values that repeat after so many.
    Add(Address, usize),
    Multiply(Address, usize),
    Scale(f32),
    Activate(Activation),
    /// The activation times these.
    Gate(Activation, Address),
    /// The activation's slope times these.
    Slope(Activation, Address),
}

/// The kernels' number for an activation, or −1 for none; and its limit.
pub(crate) fn activation_code(activation: Option<Activation>) -> (i32, f32) {
    match activation {
        None => (-1, 0.0),
        Some(Activation::Silu) => (0, 0.0),
        Some(Activation::Gelu) => (1, 0.0),
        Some(Activation::GeluTanh) => (2, 0.0),
        Some(Activation::Relu) => (3, 0.0),
        Some(Activation::Sigmoid) => (4, 0.0),
        Some(Activation::Tanh { limit }) => (5, limit),
    }
}

/// The levels of `len` values, and the scales that follow them.
pub(crate) fn int8_parts(address: Address, len: usize) -> [u64; 2] {
    if address == Address::NONE { [0; 2] } else { fields![address, address.after_bytes(len)] }
}

/// Rows that are `stride` floats apart.
pub(crate) fn spaced(values: Address, stride: usize) -> [u64; 3] {
    picked(values, stride, Address::NONE)
}

/// Those of them that a list names.
pub(crate) fn picked(values: Address, stride: usize, list: Address) -> [u64; 3] {
    fields![values, stride, list]
}

impl Lane<'_> {
    /// `out` may be any of the inputs.
    pub(crate) fn change(&mut self, a: Address, change: Change, out: Address, count: usize) {
        let code = |activation| activation_code(Some(activation));
        let (operation, b, period, (kind, number)) = match change {
            Change::Add(b, period) => (0, b, period, (0, 0.0)),
            Change::Multiply(b, period) => (1, b, period, (0, 0.0)),
            Change::Scale(factor) => (2, Address::NONE, count, (0, factor)),
            Change::Activate(activation) => (3, Address::NONE, count, code(activation)),
            Change::Gate(activation, b) => (4, b, count, code(activation)),
            Change::Slope(activation, b) => (5, b, count, code(activation)),
        };
        launch!(self, Rows::combine, Grid::threads(count.div_ceil(4)); operation, a, b, period, kind, number, out, count);
    }

    pub(crate) fn move_rows(&mut self, from: [u64; 3], to: [u64; 3], [rows, width]: [usize; 2], adds: bool) {
        launch!(self, Rows::move_rows, Grid::threads(rows * width); from, to, width, adds, rows * width);
    }

    pub(crate) fn copy(&mut self, from: Address, to: Address, words: usize) {
        self.move_rows(spaced(from, 0), spaced(to, 0), [1, words], false);
    }

    pub(crate) fn convert(&mut self, from: (Element, Address), to: (Element, Address), count: usize) {
        launch!(self, Rows::convert, Grid::threads(count.div_ceil(8)); from.0, from.1, [0u64; 2], to.0, to.1, count);
    }

    pub(crate) fn quantize(&mut self, x: Address, out: Address, count: usize) {
        launch!(self, Rows::quantize, Grid::threads(count); x, int8_parts(out, count), count);
    }

    /// For kernels whose threads stride over their values.
    pub(crate) fn filling_grid(&self, count: usize) -> Grid {
        Grid::threads(count.div_ceil(8).min(2048 * self.gpu.card.processors))
    }

    /// Adds to an f64.
    pub(crate) fn add_squares(&mut self, x: Address, out: Address, count: usize) {
        launch!(self, Training::add_squares, self.filling_grid(count); x, out, count);
    }

    /// Adds each column of `a`, times `b` if there is one, to `sums`, which repeats after `period` and may be absent.
    pub(crate) fn add_columns(
        &mut self,
        [a, b]: [Address; 2],
        [rows, width]: [usize; 2],
        sums: Address,
        period: usize,
    ) {
        if sums != Address::NONE {
            launch!(self, Training::add_columns, Grid::threads(rows.div_ceil(64) * width); a, b, rows, width, sums, period);
        }
    }
}
