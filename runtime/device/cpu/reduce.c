/* Reducing over dims, and finding where a reduction's result came from.
 *
 * Terms are joined pairwise, so rounding errors grow with the logarithm of their number. */
#include <string.h>

#include "device/cpu/cpu.h"
#include "device/cpu/fused.h"
#include "device/cpu/threads.h"
#include "device/cpu/walk.h"

enum {
    ROWS_PER_LEAF = 16,         /* joined one after another, below the pairwise tree */
    DENSE_LEAF = 1 << 14,       /* for terms that need no staging */
    SEGMENT_ELEMENTS = 1 << 17, /* the least that is worth reducing apart */
    ENOUGH_ITEMS = 64,          /* to keep every thread busy */
    LEAF_BYTES = DENSE_LEAF * sizeof(dt_element)
};

/* An item is one segment of the terms, for one strip of neighbouring results. Strips are one
 * result wide when the terms lie closer together than the results do. */
typedef struct reduce_job {
    const dt_array *in;
    const dt_cpu_fusion *prologue; /* or NULL */
    dt_array out;                  /* segment s is written `kept.numel` * s elements further on */
    dt_dtype math;
    dt_map_kernel *join;
    dt_fold_kernel *fold;
    int64_t divisor;
    dt_walk kept, terms;
    int64_t width;
    int64_t leaf; /* terms */
    int64_t strips;
    int64_t segments;
} reduce_job;

/* Gives `count` terms densely in the math dtype, from an offset in bytes. A prologue's are always
 * neighbours. */
static const void *stage_terms(const reduce_job *job, void *room, int64_t offset, int64_t stride,
                               int64_t count) {
    const dt_array *in = job->in;
    if (job->prologue) {
        dt_cpu_run_prologue(job->prologue, offset / dt_dtype_size(in->dtype), count, room,
                            job->math);
        return room;
    }
    return dt_cpu_stage(room, job->math, (char *)in->data + offset, in->dtype, stride, count);
}

static void load_terms(const reduce_job *job, void *to, int64_t offset, int64_t stride,
                       int64_t count) {
    const void *terms = stage_terms(job, to, offset, stride, count);
    if (terms != to) {
        memcpy(to, terms, (size_t)(count * dt_dtype_size(job->math)));
    }
}

static void fold_terms(const reduce_job *job, dt_element *result, char *room, int64_t base,
                       int64_t begin, int64_t end) {
    const dt_array *in = job->in;
    int64_t stride = dt_walk_stride(&job->terms, 0, in);
    int64_t size = dt_dtype_size(job->math);
    dt_walker walker;
    dt_walker_init(&walker, &job->terms, begin);
    if (dt_walker_run(&walker, end - begin) == end - begin) {
        int64_t offset = base + dt_walker_offset(&walker, in);
        job->fold(result, stage_terms(job, room, offset, stride, end - begin), end - begin);
        return;
    }
    for (int64_t done = 0; done < end - begin;) {
        int64_t run = dt_walker_run(&walker, end - begin - done);
        load_terms(job, room + done * size, base + dt_walker_offset(&walker, in), stride, run);
        dt_walker_advance(&walker, run);
        done += run;
    }
    job->fold(result, room, end - begin);
}

static void join_rows(const reduce_job *job, void *result, char *room, int64_t base, int64_t width,
                      int64_t begin, int64_t end) {
    const dt_array *in = job->in;
    int64_t stride = dt_walk_stride(&job->kept, 0, in);
    dt_walker walker;
    dt_walker_init(&walker, &job->terms, begin);
    load_terms(job, result, base + dt_walker_offset(&walker, in), stride, width);
    for (int64_t i = begin + 1; i < end; i++) {
        dt_walker_advance(&walker, 1);
        int64_t offset = base + dt_walker_offset(&walker, in);
        job->join(result, result, stage_terms(job, room, offset, stride, width), NULL, width);
    }
}

/* Leaves the result in stack[0]. The stack holds one partial result for each set bit in the
 * number of leaves so far, and carries are joined as in binary counting. `room` holds a leaf. */
static void reduce_strip(const reduce_job *job, dt_element *stack, char *room, int64_t base,
                         int64_t width, int64_t begin, int64_t end) {
    dt_element *top = stack;
    for (int64_t leaves = 1; begin < end; leaves++) {
        int64_t stop = dt_min(begin + job->leaf, end);
        if (job->width == 1) {
            fold_terms(job, top, room, base, begin, stop);
        } else {
            join_rows(job, top, room, base, width, begin, stop);
        }
        begin = stop;
        for (int64_t bits = leaves; top > stack && (bits % 2 == 0 || begin == end); bits /= 2) {
            top -= job->width;
            job->join(top, top, top + job->width, NULL, width);
        }
        top += job->width;
    }
}

