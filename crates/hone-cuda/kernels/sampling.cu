// Chooses and ranks tokens, a block to a row of logits, without sorting. Weights are summed as integers, so the order
// in which threads meet them changes nothing.
#include "common.cuh"

constexpr int THREADS = 512;

struct Nudge {
    u32 token;
    float bias, factor, penalty;
};

struct Ask {
    // Its nudges and its bits of allowed tokens are so many words into the same buffer. Zero is for none.
    i64 row, nudges, nudge_count, allowed;
    // Top-k for a draw, and the number of likeliest tokens for a query.
    i64 count, token;
    double uniform, inverse_temperature, top_p, min_p;
};

#define EACH(at, count) _Pragma("unroll 4") for (int at = threadIdx.x; at < (count); at += THREADS)

inline u64 mass(float weight) { return weight * 1099511627776.0f; }
inline float score_of(u64 key) { return __uint_as_float(key >> 63 ? u32(key >> 32) & 0x7fffffff : ~u32(key >> 32)); }

// The key of the first largest, or zero if any is not finite and that matters.
inline u64 best_key(const float* scores, int width, bool needs_finite) {
    u64 best = 0;
    EACH(at, width) {
        // Adding zero makes −0 equal to 0.
        float score = scores[at] + 0;
        best = Most()(best, needs_finite && !(fabsf(score) <= LARGEST_FLOAT) ? ~0ull : rank_key(score, at, width));
    }
    best = across_block<Most>(best);
    return best == ~0ull ? 0 : best;
}

inline void steer(const Ask* asks, float* scores, int width) {
    const Ask& ask = asks[blockIdx.x];
    __syncthreads();
    EACH(at, ask.nudge_count) {
        Nudge nudge = ((const Nudge*)((const u32*)asks + ask.nudges))[at];
        float biased = scores[nudge.token] + nudge.bias, scaled = biased > 0 ? biased / nudge.factor : biased * nudge.factor;
        scores[nudge.token] = fminf(fmaxf(scaled - nudge.penalty, -LARGEST_FLOAT), LARGEST_FLOAT);
    }
    __syncthreads();
    if (ask.allowed) EACH(at, width) if (!(((const u32*)asks)[ask.allowed + at / 32] >> at % 32 & 1)) scores[at] = NEVER;
    __syncthreads();
}

// Some tokens' keys, in any order.
struct Candidates {
    u64* keys;
    int count, width;

    u64 measure(u64 least, bool by_mass) const {
        u64 sum = 0;
        EACH(at, count) sum += keys[at] < least ? 0 : by_mass ? mass(score_of(keys[at])) : 1;
        return across_block<Sum>(sum);
    }

    // The key at which their number or mass, from the likeliest down, reaches `target`; zero if it never does.
    __noinline__ u64 boundary(u64 target, bool by_mass) const {
        u64 found = 0;
        for (int bit = 63; bit >= 0; bit--) {
            if ((bit >= 32 || width >> bit) && measure(found | 1ull << bit, by_mass) >= target) found |= 1ull << bit;
        }
        return found;
    }

    void gather(const float* scores, u64 least) {
        __shared__ int taken;
        __syncthreads();
        if (threadIdx.x == 0) taken = 0;
        __syncthreads();
        EACH(at, width) {
            u64 key = rank_key(scores[at], at, width);
            if (key >= least) keys[atomicAdd(&taken, 1)] = key;
        }
        __syncthreads();
        count = taken;
    }

    // Gives the least key of the `wanted` likeliest among those from `least`. As many of the threads' own best tokens
    // set a floor that most tokens are under.
    u64 gather_likeliest(const float* scores, int wanted, u64 least) {
        if (wanted <= THREADS && width > THREADS) {
            u64 best = 0;
            EACH(at, width) best = Most()(best, rank_key(scores[at], at, width));
            keys[threadIdx.x] = best, count = THREADS;
            least = Most()(least, boundary(wanted, false));
        }
        gather(scores, least);
        return boundary(wanted, false);
    }
};

inline u64 total_mass(const float* weights, int start, int end) {
    u64 sum = 0;
    EACH(at, end - start) sum += mass(weights[start + at]);
    return across_block<Sum>(sum);
}

inline u64 share_of(u64 total, double uniform) { return min(u64(uniform * total) + 1, total); }

