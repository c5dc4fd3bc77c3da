//! Products with many rows, on the tensor cores: by cuBLASLt, or by a plain kernel where that has none.

use std::ops::Range;

use crate::Result;
use crate::arithmetic::Element;
use crate::lane::Lane;
use crate::launch::{fields, launch};
use crate::matrix::{Matrix, Stored};
use crate::memory::{Address, Lifetime, Memory};
use crate::modules::Module;
use crate::nvidia::driver::Grid;
use crate::rows::int8_parts;
use crate::stream::Command;

/// Of the plain kernel's tiles.
const SIDE: usize = 64;

/// A dense matrix. `rows` and `columns` are as a product sees it, after any turning.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Factor {
    pub address: Address,
    pub element: Element,
    pub rows: usize,
    pub columns: usize,
    /// The elements between two rows as they are stored.
    pub stride: usize,
    pub is_turned: bool,
    /// Where the f32 is that FP8 is multiplied by.
    pub scale: Address,
}

impl Factor {
    pub(crate) fn new(address: Address, element: Element, rows: usize, columns: usize) -> Self {
        Self { address, element, rows, columns, stride: columns, is_turned: false, scale: Address::NONE }
    }

    pub(crate) fn floats(address: Address, rows: usize, columns: usize) -> Self {
        Self::new(address, Element::F32, rows, columns)
    }

    pub(crate) fn turned(self) -> Self {
        Self { rows: self.columns, columns: self.rows, is_turned: !self.is_turned, ..self }
    }

    /// The elements from one row to the next, and from one column to the next.
    fn steps(self) -> [usize; 2] {
        if self.is_turned { [1, self.stride] } else { [self.stride, 1] }
    }

    pub(crate) fn some_rows(self, rows: Range<usize>) -> Self {
        let address = self.address.after_bytes(rows.start * self.steps()[0] * self.element.bytes());
        Self { address, rows: rows.len(), ..self }
    }

