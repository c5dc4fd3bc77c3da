// What the shim's library and the kernels that it compiles know of each other.
#pragma once

namespace shim {

struct Triple {
    unsigned x, y, z;
};

// What a lane shows the rest of its warp.
struct Offer {
    unsigned long long words[3];
};

// The thread that is running now.
struct Machine {
    Triple thread, block, block_size, grid_size;
    void* shared;
    void (*wait_for_block)();
    // Returns when all 32 lanes have made their offer.
    const Offer* (*exchange)(const Offer&);
};

struct Kernel {
    unsigned most_threads, parameters, sizes[24];
    void (*call)(void** parameters);
    Machine** machine;
};

}  // namespace shim
