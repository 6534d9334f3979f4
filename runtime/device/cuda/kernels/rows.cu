/* Softmax and normalization: kernels that need a whole row at once. A row of up to 16 KiB is read
 * from memory once. */
#include <float.h>

#include "device/cuda/kernels/groups.cuh"
#include "device/fused.h"

using namespace dt;

namespace {

/* The operands of the sweep. */
enum {
    IN,
    OUT,
    GRAD
};

/* The blocks that a multiprocessor should have registers for. Left to itself, ptxas may spill. */
template <class T, class P = T> constexpr int RESIDENT = is<T, P> && !is<T, double> ? 4 : 3;

struct parameter {
    const char *data; /* or NULL */
    int64_t stride;
};

struct rows_job {
    grouping groups;
    char *data[3];
    int64_t stride[3]; /* along a row */
    int64_t length;
    const char *terms[2]; /* of a norm whose prologue is their sum; otherwise NULL */
    parameter weight, bias;
    attribute<double> epsilon;
    bool center;
    bool logarithm;
};

template <class T, int N>
DEVICE row_part<T> part_of(const rows_job &job, const share<LANES<T>> &mine, const place<N> &at,
                           int operand) {
    return {mine, job.data[operand] + at.offset[operand], job.stride[operand]};
}

/* Of the elements that one thread has seen. */
template <class M> struct exponentials {
    M best;
    M total; /* of exp(x - best) */
};

template <class T> DEVICE exponentials<math_of<T>> add_exponentials(row_reader<T> &in) {
    using M = math_of<T>;
    constexpr int W = LANES<T>;
    M best = -INFINITY;
    M total = 0;
    FOR_EACH_BATCH (start, in.part.mine) {
        in.fetch(start, true);
        M before = best;
        in.visit(start, [&](M(&x)[W], int) {
            UNROLLED for (int i = 0; i < W; i++) {
                best = larger(best, x[i]);
            }
        });
        M shift = shift_for(best);
        M sum = 0;
        in.visit(start, [&](M(&x)[W], int) {
            UNROLLED for (int i = 0; i < W; i++) {
                sum += exponential(x[i] - shift);
            }
        });
        total = total * exponential(before - shift) + sum;
    }
    return {best, total};
}

template <class T> __global__ void __launch_bounds__(BLOCK, RESIDENT<T>) softmax(JOB(rows_job)) {
    using M = math_of<T>;
    constexpr int W = LANES<T>;
    FOR_EACH_ROW (row, job.groups) {
        place<2> at(job.groups.rows, row);
        share<W> mine(job.groups, row, job.length);
        row_part<T> out = part_of<T>(job, mine, at, OUT);
        row_reader<T> in = {part_of<T>(job, mine, at, IN), convert<T>(-INFINITY)};
        exponentials<M> own = add_exponentials(in);
        M largest = group_largest(own.best, job.groups.threads);
        M total = group_sum(own.total * exponential(own.best - largest), job.groups.threads);
        M scale = job.logarithm ? (M)log(total) : 1 / total;
        FOR_EACH_BATCH (start, mine) {
            in.fetch(start, false);
            in.visit(start, [&](M(&x)[W], int p) {
                UNROLLED for (int i = 0; i < W; i++) {
                    x[i] -= largest;
                    x[i] = job.logarithm ? x[i] - scale : exponential(x[i]) * scale;
                }
                out.store(start + p, x);
            });
        }
    }
}

/* For a matrix of logits: see ops/losses/chunked_logits.c. The vectors have an entry for each row.
 */
struct logits_job : rows_job {
    parameter ids;
    parameter vectors[3];
};

template <class M> DEVICE M &entry_of(parameter vector, int64_t row) {
    return *(M *)(vector.data + row * vector.stride);
}

/* It writes the vectors: shift, total, picked. */
template <class T>
__global__ void __launch_bounds__(BLOCK, RESIDENT<T>) softmax_statistics(JOB(logits_job)) {
    using M = math_of<T>;
    FOR_EACH_ROW (row, job.groups) {
        place<1> at(job.groups.rows, row);
        share<LANES<T>> mine(job.groups, row, job.length);
        row_reader<T> in = {part_of<T>(job, mine, at, IN), convert<T>(-INFINITY)};
        exponentials<M> own = add_exponentials(in);
        M lowest = is<M, float> ? (M)-FLT_MAX : (M)-DBL_MAX;
        M shift = larger(group_largest(own.best, job.groups.threads), lowest);
        M total = group_sum(own.total * exponential(own.best - shift), job.groups.threads);
        if (mine.first == 0 && mine.packs > 0) {
            int64_t id = entry_of<int64_t>(job.ids, row);
            parameter logits = {in.part.first, job.stride[IN]};
            entry_of<M>(job.vectors[0], row) = shift;
            entry_of<M>(job.vectors[1], row) = total;
            entry_of<M>(job.vectors[2], row) =
                id >= 0 && id < job.length ? convert<M>(entry_of<T>(logits, id)) : 0;
        }
    }
}

/* It reads the vectors: shift, factor, hit. */
template <class T>
__global__ void __launch_bounds__(BLOCK, RESIDENT<T>) softmax_gradients(JOB(logits_job)) {
    using M = math_of<T>;
    constexpr int W = LANES<T>;
    FOR_EACH_ROW (row, job.groups) {
        place<2> at(job.groups.rows, row);
        share<W> mine(job.groups, row, job.length);
        if (mine.packs == 0) {
            continue;
        }
        row_part<T> out = part_of<T>(job, mine, at, OUT);
        row_reader<T> in = {part_of<T>(job, mine, at, IN), T()};
        int64_t target = entry_of<int64_t>(job.ids, row) - mine.first;
        M shift = entry_of<M>(job.vectors[0], row);
        M factor = entry_of<M>(job.vectors[1], row);
        M hit = entry_of<M>(job.vectors[2], row);
        FOR_EACH_BATCH (start, mine) {
            in.fetch(start, true);
            in.visit(start, [&](M(&x)[W], int p) {
                int64_t in_pack = target - (int64_t)(start + p) * mine.span;
                UNROLLED for (int i = 0; i < W; i++) {
                    x[i] = exponential(x[i] - shift) * factor;
                    x[i] -= in_pack == (i << mine.shift) ? hit : 0;
                }
                out.store(start + p, x);
            });
        }
    }
}

/* A row is normalized as (x - mean) * factor. */
template <class M> struct moments {
    M mean;
    M factor;
};

/* The variance is taken about the mean, which loses nothing to cancellation. */
template <class T> DEVICE moments<math_of<T>> measure(const rows_job &job, row_reader<T> &in) {
    using M = math_of<T>;
    constexpr int W = LANES<T>;
    M mean = 0;
    M moment = 0;
    ROLLED for (int pass = 0; pass <= job.center; pass++) {
        bool square = pass == job.center;
        M sum = 0;
        mean = moment;
        FOR_EACH_BATCH (start, in.part.mine) {
            in.fetch(start, pass == 0);
            in.visit(start, [&](M(&x)[W], int p) {
                int count = in.part.mine.count(start + p);
                M part = 0;
                UNROLLED for (int i = 0; i < W; i++) {
                    M offset = x[i] - mean;
                    part = i < count ? fma(offset, square ? offset : 1, part) : part;
                }
                sum += part;
            });
        }
        moment = group_sum(sum, job.groups.threads) / (M)job.length;
    }
    if (job.epsilon.is_mine_to_check() && job.epsilon.get() < 0) {
        report(job.epsilon.fault, DT_CUDA_BAD_EPS, 0, 0);
    }
    return {mean, 1 / (M)sqrt(moment + (M)job.epsilon.get())};
}

template <class P, class M, int W, class F>
DEVICE void apply_parameter(M (&x)[W], const share<W> &mine, parameter of, int number, F apply) {
    if (of.data) {
        M values[W];
        row_part<P, W>(mine, of.data, of.stride).load(number).unpack(values);
        UNROLLED for (int i = 0; i < W; i++) {
            x[i] = apply(x[i], values[i]);
        }
    }
}

template <class P, class M, int W>
DEVICE void weigh(M (&x)[W], const share<W> &mine, parameter weight, int number) {
    apply_parameter<P>(x, mine, weight, number, [](M a, M b) { return a * b; });
}

/* Writes the row that is to be normalized. Each thread will read back only its own elements. */
template <class T>
DEVICE void add_terms(const rows_job &job, const row_part<T> &sum, int64_t offset) {
    using M = math_of<T>;
    constexpr int W = LANES<T>;
    row_reader<T> a = {{sum.mine, job.terms[0] + offset, sizeof(T)}, T()};
    row_reader<T> b = {{sum.mine, job.terms[1] + offset, sizeof(T)}, T()};
    FOR_EACH_BATCH (start, sum.mine) {
        a.fetch(start, true);
        b.fetch(start, true);
        a.visit(start, [&](M(&x)[W], int p) {
            M y[W];
            b.packs[p].unpack(y);
            UNROLLED for (int i = 0; i < W; i++) {
                x[i] += y[i];
            }
            sum.store(start + p, x);
        });
    }
}

/* P is the type of the weight and the bias. */
template <class T, class P, bool ADDS = false>
__global__ void __launch_bounds__(BLOCK, ADDS ? 3 : RESIDENT<T, P>) normalize(JOB(rows_job)) {
    using M = math_of<T>;
    constexpr int W = LANES<T>;
    FOR_EACH_ROW (row, job.groups) {
        place<2> at(job.groups.rows, row);
        share<W> mine(job.groups, row, job.length);
        if constexpr (ADDS) {
            add_terms(job, part_of<T>(job, mine, at, IN), at.offset[IN]);
        }
        row_part<T> out = part_of<T>(job, mine, at, OUT);
        row_reader<T> in = {part_of<T>(job, mine, at, IN), T()};
        moments<M> of = measure(job, in);
        FOR_EACH_BATCH (start, mine) {
            in.fetch(start, false);
            in.visit(start, [&](M(&x)[W], int p) {
                UNROLLED for (int i = 0; i < W; i++) {
                    x[i] = (x[i] - of.mean) * of.factor;
                }
                weigh<P>(x, mine, job.weight, start + p);
                apply_parameter<P>(x, mine, job.bias, start + p, [](M a, M b) { return a + b; });
                out.store(start + p, x);
            });
        }
    }
}

/* With y for the normalized row and g for grad * weight: (g - mean(g) - y mean(g y)) * factor. The
 * first pass finds the two means, and the second writes. */
template <class T, class P>
__global__ void __launch_bounds__(BLOCK, 2) normalize_backward(JOB(rows_job)) {
    using M = math_of<T>;
    constexpr int W = LANES<T>;
    FOR_EACH_ROW (row, job.groups) {
        place<3> at(job.groups.rows, row);
        share<W> mine(job.groups, row, job.length);
        row_part<T> out = part_of<T>(job, mine, at, OUT);
        row_reader<T> in = {part_of<T>(job, mine, at, IN), T()};
        row_reader<T> grad = {part_of<T>(job, mine, at, GRAD), T()};
        moments<M> of = measure(job, in);
        M shift = 0;
        M slope = 0;
        ROLLED for (int pass = 0; pass < 2; pass++) {
            FOR_EACH_BATCH (start, mine) {
                in.fetch(start, false);
                grad.fetch(start, pass == 0);
                in.visit(start, [&](M(&y)[W], int p) {
                    M g[W];
                    grad.packs[p].unpack(g);
                    weigh<P>(g, mine, job.weight, start + p);
                    UNROLLED for (int i = 0; i < W; i++) {
                        y[i] = (y[i] - of.mean) * of.factor;
                    }
                    if (pass == 0) {
                        int count = mine.count(start + p);
                        UNROLLED for (int i = 0; i < W; i++) {
                            shift += g[i];
                            slope = i < count ? fma(g[i], y[i], slope) : slope;
                        }
                        return;
                    }
                    UNROLLED for (int i = 0; i < W; i++) {
                        g[i] = fma(-y[i], slope, g[i] - shift) * of.factor;
                    }
                    out.store(start + p, g);
                });
            }
            if (pass == 0) {
                shift = job.center ? group_sum(shift, job.groups.threads) / (M)job.length : 0;
                slope = group_sum(slope, job.groups.threads) / (M)job.length;
            }
        }
    }
}

/* The weight's gradient is the sum of grad * y over the rows. One kernel measures the rows, and
 * another adds up each segment of them, so that y is never stored. */

constexpr int SEGMENT_ROWS = 16;

template <class M> struct weight_job : rows_job {
    moments<M> *of_rows;
    M *sums; /* [segments, length] */
    dt_divider packs;
    int64_t items;
};

template <class T>
__global__ void __launch_bounds__(BLOCK, RESIDENT<T>) measure_rows(JOB(weight_job<math_of<T>>)) {
    FOR_EACH_ROW (row, job.groups) {
        place<1> at(job.groups.rows, row);
        share<LANES<T>> mine(job.groups, row, job.length);
        row_reader<T> in = {part_of<T>(job, mine, at, IN), T()};
        moments<math_of<T>> of = measure(job, in);
        if (mine.first == 0 && row < job.groups.rows.items) {
            job.of_rows[row] = of;
        }
    }
}

template <class T>
__global__ void __launch_bounds__(BLOCK, 3) sum_segments(JOB(weight_job<math_of<T>>)) {
    using M = math_of<T>;
    constexpr int W = LANES<T>;
    FOR_EACH_ITEM (item, job.items) {
        int64_t segment = item;
        int64_t column = divide(segment, job.packs) * W;
        int count = at_most<W>(job.length - column);
        int64_t end = dt_min((segment + 1) * SEGMENT_ROWS, job.groups.rows.items);
        M sums[W] = {};
        ROLLED for (int64_t row = segment * SEGMENT_ROWS; row < end; row++) {
            place<3> at(job.groups.rows, row);
            auto load = [&](int j) {
                pack<T> packed;
                packed.load(job.data[j] + at.offset[j] + column * job.stride[j], job.stride[j],
                            count);
                return packed;
            };
            pack<T> packs[] = {load(IN), load(GRAD)};
            moments<M> of = job.of_rows[row];
            M x[W], g[W];
            packs[0].unpack(x);
            packs[1].unpack(g);
            UNROLLED for (int i = 0; i < W; i++) {
                sums[i] = fma(g[i], (x[i] - of.mean) * of.factor, sums[i]);
            }
        }
        pack<M, W>::of(sums).store((char *)(job.sums + segment * job.length + column), sizeof(M),
                                   count);
    }
}

rows_job plan(const dt_array *const *arrays, int count, int dim) {
    rows_job job = {};
    for (int j = 0; j < count; j++) {
        job.data[j] = (char *)arrays[j]->data;
        job.stride[j] = byte_stride(arrays[j], dim);
    }
    job.length = row_length(arrays[IN], dim);
    int size = dt_dtype_size(arrays[IN]->dtype);
    dt_loops rows;
    dt_loops_init(&rows, ~(1U << dim), arrays, count);
    job.groups = plan_groups(&rows, job.length, size, DT_VECTOR_BYTES / size, job.stride, count);
    return job;
}

dt_status stage_parameter(parameter *staged, scratch *memory, const dt_array *given,
                          dt_dtype dtype) {
    if (given) {
        dt_array row = {given->data,
                        given->dtype,
                        1,
                        false,
                        {given->shape[given->ndim - 1]},
                        {given->stride[given->ndim - 1]},
                        nullptr};
        if (row.dtype != dtype) {
            DT_TRY(dt_scratch_stage(memory, &row, dtype));
        }
        *staged = {(const char *)row.data, byte_stride(&row, 0)};
    }
    return DT_OK;
}

/* With three arrays, it is the backward pass. */
dt_status run_normalize(const dt_array *const *arrays, int count, const dt_array *weight,
                        const dt_array *bias, const dt_launch *launch, int eps_position,
                        bool center) {
    dt_dtype dtype = arrays[IN]->dtype;
    rows_job job = plan(arrays, count, (int)dt_max(arrays[IN]->ndim - 1, 0));
    job.center = center;
    if (const dt_fused_map *map = arrays[IN]->fused) { /* a sum: see dt_cuda_accepts_fused */
        const dt_fused_step *sum = map->steps;
        job.terms[0] = (const char *)map->arrays[sum->inputs[0]].data;
        job.terms[1] = (const char *)map->arrays[sum->inputs[1]].data;
        job.data[IN] = sum->stored < 0 ? job.data[OUT] : (char *)map->arrays[sum->stored].data;
    }
    bool alike = (!weight || weight->dtype == dtype) && (!bias || bias->dtype == dtype);
    scratch memory;
    DT_TRY(job.epsilon.init(&memory, launch, eps_position,
                            dt_norm_eps(launch->numbers[eps_position], dtype)));
    DT_TRY(stage_parameter(&job.weight, &memory, weight, alike ? dtype : dt_math_dtype(dtype)));
    DT_TRY(stage_parameter(&job.bias, &memory, bias, alike ? dtype : dt_math_dtype(dtype)));
    return with_float_type(dtype, [&](auto type) {
        using T = TYPE_OF(type);
        auto forward = alike ? normalize<T, T> : normalize<T, math_of<T>>;
        if (job.terms[0]) {
            constexpr bool ADDS = !is<T, double>; /* which is declined */
            forward = alike ? normalize<T, T, ADDS> : normalize<T, math_of<T>, ADDS>;
        }
        auto backward = alike ? normalize_backward<T, T> : normalize_backward<T, math_of<T>>;
        return launch_groups("normalize", count == 2 ? forward : backward, job);
    });
}

/* x, dim, logarithm */
dt_status run_softmax(dt_launch *launch) {
    const dt_array *arrays[] = {launch->inputs, launch->results};
    rows_job job = plan(arrays, 2, arrays[0]->ndim > 0 ? (int)launch->numbers[1].integer : 0);
    job.logarithm = launch->numbers[2].integer;
    return with_float_type(arrays[0]->dtype, [&](auto type) {
        return launch_groups("softmax", softmax<TYPE_OF(type)>, job);
    });
}

/* logits, ids; for the gradients also the three vectors */
template <bool GRADIENTS> dt_status run_on_logits(dt_launch *launch) {
    const dt_array *arrays[] = {launch->inputs, launch->results};
    const dt_array *ids = &launch->inputs[1];
    const dt_array *vectors = GRADIENTS ? ids + 1 : launch->results;
    logits_job job = {plan(arrays, 1 + GRADIENTS, 1), {(char *)ids->data, byte_stride(ids, 0)}, {}};
    for (int i = 0; i < 3; i++) {
        job.vectors[i] = {(char *)vectors[i].data, byte_stride(&vectors[i], 0)};
    }
    return with_float_type(arrays[IN]->dtype, [&](auto type) {
        using T = TYPE_OF(type);
        return GRADIENTS ? launch_groups("softmax_gradients", softmax_gradients<T>, job)
                         : launch_groups("softmax_statistics", softmax_statistics<T>, job);
    });
}

/* x, weight, bias, eps; or for an RMS norm x, weight, eps */
template <bool CENTER> dt_status run_norm(dt_launch *launch) {
    const dt_array *arrays[] = {launch->inputs, launch->results};
    return run_normalize(arrays, 2, dt_launch_input(launch, 1),
                         CENTER ? dt_launch_input(launch, 2) : nullptr, launch, 2 + CENTER, CENTER);
}

/* The normalized shape comes after eps. */
template <bool CENTER> bool has_one_dim(const dt_launch *launch) {
    return launch->inputs[3 + CENTER].shape[0] <= 1;
}

/* grad, x, weight, eps, center */
dt_status run_norm_backward(dt_launch *launch) {
    const dt_array *arrays[] = {&launch->inputs[1], launch->results, &launch->inputs[0]};
    return run_normalize(arrays, 3, dt_launch_input(launch, 2), nullptr, launch, 3,
                         launch->numbers[4].integer);
}

/* grad, x, eps, center */
dt_status run_weight_backward(dt_launch *launch) {
    const dt_array *x = &launch->inputs[1];
    const dt_array *arrays[] = {x, x, &launch->inputs[0]};
    return with_float_type(x->dtype, [&](auto type) -> dt_status {
        using T = TYPE_OF(type);
        weight_job<math_of<T>> job = {plan(arrays, 3, x->ndim - 1), nullptr, nullptr, {}, 0};
        int64_t segments = dt_ceil_div(job.groups.rows.items, SEGMENT_ROWS);
        job.center = launch->numbers[3].integer;
        job.packs = dt_make_divider(dt_ceil_div(job.length, LANES<T>));
        job.items = segments * job.packs.value;
        scratch memory;
        DT_TRY(job.epsilon.init(&memory, launch, 2, dt_norm_eps(launch->numbers[2], x->dtype)));
        DT_TRY(memory.take(job.groups.rows.items, &job.of_rows));
        DT_TRY(memory.take(segments * job.length, &job.sums));
        DT_TRY(launch_groups("normalize", measure_rows<T>, job));
        DT_TRY(launch_items("normalize", sum_segments<T>, job.items, job));
        dt_array out = launch->results[0];
        dt_array_insert_dim(&out, 0);
        dt_array sums = {job.sums,        out.dtype, 2, false, {segments, job.length},
                         {job.length, 1}, nullptr};
        return dt_cuda_reduce(DT_SUM, 1, &out, &sums);
    });
}

bool has_like_rows(const dt_launch *launch) {
    const dt_array *x = &launch->inputs[1];
    return x->dtype == launch->inputs[0].dtype && x->ndim > 0 && dt_array_numel(x) > 0;
}

} // namespace

DT_FAST_KERNEL(cuda, whole_softmax, run_softmax, NULL, 0)
DT_FAST_KERNEL(cuda, softmax_statistics, run_on_logits<false>, NULL, 0)
DT_FAST_KERNEL(cuda, softmax_gradients, run_on_logits<true>, NULL, 0)
DT_FAST_KERNEL(cuda, layer_norm, run_norm<true>, has_one_dim<true>, 0)
DT_FAST_KERNEL(cuda, rms_norm, run_norm<false>, has_one_dim<false>, 0)
DT_FAST_KERNEL(cuda, norm_backward, run_norm_backward, dt_accept_any, 0)
DT_FAST_KERNEL(cuda, norm_weight_backward, run_weight_backward, has_like_rows, 0)
