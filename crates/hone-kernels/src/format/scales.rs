//! The scales of every quantized format, in one form: a value is its group's step times its level, plus the group's floor.
//!
//! A step is the block's unit times the group's multiple, and a floor likewise. Where a block is one group, its
//! multiples are one.

use half::f16;

use super::codebook::Book;
use super::levels::{Levels, extreme, inverse};
use super::{Format, pack};
use crate::Isa;

/// IQ1 moves every value of a run up or down by this.
pub(super) const SHIFT: f32 = 0.125;
const LONGEST_GROUP: usize = 32;

#[derive(Clone, Copy)]
enum Codes {
    Each(Levels),
    /// One for a run of values.
    Runs(&'static Book),
}

#[derive(Clone, Copy)]
struct Anatomy {
    group: usize,
    codes: Codes,
    /// The least and the most multiple, and the distance between two.
    multiples: [f32; 3],
    has_floor: bool,
}

impl Format {
    fn anatomy(self) -> Anatomy {
        use Levels::{Bent, Fp4, Whole};
        let each = |group, levels, low, high, has_floor| Anatomy {
            group,
            codes: Codes::Each(levels),
            multiples: [low, high, 1.0],
            has_floor,
        };
        let plain = |levels, has_floor| each(32, levels, 1.0, 1.0, has_floor);
        // Their multiples are odd numbers of some fraction.
        let runs = |group, most: f32, fraction: f32| Anatomy {
            group,
            codes: Codes::Runs(Book::of(self)),
            multiples: [fraction, most * fraction, 2.0 * fraction],
            has_floor: false,
        };
        match self {
            Self::F32 | Self::F16 | Self::Bf16 => panic!("floats have no scales"),
            Self::Q8_0 => plain(Whole(-127.0, 127.0), false),
            Self::Q4_0 => plain(Whole(-8.0, 7.0), false),
            Self::Q5_0 => plain(Whole(-16.0, 15.0), false),
            Self::Iq4Nl => plain(Bent, false),
            Self::Mxfp4 => plain(Fp4, false),
            Self::Q4_1 => plain(Whole(0.0, 15.0), true),
            Self::Q5_1 => plain(Whole(0.0, 31.0), true),
            Self::Q2K => each(16, Whole(0.0, 3.0), 0.0, 15.0, true),
            Self::Q3K => each(16, Whole(-4.0, 3.0), -32.0, 31.0, false),
            Self::Q4K => each(32, Whole(0.0, 15.0), 0.0, 63.0, true),
            Self::Q5K => each(32, Whole(0.0, 31.0), 0.0, 63.0, true),
            Self::Q6K => each(16, Whole(-32.0, 31.0), -128.0, 127.0, false),
            Self::Iq4Xs => each(32, Bent, -32.0, 31.0, false),
            Self::Iq1S => runs(32, 15.0, 1.0),
            Self::Iq1M => runs(16, 15.0, 1.0),
            Self::Iq2Xxs => runs(32, 31.0, 0.125),
            Self::Iq2Xs | Self::Iq2S => runs(16, 31.0, 0.125),
            Self::Iq3Xxs => runs(32, 31.0, 0.25),
            Self::Iq3S => runs(32, 31.0, 1.0),
        }
    }

    /// How many neighbouring values are rounded together: eight under a codebook, and otherwise one.
    pub const fn run_len(self) -> usize {
        if self.is_decoded_for_products() && !matches!(self, Self::Mxfp4) { 8 } else { 1 }
    }
}

pub(super) fn stored(scale: f32) -> f32 {
    if scale.is_nan() { 0.0 } else { f16::from_f32(scale.clamp(f16::MIN.to_f32(), f16::MAX.to_f32())).to_f32() }
}

/// The scales of some whole blocks, always in values that their format can store.
#[derive(Clone)]
pub struct Scales {
    format: Format,
    anatomy: Anatomy,
    isa: Isa,
    /// For each block: of its steps, and of its floors.
    units: Vec<[f32; 2]>,
    /// For each group. IQ1_S has no floor, and keeps the group's shift in its place.
    multiples: Vec<[f32; 2]>,
}

impl Scales {
    /// With the `importance` of each column, they are searched for the least weighted error. Without it they span the
    /// values.
    pub fn fit(isa: Isa, format: Format, values: &[f32], importance: Option<&[f32]>) -> Self {
        assert!(values.len().is_multiple_of(format.block_len()), "{format} stores whole blocks");
        let (anatomy, units) = (format.anatomy(), vec![[0.0; 2]; values.len() / format.block_len()]);
        let mut this = Self { format, anatomy, isa, units, multiples: vec![[1.0; 2]; values.len() / anatomy.group] };
        let ([low, high, _], len) = (anatomy.multiples, anatomy.group);
        let of = |group: usize| {
            (&values[group * len..][..len], importance.map(|all| &all[group * len % all.len()..][..len]))
        };
        for block in 0..this.units.len() {
            let groups = block * this.groups_in_block()..(block + 1) * this.groups_in_block();
            let wanted: Vec<_> = groups.clone().map(of).map(|(values, weights)| this.wanted(values, weights)).collect();
            let far = [if low < 0.0 { low } else { high }, high];
            this.units[block] =
                [0, 1].map(|part| this.storable(extreme(wanted.iter().map(|own| own[part])) / far[part]));
            groups.zip(wanted).for_each(|(group, wanted)| this.settle(group, wanted, of(group)));
        }
        this
    }

