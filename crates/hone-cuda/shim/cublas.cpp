// cuBLASLt's product as its manual defines it: D = α op(A) op(B) + β C, all column-major.
//
// Its header comes only with 400 MB of libraries, so its numbers are repeated here.
#include <library_types.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <vector>

#include "host.h"
#include "numbers.h"

using namespace shim;

namespace {

enum Status { SUCCESS = 0, NOT_SUPPORTED = 15 };
enum Setting { TRANSA = 3, TRANSB = 4, A_SCALE = 17, B_SCALE = 18 };
enum Wish { WORKSPACE = 1, ALIGNMENT_A = 5, ALIGNMENT_B, ALIGNMENT_C, ALIGNMENT_D };
constexpr int COMPUTE_32F = 68;

using Attributes = std::map<int, uint64_t>;

struct Layout {
    cudaDataType type;
    uint64_t rows, columns, stride;

    size_t element() const { return type == CUDA_R_32F ? 4 : type == CUDA_R_8F_E4M3 ? 1 : 2; }
    size_t bytes() const { return ((columns - 1) * stride + rows) * element(); }

    // A line along the depth of the product after another.
    std::vector<float> lines(const void* values, bool are_columns) const {
        std::vector<float> all(rows * columns);
        for (size_t at = 0; at < all.size(); at++) {
            size_t row = at % rows, column = at / rows, from = column * stride + row;
            all[are_columns ? at : row * columns + column] = type == CUDA_R_32F    ? ((const float*)values)[from]
                                                             : type == CUDA_R_16F  ? from_f16(((const uint16_t*)values)[from])
                                                             : type == CUDA_R_16BF ? from_bf16(((const uint16_t*)values)[from])
                                                                                   : from_e4m3(((const uint8_t*)values)[from]);
        }
        return all;
    }
};

// Its alignments are those that its matrices were promised to have.
struct Algorithm {
    uint64_t workspace, alignments[4], unused[3];
};

int set(Attributes* all, int which, const void* value, size_t bytes, bool is_wide) {
    require(bytes == (is_wide ? 8 : 4), "an attribute has another size");
    memcpy(&((*all)[which] = 0), value, bytes);
    return SUCCESS;
}

}  // namespace

extern "C" {

size_t cublasLtGetVersion() { return setting("CUBLAS", 130100); }
int cublasLtCreate(void** handle) { return *handle = new char, SUCCESS; }
int cublasLtDestroy(char* handle) { return delete handle, SUCCESS; }
int cublasLtMatmulPreferenceCreate(Attributes** wishes) { return *wishes = new Attributes, SUCCESS; }
int cublasLtMatmulPreferenceDestroy(Attributes* wishes) { return delete wishes, SUCCESS; }
int cublasLtMatmulDescDestroy(Attributes* settings) { return delete settings, SUCCESS; }
int cublasLtMatrixLayoutDestroy(Layout* layout) { return delete layout, SUCCESS; }

int cublasLtMatmulDescCreate(Attributes** settings, int sums, cudaDataType scale) {
    require(sums == COMPUTE_32F && scale == CUDA_R_32F, "the shim sums only in f32");
    return *settings = new Attributes, SUCCESS;
}

int cublasLtMatrixLayoutCreate(Layout** layout, cudaDataType type, uint64_t rows, uint64_t columns, int64_t stride) {
    require(rows > 0 && columns > 0 && uint64_t(stride) >= rows, "a layout is empty, or its columns overlap");
    return *layout = new Layout{type, rows, columns, uint64_t(stride)}, SUCCESS;
}

int cublasLtMatmulDescSetAttribute(Attributes* settings, int which, const void* value, size_t bytes) {
    return set(settings, which, value, bytes, which == A_SCALE || which == B_SCALE);
}

int cublasLtMatmulPreferenceSetAttribute(Attributes* wishes, int which, const void* value, size_t bytes) {
    return set(wishes, which, value, bytes, which == WORKSPACE);
}

// Halves that are badly aligned get no kernel here, so that hone's own is tested too.
int cublasLtMatmulAlgoGetHeuristic(void*, Attributes* settings, Layout* a, Layout* b, Layout* c, Layout*, Attributes* wishes,
                                   int, Algorithm* best, int* count) {
    require(a->type == b->type && c->type == CUDA_R_32F, "these types do not go together");
    *best = {(*wishes)[WORKSPACE], {}, {}}, *count = 0;
    for (int i = 0; i < 4; i++) {
        best->alignments[i] = wishes->count(ALIGNMENT_A + i) ? (*wishes)[ALIGNMENT_A + i] : 256;
        if (best->alignments[i] < (a->type == CUDA_R_8F_E4M3 ? 16 : 4)) return NOT_SUPPORTED;
    }
    if (a->type == CUDA_R_8F_E4M3 && (!(*settings)[TRANSA] || (*settings)[TRANSB])) return NOT_SUPPORTED;
    return *count = 1, SUCCESS;
}

int cublasLtMatmul(void*, Attributes* settings, const float* alpha, const void* a, Layout* of_a, const void* b, Layout* of_b,
                   const float* beta, const float* c, Layout* of_c, float* d, Layout* of_d, const Algorithm* algorithm,
                   void* workspace, size_t workspace_bytes, void* stream) {
    const void* starts[4] = {a, b, c, d};
    const Layout* layouts[4] = {of_a, of_b, of_c, of_d};
    for (int i = 0; i < 4; i++) {
        require(is_on_card(starts[i], layouts[i]->bytes()), "a matrix lies outside its memory");
        require(((uint64_t)starts[i] | layouts[i]->stride * layouts[i]->element()) % algorithm->alignments[i] == 0, "a matrix is misaligned");
    }
    require(workspace_bytes >= algorithm->workspace && is_on_card(workspace, workspace_bytes), "the workspace is too small");
    bool turns_a = (*settings)[TRANSA], turns_b = (*settings)[TRANSB];
    size_t m = of_d->rows, n = of_d->columns, depth = turns_a ? of_a->rows : of_a->columns;
    require((turns_a ? of_a->columns : of_a->rows) == m && (turns_b ? of_b->rows : of_b->columns) == n &&
                (turns_b ? of_b->columns : of_b->rows) == depth, "the shapes do not agree");
    note("product " + std::to_string(of_a->type));
    const float* scales[2] = {(const float*)(*settings)[A_SCALE], (const float*)(*settings)[B_SCALE]};
    enqueue(stream, [=, of_a = *of_a, of_b = *of_b, stride = of_d->stride, alpha = *alpha, beta = *beta] {
        std::vector<float> left = of_a.lines(a, turns_a), right = of_b.lines(b, !turns_b);
        float factor = alpha * (scales[0] ? *scales[0] : 1) * (scales[1] ? *scales[1] : 1);
        for (size_t at = 0; at < m * n; at++) {
            const float *row = &left[at % m * depth], *column = &right[at / m * depth];
            float sum = 0;
#pragma omp simd reduction(+ : sum)
            for (size_t k = 0; k < depth; k++) sum += row[k] * column[k];
            size_t to = at / m * stride + at % m;
            d[to] = factor * sum + (beta == 0 ? 0 : beta * c[to]);
        }
    });
    return SUCCESS;
}

}  // extern "C"
