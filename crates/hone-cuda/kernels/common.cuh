// What all kernels share. A structure that the host fills has only fields of 8 bytes.
#pragma once

typedef signed char i8;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef long long i64;
typedef unsigned long long u64;

#include "ptx.cuh"

// Without its second bound, the compiler spills registers to make room for more blocks.
#define KERNEL(THREADS) extern "C" __global__ void __launch_bounds__(THREADS, 1)
#define UNROLL _Pragma("unroll")
#define NEVER (-__int_as_float(0x7f800000))

constexpr u32 ALL_LANES = 0xffffffff;
constexpr float LARGEST_FLOAT = 3.402823466e38f;

enum Element { F32, F16, BF16 };
enum Activation { SILU, GELU, GELU_TANH, RELU, SIGMOID, TANH };

// Activations as bytes, with a scale for each 32.
struct Int8 {
    i8* levels;
    float* scales;
};

// Some rows of a batch that continue one sequence.
struct Segment {
    i64 first_row, start, len, source_len, sequence_len;
    // Where the batch's lists have its pages, or in training the row of each position.
    i64 places;
    // Where they have the pairs of a number of rows and the slot that takes the state after those.
    i64 saves, save_count;
    const float* resumes;
};

inline int lane() { return threadIdx.x % 32; }
inline int thread_number() { return blockIdx.x * blockDim.x + threadIdx.x; }
inline int warp_number() { return blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32; }

struct Sum {
    template <class T> T operator()(T a, T b) const { return a + b; }
};
struct Most {
    template <class T> T operator()(T a, T b) const { return a > b ? a : b; }
};

// Each run of LANES lanes gets its result.
template <class Join, int LANES = 32, class T> inline T across_warp(T value) {
    UNROLL for (int apart = LANES / 2; apart > 0; apart /= 2) {
        value = Join()(value, __shfl_xor_sync(ALL_LANES, value, apart));
    }
    return value;
}

// `nothing` changes no result.
template <class Join, class T> inline T across_block(T value, T nothing = 0) {
    __shared__ T of_warps[32];
    value = across_warp<Join>(value);
    __syncthreads();
    if (lane() == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    return across_warp<Join>(lane() < blockDim.x / 32 ? of_warps[lane()] : nothing);
}

// Magnitudes order as these do, with NaN above all.
inline u32 magnitude_bits(float x) { return __float_as_uint(x) & 0x7fffffff; }

// A number that is larger for a higher score, and among equal scores for an earlier one of `count`.
inline u64 rank_key(float score, int index, int count) {
    u32 bits = __float_as_uint(score);
    return (u64)(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | (u32)(count - 1 - index);
}
inline int index_of(u64 key, int count) { return count - 1 - (int)(u32)key; }

inline float from_bf16(u32 bits) { return __uint_as_float(bits << 16); }
inline u32 to_pair(int element, float low, float high) {
    return element == F16 ? to_f16_pair(low, high) : to_bf16_pair(low, high);
}

inline float load(int element, const void* values, i64 at) {
    if (element == F32) return __ldg((const float*)values + at);
    u32 bits = __ldg((const u16*)values + at);
    return element == F16 ? from_f16(bits) : from_bf16(bits);
}

inline void store(int element, void* values, i64 at, float value) {
    if (element == F32) ((float*)values)[at] = value;
    else ((u16*)values)[at] = to_pair(element, value, 0);
}

// These two need `at` to be a multiple of 8.
inline void load_8(int element, const void* values, i64 at, float* out) {
    if (element == F32) {
        UNROLL for (int half = 0; half < 2; half++) {
            float4 four = __ldg((const float4*)((const float*)values + at) + half);
            out[4 * half] = four.x, out[4 * half + 1] = four.y, out[4 * half + 2] = four.z, out[4 * half + 3] = four.w;
        }
        return;
    }
    uint4 all = __ldg((const uint4*)((const u16*)values + at));
    u32 pairs[4] = {all.x, all.y, all.z, all.w};
    UNROLL for (int i = 0; i < 8; i++) {
        u32 bits = pairs[i / 2] >> (i % 2 * 16) & 0xffff;
        out[i] = element == F16 ? from_f16(bits) : from_bf16(bits);
    }
}

inline void store_8(int element, void* values, i64 at, const float* x) {
    if (element == F32) {
        float4* out = (float4*)((float*)values + at);
        out[0] = {x[0], x[1], x[2], x[3]}, out[1] = {x[4], x[5], x[6], x[7]};
    } else {
        *(uint4*)((u16*)values + at) = {to_pair(element, x[0], x[1]), to_pair(element, x[2], x[3]),
                                        to_pair(element, x[4], x[5]), to_pair(element, x[6], x[7])};
    }
}

// A warp's 32 values are one block. Integers cannot carry a NaN, so the scale does.
inline void store_int8(Int8 out, i64 at, float value) {
    float largest = __uint_as_float(across_warp<Most>(magnitude_bits(value)));
    out.levels[at] = __float2int_rn(value * (largest > 1e-30f ? 127 / largest : 0));
    if (lane() == 0) out.scales[at / 32] = largest / 127;
}

inline float sigmoid(float x) { return 1 / (1 + expf(-x)); }

// The tanh form of GELU is x times the sigmoid of x × (LINEAR + CUBIC × x²).
constexpr float LINEAR = 1.5957691216f, CUBIC = LINEAR * 0.044715f;
constexpr float ROOT_HALF = 0.70710678119f;

inline float activate(int kind, float limit, float x) {
    switch (kind) {
        case SILU: return x * sigmoid(x);
        case GELU: return x / 2 * erfcf(-x * ROOT_HALF);
        case GELU_TANH: return x * sigmoid(x * (LINEAR + CUBIC * x * x));
        case RELU: return x < 0 ? 0 : x;
        case SIGMOID: return sigmoid(x);
        default: return limit * tanhf(x / limit);
    }
}

inline float slope(int kind, float limit, float x) {
    float s = sigmoid(kind == GELU_TANH ? x * (LINEAR + CUBIC * x * x) : x);
    switch (kind) {
        case SILU: return s + x * s * (1 - s);
        case GELU: return erfcf(-x * ROOT_HALF) / 2 + x * 0.3989422804f * expf(-x * x / 2);
        case GELU_TANH: return s + x * s * (1 - s) * (LINEAR + 3 * CUBIC * x * x);
        case RELU: return x > 0;
        case SIGMOID: return s * (1 - s);
        default: s = tanhf(x / limit); return 1 - s * s;
    }
}
