//! Launches the ops that carry a state from token to token, in both directions.

use hone_graph::{DeltaRule, WeightId, first_rows};

use crate::Result;
use crate::lane::Lane;
use crate::launch::{fields, launch};
use crate::memory::Address;
use crate::modules::Module;
use crate::nvidia::driver::Grid;
use crate::step::Step;

/// The tokens between the memories that the delta rule's backward pass saves.
const STRIDE: usize = 32;

/// The module, and a grid with a warp for each row of each head's memory.
fn delta_rule_kernels(rule: &DeltaRule, segments: usize) -> (Module, Grid) {
    let blocks = [(rule.value_heads * rule.value_dim).div_ceil(4), segments, 1];
    (Module::DeltaRule(rule.key_dim.div_ceil(32)), Grid { blocks, threads: 128, shared_bytes: 0 })
}

impl Step<'_> {
    /// Where an op's state starts in a slot.
    fn state_start(&self, state: usize) -> usize {
        self.graph.states[..state].iter().sum()
    }

    fn convolution_fields(&self, kernel: WeightId, state: usize) -> [u64; 8] {
        let (side, taps) = (self.tables.side(self.space), self.graph.weight(kernel).shape.columns());
        let (kernel, state) = (self.floats(kernel), self.state_start(state));
        fields![side.segments, side.lists, side.owners, self.inputs[0], kernel, self.width(0), taps, state]
    }

    pub(crate) fn convolve(&self, lane: &mut Lane<'_>, kernel: WeightId, state: usize) {
        let (all, channels) = (self.convolution_fields(kernel, state), self.batch.segments.len() * self.width(0));
        launch!(lane, Convolution::convolve, Grid::threads(self.len()); all, self.outputs[0], self.len());
        launch!(lane, Convolution::save_inputs, Grid::threads(channels); all, channels);
    }

    pub(crate) fn pass_back_convolution(
        &self,
        lane: &mut Lane<'_>,
        kernel: WeightId,
        [gradient, out, sums]: [Address; 3],
    ) {
        let all = self.convolution_fields(kernel, 0);
        launch!(lane, Convolution::pass_convolution, Grid::threads(self.len()); all, gradient, out, sums, self.len());
    }

    fn rule_fields(&self, rule: &DeltaRule, state: usize) -> [u64; 12] {
        let (side, [x, fadings, rates]) = (self.tables.side(self.space), [0, 1, 2].map(|input| self.inputs[input]));
        let ([decay, bias], state) =
            ([rule.decay, rule.fading_bias].map(|id| self.floats(id)), self.state_start(state));
        let DeltaRule { key_heads, key_dim, value_heads, value_dim, .. } = *rule;
        fields![
            side.segments,
            side.lists,
            x,
            fadings,
            rates,
            decay,
            bias,
            key_heads,
            key_dim,
            value_heads,
            value_dim,
            state
        ]
    }

    pub(crate) fn delta_rule(&self, lane: &mut Lane<'_>, rule: &DeltaRule, state: usize) {
        let (module, grid) = delta_rule_kernels(rule, self.batch.segments.len());
        launch!(lane, (module).answer, grid; self.rule_fields(rule, state), DeltaRule::EPSILON, self.outputs[0]);
    }

    /// `slopes` are those of the three inputs, which start as zeros, and the sums for the two weights.
    pub(crate) fn pass_back_delta_rule(
        &self,
        lane: &mut Lane<'_>,
        rule: &DeltaRule,
        gradient: Address,
        slopes: [Address; 5],
    ) -> Result<()> {
        let ((module, grid), all, slopes) =
            (delta_rule_kernels(rule, 1), self.rule_fields(rule, 0), slopes.map(|own| own.0));
        for (segment, first) in self.batch.segments.iter().zip(first_rows(&self.batch.segments)) {
            let spare = lane.floats((segment.len.div_ceil(STRIDE) + STRIDE) * rule.state_len())?;
            launch!(lane, (module).pass_answers, grid; all, DeltaRule::EPSILON, first, segment.len, gradient, spare, slopes);
        }
        Ok(())
    }
}
