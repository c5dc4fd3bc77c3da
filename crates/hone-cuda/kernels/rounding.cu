// Rounding to few levels: for products in FP8, and to show what another engine would lose.
#include "common.cuh"

inline float nearest_fp8(float x) {
    x = x > 448 ? 448 : x < -448 ? -448 : x;
    float step = fmaxf(__uint_as_float(__float_as_uint(x) & 0x7f800000), 1.0f / 64) / 8;
    return rintf(x / step) * step;
}

// `out` starts as zero.
KERNEL(256) find_largest(const float* x, u32* out, int count) {
    u32 largest = 0;
    for (i64 at = thread_number(); at < count; at += gridDim.x * blockDim.x) largest = max(largest, magnitude_bits(x[at]));
    largest = across_block<Most>(largest);
    if (threadIdx.x == 0) atomicMax(out, largest);
}

// As E4M3, four to a word, with the `largest` at the top of its range.
KERNEL(256) to_fp8(const float* x, const float* largest, float* scale, u32* out, int words) {
    int at = thread_number();
    if (at >= words) return;
    float step = *largest == 0 ? 1 : *largest / 448;
    u32 word = 0;
    UNROLL for (int i = 0; i < 4; i++) {
        float level = nearest_fp8(__ldg(x + 4ll * at + i) / step), size = fabsf(level);
        u32 code = size < 1.0f / 64 ? u32(size * 512) : (__float_as_uint(size) >> 20) - (120 << 3);
        word |= ((code & 127) | (__float_as_uint(level) >> 31 << 7)) << 8 * i;
    }
    out[at] = word;
    if (at == 0) *scale = step;
}

// A block takes a row. The levels are `listed` in rising order, or else they are FP8's or the whole numbers in the range.
// Without a `step`, the row's largest magnitude takes half of that range.
KERNEL(256) round_rows(const float* x, int width, float low, float high, const float* listed, int list_len, int is_fp8,
                       int has_step, float step, float* out) {
    x += (i64)blockIdx.x * width, out += (i64)blockIdx.x * width;
    if (!has_step) {
        float largest = 0;
        for (int at = threadIdx.x; at < width; at += blockDim.x) largest = fmaxf(largest, fabsf(x[at]));
        step = 2 * across_block<Most>(largest) / (high - low);
    }
    float inverse = fabsf(step) < 1.17549435e-38f ? 0 : 1 / step;
    for (int at = threadIdx.x; at < width; at += blockDim.x) {
        float own = x[at] * inverse, level = is_fp8 ? nearest_fp8(own) : listed ? low : rintf(fminf(fmaxf(own, low), high));
        for (int i = 1; i < list_len; i++) level = own > (listed[i - 1] + listed[i]) / 2 ? listed[i] : level;
        out[at] = step * level;
    }
}
