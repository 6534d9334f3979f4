/* float32 convolution as a product of the weight and the image's patches. Those are packed straight
 * into the product's blocks, and never laid out as a whole. */
#include "device/cpu/cpu.h"
#include "device/cpu/product.h"
#include "device/cpu/threads.h"
#include "device/cpu/walk.h"

/* The parameters of the row. An image starts at dim 3 of its tensor. */
enum {
    X,
    WEIGHT,
    STRIDE = 3,
    PADDING,
    DILATION,
    BIAS,
    IMAGE = 3
};

/* The columns of a group's product are the windows of all samples. An image has three dims here. */
typedef struct convolve_job {
    const dt_array *x, *weight, *bias, *y;
    dt_patches patches; /* what all tiles share */
    int64_t counts[3], step[3], padding[3];
    int64_t windows; /* of a sample */
    int64_t columns;
    int64_t height, width; /* of a tile */
    int64_t down, across;  /* how many tiles */
} convolve_job;

static int64_t entry(const dt_launch *launch, int list, int d) {
    return ((const int64_t *)launch->inputs[list].data)[d];
}

/* The columns after the last one lie outside the image. */
static void locate_windows(const convolve_job *job, int64_t first, int64_t count, dt_patches *p) {
    int64_t at[3];
    int64_t sample = first;
    for (int d = 2; d >= 0; sample /= job->counts[d--]) {
        at[d] = sample % job->counts[d];
    }
    for (int64_t j = 0; j < DT_PATCH_COLUMNS; j++) {
        int64_t offset = sample * job->x->stride[0];
        for (int d = 0; d < 3; d++) {
            int64_t start = at[d] * job->step[d] - job->padding[d];
            p->start[d][j] = j < count ? (int32_t)start : p->size[d];
            offset += start * p->stride[d];
        }
        p->offset[j] = j < count ? (int32_t)offset : 0;
        int d = 2;
        for (; d >= 0 && ++at[d] == job->counts[d]; d--) {
            at[d] = 0;
        }
        sample += d < 0;
    }
}

/* The result from a channel and a column on, as far as that column's sample goes. */
static dt_matrix result_at(const convolve_job *job, int64_t channel, int64_t column) {
    int64_t channels = job->y->shape[1] * job->y->shape[2];
    return dt_matrix_from((dt_matrix){job->y->data, DT_FLOAT32, job->windows, 1},
                          column / job->windows * channels + channel, column % job->windows);
}

static void multiply_tile(const convolve_job *job, int64_t group, int64_t row, int64_t column,
                          char *workspace) {
    const dt_array *weight = job->weight;
    int64_t m = dt_min(job->height, weight->shape[1] - row);
    int64_t n = dt_min(job->width, job->columns - column);
    int64_t channel = group * weight->shape[1] + row;
    bool direct = column % job->windows + n <= job->windows;
    dt_matrix out = direct ? result_at(job, channel, column)
                           : (dt_matrix){workspace + DT_PANEL_BYTES, DT_FLOAT32, job->width, 1};
    int64_t k = dt_product(weight->ndim - 2, weight->shape + 2);
    dt_matrix filters = dt_matrix_from((dt_matrix){weight->data, DT_FLOAT32, k, 1}, channel, 0);
    dt_float_product product = {out, .a = filters, .m = m, .n = n, .k = k};
    if (job->bias) {
        dt_matrix bias = {job->bias->data, DT_FLOAT32, job->bias->stride[1], 0};
        bias.data += group * job->bias->stride[0] * (int64_t)sizeof(float);
        dt_matrix_copy(out, dt_matrix_from(bias, row, 0), m, n);
        product.addend = out;
    }
    dt_patches patches = job->patches;
    patches.data += group * job->x->stride[1];
    locate_windows(job, column, n, &patches);
    dt_cpu_kernels.patch_product(&product, &patches, workspace);
    for (int64_t j = 0, run = 0; !direct && j < n; j += run) {
        run = dt_min(n - j, job->windows - (column + j) % job->windows);
        dt_matrix_copy(result_at(job, channel, column + j), dt_matrix_from(out, 0, j), m, run);
    }
}

