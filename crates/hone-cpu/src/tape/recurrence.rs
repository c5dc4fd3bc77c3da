//! The backward passes of the ops that carry a state from token to token.

use std::ops::Range;

use hone_graph::{DeltaRule, Node, ValueId, WeightId, first_rows};
use hone_kernels::Kernels;

use super::{Pass, row, row_mut, sum_rows};
use crate::recurrence::{retained, sigmoid, softplus};

/// A head's memory is saved after this many tokens, and those between are computed again.
const STRIDE: usize = 32;

/// What one token does to one head.
struct Token<'a> {
    /// The query and the key, each of unit length, with what it was divided by.
    units: [(Vec<f32>, f32); 2],
    value: &'a [f32],
    fading: f32,
    kept: f32,
    rate: f32,
}

/// The loss's gradient by each of those.
struct Slopes {
    units: [Vec<f32>; 2],
    value: Vec<f32>,
    kept: f32,
    rate: f32,
}

impl Token<'_> {
    /// `memory` has a row for each dimension of the value.
    fn advance(&self, kernels: &Kernels, memory: &mut [f32]) {
        let key = &self.units[1].0;
        kernels.scale(self.kept, memory);
        for (memory, value) in memory.chunks_exact_mut(key.len()).zip(self.value) {
            kernels.add_scaled(key, (value - kernels.dot(memory, key)) * self.rate, memory);
        }
    }

    /// Turns the gradient of the memory `after` this token into that of the memory `before` it.
    fn pass_back(&self, kernels: &Kernels, [before, after]: [&[f32]; 2], answer: &[f32], memory: &mut [f32]) -> Slopes {
        let ([(query, _), (key, _)], dim) = (&self.units, self.units[0].0.len());
        let mut slopes = Slopes { units: [vec![0.0; dim], vec![0.0; dim]], value: Vec::new(), kept: 0.0, rate: 0.0 };
        for (at, memory) in memory.chunks_exact_mut(dim).enumerate() {
            let (before, answer) = (row(before, dim, at), answer[at] / (dim as f32).sqrt());
            kernels.add_scaled(query, answer, memory);
            kernels.add_scaled(row(after, dim, at), answer, &mut slopes.units[0]);
            let (error, correction) = (self.value[at] - self.kept * kernels.dot(before, key), kernels.dot(memory, key));
            kernels.add_scaled(memory, error * self.rate, &mut slopes.units[1]);
            kernels.add_scaled(before, -self.kept * correction * self.rate, &mut slopes.units[1]);
            kernels.add_scaled(key, -correction * self.rate, memory);
            slopes.value.push(correction * self.rate);
            slopes.rate += correction * error;
            slopes.kept += kernels.dot(memory, before);
            kernels.scale(self.kept, memory);
        }
        for (slope, (unit, length)) in slopes.units.iter_mut().zip(&self.units) {
            kernels.add_scaled(unit, -kernels.dot(unit, slope), slope);
            kernels.scale(length.recip(), slope);
        }
        slopes
    }
}

/// Where a value head's query, key and value start in a row.
fn starts(rule: &DeltaRule, head: usize) -> [usize; 3] {
    let DeltaRule { key_heads, key_dim, value_dim, .. } = *rule;
    [head % key_heads * key_dim, (key_heads + head % key_heads) * key_dim, 2 * key_heads * key_dim + head * value_dim]
}

