// What the parts of the shim's library share.
#pragma once
#include <functional>
#include <string>

#include "shim.h"

namespace shim {

// For a use that NVIDIA's documentation forbids or leaves undefined.
[[noreturn]] void refuse(const std::string& why);
inline void require(bool holds, const char* why) {
    if (!holds) refuse(why);
}

// The number in the variable SHIM_`name`.
long setting(const char* name, long otherwise);
// Adds a line to the file that SHIM_LOG names.
void note(const std::string& line);

// Memory that ends at a page which cannot be touched, and is full of NaN.
char* map_guarded(size_t bytes);
void unmap_guarded(char* start, size_t bytes);

// Whether these bytes lie within one allocation of the card.
bool is_on_card(const void* start, size_t bytes);
size_t bytes_in_use();
// Runs it now, or adds it to the graph that the stream is capturing.
void enqueue(void* stream, std::function<void()> work);

void run_grid(const Kernel& kernel, const std::string& name, Triple grid, unsigned threads, size_t shared, void** parameters);

}  // namespace shim
