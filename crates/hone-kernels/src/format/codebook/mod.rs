//! The IQ1, IQ2 and IQ3 formats, whose codes name runs of 4 or 8 values in a fixed codebook.

mod search;

use std::sync::LazyLock;

pub(super) use self::search::Book;
use super::decode::half_at;
use super::scales::SHIFT;

struct Codebooks {
    iq1: Vec<[f32; 8]>,
    iq2_xxs: Vec<[f32; 8]>,
    iq2_xs: Vec<[f32; 8]>,
    iq2_s: Vec<[f32; 8]>,
    iq3_xxs: Vec<[f32; 4]>,
    iq3_s: Vec<[f32; 4]>,
}

static BOOKS: LazyLock<Codebooks> = LazyLock::new(|| Codebooks {
    iq1: read("IQ1_S"),
    iq2_xxs: read("IQ2_XXS"),
    iq2_xs: read("IQ2_XS"),
    iq2_s: read("IQ2_S"),
    iq3_xxs: read("IQ3_XXS"),
    iq3_s: read("IQ3_S"),
});

/// A paragraph of the file is a name with its levels, then a word for each entry, whose digits pick levels.
fn read<const N: usize>(name: &str) -> Vec<[f32; N]> {
    let mut lines = include_str!("codebooks.txt").lines().skip_while(|line| line.split(' ').next() != Some(name));
    let heading = lines.next().expect("the file has every codebook").split(' ').skip(1);
    let levels: Vec<f32> = heading.map(|level| level.parse().expect("a level is a number")).collect();
    let words = lines.take_while(|line| !line.is_empty()).flat_map(|line| line.split(' '));
    words.map(|word| std::array::from_fn(|i| levels[usize::from(word.as_bytes()[i] - b'0')])).collect()
}

impl super::Format {
    /// The levels of each entry in turn, or none for a format without a codebook.
    pub fn codebook(self) -> &'static [f32] {
        match self {
            Self::Iq1S | Self::Iq1M => BOOKS.iq1.as_flattened(),
            Self::Iq2Xxs => BOOKS.iq2_xxs.as_flattened(),
            Self::Iq2Xs => BOOKS.iq2_xs.as_flattened(),
            Self::Iq2S => BOOKS.iq2_s.as_flattened(),
            Self::Iq3Xxs => BOOKS.iq3_xxs.as_flattened(),
            Self::Iq3S => BOOKS.iq3_s.as_flattened(),
            _ => &[],
        }
    }
}

fn u16_at(block: &[u8], at: usize) -> usize {
    u16::from_le_bytes([block[at], block[at + 1]]).into()
}

fn u32_at(block: &[u8], at: usize) -> usize {
    u16_at(block, at) | u16_at(block, at + 2) << 16
}

fn nibble(bytes: &[u8], index: usize) -> f32 {
    f32::from(bytes[index / 2] >> (index % 2 * 4) & 15)
}

/// Seven signs are stored, and the eighth makes the number of negative ones even.
fn with_parity(bits: usize) -> u8 {
    let seven = bits as u8 & 127;
    seven | (seven.count_ones() as u8) << 7
}

/// Writes the block's 32 runs of 8 from each one's scale, magnitudes and sign bits.
#[inline(always)]
fn signed_runs(out: &mut [f32], run: impl Fn(usize) -> (f32, [f32; 8], u8)) {
    for (r, out) in out.as_chunks_mut::<8>().0.iter_mut().enumerate() {
        let (scale, magnitudes, signs) = run(r);
        *out = std::array::from_fn(|i| f32::from_bits((scale * magnitudes[i]).to_bits() ^ u32::from(signs >> i) << 31));
    }
}

