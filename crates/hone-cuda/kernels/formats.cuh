// GGUF's block formats. Each gives 32 values at a time as signed bytes, with a step and a floor for each half.
//
// A block is stored as a body that allows loads of 16 bytes, and a rest. The host defines FORMAT, BLOCK_LEN,
// BODY_BYTES and REST_BYTES, and writes a codebook's ENTRIES into book.cuh.
#pragma once
#include "common.cuh"

#include "book.cuh"

enum Format {
    Q8_0 = BF16 + 1, Q4_0, IQ4_NL, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K, Q2_K, Q3_K, IQ4_XS,
    MXFP4, IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S,
};

constexpr int OWN = FORMAT;
constexpr bool IS_FLOAT = OWN <= BF16, TAKES_INT8 = !IS_FLOAT && OWN < MXFP4;
constexpr bool HAS_FLOORS = OWN == Q4_1 || OWN == Q5_1 || OWN == Q4_K || OWN == Q5_K || OWN == Q2_K;
constexpr u32 ONES = 0x01010101, NIBBLES = 15 * ONES, SIGNS = 128 * ONES;

struct Matrix {
    const u8 *bodies, *rests;
    i64 rows, columns;
};

struct Group {
    u32 levels[8];
    float steps[2], floors[2];

    void set(float step, float floor = 0) { steps[0] = steps[1] = step, floors[0] = floors[1] = floor; }
    float value(int at) const { return steps[at / 16] * (i8)(levels[at / 4] >> at % 4 * 8) + floors[at / 16]; }
};

template <int COUNT> struct Words {
    u32 at[COUNT];

    explicit Words(const u8* bytes) {
        UNROLL for (int i = 0; i < COUNT; i += 4) {
            uint4 four = __ldg((const uint4*)bytes + i / 4);
            at[i] = four.x, at[i + 1] = four.y, at[i + 2] = four.z, at[i + 3] = four.w;
        }
    }
};

inline u32 byte_at(const u8* bytes, int at) { return __ldg(bytes + at); }
inline u32 pair_at(const u8* bytes, int at) { return __ldg((const u16*)(bytes + at)); }
inline u32 word_at(const u8* bytes, int at) { return pair_at(bytes, at) | pair_at(bytes, at + 2) << 16; }
inline float half_at(const u8* bytes, int at) { return from_f16(pair_at(bytes, at)); }
inline u32 nibble_at(const u8* bytes, int at) { return byte_at(bytes, at / 2) >> at % 2 * 4 & 15; }

// Takes `bias` off each byte, with no borrowing between them.
inline u32 lowered(u32 codes, u32 bias) { return ((codes | SIGNS) - bias * ONES) ^ SIGNS; }
// The lowest four bits, one in each byte.
inline u32 spread(u32 bits) { return (bits & 15) * 0x00204081 & ONES; }

// Byte i holds the codes of values i and i + 16, which name levels in a table of 16 bytes.
inline void look_up(const u8* bytes, u32 t0, u32 t1, u32 t2, u32 t3, Group& group) {
    Words<4> codes(bytes);
    auto four = [&](u32 nibbles) {
        u32 low = __byte_perm(t0, t1, nibbles & 0x7777), high = __byte_perm(t2, t3, nibbles & 0x7777);
        return __byte_perm(low, high, 0x3210 | (nibbles & 0x8888) >> 1);
    };
    UNROLL for (int i = 0; i < 4; i++) {
        u32 first = four(codes.at[i]), second = four(codes.at[i] >> 16);
        group.levels[i] = __byte_perm(first, second, 0x6420), group.levels[4 + i] = __byte_perm(first, second, 0x7531);
    }
}

