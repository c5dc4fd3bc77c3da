//! A block of each quantized format as it stands in a panel: the stored fields in their order, each with 16 rows
//! side by side. Nothing is widened, so a matrix takes as many bytes as in the file.

use bytemuck::{Pod, Zeroable};
use half::f16;

use crate::format::IQ4_NL_LEVELS;
use crate::simd::{LANES, Quads, Simd};

type Halves = [f16; LANES];

/// What a format's codes are, which decides the instructions that multiply them.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Codes {
    /// Levels plus 8, from 0 to 15.
    Nibbles,
    /// Levels plus `zero`, of 5 or 6 bits.
    Wide {
        bits: usize,
        zero: f32,
    },
    Signed,
}

/// A weight is `scale × level + minimum`. `group` counts runs of 32 columns in the block.
pub(crate) trait Layout: Pod {
    const CODES: Codes;
    const GROUPS: usize = 1;
    const HAS_MINIMUMS: bool = false;
    /// The stored block as runs of bytes that stay together: how many runs, of what length.
    const RUNS: &[(usize, usize)];
    /// Where the stored block has four bytes with one more bit for each code.
    const FIFTH_BITS_AT: Option<usize> = None;

    /// The codes of columns `4 × quad` to `4 × quad + 3` of a group.
    fn codes<S: Simd>(&self, simd: S, group: usize, quad: usize) -> S::Bytes;
    /// The scales of one half of a group. Only `Wide` codes may have two.
    fn scales<S: Simd>(&self, simd: S, group: usize, half: usize) -> S::Floats;
    #[inline(always)]
    fn minimums<S: Simd>(&self, simd: S, _group: usize) -> S::Floats {
        simd.splat(0.0)
    }
}

/// Evaluates `$body` with the type `$name` as the layout of a quantized `$format`.
macro_rules! with_layout {
    ($format:expr, $name:ident => $body:expr) => {
        $crate::layout::with_layout!($format, $name, $body, Q8_0 Q4_0 Iq4Nl Q4_1 Q5_0 Q5_1 Q4K Q5K Q6K)
    };
    ($format:expr, $name:ident, $body:expr, $($variant:ident)+) => {
        match $format {
            $($crate::Format::$variant => {
                type $name = $crate::layout::$variant;
                $body
            })+
            $crate::Format::F32 | $crate::Format::F16 | $crate::Format::Bf16 => unreachable!("floats have no blocks"),
        }
    };
}
pub(crate) use with_layout;

/// Plain data without padding, so that a panel's bytes can be read as it.
macro_rules! packed {
    ($name:ident { $($field:ident: $kind:ty),+ }) => {
        #[derive(Clone, Copy, Pod, Zeroable)]
        #[repr(C)]
        pub(crate) struct $name { $($field: $kind),+ }
    };
}

macro_rules! one_scale {
    () => {
        #[inline(always)]
        fn scales<S: Simd>(&self, simd: S, _: usize, _: usize) -> S::Floats {
            simd.load_f16(&self.scales)
        }
    };
}

#[inline(always)]
fn nibbles<S: Simd>(simd: S, quads: &Quads, which: usize) -> S::Bytes {
    simd.move_bits(simd.load_bytes(quads), 4 * which, 0, 4)
}

/// `low` with `count` more bits, which start at bit `from` of each byte of `high`.
#[inline(always)]
fn widened<S: Simd>(simd: S, low: S::Bytes, high: &Quads, from: usize, count: usize) -> S::Bytes {
    simd.or_bytes(low, simd.move_bits(simd.load_bytes(high), from, 4, count))
}

/// Moves the bit of code `4 × quad + i` to bit `quad` of byte `i`, where its nibble is, or back.
#[inline(always)]
pub(crate) fn transpose_fifth_bits(bytes: [u8; 4], packing: bool) -> [u8; 4] {
    let bits = u32::from_le_bytes(bytes);
    let moved = (0..32).map(|code| match (code, code % 4 * 8 + code / 4) {
        (stored, packed) if packing => (bits >> stored & 1) << packed,
        (stored, packed) => (bits >> packed & 1) << stored,
    });
    moved.sum::<u32>().to_le_bytes()
}

