/* One row times a matrix whose columns are dense, as in decoding. Such a product is short, so it
 * takes one plain launch, which spares the host a call of cuBLAS. */
#include "device/cuda/kernels/fused.cuh"
#include "device/cuda/kernels/groups.cuh"

using namespace dt;

namespace {

struct row_product_job {
    grouping groups; /* one for each column of b */
    const char *a, *b, *bias;
    char *out;
    int64_t k;
    int64_t a_stride, bias_stride, out_stride;
    dt_dtype bias_dtype, out_dtype;
};

struct fused_product_job : row_product_job {
    fused_job epilogue;
};

template <class M> DEVICE void finish(const row_product_job &job, int64_t column, M sum) {
    store_one<any_float>(job.out + column * job.out_stride, job.out_dtype, sum);
}

DEVICE void finish(const fused_product_job &job, int64_t column, float sum) {
    float result[] = {sum};
    round_to(job.out_dtype, result);
    run_fused_item<1>(job.epilogue, column, result);
}

template <class T, class Job> __global__ void __launch_bounds__(BLOCK, 3) multiply_row(JOB(Job)) {
    using M = math_of<T>;
    constexpr int W = LANES<T>;
    FOR_EACH_ROW (column, job.groups) {
        place<1> at(job.groups.rows, column);
        share<W> mine(job.groups, column, job.k);
        row_part<T> a(mine, job.a, job.a_stride);
        row_reader<T> b = {{mine, job.b + at.offset[0], sizeof(T)}, T()};
        M sum = 0;
        FOR_EACH_BATCH (start, mine) {
            b.fetch(start, true);
            b.visit(start, [&](M(&weights)[W], int p) {
                M values[W];
                a.load(start + p).unpack(values);
                UNROLLED for (int i = 0; i < W; i++) {
                    sum = fma(values[i], weights[i], sum);
                }
            });
        }
        sum = group_sum(sum, job.groups.threads);
        if (mine.first == 0 && column < job.groups.rows.items) {
            if (job.bias) {
                sum += load_one<M, any_float>(job.bias + column * job.bias_stride, job.bias_dtype);
            }
            finish(job, column, sum);
        }
    }
}

} // namespace

dt_status dt_cuda_row_product(const dt_array *out, const dt_array *a, const dt_array *b,
                              const dt_array *bias) {
    row_product_job job = {};
    job.a = (const char *)a->data;
    job.b = (const char *)b->data;
    job.out = (char *)out->data;
    job.k = a->shape[2];
    job.a_stride = byte_stride(a, 2);
    job.out_stride = byte_stride(out, 2);
    job.out_dtype = out->dtype;
    if (bias) {
        job.bias = (const char *)bias->data;
        job.bias_stride = byte_stride(bias, 0);
        job.bias_dtype = bias->dtype;
    }
    dt_loops columns = loops_over(1U << 2, b);
    return with_float_type(a->dtype, [&](auto type) -> dt_status {
        using T = TYPE_OF(type);
        const int64_t stride = sizeof(T);
        job.groups = plan_groups(&columns, job.k, sizeof(T), LANES<T>, &stride, 1);
        if constexpr (!is<T, double>) {
            if (out->fused) {
                fused_product_job fused = {job, {}};
                DT_TRY(plan_epilogue(&fused.epilogue, out->fused));
                return launch_groups("matmul", multiply_row<T, fused_product_job>, fused);
            }
        }
        return launch_groups("matmul", multiply_row<T, row_product_job>, job);
    });
}