pub(super) fn iq2_xxs(b: &[u8], out: &mut [f32]) {
    let (unit, book) = (half_at(b, 0), &BOOKS.iq2_xxs);
    signed_runs(out, |r| {
        let (code, word) = (usize::from(b[2 + r / 4 * 8 + r % 4]), u32_at(b, 6 + r / 4 * 8));
        (unit * (0.5 + (word >> 28) as f32) * 0.25, book[code], with_parity(word >> (r % 4 * 7)))
    });
}

pub(super) fn iq2_xs(b: &[u8], out: &mut [f32]) {
    let (unit, book) = (half_at(b, 0), &BOOKS.iq2_xs);
    signed_runs(out, |r| {
        let word = u16_at(b, 2 + 2 * r);
        (unit * (0.5 + nibble(&b[66..], r / 2)) * 0.25, book[word & 511], with_parity(word >> 9))
    });
}

pub(super) fn iq2_s(b: &[u8], out: &mut [f32]) {
    let (unit, book) = (half_at(b, 0), &BOOKS.iq2_s);
    signed_runs(out, |r| {
        let code = usize::from(b[2 + r]) | usize::from(b[66 + r / 4] >> (r % 4 * 2) & 3) << 8;
        (unit * (0.5 + nibble(&b[74..], r / 2)) * 0.25, book[code], b[34 + r])
    });
}

pub(super) fn iq3_xxs(b: &[u8], out: &mut [f32]) {
    let (unit, book) = (half_at(b, 0), &BOOKS.iq3_xxs);
    signed_runs(out, |r| {
        let (halves, word) = ([0, 1].map(|h| book[usize::from(b[2 + 2 * r + h])]), u32_at(b, 66 + r / 4 * 4));
        (unit * (0.5 + (word >> 28) as f32) * 0.5, bytemuck::cast(halves), with_parity(word >> (r % 4 * 7)))
    });
}

pub(super) fn iq3_s(b: &[u8], out: &mut [f32]) {
    let (unit, book) = (half_at(b, 0), &BOOKS.iq3_s);
    let entry = |i: usize| book[usize::from(b[2 + i]) | usize::from(b[66 + i / 8] >> (i % 8) & 1) << 8];
    signed_runs(out, |r| {
        (unit * (1.0 + 2.0 * nibble(&b[106..], r / 4)), bytemuck::cast([entry(2 * r), entry(2 * r + 1)]), b[74 + r])
    });
}

/// Writes the 32 runs of an IQ1 block from each one's 3-bit scale, code and direction of shift.
#[inline(always)]
fn shifted_runs(unit: f32, out: &mut [f32], run: impl Fn(usize) -> (usize, usize, bool)) {
    let book = &BOOKS.iq1;
    for (r, out) in out.as_chunks_mut::<8>().0.iter_mut().enumerate() {
        let (multiple, code, is_lowered) = run(r);
        let (scale, shift) = (unit * (2 * (multiple & 7) + 1) as f32, if is_lowered { -SHIFT } else { SHIFT });
        *out = book[code].map(|level| scale * (level + shift));
    }
}

pub(super) fn iq1_s(b: &[u8], out: &mut [f32]) {
    shifted_runs(half_at(b, 0), out, |r| {
        let word = u16_at(b, 34 + r / 4 * 2);
        (word >> 12, usize::from(b[2 + r]) | (word >> (r % 4 * 3) & 7) << 8, word >> 15 == 1)
    });
}

/// IQ1_M keeps its f16 unit in the top bits of four words.
pub(super) fn scattered_unit(block: &[u8]) -> f32 {
    half::f16::from_bits((0..4).map(|i| u16::from(block[49 + 2 * i] >> 4) << (4 * i)).sum()).to_f32()
}

pub(super) fn iq1_m(b: &[u8], out: &mut [f32]) {
    shifted_runs(scattered_unit(b), out, |r| {
        let high = usize::from(b[32 + r / 2] >> (r % 2 * 4));
        (u16_at(b, 48 + r / 8 * 2) >> (r / 2 % 4 * 3), usize::from(b[r]) | (high & 7) << 8, high & 8 != 0)
    });
}
