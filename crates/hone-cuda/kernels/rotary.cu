// Turning heads by their position, and writing keys and values to their pages.
#include "pages.cuh"

struct Rotary {
    // The cosine and sine for each pair of each row. Without them nothing is turned.
    const float* turns;
    i64 pairs, has_halves;

    // A `direction` of −1 turns back.
    float turned(const float* head, int row, int at, float direction = 1) const {
        int count = pairs;
        if (!turns || at >= 2 * count) return head[at];
        bool is_second = has_halves ? at >= count : at % 2;
        int apart = has_halves ? count : 1, pair = has_halves ? at - is_second * count : at / 2;
        const float* turn = turns + 2 * ((i64)row * count + pair);
        return head[at] * turn[0] + (is_second ? head[at - apart] : -head[at + apart]) * turn[1] * direction;
    }
};

// The rows of one side of a batch.
struct Rows {
    const Segment* segments;
    const i64 *lists, *owners, *positions;
};

// The second half of `frequencies` is for sequences longer than `beyond`.
KERNEL(256) find_turns(Rows rows, const float* frequencies, int pairs, int beyond, float magnitude, float* turns, int count) {
    int at = thread_number(), row = at / pairs;
    if (at >= count) return;
    bool is_long = rows.segments[rows.owners[row]].sequence_len > beyond;
    float angle = rows.positions[row] * frequencies[is_long * pairs + at % pairs];
    turns[2 * at] = cosf(angle) * magnitude, turns[2 * at + 1] = sinf(angle) * magnitude;
}

KERNEL(256) turn(Rotary rotary, const float* x, int width, int dim, float direction, float* out, int count) {
    int at = thread_number();
    if (at < count) out[at] = rotary.turned(x + at / dim * dim, at / width, at % dim, direction);
}

struct Heads {
    const float *queries, *keys, *values;
    float* turned_queries;
    i64 query_heads, kv_heads, dim, padded, storage, layer;
};

// A warp takes one head of a row's queries, keys or values.
KERNEL(256) write_pages(Rotary rotary, Rows rows, Heads all, int count) {
    int query_heads = all.query_heads, kv_heads = all.kv_heads, dim = all.dim, padded = all.padded;
    int row = warp_number() / (query_heads + 2 * kv_heads), head = warp_number() % (query_heads + 2 * kv_heads);
    if (row >= count) return;
    if (head < query_heads) {
        i64 start = ((i64)row * query_heads + head) * dim;
        for (int at = lane(); at < dim; at += 32) all.turned_queries[start + at] = rotary.turned(all.queries + start, row, at);
        return;
    }
    int side = (head - query_heads) / kv_heads, own = (head - query_heads) % kv_heads, position = rows.positions[row];
    const float* x = (side ? all.values : all.keys) + ((i64)row * kv_heads + own) * dim;
    auto value = [&](int at) { return at >= dim ? 0 : side ? x[at] : rotary.turned(x, row, at); };
    i64 page = rows.lists[rows.segments[rows.owners[row]].places + position / PAGE_TOKENS];
    Strip strip(all.storage, padded, page + all.layer, own, side);
    float inverse = 0;
    if (all.storage == PAGED_Q8) {
        u32 largest = 0;
        for (int at = lane(); at < dim; at += 32) largest = max(largest, magnitude_bits(value(at)));
        float scale = __uint_as_float(across_warp<Most>(largest)) / 127;
        inverse = scale > 1e-30f ? 1 / scale : 0;
        if (lane() == 0) strip.scales[position % PAGE_TOKENS] = scale;
    }
    for (int at = lane(); at < padded; at += 32) {
        int to = position % PAGE_TOKENS * padded + at;
        float own = value(at);
        if (all.storage == PAGED_Q8) ((i8*)strip.bytes)[to] = __float2int_rn(own * inverse);
        else if (all.storage == PAGED_F32) store(F32, strip.bytes, to, own);
        else store(F16, strip.bytes, to, own > 65504 ? 65504 : own < -65504 ? -65504 : own);
    }
}
