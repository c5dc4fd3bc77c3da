//! Products with weights, in both directions. A frozen weight's gradient is never formed.

use hone_graph::{LowRank, Projection, ValueId};

use super::forward::Pass;
use crate::Result;
use crate::arithmetic::Element;
use crate::matrix::Stored;
use crate::memory::Address;
use crate::products::{Factor, Operand};
use crate::rows::Change;
use crate::step::Step;

impl Pass<'_, '_> {
    /// Makes a value the shared operand of its `kind`, unless it is that already.
    fn share(&mut self, kind: usize, id: ValueId, floats: Address) -> Operand {
        let [rows, width] = self.shape(id);
        let known = self.operands[kind].take().filter(|(own, operand)| *own == id && operand.floats == floats);
        known.map_or_else(|| Operand::new(floats, rows, width), |(_, operand)| operand)
    }

    /// It lasts until another of its kind is asked for.
    fn factor(&mut self, kind: usize, id: ValueId, floats: Address, element: Element) -> Result<Factor> {
        let operand = self.share(kind, id, floats);
        self.operands[kind].insert((id, operand)).1.factor(self.lane, element)
    }

    pub(super) fn value_factor(&mut self, id: ValueId, element: Element) -> Result<Factor> {
        self.factor(0, id, self.value(id), element)
    }

    pub(super) fn linear(&mut self, step: &Step<'_>, projection: Projection) -> Result<()> {
        let (id, operand) = (step.node.inputs[0], self.share(0, step.node.inputs[0], step.inputs[0]));
        step.project(self.lane, &mut self.operands[0].insert((id, operand)).1, projection, step.outputs[0])
    }

    /// Its second output gets the low-rank product, with the scale in it.
    pub(super) fn adapt(&mut self, step: &Step<'_>, change: LowRank) -> Result<()> {
        let ([down, up], element) = ([change.down, change.up].map(|id| step.matrix(id).stored), step.arithmetic.usual);
        let (x, narrow) = (self.value_factor(step.node.inputs[0], element)?, step.outputs[1]);
        self.lane.project(x, down, narrow, false)?;
        self.lane.change(narrow, Change::Scale(change.scale), narrow, step.rows * down.rows);
        let mut narrow = Operand::new(narrow, step.rows, down.rows);
        let narrow = narrow.factor(self.lane, element)?;
        self.lane.project(narrow, up, step.outputs[0], true)
    }

    /// Passes the gradient of `x · weightᵀ` to `x`, and to the weight if that has `sums`.
    fn pass_back_product(&mut self, gradient: Factor, x: ValueId, weight: Stored, sums: Address) -> Result<()> {
        if sums != Address::NONE {
            let x = self.value_factor(x, gradient.element)?;
            self.lane.add_outer_products(gradient, x, sums)?;
        }
        if self.backward.has_gradient[x.0] {
            let so_far = self.store.gradients[x.0].take();
            let (adds, sum) = (so_far.is_some(), so_far.map_or_else(|| self.buffer(x), Ok)?);
            self.lane.project_back(gradient, weight, self.store.gradients[x.0].insert(sum).address, adds)?;
        }
        Ok(())
    }

    pub(super) fn pass_back_linear(
        &mut self,
        step: &Step<'_>,
        projection: Projection,
        gradient: Address,
    ) -> Result<()> {
        let (weight, sums) = (step.matrix(projection.weight).stored, self.sums(projection.weight));
        self.lane.add_columns(
            [gradient, Address::NONE],
            [step.rows, weight.rows],
            self.sums(projection.bias),
            weight.rows,
        );
        let gradient = self.factor(1, step.node.outputs[0], gradient, step.arithmetic.of(weight.format))?;
        self.pass_back_product(gradient, step.node.inputs[0], weight, sums)
    }

    /// The gradient is also that of the product which was added to.
    pub(super) fn pass_back_adapter(&mut self, step: &Step<'_>, change: LowRank, gradient: Address) -> Result<()> {
        let ([down, up], element) = ([change.down, change.up].map(|id| step.matrix(id).stored), step.arithmetic.usual);
        let (gradient, inner) =
            (self.factor(1, step.node.inputs[1], gradient, element)?, self.buffer(step.node.outputs[1])?);
        self.lane.project_back(gradient, up, inner.address, false)?;
        self.lane.change(inner.address, Change::Scale(change.scale), inner.address, step.rows * down.rows);
        let [mut narrow, mut of_narrow] =
            [step.outputs[1], inner.address].map(|own| Operand::new(own, step.rows, down.rows));
        if self.sums(change.up) != Address::NONE {
            let narrow = narrow.factor(self.lane, element)?;
            self.lane.add_outer_products(gradient, narrow, self.sums(change.up))?;
        }
        let of_narrow = of_narrow.factor(self.lane, element)?;
        self.pass_back_product(of_narrow, step.node.inputs[0], down, self.sums(change.down))
    }
}
