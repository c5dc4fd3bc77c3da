//! Single blocks of the commonest formats, which are one f16 scale times 32 integer levels.

use super::levels::{Levels, extreme, inverse};
use super::scales::stored;
use super::{BLOCK, Format, pack};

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

    #[inline(always)]
    fn levels(self) -> Levels {
        match self {
            Self::Q8_0 => Levels::Whole(-127.0, 127.0),
            Self::Q4_0 => Levels::Whole(-8.0, 7.0),
            Self::Iq4Nl => Levels::Bent,
        }
    }

    /// The level nearest to `x`.
    #[inline(always)]
    pub fn nearest(self, x: f32) -> f32 {
        self.levels().nearest(x)
    }

    /// The stored scale that puts the block's largest magnitude on the grid's far end.
    pub fn plain_scale(self, block: &[f32; BLOCK]) -> f32 {
        stored(self.levels().plain_step(block))
    }

    /// The stored scale with the least squared error, each value's error weighted by its `importance`.
    pub fn searched_scale(self, isa: crate::Isa, block: &[f32; BLOCK], importance: &[f32; BLOCK]) -> f32 {
        stored(self.levels().searched_step(isa, block, importance))
    }

    /// Appends one block. `scale` and `levels` must come from this grid's other methods.
    pub fn write_block(self, scale: f32, levels: &[f32; BLOCK], out: &mut Vec<u8>) {
        pack::append(self.format(), [scale, 0.0], &[], levels, out);
    }

    /// Appends `block`, each value rounded to its nearest level under `scale`.
    pub fn round_block(self, scale: f32, block: &[f32; BLOCK], out: &mut Vec<u8>) {
        let inverse = Self::inverse(scale);
        self.write_block(scale, &block.map(|value| self.nearest(value * inverse)), out);
    }

    /// What to multiply a value by to find its level: zero for an all-zero block.
    #[inline(always)]
    pub fn inverse(scale: f32) -> f32 {
        inverse(scale)
    }

    /// Q8_0 with levels from −64 to 63 only, which CPUs without a dot-product instruction multiply faster.
    pub fn narrow_q8_0(values: &[f32]) -> Vec<u8> {
        let mut out = Vec::with_capacity(Format::Q8_0.bytes(values.len()));
        for block in values.as_chunks().0 {
            let scale = stored(extreme(*block) / -64.0);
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
        let blocks = values.as_chunks().0;
        let mut out = Vec::with_capacity(self.format().bytes(values.len()));
        blocks.iter().for_each(|block| self.round_block(self.plain_scale(block), block, &mut out));
        out
    }
}
