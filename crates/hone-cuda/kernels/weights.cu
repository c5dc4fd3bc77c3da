// What reads weights as they are stored: products with a few tokens, and decoding.
#include "formats.cuh"

constexpr int WARPS = 4;

// A matrix, with where its products go.
struct Part {
    Matrix matrix;
    const float* bias;
    float* out;
};

struct Input {
    const float* floats;
    Int8 int8;
    i64 tokens;
    // With routes, a token is one of a row's `chosen` experts, and `readers` of those share an input.
    const float* routes;
    i64 chosen, readers;
};

// A lane's share of the products of two rows with the inputs that start at `starts`.
template <int TOKENS> struct Sums {
    float of[TOKENS][2] = {};

    void add_int8(const Matrix (&both)[2], const i64 (&rows)[2], Int8 x, const int (&starts)[TOKENS]) {
        int groups = both[0].columns / 32;
        // Reading memory at its full speed takes several loads in flight for each thread.
#pragma unroll(TOKENS == 1 ? 4 : 1)
        for (int g = lane(); g < groups; g += 32) {
            Group weights[2] = {decode_group(both[0], rows[0] * groups + g), decode_group(both[1], rows[1] * groups + g)};
            UNROLL for (int token = 0; token < TOKENS; token++) {
                Words<8> levels((const u8*)x.levels + starts[token] + 32 * g);
                float scale = __ldg(x.scales + starts[token] / 32 + g);
                of[token][0] += scale * dot(weights[0], levels), of[token][1] += scale * dot(weights[1], levels);
            }
        }
    }

    static float dot(const Group& weights, const Words<8>& x) {
        constexpr int PARTS = OWN == Q6_K || OWN == Q2_K || OWN == Q3_K ? 2 : 1;
        float sum = 0;
        UNROLL for (int part = 0; part < PARTS; part++) {
            int products = 0, total = 0;
            UNROLL for (int i = 4 * part; i < 4 * part + 8 / PARTS; i++) {
                products = __dp4a((int)weights.levels[i], (int)x.at[i], products);
                if (HAS_FLOORS) total = __dp4a((int)ONES, (int)x.at[i], total);
            }
            sum += weights.steps[part] * products;
            if (HAS_FLOORS) sum += weights.floors[part] * total;
        }
        return sum;
    }

    void add_floats(const Matrix (&both)[2], const i64 (&rows)[2], const float* x, const int (&starts)[TOKENS]) {
        constexpr int LEN = IS_FLOAT ? 8 : 32;
        int columns = both[0].columns;
        if (IS_FLOAT && columns % LEN != 0) {
            for (int at = lane(); at < columns; at += 32) {
                UNROLL for (int i = 0; i < 2 * TOKENS; i++) {
                    of[i / 2][i % 2] += load(OWN, both[i % 2].bodies, rows[i % 2] * columns + at) * x[starts[i / 2] + at];
                }
            }
            return;
        }
#pragma unroll(TOKENS == 1 && IS_FLOAT ? 4 : 1)
        for (int at = LEN * lane(); at < columns; at += 32 * LEN) {
            UNROLL for (int row = 0; row < 2; row++) {
                Group group = IS_FLOAT ? Group() : decode_group(both[row], (rows[row] * columns + at) / 32);
                UNROLL for (int first = 0; first < LEN; first += 8) {
                    float weights[8], values[8];
                    if (IS_FLOAT) load_8(OWN, both[row].bodies, rows[row] * columns + at, weights);
                    else UNROLL for (int i = 0; i < 8; i++) weights[i] = group.value(first + i);
                    UNROLL for (int token = 0; token < TOKENS; token++) {
                        load_8(F32, x, starts[token] + at + first, values);
                        UNROLL for (int i = 0; i < 8; i++) of[token][row] += weights[i] * values[i];
                    }
                }
            }
        }
    }
};

// A warp takes two rows of one of the parts. With a `gate`, it takes one row of each of the first two.
template <int TOKENS> inline void multiply(Part a, Part b, Part c, Input x, int gate, float limit, int adds) {
    // Blocks that read the same weights run together, so that all but one find them in cache.
    int tiles = (int(x.tokens) + TOKENS - 1) / TOKENS, first = blockIdx.x % tiles * TOKENS;
    int row = blockIdx.x / tiles * WARPS + threadIdx.x / 32;
    bool is_gated = gate >= 0;
    if (!is_gated) {
        UNROLL for (int passed = 0; passed < 2; passed++) {
            int pairs = (a.matrix.rows + 1) / 2;
            if (row >= pairs) row -= pairs, a = passed ? c : b;
            else break;
        }
        row *= 2, b = a;
    }
    int count = a.matrix.rows, chosen = x.chosen;
    if (row >= count) return;
    i64 skipped = x.routes ? (i64)x.routes[first / chosen * 2 * chosen + first % chosen] * count : 0;
    const i64 rows[2] = {skipped + row, skipped + (is_gated ? row : min(row + 1, count - 1))};
    const Matrix both[2] = {a.matrix, b.matrix};
    int starts[TOKENS];
    UNROLL for (int token = 0; token < TOKENS; token++) {
        starts[token] = min(first + token, int(x.tokens) - 1) / int(x.readers) * int(a.matrix.columns);
    }
    Sums<TOKENS> sums;
    if (TAKES_INT8) sums.add_int8(both, rows, x.int8, starts);
    else sums.add_floats(both, rows, x.floats, starts);
    float own[2] = {};
    UNROLL for (int i = 0; i < 2 * TOKENS; i++) {
        float sum = across_warp<Sum>(sums.of[i / 2][i % 2]);
        if (lane() / 2 == i / 2) own[i % 2] = sum;
    }
    int token = first + lane() / 2, at = row + lane() % 2;
    if (lane() >= 2 * TOKENS || token >= x.tokens || at >= (is_gated ? row + 1 : count)) return;
    float result = is_gated ? activate(gate, limit, own[0]) * own[1] : lane() % 2 ? own[1] : own[0];
    float* out = a.out + (i64)token * count + at;
    *out = result + (a.bias ? a.bias[at] : 0) + (adds ? *out : 0);
}

KERNEL(32 * WARPS) multiply_1(Part a, Part b, Part c, Input x, int gate, float limit, int adds) {
    multiply<1>(a, b, c, x, gate, limit, adds);
}
KERNEL(32 * WARPS) multiply_4(Part a, Part b, Part c, Input x, int gate, float limit, int adds) {
    multiply<4>(a, b, c, x, gate, limit, adds);
}
KERNEL(32 * WARPS) multiply_8(Part a, Part b, Part c, Input x, int gate, float limit, int adds) {
    multiply<8>(a, b, c, x, gate, limit, adds);
}

// The first rows, or those that `entries` names. A thread takes a group, or one float.
KERNEL(256) decode(Matrix matrix, const i64* entries, int element, void* out, int count) {
    int at = thread_number(), in_row = IS_FLOAT ? matrix.columns : matrix.columns / 32;
    if (at >= count) return;
    i64 from = (entries ? entries[at / in_row] : at / in_row) * in_row + at % in_row;
    if (IS_FLOAT) return store(element, out, at, load(OWN, matrix.bodies, from));
    Group group = decode_group(matrix, from);
    UNROLL for (int start = 0; start < 32; start += 8) {
        float values[8];
        UNROLL for (int i = 0; i < 8; i++) values[i] = group.value(start + i);
        store_8(element, out, 32ll * at + start, values);
    }
}
