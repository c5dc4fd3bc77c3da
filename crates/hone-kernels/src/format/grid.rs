//! Encoders for the formats whose blocks are one f16 scale times 32 integer levels.

use half::f16;

use super::{BLOCK, Format};

pub(crate) const IQ4_NL_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// The levels that a format can store, before scaling.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grid {
    Q8_0,
    Q4_0,
    Iq4Nl,
}

impl Grid {
    pub fn of(format: Format) -> Option<Self> {
        [Self::Q8_0, Self::Q4_0, Self::Iq4Nl].into_iter().find(|grid| grid.format() == format)
    }

    pub fn format(self) -> Format {
        match self {
            Self::Q8_0 => Format::Q8_0,
            Self::Q4_0 => Format::Q4_0,
            Self::Iq4Nl => Format::Iq4Nl,
        }
    }

    fn range(self) -> (f32, f32) {
        match self {
            Self::Q8_0 => (-127.0, 127.0),
            Self::Q4_0 => (-8.0, 7.0),
            Self::Iq4Nl => (-127.0, 113.0),
        }
    }

    /// The level nearest to `x`. It has no branches or look-ups, so loops over it vectorize.
    #[inline(always)]
    pub fn nearest(self, x: f32) -> f32 {
        if self == Self::Iq4Nl {
            let mut level = f32::from(IQ4_NL_LEVELS[0]);
            for i in 1..16 {
                let (below, above) = (f32::from(IQ4_NL_LEVELS[i - 1]), f32::from(IQ4_NL_LEVELS[i]));
                level += if x > (below + above) / 2.0 { above - below } else { 0.0 };
            }
            return level;
        }
        // Adding 1.5 × 2²³ leaves no room for a fraction, which rounds without a library call.
        const SHIFT: f32 = 12_582_912.0;
        let (low, high) = self.range();
        (x.clamp(low, high) + SHIFT) - SHIFT
    }

    /// The stored scale that puts the block's largest magnitude on the grid's far end.
    pub fn plain_scale(self, block: &[f32; BLOCK]) -> f32 {
        let extreme = extreme(block);
        stored(if self == Self::Q8_0 { extreme.abs() / 127.0 } else { extreme / self.range().0 })
    }

    /// The stored scale with the least squared error, each value's error weighted by its `importance`.
    pub fn searched_scale(self, isa: crate::Isa, block: &[f32; BLOCK], importance: &[f32; BLOCK]) -> f32 {
        crate::simd::dispatch!(isa, |_simd| match self {
            Self::Q8_0 => search(Self::Q8_0, block, importance),
            Self::Q4_0 => search(Self::Q4_0, block, importance),
            Self::Iq4Nl => search(Self::Iq4Nl, block, importance),
        })
    }

    /// Appends one block. `scale` and `levels` must come from this grid's other methods.
    pub fn write_block(self, scale: f32, levels: &[f32; BLOCK], out: &mut Vec<u8>) {
        out.extend(f16::from_f32(scale).to_le_bytes());
        let code = |level: f32| match self {
            Self::Q8_0 => level as i8 as u8,
            Self::Q4_0 => (level + 8.0) as u8,
            Self::Iq4Nl => IQ4_NL_LEVELS.iter().filter(|&&below| below < level as i8).count() as u8,
        };
        if self == Self::Q8_0 {
            out.extend(levels.map(code));
        } else {
            out.extend((0..16).map(|i| code(levels[i]) | code(levels[i + 16]) << 4));
        }
    }

    /// Appends `block`, each value rounded to its nearest level under `scale`.
    pub fn round_block(self, scale: f32, block: &[f32; BLOCK], out: &mut Vec<u8>) {
        let inverse = Self::inverse(scale);
        self.write_block(scale, &block.map(|value| self.nearest(value * inverse)), out);
    }

    /// What to multiply a value by to find its level: zero for an all-zero block.
    #[inline(always)]
    pub fn inverse(scale: f32) -> f32 {
        if scale == 0.0 { 0.0 } else { 1.0 / scale }
    }

    /// Q8_0 with levels from −64 to 63 only, which CPUs without a dot-product instruction multiply faster.
    pub fn narrow_q8_0(values: &[f32]) -> Vec<u8> {
        let mut out = Vec::with_capacity(Format::Q8_0.bytes(values.len()));
        for block in values.as_chunks().0 {
            let scale = stored(extreme(block) / -64.0);
            let inverse = Self::inverse(scale);
            Self::Q8_0.write_block(
                scale,
                &block.map(|value| Self::Q8_0.nearest(value * inverse).clamp(-64.0, 63.0)),
                &mut out,
            );
        }
        out
    }

    pub(super) fn round_to_nearest(self, values: &[f32]) -> Vec<u8> {
        let (blocks, rest) = values.as_chunks();
        assert!(rest.is_empty(), "{} stores whole blocks of {BLOCK}", self.format());
        let mut out = Vec::with_capacity(self.format().bytes(values.len()));
        blocks.iter().for_each(|block| self.round_block(self.plain_scale(block), block, &mut out));
        out
    }
}

fn extreme(block: &[f32; BLOCK]) -> f32 {
    block.iter().fold(0.0, |best, &value| if value.abs() > best.abs() { value } else { best })
}

fn stored(scale: f32) -> f32 {
    f16::from_f32(scale.clamp(f16::MIN.to_f32(), f16::MAX.to_f32())).to_f32()
}

/// Tries the largest value at many places near both ends of the grid, refitting the scale to each set of levels.
#[inline(always)]
fn search(grid: Grid, block: &[f32; BLOCK], importance: &[f32; BLOCK]) -> f32 {
    const PLACES: usize = 16;
    let extreme = extreme(block);
    if extreme.abs() < 1e-20 {
        return 0.0;
    }
    let (low, high) = grid.range();
    let (first, last) = if grid == Grid::Q8_0 { (0.94, 1.0) } else { (0.80, 1.175) };
    let (mut best_gain, mut best_scale) = (0.0, grid.plain_scale(block));
    for end in [low, high] {
        let mut inverses = [0.0; PLACES];
        for p in 0..PLACES {
            inverses[p] = end * (first + (last - first) * p as f32 / (PLACES - 1) as f32) / extreme;
        }
        let (mut cross, mut square) = ([0.0f32; PLACES], [0.0f32; PLACES]);
        for i in 0..BLOCK {
            for p in 0..PLACES {
                let level = grid.nearest(block[i] * inverses[p]);
                cross[p] += importance[i] * level * block[i];
                square[p] += importance[i] * level * level;
            }
        }
        for p in 0..PLACES {
            // The least-squares scale is cross / square, and it removes cross² / square of the error.
            let scale = cross[p] / square[p];
            if scale * cross[p] > best_gain {
                (best_gain, best_scale) = (scale * cross[p], scale);
            }
        }
    }
    stored(best_scale)
}
