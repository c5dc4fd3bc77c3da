// CUDA C++ as plain C++, for as much of it as hone's kernels use. It comes before every kernel source.
#pragma once
#include "shim.h"

#define __global__
#define __device__
#define __launch_bounds__(...)
#define __noinline__ __attribute__((noinline))
// Blocks run one after the other.
#define __shared__ static

static shim::Machine* machine;
#define threadIdx machine->thread
#define blockIdx machine->block
#define blockDim machine->block_size
#define gridDim machine->grid_size

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
struct alignas(16) float4 {
    float x, y, z, w;
};

// <math.h> would take longer to read than a kernel does to compile.
extern "C" float expf(float), logf(float), log1pf(float), sqrtf(float), tanhf(float), erfcf(float), cosf(float),
    sinf(float), rintf(float), fabsf(float), fminf(float, float), fmaxf(float, float);
#define __expf expf

template <class To, class From> To bits_as(From from) {
    To to{};
    __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return to;
}

template <class A, class B> auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> auto max(A a, B b) { return a > b ? a : b; }
template <class T> T __ldg(const T* from) { return *from; }
inline float __int_as_float(int bits) { return bits_as<float>(bits); }
inline float __uint_as_float(unsigned bits) { return bits_as<float>(bits); }
inline unsigned __float_as_uint(float x) { return bits_as<unsigned>(x); }
inline int __float2int_rn(float x) { return x == x ? rintf(fminf(fmaxf(x, -2147483648.0f), 2147483520.0f)) : 0; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
    unsigned long long bytes = (unsigned long long)high << 32 | low;
    unsigned out = 0;
    for (int i = 0; i < 4; i++) out |= (bytes >> 8 * (picks >> 4 * i & 7) & 255) << 8 * i;
    return out;
}

inline int __dp4a(int a, int b, int sum) {
    for (int i = 0; i < 32; i += 8) sum += (signed char)(a >> i) * (signed char)(b >> i);
    return sum;
}

template <class T> T atomicAdd(T* to, T more) {
    T old = *to;
    *to = old + more;
    return old;
}

inline void atomicMax(unsigned* to, unsigned other) { *to = max(*to, other); }
inline void __syncthreads() { machine->wait_for_block(); }
inline void __syncwarp() { machine->exchange({}); }

template <class T> T __shfl_xor_sync(unsigned mask, T value, int apart) {
    if (mask != ~0u) __builtin_trap();
    const shim::Offer* all = machine->exchange(bits_as<shim::Offer>(value));
    return bits_as<T>(all[threadIdx.x % 32 ^ apart]);
}

template <class... Parameters> struct Entry {
    template <void (*KERNEL)(Parameters...), unsigned long... AT> static void call(void** parameters) {
        KERNEL(*(Parameters*)parameters[AT]...);
    }
    template <void (*KERNEL)(Parameters...)> static constexpr shim::Kernel describe(unsigned most_threads) {
        constexpr unsigned COUNT = sizeof...(Parameters);
        return {most_threads, COUNT, {sizeof(Parameters)...}, with<KERNEL, COUNT>(), &machine};
    }
    template <void (*KERNEL)(Parameters...), unsigned LEFT, unsigned long... AT> static constexpr auto with() {
        if constexpr (LEFT == 0) return &call<KERNEL, AT...>;
        else return with<KERNEL, LEFT - 1, LEFT - 1, AT...>();
    }
};
template <class... Parameters> Entry<Parameters...> entry_of(void (*)(Parameters...));

// The shim's NVRTC adds this for each kernel.
#define EXPORT(THREADS, NAME)                                                            \
    extern "C" __attribute__((visibility("default"))) const shim::Kernel kernel_##NAME = \
        decltype(entry_of(NAME))::describe<NAME>(THREADS);