inline void decode_nibbles(const u8* body, const u8* rest, Group& group) {
    Words<4> codes(body);
    u32 fifths = OWN == Q5_0 || OWN == Q5_1 ? word_at(rest, REST_BYTES - 4) : 0;
    UNROLL for (int i = 0; i < 8; i++) {
        u32 code = (codes.at[i % 4] >> i / 4 * 4 & NIBBLES) | spread(fifths >> 4 * i) << 4;
        // In the upper half of a byte, flipping one bit takes 8 off a nibble.
        group.levels[i] = OWN == Q4_0 ? code << 4 ^ SIGNS : OWN == Q5_0 ? lowered(code, 16) : code;
    }
    group.set(half_at(rest, 0) / (OWN == Q4_0 ? 16 : 1), HAS_FLOORS ? half_at(rest, 2) : 0);
}

inline void decode_with_minimums(const u8* body, int g, Group& group) {
    Words<4> head(body);
    Words<8> low(body + (OWN == Q5_K ? 48 : 16) + g / 2 * 32), fifths(body + 16);
    UNROLL for (int i = 0; i < 8; i++) {
        group.levels[i] = (low.at[i] >> g % 2 * 4 & NIBBLES) | (OWN == Q5_K ? (fifths.at[i] >> g & ONES) << 4 : 0);
    }
    u32 scale = head.at[1] >> g % 4 * 8, least = head.at[2] >> g % 4 * 8, both = head.at[3] >> g % 4 * 8;
    scale = g < 4 ? scale & 63 : (both & 15) | (scale >> 2 & 48);
    least = g < 4 ? least & 63 : (both >> 4 & 15) | (least >> 2 & 48);
    group.set(from_f16(head.at[0]) * scale, -from_f16(head.at[0] >> 16) * least);
}

// The formats whose scales are for 16 values.
inline void decode_sixteens(const u8* body, const u8* rest, int g, Group& group) {
    Words<8> crumbs(body + (OWN == Q6_K ? 128 : OWN == Q3_K ? 32 : 16) + g / 4 * 32);
    Words<8> more(OWN == Q6_K ? body + g / 4 * 64 + g % 2 * 32 : body);
    UNROLL for (int i = 0; i < 8; i++) {
        u32 two = crumbs.at[i] >> g % 4 * 2 & 3 * ONES;
        group.levels[i] = OWN == Q6_K   ? lowered((more.at[i] >> g % 4 / 2 * 4 & NIBBLES) | two << 4, 32)
                          : OWN == Q3_K ? lowered(two | (more.at[i] >> g & ONES) << 2, 4)
                                        : two;
    }
    UNROLL for (int half = 0; half < 2; half++) {
        int at = 2 * g + half;
        group.floors[half] = OWN == Q2_K ? -half_at(rest, 2) * (byte_at(body, at) >> 4) : 0;
        if (OWN == Q6_K) group.steps[half] = half_at(rest, 0) * (i8)byte_at(body, 192 + at);
        if (OWN == Q2_K) group.steps[half] = half_at(rest, 0) * (byte_at(body, at) & 15);
        if (OWN == Q3_K) {
            int code = (byte_at(rest, at % 8) >> at / 8 * 4 & 15) | (byte_at(rest, 8 + at % 4) >> at / 4 * 2 & 3) << 4;
            group.steps[half] = half_at(rest, 12) * (code - 32);
        }
    }
}

