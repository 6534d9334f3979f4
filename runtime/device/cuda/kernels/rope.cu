/* Rotary position embedding. */
#include "device/cuda/kernels/packs.cuh"

using namespace dt;

namespace {

/* Up to here, as in decoding, finding a turn once for each head costs less than a second launch. */
constexpr int64_t FEW_PAIRS = 1 << 15;

/* The operands of the sweep. */
enum {
    OUT,
    IN,
    TURNS, /* for each position, a cosine for each pair and then the sines */
    COLUMN
};

struct rotate_job {
    dt_sweep sweep; /* over the first half of each row, in packs */
    char *data[3];
    int64_t step[3]; /* within a pack */
    int64_t half[3]; /* to the other element of a pair */
    int64_t columns;
    dt_dtype dtype;

    int64_t positions;         /* the rows of the table */
    const int64_t *ids;        /* one for each row, or NULL */
    const double *frequencies; /* or NULL */
    dt_divider pairs;
    dt_held held;
    attribute<int64_t> offset;
    attribute<double> theta;
    bool inverse;
};

DEVICE void check_attributes(const rotate_job &job) {
    if (job.offset.is_mine_to_check() && job.offset.get() < 0) {
        report(job.offset.fault, DT_CUDA_BAD_OFFSET, 0, 0);
    }
    if (job.theta.is_mine_to_check() && !(job.theta.get() > 0 && job.theta.get() < INFINITY)) {
        report(job.theta.fault, DT_CUDA_BAD_THETA, 0, 0);
    }
}

/* `time` is a row of the table. */
template <class M>
DEVICE void find_turn(const rotate_job &job, int64_t time, int64_t pair, M *cosine, M *sine) {
    int64_t position = job.ids ? job.ids[time] : global_run(job.held, time).lo;
    double frequency = job.frequencies ? job.frequencies[pair]
                                       : dt_turn_frequency(job.theta.get(), pair, job.pairs.value);
    double turn[2];
    sine_and_cosine(((double)job.offset.get() + (double)position) * frequency, &turn[1], &turn[0]);
    *cosine = (M)turn[0];
    *sine = (M)(job.inverse ? -turn[1] : turn[1]);
}

template <class M> DEVICE void turn_pair(M &x, M &y, M cosine, M sine) {
    M turned = x * cosine - y * sine;
    y = y * cosine + x * sine;
    x = turned;
}

template <class M> __global__ void __launch_bounds__(BLOCK) tabulate_turns(JOB(rotate_job)) {
    int64_t pairs = job.pairs.value;
    check_attributes(job);
    FOR_EACH_ITEM (item, job.positions * pairs) {
        int64_t time = item;
        int64_t pair = divide(time, job.pairs);
        M *turns = (M *)job.data[TURNS] + 2 * pairs * time;
        find_turn(job, time, pair, &turns[pair], &turns[pairs + pair]);
    }
}

/* With no table, a thread for each pair. Its offset in the table says which turn that is. */
template <class M> __global__ void __launch_bounds__(BLOCK) rotate_few(JOB(rotate_job)) {
    check_attributes(job);
    FOR_EACH_ITEM (item, job.sweep.items) {
        place<3> at(job.sweep, item);
        int64_t twice_time = at.offset[TURNS] / (int64_t)sizeof(M);
        int64_t pair = divide(twice_time, job.pairs);
        const char *in = job.data[IN] + at.offset[IN];
        char *out = job.data[OUT] + at.offset[OUT];
        M x = load_one<M, any_float>(in, job.dtype);
        M y = load_one<M, any_float>(in + job.half[IN], job.dtype);
        M cosine, sine;
        find_turn(job, twice_time / 2, pair, &cosine, &sine);
        turn_pair(x, y, cosine, sine);
        store_one<any_float>(out, job.dtype, x);
        store_one<any_float>(out + job.half[OUT], job.dtype, y);
    }
}

template <class T> __global__ void __launch_bounds__(BLOCK) rotate(JOB(rotate_job)) {
    using M = math_of<T>;
    constexpr int W = LANES<T>;
    FOR_EACH_ITEM (item, job.sweep.items) {
        place<4> at(job.sweep, item);
        int count = at_most<W>(job.columns - at.offset[COLUMN]);
        auto address = [&](int j, int side) {
            return job.data[j] + at.offset[j] + side * job.half[j];
        };
        pack<T> in[2];
        pack<M, W> turns[2];
        UNROLLED for (int side = 0; side < 2; side++) {
            in[side].load(address(IN, side), job.step[IN], count);
            turns[side].load(address(TURNS, side), job.step[TURNS], count);
        }
        M x[W], y[W];
        in[0].unpack(x);
        in[1].unpack(y);
        UNROLLED for (int i = 0; i < W; i++) {
            turn_pair(x[i], y[i], turns[0][i], turns[1][i]);
        }
        pack<T>::of(x).store(address(OUT, 0), job.step[OUT], count);
        pack<T>::of(y).store(address(OUT, 1), job.step[OUT], count);
    }
}

} // namespace

