//! Scales and levels to stored bytes: the reverse of `decode`.

use half::f16;

use super::codebook::Book;
use super::levels::FP4_MAGNITUDES;
use super::{Format, IQ4_NL_LEVELS};

fn put_half(bytes: &mut [u8], value: f32) {
    bytes[..2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
}

/// Sets the bits of `value` from bit number `at`, counting from the lowest of the first byte.
fn put_bits(bytes: &mut [u8], at: usize, value: usize) {
    let shifted = (value << (at % 8)).to_le_bytes();
    bytes[at / 8..].iter_mut().zip(shifted).for_each(|(byte, more)| *byte |= more);
}

/// Byte `i` holds the low four bits of codes `i` and `i + 16`.
fn put_nibbles(bytes: &mut [u8], codes: &[u8]) {
    (0..16).for_each(|i| bytes[i] = codes[i] & 15 | codes[i + 16] << 4);
}

/// The two low bits of 256 codes, as Q2_K and Q3_K have them.
fn put_crumbs(bytes: &mut [u8], codes: &[u8]) {
    codes.iter().enumerate().for_each(|(i, code)| bytes[i / 128 * 32 + i % 32] |= (code & 3) << (i / 32 % 4 * 2));
}

/// Bit `bit` of 256 codes: each byte has those of eight codes that lie 32 apart.
fn put_planes(bytes: &mut [u8], codes: &[u8], bit: u32) {
    codes.iter().enumerate().for_each(|(i, code)| bytes[i % 32] |= (code >> bit & 1) << (i / 32));
}

fn code_of(format: Format, level: f32) -> u8 {
    let rank = |levels: &[i8], level: f32| levels.iter().filter(|&&below| below < level as i8).count() as u8;
    match format {
        Format::Q8_0 => level as i8 as u8,
        Format::Iq4Nl | Format::Iq4Xs => rank(&IQ4_NL_LEVELS, level),
        Format::Mxfp4 => rank(&FP4_MAGNITUDES, level.abs()) | u8::from(level < 0.0) << 3,
        Format::Q3K => (level + 4.0) as u8,
        Format::Q4_0 => (level + 8.0) as u8,
        Format::Q5_0 => (level + 16.0) as u8,
        Format::Q6K => (level + 32.0) as u8,
        _ => level as u8,
    }
}

/// Appends one block.
pub(super) fn append(format: Format, units: [f32; 2], multiples: &[[f32; 2]], levels: &[f32], out: &mut Vec<u8>) {
    out.resize(out.len() + format.block_bytes(), 0);
    let first = out.len() - format.block_bytes();
    match format.run_len() {
        1 => single_codes(format, units, multiples, levels, &mut out[first..]),
        _ => run_codes(format, units[0], multiples, levels, &mut out[first..]),
    }
}

fn single_codes(format: Format, [unit, floor_unit]: [f32; 2], multiples: &[[f32; 2]], levels: &[f32], b: &mut [u8]) {
    let codes = &mut [0; 256][..levels.len()];
    codes.iter_mut().zip(levels).for_each(|(code, &level)| *code = code_of(format, level));
    let groups = multiples.iter().map(|own| own.map(|multiple| multiple as i8)).enumerate();
    match format {
        Format::Q8_0 => {
            put_half(b, unit);
            b[2..].copy_from_slice(codes);
        }
        Format::Mxfp4 => {
            b[0] = (unit.to_bits() >> 23) as u8 + 1;
            put_nibbles(&mut b[1..], codes);
        }
        Format::Q4_0 | Format::Iq4Nl | Format::Q4_1 | Format::Q5_0 | Format::Q5_1 => {
            let nibbles = b.len() - 16;
            put_half(b, unit);
            if let Format::Q4_1 | Format::Q5_1 = format {
                put_half(&mut b[2..], floor_unit);
            }
            if let Format::Q5_0 | Format::Q5_1 = format {
                (0..32).for_each(|i| b[nibbles - 4 + i / 8] |= codes[i] >> 4 << (i % 8));
            }
            put_nibbles(&mut b[nibbles..], codes);
        }
        Format::Q4K | Format::Q5K => {
            put_half(b, unit);
            put_half(&mut b[2..], -floor_unit);
            for (g, [scale, min]) in groups.map(|(g, own)| (g, own.map(|multiple| multiple as u8))) {
                if g < 4 {
                    [b[4 + g], b[8 + g]] = [scale, min];
                } else {
                    b[8 + g] = scale & 15 | min << 4;
                    b[g] |= scale >> 4 << 6;
                    b[4 + g] |= min >> 4 << 6;
                }
            }
            if format == Format::Q5K {
                put_planes(&mut b[16..], codes, 4);
            }
            let low = b.len() - 128;
            (0..256).for_each(|i| b[low + i / 64 * 32 + i % 32] |= (codes[i] & 15) << (i / 32 % 2 * 4));
        }
        Format::Q6K => {
            for (i, code) in codes.iter().enumerate() {
                b[i / 128 * 64 + i % 64] |= (code & 15) << (i / 64 % 2 * 4);
                b[128 + i / 128 * 32 + i % 32] |= code >> 4 << (i / 32 % 4 * 2);
            }
            groups.for_each(|(g, [scale, _])| b[192 + g] = scale as u8);
            put_half(&mut b[208..], unit);
        }
        Format::Q2K => {
            groups.for_each(|(g, [scale, min])| b[g] = scale as u8 | (min as u8) << 4);
            put_crumbs(&mut b[16..], codes);
            put_half(&mut b[80..], unit);
            put_half(&mut b[82..], -floor_unit);
        }
        Format::Q3K => {
            put_planes(b, codes, 2);
            put_crumbs(&mut b[32..], codes);
            for (g, scale) in groups.map(|(g, [scale, _])| (g, (scale + 32) as u8)) {
                b[96 + g % 8] |= (scale & 15) << (g / 8 * 4);
                b[104 + g % 4] |= scale >> 4 << (g / 4 * 2);
            }
            put_half(&mut b[108..], unit);
        }
        Format::Iq4Xs => {
            put_half(b, unit);
            for (g, scale) in groups.map(|(g, [scale, _])| (g, (scale + 32) as usize)) {
                put_bits(&mut b[2..], 2 * g, scale >> 4);
                put_bits(&mut b[4..], 4 * g, scale & 15);
                put_nibbles(&mut b[8 + 16 * g..], &codes[32 * g..]);
            }
        }
        _ => unreachable!("{format} has no code for each value"),
    }
}

fn run_codes(format: Format, unit: f32, multiples: &[[f32; 2]], levels: &[f32], b: &mut [u8]) {
    let (book, mut put) = (Book::of(format), |byte: usize, bit: usize, value| put_bits(&mut b[byte..], bit, value));
    let fraction = match format {
        Format::Iq2Xxs | Format::Iq2Xs | Format::Iq2S => 0.125,
        Format::Iq3Xxs => 0.25,
        _ => 1.0,
    };
    for (g, scale) in multiples.iter().map(|own| (own[0] / fraction) as usize / 2).enumerate() {
        match format {
            Format::Iq1S => put(34 + 2 * g, 12, scale),
            Format::Iq1M => put(48 + g / 4 * 2, g % 4 * 3, scale),
            Format::Iq2Xxs => put(6 + 8 * g, 28, scale),
            Format::Iq2Xs => put(66, 4 * g, scale),
            Format::Iq2S => put(74, 4 * g, scale),
            Format::Iq3Xxs => put(66 + 4 * g, 28, scale),
            _ => put(106, 4 * g, scale),
        }
    }
    for (r, run) in levels.chunks_exact(8).enumerate() {
        let ([code, second], signs) = book.codes_of(run);
        match format {
            Format::Iq1S => {
                put(2 + r, 0, code & 255);
                put(34 + r / 4 * 2, r % 4 * 3, code >> 8);
                put(34 + r / 4 * 2, 15, signs);
            }
            Format::Iq1M => {
                put(r, 0, code & 255);
                put(32, 4 * r, code >> 8 | signs << 3);
            }
            Format::Iq2Xxs => {
                put(2 + r / 4 * 8 + r % 4, 0, code);
                put(6 + r / 4 * 8, r % 4 * 7, signs & 127);
            }
            Format::Iq2Xs => put(2 + 2 * r, 0, code | (signs & 127) << 9),
            Format::Iq2S => {
                put(2 + r, 0, code & 255);
                put(34 + r, 0, signs);
                put(66, 2 * r, code >> 8);
            }
            Format::Iq3Xxs => {
                put(2 + 2 * r, 0, code | second << 8);
                put(66 + r / 4 * 4, r % 4 * 7, signs & 127);
            }
            _ => {
                put(2 + 2 * r, 0, code & 255 | (second & 255) << 8);
                put(66, 2 * r, code >> 8 | second >> 8 << 1);
                put(74 + r, 0, signs);
            }
        }
    }
    let bits = usize::from(f16::from_f32(unit).to_bits());
    match format {
        Format::Iq1M => (0..4).for_each(|i| put(49 + 2 * i, 4, bits >> (4 * i) & 15)),
        _ => put(0, 0, bits),
    }
}
