/* Lets g++ compile a .cu file as it stands: g++ -x c++ -include shim.h kernel.cu
 *
 * NVIDIA's own headers supply the types and the runtime's declarations. This adds what only nvcc
 * knows: the built-in variables, the intrinsics, and the launch. */
#ifndef DT_EMULATION_SHIM_H
#define DT_EMULATION_SHIM_H

#include <cuda_runtime.h>
#include <math.h>
#include <string.h>

#include "kernel.h"

/* Blocks run one at a time, so one copy of a shared array serves them all. */
#undef __shared__
#define __shared__ static
#define __launch_bounds__(...)
#define QUALIFIERS static inline /* for curand_kernel.h */

/* Constant for as long as a thread can tell: they change only while it is suspended. */
extern const uint3 threadIdx, blockIdx;
extern const dim3 blockDim, gridDim;
constexpr int warpSize = 32;

namespace emulation {

template <typename... Parameters> struct Bound {
    static cudaError_t launch(const cudaLaunchConfig_t *config, void (*kernel)(Parameters...),
                              Parameters... arguments) {
        auto call = [=]() __attribute__((no_sanitize_address)) {
            kernel(arguments...);
        };
        static_assert(__is_trivially_copyable(decltype(call)), "arguments are copied as bytes");
        static_assert((sizeof(Parameters) + ... + 0) <= 32764, "too many bytes of arguments");
        return emulation::launch(config, run<decltype(call)>, &call, sizeof call);
    }

    template <typename Call>
    __attribute__((no_sanitize_address)) static void run(const void *call) {
        (*static_cast<const Call *>(call))();
    }
};

template <typename... Parameters, typename... Arguments>
cudaError_t launch_kernel(const cudaLaunchConfig_t *config, void (*kernel)(Parameters...),
                          Arguments &&...arguments) {
    return Bound<Parameters...>::launch(config, kernel, static_cast<Arguments &&>(arguments)...);
}

template <typename T> T shuffle(Shuffle kind, uint32_t mask, T value, int operand, int width) {
    static_assert(sizeof(T) <= sizeof(uint64_t), "a shuffle moves at most 8 bytes");
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = shuffle_bits(kind, mask, bits, operand, width);
    memcpy(static_cast<void *>(&value), &bits, sizeof value);
    return value;
}

template <typename T> struct Exactly { using Type = T; };

} // namespace emulation

#define cudaLaunchKernelEx emulation::launch_kernel

/* Barriers and votes. */

#define __syncthreads() ((void)emulation::meet_block(false, __FILE__, __LINE__))
#define __syncthreads_count(vote) (emulation::meet_block(vote, __FILE__, __LINE__).yes)
#define __syncthreads_or(vote) (emulation::meet_block(vote, __FILE__, __LINE__).yes != 0)
#define __syncthreads_and(vote) (emulation::meet_block(vote, __FILE__, __LINE__).no == 0)

inline void __syncwarp(unsigned mask = ~0U) {
    emulation::meet_warp(mask, 0);
}

inline void __threadfence() {
}
inline void __threadfence_block() {
}
inline void __threadfence_system() {
}

inline unsigned __ballot_sync(unsigned mask, int vote) {
    emulation::Lanes lanes = emulation::meet_warp(mask, vote != 0);
    unsigned ballot = 0;
    for (int lane = 0; lane < warpSize; lane++) {
        ballot |= static_cast<unsigned>(lanes.values[lane] & 1) << lane;
    }
    return ballot & lanes.present;
}

inline int __any_sync(unsigned mask, int vote) {
    return __ballot_sync(mask, vote) != 0;
}

inline int __all_sync(unsigned mask, int vote) {
    return __ballot_sync(mask, !vote) == 0;
}

#define DT_SHUFFLE(name, kind)                                                            \
    template <typename T> T name(unsigned mask, T value, int operand, int width = 32) {   \
        return emulation::shuffle(emulation::Shuffle::kind, mask, value, operand, width); \
    }
DT_SHUFFLE(__shfl_sync, to_lane)
DT_SHUFFLE(__shfl_up_sync, up)
DT_SHUFFLE(__shfl_down_sync, down)
DT_SHUFFLE(__shfl_xor_sync, butterfly)
#undef DT_SHUFFLE

/* Memory. A thread runs until it meets others, so every update is atomic. */

#define DT_ATOMIC(name, result)                                                            \
    template <typename T> T name(T *address, typename emulation::Exactly<T>::Type value) { \
        T old = *address;                                                                  \
        *address = result;                                                                 \
        return old;                                                                        \
    }
DT_ATOMIC(atomicAdd, old + value)
DT_ATOMIC(atomicSub, old - value)
DT_ATOMIC(atomicExch, value)
DT_ATOMIC(atomicMin, value < old ? value : old)
DT_ATOMIC(atomicMax, value > old ? value : old)
DT_ATOMIC(atomicAnd, (old & value))
DT_ATOMIC(atomicOr, old | value)
DT_ATOMIC(atomicXor, old ^ value)
DT_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
#undef DT_ATOMIC

template <typename T>
T atomicCAS(T *address, typename emulation::Exactly<T>::Type expected,
            typename emulation::Exactly<T>::Type value) {
    T old = *address;
    *address = old == expected ? value : old;
    return old;
}

template <typename T> T __ldg(const T *address) {
    return *address;
}

/* Arithmetic. glibc declares some of these names for its own use, hence the macros. */

#define __expf expf
#define __exp2f exp2f
#define __logf logf
#define __log2f log2f
#define __fdividef(a, b) (static_cast<float>(a) / static_cast<float>(b))
#define __fmaf_rn fmaf
#define __fma_rn fma
#define __popc __builtin_popcount
#define __popcll __builtin_popcountll
#define __ffs __builtin_ffs
#define __ffsll __builtin_ffsll

#define DT_SAME_BITS(name, To, From)         \
    inline To name(From from) {              \
        return __builtin_bit_cast(To, from); \
    }
DT_SAME_BITS(__float_as_int, int, float)
DT_SAME_BITS(__float_as_uint, unsigned, float)
DT_SAME_BITS(__int_as_float, float, int)
DT_SAME_BITS(__uint_as_float, float, unsigned)
DT_SAME_BITS(__double_as_longlong, long long, double)
DT_SAME_BITS(__longlong_as_double, double, long long)
#undef DT_SAME_BITS

inline int __clz(int bits) {
    return bits ? __builtin_clz(bits) : 32;
}

inline int __clzll(long long bits) {
    return bits ? __builtin_clzll(bits) : 64;
}

inline unsigned __umulhi(unsigned a, unsigned b) {
    return static_cast<uint64_t>(a) * b >> 32;
}

inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return static_cast<unsigned __int128>(a) * b >> 64;
}

inline int __dp4a(int a, int b, int sum) {
    for (int shift = 0; shift < 32; shift += 8) {
        sum += static_cast<int8_t>(a >> shift) * static_cast<int8_t>(b >> shift);
    }
    return sum;
}

inline float rsqrtf(float x) {
    return 1 / sqrtf(x);
}

inline double rsqrt(double x) {
    return 1 / sqrt(x);
}

/* As on the device, these drop a NaN. */
template <typename A, typename B> auto min(A a, B b) -> decltype(a + b) {
    return b < a || a != a ? b : a;
}

template <typename A, typename B> auto max(A a, B b) -> decltype(a + b) {
    return b > a || a != a ? b : a;
}

#endif
