// The emulator as a host with two AMD GPUs of the architecture in EMULATED_GPU: HIP, hipRTC and hipBLASLt.
// HIP's functions are defined against its real headers. Each library refuses what the real one is documented to refuse.
// With EMULATED_FAULT set to a kernel's name, that kernel does nothing.
#include <hip/hip_runtime_api.h>
#include <hip/library_types.h>
#include <hipblas-common/hipblas-common.h>

#include <sstream>
#include <vector>

#include "libraries.cpp"

namespace {

std::string variable(const char* name) { return getenv(name) ? getenv(name) : ""; }
bool is_gfx950() { return variable("EMULATED_GPU") == "gfx950"; }
unsigned most_shared_bytes() { return (is_gfx950() ? 160 : 64) << 10; }

// Each variable chooses among the cards that the one before has left.
std::vector<int> visible_cards() {
    std::vector<int> cards = {0, 1};
    for (const char* name : {"ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"}) {
        if (!getenv(name)) continue;
        std::vector<int> chosen;
        std::istringstream list(variable(name));
        for (size_t index; list >> index && index < cards.size(); list.ignore()) chosen.push_back(cards[index]);
        cards = chosen;
    }
    return cards;
}

// HIP would take device 0 in a thread that has not chosen, which on any other rank is the wrong one.
thread_local int current_device = -1;
hipError_t bound(int status = 0) { return current_device < 0 ? hipErrorInvalidDevice : hipError_t(status); }

void do_nothing(unsigned, unsigned, unsigned, void**) {}

float from_fnuz(uint8_t byte, int fraction_bits, int bias) {
    const int exponent = (byte & 0x7f) >> fraction_bits, fraction = byte % (1 << fraction_bits);
    const float size =
        ldexpf(fraction + (exponent ? 1 << fraction_bits : 0), (exponent ? exponent : 1) - bias - fraction_bits);
    return byte == 0x80 ? NAN : byte & 0x80 ? -size : size;
}

// A factor as dense f32, times its scales. Block scales lie in the order of the elements.
std::vector<float> decoded(const Operation& operation, int factor, const void* matrix, const Layout& layout) {
    std::vector<float> values;
    const void* scales = operation.scales[factor];
    for (size_t col = 0; col < layout.cols; col++) {
        for (size_t row = 0; row < layout.rows; row++) {
            const auto byte = [&] { return static_cast<const uint8_t*>(matrix)[row + col * layout.stride]; };
            float value = layout.type == HIP_R_8F_E4M3_FNUZ   ? from_fnuz(byte(), 3, 8)
                          : layout.type == HIP_R_8F_E5M2_FNUZ ? from_fnuz(byte(), 2, 16)
                                                              : get(matrix, layout, row, col);
            if (operation.by_blocks[factor])
                value = ldexpf(value, static_cast<const uint8_t*>(scales)[values.size() / 32] - 127);
            else if (scales) value *= *static_cast<const float*>(scales);
            values.push_back(value);
        }
    }
    return values;
}

bool has_algorithm(const Operation& operation, const Layout& a, const Layout& b, const Layout& out) {
    for (const int type : {a.type, b.type}) {
        if ((type == HIP_R_8F_E4M3 || type == HIP_R_8F_E5M2) && !is_gfx950()) return false;
        if ((type == HIP_R_8F_E4M3_FNUZ || type == HIP_R_8F_E5M2_FNUZ) && is_gfx950()) return false;
    }
    if (!operation.by_blocks[0] && !operation.by_blocks[1]) return true;
    const bool is_tn = operation.transpose[0] && !operation.transpose[1];
    return is_gfx950() && is_tn && a.rows % 128 == 0 && out.rows % 16 == 0 && out.cols % 16 == 0;
}

}  // namespace

