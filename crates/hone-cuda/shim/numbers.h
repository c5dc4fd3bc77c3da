// Short floats, from their definitions.
#pragma once

namespace shim {

// It knows no infinity and no NaN.
inline float widen(unsigned bits, int exponent_bits, int fraction_bits) {
    int bias = (1 << (exponent_bits - 1)) - 1, exponent = bits >> fraction_bits & (2 * bias + 1);
    int fraction = bits & ((1 << fraction_bits) - 1), whole = exponent ? fraction + (1 << fraction_bits) : fraction;
    unsigned power_bits = ((exponent ? exponent : 1) - bias - fraction_bits + 127) << 23;
    float power;
    __builtin_memcpy(&power, &power_bits, 4);
    return (bits >> (exponent_bits + fraction_bits) & 1 ? -whole : whole) * power;
}

inline float from_e4m3(unsigned bits) { return (bits & 127) == 127 ? __builtin_nanf("") : widen(bits, 4, 3); }

inline float from_f16(unsigned bits) {
    if ((bits & 0x7c00) != 0x7c00) return widen(bits, 5, 10);
    return bits & 0x3ff ? __builtin_nanf("") : bits & 0x8000 ? -__builtin_inff() : __builtin_inff();
}

inline float from_bf16(unsigned bits) {
    float value;
    bits <<= 16;
    __builtin_memcpy(&value, &bits, 4);
    return value;
}

// These two round to nearest, and ties to even.
inline unsigned to_bf16(float x) {
    unsigned bits;
    __builtin_memcpy(&bits, &x, 4);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline unsigned to_f16(float x) {
    float size = __builtin_fabsf(x);
    unsigned bits, sign = __builtin_signbit(x) ? 0x8000 : 0;
    __builtin_memcpy(&bits, &size, 4);
    if (!(size < 65520)) return x != x ? 0x7fff : sign | 0x7c00;
    if (size < 0x1p-14f) return sign | unsigned(__builtin_rintf(size * 0x1p24f));
    return sign | (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
}

}  // namespace shim
