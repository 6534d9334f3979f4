/* Between values and indices: reading and adding at ids, and finding where a value lies. */
#include "device/cuda/kernels/elements.cuh"

using namespace dt;

namespace {

constexpr int DEPTH = 4; /* loads in flight for each thread */

/* ---- take and gather ---- */

struct read_job {
    dt_sweep sweep; /* over out, the table's first slice and the ids */
    char *out;
    const char *table;
    const char *ids;
    dt_dtype id_dtype;
    int64_t step; /* from one slice of the table to the next */
    uint4 identity;
    dt_held held;
    dt_cuda_fault *fault;
};

template <class Unit> __global__ void __launch_bounds__(BLOCK) read_at_ids(JOB(read_job)) {
    FOR_EACH_ITEM (item, job.sweep.items) {
        place<3> at(job.sweep, item);
        int64_t ids[DEPTH];
        Unit units[DEPTH];
        load_some<any_integer>(ids, job.ids + at.offset[2], job.id_dtype, job.sweep.jump[2],
                               at.count);
        UNROLLED for (int i = 0; i < DEPTH; i++) {
            int64_t slice = i < at.count ? find_id(job.held, ids[i], job.fault) : -1;
            const char *first = job.table + at.offset[1] + i * job.sweep.jump[1];
            units[i] = bits_as<Unit>(job.identity);
            if (slice >= 0) {
                units[i] = *(const Unit *)(first + slice * job.step);
            }
        }
        UNROLLED for (int i = 0; i < DEPTH; i++) {
            if (i < at.count) {
                *(Unit *)(job.out + at.offset[0] + i * job.sweep.jump[0]) = units[i];
            }
        }
    }
}

/* `slice` and `ids` have strides for each of out's dims. */
dt_status read(const dt_array *out, const dt_array *slice, int64_t step, const dt_array *ids,
               const dt_piece *piece, int dim) {
    int size = dt_dtype_size(out->dtype);
    dt_loops loops = loops_over(DT_EVERY_DIM, out, slice, ids);
    int unit = size;
    if (loops.stride[0][1] == size && loops.stride[0][2] == 0) {
        unit = (int)dt_min(dt_loops_unit(&loops, size, out->data, slice->data), dt_alignment(step));
        dt_loops_widen(&loops, unit / size);
    }
    scratch memory;
    read_job job;
    dt_sweep_init(&job.sweep, &loops, DEPTH);
    job.out = (char *)out->data;
    job.table = (const char *)slice->data;
    job.ids = (const char *)ids->data;
    job.id_dtype = ids->dtype;
    job.step = step;
    job.identity = repeated(dt_scalar_pack(dt_identity(DT_SUM, out->dtype), out->dtype), size);
    DT_TRY(dt_held_init(&job.held, &memory, piece, dim));
    job.fault = dt_cuda_watch_faults();
    return with_unit_type(unit, [&](auto type) {
        return launch_items("take", read_at_ids<TYPE_OF(type)>, job.sweep.items, job);
    });
}

/* ---- put and scatter ----
 *
 * A stable sort brings equal ids together, in their own order. One thread then adds up each such
 * run, so no sum needs an atomic, and each has the order that it has on the CPU. */

/* For each place in the sorted ids. */
struct run {
    int64_t length; /* 0 unless a run starts here, and the piece holds its id */
    int64_t slice;
};

/* Dense arrays: values [outer, count, inner] and out [outer, held, inner]. The ids, their order and
 * their runs have the shape of the values, or only [count] if they are `shared`. */
struct add_job {
    char *out;
    const char *values;
    const int64_t *ids;
    const int64_t *order;
    run *runs;
    dt_dtype out_dtype, dtype;
    int out_size, size;
    bool shared;
    int64_t id_count, value_count;
    int64_t slices; /* of out */
    dt_divider count, inner;
    dt_held held;
    dt_cuda_fault *fault;
};

__global__ void __launch_bounds__(BLOCK) find_runs(JOB(add_job)) {
    int64_t step = job.shared ? 1 : job.inner.value;
    FOR_EACH_ITEM (item, job.id_count) {
        int64_t line = item;
        if (!job.shared) {
            divide(line, job.inner);
        }
        int64_t start = divide(line, job.count);
        int64_t base = item - start * step;
        auto sorted = [&](int64_t i) { return job.ids[base + job.order[base + i * step] * step]; };
        int64_t id = sorted(start);
        int64_t slice =
            start > 0 && sorted(start - 1) == id ? -1 : find_id(job.held, id, job.fault);
        int64_t length = 0;
        if (slice >= 0) { /* a bisection that tries the next place first, as most runs are short */
            int64_t last = start;
            int64_t end = job.count.value;
            ROLLED for (int64_t probe = start + 1; probe < end;
                        probe = last + (end - last + 1) / 2) {
                (sorted(probe) == id ? last : end) = probe;
            }
            length = end - start;
        }
        job.runs[item] = {length, slice};
    }
}

template <class M> __global__ void __launch_bounds__(BLOCK) add_runs(JOB(add_job)) {
    int64_t step = job.shared ? 1 : job.inner.value;
    FOR_EACH_ITEM (item, job.value_count) {
        int64_t outer = item;
        int64_t inner = divide(outer, job.inner);
        int64_t start = divide(outer, job.count);
        run mine = job.runs[job.shared ? start : item];
        if (mine.length == 0) {
            continue;
        }
        const int64_t *order = job.order + (job.shared ? start : item);
        const char *line = job.values + (item - start * job.inner.value) * job.size;
        M sum = 0;
        any_dtype::choose(job.dtype, [&](auto type) {
            using T = TYPE_OF(type);
            if constexpr (is<M, int64_t> ? std::is_integral_v<T> : is<M, math_of<T>>) {
                _Pragma("unroll 4") for (int64_t i = 0; i < mine.length; i++) {
                    sum =
                        add(sum, convert<M>(((const T *)line)[order[i * step] * job.inner.value]));
                }
            }
        });
        int64_t index = (outer * job.slices + mine.slice) * job.inner.value + inner;
        store_one(job.out + index * job.out_size, job.out_dtype, sum);
    }
}

dt_status add_at_ids(const dt_array *out, dt_array values, dt_array ids, int dim,
                     const dt_piece *piece, bool shared) {
    DT_TRY(dt_cuda_fill(out, dt_element()));
    if (dt_array_numel(&ids) == 0) {
        return DT_OK;
    }
    scratch memory;
    if (!dt_array_is_dense(&values)) {
        DT_TRY(dt_scratch_stage(&memory, &values, values.dtype));
    }
    if (!dt_array_is_dense(&ids) || ids.dtype != DT_INT64) {
        DT_TRY(dt_scratch_stage(&memory, &ids, DT_INT64));
    }
    if (shared) {
        ids = {ids.data, DT_INT64, 1, false, {dt_array_numel(&ids)}, {1}, nullptr};
    }
    dt_array order = ids;
    DT_TRY(dt_scratch_array(&memory, &order, DT_INT64));
    DT_TRY(dt_cuda_sort(&order, &ids, shared ? 0 : dim, false));

    add_job job;
    job.out = (char *)out->data;
    job.values = (const char *)values.data;
    job.ids = (const int64_t *)ids.data;
    job.order = (const int64_t *)order.data;
    job.out_dtype = out->dtype;
    job.dtype = values.dtype;
    job.out_size = dt_dtype_size(out->dtype);
    job.size = dt_dtype_size(values.dtype);
    job.shared = shared;
    job.id_count = dt_array_numel(&ids);
    job.value_count = dt_array_numel(&values);
    job.slices = out->shape[dim];
    job.count = dt_make_divider(ids.shape[shared ? 0 : dim]);
    job.inner = dt_make_divider(dt_product(out->ndim - dim - 1, out->shape + dim + 1));
    DT_TRY(memory.take(job.id_count, &job.runs));
    DT_TRY(dt_held_init(&job.held, &memory, piece, dim));
    job.fault = dt_cuda_watch_faults();
    DT_TRY(launch_items("put", find_runs, job.id_count, job));
    auto kernel = dt_dtype_kind(job.dtype) == DT_KIND_INTEGER ? add_runs<int64_t>
                  : job.dtype == DT_FLOAT64                   ? add_runs<double>
                                                              : add_runs<float>;
    return launch_items("put", kernel, job.value_count, job);
}

/* ---- locate ---- */

template <class M> constexpr int LOCATE_DEPTH = sizeof(M) == 4 ? 8 : 4;

struct locate_job {
    dt_sweep sweep; /* over in, the target, out, and the local index over the dims */
    const char *in;
    const char *target;
    char *out;
    dt_dtype dtype, target_dtype;
};

template <class M> DEVICE bool matches(M a, M b) {
    if constexpr (is<M, dt_complex>) {
        return dt_isnan_complex64(b).real ? dt_isnan_complex64(a).real : dt_eq_complex64(a, b).real;
    } else if constexpr (is<M, int64_t>) {
        return a == b;
    } else {
        return a == b || (a != a && b != b);
    }
}

/* The least of some integers is the same in any order. */
template <class M> __global__ void __launch_bounds__(BLOCK) find_matches(JOB(locate_job)) {
    constexpr int N = LOCATE_DEPTH<M>;
    const int64_t *jump = job.sweep.jump;
    FOR_EACH_ITEM (item, job.sweep.items) {
        place<4> at(job.sweep, item);
        M targets[N];
        M values[N];
        load_some(targets, job.target + at.offset[1], job.target_dtype, jump[1], at.count);
        load_some(values, job.in + at.offset[0], job.dtype, jump[0], at.count);
        unsigned found = 0;
        UNROLLED for (int i = 0; i < N; i++) {
            found |= (unsigned)(i < at.count && matches(values[i], targets[i])) << i;
        }
        ROLLED for (int i = 0; found >> i; i++) {
            auto *first = (unsigned long long *)(job.out + at.offset[2] + i * jump[2]);
            unsigned long long index = at.offset[3] + i * jump[3];
            /* Looking first spares most atomics when there are many ties. */
            if (found >> i & 1 && index < *(volatile unsigned long long *)first) {
                atomicMin(first, index);
            }
        }
    }
}

struct renumber_job {
    int64_t *indices;
    int64_t count;
    int dims; /* last first */
    dt_divider shape[DT_MAX_DIMS];
    dt_held held[DT_MAX_DIMS];
};

__global__ void __launch_bounds__(BLOCK) make_global(JOB(renumber_job)) {
    FOR_EACH_ITEM (item, job.count) {
        int64_t local = job.indices[item];
        if (local == INT64_MAX) {
            continue;
        }
        int64_t global = 0;
        int64_t step = 1;
        ROLLED for (int d = 0; d < job.dims; step *= job.held[d++].global) {
            global += global_run(job.held[d], divide(local, job.shape[d])).lo * step;
        }
        job.indices[item] = global;
    }
}

dt_status renumber(const dt_array *out, unsigned dims, const dt_piece *piece, scratch *memory) {
    renumber_job job = {};
    job.indices = (int64_t *)out->data;
    job.count = dt_array_numel(out);
    bool whole = true;
    for (int d = out->ndim - 1; d >= 0; d--) {
        if (dims >> d & 1) {
            whole = whole && piece->shape[d] == piece->global[d];
            job.shape[job.dims] = dt_make_divider(piece->shape[d]);
            DT_TRY(dt_held_init(&job.held[job.dims++], memory, piece, d));
        }
    }
    return whole ? (dt_status)DT_OK : launch_items("locate", make_global, job.count, job);
}

} // namespace