/* Gives an optional operand as dense values of a dtype, or NULL. */
template <class T>
static dt_status stage_input(scratch *memory, const dt_array *given, dt_dtype dtype,
                             const T **values) {
    *values = nullptr;
    if (given) {
        dt_array dense = *given;
        if (dense.dtype != dtype || !dt_array_is_dense(&dense)) {
            DT_TRY(dt_scratch_stage(memory, &dense, dtype));
        }
        *values = (const T *)dense.data;
    }
    return DT_OK;
}

/* x, offset, theta, inverse, position_ids, frequencies */
static dt_status rope(dt_launch *work) {
    const dt_array *out = work->results;
    const dt_array *in = work->inputs;
    int last = in->ndim - 1;
    int64_t pairs = in->shape[last] / 2;
    scratch memory;
    rotate_job job;
    const dt_array *ids = dt_launch_input(work, 4);
    int64_t lists = ids && ids->ndim == 2 ? ids->shape[0] : 1;
    job.positions = lists * in->shape[last - 1];
    DT_TRY(stage_input(&memory, ids, DT_INT64, &job.ids));
    DT_TRY(stage_input(&memory, dt_launch_input(work, 5), DT_FLOAT64, &job.frequencies));
    job.pairs = dt_make_divider(pairs);
    DT_TRY(job.offset.init(&memory, work, 1, work->numbers[1].integer));
    DT_TRY(job.theta.init(&memory, work, 2, dt_scalar_real(work->numbers[2])));
    job.inverse = work->numbers[3].integer;
    DT_TRY(dt_held_init(&job.held, &memory, work->pieces[0], last - 1));

    dt_array turns = {nullptr, dt_math_dtype(in->dtype), in->ndim, false, {}, {}, nullptr};
    turns.stride[0] = lists > 1 ? 2 * pairs * in->shape[last - 1] : 0;
    turns.stride[last - 1] = 2 * pairs;
    turns.stride[last] = 1;
    bool few = dt_array_numel(out) / 2 <= FEW_PAIRS;
    if (!few) {
        DT_TRY(
            dt_scratch_take(&memory, job.positions * byte_stride(&turns, last - 1), &turns.data));
    }
    dt_array first_half = *out;
    first_half.shape[last] = pairs;
    const dt_array *arrays[3] = {&first_half, in, &turns};
    dt_loops loops;
    dt_loops_init(&loops, DT_EVERY_DIM, arrays, 3);
    for (int j = 0; j < 3; j++) {
        job.data[j] = (char *)arrays[j]->data;
        job.step[j] = loops.stride[0][j];
        job.half[j] = pairs * byte_stride(arrays[j], last);
    }
    job.columns = loops.size[0];
    job.dtype = in->dtype;
    loops.stride[0][COLUMN] = 1;
    return with_float_type(in->dtype, [&](auto type) {
        using T = TYPE_OF(type);
        if (few) {
            dt_sweep_init(&job.sweep, &loops, 1);
            return launch_items("rotate", rotate_few<math_of<T>>, job.sweep.items, job);
        }
        dt_loops_widen(&loops, LANES<T>);
        dt_sweep_init(&job.sweep, &loops, 1);
        DT_TRY(launch_items("rotate", tabulate_turns<math_of<T>>, job.positions * pairs, job));
        return launch_items("rotate", rotate<T>, job.sweep.items, job);
    });
}

DT_FAST_KERNEL(cuda, rope, rope, dt_accept_any, 0)
