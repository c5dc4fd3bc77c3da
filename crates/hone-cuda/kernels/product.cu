// A product of any shape, for where cuBLASLt is missing or has no kernel.
#include "tile.cuh"

constexpr int SIDE = 64, DEPTH = 32, THREADS = 2 * SIDE;

// A line is a row of the left factor, or a column of the right.
struct Factor {
    const Number* values;
    i64 lines, line_stride, depth_stride;
};

inline void fill(Number* tile, Factor factor, int first, int start, int depth) {
    for (int i = threadIdx.x; i < SIDE * DEPTH; i += THREADS) {
        int line = factor.depth_stride == 1 ? i / DEPTH : i % SIDE, k = factor.depth_stride == 1 ? i % DEPTH : i / SIDE;
        bool is_inside = first + line < factor.lines && start + k < depth;
        i64 at = (first + line) * factor.line_stride + (start + k) * factor.depth_stride;
        tile[line * stride_of(DEPTH) + k] = is_inside ? __ldg(factor.values + at) : 0;
    }
}

KERNEL(THREADS) product(Factor a, Factor b, int depth, float* out, int stride, int adds) {
    alignas(16) __shared__ Number tiles[2][SIDE * stride_of(DEPTH)];
    int across = (b.lines + SIDE - 1) / SIDE, top = blockIdx.x / across * SIDE, left = blockIdx.x % across * SIDE;
    int own = threadIdx.x / 32 * 16;
    Tile<SIDE> sums;
    for (int start = 0; start < depth; start += DEPTH) {
        __syncthreads();
        fill(tiles[0], a, top, start, depth), fill(tiles[1], b, left, start, depth);
        __syncthreads();
        sums.add_product<DEPTH, true>(tiles[0] + own * stride_of(DEPTH), stride_of(DEPTH), tiles[1], stride_of(DEPTH));
    }
    UNROLL for (int i = 0; i < sums.LEN; i++) {
        i64 row = top + own + sums.row(i), column = left + sums.column(i);
        if (row < a.lines && column < b.lines) out[row * stride + column] = sums[i] + (adds ? out[row * stride + column] : 0);
    }
}
