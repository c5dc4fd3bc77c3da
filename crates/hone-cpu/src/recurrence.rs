//! Ops that carry a state from token to token. They take one token at a time, so chunking changes no bit.

use std::collections::HashMap;

use hone_graph::{DeltaRule, first_rows};
use hone_kernels::{DeltaStep, NormParts};

use crate::step::{Rows, Step};

/// By the op's number in the graph, and by slot.
pub(crate) type States = HashMap<(usize, u32), Vec<f32>>;

/// One value head of one segment.
struct HeadTask<'a> {
    segment: usize,
    head: usize,
    /// What the last of `saves` starts from, unless that already holds it. Empty for a new sequence.
    start: Option<&'a [f32]>,
    saves: Vec<&'a mut [f32]>,
}

impl Step<'_> {
    /// The state is the last inputs, oldest first.
    pub(crate) fn convolve(&self, kernel: &[f32], states: &mut States, state: usize, outputs: Vec<Rows<'_>>) {
        let (width, first_rows) = (self.width(0), first_rows(&self.batch.segments));
        let (taps, zeros) = (kernel.len() / width, vec![0.0; width]);
        // Row `at` of a segment with its state before it.
        let input = |segment: usize, at: usize| match (at.checked_sub(taps - 1), self.batch.courses[segment].resumes) {
            (Some(row), _) => self.row(0, first_rows[segment] + row),
            (None, Some(slot)) => &states[&(state, slot)][at * width..][..width],
            (None, None) => &zeros[..],
        };
        self.each_float_row(outputs, |row, out| {
            let segment = first_rows.partition_point(|&first| first <= row) - 1;
            out.fill(0.0);
            for tap in 0..taps {
                let x = input(segment, row - first_rows[segment] + tap);
                out.iter_mut().zip(x).zip(kernel.chunks_exact(taps)).for_each(|((out, x), k)| *out += x * k[tap]);
            }
        });
        let mut saved = Vec::new();
        for (segment, course) in self.batch.courses.iter().enumerate() {
            let after = |rows: usize| (rows..rows + taps - 1).map(|at| input(segment, at)).collect::<Vec<_>>().concat();
            saved.extend(course.saves.iter().map(|&(rows, slot)| ((state, slot), after(rows))));
        }
        states.extend(saved);
    }

    pub(crate) fn delta_rule(&self, rule: &DeltaRule, states: &mut States, state: usize, output: &mut [f32]) {
        let (len, courses, first_rows) = (rule.state_len(), &self.batch.courses, first_rows(&self.batch.segments));
        let head_len = len / rule.value_heads;
        // The slots that are written leave the map, so that those that are only read can be borrowed beside them.
        let mut take = |&(_, slot): &(usize, u32)| states.remove(&(state, slot)).unwrap_or_else(|| vec![0.0; len]);
        let mut written: Vec<Vec<_>> =
            courses.iter().map(|course| course.saves.iter().map(&mut take).collect()).collect();
        let mut tasks = Vec::new();
        for (segment, (course, written)) in courses.iter().zip(&mut written).enumerate() {
            let mut heads: Vec<_> = written.iter_mut().map(|slot| slot.chunks_exact_mut(head_len)).collect();
            for head in 0..rule.value_heads {
                let start = match course.resumes {
                    Some(slot) if course.saves.last().is_some_and(|last| last.1 == slot) => None,
                    Some(slot) => Some(&states[&(state, slot)][head * head_len..][..head_len]),
                    None => Some(&[][..]),
                };
                tasks.push(HeadTask {
                    segment,
                    head,
                    start,
                    saves: heads.iter_mut().filter_map(Iterator::next).collect(),
                });
            }
        }
        let answers = self.kernels.pool().map(tasks, |task| self.run_head(rule, first_rows[task.segment], task));
        for (task, answers) in answers.iter().enumerate() {
            let (segment, head) = (task / rule.value_heads, task % rule.value_heads);
            for (row, answer) in (first_rows[segment]..).zip(answers.chunks_exact(rule.value_dim)) {
                output[(row * rule.value_heads + head) * rule.value_dim..][..rule.value_dim].copy_from_slice(answer);
            }
        }
        let slots = courses.iter().flat_map(|course| &course.saves).map(|&(_, slot)| (state, slot));
        states.extend(slots.zip(written.into_iter().flatten()));
    }

    fn run_head(&self, rule: &DeltaRule, first_row: usize, task: HeadTask<'_>) -> Vec<f32> {
        let (DeltaRule { key_heads, key_dim, value_dim, .. }, HeadTask { segment, head, start, mut saves }) =
            (*rule, task);
        let memory = saves.pop().expect("a segment saves its last state");
        match start {
            Some([]) => memory.fill(0.0),
            Some(start) => memory.copy_from_slice(start),
            None => {}
        }
        let mut saves = self.batch.courses[segment].saves.iter().zip(saves).peekable();
        // A root mean square of one is a length of √dim, and the query is scaled down by that once more.
        let gains = [key_dim as f32, (key_dim as f32).sqrt()].map(|divisor| vec![divisor.recip(); key_dim]);
        let (mut units, epsilon) = ([(); 2].map(|()| vec![0.0; key_dim]), DeltaRule::EPSILON / key_dim as f32);
        let mut answers = vec![0.0; self.batch.segments[segment].len * value_dim];
        for (index, answer) in answers.chunks_exact_mut(value_dim).enumerate() {
            let [x, fadings, rates] = [0, 1, 2].map(|input| self.row(input, first_row + index));
            for (side, (unit, gain)) in units.iter_mut().zip(&gains).enumerate() {
                let x = &x[(side * key_heads + head % key_heads) * key_dim..][..key_dim];
                self.kernels.norm(x, NormParts { epsilon, gain: Some(gain), ..NormParts::default() }, unit);
            }
            let fading = fadings[head] + self.floats(rule.fading_bias)[head];
            let step = DeltaStep {
                query: &units[0],
                key: &units[1],
                value: &x[2 * key_heads * key_dim + head * value_dim..][..value_dim],
                decay: retained(self.floats(rule.decay)[head] * softplus(fading)),
                rate: sigmoid(rates[head]),
            };
            self.kernels.delta_rule(step, memory, answer);
            while let Some((_, save)) = saves.next_if(|((rows, _), _)| *rows == index + 1) {
                save.copy_from_slice(memory);
            }
        }
        answers
    }
}

pub(crate) fn softplus(x: f32) -> f32 {
    if x > 20.0 { x } else { x.exp().ln_1p() }
}

pub(crate) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

/// Any less would make subnormal numbers, which are slow on some CPUs.
pub(crate) fn retained(exponent: f32) -> f32 {
    if exponent < -40.0 { 0.0 } else { exponent.exp() }
}
