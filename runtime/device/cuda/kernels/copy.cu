/* Moving bits: copies within a dtype, which pack and unpack transfers, and fills. */
#include "device/cuda/kernels/elements.cuh"

using namespace dt;

namespace {

constexpr int TILE = 64;          /* the side of a transposed tile, in elements */
constexpr int SMALLEST_SIDE = 16; /* that is worth a tile */

/* Narrow units need more loads in flight. */
template <class Unit> constexpr int DEPTH = sizeof(Unit) < 8 ? 8 : 4;

struct copy_job {
    dt_sweep sweep;
    char *out;
    const char *in; /* or NULL, to fill */
    uint4 value;
};

template <class Unit> __global__ void __launch_bounds__(BLOCK) copy_units(JOB(copy_job)) {
    FOR_EACH_ITEM (item, job.sweep.items) {
        place<2> at(job.sweep, item);
        Unit units[DEPTH<Unit>];
        UNROLLED for (int i = 0; i < DEPTH<Unit>; i++) {
            units[i] = bits_as<Unit>(job.value);
            if (job.in && i < at.count) {
                units[i] = *(const Unit *)(job.in + at.offset[1] + i * job.sweep.jump[1]);
            }
        }
        UNROLLED for (int i = 0; i < DEPTH<Unit>; i++) {
            if (i < at.count) {
                *(Unit *)(job.out + at.offset[0] + i * job.sweep.jump[0]) = units[i];
            }
        }
    }
}

/* Runs that are dense on both sides move in the widest units that their alignment allows. */
dt_status copy_in_units(copy_job *job, dt_loops *loops, int size) {
    int unit = size;
    if (loops->stride[0][0] == size && (!job->in || loops->stride[0][1] == size)) {
        unit = dt_loops_unit(loops, size, job->out, job->in);
        dt_loops_widen(loops, unit / size);
    }
    return with_unit_type(unit, [&](auto type) {
        using Unit = TYPE_OF(type);
        dt_sweep_init(&job->sweep, loops, DEPTH<Unit>);
        return launch_items("copy", copy_units<Unit>, job->sweep.items, *job);
    });
}

/* `out` runs along x, and `in` along y. The sweep's last two operands are a tile's x and y. */
struct transpose_job {
    dt_sweep tiles;
    char *out;
    const char *in;
    int64_t width, height;
    int64_t x_stride[2], y_stride[2];
};

template <class Unit> __global__ void __launch_bounds__(BLOCK) transpose_tiles(JOB(transpose_job)) {
    constexpr int LINES = BLOCK / TILE; /* that the block touches at once */
    constexpr int PADDING = sizeof(Unit) < 4 ? 4 / sizeof(Unit) : 1; /* against bank conflicts */
    __shared__ Unit tile[TILE][TILE + PADDING];
    int lane = threadIdx.x % TILE;
    int line = threadIdx.x / TILE;
    FOR_EACH_BLOCK (block, job.tiles.items) {
        place<4> at(job.tiles, block);
        int width = (int)dt_min(job.width - at.offset[2], TILE);
        int height = (int)dt_min(job.height - at.offset[3], TILE);
        const char *from = job.in + at.offset[1] + lane * job.y_stride[1] + line * job.x_stride[1];
        Unit units[TILE / LINES];
        UNROLLED for (int i = 0; i < TILE / LINES; i++, from += LINES * job.x_stride[1]) {
            units[i] = lane < height && line + i * LINES < width ? *(const Unit *)from : 0;
        }
        UNROLLED for (int i = 0; i < TILE / LINES; i++) {
            tile[line + i * LINES][lane] = units[i];
        }
        __syncthreads();
        char *to = job.out + at.offset[0] + lane * job.x_stride[0] + line * job.y_stride[0];
        UNROLLED for (int i = 0; i < TILE / LINES; i++, to += LINES * job.y_stride[0]) {
            if (lane < width && line + i * LINES < height) {
                *(Unit *)to = tile[lane][line + i * LINES];
            }
        }
        __syncthreads();
    }
}

/* The loop that `in` runs along, if that is worth a transposition, and otherwise 0. */
int crossing_loop(const dt_loops *loops) {
    int along = 0;
    for (int loop = 1; loop < loops->count; loop++) {
        int64_t stride = loops->stride[loop][1];
        along = stride != 0 && stride < loops->stride[along][1] ? loop : along;
    }
    return dt_min(loops->size[0], loops->size[along]) >= SMALLEST_SIDE ? along : 0;
}

void count_in_tiles(dt_loops *loops, int loop, int coordinate) {
    loops->size[loop] = dt_ceil_div(loops->size[loop], TILE);
    loops->stride[loop][0] *= TILE;
    loops->stride[loop][1] *= TILE;
    loops->stride[loop][coordinate] = TILE;
}

dt_status transpose(const dt_array *out, const dt_array *in, dt_loops *loops, int along) {
    transpose_job job;
    job.out = (char *)out->data;
    job.in = (const char *)in->data;
    job.width = loops->size[0];
    job.height = loops->size[along];
    memcpy(job.x_stride, loops->stride[0], sizeof job.x_stride);
    memcpy(job.y_stride, loops->stride[along], sizeof job.y_stride);
    count_in_tiles(loops, 0, 2);
    count_in_tiles(loops, along, 3);
    dt_sweep_init(&job.tiles, loops, 1);
    int size = dt_dtype_size(out->dtype);
    auto kernel = size == 1   ? transpose_tiles<uint8_t>
                  : size == 2 ? transpose_tiles<uint16_t>
                  : size == 4 ? transpose_tiles<uint32_t>
                              : transpose_tiles<uint64_t>;
    return launch("transpose", kernel, job.tiles.items, BLOCK, job);
}

bool is_one_run(const dt_loops *loops, int operand, int size) {
    return loops->count == 1 && loops->stride[0][operand] == size;
}

} // namespace

dt_status dt_cuda_copy(const dt_array *out, const dt_array *in) {
    if (dt_array_numel(out) == 0) {
        return DT_OK;
    }
    if (out->dtype != in->dtype) {
        return dt_cuda_convert(out, in);
    }
    int size = dt_dtype_size(out->dtype);
    dt_loops loops = loops_over(DT_EVERY_DIM, out, in);
    if (is_one_run(&loops, 0, size) && is_one_run(&loops, 1, size)) {
        return dt_cuda_check(cudaMemcpyAsync(out->data, in->data, (size_t)(loops.size[0] * size),
                                             cudaMemcpyDeviceToDevice, dt_cuda.stream),
                             "cudaMemcpyAsync");
    }
    if (int along = crossing_loop(&loops)) {
        return transpose(out, in, &loops, along);
    }
    copy_job job;
    job.out = (char *)out->data;
    job.in = (const char *)in->data;
    job.value = uint4();
    return copy_in_units(&job, &loops, size);
}

dt_status dt_cuda_fill(const dt_array *out, dt_element value) {
    if (dt_array_numel(out) == 0) {
        return DT_OK;
    }
    int size = dt_dtype_size(out->dtype);
    dt_loops loops = loops_over(DT_EVERY_DIM, out);
    if (is_one_run(&loops, 0, size) && memcmp(value.bytes, value.bytes + 1, size - 1) == 0) {
        return dt_cuda_check(cudaMemsetAsync(out->data, value.bytes[0],
                                             (size_t)(loops.size[0] * size), dt_cuda.stream),
                             "cudaMemsetAsync");
    }
    copy_job job;
    job.out = (char *)out->data;
    job.in = nullptr;
    job.value = repeated(value, size);
    return copy_in_units(&job, &loops, size);
}
