/* Element-wise formulas, and conversions between dtypes.
 *
 * The formula and the dtypes are chosen inside the kernels, by branches that all threads take
 * alike. That costs a few instructions for each pack, which waiting for memory hides, and it keeps
 * the kernels few however many formulas there are. */
#include "device/cuda/kernels/maps.cuh"

using namespace dt;

namespace {

struct map_job {
    dt_sweep sweep;
    operand operands[1 + MOST_INPUTS]; /* the first is `out` */
    dt_formula formula;
    dt_dtype math;
    int inputs;
    dt_cuda_fault *fault; /* if the second input must not be 0 */
};

/* The fast kernel: float32 arithmetic on aligned packs of W elements. */

constexpr int PACKS = 2; /* in flight, for each input of a thread */

template <int W, int INPUTS> __global__ void __launch_bounds__(BLOCK, 4) map_packs(JOB(map_job)) {
    FOR_EACH_ITEM (item, job.sweep.items) {
        place<1 + INPUTS> at(job.sweep, item);
        raw packs[INPUTS][PACKS];
        UNROLLED for (int j = 1; j <= INPUTS; j++) {
            fetch(packs[j - 1], job.operands[j], at.offset[j],
                  at.count == PACKS ? job.sweep.jump[j] : 0);
        }
        char *to = job.operands[0].data + at.offset[0];
        ROLLED for (int i = 0; i < at.count; i++, to += job.sweep.jump[0]) {
            float x[MOST_INPUTS][W];
            UNROLLED for (int j = 0; j < INPUTS; j++) {
                decode(x[j], packs[j][0], job.operands[1 + j].dtype, job.operands[1 + j].single);
                packs[j][0] = packs[j][1];
            }
            apply<DT_FLOAT32, INPUTS>(job.formula, x);
            encode(to, job.operands[0].dtype, x[0]);
        }
    }
}

/* The general kernel: any dtypes and strides, an element at a time. */

template <class M>
constexpr int DEPTH = is<M, dt_complex> ? 1
                      : sizeof(M) == 8  ? 2
                      : is<M, float>    ? 8
                                        : 4;

template <class M>
constexpr dt_dtype DTYPE = is<M, bool>      ? DT_BOOL
                           : is<M, int64_t> ? DT_INT64
                           : is<M, float>   ? DT_FLOAT32
                           : is<M, double>  ? DT_FLOAT64
                                            : DT_COMPLEX64;

/* All integers are computed in int64. Wrapping the inputs and the result makes that the same. */
template <class M, int N> DEVICE void wrap(M (&values)[N], dt_dtype math) {
    if constexpr (is<M, int64_t>) {
        any_integer::choose(math, [&](auto type) {
            UNROLLED for (int i = 0; i < N; i++) {
                values[i] = (TYPE_OF(type))values[i];
            }
        });
    }
}

template <class M> __global__ void __launch_bounds__(BLOCK, 3) map_elements(JOB(map_job)) {
    constexpr int N = DEPTH<M>;
    FOR_EACH_ITEM (item, job.sweep.items) {
        place<1 + MOST_INPUTS> at(job.sweep, item);
        M x[MOST_INPUTS][N] = {};
        /* From the last input to the first, which shifts each into its place. */
        ROLLED for (int j = job.inputs; j > 0; j--) {
            const operand &in = job.operands[j];
            UNROLLED for (int i = 0; i < N; i++) {
                x[2][i] = x[1][i];
                x[1][i] = x[0][i];
                x[0][i] = bits_as<M>(in.value.aligned);
            }
            if (in.data) {
                int64_t offset = j == 1 ? at.offset[1] : j == 2 ? at.offset[2] : at.offset[3];
                load_some(x[0], in.data + offset, in.dtype, job.sweep.jump[j], at.count);
            }
            wrap(x[0], job.math);
        }
        if constexpr (std::is_integral_v<M>) {
            UNROLLED for (int i = 0; i < N; i++) {
                if (job.fault && x[1][i] == 0) {
                    report(job.fault, DT_CUDA_DIVISION_BY_ZERO, 0, 0);
                }
            }
        }
        apply<DTYPE<M>, ANY_INPUTS>(job.formula, x);
        wrap(x[0], job.math);
        store_some(job.operands[0].data + at.offset[0], job.operands[0].dtype, job.sweep.jump[0],
                   at.count, x[0]);
    }
}

template <class M> dt_status run_elements(map_job *job, const dt_loops *loops) {
    dt_sweep_init(&job->sweep, loops, DEPTH<M>);
    return launch_items("map", map_elements<M>, job->sweep.items, *job);
}

dt_status run_elements(map_job *job, const dt_loops *loops) {
    if (job->math == DT_BOOL) {
        return run_elements<bool>(job, loops);
    }
    return with_wide_type(job->math,
                          [&](auto type) { return run_elements<TYPE_OF(type)>(job, loops); });
}

/* How many elements map_packs would take at a time, or 0 if the operands do not suit it. */
int plan_packs(map_job *job, const dt_loops *loops) {
    int width = 8;
    for (int j = 0; j <= job->inputs; j++) {
        operand *of = &job->operands[j];
        of->single = loops->stride[0][j] == 0;
        if (!fits_packs(of->dtype)) {
            return 0;
        }
        width = of->dtype == DT_FLOAT32 && !of->single ? 4 : width;
    }
    for (int j = 0; j <= job->inputs; j++) {
        operand *of = &job->operands[j];
        int size = dt_dtype_size(of->dtype);
        of->bytes = !of->data ? 0 : of->single ? size : width * size;
        if (!of->single &&
            (loops->stride[0][j] != size || dt_loops_alignment(loops, j, of->data) < of->bytes)) {
            return 0;
        }
    }
    return width;
}

dt_status run_packs(map_job *job, dt_loops loops, int width) {
    static void (*const kernels[2][MOST_INPUTS])(map_job) = {
        {map_packs<4, 1>, map_packs<4, 2>, map_packs<4, 3>},
        {map_packs<8, 1>, map_packs<8, 2>, map_packs<8, 3>}};
    loops.size[0] -= loops.size[0] % width;
    dt_loops_widen(&loops, width);
    dt_sweep_init(&job->sweep, &loops, PACKS);
    return launch_items("map", kernels[width == 8][job->inputs - 1], job->sweep.items, *job);
}

/* Both kernels give the same bits, so the ends of runs that are not whole packs can be left to the
 * general one, if there is enough work to pay for a second launch. */
dt_status run(map_job *job, dt_loops *loops) {
    constexpr int64_t FEWEST_FOR_TWO_LAUNCHES = 1 << 14;
    int width = job->math == DT_FLOAT32 ? plan_packs(job, loops) : 0;
    int64_t rest = width ? loops->size[0] % width : 0;
    if (width == 0 || rest == loops->size[0] ||
        (rest > 0 && dt_loops_numel(loops) < FEWEST_FOR_TWO_LAUNCHES)) {
        return run_elements(job, loops);
    }
    DT_TRY(run_packs(job, *loops, width));
    if (rest == 0) {
        return DT_OK;
    }
    for (int j = 0; j <= job->inputs; j++) {
        job->operands[j].data += (loops->size[0] - rest) * loops->stride[0][j];
    }
    loops->size[0] = rest;
    return run_elements(job, loops);
}

operand operand_of(const dt_array *array, dt_dtype math) {
    operand result = {(char *)array->data, {}, array->dtype, 0, false};
    if (array->immediate) {
        result.data = nullptr;
        result.dtype = dt_dtype_kind(math) == DT_KIND_INTEGER ? (dt_dtype)DT_INT64 : math;
        result.value = dt_scalar_pack(dt_immediate_value(array, math), result.dtype);
    }
    return result;
}

dt_status map(dt_formula formula, dt_dtype math, const dt_array *const *arrays, int inputs) {
    map_job job;
    job.formula = formula;
    job.math = math;
    job.inputs = inputs;
    job.fault = nullptr;
    for (int j = 0; j <= inputs; j++) {
        job.operands[j] = operand_of(arrays[j], math);
    }
    if (dt_divides_integers(formula, math)) {
        if (job.operands[2].data) {
            job.fault = dt_cuda_watch_faults();
        } else if (job.operands[2].value.aligned == 0) {
            return dt_invalid("integer division by zero");
        }
    }
    dt_loops loops;
    dt_loops_init(&loops, DT_EVERY_DIM, arrays, 1 + inputs);
    return run(&job, &loops);
}

#define DTYPE_BIT(formula, name, T, dtype) | 1U << dtype
#define TRAITS(formula, inputs, dtypes) {#formula, inputs, 0 DT_EACH_##dtypes(DTYPE_BIT, )},

const struct {
    const char *name;
    int inputs;
    unsigned dtypes;
} formulas[DT_FORMULA_COUNT] = {DT_FORMULAS(TRAITS)};

} // namespace

dt_status dt_cuda_map(dt_formula formula, dt_dtype math, const dt_array *out,
                      const dt_array *inputs) {
    if (!(formulas[formula].dtypes >> math & 1)) {
        return dt_invalid("%s is not defined for %s", formulas[formula].name, dt_dtype_name(math));
    }
    const dt_array *arrays[1 + MOST_INPUTS] = {out};
    for (int j = 0; j < formulas[formula].inputs; j++) {
        arrays[1 + j] = &inputs[j];
    }
    if (formula == DT_FORMULA_pow && inputs[1].immediate) {
        formula = dt_power_formula(dt_immediate_value(&inputs[1], math));
        arrays[2] = formula == DT_FORMULA_mul ? arrays[1] : arrays[2];
    }
    return map(formula, math, arrays, formulas[formula].inputs);
}

dt_status dt_cuda_convert(const dt_array *out, const dt_array *in) {
    const dt_array *arrays[] = {out, in};
    bool from_mask = in->dtype == DT_BOOL && dt_dtype_kind(out->dtype) == DT_KIND_FLOAT;
    dt_dtype math = from_mask ? (dt_dtype)DT_FLOAT32 : dt_math_dtype(in->dtype);
    return map(DT_FORMULA_identity, math, arrays, 1);
}
