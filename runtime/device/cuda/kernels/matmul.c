/* Batched matrix products: bringing strided operands into a form that cuBLAS takes. */
#include "device/cuda/kernels/blas.h"
#include "device/cuda/kernels/kernels.h"
#include "device/cuda/kernels/loops.h"
#include "device/cuda/kernels/scratch.h"

enum {
    MOST_BATCHES = 1 << 15 /* in one call: some algorithms count them in a grid's short dim */
};

/* The three operands, each as [batches, rows, columns]. */
typedef struct product {
    dt_array out, a, b;
    bool add; /* to what `out` holds, which must then be aligned */
    dt_blas_shape shape;
    dt_scratch scratch;
} product;

static dt_array as_batch(const dt_array *array, const dt_loops *batches, int operand) {
    int last = array->ndim - 1;
    int64_t stride = batches->stride[0][operand] / dt_dtype_size(array->dtype);
    return (dt_array){.data = array->data,
                      .dtype = array->dtype,
                      .ndim = 3,
                      .shape = {batches->size[0], array->shape[last - 1], array->shape[last]},
                      .stride = {stride, array->stride[last - 1], array->stride[last]},
                      .fused = array->fused};
}

/* Copies an input whose batch dims are not one loop. */
static dt_status merge_batches(product *p, const dt_array *out) {
    unsigned dims = (1U << (out->ndim - 2)) - 1;
    dt_array *inputs[2] = {&p->a, &p->b};
    dt_loops batches;
    for (int j = 0; j < 2; j++) {
        dt_loops_init(&batches, dims, (const dt_array *[]){out, inputs[j]}, 2);
        if (batches.count > 1) {
            DT_TRY(dt_scratch_stage(&p->scratch, inputs[j], inputs[j]->dtype));
            dt_loops_init(&batches, dims, (const dt_array *[]){out, inputs[j]}, 2);
        }
        *inputs[j] = as_batch(inputs[j], &batches, 1);
    }
    p->out = as_batch(out, &batches, 0);
    return DT_OK;
}

static void stack_rows(dt_array *array) {
    array->stride[1] = array->shape[1] == 1 ? array->stride[0] : array->stride[1];
    array->shape[1] *= array->shape[0];
    array->shape[0] = 1;
    array->stride[0] = 0;
}

/* Batches that share b, and whose rows of a are evenly spaced, are one taller product. */
static void fold_batches(product *p) {
    const dt_array *a = &p->a;
    if (a->shape[0] > 1 && p->b.stride[0] == 0 &&
        (a->shape[1] == 1 || a->stride[0] == a->shape[1] * a->stride[1])) {
        stack_rows(&p->a);
        stack_rows(&p->out);
        p->b.shape[0] = 1;
    }
}

static bool find_layout(dt_blas_layout *layout, const dt_array *array) {
    for (int transposed = 0; transposed < 2; transposed++) {
        int along = 2 - transposed;
        int across = 1 + transposed;
        int64_t stride = array->shape[across] == 1 ? array->shape[along] : array->stride[across];
        if ((array->shape[along] == 1 || array->stride[along] == 1) &&
            stride >= array->shape[along]) {
            *layout =
                (dt_blas_layout){transposed, stride, array->shape[0] > 1 ? array->stride[0] : 0};
            return true;
        }
    }
    return false;
}

static bool is_aligned(const dt_array *array, const dt_blas_layout *layout) {
    return dt_alignment((uintptr_t)array->data) >= dt_blas_alignment(layout, array->dtype);
}

static dt_status prepare_input(dt_scratch *scratch, dt_array *array, dt_blas_layout *layout) {
    array->shape[0] = array->stride[0] == 0 ? 1 : array->shape[0];
    if (!find_layout(layout, array)) {
        DT_TRY(dt_scratch_stage(scratch, array, array->dtype));
        (void)find_layout(layout, array);
    } else if (!is_aligned(array, layout)) {
        DT_TRY(dt_scratch_realign(scratch, array, true));
    }
    return DT_OK;
}

static dt_status fill_with_bias(const dt_array *out, const dt_array *bias) {
    dt_array rows = {.data = bias->data, .dtype = bias->dtype};
    rows.stride[out->ndim - 1] = bias->stride[0];
    return dt_cuda_copy(out, &rows);
}

