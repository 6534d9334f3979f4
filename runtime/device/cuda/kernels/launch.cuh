/* Launching a kernel, and how its threads find their work. Every .cu file starts with this. */
#ifndef DT_DEVICE_CUDA_KERNELS_LAUNCH_CUH
#define DT_DEVICE_CUDA_KERNELS_LAUNCH_CUH

#include <cuda_runtime.h>
#include <math.h>
#include <string.h>

#include "device/cuda/kernels/kernels.h"

extern "C" {
#include "device/conventions.h"
#include "device/cuda/kernels/loops.h"
#include "device/cuda/kernels/scratch.h"
}

#define DEVICE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

/* A kernel takes one struct. This lets it index the struct's arrays where they lie. */
#define JOB(...) const __grid_constant__ __VA_ARGS__ job

namespace dt {

constexpr int WARP = 32;
constexpr int BLOCK = 256; /* threads, at most */
constexpr unsigned ALL_LANES = 0xffffffffU;

/* A multiple of most numbers of resident blocks, so that the last wave is as full as the others. */
constexpr int BLOCKS_PER_MULTIPROCESSOR = 48;

/* The grid is capped, so a kernel must loop over its blocks' work. */
template <class Job>
dt_status launch(const char *name, void (*kernel)(Job), int64_t blocks, int threads,
                 const Job &job) {
    int64_t most = (int64_t)dt_cuda.multiprocessors * BLOCKS_PER_MULTIPROCESSOR;
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3((unsigned)dt_min(blocks, most));
    config.blockDim = dim3((unsigned)threads);
    config.stream = dt_cuda.stream;
    return dt_cuda_check(cudaLaunchKernelEx(&config, kernel, job), name);
}

/* With a thread for each item, in whole warps. */
template <class Job>
dt_status launch_items(const char *name, void (*kernel)(Job), int64_t items, const Job &job) {
    int threads = (int)dt_min(dt_ceil_div(items, WARP) * WARP, BLOCK);
    return launch(name, kernel, dt_ceil_div(items, threads), threads, job);
}

#define FOR_EACH_ITEM(item, count)                                                             \
    ROLLED for (int64_t item = (int64_t)blockIdx.x * blockDim.x + threadIdx.x; item < (count); \
                item += (int64_t)gridDim.x * blockDim.x)

#define FOR_EACH_BLOCK(block, count) \
    ROLLED for (int64_t block = blockIdx.x; block < (count); block += gridDim.x)

/* Released when the entry returns, which is safe because the allocator follows the stream. */
struct scratch : dt_scratch {
    scratch() {
        count = 0;
    }
    scratch(const scratch &) = delete;
    ~scratch() {
        dt_scratch_release(this);
    }
    template <class T> dt_status take(int64_t elements, T **block) {
        void *data = nullptr;
        DT_TRY(dt_scratch_take(this, elements * (int64_t)sizeof(T), &data));
        *block = (T *)data;
        return DT_OK;
    }
};

template <class... Arrays> dt_loops loops_over(unsigned dims, const Arrays *...arrays) {
    static_assert(sizeof...(arrays) <= DT_MOST_OPERANDS);
    const dt_array *list[] = {arrays...};
    dt_loops loops;
    dt_loops_init(&loops, dims, list, sizeof...(arrays));
    return loops;
}

/* These two treat a 0-d array as a row of one element. */

inline int64_t byte_stride(const dt_array *array, int dim) {
    return (array->ndim > 0 ? array->stride[dim] : 1) * dt_dtype_size(array->dtype);
}

inline int64_t row_length(const dt_array *array, int dim) {
    return array->ndim > 0 ? array->shape[dim] : 1;
}

/* The least power of two that is at least `count`, but no more than `most`. */
inline int power_of_two(int64_t count, int most) {
    int power = 1;
    while (power < count && power < most) {
        power *= 2;
    }
    return power;
}

/* Returns the remainder, and leaves the quotient in `n`. */
DEVICE int64_t divide(int64_t &n, const dt_divider &by) {
    if ((n | by.value) <= INT32_MAX) {
        uint32_t low = (uint32_t)n;
        uint32_t quotient = (__umulhi(low, by.magic) + low) >> by.shift;
        n = quotient;
        return low - quotient * (uint32_t)by.value;
    }
    int64_t quotient = (int64_t)((uint64_t)n / (uint64_t)by.value);
    int64_t rest = n - quotient * by.value;
    n = quotient;
    return rest;
}

/* Where an item of a sweep starts in each of N operands, and how many elements it has. */
template <int N> struct place {
    int64_t offset[N];
    int count;

    DEVICE place(const dt_sweep &sweep, int64_t item) : offset(), count(sweep.whole_parts) {
        ROLLED for (int loop = 0; loop < sweep.loops; loop++) {
            int64_t index = item;
            if (loop + 1 < sweep.loops) {
                index = divide(item, sweep.size[loop]);
            }
            count += loop == sweep.cut && index < sweep.last_part;
            UNROLLED for (int j = 0; j < N; j++) {
                offset[j] += index * sweep.stride[loop][j];
            }
        }
    }
};

DEVICE dt_range held_range(const dt_held &held, int64_t i) {
    return held.far ? held.far[i] : held.near[i];
}

/* The global indices from the one that is stored at `local` to the end of its range. */
DEVICE dt_range global_run(const dt_held &held, int64_t local) {
    dt_range range = held_range(held, 0);
    ROLLED for (int64_t i = 1; local >= range.hi - range.lo; i++) {
        local -= range.hi - range.lo;
        range = held_range(held, i);
    }
    return {range.lo + local, range.hi};
}

/* Where a global index is stored, or -1. */
DEVICE int64_t local_index(const dt_held &held, int64_t global) {
    int64_t before = 0;
    ROLLED for (int64_t i = 0; i < held.count; i++) {
        dt_range range = held_range(held, i);
        if (global < range.hi) {
            return global >= range.lo ? before + global - range.lo : -1;
        }
        before += range.hi - range.lo;
    }
    return -1;
}

DEVICE void report(dt_cuda_fault *fault, int kind, int64_t value, int64_t limit) {
    if (atomicCAS(&fault->kind, (int)DT_CUDA_NO_FAULT, kind) == DT_CUDA_NO_FAULT) {
        fault->value = value;
        fault->limit = limit;
    }
}

/* Where the piece stores an id, or -1. */
DEVICE int64_t find_id(const dt_held &held, int64_t id, dt_cuda_fault *fault) {
    if (id < 0 || id >= held.global) {
        report(fault, DT_CUDA_BAD_ID, id, held.global);
        return -1;
    }
    return local_index(held, id);
}

/* A run-time attribute, as an int64_t or a double. A tensor's value is read by the kernel, so the
 * host never waits for it, and a graph stays valid when it changes. Only the kernel can check it.
 */
template <class T> struct attribute {
    T number;
    const T *stored;      /* NULL for a number */
    dt_cuda_fault *fault; /* likewise */

    dt_status init(scratch *memory, const dt_launch *launch, int position, T given) {
        constexpr dt_dtype dtype = (T)0.5 == 0 ? DT_INT64 : DT_FLOAT64;
        *this = {given, nullptr, nullptr};
        if (launch->pieces[position]) {
            dt_array value = launch->inputs[position];
            DT_TRY(value.dtype == dtype ? (dt_status)DT_OK
                                        : dt_scratch_stage(memory, &value, dtype));
            *this = {given, (const T *)value.data, dt_cuda_watch_faults()};
        }
        return DT_OK;
    }

    DEVICE T get() const {
        return stored ? *stored : number;
    }

    /* One thread of the launch checks a tensor's value. The host has checked a number. */
    DEVICE bool is_mine_to_check() const {
        return stored && blockIdx.x == 0 && threadIdx.x == 0;
    }
};

} // namespace dt

#endif