// The token at which the running mass reaches `target`, in the vocabulary's order.
inline int pick_in_order(const float* weights, int width, u64 target) {
    int start = 0;
    for (int end = width; end - start > 1;) {
        int middle = (start + end) / 2;
        u64 first_half = total_mass(weights, start, middle);
        if (first_half >= target) end = middle;
        else start = middle, target -= first_half;
    }
    return start;
}

inline int choose(const Ask* asks, const float* logits, int width, float* scores, Candidates kept) {
    const Ask& ask = asks[blockIdx.x];
    u64 best = best_key(logits, width, true);
    if (!best) return -1;
    if (ask.nudge_count || ask.allowed) {
        EACH(at, width) scores[at] = __ldg(logits + at);
        steer(asks, scores, width);
        logits = scores, best = best_key(scores, width, false);
    }
    if (ask.count == 1) return index_of(best, width);
    bool is_counted = ask.count > 0 && ask.count < width, is_ranked = is_counted || ask.top_p < 1;
    float largest = score_of(best), sharpness = ask.inverse_temperature, floor = is_ranked ? 0 : ask.min_p;
    EACH(at, width) {
        float weight = expf((logits[at] - largest) * sharpness);
        scores[at] = weight < floor ? 0 : weight;
    }
    __syncthreads();
    u64 total = total_mass(scores, 0, width), last = 0;
    if (!is_ranked) return pick_in_order(scores, width, share_of(total, ask.uniform));
    if (is_counted) {
        last = kept.gather_likeliest(scores, ask.count, rank_key(1e-30f, 0, 1));
        total = kept.measure(last, true);
    } else {
        // Tokens below this floor together hold less than 1 − top_p, so none of them can be kept.
        kept.gather(scores, rank_key(fminf((1 - ask.top_p) * total / mass(1) / width, 1), 0, 1));
    }
    if (ask.top_p < 1) last = Most()(last, kept.boundary(max(u64(ask.top_p * total), 1ull), true));
    last = Most()(last, rank_key(fminf(ask.min_p, 1), 0, 1));
    return index_of(kept.boundary(share_of(kept.measure(last, true), ask.uniform), true), width);
}

// Gives −1 for a row that is not finite. `scores` and `keys` have a spare row for each block.
KERNEL(THREADS) draw(const Ask* asks, const float* logits, int width, float* scores, u64* keys, int* out) {
    i64 own = (i64)blockIdx.x * width;
    int token = choose(asks, logits + asks[blockIdx.x].row * width, width, scores + own, {keys + own, 0, width});
    if (threadIdx.x == 0) out[blockIdx.x] = token;
}

// A block's `stride` words are the token's rank, or zero for a row that is not finite; its log-probability; how many of
// the likeliest follow; and those with theirs, in any order.
KERNEL(THREADS) rank_tokens(const Ask* asks, const float* logits, int width, float* scores, u64* keys, u32* out, int stride) {
    const Ask& ask = asks[blockIdx.x];
    logits += ask.row * width, scores += (i64)blockIdx.x * width, out += (i64)blockIdx.x * stride;
    EACH(at, stride) out[at] = 0;
    u64 best = best_key(logits, width, true);
    if (!best) return;
    float largest = score_of(best);
    double total = 0;
    EACH(at, width) total += expf(__ldg(logits + at) - largest);
    float log_total = logf(across_block<Sum>(total));
    EACH(at, width) scores[at] = (__ldg(logits + at) - largest) - log_total;
    steer(asks, scores, width);
    float own = scores[ask.token];
    int likelier = 0;
    EACH(at, width) likelier += scores[at] > own;
    likelier = across_block<Sum>(likelier);
    if (threadIdx.x == 0) out[0] = 1 + likelier, out[1] = __float_as_uint(own);
    if (ask.count == 0) return;
    Candidates top = {keys + (i64)blockIdx.x * width, 0, width};
    u64 last = top.gather_likeliest(scores, ask.count, rank_key(-LARGEST_FLOAT, 0, 1));
    EACH(at, top.count) {
        if (top.keys[at] < last) continue;
        u32* pair = out + 3 + 2 * atomicAdd(out + 2, 1u);
        pair[0] = index_of(top.keys[at], width), pair[1] = __float_as_uint(score_of(top.keys[at]));
    }
}
