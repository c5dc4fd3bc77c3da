//! A block of each quantized format as it stands in a panel: the stored fields in their order, each with 16 rows
//! side by side. Nothing is widened, so a matrix takes as many bytes as in the file.

use bytemuck::{Pod, Zeroable};
use half::f16;

use crate::format::{IQ4_NL_LEVELS, iq4_xs_multiple, q3_k_multiple};
use crate::simd::{LANES, Quads, Simd};

type Halves = [f16; LANES];

/// What a format's codes are, which decides the instructions that multiply them.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Codes {
    /// From 0 to 15: the levels themselves where there are minimums, and otherwise the levels plus 8.
    Nibbles,
    /// Levels plus `zero`, of up to 6 bits, which are summed for each half of a group.
    Wide {
        bits: usize,
        zero: f32,
    },
    Signed,
    /// Signed, and from −64 to 63.
    Narrow,
}

/// Sixteen small numbers for each row, which a block stores in fewer bits.
pub(crate) type Unpacked = [[i8; LANES]; 16];

/// A weight is `scale × level + minimum`. `group` counts runs of 32 columns in the block.
pub(crate) trait Layout: Pod {
    const CODES: Codes;
    const GROUPS: usize = 1;
    const HAS_MINIMUMS: bool = false;
    /// Whether each half of a group has a minimum of its own.
    const HAS_HALF_MINIMUMS: bool = false;
    /// The stored block as runs of bytes that stay together: how many runs, of what length.
    const RUNS: &[(usize, usize)];
    /// Where the stored block has four bytes with one more bit for each code.
    const FIFTH_BITS_AT: Option<usize> = None;

    /// Whether it is common enough for code that multiplies two panels at once.
    const IS_PAIRED: bool = false;

    /// Works out, once for all its groups, what its scales and minimums are made of.
    #[inline(always)]
    fn unpack<S: Simd>(&self, _simd: S, _into: &mut Unpacked) {}
    /// The codes of columns `4 × quad` to `4 × quad + 3` of a group.
    fn codes<S: Simd>(&self, simd: S, group: usize, quad: usize) -> S::Bytes;
    /// The scales of one half of a group. Only `Wide` codes may have two.
    fn scales<S: Simd>(&self, simd: S, unpacked: &Unpacked, group: usize, half: usize) -> S::Floats;
    /// `group` counts halves if those have their own.
    #[inline(always)]
    fn minimums<S: Simd>(&self, simd: S, _: &Unpacked, _group: usize) -> S::Floats {
        simd.splat(0.0)
    }
}

