//! Matrix products, shared out among the threads.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::ops::Range;

use crate::int8::SignedBlock;
use crate::integer_tile::Activations;
use crate::matrix::Operands;
use crate::pool::SharedOutput;
use crate::simd::{LANES, Simd, dispatch};
use crate::{Activation, BLOCK, Int8Block, Kernels, Matrix};

/// The most tokens that pass over a panel at once: a multiple of both tile sizes.
const MAX_TOKENS: usize = 132;
/// The activations that pass over every panel should stay in a core's second-level cache.
const ACTIVATION_BYTES: usize = 256 << 10;
/// Each thread gets about one task from each of these rounds, given as where it ends in sixteenths of the panels.
/// Long tasks stream best from memory, and short last ones let the threads finish together.
const ROUNDS: [usize; 5] = [0, 9, 13, 15, 16];
/// Blocks that take a few microseconds to rewrite, and so are worth a task.
const SIGNED_TASK_BLOCKS: usize = 1024;

/// The tokens that a product reads. A form that none of its weights takes may be empty.
#[derive(Clone, Copy)]
pub struct LinearInput<'a> {
    pub tokens: usize,
    pub floats: &'a [f32],
    pub int8: &'a [Int8Block],
}

/// Stack space for a panel's products. Zeroing all of it for one token would cost 2% of a decode step.
struct Room([MaybeUninit<[f32; LANES]>; MAX_TOKENS]);

impl Room {
    fn new() -> Self {
        Self([MaybeUninit::uninit(); MAX_TOKENS])
    }

    fn zeroed(&mut self, tokens: usize) -> &mut [[f32; LANES]] {
        self.0[..tokens].write_copy_of_slice(&[[0.0; LANES]; MAX_TOKENS][..tokens])
    }
}

impl Kernels {
    /// Multiplies one input by several matrices in a single job, each into its own output.
    pub fn linear(&self, input: LinearInput<'_>, matrices: &[&Matrix], outputs: &mut [&mut [f32]]) {
        self.linear_with_biases(input, matrices, &[], outputs);
    }

    /// The same, adding a bias to the products of each matrix that has one.
    pub fn linear_with_biases(
        &self,
        input: LinearInput<'_>,
        matrices: &[&Matrix],
        biases: &[Option<&[f32]>],
        outputs: &mut [&mut [f32]],
    ) {
        assert_eq!(matrices.len(), outputs.len());
        let outputs: Vec<_> = outputs.iter_mut().map(|out| SharedOutput::new(out)).collect();
        let panels = matrices.iter().map(|matrix| matrix.panel_count()).sum();
        self.share_out(input, matrices, panels, |x, tokens, panels| {
            let [mut first, mut second] = [Room::new(), Room::new()];
            let mut products = [first.zeroed(tokens.len()), second.zeroed(tokens.len())];
            let locate = |mut panel: usize| {
                let mut segment = 0;
                while panel >= matrices[segment].panel_count() {
                    panel -= matrices[segment].panel_count();
                    segment += 1;
                }
                (segment, panel)
            };
            // One token waits for memory, which serves it best in order.
            let together = tokens.len().min(2);
            for at in panels.clone().step_by(together) {
                let (count, [first, second]) = (together.min(panels.end - at), &mut products);
                let places = [at, at + count - 1].map(locate);
                match places.map(|(segment, panel)| (matrices[segment], panel)) {
                    pair if count == 2 => Matrix::pair_products(self.isa, pair, x, tokens.start, [first, second]),
                    [(matrix, panel), _] => matrix.panel_products(self.isa, panel, x, tokens.start, first),
                }
                for ((segment, panel), products) in places.into_iter().zip(&mut products).take(count) {
                    if let Some(Some(bias)) = biases.get(segment) {
                        dispatch!(self.isa, |simd| {
                            let bias = simd.load_prefix(&bias[panel * LANES..]);
                            for product in products.iter_mut() {
                                *product = simd.store(simd.add(simd.load(product), bias));
                            }
                        });
                    }
                    // SAFETY: `share_out` gives each pair of token and panel to one task.
                    unsafe { scatter(products, tokens.start, panel, matrices[segment].rows(), &outputs[segment]) };
                }
            }
        });
    }

