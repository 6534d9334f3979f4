/* Reducing over dims.
 *
 * A launch reduces one loop. If that would leave the GPU idle, it cuts the loop into segments and
 * leaves their results to the next launch. The cuts depend on the shapes alone. */
#include "device/cuda/kernels/groups.cuh"

using namespace dt;

namespace {

constexpr int64_t ENOUGH_BLOCKS = 2048;
constexpr int64_t SHORTEST_ROW_SEGMENT = 1 << 14; /* terms */
constexpr int64_t SHORTEST_COLUMN_SEGMENT = 256;  /* also the most segments of a column */

/* The operands of the sweep. */
enum {
    IN,
    OUT,
    START, /* the index of a segment's first term */
    COLUMN
};

struct reduce_job {
    grouping groups; /* for columns, only its sweep and its threads */
    const char *in;
    char *out;
    dt_dtype out_dtype;
    dt_reduction reduction;
    dt_element identity; /* in the input's dtype */
    int64_t divisor;
    int64_t terms;
    int64_t segment; /* its length */
    int64_t stride;  /* from one term to the next */

    int64_t columns;
    int64_t column_stride[2];
};

template <class T>
using sum_of = std::conditional_t<std::is_integral_v<T> || is<T, boolean>, int64_t, math_of<T>>;

template <class M> DEVICE M divided(M value, int64_t divisor) {
    if constexpr (is<M, dt_complex>) {
        return {divided(value.real, divisor), divided(value.imag, divisor)};
    } else if constexpr (is<M, int64_t>) {
        return value;
    } else {
        return divisor == 1 ? value : (M)(value / (double)divisor);
    }
}

template <class M, int W, class T>
DEVICE void accumulate(M (&sums)[W], const pack<T> (&packs)[BATCH], int count,
                       dt_reduction reduction) {
    with_join<M>(reduction, [&](auto joined) {
        UNROLLED for (int p = 0; p < BATCH; p++) {
            M values[W];
            packs[p].unpack(values);
            UNROLLED for (int i = 0; i < W; i++) {
                sums[i] = p < count ? joined(sums[i], values[i]) : sums[i];
            }
        }
    });
}

/* For terms that lie closer together than the results do. A group makes one result. */
template <class T> __global__ void __launch_bounds__(BLOCK) reduce_rows(JOB(reduce_job)) {
    using M = sum_of<T>;
    constexpr int W = LANES<T>;
    T identity = bits_as<T>(job.identity.aligned);
    FOR_EACH_ROW (row, job.groups) {
        place<3> at(job.groups.rows, row);
        share<W> mine(job.groups, row, dt_min(job.segment, job.terms - at.offset[START]));
        row_reader<T> terms = {{mine, job.in + at.offset[IN], job.stride}, identity};
        M sums[W];
        UNROLLED for (int i = 0; i < W; i++) {
            sums[i] = convert<M>(identity);
        }
        FOR_EACH_BATCH (start, mine) {
            terms.fetch(start, true);
            accumulate(sums, terms.packs, mine.packs - start, job.reduction);
        }
        with_join<M>(job.reduction, [&](auto joined) {
            UNROLLED for (int i = W - 1; i > 0; i--) { /* as a binary tree */
                sums[(i - 1) / 2] = joined(sums[(i - 1) / 2], sums[i]);
            }
            sums[0] = join_group(sums[0], job.groups.threads, joined);
        });
        if (mine.packs > 0 && mine.first == 0) {
            store_one(job.out + at.offset[OUT], job.out_dtype, divided(sums[0], job.divisor));
        }
    }
}

/* For the other case. An item is a pack of neighbouring results. A block is some items wide and
 * `groups.threads` high, and the threads of one item share its terms. */
template <class T> __global__ void __launch_bounds__(BLOCK) reduce_columns(JOB(reduce_job)) {
    using M = sum_of<T>;
    constexpr int W = LANES<T>;
    __shared__ M partial[W][BLOCK];
    T identity = bits_as<T>(job.identity.aligned);
    int height = job.groups.threads;
    int width = blockDim.x >> job.groups.shift;
    int x = threadIdx.x % width;
    int y = threadIdx.x / width;
    ROLLED for (int64_t item = (int64_t)blockIdx.x * width + x; item - x < job.groups.rows.items;
                item += (int64_t)gridDim.x * width) {
        place<4> at(job.groups.rows, item);
        int columns =
            item < job.groups.rows.items ? at_most<W>(job.columns - at.offset[COLUMN]) : 0;
        int64_t terms = columns ? dt_min(job.segment, job.terms - at.offset[START]) : 0;
        const char *from = job.in + at.offset[IN] + y * job.stride;
        M sums[W];
        UNROLLED for (int i = 0; i < W; i++) {
            sums[i] = convert<M>(identity);
        }
        ROLLED for (int64_t left = (terms - y + height - 1) >> job.groups.shift; left > 0;
                    left -= BATCH) {
            pack<T> packs[BATCH] = {};
            UNROLLED for (int p = 0; p < BATCH; p++, from += height * job.stride) {
                if (p < left) {
                    packs[p].load(from, job.column_stride[IN], columns);
                }
            }
            accumulate(sums, packs, at_most<BATCH>(left), job.reduction);
        }
        UNROLLED for (int i = 0; i < W; i++) {
            partial[i][threadIdx.x] = sums[i];
        }
        __syncthreads();
        ROLLED for (int i = y; i < columns; i += height) {
            M result = partial[i][x];
            ROLLED for (int other = 1; other < height; other++) {
                result = join(job.reduction, result, partial[i][other * width + x]);
            }
            store_one(job.out + at.offset[OUT] + i * job.column_stride[OUT], job.out_dtype,
                      divided(result, job.divisor));
        }
        __syncthreads();
    }
}

struct kernels {
    void (*rows)(reduce_job);
    void (*columns)(reduce_job);
    int lanes;
};

template <class T> constexpr kernels KERNELS = {reduce_rows<T>, reduce_columns<T>, LANES<T>};

/* The other integers are copied to int32 first. */
kernels kernels_for(dt_dtype dtype) {
    switch (dtype) {
    case DT_BOOL:
        return KERNELS<boolean>;
    case DT_INT32:
        return KERNELS<int32_t>;
    case DT_INT64:
        return KERNELS<int64_t>;
    case DT_FLOAT16:
        return KERNELS<float16>;
    case DT_BFLOAT16:
        return KERNELS<bfloat16>;
    case DT_FLOAT32:
        return KERNELS<float>;
    case DT_FLOAT64:
        return KERNELS<double>;
    default:
        return KERNELS<dt_complex>;
    }
}

/* What is left to do. The loops to reduce are those along which `out` has a stride of 0. */
struct progress {
    dt_loops loops;
    const char *in;
    dt_dtype dtype;
};

void remove_loop(dt_loops *loops, int loop) {
    if (loops->count == 1) {
        loops->size[0] = 1;
        memset(loops->stride[0], 0, sizeof loops->stride[0]);
        return;
    }
    loops->count--;
    for (; loop < loops->count; loop++) {
        loops->size[loop] = loops->size[loop + 1];
        memcpy(loops->stride[loop], loops->stride[loop + 1], sizeof loops->stride[loop]);
    }
}

/* The longest loop to reduce, or -1; and how many there are. */
int find_terms(const dt_loops *loops, int *count) {
    int longest = -1;
    *count = 0;
    for (int loop = 0; loop < loops->count; loop++) {
        if (loops->stride[loop][OUT] == 0) {
            longest = longest < 0 || loops->size[loop] > loops->size[longest] ? loop : longest;
            ++*count;
        }
    }
    return longest;
}

int64_t segment_length(const dt_loops *loops, int along, int lanes) {
    int64_t terms = loops->size[along];
    int64_t results = dt_loops_numel(loops) / terms;
    int64_t blocks = along == 0 ? results : dt_ceil_div(results, WARP * lanes);
    int64_t most = along == 0 ? terms / SHORTEST_ROW_SEGMENT
                              : dt_min(terms / SHORTEST_COLUMN_SEGMENT, SHORTEST_COLUMN_SEGMENT);
    int64_t segments = dt_min(ENOUGH_BLOCKS / blocks, most);
    int64_t multiple = along == 0 ? BLOCK * lanes : WARP; /* keeps segments aligned */
    return segments < 2 ? terms : dt_ceil_div(terms, segments * multiple) * multiple;
}

dt_status launch_columns(reduce_job *job, dt_loops loops, kernels of_dtype) {
    job->columns = loops.size[0];
    job->column_stride[IN] = loops.stride[0][IN];
    job->column_stride[OUT] = loops.stride[0][OUT];
    loops.stride[0][COLUMN] = 1;
    dt_loops_widen(&loops, of_dtype.lanes);
    dt_sweep_init(&job->groups.rows, &loops, 1);
    int64_t items = job->groups.rows.items;
    int height = power_of_two(dt_ceil_div(job->segment, BATCH), BLOCK / power_of_two(items, WARP));
    int width = power_of_two(items, BLOCK / height);
    job->groups.threads = height;
    job->groups.shift = __builtin_ctz(height);
    return launch("reduce", of_dtype.columns, dt_ceil_div(items, width), width * height, *job);
}

/* Reduces one loop, into `out` if that is the last step and otherwise into scratch memory. */
dt_status reduce_loop(progress *state, int along, bool only, reduce_job *job, scratch *memory) {
    kernels of_dtype = kernels_for(state->dtype);
    int size = dt_dtype_size(state->dtype);
    dt_loops *loops = &state->loops;
    job->in = state->in;
    job->identity = dt_scalar_pack(dt_identity(job->reduction, state->dtype), state->dtype);
    job->terms = loops->size[along];
    job->stride = loops->stride[along][IN];
    job->segment = segment_length(loops, along, of_dtype.lanes);
    loops->size[along] = dt_ceil_div(job->terms, job->segment);
    loops->stride[along][IN] *= job->segment;
    dt_loops step = *loops;
    step.stride[along][START] = job->segment;
    state->in = nullptr;
    if (!only || loops->size[along] > 1) {
        bool whole = dt_dtype_kind(state->dtype) <= DT_KIND_INTEGER;
        state->dtype = job->out_dtype = whole ? (dt_dtype)DT_INT64 : dt_math_dtype(state->dtype);
        int64_t bytes = dt_dtype_size(state->dtype);
        for (int loop = 0; loop < loops->count; bytes *= loops->size[loop++]) {
            loops->stride[loop][IN] = step.stride[loop][OUT] = bytes;
        }
        DT_TRY(memory->take(bytes, &job->out));
        state->in = job->out;
        job->divisor = 1;
    }
    if (loops->size[along] == 1) {
        remove_loop(loops, along);
        remove_loop(&step, along);
    }
    if (along > 0) {
        return launch_columns(job, step, of_dtype);
    }
    job->groups = plan_groups(&step, job->segment, size, of_dtype.lanes, &job->stride, 1);
    return launch_groups("reduce", of_dtype.rows, *job);
}

/* Copies `in` if no kernel reads its dtype, or if converting it to out's might change a value. */
dt_status prepare(scratch *memory, dt_array *in, dt_dtype out_dtype) {
    dt_dtype math = dt_math_dtype(out_dtype);
    bool widens = math == DT_INT64 && dt_dtype_kind(in->dtype) <= DT_KIND_INTEGER;
    if (!widens && dt_math_dtype(in->dtype) != math) {
        DT_TRY(dt_scratch_stage(memory, in, math));
    }
    if (dt_dtype_kind(in->dtype) == DT_KIND_INTEGER && dt_dtype_size(in->dtype) < 4) {
        DT_TRY(dt_scratch_stage(memory, in, DT_INT32));
    }
    return DT_OK;
}

} // namespace