    /// For blocks whose one scale is known.
    pub fn given(isa: Isa, format: Format, steps: &[f32]) -> Self {
        let units: Vec<_> = steps.iter().map(|&step| [stored(step), 0.0]).collect();
        Self { format, anatomy: format.anatomy(), isa, multiples: vec![[1.0; 2]; units.len()], units }
    }

    pub fn format(&self) -> Format {
        self.format
    }

    /// How many values share a step.
    pub fn group_len(&self) -> usize {
        self.anatomy.group
    }

    fn groups_in_block(&self) -> usize {
        self.format.block_len() / self.anatomy.group
    }

    /// A group's step and floor.
    #[inline]
    pub fn of(&self, group: usize) -> [f32; 2] {
        let (units, multiples) = (self.units[group / self.groups_in_block()], self.multiples[group]);
        [units[0] * multiples[0], if self.anatomy.has_floor { units[1] * multiples[1] } else { 0.0 }]
    }

    /// `None` under a codebook.
    pub fn levels(&self) -> Option<Levels> {
        if let Codes::Each(levels) = self.anatomy.codes { Some(levels) } else { None }
    }

    /// The root mean square of the distance between two levels.
    pub fn typical_gap(&self) -> f32 {
        let squares: f64 = (0..self.multiples.len()).map(|group| f64::from(self.of(group)[0]).powi(2)).sum();
        let gap = self.levels().map_or(1.0, |own| (own.range().1 - own.range().0) / (own.count() - 1.0));
        gap * (squares / self.multiples.len() as f64).sqrt() as f32
    }

    fn storable(&self, unit: f32) -> f32 {
        match self.format {
            // The nearest power of two under which no level overflows.
            Format::Mxfp4 => f32::from_bits(((unit.abs().to_bits() + 0x0040_0000) >> 23).clamp(1, 251) << 23),
            _ => stored(unit),
        }
    }

    /// The step and the floor that a group would have if any could be stored.
    fn wanted(&self, values: &[f32], importance: Option<&[f32]>) -> [f32; 2] {
        let (isa, reaches_zero) = (self.isa, self.groups_in_block() > 1);
        match (self.anatomy.codes, importance, self.anatomy.has_floor) {
            (Codes::Runs(book), ..) => book.searched_step(isa, values, importance.unwrap_or(&[1.0; LONGEST_GROUP])),
            (Codes::Each(own), None, false) | (Codes::Each(own @ Levels::Fp4), ..) => [own.plain_step(values), 0.0],
            (Codes::Each(own), None, true) => own.plain_span(values, reaches_zero),
            (Codes::Each(own), Some(importance), false) => [own.searched_step(isa, values, importance), 0.0],
            (Codes::Each(own), Some(importance), true) => own.searched_span(isa, values, importance, reaches_zero),
        }
    }

    /// Takes the storable step (`part` 0) or floor (1) nearest to `wanted`. A block of several groups keeps its units.
    pub fn aim(&mut self, group: usize, part: usize, wanted: f32) {
        let (block, [low, high, stride]) = (group / self.groups_in_block(), self.anatomy.multiples);
        if self.groups_in_block() == 1 {
            self.units[block][part] = self.storable(wanted);
        } else if part == 0 || self.anatomy.has_floor {
            let strides = (wanted * inverse(self.units[block][part]) - low) / stride;
            self.multiples[group][part] = low + stride * Levels::Whole(0.0, (high - low) / stride).nearest(strides);
        }
    }

    pub fn has_floor(&self) -> bool {
        self.anatomy.has_floor
    }

