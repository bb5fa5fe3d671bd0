// The calls that primus-rt makes to the CUDA driver, NVRTC and cuBLASLt, carried out at once on the CPU.
// "Compiling" runs g++ with EMULATED_HEADER in place of the kernels' own `nvidia_instructions.cuh`. AMD's header stays,
// and gets its built-ins from `emulated_waves.cuh`.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <regex>
#include <string>

namespace {

using Clock = std::chrono::steady_clock;
using Kernel = void(unsigned blocks, unsigned threads, unsigned shared_bytes, void** arguments);

constexpr size_t MEMORY_BYTES = size_t(8) << 30;
constexpr int OUT_OF_MEMORY = 2, NOT_FOUND = 500, COMPILATION_FAILED = 6, BF16 = 14, E4M3 = 28, E5M2 = 29;

struct Unit {
    std::map<std::string, std::string> files;
    std::string log, binary;
};
struct Layout {
    int type;
    uint64_t rows, cols;
    int64_t stride;
    int count = 1;
    int64_t batch_stride = 0;
};
struct Operation {
    int transpose[2];
    const void* scales[2];
    int by_blocks[2];
};

std::string read(const std::string& path) {
    std::ifstream file(path, std::ios::binary);
    return {std::istreambuf_iterator<char>(file), {}};
}

float from_fp8(uint8_t byte, int fraction_bits, int bias) {
    const int exponent = (byte & 0x7f) >> fraction_bits, fraction = byte % (1 << fraction_bits);
    const float size =
        ldexpf(fraction + (exponent ? 1 << fraction_bits : 0), (exponent ? exponent : 1) - bias - fraction_bits);
    return (byte & 0x7f) == 0x7f ? NAN : byte & 0x80 ? -size : size;
}

float get(const void* matrix, const Layout& layout, size_t row, size_t col) {
    const size_t at = row + col * layout.stride;
    if (layout.type == E4M3) return from_fp8(static_cast<const uint8_t*>(matrix)[at], 3, 7);
    if (layout.type == E5M2) return from_fp8(static_cast<const uint8_t*>(matrix)[at], 2, 15);
    if (layout.type != BF16) return static_cast<const float*>(matrix)[at];
    return __builtin_bit_cast(float, uint32_t(static_cast<const uint16_t*>(matrix)[at]) << 16);
}

// For element k of line `outer` of a factor. Block scales lie in tiles of 128 x 4.
float scale(const Operation& operation, int factor, size_t outer, size_t k, size_t depth) {
    const void* scales = operation.scales[factor];
    if (!operation.by_blocks[factor]) return scales ? *static_cast<const float*>(scales) : 1;
    const size_t inner = k / 32, per_row = (depth + 127) / 128 * 4,
                 tile = (inner / 4 * 4 + outer / 128 * per_row) * 128;
    return ldexpf(1,
                  static_cast<const uint8_t*>(scales)[tile + outer % 32 * 16 + outer % 128 / 32 * 4 + inner % 4] - 127);
}

void put(void* matrix, const Layout& layout, size_t row, size_t col, float value) {
    const size_t at = row + col * layout.stride;
    const uint32_t bits = __builtin_bit_cast(uint32_t, value);
    if (layout.type != BF16) static_cast<float*>(matrix)[at] = value;
    else static_cast<uint16_t*>(matrix)[at] = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// One matrix of a batch, which is always in bf16.
void* in_batch(const void* first, const Layout* layout, int index) {
    return const_cast<uint16_t*>(static_cast<const uint16_t*>(first)) + index * layout->batch_stride;
}

}  // namespace

#define SUCCEED(name) \
    int name() { return 0; }

extern "C" {

SUCCEED(cuInit)
SUCCEED(cuDeviceGet)
SUCCEED(cuDevicePrimaryCtxRetain)
SUCCEED(cuDevicePrimaryCtxRelease_v2)
SUCCEED(cuCtxSetCurrent)
SUCCEED(cuDeviceGetUuid_v2)
SUCCEED(cuModuleUnload)
SUCCEED(cuFuncSetAttribute)
SUCCEED(cuStreamCreate)
SUCCEED(cuStreamDestroy_v2)
SUCCEED(cuStreamSynchronize)
SUCCEED(cuStreamWaitEvent)
SUCCEED(cuEventQuery)

int cuDriverGetVersion(int* version) { return *version = 0; }
int cuDeviceGetCount(int* count) { return *count = 1, 0; }
int cuDeviceGetName(char* name, int size) { return strncpy(name, "emulated GPU", size), 0; }
int cuDeviceTotalMem_v2(size_t* bytes) { return *bytes = MEMORY_BYTES, 0; }

int cuDeviceGetAttribute(int* value, int attribute) {
    // Multiprocessors (few, so that loops over the grid wrap), compute capability, and shared memory as on an H100.
    return *value = std::map<int, int>{{16, 2}, {75, 9}, {76, 0}, {97, 227 << 10}}.at(attribute), 0;
}

int cuMemAlloc_v2(void** address, size_t bytes) {
    if (bytes > MEMORY_BYTES || posix_memalign(address, 256, bytes)) return OUT_OF_MEMORY;
    return memset(*address, 0xff, bytes), 0;
}
int cuMemFree_v2(void* address) { return free(address), 0; }
int cuMemHostRegister_v2(void*, size_t) { return 0; }
int cuMemHostUnregister(void*) { return 0; }
int cuMemsetD8Async(void* to, unsigned char value, size_t bytes) { return memset(to, value, bytes), 0; }
int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes) { return memcpy(to, from, bytes), 0; }
int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes) { return memcpy(to, from, bytes), 0; }

