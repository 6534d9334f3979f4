/* Quantizing matrices and multiplying by them, shared among the threads by tiles. */
#include "device/cpu/quantized.h"

#include "device/cpu/cpu.h"
#include "device/cpu/fused.h"
#include "device/cpu/kernels.h"
#include "device/cpu/threads.h"
#include "device/cpu/walk.h"

enum {
    BAND = 64,          /* rows of the input that pass over a tile while it is in the cache */
    STREAMING_ROWS = 3, /* with so few, reading the weights takes most of the time */
    BLOCK_WEIGHTS = DT_TILE_ROWS * DT_BLOCK_COLUMNS
};

static int bits_of(const dt_array *codes) {
    return codes->dtype == DT_UINT8 ? 4 : 8;
}

/* The memory of a dense copy of an array. */
typedef struct copy {
    void *data;
    size_t bytes;
} copy;

static dt_status make_dense(dt_array *array, dt_dtype dtype, copy *made) {
    size_t bytes = (size_t)(dt_product(array->ndim, array->shape) * dt_dtype_size(dtype));
    if (bytes == 0 || (array->dtype == dtype && dt_dense_count(array) >= 0)) {
        return DT_OK;
    }
    DT_TRY(dt_cpu_allocate(bytes, &made->data));
    made->bytes = bytes;
    dt_array given = *array;
    array->data = made->data;
    array->dtype = dtype;
    dt_dense_strides(array->ndim, array->shape, array->stride);
    return dt_cpu_copy(array, &given);
}

/* ---- Products ---- */

typedef struct product_job {
    const dt_array *x, *codes, *scales, *bias;
    dt_matrix out;
    const dt_cpu_fusion *epilogue; /* or NULL */
    dt_input_block *inputs;
    int64_t rows, tiles, blocks;
    int64_t run; /* the tiles in an item of work */
    int bits;
} product_job;

static void round_inputs(const void *context, int thread, int64_t begin, int64_t end) {
    const product_job *job = context;
    dt_buffer buffer;
    (void)thread;
    for (int64_t first = begin; first < end; first += DT_BLOCK / DT_BLOCK_COLUMNS) {
        int64_t count = dt_min(DT_BLOCK / DT_BLOCK_COLUMNS, end - first);
        dt_matrix x = {job->x->data, job->x->dtype, DT_BLOCK_COLUMNS, 1};
        const float *values = dt_cpu_stage(&buffer, DT_FLOAT32, dt_matrix_from(x, first, 0).data,
                                           x.dtype, 1, count * DT_BLOCK_COLUMNS);
        dt_cpu_kernels.quantized->round_inputs(job->inputs + first, values, count, job->bits);
    }
}

static void multiply_run(const product_job *job, int64_t row, int64_t tile, char *workspace) {
    int64_t tiles = dt_min(job->run, job->tiles - tile);
    dt_matrix out = job->epilogue ? job->out : dt_matrix_from(job->out, row, tile * DT_TILE_ROWS);
    dt_matrix sums = !job->epilogue && out.dtype == DT_FLOAT32
                         ? out
                         : (dt_matrix){workspace, DT_FLOAT32, tiles * DT_TILE_ROWS, 1};
    dt_tile_product product = {
        .out = (float *)sums.data,
        .out_step = sums.row_stride,
        .bias = job->bias ? (const float *)job->bias->data + tile * DT_TILE_ROWS : NULL,
        .inputs = job->inputs + row * job->blocks,
        .codes = (const uint8_t *)job->codes->data + tile * job->codes->stride[0],
        .scales = (const uint16_t *)job->scales->data + tile * job->scales->stride[0],
        .rows = dt_min(BAND, job->rows - row),
        .tiles = tiles,
        .blocks = job->blocks,
        .bits = job->bits};
    dt_cpu_kernels.quantized->multiply(&product);
    if (job->epilogue) {
        dt_cpu_run_epilogue_on_tile(job->epilogue, row * out.row_stride + tile * DT_TILE_ROWS,
                                    out.row_stride, sums, product.rows, tiles * DT_TILE_ROWS);
    } else if (sums.data != out.data) {
        dt_matrix_copy(out, sums, product.rows, tiles * DT_TILE_ROWS);
    }
}

static void multiply_runs(const void *context, int thread, int64_t begin, int64_t end) {
    const product_job *job = context;
    int64_t across = dt_ceil_div(job->tiles, job->run);
    for (int64_t item = begin; item < end; item++) {
        multiply_run(job, item / across * BAND, item % across * job->run, dt_cpu_workspace(thread));
    }
}

