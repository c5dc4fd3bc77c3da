// Attention's backward pass, which computes each tile of scores again: once for the queries, and once for the keys.
#include "attention.cuh"

struct Upstream {
    // Of the mixed values.
    const float* gradient;
    // For each head of each row: the logarithm of its softmax's sum, and its gradient's product with its result.
    const float *totals, *levels;
};

KERNEL(THREADS) pass_to_queries(Attention all, float scale, Upstream upstream, float* out, float* bias_sums) {
    Task task(all);
    int first = (gridDim.x - 1 - blockIdx.x) * OWNED, own = first + own_row();
    if (first >= task.count) return;
    Range keys = task.seen_by(first, OWNED), seen[2];
    task.fill_heads<OWNED>(owned(0), all.queries, first), task.fill_heads<OWNED>(owned(1), upstream.gradient, first);

    Tile<SLICE> sums;
    float total[2], level[2];
    i64 places[2];
    UNROLL for (int half = 0; half < 2; half++) {
        int query = own + sums.row(2 * half);
        seen[half] = task.seen(query), places[half] = task.place(min(query, task.count - 1));
        total[half] = upstream.totals[places[half]], level[half] = upstream.levels[places[half]];
    }
    for (int start = keys.start; start < keys.end; start += STREAMED) {
        __syncthreads();
        UNROLL for (int side = 0; side < 2; side++) task.fill_keys<STREAMED>(streamed(side), side, start, keys.end);
        __syncthreads();
        if (own >= task.count) continue;
        Tile<STREAMED> scores = dots(0), slopes = dots(1);
        UNROLL for (int i = 0; i < scores.LEN; i++) {
            int query = own + scores.row(i), key = start + scores.column(i), half = scores.half(i);
            bool is_seen = seen[half].has(key);
            slopes[i] = is_seen ? __expf(scores[i] * scale + task.bias(query, key) - total[half]) * (slopes[i] - level[half]) : 0;
            if (bias_sums && is_seen && task.slice == 0) atomicAdd(bias_sums + task.bias_place(query, key), slopes[i]);
        }
        sums.add_product(slopes, staging(), streamed(0) + task.slice, STRIDE);
    }
    UNROLL for (int i = 0; i < sums.LEN; i++) {
        int column = task.slice + sums.column(i);
        if (own + sums.row(i) < task.count && column < DIM) out[places[sums.half(i)] * DIM + column] = sums[i] * scale;
    }
}

// Sequences that start alike share rows of keys, so their sums are added.
KERNEL(THREADS) pass_to_keys(Attention all, float scale, Upstream upstream, float* key_sums, float* value_sums) {
    __shared__ Range seen[STREAMED];
    __shared__ float totals[STREAMED], levels[STREAMED];
    Task task(all);
    Range keys = task.seen_by(0, task.count);
    int first = keys.start + blockIdx.x * OWNED, own = first + own_row();
    if (first >= keys.end) return;
    UNROLL for (int side = 0; side < 2; side++) task.fill_keys<OWNED>(owned(side), side, first, keys.end);

    Tile<SLICE> of_keys, of_values;
    for (int start = 0; start < task.count; start += STREAMED) {
        Range reached = task.seen_by(start, STREAMED);
        if (reached.end <= first || reached.start >= first + OWNED) continue;
        __syncthreads();
        task.fill_heads<STREAMED>(streamed(0), all.queries, start), task.fill_heads<STREAMED>(streamed(1), upstream.gradient, start);
        for (int at = threadIdx.x; at < STREAMED; at += THREADS) {
            i64 place = task.place(min(start + at, task.count - 1));
            seen[at] = task.seen(start + at), totals[at] = upstream.totals[place], levels[at] = upstream.levels[place];
        }
        __syncthreads();
        Tile<STREAMED> weights = dots(0);
        UNROLL for (int i = 0; i < weights.LEN; i++) {
            int at = weights.column(i), key = own + weights.row(i);
            weights[i] = seen[at].has(key) ? __expf(weights[i] * scale + task.bias(start + at, key) - totals[at]) : 0;
        }
        of_values.add_product(weights, staging(), streamed(1) + task.slice, STRIDE);
        Tile<STREAMED> slopes = dots(1);
        UNROLL for (int i = 0; i < slopes.LEN; i++) slopes[i] = weights[i] * (slopes[i] - levels[slopes.column(i)]);
        of_keys.add_product(slopes, staging(), streamed(0) + task.slice, STRIDE);
    }
    UNROLL for (int i = 0; i < of_keys.LEN; i++) {
        int key = own + of_keys.row(i), column = task.slice + of_keys.column(i);
        if (key >= keys.end || column >= DIM) continue;
        i64 at = task.key_place(key) * DIM + column;
        atomicAdd(key_sums + at, of_keys[i] * scale), atomicAdd(value_sums + at, of_values[i]);
    }
}