static void multiply_tiles(const void *context, int thread, int64_t begin, int64_t end) {
    const convolve_job *job = context;
    for (int64_t tile = begin; tile < end; tile++) {
        int64_t band = tile / job->down;
        multiply_tile(job, band / job->across, tile % job->down * job->height,
                      band % job->across * job->width, dt_cpu_workspace(thread));
    }
}

/* Equal parts of at most `most`, in whole units. */
static int64_t even_cut(int64_t size, int64_t most, int64_t unit) {
    return dt_ceil_div(dt_ceil_div(size, dt_ceil_div(size, most)), unit) * unit;
}

/* Each tile packs its own patches, so rows are cut finer only to give every thread a fair share. */
static void choose_tiles(convolve_job *job, int64_t column_cost) {
    int64_t rows = job->weight->shape[1];
    job->width = even_cut(job->columns, DT_PATCH_COLUMNS, 16);
    job->across = dt_ceil_div(job->columns, job->width);
    int64_t bands = job->weight->shape[0] * job->across;
    int64_t threads = dt_cpu_threads_for(job->weight->shape[0] * job->columns, column_cost);
    int64_t parts = bands % threads == 0 || bands >= 8 * threads ? 1 : threads;
    job->height = even_cut(rows, dt_min(dt_ceil_div(rows, parts), DT_PANEL), 6);
    job->down = dt_ceil_div(rows, job->height);
}

static dt_status convolve(dt_launch *launch) {
    const dt_array *x = &launch->inputs[X];
    const dt_array *weight = &launch->inputs[WEIGHT];
    convolve_job job = {x,
                        weight,
                        dt_launch_input(launch, BIAS),
                        launch->results,
                        .patches = {x->data, x->stride[2], {1, 1, 1}, .kernel = {1, 1, 1}},
                        .counts = {1, 1, 1}};
    for (int d = 0, to = IMAGE + 3 - x->ndim; to < 3; d++, to++) {
        job.patches.size[to] = (int32_t)x->shape[IMAGE + d];
        job.patches.stride[to] = (int32_t)x->stride[IMAGE + d];
        job.patches.kernel[to] = (int32_t)weight->shape[IMAGE + d];
        job.patches.dilation[to] = (int32_t)entry(launch, DILATION, d);
        job.counts[to] = job.y->shape[IMAGE + d];
        job.step[to] = entry(launch, STRIDE, d);
        job.padding[to] = entry(launch, PADDING, d);
    }
    job.windows = dt_product(3, job.counts);
    job.columns = x->shape[0] * job.windows;
    int64_t column_cost =
        dt_product(weight->ndim - 2, weight->shape + 2) * (4 + weight->shape[1] / 4);
    choose_tiles(&job, column_cost);
    dt_cpu_parallel(multiply_tiles, &job, weight->shape[0] * job.across * job.down,
                    job.width * column_cost / job.down);
    return DT_OK;
}

/* Places in the image, and their offsets, must fit 32 bits. */
static bool accepts(const dt_launch *launch) {
    const dt_array *x = &launch->inputs[X];
    const dt_array *weight = &launch->inputs[WEIGHT];
    double reach = (double)x->shape[0] * (double)x->stride[0];
    for (int d = 0; d < x->ndim - IMAGE; d++) {
        double extent = (double)weight->shape[IMAGE + d] * (double)entry(launch, DILATION, d);
        reach += (extent + (double)(x->shape[IMAGE + d] + 2 * entry(launch, PADDING, d))) *
                 (double)dt_max(x->stride[IMAGE + d], 1);
    }
    return dt_cpu_kernels.patch_product && x->dtype == DT_FLOAT32 && reach < INT32_MAX &&
           launch->pieces[X]->numel > 0 && dt_dense_count(weight) > 0;
}

DT_FAST_KERNEL(cpu, convolve, convolve, accepts, 0)
