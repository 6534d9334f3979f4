/* Writing slices at ids. Where an id is repeated, only its last slice is written, so that no two
 * threads write one element. */
#include "device/cuda/kernels/elements.cuh"

using namespace dt;

namespace {

/* The parameters. */
enum {
    X,
    DIM,
    IDS,
    SOURCE
};

/* The operands of the sweep. */
enum {
    FROM,
    TO,   /* the first slice */
    PLACE /* among the ids */
};

struct write_job {
    dt_sweep sweep; /* over the source */
    const char *source;
    char *out;
    int64_t step; /* from one slice of out to the next */

    const char *ids; /* NULL for the one id `number` */
    int64_t number;
    dt_dtype id_dtype;
    int64_t id_step;
    int64_t count;

    /* For each slice that is held, how many ids follow its last one. NULL if there is one id. */
    unsigned long long *following;
    dt_held held;
    dt_cuda_fault *fault;
};

DEVICE int64_t slice_at(const write_job &job, int64_t place) {
    int64_t id = job.ids
                     ? load_one<int64_t, any_integer>(job.ids + place * job.id_step, job.id_dtype)
                     : job.number;
    return find_id(job.held, id, job.fault);
}

__global__ void __launch_bounds__(BLOCK) find_last_ids(JOB(write_job)) {
    FOR_EACH_ITEM (item, job.count) {
        int64_t slice = slice_at(job, item);
        if (slice >= 0) {
            atomicMin(&job.following[slice], (unsigned long long)(job.count - 1 - item));
        }
    }
}

template <class Unit> __global__ void __launch_bounds__(BLOCK) write_at_ids(JOB(write_job)) {
    FOR_EACH_ITEM (item, job.sweep.items) {
        place<3> at(job.sweep, item);
        int64_t slice = slice_at(job, at.offset[PLACE]);
        if (slice >= 0 &&
            (!job.following || (int64_t)job.following[slice] == job.count - 1 - at.offset[PLACE])) {
            *(Unit *)(job.out + at.offset[TO] + slice * job.step) =
                *(const Unit *)(job.source + at.offset[FROM]);
        }
    }
}

dt_status resolve_repeats(write_job *job, scratch *memory, int64_t slices) {
    DT_TRY(memory->take(slices, &job->following));
    dt_array following = {job->following, DT_INT64, 1, false, {slices}, {1}, nullptr};
    DT_TRY(dt_cuda_fill(&following, dt_element{INT64_MAX}));
    return launch_items("index_copy", find_last_ids, job->count, *job);
}

/* Gives the size of the units that the job moves. */
int plan_sweep(write_job *job, const dt_array *out, const dt_array *source, int dim) {
    dt_array slice = *out;
    slice.stride[dim] = 0;
    dt_array places = {nullptr, DT_UINT8, out->ndim, false,
                       {},      {},       nullptr}; /* offsets without memory */
    places.stride[dim] = 1;
    dt_loops loops = loops_over(DT_EVERY_DIM, source, &slice, &places);
    int size = dt_dtype_size(out->dtype);
    int unit = size;
    if (loops.stride[0][FROM] == size && loops.stride[0][TO] == size &&
        loops.stride[0][PLACE] == 0) {
        unit = (int)dt_min(dt_loops_unit(&loops, size, source->data, out->data),
                           dt_alignment(job->step));
        dt_loops_widen(&loops, unit / size);
    }
    dt_sweep_init(&job->sweep, &loops, 1);
    return unit;
}

dt_status index_copy(dt_launch *work) {
    const dt_array *out = work->results;
    const dt_array *ids = &work->inputs[IDS];
    const dt_array *source = &work->inputs[SOURCE];
    int dim = (int)(work->numbers[DIM].integer + out->ndim) % out->ndim;
    if (out->data != work->inputs[X].data) {
        DT_TRY(dt_cuda_copy(out, &work->inputs[X]));
    }
    if (source->shape[dim] == 0) {
        return DT_OK;
    }
    scratch memory;
    write_job job = {};
    job.source = (const char *)source->data;
    job.out = (char *)out->data;
    job.step = byte_stride(out, dim);
    job.ids = ids->immediate ? nullptr : (const char *)ids->data;
    job.number = work->numbers[IDS].integer;
    job.id_dtype = ids->dtype;
    job.id_step = byte_stride(ids, 0);
    job.count = source->shape[dim];
    DT_TRY(dt_held_init(&job.held, &memory, work->result_piece, dim));
    job.fault = dt_cuda_watch_faults();
    int unit = plan_sweep(&job, out, source, dim);
    if (job.count > 1) {
        DT_TRY(resolve_repeats(&job, &memory, out->shape[dim]));
    }
    return with_unit_type(unit, [&](auto type) {
        return launch_items("index_copy", write_at_ids<TYPE_OF(type)>, job.sweep.items, job);
    });
}

} // namespace

DT_FAST_KERNEL(cuda, index_copy, index_copy, NULL, 0)
