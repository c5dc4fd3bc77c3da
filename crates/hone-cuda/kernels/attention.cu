// Attention's forward pass, with a running softmax. A long context is split among blocks, and `merge` joins them.
#include "attention.cuh"

// Each split has `heads` rows of `mixed`, and for each the logarithm of its softmax's sum in `totals`.
KERNEL(THREADS) attend(Attention all, float scale, int splits, int heads, float* mixed, float* totals) {
    Task task(all);
    // The last queries have the most keys, so they go first.
    int first = (gridDim.x - 1 - blockIdx.x) * OWNED, own = first + own_row();
    if (first >= task.count) return;
    Range keys = task.seen_by(first, OWNED);
    int share = (keys.end - keys.start + splits * STREAMED - 1) / (splits * STREAMED) * STREAMED;
    keys.start += task.split * share, keys.end = min(keys.end, keys.start + share);
    task.fill_heads<OWNED>(owned(0), all.queries, first);

    Tile<SLICE> sums;
    const Range seen[2] = {task.seen(own + sums.row(0)), task.seen(own + sums.row(2))};
    float largest[2] = {-LARGEST_FLOAT, -LARGEST_FLOAT}, total[2] = {};
    for (int start = keys.start; start < keys.end; start += STREAMED) {
        __syncthreads();
        UNROLL for (int side = 0; side < 2; side++) task.fill_keys<STREAMED>(streamed(side), side, start, keys.end);
        __syncthreads();
        if (own >= task.count) continue;
        Tile<STREAMED> scores = dots(0);
        float top[2] = {largest[0], largest[1]};
        UNROLL for (int i = 0; i < scores.LEN; i++) {
            int key = start + scores.column(i), half = scores.half(i);
            scores[i] = seen[half].has(key) ? scores[i] * scale + task.bias(own + scores.row(i), key) : NEVER;
            top[half] = fmaxf(top[half], scores[i]);
        }
        float kept[2];
        UNROLL for (int half = 0; half < 2; half++) {
            top[half] = across_warp<Most, 4>(top[half]), kept[half] = __expf(largest[half] - top[half]);
            largest[half] = top[half], total[half] *= kept[half];
        }
        UNROLL for (int i = 0; i < scores.LEN; i++) total[scores.half(i)] += scores[i] = __expf(scores[i] - top[scores.half(i)]);
        UNROLL for (int i = 0; i < sums.LEN; i++) sums[i] *= kept[sums.half(i)];
        sums.add_product(scores, staging(), streamed(1) + task.slice, STRIDE);
    }

    UNROLL for (int half = 0; half < 2; half++) {
        float sum = across_warp<Sum, 4>(total[half]), inverse = sum == 0 ? 0 : 1 / sum;
        int query = own + sums.row(2 * half);
        if (query >= task.count) continue;
        i64 place = (i64)task.split * heads + task.place(query);
        if (totals && task.slice == 0 && lane() % 4 == 0) totals[place] = largest[half] + logf(sum);
        UNROLL for (int i = 0; i < sums.LEN; i++) {
            int column = task.slice + sums.column(i);
            if (sums.half(i) == half && column < DIM) mixed[place * DIM + column] = sums[i] * inverse;
        }
    }
}

KERNEL(256) merge(const float* parts, const float* totals, int splits, int heads, float* mixed) {
    int at = thread_number(), head = at / DIM;
    if (head >= heads) return;
    float largest = -LARGEST_FLOAT, total = 0, sum = 0;
    for (int split = 0; split < splits; split++) largest = fmaxf(largest, __ldg(totals + split * heads + head));
    for (int split = 0; split < splits; split++) {
        float weight = __expf(__ldg(totals + split * heads + head) - largest);
        total += weight, sum += weight * __ldg(parts + (i64)split * heads * DIM + at);
    }
    mixed[at] = sum / total;
}