    fn some_columns(self, columns: Range<usize>) -> Self {
        self.turned().some_rows(columns).turned()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Product {
    pub left: Factor,
    pub right: Factor,
    /// Floats, and not turned.
    pub out: Factor,
    pub adds: bool,
}

/// Activations in either form or both, with the copies that products have asked for.
pub(crate) struct Operand {
    pub floats: Address,
    pub int8: Address,
    pub rows: usize,
    pub width: usize,
    copies: Vec<(Element, Memory)>,
}

impl Operand {
    pub(crate) fn new(floats: Address, rows: usize, width: usize) -> Self {
        Self { floats, int8: Address::NONE, rows, width, copies: Vec::new() }
    }

    pub(crate) fn with_int8(self, int8: Address) -> Self {
        Self { int8, ..self }
    }

    pub(crate) fn factor(&mut self, lane: &mut Lane<'_>, element: Element) -> Result<Factor> {
        let (rows, width, len) = (self.rows, self.width, self.rows * self.width);
        if element == Element::F32 && self.floats != Address::NONE {
            return Ok(Factor::floats(self.floats, rows, width));
        }
        if !self.copies.iter().any(|(own, _)| *own == element) {
            let copy = if element == Element::Fp8 {
                let floats = self.factor(lane, Element::F32)?.address;
                lane.narrow(floats, len, Lifetime::Passing)?
            } else {
                let (copy, grid) = (lane.allocate(len * element.bytes())?, Grid::threads(len.div_ceil(8)));
                launch!(lane, Rows::convert, grid; Element::F32, self.floats, int8_parts(self.int8, len), element, copy, len);
                copy
            };
            self.copies.push((element, copy));
        }
        let (_, copy) = self.copies.iter().find(|(own, _)| *own == element).expect("it was just made");
        Ok(if element == Element::Fp8 {
            narrowed(copy, rows, width)
        } else {
            Factor::new(copy.address, element, rows, width)
        })
    }
}

fn narrowed(memory: &Memory, rows: usize, columns: usize) -> Factor {
    Factor {
        scale: memory.address.after_bytes(rows * columns),
        ..Factor::new(memory.address, Element::Fp8, rows, columns)
    }
}

impl Lane<'_> {
    /// Says whether cuBLASLt took it.
    fn offer(&mut self, product: Product) -> Result<bool> {
        let algorithm = self.stream.cublas.as_mut().map(|cublas| cublas.choose(&product)).transpose()?.flatten();
        Ok(algorithm.map(|algorithm| self.record(Command::Product(product, algorithm))).is_some())
    }

    pub(crate) fn multiply(&mut self, left: Factor, right: Factor, out: Factor, adds: bool) -> Result<()> {
        assert!(
            left.element == right.element
                && [left.rows, left.columns, out.columns] == [out.rows, right.rows, right.columns]
        );
        if left.columns == 0 || out.rows == 0 || !self.offer(Product { left, right, out, adds })? {
            let lines = |own: Factor| fields![own.address, own.rows, own.steps()[0], own.steps()[1]];
            let (module, grid) = (
                Module::Product(left.element),
                Grid::blocks(out.rows.div_ceil(SIDE) * out.columns.div_ceil(SIDE), 2 * SIDE),
            );
            launch!(self, (module).product, grid; lines(left), lines(right.turned()), left.columns, out.address, out.stride, adds);
        }
        Ok(())
    }

    /// Gives `each` a weight in this element: at once if it is stored so, or else a panel of rows at a time.
    fn each_panel(
        &mut self,
        weight: Stored,
        element: Element,
        mut each: impl FnMut(&mut Self, Range<usize>, Factor) -> Result<()>,
    ) -> Result<()> {
        if Element::stored_in(weight.format) == Some(element) {
            return each(self, 0..weight.rows, Factor::new(weight.bodies, element, weight.rows, weight.columns));
        }
        for rows in self.gpu.panels(weight.rows, weight.columns) {
            let panel = self.allocate(rows.len() * weight.columns * element.bytes())?;
            self.decode(weight.part(rows.clone()), Address::NONE, rows.len(), (element, panel.address));
            each(self, rows.clone(), Factor::new(panel.address, element, rows.len(), weight.columns))?;
        }
        Ok(())
    }

    /// `x · weightᵀ`.
    pub(crate) fn project(&mut self, x: Factor, weight: Stored, out: Address, adds: bool) -> Result<()> {
        let out = Factor::floats(out, x.rows, weight.rows);
        self.each_panel(weight, x.element, |lane, rows, panel| {
            lane.multiply(x, panel.turned(), out.some_columns(rows), adds)
        })
    }

    /// `gradient · weight`.
    pub(crate) fn project_back(&mut self, gradient: Factor, weight: Stored, out: Address, adds: bool) -> Result<()> {
        let out = Factor::floats(out, gradient.rows, weight.columns);
        self.each_panel(weight, gradient.element, |lane, rows, panel| {
            lane.multiply(gradient.some_columns(rows.clone()), panel, out, adds || rows.start > 0)
        })
    }

    /// Adds `aᵀ · b` to `sums`.
    pub(crate) fn add_outer_products(&mut self, a: Factor, b: Factor, sums: Address) -> Result<()> {
        self.multiply(a.turned(), b, Factor::floats(sums, a.columns, b.columns), true)
    }

    /// A multiple of 16 floats as FP8, followed by their scale.
    fn narrow(&mut self, x: Address, len: usize, lifetime: Lifetime) -> Result<Memory> {
        let (largest, out) = (self.zeros(1)?, self.allocate_for(len + 4, lifetime)?);
        launch!(self, Rounding::find_largest, self.filling_grid(len); x, largest, len);
        launch!(self, Rounding::to_fp8, Grid::threads(len / 4); x, largest, out.address.after_bytes(len), out, len / 4);
        Ok(out)
    }

    /// `x · weightᵀ` in FP8, if cuBLASLt has a kernel for its shape.
    pub(crate) fn project_narrowly(&mut self, x: &mut Operand, weight: &Matrix, out: Address) -> Result<bool> {
        let Stored { rows, columns, .. } = weight.stored;
        if rows % 16 != 0 || columns % 16 != 0 {
            return Ok(false);
        }
        if weight.narrowed.get().is_none() {
            let floats = self.floats(rows * columns)?;
            self.decode(weight.stored, Address::NONE, rows, (Element::F32, floats.address));
            let copy = self.narrow(floats.address, rows * columns, Lifetime::Lasting)?;
            self.flush()?;
            _ = weight.narrowed.set(copy);
        }
        let right = narrowed(weight.narrowed.get().expect("it was just made"), rows, columns).turned();
        let left = x.factor(self, Element::Fp8)?;
        self.offer(Product { left, right, out: Factor::floats(out, x.rows, rows), adds: false })
    }
}
