// Ops on single values and on rows.
#include "common.cuh"

enum Operation { ADD, MULTIPLY, SCALE, ACTIVATE, GATE, PASS_ACTIVATION };

// `b` repeats after `period` values. A thread loads four of each before it stores any, since `out` may be either.
KERNEL(256) combine(int operation, const float* a, const float* b, int period, int kind, float number, float* out, int count) {
    int first = blockIdx.x * 1024 + threadIdx.x;
    float x[4], y[4];
    UNROLL for (int i = 0; i < 4; i++) {
        int at = min(first + 256 * i, count - 1);
        x[i] = a[at], y[i] = b ? b[at < period ? at : at % period] : 0;
    }
    UNROLL for (int i = 0; i < 4; i++) {
        if (first + 256 * i >= count) break;
        out[first + 256 * i] = operation == ADD        ? x[i] + y[i]
                               : operation == MULTIPLY ? x[i] * y[i]
                               : operation == SCALE    ? x[i] * number
                               : operation == ACTIVATE ? activate(kind, number, x[i])
                               : operation == GATE     ? activate(kind, number, x[i]) * y[i]
                                                       : slope(kind, number, x[i]) * y[i];
    }
}

KERNEL(256) fill(u32 word, u32* out, int count) {
    if (thread_number() < count) out[thread_number()] = word;
}

struct Strided {
    float* values;
    i64 stride;
    // Which rows, if not all in order.
    const i64* rows;

    float* at(int row, int column) const { return values + (rows ? rows[row] : row) * stride + column; }
};

// Words are moved as they are, so they need not be floats.
KERNEL(256) move_rows(Strided from, Strided to, int width, int adds, int count) {
    int at = thread_number(), row = at / width, column = at % width;
    if (at >= count) return;
    if (adds) atomicAdd(to.at(row, column), *from.at(row, column));
    else *(u32*)to.at(row, column) = *(u32*)from.at(row, column);
}

// From the int8 form if there are no `values`. A thread takes eight, at once if they are aligned.
KERNEL(256) convert(int from, const void* values, Int8 int8, int to, void* out, int count) {
    int at = 8 * thread_number();
    float x[8];
    if (at >= count) return;
    if (!values) {
        u64 levels = __ldg((const u64*)(int8.levels + at));
        UNROLL for (int i = 0; i < 8; i++) x[i] = __ldg(int8.scales + at / 32) * (i8)(levels >> 8 * i);
    } else if (at + 8 <= count && (u64)values % 16 == 0) {
        load_8(from, values, at, x);
    } else {
        for (int i = at; i < min(at + 8, count); i++) store(to, out, i, load(from, values, i));
        return;
    }
    store_8(to, out, at, x);
}

KERNEL(256) quantize(const float* x, Int8 out, int count) {
    if (thread_number() < count) store_int8(out, thread_number(), x[thread_number()]);
}

// A block takes one group of `a`, plus `b` if there is a `sum` for that. Either form may be left out.
KERNEL(1024) normalize(const float* a, const float* b, float* sum, const float* gain, const float* bias, int group,
                       int is_centered, float epsilon, float* out, Int8 int8) {
    i64 start = (i64)blockIdx.x * group;
    auto x = [&](int at) { return __ldg(a + start + at) + (sum ? __ldg(b + start + at) : 0); };
    float mean = 0, squares = 0;
    if (is_centered) {
        for (int at = threadIdx.x; at < group; at += blockDim.x) mean += x(at);
        mean = across_block<Sum>(mean) / group;
    }
    for (int at = threadIdx.x; at < group; at += blockDim.x) squares += (x(at) - mean) * (x(at) - mean);
    float scale = 1 / sqrtf(across_block<Sum>(squares) / group + epsilon);
    for (int at = threadIdx.x; at < group; at += blockDim.x) {
        float result = (x(at) - mean) * scale * (gain ? __ldg(gain + at) : 1) + (bias ? __ldg(bias + at) : 0);
        if (sum) sum[start + at] = x(at);
        if (out) out[start + at] = result;
        if (int8.levels) store_int8(int8, start + at, result);
    }
}

// The rows of one adapter are scaled, and the others emptied.
KERNEL(256) keep_rows(const i64* adapters, int adapter, float scale, int width, float* x, int count) {
    int at = thread_number();
    if (at < count) x[at] = adapters[at / width] == adapter ? x[at] * scale : 0;
}

// A warp takes a row's scores.
KERNEL(256) route(const float* scores, int experts, int chosen, int renormalizes, const float* gains, float* out, int rows) {
    if (warp_number() >= rows) return;
    scores += (i64)warp_number() * experts, out += (i64)warp_number() * 2 * chosen;
    u64 last = 0;
    float top = 0, total = 0;
    for (int slot = 0; slot < chosen; slot++) {
        u64 best = 0;
        for (int at = lane(); at < experts; at += 32) {
            u64 key = rank_key(scores[at], at, experts);
            if (slot == 0 || key < last) best = Most()(best, key);
        }
        int expert = index_of(last = across_warp<Most>(best), experts);
        if (slot == 0) top = scores[expert];
        total += expf(scores[expert] - top);
        if (lane() == slot % 32) out[slot] = expert;
    }
    if (!renormalizes) {
        total = 0;
        for (int at = lane(); at < experts; at += 32) total += expf(scores[at] - top);
        total = across_warp<Sum>(total);
    }
    for (int slot = lane(); slot < chosen; slot += 32) {
        int expert = out[slot];
        out[chosen + slot] = expf(scores[expert] - top) / total * (gains ? gains[expert] : 1);
    }
}

KERNEL(256) sum_experts(const float* results, const float* routes, int chosen, int width, float* out, int count) {
    int at = thread_number();
    if (at >= count) return;
    i64 row = at / width;
    float sum = 0;
    for (int slot = 0; slot < chosen; slot++) {
        sum += results[(row * chosen + slot) * width + at % width] * routes[(2 * row + 1) * chosen + slot];
    }
    out[at] = sum;
}

// Without a weight for each row, the largest is taken. With a `gradient` of the result, `out` gets that of x.
KERNEL(256) pool(const Segment* segments, const float* x, const float* weights, int width, const float* gradient, float* out, int count) {
    int at = thread_number(), column = at % width;
    if (at >= count) return;
    i64 first = segments[at / width].first_row, end = first + segments[at / width].len, best = first;
    float sum = 0;
    for (i64 row = first; row < end; row++) {
        float own = x[row * width + column];
        if (weights) sum += own * weights[row];
        else if (own > x[best * width + column] || own != own) best = row;
    }
    if (!gradient) out[at] = weights ? sum : x[best * width + column];
    else for (i64 row = first; row < end; row++) out[row * width + column] = gradient[at] * (weights ? weights[row] : row == best);
}