extern "C" {

hipError_t hipInit(unsigned) { return visible_cards().empty() ? hipErrorNoDevice : hipSuccess; }
hipError_t hipRuntimeGetVersion(int* version) { return *version = HIP_VERSION, hipSuccess; }
hipError_t hipGetLastError() { return hipSuccess; }
hipError_t hipGetDeviceCount(int* count) { return *count = visible_cards().size(), hipSuccess; }
hipError_t hipDeviceGet(hipDevice_t* device, int ordinal) { return *device = ordinal, hipSuccess; }
hipError_t hipSetDevice(int device) { return current_device = device, hipSuccess; }
hipError_t hipDeviceGetName(char* name, int size, hipDevice_t) { return hipError_t(cuDeviceGetName(name, size)); }
hipError_t hipDeviceTotalMem(size_t* bytes, hipDevice_t) { return hipError_t(cuDeviceTotalMem_v2(bytes)); }
// As on cards without a serial number.
hipError_t hipDeviceGetUuid(hipUUID* uuid, hipDevice_t) { return *uuid = {"XX"}, hipSuccess; }

hipError_t hipDeviceGetPCIBusId(char* name, int size, int device) {
    return snprintf(name, size, "0000:%02x:00.0", visible_cards().at(device)), hipSuccess;
}
hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int) {
    *properties = {};
    return strcpy(properties->gcnArchName, (variable("EMULATED_GPU") + ":sramecc+:xnack-").c_str()), hipSuccess;
}
hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int) {
    if (attribute == hipDeviceAttributeMultiprocessorCount) return *value = 2, hipSuccess;
    if (attribute == hipDeviceAttributeMaxSharedMemoryPerBlock) return *value = most_shared_bytes(), hipSuccess;
    return hipErrorInvalidValue;
}

hipError_t hipMemGetInfo(size_t* free, size_t* total) { return cuDeviceTotalMem_v2(total), *free = *total, bound(); }
hipError_t hipMalloc(void** address, size_t bytes) { return bound(cuMemAlloc_v2(address, bytes)); }
hipError_t hipFree(void* address) { return bound(cuMemFree_v2(address)); }
hipError_t hipHostRegister(void*, size_t, unsigned) { return bound(); }
hipError_t hipHostUnregister(void*) { return bound(); }
hipError_t hipMemsetD8Async(hipDeviceptr_t to, unsigned char value, size_t bytes, hipStream_t) {
    return memset(to, value, bytes), bound();
}
hipError_t hipMemcpyHtoDAsync(hipDeviceptr_t to, const void* from, size_t bytes, hipStream_t) {
    return memcpy(to, from, bytes), bound();
}
hipError_t hipMemcpyDtoHAsync(void* to, hipDeviceptr_t from, size_t bytes, hipStream_t) {
    return memcpy(to, from, bytes), bound();
}

hipError_t hipDeviceGetStreamPriorityRange(int* least, int* greatest) { return *least = 1, *greatest = -1, bound(); }
hipError_t hipStreamCreateWithFlags(hipStream_t*, unsigned flags) {
    return flags == hipStreamNonBlocking ? bound() : hipErrorInvalidValue;
}
hipError_t hipStreamCreateWithPriority(hipStream_t* stream, unsigned flags, int) {
    return hipStreamCreateWithFlags(stream, flags);
}
hipError_t hipStreamDestroy(hipStream_t) { return bound(); }
hipError_t hipStreamSynchronize(hipStream_t) { return bound(); }
hipError_t hipStreamWaitEvent(hipStream_t, hipEvent_t, unsigned) { return bound(); }
hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned) {
    return bound(cuEventCreate((Clock::time_point**)event));
}
hipError_t hipEventDestroy(hipEvent_t event) { return bound(cuEventDestroy_v2((Clock::time_point*)event)); }
hipError_t hipEventRecord(hipEvent_t event, hipStream_t) { return bound(cuEventRecord((Clock::time_point*)event)); }
hipError_t hipEventQuery(hipEvent_t) { return bound(); }
hipError_t hipEventElapsedTime(float* ms, hipEvent_t start, hipEvent_t end) {
    return bound(cuEventElapsedTime(ms, (Clock::time_point*)start, (Clock::time_point*)end));
}

hipError_t hipModuleLoadData(hipModule_t* module, const void* binary) {
    return bound(cuModuleLoadData((void**)module, (const size_t*)binary));
}
hipError_t hipModuleUnload(hipModule_t) { return bound(); }
hipError_t hipModuleGetFunction(hipFunction_t* kernel, hipModule_t module, const char* name) {
    if (variable("EMULATED_FAULT") == name) return *kernel = (hipFunction_t)do_nothing, bound();
    return bound(cuModuleGetFunction((void**)kernel, module, name));
}
hipError_t hipModuleLaunchKernel(hipFunction_t kernel, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned,
                                 unsigned, unsigned shared_bytes, hipStream_t, void** arguments, void**) {
    if (shared_bytes > most_shared_bytes() || threads > 1024 || uint64_t(blocks) * threads >> 32)
        return hipErrorInvalidValue;
    return bound(cuLaunchKernel((Kernel*)kernel, blocks, 1, 1, threads, 1, 1, shared_bytes, nullptr, arguments));
}

