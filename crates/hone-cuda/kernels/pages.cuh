// A page has 32 positions of every layer. In a layer, each head has its keys and then its values, a position to a row.
// In 8 bits a scale for each position follows the rows.
#pragma once
#include "common.cuh"

constexpr int PAGE_TOKENS = 32;

enum Storage { PAGED_F32, PAGED_F16, PAGED_Q8, UNPAGED };

struct Strip {
    u8* bytes;
    float* scales;

    // `side` is 0 for keys and 1 for values. `layer` is where the layer starts in its page.
    Strip(int storage, int padded, i64 layer, int head, int side) {
        int rows = PAGE_TOKENS * padded * (4 >> storage);
        bytes = (u8*)layer + (2 * head + side) * (rows + (storage == PAGED_Q8 ? 4 * PAGE_TOKENS : 0));
        scales = (float*)(bytes + rows);
    }
};