    /// Where storing moves a scale far, its neighbours are tried too.
    fn settle(&mut self, group: usize, wanted: [f32; 2], (values, importance): (&[f32], Option<&[f32]>)) {
        [0, 1].into_iter().for_each(|part| self.aim(group, part, wanted[part]));
        if self.format == Format::Iq1S {
            self.multiples[group][1] = wanted[1];
        }
        let is_coarse = self.groups_in_block() > 1 || self.format == Format::Mxfp4;
        let Some(importance) = importance.filter(|_| is_coarse && self.levels().is_some()) else { return };
        let ([step, floor], [unit, floor_unit]) = (self.of(group), self.units[group / self.groups_in_block()]);
        let steps = if self.format == Format::Mxfp4 {
            [step, step / 2.0, step * 2.0]
        } else {
            [step, step - unit, step + unit]
        };
        let floors = [floor, floor - floor_unit, floor + floor_unit];
        let (mut best, levels) = ((f32::INFINITY, [step, floor]), &mut [0.0; LONGEST_GROUP][..values.len()]);
        for step in steps {
            for &floor in &floors[..if self.anatomy.has_floor { 3 } else { 1 }] {
                self.aim(group, 0, step);
                self.aim(group, 1, floor);
                self.round(group, values, importance, levels);
                let [step, floor] = self.of(group);
                let errors = values.iter().zip(&*levels).map(|(value, level)| value - step * level - floor);
                let error = errors.zip(importance).map(|(error, weight)| weight * error * error).sum();
                best = if error < best.0 { (error, [step, floor]) } else { best };
            }
        }
        [0, 1].into_iter().for_each(|part| self.aim(group, part, best.1[part]));
    }

    /// Searches one group's scales again, for values that have moved.
    pub fn refit(&mut self, group: usize, values: &[f32], importance: &[f32]) {
        self.settle(group, self.wanted(values, Some(importance)), (values, Some(importance)));
    }

    /// Writes the levels for whole runs of one group. `importance` counts only within a codebook's run.
    pub fn round(&self, group: usize, values: &[f32], importance: &[f32], levels: &mut [f32]) {
        match self.anatomy.codes {
            Codes::Each(own) => own.round(self.isa, self.of(group), values, levels),
            Codes::Runs(book) => {
                book.round(self.isa, [self.of(group)[0], self.multiples[group][1]], values, importance, levels)
            }
        }
    }

    /// The nearest levels for all the values, with the `importance` of each column.
    pub fn round_all(&self, values: &[f32], importance: Option<&[f32]>) -> Vec<f32> {
        let (mut levels, len) = (vec![0.0; values.len()], self.anatomy.group);
        let importance = importance.unwrap_or(&[1.0; LONGEST_GROUP]).chunks_exact(len).cycle();
        for (group, (levels, importance)) in levels.chunks_exact_mut(len).zip(importance).enumerate() {
            self.round(group, &values[group * len..][..len], importance, levels);
        }
        levels
    }

    /// Stretches each block's steps to the least squared distance between `levels` and `values`.
    pub fn stretch(&mut self, levels: &[f32], values: &[f32]) {
        let (len, groups) = (self.anatomy.group, self.groups_in_block());
        for block in 0..self.units.len() {
            let (mut cross, mut square) = (0.0, 0.0);
            for group in block * groups..(block + 1) * groups {
                let [step, floor] = self.of(group);
                for (level, value) in levels[group * len..][..len].iter().zip(&values[group * len..]) {
                    cross += step * level * (value - floor);
                    square += step * level * step * level;
                }
            }
            if square > 0.0 {
                self.units[block][0] = self.storable(self.units[block][0] * (cross / square));
            }
        }
    }

    /// Turns levels into the values that they stand for.
    pub fn apply(&self, levels: &mut [f32]) {
        for (group, levels) in levels.chunks_exact_mut(self.anatomy.group).enumerate() {
            let [step, floor] = self.of(group);
            levels.iter_mut().for_each(|level| *level = step * *level + floor);
        }
    }

    /// The stored bytes, for levels that these scales gave.
    pub fn pack(&self, levels: &[f32]) -> Vec<u8> {
        let mut out = Vec::with_capacity(self.format.bytes(levels.len()));
        let blocks =
            self.multiples.chunks_exact(self.groups_in_block()).zip(levels.chunks_exact(self.format.block_len()));
        for (&units, (multiples, levels)) in self.units.iter().zip(blocks) {
            pack::append(self.format, units, multiples, levels, &mut out);
        }
        out
    }

    /// Block by block, so that those of several runs of blocks can be joined.
    pub fn to_floats(&self) -> Vec<f32> {
        let blocks = self.units.iter().zip(self.multiples.chunks_exact(self.groups_in_block()));
        blocks.flat_map(|(units, multiples)| units.iter().chain(multiples.as_flattened())).copied().collect()
    }

    pub fn from_floats(isa: Isa, format: Format, floats: &[f32]) -> Self {
        let mut this = Self::given(isa, format, &[]);
        for block in floats.as_chunks().0.chunks_exact(1 + this.groups_in_block()) {
            this.units.push(block[0]);
            this.multiples.extend(&block[1..]);
        }
        this
    }
}
