// What attention's passes share. A block owns 16 queries or keys for each of its WARPS, and the others stream past it,
// STREAMED at a time. A query is one head of one row, among the heads that share their keys.
//
// The host also defines DIM, PADDED to a multiple of 16, the SLICE of those columns that a block writes, and STORAGE.
#pragma once
#include "pages.cuh"
#include "tile.cuh"

constexpr int THREADS = 32 * WARPS, OWNED = 16 * WARPS, STRIDE = stride_of(PADDED), SLICES = PADDED / SLICE;

enum Reach { EARLIER, AROUND, SOURCE };

struct Attention {
    const Segment* segments;
    const i64* lists;
    const float* queries;
    // In training. Otherwise `layer` says where they start in a page.
    const float *keys, *values;
    i64 layer, kv_heads, group, reach, distance;
    // Buckets × heads, and the bucket of each offset up to `furthest` either way.
    const float* biases;
    const i64* buckets;
    i64 furthest;
};

struct Range {
    int start, end;

    bool has(int at) const { return at >= start && at < end; }
};

// One segment's queries of one KV head.
struct Task {
    const Attention& all;
    int kv_head, slice, split, group, first_row, start, len, source_len, count;
    const i64* places;

    explicit Task(const Attention& all) : all(all), group(all.group) {
        const Segment& own = all.segments[blockIdx.y];
        int heads = all.kv_heads;
        kv_head = blockIdx.z % heads, slice = blockIdx.z / heads % SLICES * SLICE, split = blockIdx.z / heads / SLICES;
        first_row = own.first_row, start = own.start, len = own.len, source_len = own.source_len;
        count = len * group, places = all.lists + own.places;
    }

    int position(int query) const { return start + query / group; }
    int head(int query) const { return kv_head * group + query % group; }
    // Its number among the heads of all rows.
    i64 place(int query) const { return (first_row + query / group) * all.kv_heads * group + head(query); }
    i64 key_place(int key) const { return __ldg(places + key) * all.kv_heads + kv_head; }

    // Neither end ever falls from one query to the next.
    Range seen(int query) const {
        int at = position(query), distance = all.distance;
        if (query >= count) return {0, 0};
        if (all.reach == EARLIER) return {max(source_len, at + 1 - distance), at + 1};
        if (all.reach == AROUND) return {max(0, at - distance), min(start + len, at + distance + 1)};
        return {0, source_len};
    }

    Range seen_by(int first, int most) const { return {seen(first).start, seen(min(first + most, count) - 1).end}; }

    int bias_place(int query, int key) const {
        int furthest = all.furthest, offset = max(-furthest, min(key - position(query), furthest));
        return all.buckets[furthest + offset] * all.kv_heads * group + head(query);
    }

    float bias(int query, int key) const { return all.biases ? all.biases[bias_place(query, key)] : 0; }

    static void read_head(const float* heads, i64 place, int first, float* out) {
        if (DIM == PADDED) return load_8(F32, heads, place * DIM + first, out);
        UNROLL for (int i = 0; i < 8; i++) out[i] = first + i < DIM ? __ldg(heads + place * DIM + first + i) : 0;
    }

    void read_key(int side, int key, int first, float* out) const {
        if (STORAGE == UNPAGED) return read_head(side ? all.values : all.keys, key_place(key), first, out);
        Strip strip(STORAGE, PADDED, __ldg(places + key / PAGE_TOKENS) + all.layer, kv_head, side);
        int at = key % PAGE_TOKENS * PADDED + first;
        if (STORAGE != PAGED_Q8) return load_8(STORAGE == PAGED_F32 ? F32 : F16, strip.bytes, at, out);
        u64 levels = __ldg((const u64*)(strip.bytes + at));
        float scale = __ldg(strip.scales + key % PAGE_TOKENS);
        UNROLL for (int i = 0; i < 8; i++) out[i] = scale * (i8)(levels >> 8 * i);
    }

    template <int ROWS, class Read> static void fill(Number* tile, Read read) {
        constexpr int RUNS = PADDED / 8, ALL = ROWS * RUNS;
#pragma unroll 4
        for (int done = 0; done < ALL; done += THREADS) {
            int at = done + threadIdx.x;
            if (ALL % THREADS != 0 && at >= ALL) break;
            float values[8];
            read(at / RUNS, at % RUNS * 8, values);
            store_8(ELEMENT, tile, at / RUNS * STRIDE + at % RUNS * 8, values);
        }
    }

    // Rows past the end repeat the last, and are masked later.
    template <int ROWS> void fill_heads(Number* tile, const float* heads, int first) const {
        fill<ROWS>(tile, [&](int row, int at, float* out) { read_head(heads, place(min(first + row, count - 1)), at, out); });
    }

    template <int ROWS> void fill_keys(Number* tile, int side, int first, int end) const {
        fill<ROWS>(tile, [&](int row, int at, float* out) { read_key(side, min(first + row, end - 1), at, out); });
    }
};

// The block's shared memory: a staging tile for each warp, two streamed tiles, and then those that it owns.
inline int own_row() { return threadIdx.x / 32 * 16; }
inline Number* staging() { return (Number*)dynamic_shared() + own_row() * stride_of(STREAMED); }
inline Number* streamed(int which) { return (Number*)dynamic_shared() + OWNED * stride_of(STREAMED) + which * STREAMED * STRIDE; }
inline Number* owned(int which) { return streamed(2) + which * OWNED * STRIDE; }

// The products of the warp's rows of an owned tile with those of the streamed one of that number.
inline Tile<STREAMED> dots(int which) {
    Tile<STREAMED> sums;
    sums.add_product<PADDED, true>(owned(which) + own_row() * STRIDE, STRIDE, streamed(which), STRIDE);
    return sums;
}