static void divide(dt_dtype math, void *values, int64_t count, int64_t divisor) {
    if (math == DT_FLOAT64) {
        for (int64_t i = 0; i < count; i++) {
            ((double *)values)[i] /= (double)divisor;
        }
        return;
    }
    float *parts = values;
    for (int64_t i = 0; i < (math == DT_COMPLEX64 ? 2 * count : count); i++) {
        parts[i] = (float)(parts[i] / (double)divisor);
    }
}

static void reduce_items(const void *context, int thread, int64_t begin, int64_t end) {
    const reduce_job *job = context;
    const dt_array *out = &job->out;
    char *room = dt_cpu_workspace(thread);
    dt_element *stack = (dt_element *)(room + LEAF_BYTES);
    int64_t strips_per_run = dt_ceil_div(job->kept.size[0], job->width);
    int64_t length = job->terms.numel / job->segments;
    int64_t segment = begin / job->strips;
    int64_t strip = begin % job->strips;
    dt_walker walker;
    dt_walker_init(&walker, &job->kept,
                   strip / strips_per_run * job->kept.size[0] +
                       strip % strips_per_run * job->width);
    for (int64_t item = begin; item < end; item++) {
        int64_t width = dt_walker_run(&walker, job->width);
        int64_t stop = segment + 1 == job->segments ? job->terms.numel : (segment + 1) * length;
        reduce_strip(job, stack, room, dt_walker_offset(&walker, job->in), width, segment * length,
                     stop);
        if (job->divisor != 1) {
            divide(job->math, stack, width, job->divisor);
        }
        int64_t shift = segment * job->kept.numel * dt_dtype_size(out->dtype);
        dt_cpu_move(dt_walker_address(&walker, out) + shift, out->dtype,
                    dt_walk_stride(&job->kept, 0, out), stack, job->math, 1, width);
        dt_walker_advance(&walker, width);
        if (++strip == job->strips) {
            strip = 0;
            segment++;
            dt_walker_init(&walker, &job->kept, 0);
        }
    }
}

static void plan(reduce_job *job, dt_formula formula, int64_t divisor, const dt_array *out,
                 const dt_array *in) {
    job->in = in;
    job->prologue = NULL;
    job->out = *out;
    job->math = dt_math_dtype(out->dtype);
    job->join = dt_cpu_kernels.map[formula][job->math];
    job->fold = dt_cpu_kernels.fold[formula][job->math];
    job->divisor = divisor;
    unsigned reduced = 0;
    for (int d = 0; d < in->ndim; d++) {
        reduced |= (unsigned)(out->shape[d] == 1) << d;
    }
    dt_walk_init(&job->kept, ~reduced, in, out, 1);
    dt_walk_init(&job->terms, reduced, in, NULL, 0);
    dt_walk_follow(&job->kept, in);
    dt_walk_follow(&job->terms, in);

    int64_t across = job->kept.size[0];
    bool closer = dt_walk_stride(&job->kept, 0, in) < dt_walk_stride(&job->terms, 0, in);
    job->width = across >= 8 && (closer || job->terms.numel < 16) ? dt_min(across, DT_BLOCK) : 1;
    bool in_place = job->terms.loops == 1 && dt_walk_is_dense(&job->terms, in, job->math, 2);
    job->leaf = job->width > 1 ? ROWS_PER_LEAF : in_place ? DENSE_LEAF : DT_BLOCK;
    job->strips = job->kept.numel / across * dt_ceil_div(across, job->width);
    job->segments = 1;
}

static void run(const reduce_job *job) {
    int64_t cost = job->prologue ? job->prologue->cost : dt_dtype_size(job->math);
    dt_cpu_parallel(reduce_items, job, job->strips * job->segments,
                    job->terms.numel / job->segments * job->width * cost + 64);
}

/* Few results with many terms would leave threads idle, so the terms are cut into segments, whose
 * results are then reduced. The cuts depend on the shapes alone. */
static dt_status reduce_in_segments(reduce_job *job, dt_formula formula, int64_t segments) {
    int64_t results = job->kept.numel;
    dt_array partials = {
        NULL, job->math, 2, false, .shape = {segments, results}, .stride = {results, 1}};
    dt_array out = {job->out.data, job->out.dtype,        2,
                    false,         .shape = {1, results}, .stride = {results, 1}};
    size_t bytes = (size_t)(segments * results * dt_dtype_size(job->math));
    DT_TRY(dt_cpu_allocate(bytes, &partials.data));
    reduce_job last;
    plan(&last, formula, job->divisor, &out, &partials);
    job->out.data = partials.data;
    job->out.dtype = job->math;
    job->divisor = 1;
    job->segments = segments;
    run(job);
    run(&last);
    dt_cpu_release(partials.data, bytes);
    return DT_OK;
}

