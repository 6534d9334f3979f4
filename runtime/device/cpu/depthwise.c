/* float32 convolution in which each group has one input channel, and its two gradients. That leaves
 * no matrix to multiply, so each tap of the kernel passes over the rows of the image. */
#include <string.h>

#include "device/cpu/cpu.h"
#include "device/cpu/threads.h"
#include "device/cpu/walk.h"

/* The parameters of the three rows. An image starts at dim 3 of its tensor. */
enum {
    FIRST,
    SECOND,
    STRIDE = 3,
    PADDING,
    DILATION,
    BIAS,
    IMAGE = 3
};

typedef enum role {
    X,
    WEIGHT,
    Y
} role;

typedef float floats __attribute__((vector_size(16)));

/* The image has rows and columns here; one of one dim is a single row. */
typedef struct depthwise_job {
    role made;
    const dt_array *arrays[3]; /* by role */
    const dt_array *bias;
    int64_t sizes[3][2]; /* by role, of the image or the kernel */
    int64_t step[2], padding[2], dilation[2];
} depthwise_job;

/* The part of y that one tap reaches, and the elements of x that it meets there. */
typedef struct overlap {
    float *x, *y;
    int64_t rows, columns;
    int64_t x_pitch, y_pitch;
} overlap;

static floats load(const float *from, int64_t step) {
    if (step != 1) {
        return (floats){from[0], from[step], from[2 * step], from[3 * step]};
    }
    floats values;
    memcpy(&values, from, sizeof values);
    return values;
}

static inline void add_scaled(float *to, int64_t to_step, const float *from, int64_t from_step,
                              float weight, int64_t count) {
    int64_t i = 0;
    for (; to_step == 1 && i + 4 <= count; i += 4) {
        floats sums = load(to + i, 1) + load(from + i * from_step, from_step) * weight;
        memcpy(to + i, &sums, sizeof sums);
    }
    for (; i < count; i++) {
        to[i * to_step] += from[i * from_step] * weight;
    }
}

static inline double dot(const float *x, int64_t step, const float *y, int64_t count) {
    double total = 0;
    int64_t i = 0;
    while (i + 4 <= count) { /* in short runs, so that rounding does not grow with the row */
        floats sums = {0};
        for (int64_t end = dt_min(count, i + 256); i + 4 <= end; i += 4) {
            sums += load(x + i * step, step) * load(y + i, 1);
        }
        total += (sums[0] + sums[1]) + (sums[2] + sums[3]);
    }
    for (; i < count; i++) {
        total += x[i * step] * y[i];
    }
    return total;
}

/* Adds the tap's terms to x or y, or gives the sum of those of the weight. */
__attribute__((always_inline)) static inline double apply_tap(role made, overlap o, int64_t step,
                                                              float weight) {
    double sum = 0;
    for (int64_t row = 0; row < o.rows; row++) {
        float *x = o.x + row * o.x_pitch;
        float *y = o.y + row * o.y_pitch;
        if (made == Y) {
            add_scaled(y, 1, x, step, weight, o.columns);
        } else if (made == X) {
            add_scaled(x, step, y, 1, weight, o.columns);
        } else {
            sum += dot(x, step, y, o.columns);
        }
    }
    return sum;
}

/* A plane is one channel of one sample, or one kernel. */
static float *plane(const depthwise_job *job, role r, int64_t index) {
    return (float *)job->arrays[r]->data + index * job->sizes[r][0] * job->sizes[r][1];
}

static overlap overlap_of(const depthwise_job *job, int64_t y_plane, int64_t tap) {
    const int64_t at[] = {tap / job->sizes[WEIGHT][1], tap % job->sizes[WEIGHT][1]};
    int64_t first[2];
    int64_t start[2];
    int64_t count[2];
    for (int d = 0; d < 2; d++) {
        int64_t shift = at[d] * job->dilation[d] - job->padding[d];
        int64_t end = dt_ceil_div(dt_max(job->sizes[X][d] - shift, 0), job->step[d]);
        first[d] = dt_ceil_div(dt_max(-shift, 0), job->step[d]);
        start[d] = first[d] * job->step[d] + shift;
        count[d] = dt_min(end, job->sizes[Y][d]) - first[d];
        if (count[d] <= 0) {
            return (overlap){0};
        }
    }
    int64_t x_plane = y_plane / job->arrays[Y]->shape[2];
    return (overlap){plane(job, X, x_plane) + start[0] * job->sizes[X][1] + start[1],
                     plane(job, Y, y_plane) + first[0] * job->sizes[Y][1] + first[1],
                     count[0],
                     count[1],
                     job->step[0] * job->sizes[X][1],
                     job->sizes[Y][1]};
}