impl Pass<'_> {
    fn sequences(&self) -> Vec<Range<usize>> {
        let segments = &self.pack.batch.segments;
        first_rows(segments).into_iter().zip(segments).map(|(first, segment)| first..first + segment.len).collect()
    }

    pub(super) fn pass_back_convolution(&mut self, x: ValueId, kernel: WeightId, gradient: &[f32]) {
        let (mut slopes, width, sequences, weights) =
            (self.zeros(x), self.width(x), self.sequences(), self.floats(kernel));
        let (taps, inputs) = (weights.len() / width, self.store.get(x));
        sum_rows(self.kernels, &mut slopes, width, &mut self.sums[kernel.0], |at, slopes, sum| {
            let end = sequences[sequences.partition_point(|rows| rows.end <= at)].end;
            for (later, tap) in (at..end).zip((0..taps).rev()) {
                let gradient = row(gradient, width, later);
                slopes
                    .iter_mut()
                    .zip(gradient)
                    .zip(weights.chunks_exact(taps))
                    .for_each(|((out, dy), k)| *out += dy * k[tap]);
                sum.chunks_exact_mut(taps)
                    .zip(gradient)
                    .zip(row(inputs, width, at))
                    .for_each(|((sum, dy), x)| sum[tap] += dy * x);
            }
        });
        self.contribute(x, slopes);
    }

    fn token(&self, node: &Node, rule: &DeltaRule, head: usize, at: usize) -> Token<'_> {
        let ([x, fadings, rates], [query, key, value]) =
            ([0, 1, 2].map(|input| self.row(node.inputs[input], at)), starts(rule, head));
        let unit = |start: usize| {
            let x = &x[start..][..rule.key_dim];
            let length = (self.kernels.dot(x, x) + DeltaRule::EPSILON).sqrt();
            (x.iter().map(|x| x / length).collect(), length)
        };
        let fading = fadings[head] + self.floats(rule.fading_bias)[head];
        let kept = retained(self.floats(rule.decay)[head] * softplus(fading));
        Token {
            units: [query, key].map(unit),
            value: &x[value..][..rule.value_dim],
            fading,
            kept,
            rate: sigmoid(rates[head]),
        }
    }

    /// One head of one sequence, from its last token to its first.
    fn pass_back_head_memory(&self, tokens: &[Token<'_>], answers: impl Fn(usize) -> Vec<f32>) -> Vec<Slopes> {
        let advanced = |memory: &Vec<f32>, tokens: &[Token<'_>]| {
            let mut memory = memory.clone();
            tokens.iter().for_each(|token| token.advance(self.kernels, &mut memory));
            memory
        };
        let mut saved = vec![vec![0.0; tokens[0].value.len() * tokens[0].units[0].0.len()]];
        (1..tokens.len().div_ceil(STRIDE))
            .for_each(|run| saved.push(advanced(&saved[run - 1], &tokens[(run - 1) * STRIDE..run * STRIDE])));
        let (mut gradient, mut slopes) = (saved[0].clone(), Vec::new());
        for (run, (tokens, start)) in tokens.chunks(STRIDE).zip(saved).enumerate().rev() {
            let mut memories = vec![start];
            (0..tokens.len()).for_each(|at| memories.push(advanced(&memories[at], &tokens[at..=at])));
            for (at, token) in tokens.iter().enumerate().rev() {
                slopes.push(token.pass_back(
                    self.kernels,
                    [&memories[at], &memories[at + 1]],
                    &answers(run * STRIDE + at),
                    &mut gradient,
                ));
            }
        }
        slopes
    }

    pub(super) fn pass_back_delta_rule(&mut self, node: &Node, rule: &DeltaRule, gradient: &[f32]) {
        let (kernels, heads, width) = (self.kernels, rule.value_heads, self.width(node.inputs[0]));
        let (mut sums, mut own) =
            ([0, 1, 2].map(|input| self.zeros(node.inputs[input])), [vec![0.0; heads], vec![0.0; heads]]);
        for rows in self.sequences() {
            let results = kernels.pool().map(0..heads, |head| {
                let tokens: Vec<_> = rows.clone().map(|at| self.token(node, rule, head, at)).collect();
                let answers = |at: usize| row(gradient, rule.value_dim, (rows.start + at) * heads + head).to_vec();
                (self.pass_back_head_memory(&tokens, answers), tokens)
            });
            for (head, (slopes, tokens)) in results.into_iter().enumerate() {
                for ((at, token), slopes) in rows.clone().zip(tokens).zip(slopes.into_iter().rev()) {
                    for (start, slope) in starts(rule, head).into_iter().zip(slopes.units.iter().chain([&slopes.value]))
                    {
                        kernels.add_scaled(slope, 1.0, &mut row_mut(&mut sums[0], width, at)[start..][..slope.len()]);
                    }
                    let exponent = slopes.kept * token.kept;
                    sums[1][at * heads + head] = exponent * self.floats(rule.decay)[head] * sigmoid(token.fading);
                    sums[2][at * heads + head] = slopes.rate * token.rate * (1.0 - token.rate);
                    own[0][head] += exponent * softplus(token.fading);
                    own[1][head] += sums[1][at * heads + head];
                }
            }
        }
        for (id, own) in [rule.decay, rule.fading_bias].into_iter().zip(own) {
            self.sums[id.0].iter_mut().zip(own).for_each(|(sum, own)| *sum += own);
        }
        node.inputs.iter().zip(sums).for_each(|(&id, sum)| self.contribute(id, sum));
    }
}
