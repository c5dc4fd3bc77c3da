// Each channel's weighted sum over the last few tokens, in both directions. The state is the last inputs, oldest first.
#include "common.cuh"

struct Convolution {
    const Segment* segments;
    const i64 *lists, *owners;
    const float *x, *kernel;
    // `state` is where this op's starts in a slot.
    i64 width, taps, state;

    // Row `at` of a segment with its state before it.
    float input(const Segment& own, int at, int channel) const {
        if (at >= taps - 1) return x[(own.first_row + at - (taps - 1)) * width + channel];
        return own.resumes ? own.resumes[state + at * width + channel] : 0;
    }
};

KERNEL(256) convolve(Convolution all, float* out, int count) {
    int at = thread_number(), row = at / int(all.width), channel = at % int(all.width);
    if (at >= count) return;
    const Segment& own = all.segments[all.owners[row]];
    float sum = 0;
    for (int tap = 0; tap < all.taps; tap++) {
        sum += all.input(own, row - own.first_row + tap, channel) * all.kernel[channel * all.taps + tap];
    }
    out[at] = sum;
}

// Only the last slot can be the one that is read, and each of its rows is read before it is written.
KERNEL(256) save_inputs(Convolution all, int count) {
    int at = thread_number(), channel = at % int(all.width);
    if (at >= count) return;
    const Segment& own = all.segments[at / all.width];
    for (int save = 0; save < own.save_count; save++) {
        const i64* pair = all.lists + own.saves + 2 * save;
        for (int row = 0; row < all.taps - 1; row++) {
            ((float*)pair[1])[all.state + row * all.width + channel] = all.input(own, pair[0] + row, channel);
        }
    }
}

KERNEL(256) pass_convolution(Convolution all, const float* gradient, float* out, float* kernel_sums, int count) {
    int at = thread_number(), row = at / int(all.width), channel = at % int(all.width);
    if (at >= count) return;
    const Segment& own = all.segments[all.owners[row]];
    float sum = 0;
    for (int later = 0; later < all.taps && row + later < own.first_row + own.len; later++) {
        i64 tap = (channel + 1) * all.taps - 1 - later;
        float slope = gradient[at + later * all.width];
        sum += slope * all.kernel[tap];
        if (kernel_sums) atomicAdd(kernel_sums + tap, slope * all.x[at]);
    }
    out[at] = sum;
}