packed!(Q8_0 { scales: Halves, levels: [Quads; 8] });

impl Layout for Q8_0 {
    const CODES: Codes = Codes::Signed;
    const RUNS: &[(usize, usize)] = &[(1, 2), (8, 4)];
    one_scale!();

    #[inline(always)]
    fn codes<S: Simd>(&self, simd: S, _: usize, quad: usize) -> S::Bytes {
        simd.load_bytes(&self.levels[quad])
    }
}

packed!(Q4_0 { scales: Halves, low: [Quads; 4] });

impl Layout for Q4_0 {
    const CODES: Codes = Codes::Nibbles;
    const RUNS: &[(usize, usize)] = &[(1, 2), (4, 4)];
    one_scale!();

    #[inline(always)]
    fn codes<S: Simd>(&self, simd: S, _: usize, quad: usize) -> S::Bytes {
        nibbles(simd, &self.low[quad % 4], quad / 4)
    }
}

packed!(Iq4Nl { scales: Halves, indices: [Quads; 4] });

impl Layout for Iq4Nl {
    const CODES: Codes = Codes::Signed;
    const RUNS: &[(usize, usize)] = Q4_0::RUNS;
    one_scale!();

    #[inline(always)]
    fn codes<S: Simd>(&self, simd: S, _: usize, quad: usize) -> S::Bytes {
        simd.look_up(&IQ4_NL_LEVELS, nibbles(simd, &self.indices[quad % 4], quad / 4))
    }
}

packed!(Q4_1 { scales: Halves, minimums: Halves, low: [Quads; 4] });

impl Layout for Q4_1 {
    const CODES: Codes = Codes::Nibbles;
    const HAS_MINIMUMS: bool = true;
    const RUNS: &[(usize, usize)] = &[(2, 2), (4, 4)];
    one_scale!();

    #[inline(always)]
    fn codes<S: Simd>(&self, simd: S, _: usize, quad: usize) -> S::Bytes {
        nibbles(simd, &self.low[quad % 4], quad / 4)
    }

    #[inline(always)]
    fn minimums<S: Simd>(&self, simd: S, _: usize) -> S::Floats {
        simd.mul_add(simd.load_f16(&self.scales), simd.splat(8.0), simd.load_f16(&self.minimums))
    }
}

packed!(Q5_0 { scales: Halves, high: Quads, low: [Quads; 4] });

impl Layout for Q5_0 {
    const CODES: Codes = Codes::Wide { bits: 5, zero: 16.0 };
    const RUNS: &[(usize, usize)] = &[(1, 2), (5, 4)];
    const FIFTH_BITS_AT: Option<usize> = Some(2);
    one_scale!();

    #[inline(always)]
    fn codes<S: Simd>(&self, simd: S, _: usize, quad: usize) -> S::Bytes {
        widened(simd, nibbles(simd, &self.low[quad % 4], quad / 4), &self.high, quad, 1)
    }
}

packed!(Q5_1 { scales: Halves, minimums: Halves, high: Quads, low: [Quads; 4] });

impl Layout for Q5_1 {
    const CODES: Codes = Codes::Wide { bits: 5, zero: 0.0 };
    const HAS_MINIMUMS: bool = true;
    const RUNS: &[(usize, usize)] = &[(2, 2), (5, 4)];
    const FIFTH_BITS_AT: Option<usize> = Some(4);
    one_scale!();

    #[inline(always)]
    fn codes<S: Simd>(&self, simd: S, _: usize, quad: usize) -> S::Bytes {
        widened(simd, nibbles(simd, &self.low[quad % 4], quad / 4), &self.high, quad, 1)
    }

    #[inline(always)]
    fn minimums<S: Simd>(&self, simd: S, _: usize) -> S::Floats {
        simd.load_f16(&self.minimums)
    }
}