// Run `r` of a codebook's block: 8 levels, and their step.
inline float decode_run(const u8* b, int r, u32* levels) {
    // Seven signs are stored, and the eighth makes the number of negative ones even.
    auto with_parity = [](u32 bits) { return (bits & 127) | (__popc(bits & 127) & 1) << 7; };
    u32 code = 0, second = 0, signs = 0, word = 0;
    float step = half_at(b, 0);
    if (OWN == IQ2_XXS || OWN == IQ3_XXS) {
        word = word_at(b, OWN == IQ2_XXS ? 6 + r / 4 * 8 : 66 + r / 4 * 4);
        code = byte_at(b, OWN == IQ2_XXS ? 2 + r / 4 * 8 + r % 4 : 2 + 2 * r), second = byte_at(b, 3 + 2 * r);
        signs = with_parity(word >> r % 4 * 7), step *= (0.5f + (word >> 28)) * (OWN == IQ2_XXS ? 0.25f : 0.5f);
    } else if (OWN == IQ2_XS) {
        word = pair_at(b, 2 + 2 * r), code = word & 511, signs = with_parity(word >> 9);
        step *= (0.5f + nibble_at(b + 66, r / 2)) / 4;
    } else if (OWN == IQ2_S) {
        code = byte_at(b, 2 + r) | (byte_at(b, 66 + r / 4) >> r % 4 * 2 & 3) << 8, signs = byte_at(b, 34 + r);
        step *= (0.5f + nibble_at(b + 74, r / 2)) / 4;
    } else if (OWN == IQ3_S) {
        word = byte_at(b, 66 + r / 4) >> r % 4 * 2, signs = byte_at(b, 74 + r);
        code = byte_at(b, 2 + 2 * r) | (word & 1) << 8, second = byte_at(b, 3 + 2 * r) | (word & 2) << 7;
        step *= 1 + 2 * nibble_at(b + 106, r / 4);
    } else if (OWN == IQ1_S) {
        word = pair_at(b, 34 + r / 4 * 2), code = byte_at(b, 2 + r) | (word >> r % 4 * 3 & 7) << 8, signs = word >> 15;
        step *= (2 * (word >> 12 & 7) + 1) / 8.0f;
    } else {
        UNROLL for (int i = 0; i < 4; i++) word |= byte_at(b, 49 + 2 * i) >> 4 << 4 * i;
        code = byte_at(b, r) | (nibble_at(b + 32, r) & 7) << 8, signs = nibble_at(b + 32, r) >> 3;
        step = from_f16(word) * (2 * (pair_at(b, 48 + r / 8 * 2) >> r / 2 % 4 * 3 & 7) + 1) / 8;
    }
    UNROLL for (int half = 0; half < 2; half++) {
        u32 entry = ENTRIES[OWN >= IQ3_XXS ? (half ? second : code) : 2 * code + half], negated = spread(signs >> 4 * half);
        // IQ1's levels are −1, 0 and 1, all raised or all lowered by an eighth. Other books have no zero.
        levels[half] = OWN <= IQ1_M ? lowered((((entry & 3 * ONES) + ONES) & 3 * ONES) << 3, signs ? 9 : 7)
                                    : (entry ^ negated * 255) + negated;
    }
    return step;
}

// `number` counts the groups of all rows.
inline Group decode_group(const Matrix& matrix, i64 number) {
    constexpr u64 GROUPS = IS_FLOAT ? 1 : BLOCK_LEN / 32;
    const u8 *body = matrix.bodies + number / GROUPS * BODY_BYTES, *rest = matrix.rests + number / GROUPS * REST_BYTES;
    int g = number % GROUPS;
    Group group;
    if (OWN == Q8_0) {
        Words<8> codes(body);
        UNROLL for (int i = 0; i < 8; i++) group.levels[i] = codes.at[i];
        group.set(half_at(rest, 0));
    } else if (OWN == IQ4_NL || OWN == IQ4_XS) {
        look_up(body + 16 * g, 0xbfad9881, 0xf6eaddcf, 0x26190d01, 0x71594535, group);
        int multiple = OWN == IQ4_NL ? 1 : int(nibble_at(rest + 4, g) | (pair_at(rest, 2) >> 2 * g & 3) << 4) - 32;
        group.set(half_at(rest, 0) * multiple);
    } else if (OWN == MXFP4) {
        look_up(body, 0x03020100, 0x0c080604, 0xfdfeff00, 0xf4f8fafc, group);
        u32 exponent = byte_at(rest, 0);
        group.set(__uint_as_float(exponent < 2 ? 1 << (21 + exponent) : (exponent - 1) << 23));
    } else if (OWN <= Q5_1) {
        decode_nibbles(body, rest, group);
    } else if (OWN <= Q5_K) {
        decode_with_minimums(body, g, group);
    } else if (OWN <= Q3_K) {
        decode_sixteens(body, rest, g, group);
    } else {
        group.set(0);
        UNROLL for (int r = 0; r < 4; r++) group.steps[r / 2] = decode_run(body, 4 * g + r, group.levels + 2 * r);
    }
    return group;
}
