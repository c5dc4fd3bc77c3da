// NVRTC's functions, with the host's compiler behind them. SHIM_SOURCES, given when this is built, is this folder.
#include <nvrtc.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>

#include "host.h"

struct _nvrtcProgram {
    std::string name, source, log, image;
    std::map<std::string, std::string> headers;
};

namespace {

constexpr int TARGETS[] = {75, 80, 86, 89, 90};

std::string contents(const std::string& path) { return (std::stringstream() << std::ifstream(path).rdbuf()).str(); }

// A kernel starts a line with `KERNEL(threads) name(`.
std::string exports(const std::string& source) {
    std::string all;
    for (size_t at = 0; (at = source.find("\nKERNEL(", at)) != source.npos;) {
        size_t close = source.find(") ", at += 8), open = source.find('(', close);
        all += "EXPORT(" + source.substr(at, close - at) + "," + source.substr(close + 1, open - close - 1) + ")\n";
    }
    return all;
}

template <class T, class Value> nvrtcResult give(T* out, Value value) {
    *out = value;
    return NVRTC_SUCCESS;
}

}  // namespace

const char* nvrtcGetErrorString(nvrtcResult) { return "NVRTC_ERROR_COMPILATION"; }
nvrtcResult nvrtcVersion(int* major, int* minor) { return *major = shim::setting("NVRTC", 13), give(minor, 0); }
nvrtcResult nvrtcGetNumSupportedArchs(int* count) { return give(count, std::size(TARGETS)); }
nvrtcResult nvrtcGetSupportedArchs(int* all) { return memcpy(all, TARGETS, sizeof TARGETS), NVRTC_SUCCESS; }

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* name, int count,
                               const char* const* headers, const char* const* names) {
    *program = new _nvrtcProgram{name, source, {}, {}, {}};
    for (int i = 0; i < count; i++) (*program)->headers[names[i]] = headers[i];
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
    shim::note("compile " + program->name);
    std::string folder = std::filesystem::temp_directory_path() / "hone-shim-XXXXXX";
    shim::require(mkdtemp(folder.data()), "there is no temporary folder");
    // The shim's own ptx.cuh is then the one that is found.
    program->headers.erase("ptx.cuh");
    for (auto& [name, text] : program->headers) std::ofstream(folder + "/" + name) << text;
    std::ofstream(folder + "/kernels.cpp") << program->source << exports(program->source);
    std::string command = "cd '" + folder + "' && c++ -std=c++17 -O1 -shared -fPIC -fvisibility=hidden -fno-strict-aliasing "
                          "-fsanitize=alignment,bounds -fsanitize-undefined-trap-on-error -w "
                          "-I'" SHIM_SOURCES "' -include device.h kernels.cpp -o kernels.so -lm 2> log";
    for (int i = 0; i < count; i++) command += strncmp(options[i], "-D", 2) ? "" : " " + std::string(options[i]);
    int status = system(command.c_str());
    program->log = contents(folder + "/log"), program->image = contents(folder + "/kernels.so");
    std::filesystem::remove_all(folder);
    return status ? NVRTC_ERROR_COMPILATION : NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t* len) { return give(len, program->log.size() + 1); }
nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* out) { return strcpy(out, program->log.c_str()), NVRTC_SUCCESS; }
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* len) { return give(len, program->image.size()); }
nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* out) { return program->image.copy(out, -1), NVRTC_SUCCESS; }
nvrtcResult nvrtcGetPTXSize(nvrtcProgram program, size_t* len) { return nvrtcGetCUBINSize(program, len); }
nvrtcResult nvrtcGetPTX(nvrtcProgram program, char* out) { return nvrtcGetCUBIN(program, out); }
nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) { return delete *program, give(program, nullptr); }
