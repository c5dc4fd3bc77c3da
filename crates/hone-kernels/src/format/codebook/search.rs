//! Finds the entry of a codebook that is nearest to a run of values, by trying them all.

use std::collections::HashMap;
use std::sync::OnceLock;

use super::BOOKS;
use crate::format::levels::inverse;
use crate::format::scales::SHIFT;
use crate::simd::{LANES, dispatch};
use crate::{Format, Isa};

const RUN: usize = 8;

/// How a run's levels follow from its entries.
#[derive(Clone, Copy, PartialEq)]
enum Signs {
    Any,
    /// An even number are negative.
    Even,
    /// Entries have their own signs, and all are shifted: one way in a whole group, or in each run.
    ShiftedByGroup,
    ShiftedByRun,
}

pub(crate) struct Book {
    /// The values in an entry: a run, or half of one.
    len: usize,
    signs: Signs,
    /// For each sixteen entries, their first values, then their second, and so on.
    tiles: Vec<[f32; LANES]>,
    numbers: HashMap<[i8; RUN], usize>,
    root_mean_square: f32,
}

fn key(levels: impl Iterator<Item = f32>) -> [i8; RUN] {
    let mut key = [0; RUN];
    key.iter_mut().zip(levels).for_each(|(key, level)| *key = level as i8);
    key
}

impl Book {
    fn new<const N: usize>(entries: &[[f32; N]], signs: Signs) -> Self {
        let tile = |tile: &[[f32; N]]| std::array::from_fn::<_, N, _>(|i| std::array::from_fn(|lane| tile[lane][i]));
        let all = entries.as_flattened();
        Self {
            len: N,
            signs,
            tiles: entries.chunks_exact(LANES).flat_map(tile).collect(),
            numbers: entries.iter().map(|entry| key(entry.iter().copied())).zip(0..).collect(),
            root_mean_square: (all.iter().map(|x| x * x).sum::<f32>() / all.len() as f32).sqrt(),
        }
    }

