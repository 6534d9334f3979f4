/* Reducing several arrays element by element, as collectives do with the ranks' terms. */
#include "device/cuda/kernels/packs.cuh"

using namespace dt;

namespace {

constexpr int NEAR_TERMS = 16;

/* All arrays are dense. */
struct combine_job {
    char *out;
    const char *near[NEAR_TERMS];
    const char *stacked; /* all the terms, one after another; or NULL if they are in `near` */
    int64_t numel;
    int64_t divisor;
    int count;
    int size; /* of an element */
    dt_dtype dtype;
    dt_reduction reduction;

    DEVICE const char *element(int term, int64_t index) const {
        return stacked ? stacked + (term * numel + index) * size : near[term] + index * size;
    }
};

/* For float32 and the half types, which are rounded once, after the last term. M is float, or
 * double to average. */
template <class T, class M>
__global__ void __launch_bounds__(BLOCK) combine_packs(JOB(combine_job)) {
    constexpr int W = LANES<T>;
    FOR_EACH_ITEM (item, dt_ceil_div(job.numel, W)) {
        int count = at_most<W>(job.numel - item * W);
        pack<T> term;
        pack<T> next;
        M results[W];
        term.load(job.element(0, item * W), sizeof(T), count);
        ROLLED for (int j = 0; j < job.count; j++, term = next) {
            next = term;
            if (j + 1 < job.count) {
                next.load(job.element(j + 1, item * W), sizeof(T), count);
            }
            M values[W];
            term.unpack(values);
            with_join<M>(is<M, double> ? DT_AVG : job.reduction, [&](auto joined) {
                UNROLLED for (int i = 0; i < W; i++) {
                    results[i] = j == 0 ? values[i] : joined(results[i], values[i]);
                }
            });
        }
        if constexpr (is<M, double>) {
            UNROLLED for (int i = 0; i < W; i++) {
                results[i] /= (double)job.divisor;
            }
        }
        pack<T>::of(results).store(job.out + item * DT_VECTOR_BYTES, sizeof(T), count);
    }
}

DEVICE int64_t average(const combine_job &job, int64_t index, tag<int64_t>) {
    __int128 sum = 0;
    ROLLED for (int j = 0; j < job.count; j++) {
        sum += load_one<int64_t>(job.element(j, index), job.dtype);
    }
    return sum == (int64_t)sum ? (int64_t)sum / job.divisor : (int64_t)(sum / job.divisor);
}

/* Keeps what each addition rounds away (Knuth's two-sum), so equal terms average to themselves. */
DEVICE double scaled_average(const combine_job &job, int64_t index, double scale) {
    double sum = -0.0;
    double lost = 0;
    ROLLED for (int j = 0; j < job.count; j++) {
        double term = *(const double *)job.element(j, index) * scale;
        double next = sum + term;
        double kept = next - sum;
        lost += (sum - (next - kept)) + (term - kept);
        sum = next;
    }
    double divisor = (double)job.divisor;
    double mean = sum / divisor;
    double rest = fma(-mean, divisor, sum) + lost;
    return (rest != 0 && rest == rest ? mean + rest / divisor : mean) / scale;
}

DEVICE double average(const combine_job &job, int64_t index, tag<double>) {
    double mean = scaled_average(job, index, 1);
    return mean - mean == 0 ? mean : scaled_average(job, index, 0x1p-32); /* it may overflow */
}

template <class M> __global__ void __launch_bounds__(BLOCK) combine_elements(JOB(combine_job)) {
    FOR_EACH_ITEM (index, job.numel) {
        M result = M();
        if (job.reduction != DT_AVG) {
            ROLLED for (int j = 0; j < job.count; j++) {
                M term = load_one<M>(job.element(j, index), job.dtype);
                result = j == 0 ? term : join(job.reduction, result, term);
            }
        } else if constexpr (!is<M, dt_complex>) {
            result = average(job, index, tag<M>());
        }
        store_one(job.out + index * job.size, job.dtype, result);
    }
}

dt_status run(combine_job *job) {
    if (job->dtype == DT_COMPLEX64 && job->reduction != DT_PRODUCT) { /* as two floats */
        job->dtype = DT_FLOAT32;
        job->size /= 2;
        job->numel *= 2;
    }
    if (dt_math_dtype(job->dtype) != DT_FLOAT32) {
        auto kernel = job->dtype == DT_COMPLEX64 ? combine_elements<dt_complex>
                      : job->dtype == DT_FLOAT64 ? combine_elements<double>
                                                 : combine_elements<int64_t>;
        return launch_items("combine", kernel, job->numel, *job);
    }
    return with_float_type(job->dtype, [&](auto type) {
        using T = std::conditional_t<is_half<TYPE_OF(type)>, TYPE_OF(type), float>;
        auto kernel = job->reduction == DT_AVG ? combine_packs<T, double> : combine_packs<T, float>;
        return launch_items("combine", kernel, dt_ceil_div(job->numel, LANES<T>), *job);
    });
}

/* Terms that are not dense, or all if there are many, are copied into one block. */
dt_status find_terms(combine_job *job, scratch *memory, const dt_array *inputs) {
    bool many = job->count > NEAR_TERMS;
    int64_t bytes = job->numel * job->size;
    int staged = 0;
    for (int j = 0; j < job->count; j++) {
        staged += many || !dt_array_is_dense(&inputs[j]);
    }
    char *next = nullptr;
    if (staged > 0) {
        DT_TRY(memory->take(staged * bytes, &next));
    }
    job->stacked = many ? next : nullptr;
    for (int j = 0; j < job->count; j++) {
        dt_array term = inputs[j];
        if (many || !dt_array_is_dense(&term)) {
            term.data = next;
            dt_dense_strides(term.ndim, term.shape, term.stride);
            DT_TRY(dt_cuda_copy(&term, &inputs[j]));
            next += bytes;
        }
        job->near[j % NEAR_TERMS] = (const char *)term.data;
    }
    return DT_OK;
}

} // namespace

dt_status dt_cuda_combine(dt_reduction reduction, int64_t divisor, const dt_array *out,
                          const dt_array *inputs, int count) {
    DT_TRY(dt_check_reduction(reduction, out->dtype));
    if (count == 1 && (reduction != DT_AVG || divisor == 1)) {
        return dt_cuda_copy(out, inputs);
    }
    if (count == 2 && reduction != DT_AVG) {
        return dt_cuda_map(dt_reduction_formula(reduction), dt_math_dtype(out->dtype), out, inputs);
    }
    scratch memory;
    dt_array result = *out;
    if (!dt_array_is_dense(out)) {
        DT_TRY(dt_scratch_array(&memory, &result, out->dtype));
    }
    combine_job job = {};
    job.out = (char *)result.data;
    job.numel = dt_array_numel(out);
    job.divisor = divisor;
    job.count = count;
    job.size = dt_dtype_size(out->dtype);
    job.dtype = out->dtype;
    job.reduction = reduction;
    DT_TRY(find_terms(&job, &memory, inputs));
    DT_TRY(run(&job));
    return result.data == out->data ? (dt_status)DT_OK : dt_cuda_copy(out, &result);
}
