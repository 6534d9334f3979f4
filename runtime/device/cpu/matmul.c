/* Batched matrix products, cut into tiles for the threads. OpenBLAS's rounding depends on the cuts,
 * so for its tiles they do not depend on the number of threads. */
#include "device/cpu/cpu.h"
#include "device/cpu/fused.h"
#include "device/cpu/kernels.h"
#include "device/cpu/product.h"
#include "device/cpu/threads.h"
#include "device/cpu/walk.h"

_Static_assert(3 * DT_PANEL_BYTES <= DT_WORKSPACE_BYTES, "a panel each for a, b and out");

enum {
    NARROWEST_TILE = 64 /* for many rows, since each tile reads all of them */
};

typedef struct matmul_job {
    dt_array operands[2];
    dt_walk batches;
    dt_matrix out, a, b, bias;     /* of the first batch */
    const dt_cpu_fusion *epilogue; /* or NULL */
    int64_t m, n, k;
    int64_t height, width; /* of a tile */
    int64_t down, across;  /* how many tiles */
} matmul_job;

static void multiply_tile(const matmul_job *job, int64_t batch, int64_t row, int64_t column,
                          char *workspace) {
    int64_t height = dt_min(job->height, job->m - row);
    int64_t width = dt_min(job->width, job->n - column);
    dt_matrix out =
        job->epilogue ? job->out : dt_matrix_from(job->out, batch * job->m + row, column);
    dt_matrix sums = out;
    dt_dtype accumulator = dt_accumulator_dtype(job->b.dtype);
    if (job->epilogue || out.dtype != accumulator) {
        sums = (dt_matrix){workspace + 2 * (size_t)DT_PANEL_BYTES, accumulator, width, 1};
    }
    dt_matrix a = job->a;
    dt_matrix b = job->b;
    if (job->k > 0) {
        dt_walker walker;
        dt_walker_init(&walker, &job->batches, batch);
        a = dt_matrix_from(a, row, 0);
        b = dt_matrix_from(b, 0, column);
        a.data += dt_walker_offset(&walker, &job->operands[0]);
        b.data += dt_walker_offset(&walker, &job->operands[1]);
    }
    dt_matrix bias = job->bias.data ? dt_matrix_from(job->bias, row, column) : job->bias;
    dt_cpu_product(sums, bias, a, b, height, width, job->k, workspace);
    if (job->epilogue) {
        dt_cpu_run_epilogue_on_tile(job->epilogue, (batch * job->m + row) * job->n + column, job->n,
                                    sums, height, width);
    } else if (out.dtype != accumulator) {
        dt_matrix_copy(out, sums, height, width);
    }
}

static void multiply_tiles(const void *context, int thread, int64_t begin, int64_t end) {
    const matmul_job *job = context;
    for (int64_t tile = begin; tile < end; tile++) {
        int64_t band = tile / job->across;
        multiply_tile(job, band / job->down, band % job->down * job->height,
                      tile % job->across * job->width, dt_cpu_workspace(thread));
    }
}

static dt_matrix last_two_dims(const dt_array *array) {
    return (dt_matrix){array->data, array->dtype, array->stride[array->ndim - 2],
                       array->stride[array->ndim - 1]};
}

/* Batches that share b, and whose rows of a are evenly spaced, are one taller product. */
static void fold_batches(matmul_job *job) {
    dt_walk *batches = &job->batches;
    int64_t step = dt_walk_stride(batches, 0, &job->operands[0]);
    if (batches->size[0] == 1 || dt_walk_stride(batches, 0, &job->operands[1]) != 0 ||
        (job->m > 1 && step != job->m * job->a.row_stride)) {
        return;
    }
    if (job->m == 1) {
        job->a.row_stride = step;
    }
    job->m *= batches->size[0];
    batches->numel /= batches->size[0];
    batches->size[0] = 1;
}

