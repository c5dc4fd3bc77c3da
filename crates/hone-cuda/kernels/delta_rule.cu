// The gated delta rule, in both directions. A head's memory has a row for each dimension of its value, and the rows do
// not affect each other, so a warp takes one through all the tokens. The host defines SHARE, the part of it for each lane.
#include "common.cuh"

// The backward pass saves the memory after so many tokens, and computes it again for those between.
constexpr int STRIDE = 32;

struct Row {
    float at[SHARE] = {};

    float dot(const Row& other) const {
        float sum = 0;
        UNROLL for (int i = 0; i < SHARE; i++) sum += at[i] * other.at[i];
        return across_warp<Sum>(sum);
    }
    void scale(float factor) { UNROLL for (int i = 0; i < SHARE; i++) at[i] *= factor; }
    void add(const Row& other, float factor) { UNROLL for (int i = 0; i < SHARE; i++) at[i] += other.at[i] * factor; }
    void read(const float* values, int len) {
        UNROLL for (int i = 0; i < SHARE; i++) at[i] = 32 * i + lane() < len ? values[32 * i + lane()] : 0;
    }
    void write(float* values, int len) const {
        UNROLL for (int i = 0; i < SHARE; i++) if (32 * i + lane() < len) values[32 * i + lane()] = at[i];
    }
};

struct Rule {
    const Segment* segments;
    const i64* lists;
    const float *x, *fadings, *rates, *decay, *fading_bias;
    i64 key_heads, key_dim, value_heads, value_dim, state;

    int rows() const { return value_heads * value_dim; }
};

// What one token does to the warp's row.
struct Token {
    // The query and the key, each of unit length, with what it was divided by and where it starts in x.
    Row units[2];
    float lengths[2], value, fading, softened, kept, rate;
    i64 starts[2], value_place, head_place;
    int head;

    Token(const Rule& rule, i64 row, float epsilon) : head(warp_number() / int(rule.value_dim)) {
        i64 keys = rule.key_heads * rule.key_dim, first = row * (2 * keys + rule.rows());
        UNROLL for (int side = 0; side < 2; side++) {
            starts[side] = first + side * keys + head % int(rule.key_heads) * rule.key_dim;
            units[side].read(rule.x + starts[side], rule.key_dim);
            lengths[side] = sqrtf(units[side].dot(units[side]) + epsilon);
            units[side].scale(1 / lengths[side]);
        }
        value_place = first + 2 * keys + warp_number(), head_place = row * rule.value_heads + head;
        value = rule.x[value_place], rate = sigmoid(rule.rates[head_place]);
        fading = rule.fadings[head_place] + rule.fading_bias[head];
        softened = fading > 20 ? fading : log1pf(expf(fading)), kept = expf(rule.decay[head] * softened);
    }

    void advance(Row& memory) const {
        memory.scale(kept);
        memory.add(units[1], (value - memory.dot(units[1])) * rate);
    }
};

KERNEL(128) answer(Rule rule, float epsilon, float* out) {
    if (warp_number() >= rule.rows()) return;
    const Segment& own = rule.segments[blockIdx.y];
    const i64* saves = rule.lists + own.saves;
    i64 place = rule.state + warp_number() * rule.key_dim;
    Row memory;
    if (own.resumes) memory.read(own.resumes + place, rule.key_dim);
    for (int at = 0, save = 0; at < own.len; at++) {
        Token token(rule, own.first_row + at, epsilon);
        token.advance(memory);
        float result = memory.dot(token.units[0]) / sqrtf(rule.key_dim);
        if (lane() == 0) out[(own.first_row + at) * rule.rows() + warp_number()] = result;
        for (; save < own.save_count && saves[2 * save] == at + 1; save++) {
            memory.write((float*)saves[2 * save + 1] + place, rule.key_dim);
        }
    }
}

// All start as zeros, or are added to. The last two may be left out.
struct Slopes {
    float *x, *fadings, *rates, *decay, *fading_bias;
};

// For one sequence. `spare` has room for the memory before each run of tokens, and before each token of one run.
KERNEL(128) pass_answers(Rule rule, float epsilon, int first, int len, const float* gradient, float* spare, Slopes out) {
    if (warp_number() >= rule.rows()) return;
    int dim = rule.key_dim, runs = (len + STRIDE - 1) / STRIDE;
    auto saved = [&](i64 number) { return spare + (number * rule.rows() + warp_number()) * dim; };
    Row memory, of_memory;
    for (int at = 0; at < len; at++) {
        if (at % STRIDE == 0) memory.write(saved(at / STRIDE), dim);
        Token(rule, first + at, epsilon).advance(memory);
    }
    float of_decay = 0, of_bias = 0;
    for (int start = (runs - 1) * STRIDE; start >= 0; start -= STRIDE) {
        int end = min(start + STRIDE, len);
        memory.read(saved(start / STRIDE), dim);
        for (int at = start; at < end; at++) {
            memory.write(saved(runs + at - start), dim);
            Token(rule, first + at, epsilon).advance(memory);
        }
        for (int at = end - 1; at >= start; at--) {
            Token token(rule, first + at, epsilon);
            Row before, of_units[2];
            before.read(saved(runs + at - start), dim);
            float of_answer = gradient[(i64)(first + at) * rule.rows() + warp_number()] / sqrtf(dim);
            of_memory.add(token.units[0], of_answer), of_units[0].add(memory, of_answer);
            float error = token.value - token.kept * before.dot(token.units[1]), correction = of_memory.dot(token.units[1]);
            of_units[1].add(of_memory, error * token.rate), of_units[1].add(before, -token.kept * correction * token.rate);
            of_memory.add(token.units[1], -correction * token.rate);
            float of_exponent = of_memory.dot(before) * token.kept;
            float of_fading = of_exponent * rule.decay[token.head] * sigmoid(token.fading);
            of_memory.scale(token.kept), memory = before;
            of_decay += of_exponent * token.softened, of_bias += of_fading;
            UNROLL for (int side = 0; side < 2; side++) {
                of_units[side].add(token.units[side], -of_units[side].dot(token.units[side]));
                UNROLL for (int i = 0; i < SHARE; i++) {
                    int column = 32 * i + lane();
                    if (column < dim) atomicAdd(out.x + token.starts[side] + column, of_units[side].at[i] / token.lengths[side]);
                }
            }
            if (lane() != 0) continue;
            out.x[token.value_place] = correction * token.rate;
            atomicAdd(out.fadings + token.head_place, of_fading);
            atomicAdd(out.rates + token.head_place, correction * error * token.rate * (1 - token.rate));
        }
    }
    int head = warp_number() / int(rule.value_dim);
    if (lane() == 0 && out.decay) atomicAdd(out.decay + head, of_decay);
    if (lane() == 0 && out.fading_bias) atomicAdd(out.fading_bias + head, of_bias);
}