/// Evaluates `$body` with the type `$name` as the layout of a quantized `$format`.
macro_rules! with_layout {
    ($format:expr, $name:ident => $body:expr) => {
        $crate::layout::with_layout!($format, $name, $body, Q8_0 Q4_0 Iq4Nl Q4_1 Q5_0 Q5_1 Q4K Q5K Q6K Q2K Q3K Iq4Xs)
    };
    ($format:expr, $name:ident, $body:expr, $($variant:ident)+) => {
        match $format {
            $($crate::Format::$variant => {
                type $name = $crate::layout::$variant;
                $body
            })+
            other => unreachable!("{other} has no integer kernel"),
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
        fn scales<S: Simd>(&self, simd: S, _: &Unpacked, _: usize, _: usize) -> S::Floats {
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
    const IS_PAIRED: bool = true;
    const CODES: Codes = Codes::Signed;
    const RUNS: &[(usize, usize)] = &[(1, 2), (8, 4)];
    one_scale!();

    #[inline(always)]
    fn codes<S: Simd>(&self, simd: S, _: usize, quad: usize) -> S::Bytes {
        simd.load_bytes(&self.levels[quad])
    }
}

packed!(NarrowQ8 { scales: Halves, levels: [Quads; 8] });

impl Layout for NarrowQ8 {
    const IS_PAIRED: bool = true;
    const CODES: Codes = Codes::Narrow;
    const RUNS: &[(usize, usize)] = Q8_0::RUNS;
    one_scale!();

    #[inline(always)]
    fn codes<S: Simd>(&self, simd: S, _: usize, quad: usize) -> S::Bytes {
        simd.load_bytes(&self.levels[quad])
    }
}

impl Q8_0 {
    pub(crate) fn is_narrow(&self) -> bool {
        self.levels.as_flattened().iter().fold(0, |bits, level| bits | level.wrapping_add(64)) < 128
    }
}

packed!(Q4_0 { scales: Halves, low: [Quads; 4] });

impl Layout for Q4_0 {
    const IS_PAIRED: bool = true;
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
    const IS_PAIRED: bool = true;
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
    fn minimums<S: Simd>(&self, simd: S, _: &Unpacked, _: usize) -> S::Floats {
        simd.load_f16(&self.minimums)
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
    fn minimums<S: Simd>(&self, simd: S, _: &Unpacked, _: usize) -> S::Floats {
        simd.load_f16(&self.minimums)
    }
}

// The start of Q4_K and Q5_K: a unit for the scales, one for the minimums, and eight 6-bit multiples of each.
packed!(Multiples { units: [Halves; 2], bits: [Quads; 3] });

macro_rules! six_bit_multiples {
    () => {
        #[inline(always)]
        fn unpack<S: Simd>(&self, simd: S, into: &mut Unpacked) {
            let (bits, into): (_, &mut [Quads; 4]) = (&self.multiples.bits, bytemuck::cast_mut(into));
            for kind in 0..2 {
                into[2 * kind] = simd.store_bytes(simd.move_bits(simd.load_bytes(&bits[kind]), 0, 0, 6));
                into[2 * kind + 1] = simd.store_bytes(widened(simd, nibbles(simd, &bits[2], kind), &bits[kind], 6, 2));
            }
        }

        #[inline(always)]
        fn scales<S: Simd>(&self, simd: S, unpacked: &Unpacked, group: usize, _: usize) -> S::Floats {
            simd.mul(simd.load_f16(&self.multiples.units[0]), simd.load_i8(&unpacked[group]))
        }

        #[inline(always)]
        fn minimums<S: Simd>(&self, simd: S, unpacked: &Unpacked, group: usize) -> S::Floats {
            let unit = simd.mul(simd.load_f16(&self.multiples.units[1]), simd.splat(-1.0));
            simd.mul(unit, simd.load_i8(&unpacked[8 + group]))
        }
    };
}

packed!(Q4K { multiples: Multiples, low: [Quads; 32] });

impl Layout for Q4K {
    const IS_PAIRED: bool = true;
    const CODES: Codes = Codes::Nibbles;
    const GROUPS: usize = 8;
    const HAS_MINIMUMS: bool = true;
    const RUNS: &[(usize, usize)] = &[(2, 2), (12, 1), (32, 4)];

    #[inline(always)]
    fn codes<S: Simd>(&self, simd: S, group: usize, quad: usize) -> S::Bytes {
        nibbles(simd, &self.low[group / 2 * 8 + quad], group % 2)
    }

    six_bit_multiples!();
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

    six_bit_multiples!();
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
    fn scales<S: Simd>(&self, simd: S, _: &Unpacked, group: usize, half: usize) -> S::Floats {
        simd.mul(simd.load_f16(&self.unit), simd.load_i8(&self.multiples[2 * group + half]))
    }
}

/// A byte for each row, worked out from two others.
#[inline(always)]
fn each_lane(a: &[u8; LANES], b: &[u8; LANES], multiple: impl Fn(u8, u8) -> i8) -> [i8; LANES] {
    let mut multiples = [0; LANES];
    for lane in 0..LANES {
        multiples[lane] = multiple(a[lane], b[lane]);
    }
    multiples
}

#[inline(always)]
fn crumbs<S: Simd>(simd: S, bytes: &[Quads; 16], group: usize, quad: usize) -> S::Bytes {
    simd.move_bits(simd.load_bytes(&bytes[group / 4 * 8 + quad]), group % 4 * 2, 0, 2)
}

packed!(Q2K { multiples: [[u8; LANES]; 16], low: [Quads; 16], units: [Halves; 2] });

impl Layout for Q2K {
    const CODES: Codes = Codes::Wide { bits: 2, zero: 0.0 };
    const GROUPS: usize = 8;
    const HAS_HALF_MINIMUMS: bool = true;
    const RUNS: &[(usize, usize)] = &[(16, 1), (16, 4), (2, 2)];

    #[inline(always)]
    fn codes<S: Simd>(&self, simd: S, group: usize, quad: usize) -> S::Bytes {
        crumbs(simd, &self.low, group, quad)
    }

    #[inline(always)]
    fn scales<S: Simd>(&self, simd: S, _: &Unpacked, group: usize, half: usize) -> S::Floats {
        let bytes = &self.multiples[2 * group + half];
        simd.mul(simd.load_f16(&self.units[0]), simd.load_i8(&each_lane(bytes, bytes, |byte, _| byte as i8 & 15)))
    }

    #[inline(always)]
    fn minimums<S: Simd>(&self, simd: S, _: &Unpacked, half: usize) -> S::Floats {
        let bytes = &self.multiples[half];
        simd.mul(simd.load_f16(&self.units[1]), simd.load_i8(&each_lane(bytes, bytes, |byte, _| -((byte >> 4) as i8))))
    }
}

packed!(Q3K { high: [Quads; 8], low: [Quads; 16], multiples: [[u8; LANES]; 12], unit: Halves });

impl Layout for Q3K {
    const CODES: Codes = Codes::Wide { bits: 3, zero: 4.0 };
    const GROUPS: usize = 8;
    const RUNS: &[(usize, usize)] = &[(24, 4), (12, 1), (1, 2)];

    #[inline(always)]
    fn codes<S: Simd>(&self, simd: S, group: usize, quad: usize) -> S::Bytes {
        let high = simd.move_bits(simd.load_bytes(&self.high[quad]), group, 2, 1);
        simd.or_bytes(crumbs(simd, &self.low, group, quad), high)
    }

    #[inline(always)]
    fn scales<S: Simd>(&self, simd: S, _: &Unpacked, group: usize, half: usize) -> S::Floats {
        let g = 2 * group + half;
        let multiples = each_lane(&self.multiples[g % 8], &self.multiples[8 + g % 4], |a, b| q3_k_multiple(a, b, g));
        simd.mul(simd.load_f16(&self.unit), simd.load_i8(&multiples))
    }
}

packed!(Iq4Xs { unit: Halves, multiples: [[u8; LANES]; 6], indices: [Quads; 32] });

impl Layout for Iq4Xs {
    const CODES: Codes = Codes::Signed;
    const GROUPS: usize = 8;
    const RUNS: &[(usize, usize)] = &[(1, 2), (6, 1), (32, 4)];

    #[inline(always)]
    fn codes<S: Simd>(&self, simd: S, group: usize, quad: usize) -> S::Bytes {
        simd.look_up(&IQ4_NL_LEVELS, nibbles(simd, &self.indices[4 * group + quad % 4], quad / 4))
    }

    #[inline(always)]
    fn scales<S: Simd>(&self, simd: S, _: &Unpacked, g: usize, _: usize) -> S::Floats {
        let multiples = each_lane(&self.multiples[2 + g / 2], &self.multiples[g / 4], |a, b| iq4_xs_multiple(a, b, g));
        simd.mul(simd.load_f16(&self.unit), simd.load_i8(&multiples))
    }
}