dt_status dt_cuda_take(const dt_array *out, const dt_array *table, const dt_array *ids, int dim,
                       const dt_piece *piece) {
    dt_array slice = *table;
    dt_array spread_ids = *ids;
    for (int d = 0; d < out->ndim; d++) {
        bool of_ids = d >= dim && d < dim + ids->ndim;
        slice.stride[d] = of_ids ? 0 : table->stride[d < dim ? d : d + 1 - ids->ndim];
        spread_ids.stride[d] = of_ids ? ids->stride[d - dim] : 0;
    }
    return read(out, &slice, byte_stride(table, dim), &spread_ids, piece, dim);
}

dt_status dt_cuda_gather(const dt_array *out, const dt_array *table, const dt_array *ids, int dim,
                         const dt_piece *piece) {
    dt_array slice = *table;
    slice.stride[dim] = 0;
    return read(out, &slice, byte_stride(table, dim), ids, piece, dim);
}

dt_status dt_cuda_put(const dt_array *out, const dt_array *values, const dt_array *ids, int dim,
                      const dt_piece *piece) {
    return add_at_ids(out, *values, *ids, dim, piece, true);
}

dt_status dt_cuda_scatter(const dt_array *out, const dt_array *values, const dt_array *ids, int dim,
                          const dt_piece *piece) {
    return add_at_ids(out, *values, *ids, dim, piece, false);
}

