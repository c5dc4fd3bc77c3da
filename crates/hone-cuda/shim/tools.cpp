// NVML's functions, and the hook by which Nsight listens to NVTX.
#include <cstdio>
#include <cstring>

#include "host.h"

using namespace shim;

namespace {

template <class T, class Value> int give(T* out, Value value) {
    *out = value;
    return 0;
}

struct Memory {
    unsigned version;
    unsigned long long total, reserved, free, used;
};

// As in nvtxTypes.h.
struct Callbacks {
    size_t size;
    int (*functions_of)(int module, void (****table)(), unsigned* count);
};
constexpr int CALLBACKS = 1, CORE = 1, RANGE_PUSH = 9, RANGE_POP = 11;

}  // namespace

extern "C" {

int nvmlInit_v2() { return 0; }
int nvmlSystemGetDriverVersion(char* text, unsigned len) { return snprintf(text, len, "580.65.06"), 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { return give(count, 2); }
int nvmlDeviceGetUtilizationRates(void*, unsigned* rates) { return rates[1] = 20, give(rates, 87); }
int nvmlDeviceGetPowerUsage(void*, unsigned* milliwatts) { return give(milliwatts, 312500); }
int nvmlDeviceGetEnforcedPowerLimit(void*, unsigned* milliwatts) { return give(milliwatts, 700000); }
int nvmlDeviceGetTemperature(void*, int, unsigned* celsius) { return give(celsius, 61); }
int nvmlDeviceGetCurrentClocksThrottleReasons(void*, unsigned long long* bits) { return give(bits, setting("THROTTLING", 1)); }
int nvmlDeviceGetEccMode(void*, int* now, int* next) { return give(now, *next = setting("ECC", 1)); }

int nvmlDeviceGetHandleByUUID(const char* uuid, const void** device) {
    return strcmp(uuid, "GPU-00112233-4455-6677-8899-aabbccddeeff") ? 6 : give(device, "card");
}

int nvmlDeviceGetMemoryInfo_v2(void*, Memory* memory) {
    memory->total = setting("MEGABYTES", 2000) * 1000000, memory->used = bytes_in_use();
    return give(&memory->free, memory->total - memory->used);
}

int nvmlDeviceGetTotalEccErrors(void*, int is_uncorrected, int, unsigned long long* count) {
    return give(count, is_uncorrected ? setting("ECC_ERRORS", 0) : 3);
}

int InitializeInjectionNvtx2(const void* (*table_of)(unsigned)) {
    void (***table)();
    unsigned count;
    ((const Callbacks*)table_of(CALLBACKS))->functions_of(CORE, &table, &count);
    *table[RANGE_PUSH] = (void (*)()) + [](const char* name) { return note("enter " + std::string(name)), 0; };
    *table[RANGE_POP] = (void (*)()) + [] { return note("leave"), 0; };
    return 1;
}

}  // extern "C"
