/* The interpreter of fused maps (device/fused.h), for a kernel of their own or as an epilogue.
 *
 * Registers cannot be indexed, so a thread keeps its values in *slots* of shared memory, which no
 * other thread touches. The arrays that it loads have the first slots. Then come an epilogue's
 * input, and the map's registers. All threads take every branch alike. */
#ifndef DT_DEVICE_CUDA_KERNELS_FUSED_CUH
#define DT_DEVICE_CUDA_KERNELS_FUSED_CUH

#include "device/cuda/kernels/maps.cuh"

namespace dt {

constexpr int SLOTS = 12; /* of 16 bytes, which is all the static shared memory of a block */
constexpr int MOST_LOADS = 8;
constexpr int MOST_STORES = 8;
constexpr int NO_SLOT = -1;

/* Arrays with the same strides share an operand of the sweep, which counts in elements. */
struct fused_array : operand {
    int pattern; /* which operand */
    int size;    /* of an element */
};

struct fused_value {
    float constant; /* if it has no slot */
    int8_t slot;
    uint8_t dtype;
    bool single;
};

struct fused_step {
    dt_formula formula;
    int input_count;
    fused_value inputs[MOST_INPUTS];
    fused_value result;
    int store; /* or -1 */
};

struct fused_job {
    dt_sweep sweep;
    int load_count;
    int step_count;
    fused_array loads[MOST_LOADS];
    fused_array stores[MOST_STORES];
    fused_step steps[DT_FUSED_STEPS];
};

/* Plans the map of an epilogue, whose items are the elements of the kernel's result, in order. */
dt_status plan_epilogue(fused_job *job, const dt_fused_map *map);

using fused_place = place<DT_MOST_OPERANDS>;

/* nvcc would turn a plain choice into an index, and so put `at` in local memory. */
DEVICE int64_t offset_of(const fused_array &array, const fused_place &at) {
    int64_t offset = 0;
    UNROLLED for (int j = 0; j < DT_MOST_OPERANDS; j++) {
        offset |= at.offset[j] & -(int64_t)(array.pattern == j);
    }
    return offset * array.size;
}

/* `get` reads a value, and `put` takes the result of a step. */
template <int N, class Get, class Put>
DEVICE void run_steps(const fused_job &job, Get get, Put put) {
    ROLLED for (int s = 0; s < job.step_count; s++) {
        const fused_step &step = job.steps[s];
        float x[MOST_INPUTS][N] = {};
        UNROLLED for (int j = 0; j < MOST_INPUTS; j++) {
            if (j < step.input_count) {
                get(x[j], step.inputs[j]);
            }
        }
        apply<DT_FLOAT32, ANY_INPUTS>(step.formula, x);
        put(step, x[0]);
    }
}

template <int N> DEVICE void round_to(dt_dtype dtype, float (&values)[N]) {
    if (dtype != DT_FLOAT32) {
        with_narrow_type(dtype, [&](auto type) {
            UNROLLED for (int i = 0; i < N; i++) {
                values[i] = convert<float>(convert<TYPE_OF(type)>(values[i]));
            }
        });
    }
}

/* Runs an item of up to N elements, of any dtypes and strides. `given` is an epilogue's input. */
template <int N>
DEVICE void run_fused_item(const fused_job &job, int64_t item, const float *given) {
    __shared__ float slots[SLOTS][N][BLOCK];
    auto keep = [&](int slot, const float *values) {
        UNROLLED for (int i = 0; i < N; i++) {
            slots[slot][i][threadIdx.x] = values[i];
        }
    };
    fused_place at(job.sweep, item);
    ROLLED for (int j = 0; j < job.load_count; j++) {
        const fused_array &in = job.loads[j];
        float values[N];
        load_some(values, in.data + offset_of(in, at), in.dtype,
                  job.sweep.jump[in.pattern] * in.size, at.count);
        keep(j, values);
    }
    if (given) {
        keep(job.load_count, given);
    }
    auto get = [&](float(&values)[N], const fused_value &of) {
        UNROLLED for (int i = 0; i < N; i++) {
            values[i] = of.slot == NO_SLOT ? of.constant : slots[of.slot][i][threadIdx.x];
        }
    };
    run_steps<N>(job, get, [&](const fused_step &step, float(&values)[N]) {
        if (step.store >= 0) {
            const fused_array &out = job.stores[step.store];
            store_some(out.data + offset_of(out, at), out.dtype,
                       job.sweep.jump[out.pattern] * out.size, at.count, values);
        }
        round_to(step.result.dtype, values);
        keep(step.result.slot, values);
    });
}

} // namespace dt

#endif