dt_status dt_cuda_locate(const dt_array *out, const dt_array *in, const dt_array *target,
                         unsigned dims, const dt_piece *piece) {
    DT_TRY(dt_cuda_fill(out, dt_element{INT64_MAX}));
    if (dt_array_numel(in) == 0) {
        return DT_OK;
    }
    scratch memory;
    dt_array targets = *target;
    if (dt_math_dtype(target->dtype) != dt_math_dtype(in->dtype)) {
        DT_TRY(dt_scratch_stage(&memory, &targets, dt_math_dtype(in->dtype)));
    }
    targets = dt_broadcast_ones(&targets);
    dt_array results = dt_broadcast_ones(out);
    dt_array indices = {nullptr, DT_UINT8, in->ndim, false,
                        {},      {},       nullptr}; /* offsets without memory */
    int64_t step = 1;
    for (int d = in->ndim - 1; d >= 0; d--) {
        indices.stride[d] = dims >> d & 1 ? step : 0;
        step *= dims >> d & 1 ? in->shape[d] : 1;
    }
    dt_loops loops = loops_over(DT_EVERY_DIM, in, &targets, &results, &indices);
    locate_job job;
    job.in = (const char *)in->data;
    job.target = (const char *)targets.data;
    job.out = (char *)out->data;
    job.dtype = in->dtype;
    job.target_dtype = targets.dtype;
    DT_TRY(with_wide_type(in->dtype, [&](auto type) {
        using M = TYPE_OF(type);
        dt_sweep_init(&job.sweep, &loops, LOCATE_DEPTH<M>);
        return launch_items("locate", find_matches<M>, job.sweep.items, job);
    }));
    return renumber(out, dims, piece, &memory);
}