int cuEventCreate(Clock::time_point** event) { return *event = new Clock::time_point, 0; }
int cuEventDestroy_v2(Clock::time_point* event) { return delete event, 0; }
int cuEventRecord(Clock::time_point* event) { return *event = Clock::now(), 0; }
int cuEventElapsedTime(float* ms, Clock::time_point* start, Clock::time_point* end) {
    return *ms = std::chrono::duration<float, std::milli>(*end - *start).count(), 0;
}

// A binary is a shared library, after its length.
int cuModuleLoadData(void** module, const size_t* binary) {
    const int file = memfd_create("kernels", 0);
    if (write(file, binary + 1, *binary) < 0) return NOT_FOUND;
    return (*module = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW)) ? 0 : NOT_FOUND;
}
int cuModuleGetFunction(void** kernel, void* module, const char* name) {
    return (*kernel = dlsym(module, (std::string("launch_") + name).c_str())) ? 0 : NOT_FOUND;
}
int cuLaunchKernel(Kernel* kernel, unsigned blocks, int, int, unsigned threads, int, int, unsigned shared_bytes, void*,
                   void** arguments) {
    return kernel(blocks, threads, shared_bytes, arguments), 0;
}

int nvrtcVersion(int* major, int* minor) { return *major = *minor = 0; }
int nvrtcDestroyProgram(Unit** unit) { return delete *unit, 0; }
int nvrtcGetProgramLogSize(Unit* unit, size_t* size) { return *size = unit->log.size(), 0; }
int nvrtcGetProgramLog(Unit* unit, char* log) { return unit->log.copy(log, unit->log.size()), 0; }
int nvrtcGetCUBINSize(Unit* unit, size_t* size) { return *size = sizeof(size_t) + unit->binary.size(), 0; }
int nvrtcGetCUBIN(Unit* unit, size_t* binary) {
    return *binary = unit->binary.copy(reinterpret_cast<char*>(binary + 1), unit->binary.size()), 0;
}

int nvrtcCreateProgram(Unit** unit, const char* source, const char*, int count, const char** texts,
                       const char** names) {
    auto& files = (*unit = new Unit)->files;
    for (int i = 0; i < count; i++) files[names[i]] = texts[i];
    // `builtins.cuh` declares the dynamic shared memory.
    files["amd_instructions.cuh"] =
        std::regex_replace(files["amd_instructions.cuh"], std::regex("extern __shared__.*"), "");
    files["nvidia_instructions.cuh"] = "#include \"" EMULATED_HEADER "\"\n";
    const std::string text = files["main.cpp"] = source;
    const std::regex kernel(R"(KERNEL\(.*?\)\s+(\w+)\()");
    for (auto match = std::sregex_iterator(text.begin(), text.end(), kernel); match != std::sregex_iterator();
         ++match) {
        files["main.cpp"] +=
            match->format("extern \"C\" [[gnu::visibility(\"default\")]] void launch_$1(unsigned b, unsigned t, "
                          "unsigned s, void** a) { emulator::launch($1, b, t, s, a); }\n");
    }
    return 0;
}

