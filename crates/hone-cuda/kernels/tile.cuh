// Products of tiles in shared memory, by one warp. The host defines ELEMENT: halves go to the tensor cores, and f32 is
// multiplied plainly.
#pragma once
#include "common.cuh"

template <int KIND> struct StoredAs { typedef u16 Type; };
template <> struct StoredAs<F32> { typedef float Type; };
typedef StoredAs<ELEMENT>::Type Number;

// Rows are 16 bytes longer than they need be, so that eight of them start in different banks.
constexpr int stride_of(int columns) { return columns + 16 / sizeof(Number); }

// 16 × COLUMNS sums, of which each lane has two neighbours in two rows for every 8 columns.
template <int COLUMNS> struct Tile {
    static constexpr int LEN = COLUMNS / 2;
    float sums[COLUMNS / 8][4] = {};

    float& operator[](int i) { return sums[i / 4][i % 4]; }
    // Which of the lane's two rows has its entry `i`.
    static int half(int i) { return i % 4 / 2; }
    static int row(int i) { return lane() / 4 + 8 * half(i); }
    static int column(int i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }

    // `a` is 16 × DEPTH. `b` is DEPTH × COLUMNS, or if it IS_TURNED the other way round.
    template <int DEPTH, bool IS_TURNED> void add_product(const Number* a, int a_stride, const Number* b, int b_stride) {
        if (ELEMENT == F32) {
#pragma unroll 2
            for (int k = 0; k < DEPTH; k++) {
                UNROLL for (int i = 0; i < LEN; i++) {
                    (*this)[i] += a[row(i) * a_stride + k] * b[IS_TURNED ? column(i) * b_stride + k : k * b_stride + column(i)];
                }
            }
            return;
        }
        int own = lane();
#pragma unroll(DEPTH <= 128 ? DEPTH / 16 : 4)
        for (int k = 0; k < DEPTH; k += 16) {
            u32 left[4], right[4];
            load_fragments<false>(left, a + own % 16 * a_stride + k + own / 16 * 8);
            UNROLL for (int n = 0; n < COLUMNS; n += 16) {
                if (IS_TURNED) load_fragments<false>(right, b + (n + own / 16 * 8 + own % 8) * b_stride + k + own / 8 % 2 * 8);
                else load_fragments<true>(right, b + (k + own % 16) * b_stride + n + own / 16 * 8);
                multiply_fragments<ELEMENT == F16>(sums[n / 8], left, right[0], right[1]);
                multiply_fragments<ELEMENT == F16>(sums[n / 8 + 1], left, right[2], right[3]);
            }
        }
    }

    // Adds the product of another tile with `b`. That passes through the warp's `staging`.
    template <int DEPTH> void add_product(Tile<DEPTH>& a, Number* staging, const Number* b, int b_stride) {
        __syncwarp();
        UNROLL for (int i = 0; i < a.LEN; i += 2) {
            Number* out = staging + row(i) * stride_of(DEPTH) + column(i);
            if (ELEMENT == F32) out[0] = a[i], out[1] = a[i + 1];
            else *(u32*)out = to_pair(ELEMENT, a[i], a[i + 1]);
        }
        __syncwarp();
        add_product<DEPTH, false>(staging, stride_of(DEPTH), b, b_stride);
    }
};