dt_status dt_cpu_reduce(dt_reduction reduction, int64_t divisor, const dt_array *out,
                        const dt_array *in) {
    dt_formula formula = dt_reduction_formula(reduction);
    DT_TRY(dt_check_reduction(reduction, out->dtype));
    if (reduction == DT_AVG && dt_dtype_kind(out->dtype) < DT_KIND_FLOAT) {
        return dt_undefined_reduction(reduction, out->dtype);
    }
    if (reduction != DT_AVG) {
        divisor = 1;
    }
    if (dt_product(in->ndim, in->shape) == 0) {
        return dt_cpu_fill(out, dt_empty_reduction(reduction, divisor, out->dtype));
    }
    reduce_job job;
    dt_cpu_fusion prologue;
    plan(&job, formula, divisor, out, in);
    job.prologue = dt_cpu_prepare_fusion(&prologue, in->fused);
    int64_t segments =
        dt_min(ENOUGH_ITEMS / job.strips, job.terms.numel * job.width / SEGMENT_ELEMENTS);
    if (segments > 1) {
        return reduce_in_segments(&job, formula, segments);
    }
    run(&job);
    return DT_OK;
}

typedef struct locate_job {
    int64_t *out;
    const dt_array *in;
    const dt_array *target;
    unsigned dims;
    const dt_piece *piece;
    dt_walk kept, terms;
} locate_job;

/* The row-major position among the local terms, or -1. */
static int64_t find_first(const locate_job *job, const char *base, const void *target) {
    const dt_array *in = job->in;
    dt_dtype math = dt_math_dtype(in->dtype);
    dt_scalar value = dt_scalar_unpack(target, job->target->dtype);
    bool nan = value.real != value.real || value.imag != value.imag;
    dt_map_kernel *matches = dt_cpu_kernels.map[nan ? DT_FORMULA_isnan : DT_FORMULA_eq][math];
    dt_buffer targets;
    dt_buffer buffer;
    uint8_t truths[DT_BLOCK];
    dt_cpu_move(&targets, math, 1, target, job->target->dtype, 0,
                dt_min(job->terms.size[0], DT_BLOCK));
    dt_walker walker;
    dt_walker_init(&walker, &job->terms, 0);
    for (int64_t done = 0; done < job->terms.numel;) {
        int64_t count = dt_walker_run(&walker, DT_BLOCK);
        const void *values = dt_cpu_stage(&buffer, math, base + dt_walker_offset(&walker, in),
                                          in->dtype, dt_walk_stride(&job->terms, 0, in), count);
        matches(&buffer, values, &targets, NULL, count);
        dt_cpu_move(truths, DT_BOOL, 1, &buffer, math, 1, count);
        const uint8_t *found = memchr(truths, 1, (size_t)count);
        if (found) {
            return done + (found - truths);
        }
        dt_walker_advance(&walker, count);
        done += count;
    }
    return -1;
}

static int64_t global_position(const locate_job *job, int64_t local) {
    int64_t position = 0;
    int64_t step = 1;
    for (int d = job->in->ndim - 1; d >= 0; d--) {
        if (job->dims >> d & 1) {
            position += dt_piece_global_index(job->piece, d, local % job->in->shape[d]) * step;
            local /= job->in->shape[d];
            step *= job->piece->global[d];
        }
    }
    return position;
}

static void locate_items(const void *context, int thread, int64_t begin, int64_t end) {
    const locate_job *job = context;
    dt_walker walker;
    (void)thread;
    dt_walker_init(&walker, &job->kept, begin);
    for (int64_t i = begin; i < end; i++) {
        int64_t local = find_first(job, dt_walker_address(&walker, job->in),
                                   dt_walker_address(&walker, job->target));
        job->out[i] = local < 0 ? INT64_MAX : global_position(job, local);
        dt_walker_advance(&walker, 1);
    }
}

dt_status dt_cpu_locate(const dt_array *out, const dt_array *in, const dt_array *target,
                        unsigned dims, const dt_piece *piece) {
    if (dt_product(in->ndim, in->shape) == 0) {
        return dt_cpu_fill(out, (dt_element){.aligned = INT64_MAX});
    }
    locate_job job = {.out = out->data, .in = in, .target = target, .dims = dims, .piece = piece};
    dt_walk_init(&job.kept, ~dims, in, target, 1);
    dt_walk_init(&job.terms, dims, in, NULL, 0);
    dt_cpu_parallel(locate_items, &job, job.kept.numel, 4 * job.terms.numel + 256);
    return DT_OK;
}
