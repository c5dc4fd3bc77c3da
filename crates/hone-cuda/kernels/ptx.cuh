// The instructions that C++ has no name for. This is the only kernel source that the host shim replaces.
#pragma once

inline float from_f16(u32 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((u16)bits));
    return value;
}

// `cvt` puts its first operand in the upper half.
inline u32 to_f16_pair(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

inline u32 to_bf16_pair(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// Four 8 × 8 matrices of halves. Lane 8i + r names row r of matrix i, in shared memory.
template <bool TRANSPOSES> inline void load_fragments(u32 (&out)[4], const void* row) {
    u32 address = (u32)__cvta_generic_to_shared(row);
    if constexpr (TRANSPOSES) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3]) : "r"(address) : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3]) : "r"(address) : "memory");
    }
}

// 16 × 8 sums gain the product of 16 × 16 and 16 × 8 halves.
template <bool IS_F16> inline void multiply_fragments(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define MULTIPLY(TYPE)                                                                         \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "                \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"             \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                  \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (IS_F16) MULTIPLY("f16");
    else MULTIPLY("bf16");
#undef MULTIPLY
}

inline void* dynamic_shared() {
    extern __shared__ uint4 memory[];
    return memory;
}
