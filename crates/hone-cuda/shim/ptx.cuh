// Stands in for kernels/ptx.cuh. The fragments are laid out as the PTX manual gives them for m16n8k16.
#pragma once
#include "numbers.h"

using shim::from_f16;
inline u32 to_f16_pair(float low, float high) { return shim::to_f16(low) | shim::to_f16(high) << 16; }
inline u32 to_bf16_pair(float low, float high) { return shim::to_bf16(low) | shim::to_bf16(high) << 16; }
inline void* dynamic_shared() { return machine->shared; }

template <bool TRANSPOSES> inline void load_fragments(u32 (&out)[4], const void* row) {
    if ((u64)row % 16) __builtin_trap();
    const shim::Offer* rows = machine->exchange({{(u64)row}});
    int group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
    for (int i = 0; i < 4; i++) {
        auto at = [&](int row, int column) -> u32 { return ((const u16*)rows[8 * i + row].words[0])[column]; };
        out[i] = TRANSPOSES ? at(pair, group) | at(pair + 1, group) << 16 : at(group, pair) | at(group, pair + 1) << 16;
    }
    // The loads are one instruction, so no lane goes on before all have read.
    __syncwarp();
}

template <bool IS_F16> inline void multiply_fragments(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    struct Fragments {
        u32 a[4], b[2];
    };
    const shim::Offer* all = machine->exchange(bits_as<shim::Offer>(Fragments{{a[0], a[1], a[2], a[3]}, {b0, b1}}));
    auto half = [](u32 pair, int k) { return (IS_F16 ? shim::from_f16 : shim::from_bf16)(pair >> k % 2 * 16 & 0xffff); };
    int group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
    for (int k = 0; k < 16; k++) {
        auto holder = [&](int line) { return bits_as<Fragments>(all[4 * line + k % 8 / 2]); };
        float left[2], right[2];
        for (int i = 0; i < 2; i++) {
            left[i] = half(holder(group).a[i + k / 8 * 2], k), right[i] = half(holder(pair + i).b[k / 8], k);
        }
        for (int i = 0; i < 4; i++) sums[i] += left[i / 2] * right[i % 2];
    }
}