dt_status dt_cuda_reduce(dt_reduction reduction, int64_t divisor, const dt_array *out,
                         const dt_array *in) {
    DT_TRY(dt_check_reduction(reduction, out->dtype));
    if (reduction == DT_AVG && dt_dtype_kind(out->dtype) < DT_KIND_FLOAT) {
        return dt_undefined_reduction(reduction, out->dtype);
    }
    divisor = reduction == DT_AVG ? divisor : 1;
    if (dt_array_numel(in) == 0) {
        return dt_cuda_fill(out, dt_empty_reduction(reduction, divisor, out->dtype));
    }
    scratch memory;
    dt_array terms = *in;
    DT_TRY(prepare(&memory, &terms, out->dtype));
    dt_array results = dt_broadcast_ones(out);
    progress state = {loops_over(DT_EVERY_DIM, &terms, &results), (const char *)terms.data,
                      terms.dtype};
    while (state.in) {
        int count = 0;
        int along = find_terms(&state.loops, &count);
        if (along < 0) { /* every result has one term */
            dt_array operands[2] = {terms, {&divisor, DT_INT64, 0, true, {}, {}, nullptr}};
            return divisor == 1
                       ? dt_cuda_copy(out, &terms)
                       : dt_cuda_map(DT_FORMULA_div, dt_math_dtype(out->dtype), out, operands);
        }
        reduce_job job = {};
        job.out = (char *)out->data;
        job.out_dtype = out->dtype;
        job.reduction = reduction;
        job.divisor = divisor;
        DT_TRY(reduce_loop(&state, along, count == 1, &job, &memory));
    }
    return DT_OK;
}
