//! Where texts lie among each other, kept so that they can be dealt to the two sides in any way.

use hone_kernels::{Kernels, LinearInput, Matrix};

/// How many of the reference's texts a text's distance from it is the mean over.
const NEIGHBOURS: usize = 3;
/// The distance at which closeness falls by e, as a share of the mean distance, whose scale differs by embedder.
const REACH: f32 = 0.3;

pub(super) struct Meanings<'a> {
    /// For each text, the others with their cosine distances, the nearest first.
    neighbours: Vec<Vec<(u32, f32)>>,
    /// Zero from a text to itself.
    closeness: Matrix,
    totals: Vec<f32>,
    host: &'a Kernels,
}

impl<'a> Meanings<'a> {
    /// `vectors` has `count` of length one.
    pub(super) fn of(vectors: &[f32], count: usize, host: &'a Kernels) -> Self {
        let (input, mut pairs) = (LinearInput { tokens: count, floats: vectors, int8: &[] }, vec![0.0; count * count]);
        host.linear(input, &[&host.pack_floats(count, vectors)], &mut [&mut pairs]);
        pairs.iter_mut().for_each(|cosine| *cosine = (1.0 - *cosine).max(0.0));
        let mean = pairs.iter().map(|&own| f64::from(own)).sum::<f64>() / pairs.len() as f64;
        let (reach, mut neighbours, mut totals) = ((REACH * mean as f32).max(1e-4), Vec::new(), Vec::new());
        for (at, row) in pairs.chunks_mut(count).enumerate() {
            let mut others = Vec::from_iter((0..).zip(row.iter().copied()).filter(|own| own.0 as usize != at));
            others.sort_by(|a, b| a.1.total_cmp(&b.1));
            neighbours.push(others);
            row.iter_mut().for_each(|distance| *distance = (-*distance / reach).exp());
            row[at] = 0.0;
            totals.push(row.iter().sum());
        }
        Self { neighbours, closeness: host.pack_floats(count, &pairs), totals, host }
    }

    /// Each text's distance from the reference's other texts.
    pub(super) fn strangeness(&self, is_current: &[bool]) -> Vec<f64> {
        let distance = |others: &Vec<(u32, f32)>| {
            let nearest = others.iter().filter(|own| !is_current[own.0 as usize]).take(NEIGHBOURS);
            nearest.map(|own| f64::from(own.1)).sum::<f64>() / NEIGHBOURS as f64
        };
        self.neighbours.iter().map(distance).collect()
    }

    /// How much of the company around each text is current, from 0 to 1, with the two sides weighing the same.
    pub(super) fn crowding(&self, is_current: &[bool]) -> Vec<f64> {
        let (marks, mut near) = (Vec::from_iter(is_current.iter().map(|&own| f32::from(own))), self.totals.clone());
        self.host.linear(LinearInput { tokens: 1, floats: &marks, int8: &[] }, &[&self.closeness], &mut [&mut near]);
        let (all, current) = (marks.len() as f32, marks.iter().sum::<f32>());
        let share = |at: usize| {
            let now = near[at] / (current - marks[at]);
            let before = (self.totals[at] - near[at]).max(0.0) / (all - current - 1.0 + marks[at]);
            // Rounded, so that equal texts tie whatever the order of their sums.
            f64::from((1e4 * now / (now + before).max(f32::MIN_POSITIVE)).round() / 1e4)
        };
        (0..marks.len()).map(share).collect()
    }
}
