/* Groups: the threads, from one to a block, that work on one row together.
 *
 * How a row is shared out depends on shapes and strides alone, and not on addresses or on the GPU,
 * so every rank rounds alike. */
#ifndef DT_DEVICE_CUDA_KERNELS_GROUPS_CUH
#define DT_DEVICE_CUDA_KERNELS_GROUPS_CUH

#include "device/cuda/kernels/packs.cuh"

namespace dt {

constexpr int BATCH = 4;                    /* packs that a thread holds at once */
constexpr int64_t ENOUGH_THREADS = 1 << 15; /* to leave few multiprocessors idle */

struct grouping {
    dt_sweep rows;
    int threads; /* in a group: a power of two */
    int shift;   /* its logarithm */

    /* Where rows cannot be read in vectors, a pack takes every `threads`-th element, so that a
     * warp's accesses still lie side by side. */
    bool spread;
};

/* Each of `operands` arrays has rows of `length` elements of `size` bytes, `strides` bytes apart.
 * The first decides the size of the groups. */
inline grouping plan_groups(const dt_loops *rows, int64_t length, int size, int lanes,
                            const int64_t *strides, int operands) {
    grouping plan;
    dt_sweep_init(&plan.rows, rows, 1);
    plan.spread = false;
    for (int j = 0; j < operands; j++) {
        uint64_t starts = (uint64_t)rows->stride[0][j] | dt_loops_alignment(rows, j, nullptr);
        plan.spread |= strides[j] != size || dt_alignment(starts) < lanes * size;
    }
    /* If rows lie closer together than a row's elements, neighbouring threads should take
     * neighbouring rows. Otherwise a group should span a cache line, and hold its row. */
    int64_t packs = dt_ceil_div(length, lanes);
    bool across = rows->size[0] > 1 && rows->stride[0][0] < strides[0];
    int64_t wanted = across ? 1 : dt_max(dt_ceil_div(packs, BATCH), 8);
    wanted = dt_max(wanted, ENOUGH_THREADS / plan.rows.items);
    plan.threads = power_of_two(dt_min(wanted, packs), BLOCK);
    plan.shift = __builtin_ctz(plan.threads);
    return plan;
}

template <class Job>
dt_status launch_groups(const char *name, void (*kernel)(Job), const Job &job) {
    return launch_items(name, kernel, job.groups.rows.items * job.groups.threads, job);
}

/* Whole blocks go round together, since groups exchange values. So `row` may be past the last. */
#define FOR_EACH_ROW(row, groups)                                      \
    ROLLED for (int64_t rows_per_block = blockDim.x >> (groups).shift, \
                row_in_block = threadIdx.x >> (groups).shift,          \
                row = blockIdx.x * rows_per_block + row_in_block;      \
                row - row_in_block < (groups).rows.items; row += gridDim.x * rows_per_block)

/* One thread's packs of a row, numbered from 0. All but the last are whole. */
template <int W> struct share {
    int first; /* the index of the first element of pack 0 */
    int span;  /* from one pack to the next */
    int shift; /* a pack's elements are 2^shift apart */
    int packs;
    int whole_packs;
    int rest; /* elements in the pack after those */

    DEVICE share(const grouping &groups, int64_t row, int64_t length)
        : first((threadIdx.x & (groups.threads - 1)) * (groups.spread ? 1 : W)),
          span(groups.threads * W), shift(groups.spread ? groups.shift : 0) {
        length = row < groups.rows.items ? length : 0;
        int left = (int)(length & (span - 1)) - first; /* after the rounds that all threads fill */
        int last = left > 0 ? ((left - 1) >> shift) + 1 : 0;
        whole_packs = (int)((uint64_t)length / W >> groups.shift) + (last >= W);
        rest = last >= W ? 0 : last;
        packs = whole_packs + (rest > 0);
    }

    DEVICE int count(int number) const {
        return number < whole_packs ? W : rest;
    }
};

/* A thread's share of one array's row. Whether it can use vectors is decided once. */
template <class T, int W = LANES<T>> struct row_part {
    const share<W> &mine;
    char *first;
    int64_t stride;
    int vectors; /* how many of the packs */

    DEVICE row_part(const share<W> &of, const char *row, int64_t row_stride)
        : mine(of), first((char *)row + of.first * row_stride), stride(row_stride),
          vectors(pack<T, W>::is_vector(first, stride << of.shift, W) ? of.whole_packs : 0) {
    }

    DEVICE char *address(int number, int64_t element_stride) const {
        return first + (int64_t)number * mine.span * element_stride;
    }

    DEVICE pack<T, W> load(int number, T filler = T()) const {
        pack<T, W> result;
        if (number < vectors) {
            result.load_aligned(address(number, sizeof(T)));
        } else {
            result.load_each(address(number, stride), stride << mine.shift, mine.count(number),
                             filler);
        }
        return result;
    }

    template <class M> DEVICE void store(int number, const M (&values)[W]) const {
        pack<T, W> result = pack<T, W>::of(values);
        if (number < vectors) {
            result.store_aligned(address(number, sizeof(T)));
        } else {
            result.store_each(address(number, stride), stride << mine.shift, mine.count(number));
        }
    }
};

/* If a thread's share of an input is one batch it is read once, and stays in registers for every
 * pass. A longer one is read again, usually from the cache. */
template <class T> struct row_reader {
    row_part<T> part;
    T filler;
    pack<T> packs[BATCH] = {};

    DEVICE void fetch(int start, bool first_pass) {
        if (first_pass || part.mine.packs > BATCH) {
            UNROLLED for (int i = 0; i < BATCH; i++) {
                if (start + i < part.mine.packs) {
                    packs[i] = part.load(start + i, filler);
                }
            }
        }
    }

    /* Calls use(values, i) for each pack of the batch at `start`. */
    template <class F> DEVICE void visit(int start, F use) const {
        UNROLLED for (int i = 0; i < BATCH; i++) {
            if (start + i < part.mine.packs) {
                math_of<T> values[LANES<T>];
                packs[i].unpack(values);
                use(values, i);
            }
        }
    }
};

#define FOR_EACH_BATCH(start, mine) ROLLED for (int start = 0; start < (mine).packs; start += BATCH)

template <class M> DEVICE M exchange(M value, int lane_mask) {
    if constexpr (is<M, dt_complex>) {
        return {exchange(value.real, lane_mask), exchange(value.imag, lane_mask)};
    } else {
        return __shfl_xor_sync(ALL_LANES, value, lane_mask);
    }
}

/* Gives every thread of a group the join of their values. The whole block must call it. */
template <class M, class F> DEVICE M join_group(M value, int threads, F joined) {
    for (int distance = 1; distance < threads && distance < WARP; distance *= 2) {
        value = joined(value, exchange(value, distance));
    }
    if (threads > WARP) {
        __shared__ M of_warp[BLOCK / WARP];
        if (threadIdx.x % WARP == 0) {
            of_warp[threadIdx.x / WARP] = value;
        }
        __syncthreads();
        const M *of_group = of_warp + (threadIdx.x & -threads) / WARP;
        value = of_group[0];
        ROLLED for (int warp = 1; warp < threads / WARP; warp++) {
            value = joined(value, of_group[warp]);
        }
        __syncthreads();
    }
    return value;
}

template <class M> DEVICE M group_sum(M value, int threads) {
    return join_group(value, threads, [](M a, M b) { return a + b; });
}

/* The rest serves softmax, alone and in attention. */

/* Passes over NaN, which reaches the result through the sum. */
template <class M> DEVICE M larger(M a, M b) {
    if constexpr (is<M, float>) {
        return fmaxf(a, b);
    } else {
        return fmax(a, b);
    }
}

template <class M> DEVICE M group_largest(M value, int threads) {
    return join_group(value, threads, [](M a, M b) { return larger(a, b); });
}

/* For x <= 0. In float32, base 2 is the GPU's own, and the product adds no more error than the
 * subtraction that made x. */
template <class M> DEVICE M exponential(M x) {
    if constexpr (is<M, float>) {
        return exp2f(x * (float)M_LOG2E);
    } else {
        return exp(x);
    }
}

/* What to subtract from terms whose largest is known. If all are -infinity they must give 0. */
template <class M> DEVICE M shift_for(M largest) {
    return largest == -INFINITY ? 0 : largest;
}

} // namespace dt

#endif