    pub(crate) fn of(format: Format) -> &'static Self {
        static MADE: [OnceLock<Book>; Format::ALL.len()] = [const { OnceLock::new() }; _];
        MADE[format as usize].get_or_init(|| match format {
            Format::Iq1S => Self::new(&BOOKS.iq1, Signs::ShiftedByGroup),
            Format::Iq1M => Self::new(&BOOKS.iq1, Signs::ShiftedByRun),
            Format::Iq2Xxs => Self::new(&BOOKS.iq2_xxs, Signs::Even),
            Format::Iq2Xs => Self::new(&BOOKS.iq2_xs, Signs::Even),
            Format::Iq2S => Self::new(&BOOKS.iq2_s, Signs::Any),
            Format::Iq3Xxs => Self::new(&BOOKS.iq3_xxs, Signs::Even),
            Format::Iq3S => Self::new(&BOOKS.iq3_s, Signs::Any),
            _ => panic!("{format} has no codebook"),
        })
    }

    /// Writes the entry with the least weighted distance from `x`, and gives that distance.
    fn nearest(&self, isa: Isa, x: &[f32], importance: &[f32], out: &mut [f32]) -> f32 {
        let (mut least, mut places) = ([f32::INFINITY; LANES], [0u32; LANES]);
        dispatch!(isa, |_simd| for (place, tile) in (0..).zip(self.tiles.chunks_exact(self.len)) {
            let mut distances = [0.0; LANES];
            for ((levels, x), weight) in tile.iter().zip(x).zip(importance) {
                for lane in 0..LANES {
                    distances[lane] += weight * (levels[lane] - x) * (levels[lane] - x);
                }
            }
            for lane in 0..LANES {
                let is_nearer = distances[lane] < least[lane];
                places[lane] = if is_nearer { place } else { places[lane] };
                least[lane] = if is_nearer { distances[lane] } else { least[lane] };
            }
        });
        let lane = (0..LANES).fold(0, |best, lane| if least[lane] < least[best] { lane } else { best });
        let tile = &self.tiles[places[lane] as usize * self.len..];
        out.iter_mut().zip(tile).for_each(|(out, levels)| *out = levels[lane]);
        least[lane]
    }

    fn round_run(&self, isa: Isa, x: [f32; RUN], importance: &[f32], shift: f32) -> [f32; RUN] {
        let mut levels = [0.0; RUN];
        let mut shifted = |shift: f32| {
            let distance = self.nearest(isa, &x.map(|x| x - shift), importance, &mut levels);
            (distance, levels.map(|level| level + shift))
        };
        match self.signs {
            Signs::ShiftedByGroup => return shifted(shift).1,
            Signs::ShiftedByRun => {
                let [raised, lowered] = [SHIFT, -SHIFT].map(shifted);
                return if lowered.0 < raised.0 { lowered.1 } else { raised.1 };
            }
            Signs::Any | Signs::Even => {}
        }
        let mut signs = x.map(|x| if x < 0.0 { -1.0 } else { 1.0 });
        if self.signs == Signs::Even && signs.iter().product::<f32>() < 0.0 {
            let cost = |i: usize| importance[i] * x[i].abs();
            signs[(0..RUN).fold(0, |best, i| if cost(i) < cost(best) { i } else { best })] *= -1.0;
        }
        let sizes: [f32; RUN] = std::array::from_fn(|i| x[i] * signs[i]);
        for part in (0..RUN).step_by(self.len).map(|first| first..first + self.len) {
            self.nearest(isa, &sizes[part.clone()], &importance[part.clone()], &mut levels[part]);
        }
        std::array::from_fn(|i| levels[i] * signs[i])
    }

    /// Writes the levels of whole runs, under a step and their group's shift.
    pub(crate) fn round(&self, isa: Isa, [step, shift]: [f32; 2], values: &[f32], importance: &[f32], out: &mut [f32]) {
        let runs = values.as_chunks::<RUN>().0.iter().zip(importance.chunks_exact(RUN));
        for (out, (values, importance)) in out.as_chunks_mut().0.iter_mut().zip(runs) {
            *out = self.round_run(isa, values.map(|value| value * inverse(step)), importance, shift);
        }
    }

    /// The best step for a group, and its shift.
    pub(crate) fn searched_step(&self, isa: Isa, values: &[f32], importance: &[f32]) -> [f32; 2] {
        let size = (values.iter().map(|x| f64::from(*x).powi(2)).sum::<f64>() / values.len() as f64).sqrt() as f32;
        let shifts = if self.signs == Signs::ShiftedByGroup { &[SHIFT, -SHIFT][..] } else { &[SHIFT] };
        let (first, levels) = (size / self.root_mean_square, &mut [0.0; 4 * RUN][..values.len()]);
        let mut best = (0.0, [first, SHIFT]);
        for &shift in shifts {
            for stretch in [0.85, 1.1, 1.4] {
                self.round(isa, [first * stretch, shift], values, importance, levels);
                let weighted = || levels.iter().zip(importance).map(|(level, weight)| level * weight);
                let [cross, square] =
                    [values, levels].map(|other| weighted().zip(other).map(|(a, b)| a * b).sum::<f32>());
                if cross > 0.0 && cross * cross / square > best.0 {
                    best = (cross * cross / square, [cross / square, shift]);
                }
            }
        }
        best.1
    }

    /// The numbers of a run's entries, and its sign bits or whether it is shifted down.
    pub(crate) fn codes_of(&self, run: &[f32]) -> ([usize; 2], usize) {
        if let Signs::ShiftedByGroup | Signs::ShiftedByRun = self.signs {
            let number = self.numbers[&key(run.iter().map(|level| level.round()))];
            return ([number, 0], usize::from(run[0] < run[0].round()));
        }
        let number = |first: usize| self.numbers[&key(run[first..][..self.len].iter().map(|level| level.abs()))];
        ([number(0), number(RUN - self.len)], (0..RUN).map(|i| usize::from(run[i] < 0.0) << i).sum())
    }
}