/* A matrix times one column is that column, as a row, times the transposed matrix. */
static void turn_column_into_row(matmul_job *job) {
    dt_matrix a = job->a;
    dt_array first = job->operands[0];
    job->a = dt_matrix_transposed(job->b);
    job->b = dt_matrix_transposed(a);
    job->operands[0] = job->operands[1];
    job->operands[1] = first;
    job->n = job->m;
    job->m = 1;
    job->out.row_stride = job->n;
    job->bias = dt_matrix_transposed(job->bias);
}

/* Reading a column of b, and then about four multiplications in the time that a byte takes. */
static int64_t column_cost(const matmul_job *job, int64_t rows) {
    int64_t byte = dt_has_few_rows(job->b, rows, job->k) ? DT_COLD_BYTE : 1;
    return (job->k + 1) * (byte * dt_dtype_size(job->b.dtype) + rows / 4) +
           (job->epilogue ? rows * job->epilogue->cost : 0);
}

/* Few rows stream best in tiles as wide as the threads allow. Dense columns may be cut finer. */
static int64_t few_rows_width(const matmul_job *job) {
    int64_t cost = column_cost(job, job->m);
    int64_t parts = job->b.row_stride == 1 ? dt_cpu_count_streams(job->n, cost)
                                           : dt_cpu_threads_for(job->n, cost);
    return dt_min(dt_ceil_div(job->n, 16 * parts) * 16, DT_PANEL * DT_PANEL / job->m / 16 * 16);
}

/* Narrows the tiles until each thread gets equally many. */
static int64_t fair_width(const matmul_job *job, int64_t most_width) {
    int64_t bands = job->batches.numel * job->down;
    int64_t threads = dt_cpu_threads_for(bands * job->n, column_cost(job, job->height));
    int64_t tiles = dt_ceil_div(bands * dt_ceil_div(job->n, most_width), threads) * threads;
    return dt_max(dt_ceil_div(job->n, 16 * (tiles / bands)) * 16, NARROWEST_TILE);
}

static void choose_tiles(matmul_job *job) {
    job->height = dt_min(dt_even_cut(job->m, DT_PANEL, 16), job->m);
    job->down = dt_ceil_div(job->m, job->height);
    int64_t most_width = job->m <= DT_PANEL / 4 ? DT_PANEL / 2 : DT_PANEL;
    if (dt_has_few_rows(job->b, job->m, job->k)) {
        most_width = few_rows_width(job);
    } else if (dt_suits_float_kernel(job->a, job->b, job->m, job->k)) {
        most_width = fair_width(job, most_width);
    }
    job->width = dt_min(dt_even_cut(job->n, most_width, 16), job->n);
    job->across = dt_ceil_div(job->n, job->width);
}

dt_status dt_cpu_matmul(const dt_array *out, const dt_array *a, const dt_array *b,
                        const dt_array *bias) {
    int batch_dims = out->ndim - 2;
    dt_cpu_fusion epilogue;
    matmul_job job = {.operands = {*a, *b},
                      .epilogue = dt_cpu_prepare_fusion(&epilogue, out->fused),
                      .out = {out->data, out->dtype, out->shape[batch_dims + 1], 1},
                      .a = last_two_dims(a),
                      .b = last_two_dims(b),
                      .m = out->shape[batch_dims],
                      .n = out->shape[batch_dims + 1],
                      .k = a->shape[batch_dims + 1]};
    if (bias) {
        job.bias =
            bias->ndim == 2 ? job.out : (dt_matrix){bias->data, bias->dtype, 0, bias->stride[0]};
    }
    dt_walk_init(&job.batches, (1U << batch_dims) - 1, a, b, 1);
    fold_batches(&job);
    if (job.n == 1 && job.m > 1) {
        turn_column_into_row(&job);
    }
    choose_tiles(&job);
    dt_cpu_parallel(multiply_tiles, &job, job.batches.numel * job.down * job.across,
                    job.width * column_cost(&job, job.height));
    return DT_OK;
}