    /// `activation(gate · x) × (up · x)`, without storing either product.
    pub fn gated_linear(
        &self,
        input: LinearInput<'_>,
        activation: Activation,
        gate: &Matrix,
        up: &Matrix,
        output: &mut [f32],
    ) {
        assert_eq!(gate.rows(), up.rows());
        let output = SharedOutput::new(output);
        self.share_out(input, &[gate, up], gate.panel_count(), |x, tokens, panels| {
            let mut room = Room::new();
            let gates = room.zeroed(tokens.len());
            let mut room = Room::new();
            let ups = room.zeroed(tokens.len());
            for panel in panels {
                Matrix::pair_products(self.isa, [(gate, panel), (up, panel)], x, tokens.start, [gates, ups]);
                dispatch!(self.isa, |simd| for (gate, up) in gates.iter().zip(ups.iter_mut()) {
                    *up = simd.store(simd.mul(activation.of(simd, simd.load(gate)), simd.load(up)));
                });
                // SAFETY: `share_out` gives each pair of token and panel to one task.
                unsafe { scatter(ups, tokens.start, panel, up.rows(), &output) };
            }
        });
    }

    /// Cuts tokens × panels into rectangles and runs `task` once on each.
    fn share_out(
        &self,
        input: LinearInput<'_>,
        matrices: &[&Matrix],
        panels: usize,
        task: impl Fn(Operands<'_>, Range<usize>, Range<usize>) + Sync,
    ) {
        if input.tokens == 0 {
            return;
        }
        thread_local!(static SIGNED: Cell<Vec<SignedBlock>> = const { Cell::new(Vec::new()) });
        let mut signed = SIGNED.take();
        if matrices.iter().any(|matrix| matrix.has_signed_codes()) {
            self.rewrite_for_signed(input.int8, &mut signed);
        }
        let x = Operands { floats: input.floats, integers: Activations { plain: input.int8, signed: &signed } };
        let token_bytes = match matrices[0] {
            first if !first.format().takes_int8() => first.columns() * size_of::<f32>(),
            first if first.has_signed_codes() => first.columns() / BLOCK * size_of::<SignedBlock>(),
            first => first.columns() / BLOCK * size_of::<Int8Block>(),
        };
        let token_runs = input.tokens.div_ceil((ACTIVATION_BYTES / token_bytes / 12 * 12).clamp(24, MAX_TOKENS));
        let run_len = input.tokens.div_ceil(token_runs).next_multiple_of(12);
        let threads = self.pool.threads();
        let panel_runs = threads * (ROUNDS.len() - 1);
        let edge = |run: usize| {
            let (round, next) = (ROUNDS[run / threads], ROUNDS[run.div_ceil(threads)]);
            // Panels are multiplied in pairs.
            panels.min(2 * (panels.div_ceil(2) * (round * threads + (next - round) * (run % threads)) / (16 * threads)))
        };
        self.pool.run(input.tokens.div_ceil(run_len) * panel_runs, |index| {
            let (first, run) = (index / panel_runs * run_len, index % panel_runs);
            task(x, first..input.tokens.min(first + run_len), edge(run)..edge(run + 1));
        });
        SIGNED.set(signed);
    }

    fn rewrite_for_signed(&self, plain: &[Int8Block], signed: &mut Vec<SignedBlock>) {
        signed.resize(signed.len().max(plain.len()), SignedBlock::default());
        self.pool.map(
            plain.chunks(SIGNED_TASK_BLOCKS).zip(signed.chunks_mut(SIGNED_TASK_BLOCKS)),
            |(plain, signed)| {
                dispatch!(integers self.isa, |simd| for (plain, signed) in plain.iter().zip(signed) {
                    *signed = simd.signed_block(plain);
                });
            },
        );
    }
}

/// Writes a panel's products into rows of `width` values, leaving out the padding.
///
/// # Safety
/// No other task may write these tokens of this panel.
unsafe fn scatter(products: &[[f32; LANES]], first: usize, panel: usize, width: usize, output: &SharedOutput<'_>) {
    let len = LANES.min(width - panel * LANES);
    for (t, products) in products.iter().enumerate() {
        // SAFETY: the caller's promise.
        let part = unsafe { output.part((first + t) * width + panel * LANES, len) };
        match part.first_chunk_mut() {
            Some(whole) => *whole = *products,
            None => part.copy_from_slice(&products[..len]),
        }
    }
}
