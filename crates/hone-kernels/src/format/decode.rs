//! Stored bytes to f32.

use super::{Format, IQ4_NL_LEVELS, codebook};

/// Twice the values of a 4-bit float.
const MXFP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

impl Format {
    pub fn decode(self, bytes: &[u8]) -> Vec<f32> {
        let mut values = vec![0.0; bytes.len() / self.block_bytes() * self.block_len()];
        self.decode_into(bytes, &mut values);
        values
    }

    pub fn decode_into(self, bytes: &[u8], values: &mut [f32]) {
        assert_eq!(bytes.len(), self.bytes(values.len()));
        let blocks = bytes.chunks_exact(self.block_bytes()).zip(values.chunks_exact_mut(self.block_len()));
        match self {
            Self::F32 => blocks.for_each(|(b, out)| out[0] = f32::from_le_bytes([b[0], b[1], b[2], b[3]])),
            Self::F16 => blocks.for_each(|(b, out)| out[0] = half_at(b, 0)),
            Self::Bf16 => blocks.for_each(|(b, out)| out[0] = f32::from_le_bytes([0, 0, b[0], b[1]])),
            Self::Q8_0 => blocks.for_each(|(b, out)| {
                let scale = half_at(b, 0);
                out.iter_mut().zip(&b[2..]).for_each(|(v, &code)| *v = scale * f32::from(code as i8));
            }),
            Self::Q4_0 => blocks.for_each(|(b, out)| {
                let scale = half_at(b, 0);
                nibbles(&b[2..], &[0; 4], out, |code| scale * (f32::from(code) - 8.0));
            }),
            Self::Iq4Nl => blocks.for_each(|(b, out)| {
                let scale = half_at(b, 0);
                nibbles(&b[2..], &[0; 4], out, |code| scale * f32::from(IQ4_NL_LEVELS[usize::from(code)]));
            }),
            Self::Q4_1 => blocks.for_each(|(b, out)| {
                let (scale, min) = (half_at(b, 0), half_at(b, 2));
                nibbles(&b[4..], &[0; 4], out, |code| scale * f32::from(code) + min);
            }),
            Self::Q5_0 => blocks.for_each(|(b, out)| {
                let scale = half_at(b, 0);
                nibbles(&b[6..], &b[2..6], out, |code| scale * (f32::from(code) - 16.0));
            }),
            Self::Q5_1 => blocks.for_each(|(b, out)| {
                let (scale, min) = (half_at(b, 0), half_at(b, 2));
                nibbles(&b[8..], &b[4..8], out, |code| scale * f32::from(code) + min);
            }),
            Self::Q4K => blocks.for_each(|(b, out)| groups_with_minimums(&b[..16], &[0; 32], &b[16..], out)),
            Self::Q5K => blocks.for_each(|(b, out)| groups_with_minimums(&b[..16], &b[16..48], &b[48..], out)),
            Self::Q6K => blocks.for_each(|(b, out)| six_bit_groups(b, out)),
            Self::Q2K => blocks.for_each(|(b, out)| two_bit_groups(b, out)),
            Self::Q3K => blocks.for_each(|(b, out)| three_bit_groups(b, out)),
            Self::Iq4Xs => blocks.for_each(|(b, out)| {
                for (g, group) in out.chunks_exact_mut(32).enumerate() {
                    let scale = half_at(b, 0) * f32::from(iq4_xs_multiple(b[4 + g / 2], b[2 + g / 4], g));
                    nibbles(&b[8 + 16 * g..], &[0; 4], group, |code| {
                        scale * f32::from(IQ4_NL_LEVELS[usize::from(code)])
                    });
                }
            }),
            Self::Mxfp4 => blocks.for_each(|(b, out)| {
                let half_scale = f32::from_bits(if b[0] < 2 { 1 << (21 + b[0]) } else { u32::from(b[0] - 1) << 23 });
                nibbles(&b[1..], &[0; 4], out, |code| half_scale * f32::from(MXFP4_LEVELS[usize::from(code)]));
            }),
            Self::Iq1S => blocks.for_each(|(b, out)| codebook::iq1_s(b, out)),
            Self::Iq1M => blocks.for_each(|(b, out)| codebook::iq1_m(b, out)),
            Self::Iq2Xxs => blocks.for_each(|(b, out)| codebook::iq2_xxs(b, out)),
            Self::Iq2Xs => blocks.for_each(|(b, out)| codebook::iq2_xs(b, out)),
            Self::Iq2S => blocks.for_each(|(b, out)| codebook::iq2_s(b, out)),
            Self::Iq3Xxs => blocks.for_each(|(b, out)| codebook::iq3_xxs(b, out)),
            Self::Iq3S => blocks.for_each(|(b, out)| codebook::iq3_s(b, out)),
        }
    }
}