// The start of Q4_K and Q5_K: a unit for the scales, one for the minimums, and eight 6-bit multiples of each.
packed!(Multiples { units: [Halves; 2], bits: [[u8; LANES]; 12] });

impl Multiples {
    /// `kind` is 0 for a group's scales, and 1 for what is taken off its weights.
    #[inline(always)]
    fn get<S: Simd>(&self, simd: S, group: usize, kind: usize) -> S::Floats {
        let (first, last) = (&self.bits[4 * kind + group % 4], &self.bits[8 + group % 4]);
        let mut multiples = [0; LANES];
        for lane in 0..LANES {
            let bits = if group < 4 { first[lane] & 63 } else { last[lane] >> (4 * kind) & 15 | first[lane] >> 6 << 4 };
            multiples[lane] = bits as i8;
        }
        simd.mul(simd.load_f16(&self.units[kind]), simd.load_i8(&multiples))
    }
}

packed!(Q4K { multiples: Multiples, low: [Quads; 32] });

impl Layout for Q4K {
    const CODES: Codes = Codes::Nibbles;
    const GROUPS: usize = 8;
    const HAS_MINIMUMS: bool = true;
    const RUNS: &[(usize, usize)] = &[(2, 2), (12, 1), (32, 4)];

    #[inline(always)]
    fn codes<S: Simd>(&self, simd: S, group: usize, quad: usize) -> S::Bytes {
        nibbles(simd, &self.low[group / 2 * 8 + quad], group % 2)
    }

    #[inline(always)]
    fn scales<S: Simd>(&self, simd: S, group: usize, _: usize) -> S::Floats {
        self.multiples.get(simd, group, 0)
    }

    #[inline(always)]
    fn minimums<S: Simd>(&self, simd: S, group: usize) -> S::Floats {
        simd.sub(simd.mul(self.scales(simd, group, 0), simd.splat(8.0)), self.multiples.get(simd, group, 1))
    }
}

packed!(Q5K { multiples: Multiples, high: [Quads; 8], low: [Quads; 32] });

impl Layout for Q5K {
    const CODES: Codes = Codes::Wide { bits: 5, zero: 0.0 };
    const GROUPS: usize = 8;
    const HAS_MINIMUMS: bool = true;
    const RUNS: &[(usize, usize)] = &[(2, 2), (12, 1), (40, 4)];

    #[inline(always)]
    fn codes<S: Simd>(&self, simd: S, group: usize, quad: usize) -> S::Bytes {
        widened(simd, nibbles(simd, &self.low[group / 2 * 8 + quad], group % 2), &self.high[quad], group, 1)
    }

    #[inline(always)]
    fn scales<S: Simd>(&self, simd: S, group: usize, _: usize) -> S::Floats {
        self.multiples.get(simd, group, 0)
    }

    #[inline(always)]
    fn minimums<S: Simd>(&self, simd: S, group: usize) -> S::Floats {
        simd.sub(simd.splat(0.0), self.multiples.get(simd, group, 1))
    }
}

packed!(Q6K { low: [Quads; 32], high: [Quads; 16], multiples: [[i8; LANES]; 16], unit: Halves });

impl Layout for Q6K {
    const CODES: Codes = Codes::Wide { bits: 6, zero: 32.0 };
    const GROUPS: usize = 8;
    const RUNS: &[(usize, usize)] = &[(48, 4), (16, 1), (1, 2)];

    #[inline(always)]
    fn codes<S: Simd>(&self, simd: S, group: usize, quad: usize) -> S::Bytes {
        let low = nibbles(simd, &self.low[group / 4 * 16 + group % 2 * 8 + quad], group % 4 / 2);
        widened(simd, low, &self.high[group / 4 * 8 + quad], group % 4 * 2, 2)
    }

    #[inline(always)]
    fn scales<S: Simd>(&self, simd: S, group: usize, half: usize) -> S::Floats {
        simd.mul(simd.load_f16(&self.unit), simd.load_i8(&self.multiples[2 * group + half]))
    }
}