static char *batch_at(const dt_array *array, const dt_blas_layout *layout, int64_t batch) {
    return (char *)array->data + batch * layout->batch_stride * dt_dtype_size(array->dtype);
}

static dt_status multiply(product *p, const dt_array *bias) {
    dt_blas_shape *shape = &p->shape;
    if (bias && bias->dtype == shape->out_dtype && dt_blas_takes_bias(shape)) {
        dt_array row = *bias;
        if (!dt_array_is_dense(&row) || dt_alignment((uintptr_t)row.data) < DT_VECTOR_BYTES) {
            DT_TRY(dt_scratch_stage(&p->scratch, &row, row.dtype));
        }
        return dt_blas_multiply(shape, p->out.data, p->a.data, p->b.data, row.data, false);
    }
    if (bias) {
        DT_TRY(fill_with_bias(&p->out, bias));
    }
    for (int64_t first = 0; first < p->out.shape[0]; first += MOST_BATCHES) {
        shape->batches = dt_min(p->out.shape[0] - first, MOST_BATCHES);
        DT_TRY(dt_blas_multiply(shape, batch_at(&p->out, &shape->out, first),
                                batch_at(&p->a, &shape->a, first),
                                batch_at(&p->b, &shape->b, first), NULL, bias || p->add));
    }
    return DT_OK;
}

static bool is_row_product(const product *p) {
    return p->out.shape[0] == 1 && p->out.shape[1] == 1 && p->b.stride[1] == 1 && !p->add &&
           dt_dtype_kind(p->a.dtype) == DT_KIND_FLOAT;
}

/* is_row_product, before the launch. An epilogue makes each block end later, so with many waves of
 * blocks it would cost more than the launch that it saves. */
bool dt_cuda_takes_epilogue(const dt_array *out, const dt_array *b, int summed_dim) {
    const int64_t most_bytes = 16 << 20;
    int64_t bytes = dt_array_numel(b) * dt_dtype_size(b->dtype);
    return b->ndim == 2 && dt_array_numel(out) == b->shape[1 - summed_dim] &&
           b->stride[summed_dim] == 1 && dt_math_dtype(b->dtype) == DT_FLOAT32 && bytes > 0 &&
           bytes <= most_bytes;
}

static dt_status run(product *p, const dt_array *out, const dt_array *bias) {
    DT_TRY(merge_batches(p, out));
    fold_batches(p);
    if (is_row_product(p)) {
        return dt_cuda_row_product(&p->out, &p->a, &p->b, bias);
    }
    dt_array result = p->out;
    p->shape = (dt_blas_shape){.m = result.shape[1],
                               .n = result.shape[2],
                               .k = p->a.shape[2],
                               .batches = result.shape[0],
                               .out = {false, result.shape[2], result.stride[0]},
                               .dtype = p->a.dtype,
                               .out_dtype = result.dtype};
    DT_TRY(prepare_input(&p->scratch, &p->a, &p->shape.a));
    DT_TRY(prepare_input(&p->scratch, &p->b, &p->shape.b));
    if (is_aligned(&result, &p->shape.out)) {
        return multiply(p, bias);
    }
    DT_TRY(dt_scratch_realign(&p->scratch, &p->out, p->add));
    DT_TRY(multiply(p, bias));
    return dt_cuda_copy(&result, &p->out);
}

static dt_status run_and_release(product *p, const dt_array *out, const dt_array *bias) {
    dt_status status = run(p, out, bias);
    dt_scratch_release(&p->scratch);
    return status;
}

dt_status dt_cuda_multiply_batches(const dt_array *out, const dt_array *a, const dt_array *b,
                                   bool add) {
    return run_and_release(&(product){.a = *a, .b = *b, .add = add}, out, NULL);
}

dt_status dt_cuda_matmul(const dt_array *out, const dt_array *a, const dt_array *b,
                         const dt_array *bias) {
    if (bias && bias->ndim == 2) {
        return a->shape[1] == 0 ? DT_OK : dt_cuda_multiply_batches(out, a, b, true);
    }
    if (a->shape[a->ndim - 1] == 0) {
        return bias ? fill_with_bias(out, bias) : dt_cuda_fill(out, (dt_element){0});
    }
    if (dt_dtype_kind(a->dtype) <= DT_KIND_INTEGER) {
        return dt_cuda_integer_matmul(out, a, b, bias);
    }
    return run_and_release(&(product){.a = *a, .b = *b}, out, bias);
}