int nvrtcCompileProgram(Unit* unit, int count, const char** options) {
    std::string folder = std::filesystem::temp_directory_path() / "kernels-XXXXXX";
    if (!mkdtemp(folder.data())) return COMPILATION_FAILED;
    for (const auto& [name, text] : unit->files) std::ofstream(folder + "/" + name) << text;
    std::string command =
        "cd '" + folder +
        "' && g++ -std=c++17 -O1 -w -shared -fPIC -fvisibility=hidden -fno-gnu-unique "
        "-fno-strict-aliasing -fsanitize=alignment -fsanitize-undefined-trap-on-error main.cpp -o out 2>log";
    const std::string here = std::filesystem::path(EMULATED_HEADER).parent_path();
    command += " -include '" + here + "/builtins.cuh' -I '" + here + "/../../kernels/src/device/gpu/include'";
    for (int i = 0; i < count; i++)
        if (!strncmp(options[i], "-D", 2)) command += std::string(" ") + options[i];
    const int status = system(command.c_str());
    unit->log = read(folder + "/log"), unit->binary = read(folder + "/out");
    std::filesystem::remove_all(folder);
    return status ? COMPILATION_FAILED : 0;
}

SUCCEED(cublasLtGetVersion)
SUCCEED(cublasLtCreate)
SUCCEED(cublasLtDestroy)
SUCCEED(cublasLtMatmulPreferenceCreate)
SUCCEED(cublasLtMatmulPreferenceSetAttribute)
SUCCEED(cublasLtMatmulPreferenceDestroy)

int cublasLtMatmulDescCreate(Operation** operation) { return *operation = new Operation{}, 0; }
int cublasLtMatmulDescDestroy(Operation* operation) { return delete operation, 0; }
int cublasLtMatmulDescSetAttribute(Operation* operation, int attribute, const int* value) {
    if (attribute >= 31) return operation->by_blocks[attribute - 31] = *value == 2, 0;    // A_SCALE_MODE, and B's.
    if (attribute >= 17) return memcpy(&operation->scales[attribute - 17], value, 8), 0;  // A_SCALE_POINTER, and B's.
    return operation->transpose[attribute - 3] = *value, 0;                               // TRANSA is 3, and TRANSB 4.
}
int cublasLtMatrixLayoutCreate(Layout** layout, int type, uint64_t rows, uint64_t cols, int64_t stride) {
    return *layout = new Layout{type, rows, cols, stride}, 0;
}
int cublasLtMatrixLayoutSetAttribute(Layout* layout, int attribute, const void* value) {
    if (attribute == 5) return memcpy(&layout->count, value, 4), 0;  // BATCH_COUNT; the other is the batch's stride.
    return memcpy(&layout->batch_stride, value, 8), 0;
}
int cublasLtMatrixLayoutDestroy(Layout* layout) { return delete layout, 0; }
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
    return *found = 1, 0;
}

static int one_matmul(const Operation* operation, const float* alpha, const void* a, const Layout* la, const void* b,
                      const Layout* lb, const float* beta, const void* c, const Layout* lc, void* d, const Layout* ld) {
    const auto [ta, tb] = operation->transpose;
    for (size_t col = 0; col < ld->cols; col++) {
        for (size_t row = 0; row < ld->rows; row++) {
            float sum = 0;
            for (size_t k = 0, depth = ta ? la->rows : la->cols; k < depth; k++) {
                const float x = ta ? get(a, *la, k, row) : get(a, *la, row, k),
                            y = tb ? get(b, *lb, col, k) : get(b, *lb, k, col);
                sum += x * scale(*operation, 0, row, k, depth) * (y * scale(*operation, 1, col, k, depth));
            }
            put(d, *ld, row, col, *alpha * sum + (*beta ? *beta * get(c, *lc, row, col) : 0));
        }
    }
    return 0;
}

int cublasLtMatmul(void*, const Operation* operation, const float* alpha, const void* a, const Layout* la,
                   const void* b, const Layout* lb, const float* beta, const void* c, const Layout* lc, void* d,
                   const Layout* ld) {
    for (int i = 0; i < ld->count; i++) {
        one_matmul(operation, alpha, in_batch(a, la, i), la, in_batch(b, lb, i), lb, beta, in_batch(c, lc, i), lc,
                   in_batch(d, ld, i), ld);
    }
    return 0;
}
}