static dt_status multiply(const dt_launch *launch) {
    const dt_array *out = launch->results;
    const dt_array *codes = &launch->inputs[DT_TILED_CODES];
    dt_cpu_fusion epilogue;
    product_job job = {.x = &launch->inputs[DT_TILED_X],
                       .epilogue = dt_cpu_prepare_fusion(&epilogue, out->fused),
                       .codes = codes,
                       .scales = &launch->inputs[DT_TILED_SCALES],
                       .bias = dt_launch_input(launch, DT_TILED_BIAS),
                       .out = {out->data, out->dtype, codes->shape[0] * DT_TILE_ROWS, 1},
                       .rows = dt_product(out->ndim - 2, out->shape),
                       .tiles = codes->shape[0],
                       .blocks = codes->shape[1],
                       .bits = bits_of(codes)};
    size_t bytes = (size_t)(job.rows * job.blocks + 1) * sizeof *job.inputs;
    void *inputs;
    DT_TRY(dt_cpu_allocate(bytes, &inputs));
    job.inputs = inputs;
    dt_cpu_parallel(round_inputs, &job, job.rows * job.blocks, 8 * (int64_t)DT_BLOCK_COLUMNS);
    /* Reading a weight, and then about eight multiplications in the time that a byte takes. */
    int64_t cost = (job.blocks + 1) * BLOCK_WEIGHTS * (job.bits + dt_min(job.rows, BAND)) / 8;
    job.run = 1;
    if (job.rows <= STREAMING_ROWS) {
        cost *= DT_COLD_BYTE;
        job.run = dt_ceil_div(job.tiles, dt_cpu_count_streams(job.tiles, cost));
    }
    dt_cpu_parallel(multiply_runs, &job,
                    dt_ceil_div(job.rows, BAND) * dt_ceil_div(job.tiles, job.run), job.run * cost);
    dt_cpu_release(inputs, bytes);
    return DT_OK;
}

static dt_status tiled_product(dt_launch *launch) {
    copy copies[DT_TILED_BIAS + 1] = {0};
    dt_status status = DT_OK;
    for (int i = 0; status == DT_OK && i < DT_COUNT(copies) && launch->pieces[i]; i++) {
        dt_array *input = &launch->inputs[i];
        status = make_dense(input, i == DT_TILED_BIAS ? DT_FLOAT32 : input->dtype, &copies[i]);
    }
    status = status == DT_OK ? multiply(launch) : status;
    for (int i = 0; i < DT_COUNT(copies); i++) {
        if (copies[i].data) {
            dt_cpu_release(copies[i].data, copies[i].bytes);
        }
    }
    return status;
}

DT_FAST_KERNEL(cpu, tiled_product, tiled_product, NULL, 0)

/* ---- Quantizing ---- */

/* The dims of the weights, once a lone matrix has been made a stack. */
enum {
    MATRIX,
    TILE,
    ROW,
    BLOCK,
    HALF,
    GROUP,
    COLUMN,
    DIMS
};

static dt_array as_stack(dt_array weights) {
    if (weights.ndim < DIMS) {
        dt_array_insert_dim(&weights, 0);
    }
    return weights;
}

static void pack_blocks(const void *context, int thread, int64_t begin, int64_t end) {
    const dt_launch *launch = context;
    dt_array weights = as_stack(launch->inputs[0]);
    const int64_t *shape = weights.shape;
    const int64_t *stride = weights.stride;
    int bits = bits_of(launch->results);
    _Alignas(64) float columns[BLOCK_WEIGHTS];
    (void)thread;
    for (int64_t i = begin; i < end; i++) {
        int64_t tile = i / shape[BLOCK];
        int64_t offset = tile / shape[TILE] * stride[MATRIX] + tile % shape[TILE] * stride[TILE] +
                         i % shape[BLOCK] * stride[BLOCK];
        dt_matrix block = {(char *)weights.data + offset * dt_dtype_size(weights.dtype),
                           weights.dtype, stride[COLUMN], stride[ROW]};
        dt_matrix_copy((dt_matrix){(char *)columns, DT_FLOAT32, DT_TILE_ROWS, 1}, block,
                       DT_BLOCK_COLUMNS, DT_TILE_ROWS);
        dt_cpu_kernels.quantized->pack(
            (uint8_t *)launch->results[0].data + i * BLOCK_WEIGHTS * bits / 8,
            (float *)launch->results[1].data + i * DT_TILE_ROWS, columns, bits);
    }
}

static dt_status pack_tiles(dt_launch *launch) {
    const dt_array *scales = &launch->results[1];
    dt_cpu_parallel(pack_blocks, launch, dt_product(scales->ndim - 1, scales->shape),
                    16 * (int64_t)BLOCK_WEIGHTS);
    return DT_OK;
}

static bool has_even_columns(const dt_launch *launch) {
    dt_array weights = as_stack(launch->inputs[0]);
    const int64_t *stride = weights.stride;
    return stride[GROUP] == DT_GROUP_COLUMNS * stride[COLUMN] &&
           (weights.shape[HALF] == 1 || stride[HALF] == weights.shape[GROUP] * stride[GROUP]);
}

DT_FAST_KERNEL(cpu, pack_tiles, pack_tiles, has_even_columns, 0)