int hiprtcCreateProgram(Unit** unit, const char* source, const char* name, int count, const char** texts,
                        const char** names) {
    return nvrtcCreateProgram(unit, source, name, count, texts, names);
}
int hiprtcDestroyProgram(Unit** unit) { return nvrtcDestroyProgram(unit); }
int hiprtcGetProgramLogSize(Unit* unit, size_t* size) { return nvrtcGetProgramLogSize(unit, size); }
int hiprtcGetProgramLog(Unit* unit, char* log) { return nvrtcGetProgramLog(unit, log); }
int hiprtcGetCodeSize(Unit* unit, size_t* size) { return nvrtcGetCUBINSize(unit, size); }
int hiprtcGetCode(Unit* unit, size_t* binary) { return nvrtcGetCUBIN(unit, binary); }
int hiprtcCompileProgram(Unit* unit, int count, const char** given) {
    std::vector options(given, given + count);
    options.push_back("-DWIDE_WAVES=1");
    return nvrtcCompileProgram(unit, options.size(), options.data());
}

SUCCEED(hipblasLtCreate)
SUCCEED(hipblasLtDestroy)
SUCCEED(hipblasLtMatmulPreferenceCreate)
SUCCEED(hipblasLtMatmulPreferenceDestroy)

// Only MAX_WORKSPACE_BYTES.
int hipblasLtMatmulPreferenceSetAttribute(void*, int attribute, const void*, size_t bytes) {
    return attribute == 1 && bytes == 8 ? HIPBLAS_STATUS_SUCCESS : HIPBLAS_STATUS_INVALID_VALUE;
}
int hipblasLtMatmulDescCreate(Operation** operation, hipblasComputeType_t sums, hipDataType scalars) {
    return sums == HIPBLAS_COMPUTE_32F && scalars == HIP_R_32F ? cublasLtMatmulDescCreate(operation)
                                                               : HIPBLAS_STATUS_INVALID_VALUE;
}
int hipblasLtMatmulDescDestroy(Operation* operation) { return cublasLtMatmulDescDestroy(operation); }
int hipblasLtMatmulDescSetAttribute(Operation* operation, int attribute, const int* value, size_t bytes) {
    // TRANSA, A_SCALE_POINTER and A_SCALE_MODE, each with B's after it.
    if (attribute / 2 == 0 && (*value == HIPBLAS_OP_N || *value == HIPBLAS_OP_T))
        operation->transpose[attribute] = *value == HIPBLAS_OP_T;
    else if ((attribute == 5 || attribute == 6) && bytes == 8) memcpy(&operation->scales[attribute - 5], value, 8);
    else if ((attribute == 31 || attribute == 32) && *value == 2) operation->by_blocks[attribute - 31] = true;
    else return HIPBLAS_STATUS_INVALID_VALUE;
    return 0;
}
int hipblasLtMatrixLayoutCreate(Layout** layout, int type, uint64_t rows, uint64_t cols, int64_t stride) {
    return cublasLtMatrixLayoutCreate(layout, type, rows, cols, stride);
}
int hipblasLtMatrixLayoutSetAttribute(Layout* layout, int attribute, const void* value, size_t bytes) {
    // BATCH_COUNT and STRIDED_BATCH_OFFSET.
    if (attribute > 1 || bytes != 4 << attribute) return HIPBLAS_STATUS_INVALID_VALUE;
    return cublasLtMatrixLayoutSetAttribute(layout, attribute + 5, value);
}
int hipblasLtMatrixLayoutDestroy(Layout* layout) { return cublasLtMatrixLayoutDestroy(layout); }
int hipblasLtMatmulAlgoGetHeuristic(void*, const Operation* operation, const Layout* a, const Layout* b, void*,
                                    const Layout* out, void*, int, void*, int* found) {
    return *found = has_algorithm(*operation, *a, *b, *out), 0;
}

int hipblasLtMatmul(void*, const Operation* operation, const float* alpha, const void* a, const Layout* la,
                    const void* b, const Layout* lb, const float* beta, const void* c, const Layout* lc, void* d,
                    const Layout* ld) {
    const auto dense = [](const Layout* layout) {
        return Layout{HIP_R_32F, layout->rows, layout->cols, int64_t(layout->rows)};
    };
    const Layout layouts[] = {dense(la), dense(lb)};
    const Operation plain{{operation->transpose[0], operation->transpose[1]}};
    for (int i = 0; i < ld->count; i++) {
        one_matmul(&plain, alpha, decoded(*operation, 0, in_batch(a, la, i), *la).data(), &layouts[0],
                   decoded(*operation, 1, in_batch(b, lb, i), *lb).data(), &layouts[1], beta, in_batch(c, lc, i), lc,
                   in_batch(d, ld, i), ld);
    }
    return 0;
}
}

#include "rccl.cpp"