/* The planes of y whose terms go into one plane of the result are `count`, and `apart`. */
static void make_plane(const depthwise_job *job, int64_t index) {
    const int64_t *y = job->arrays[Y]->shape;
    int64_t kernels = y[1] * y[2];
    int64_t first = job->made == X ? index * y[2] : index;
    int64_t count = job->made == X ? y[2] : job->made == WEIGHT ? y[0] : 1;
    int64_t apart = job->made == X ? 1 : kernels;
    for (int64_t tap = 0; tap < job->sizes[WEIGHT][0] * job->sizes[WEIGHT][1]; tap++) {
        double sum = 0;
        for (int64_t i = 0, at = first; i < count; i++, at += apart) {
            overlap o = overlap_of(job, at, tap);
            float weight = job->made == WEIGHT ? 0 : plane(job, WEIGHT, at % kernels)[tap];
            sum += job->step[1] == 1 ? apply_tap(job->made, o, 1, weight)
                                     : apply_tap(job->made, o, job->step[1], weight);
        }
        if (job->made == WEIGHT) {
            plane(job, WEIGHT, index)[tap] = (float)sum;
        }
    }
}

static void make_planes(const void *context, int thread, int64_t begin, int64_t end) {
    const depthwise_job *job = context;
    const dt_array *bias = job->bias;
    int64_t size = job->sizes[job->made][0] * job->sizes[job->made][1];
    (void)thread;
    for (int64_t index = begin; index < end; index++) {
        float *out = plane(job, job->made, index);
        memset(out, 0, (size_t)size * sizeof *out);
        make_plane(job, index);
        if (bias) {
            int64_t offset = index / bias->shape[1] % bias->shape[0] * bias->stride[0] +
                             index % bias->shape[1] * bias->stride[1];
            add_scaled(out, 1, (const float *)bias->data + offset, 0, 1, size);
        }
    }
}

static dt_status run(const dt_launch *launch, role made, role first, role second) {
    depthwise_job job = {made, .bias = made == Y ? dt_launch_input(launch, BIAS) : NULL,
                         .sizes = {{1, 1}, {1, 1}, {1, 1}}, .step = {1, 1}};
    job.arrays[made] = launch->results;
    job.arrays[first] = &launch->inputs[FIRST];
    job.arrays[second] = &launch->inputs[SECOND];
    for (int d = 0, to = IMAGE + 2 - launch->results->ndim; to < 2; d++, to++) {
        for (role r = X; r <= Y; r++) {
            job.sizes[r][to] = job.arrays[r]->shape[IMAGE + d];
        }
        job.step[to] = ((const int64_t *)launch->inputs[STRIDE].data)[d];
        job.padding[to] = ((const int64_t *)launch->inputs[PADDING].data)[d];
        job.dilation[to] = ((const int64_t *)launch->inputs[DILATION].data)[d];
    }
    int64_t planes = dt_product(IMAGE, launch->results->shape);
    int64_t terms = dt_dense_count(job.arrays[Y]) * dt_product(2, job.sizes[WEIGHT]);
    dt_cpu_parallel(make_planes, &job, planes, 4 * terms / planes);
    return DT_OK;
}

/* With more output channels to a group, the matrix product is faster. */
static bool suits(const dt_launch *launch, const dt_array *x, const dt_array *y) {
    bool dense = launch->results->dtype == DT_FLOAT32;
    for (int i = FIRST; i <= SECOND; i++) {
        dense = dense && launch->inputs[i].dtype == DT_FLOAT32 &&
                dt_dense_count(&launch->inputs[i]) > 0;
    }
    return dense && x->ndim <= IMAGE + 2 && x->shape[2] == 1 && y->shape[2] <= 2;
}

#define DEPTHWISE(op, made, first, second, x, y)        \
    static dt_status op(dt_launch *launch) {            \
        return run(launch, made, first, second);        \
    }                                                   \
    static bool accepts_##op(const dt_launch *launch) { \
        return suits(launch, x, y);                     \
    }                                                   \
    DT_FAST_KERNEL(cpu, op, op, accepts_##op, 1)

DEPTHWISE(convolve, Y, X, WEIGHT, &launch->inputs[FIRST], launch->results)
DEPTHWISE(convolve_transposed, X, Y, WEIGHT, launch->results, &launch->inputs[FIRST])
DEPTHWISE(correlate, WEIGHT, X, Y, &launch->inputs[FIRST], &launch->inputs[SECOND])
