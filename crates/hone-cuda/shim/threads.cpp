// Runs a grid. Each thread is a fiber, which runs until it needs its warp or its block.
//
// A warp goes as far as it can before the next one starts, and every other launch takes them in reverse. So a missing
// barrier gives a wrong result.
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstring>
#include <vector>

#include "host.h"

namespace shim {
namespace {

enum State { DONE, AT_WARP, AT_BLOCK };

constexpr size_t STACK_BYTES = 128 << 10, PAGE = 1 << 16;

struct Fiber {
    jmp_buf place;
    State state;
    // A lane may make its next offer while others still read the last.
    unsigned offers;
};

Fiber fibers[1024];
Offer offers[2][1024];
jmp_buf scheduler;
Machine now;
const Kernel* running;
void** arguments;
std::string running_name;

void pause_as(State state) {
    Fiber& own = fibers[now.thread.x];
    own.state = state;
    if (!_setjmp(own.place)) _longjmp(scheduler, 1);
}

void resume(unsigned thread) {
    now.thread = {thread, 0, 0};
    if (!_setjmp(scheduler)) _longjmp(fibers[thread].place, 1);
}

void fiber_main() {
    for (;;) pause_as(DONE), running->call(arguments);
}

const Offer* exchange(const Offer& offer) {
    unsigned thread = now.thread.x;
    Offer* all = offers[fibers[thread].offers++ % 2];
    all[thread] = offer;
    pause_as(AT_WARP);
    return all + thread / 32 * 32;
}

void make_fiber(unsigned thread) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {};
    context.uc_stack.ss_sp = new char[STACK_BYTES], context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, fiber_main, 0);
    now.thread = {thread, 0, 0};
    if (!_setjmp(scheduler)) setcontext(&context);
}

State run_warp(unsigned first) {
    for (;;) {
        for (unsigned lane = 0; lane < 32; lane++) resume(first + lane);
        State state = fibers[first].state;
        for (unsigned lane = 1; lane < 32; lane++) {
            if (fibers[first + lane].state != state) refuse("the lanes of a warp wait at different places in " + running_name);
        }
        if (state != AT_WARP) return state;
    }
}

void run_block(unsigned warps, bool is_reversed) {
    for (State state = AT_BLOCK; state != DONE;) {
        for (unsigned at = 0; at < warps; at++) {
            State own = run_warp(32 * (is_reversed ? warps - 1 - at : at));
            if (at > 0 && own != state) refuse("not all warps reach a barrier in " + running_name);
            state = own;
        }
    }
}

void report_crash(int) { refuse("a stray or misaligned access in " + running_name); }

}  // namespace

char* map_guarded(size_t bytes) {
    size_t used = (bytes + 15) / 16 * 16, mapped = (used + PAGE - 1) / PAGE * PAGE;
    char* start = (char*)mmap(nullptr, mapped + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(start != MAP_FAILED && !mprotect(start + PAGE, mapped, PROT_READ | PROT_WRITE), "the host has no memory");
    return (char*)memset(start + PAGE + mapped - used, 0xff, used);
}

void unmap_guarded(char* start, size_t bytes) {
    size_t used = (bytes + 15) / 16 * 16, mapped = (used + PAGE - 1) / PAGE * PAGE;
    munmap(start + used - mapped - PAGE, mapped + 2 * PAGE);
}

void run_grid(const Kernel& kernel, const std::string& name, Triple grid, unsigned threads, size_t shared, void** parameters) {
    static unsigned made, launches;
    static const bool is_watching = [] {
        struct sigaction action = {};
        action.sa_handler = report_crash;
        for (int number : {SIGSEGV, SIGILL, SIGTRAP, SIGFPE}) sigaction(number, &action, nullptr);
        return true;
    }();
    require(is_watching && threads % 32 == 0, "the shim runs only whole warps");
    while (made < threads) make_fiber(made++);
    char* memory = shared ? map_guarded(shared) : nullptr;
    now = {{}, {}, {threads, 1, 1}, grid, memory, [] { pause_as(AT_BLOCK); }, exchange};
    running = &kernel, running_name = name, arguments = parameters, *kernel.machine = &now, launches++;
    for (now.block.z = 0; now.block.z < grid.z; now.block.z++) {
        for (now.block.y = 0; now.block.y < grid.y; now.block.y++) {
            for (now.block.x = 0; now.block.x < grid.x; now.block.x++) {
                if (memory) memset(memory, 0xff, shared);
                run_block(threads / 32, launches % 2);
            }
        }
    }
    if (memory) unmap_guarded(memory, shared);
    running_name = "no kernel";
}

}  // namespace shim