pub(super) fn half_at(block: &[u8], at: usize) -> f32 {
    half::f16::from_le_bytes([block[at], block[at + 1]]).to_f32()
}

/// Byte `i` holds codes `i` and `i + 16`; `fifth_bits` has one more bit for each of the 32 codes.
#[inline(always)]
fn nibbles(bytes: &[u8], fifth_bits: &[u8], out: &mut [f32], value: impl Fn(u8) -> f32) {
    let fifth = |i: usize| (fifth_bits[i / 8] >> (i % 8) & 1) << 4;
    for i in 0..16 {
        out[i] = value(bytes[i] & 15 | fifth(i));
        out[i + 16] = value(bytes[i] >> 4 | fifth(i + 16));
    }
}

/// Q4_K and Q5_K: eight groups of 32, each with a 6-bit scale and a 6-bit minimum.
fn groups_with_minimums(head: &[u8], fifth_bits: &[u8], low_bits: &[u8], out: &mut [f32]) {
    let (scale_unit, min_unit, packed) = (half_at(head, 0), half_at(head, 2), &head[4..]);
    for (g, group) in out.chunks_exact_mut(32).enumerate() {
        let (scale, min) = if g < 4 {
            (packed[g] & 63, packed[g + 4] & 63)
        } else {
            (packed[g + 4] & 15 | packed[g - 4] >> 6 << 4, packed[g + 4] >> 4 | packed[g] >> 6 << 4)
        };
        let (scale, min) = (scale_unit * f32::from(scale), min_unit * f32::from(min));
        for ((value, low), fifth) in group.iter_mut().zip(&low_bits[g / 2 * 32..]).zip(fifth_bits) {
            *value = scale * f32::from(low >> (g % 2 * 4) & 15 | (fifth >> g & 1) << 4) - min;
        }
    }
}

/// Q6_K: sixteen groups of 16, each with a signed 8-bit scale.
fn six_bit_groups(block: &[u8], out: &mut [f32]) {
    let unit = half_at(block, 208);
    for (g, group) in out.chunks_exact_mut(16).enumerate() {
        let (half, quarter, start) = (g / 8, g % 8 / 2, g % 2 * 16);
        let low_bits = &block[half * 64 + quarter % 2 * 32 + start..];
        let high_bits = &block[128 + half * 32 + start..];
        let scale = unit * f32::from(block[192 + g] as i8);
        for ((value, low), high) in group.iter_mut().zip(low_bits).zip(high_bits) {
            let code = low >> (quarter / 2 * 4) & 15 | (high >> (quarter * 2) & 3) << 4;
            *value = scale * (f32::from(code) - 32.0);
        }
    }
}

/// The two low bits of the codes of group `g` of 16, in Q2_K and Q3_K.
fn crumbs(bytes: &[u8], g: usize) -> impl Iterator<Item = u8> {
    bytes[g / 8 * 32 + g % 2 * 16..][..16].iter().map(move |byte| byte >> (g % 8 / 2 * 2) & 3)
}

/// Q2_K: sixteen groups of 16, each with a 4-bit scale and a 4-bit minimum.
fn two_bit_groups(block: &[u8], out: &mut [f32]) {
    for (g, group) in out.chunks_exact_mut(16).enumerate() {
        let (scale, min) =
            (half_at(block, 80) * f32::from(block[g] & 15), half_at(block, 82) * f32::from(block[g] >> 4));
        group.iter_mut().zip(crumbs(&block[16..], g)).for_each(|(value, code)| *value = scale * f32::from(code) - min);
    }
}

/// Q3_K: sixteen groups of 16, each with a signed 6-bit scale.
fn three_bit_groups(block: &[u8], out: &mut [f32]) {
    for (g, group) in out.chunks_exact_mut(16).enumerate() {
        let scale = half_at(block, 108) * f32::from(q3_k_multiple(block[96 + g % 8], block[104 + g % 4], g));
        for ((value, low), high) in group.iter_mut().zip(crumbs(&block[32..], g)).zip(&block[g % 2 * 16..]) {
            *value = scale * (f32::from(low | (high >> (g / 2) & 1) << 2) - 4.0);
        }
    }
}

/// The scale of group `g` in units, from the bytes that hold its low four bits and its high two.
#[inline(always)]
pub(crate) fn q3_k_multiple(low: u8, high: u8, g: usize) -> i8 {
    (low >> (g / 8 * 4) & 15 | (high >> (g / 4 * 2) & 3) << 4) as i8 - 32
}

/// The same for IQ4_XS, which packs them in another order.
#[inline(always)]
pub(crate) fn iq4_xs_multiple(low: u8, high: u8, g: usize) -> i8 {
    (low >> (g % 2 * 4) & 15 | (high >> (g % 4 * 2) & 3) << 4) as i8 - 32
}
