/* The CUDA runtime's calls about devices and errors. */
#include <cstdio>

#include "emulation.h"

namespace emulation {
namespace {

/* Few, so that grids sized by it are small and their loops run more than once. */
constexpr int multiprocessors = 2;

int current = 0;
cudaError_t last_error = cudaSuccess;

cudaError_t check_gpu(int gpu) {
    if (settings().gpus <= 0) {
        return failed(settings().gpus < 0 ? cudaErrorInsufficientDriver : cudaErrorNoDevice);
    }
    return gpu >= 0 && gpu < settings().gpus ? cudaSuccess : failed(cudaErrorInvalidDevice);
}

struct Wording {
    cudaError_t error;
    const char *name, *text;
};

#define WORDING(error, text) \
    { error, #error, text }
constexpr Wording wordings[] = {
    WORDING(cudaSuccess, "no error"),
    WORDING(cudaErrorInvalidValue, "invalid argument"),
    WORDING(cudaErrorMemoryAllocation, "out of memory"),
    WORDING(cudaErrorInvalidConfiguration, "invalid configuration argument"),
    WORDING(cudaErrorInsufficientDriver,
            "CUDA driver version is insufficient for CUDA runtime version"),
    WORDING(cudaErrorNoDevice, "no CUDA-capable device is detected"),
    WORDING(cudaErrorInvalidDevice, "invalid device ordinal"),
    WORDING(cudaErrorInvalidResourceHandle, "invalid resource handle"),
    WORDING(cudaErrorNotReady, "device not ready"),
};

Wording wording_of(cudaError_t error) {
    for (const Wording &wording : wordings) {
        if (wording.error == error) {
            return wording;
        }
    }
    return WORDING(cudaErrorUnknown, "unknown error");
}

} // namespace

int current_gpu() {
    return current;
}

cudaError_t failed(cudaError_t error) {
    return last_error = error;
}

cudaError_t refuse(const char *call, const char *reason, cudaError_t error) {
    complain("%s: %s", call, reason);
    return failed(error);
}

} // namespace emulation

using namespace emulation;

cudaError_t cudaGetDeviceCount(int *count) {
    Entry entry(__func__);
    *count = settings().gpus > 0 ? settings().gpus : 0;
    return check_gpu(0);
}

cudaError_t cudaSetDevice(int device) {
    Entry entry(__func__);
    cudaError_t error = check_gpu(device);
    current = error ? current : device;
    return error;
}

cudaError_t cudaGetDevice(int *device) {
    Entry entry(__func__);
    *device = current;
    return check_gpu(current);
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attr, int device) {
    Entry entry(__func__);
    switch (attr) {
    case cudaDevAttrMultiProcessorCount:
        *value = multiprocessors;
        break;
    case cudaDevAttrComputeCapabilityMajor:
        *value = 9;
        break;
    case cudaDevAttrComputeCapabilityMinor:
        *value = 0;
        break;
    case cudaDevAttrMaxThreadsPerMultiProcessor:
        *value = 2048;
        break;
    default:
        fault("cudaDeviceGetAttribute: attribute %d is not emulated", attr);
    }
    return check_gpu(device);
}

cudaError_t cudaDeviceGetPCIBusId(char *pciBusId, int len, int device) {
    Entry entry(__func__);
    snprintf(pciBusId, len, "0000:%02X:00.0", 0x10 + device);
    return check_gpu(device);
}

cudaError_t cudaDriverGetVersion(int *driverVersion) {
    Entry entry(__func__);
    *driverVersion = settings().gpus < 0 ? 0 : CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *runtimeVersion) {
    *runtimeVersion = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaPeekAtLastError() {
    Entry entry(__func__);
    return last_error;
}

cudaError_t cudaGetLastError() {
    Entry entry(__func__);
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorName(cudaError_t error) {
    return wording_of(error).name;
}

const char *cudaGetErrorString(cudaError_t error) {
    return wording_of(error).text;
}
