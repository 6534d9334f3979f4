/* Products with quantized matrices, whose format is in device/quantized.h.
 *
 * A block of threads takes one tile, and a few rows of the input. A lane has one row of the tile,
 * so a warp's loads are dense. The warps share out the tile's blocks, and add their sums in order.
 */
#include "device/cuda/kernels/elements.cuh"
#include "device/quantized.h"

using namespace dt;

namespace {

constexpr int WARPS = BLOCK / WARP;
constexpr int BAND = 8; /* rows of the input that share each load of weights */

static_assert(DT_TILE_ROWS == WARP && DT_BLOCK_COLUMNS == WARP && BAND <= WARPS);

struct rounding_job {
    const char *x;
    dt_dtype dtype;
    int size; /* of an element */
    dt_input_block *out;
    int64_t elements;
    int offset; /* of the weights' codes */
};

/* A warp rounds one block. As integers, magnitudes keep their order, and NaN is above them all. */
__global__ void __launch_bounds__(BLOCK) round_inputs(JOB(rounding_job)) {
    FOR_EACH_ITEM (item, job.elements) {
        float x = load_one<float, any_float>(job.x + item * job.size, job.dtype);
        int most = max(__float_as_int(x) & INT32_MAX, __float_as_int(DT_LEAST_MAGNITUDE));
        UNROLLED for (int distance = WARP / 2; distance > 0; distance /= 2) {
            most = max(most, __shfl_xor_sync(ALL_LANES, most, distance));
        }
        float largest = __int_as_float(most);
        int code = largest < INFINITY ? (int)rintf(x / largest * 127) : 0;
        int total = code;
        UNROLLED for (int distance = WARP / 2; distance > 0; distance /= 2) {
            total += __shfl_xor_sync(ALL_LANES, total, distance);
        }
        dt_input_block *block = job.out + item / WARP;
        block->codes[item % WARP] = (int8_t)code;
        if (item % WARP == 0) {
            block->scale = largest < INFINITY ? largest / 127 : NAN;
            block->excess = total * job.offset;
        }
    }
}

struct product_job {
    const dt_input_block *inputs;
    const int *codes;
    const float16 *scales;
    const float *bias; /* or NULL */
    char *out;
    dt_dtype dtype;
    int size; /* of an element of out */
    int64_t rows, tiles, blocks;
};

/* A block of a tile has as many groups as a code has bits. */
template <int BITS> DEVICE void load_weights(int (&weights)[DT_BLOCK_GROUPS], const int *codes) {
    UNROLLED for (int group = 0; group < BITS; group++) {
        weights[group] = codes[group * DT_TILE_ROWS];
        if constexpr (BITS == 4) {
            weights[group + 4] = weights[group] >> 4 & 0x0f0f0f0f;
            weights[group] &= 0x0f0f0f0f;
        }
    }
}

template <int BITS, int HEIGHT>
__global__ void __launch_bounds__(BLOCK) multiply(JOB(product_job)) {
    __shared__ float parts[HEIGHT][WARPS][WARP];
    int lane = threadIdx.x % WARP;
    int warp = threadIdx.x / WARP;
    int64_t bands = (job.rows + HEIGHT - 1) / HEIGHT;
    FOR_EACH_BLOCK (item, bands * job.tiles) {
        int64_t tile = item / bands;
        int64_t first = item % bands * HEIGHT;
        float totals[HEIGHT] = {};
        ROLLED for (int64_t b = warp; b < job.blocks; b += WARPS) {
            int64_t block = tile * job.blocks + b;
            int weights[DT_BLOCK_GROUPS];
            load_weights<BITS>(weights, job.codes + block * BITS * DT_TILE_ROWS + lane);
            float scale = convert<float>(job.scales[block * DT_TILE_ROWS + lane]);
            UNROLLED for (int r = 0; r < HEIGHT; r++) {
                const dt_input_block *x =
                    job.inputs + min(first + r, job.rows - 1) * job.blocks + b;
                int sum = -x->excess;
                UNROLLED for (int group = 0; group < DT_BLOCK_GROUPS; group++) {
                    sum = __dp4a(weights[group], ((const int *)x->codes)[group], sum);
                }
                totals[r] = fmaf((float)sum, scale * x->scale, totals[r]);
            }
        }
        UNROLLED for (int r = 0; r < HEIGHT; r++) {
            parts[r][warp][lane] = totals[r];
        }
        __syncthreads();
        if (warp < HEIGHT && first + warp < job.rows) {
            int64_t column = tile * DT_TILE_ROWS + lane;
            float sum = job.bias ? job.bias[column] : 0;
            UNROLLED for (int part = 0; part < WARPS; part++) {
                sum += parts[warp][part][lane];
            }
            int64_t place = (first + warp) * job.tiles * DT_TILE_ROWS + column;
            store_one<any_float>(job.out + place * job.size, job.dtype, sum);
        }
        __syncthreads();
    }
}

/* Copies an array unless it is dense, of the dtype, and starts at a 32-bit word. */
dt_status make_dense(scratch *memory, dt_array *array, dt_dtype dtype) {
    int64_t count = 1;
    bool suits = array->dtype == dtype && (uintptr_t)array->data % sizeof(int) == 0;
    for (int d = array->ndim - 1; d >= 0; d--) {
        suits = suits && (array->stride[d] == count || array->shape[d] == 1);
        count *= array->shape[d];
    }
    return suits || count == 0 ? (dt_status)DT_OK : dt_scratch_stage(memory, array, dtype);
}

dt_status tiled_product(dt_launch *work) {
    scratch memory;
    dt_array *in = work->inputs;
    for (int i = 0; i <= DT_TILED_BIAS && work->pieces[i]; i++) {
        DT_TRY(
            make_dense(&memory, &in[i], i == DT_TILED_BIAS ? (dt_dtype)DT_FLOAT32 : in[i].dtype));
    }
    const dt_array *out = work->results;
    bool narrow = in[DT_TILED_CODES].dtype == DT_UINT8;
    product_job job = {};
    job.codes = (const int *)in[DT_TILED_CODES].data;
    job.scales = (const float16 *)in[DT_TILED_SCALES].data;
    job.bias = work->pieces[DT_TILED_BIAS] ? (const float *)in[DT_TILED_BIAS].data : nullptr;
    job.out = (char *)out->data;
    job.dtype = out->dtype;
    job.size = dt_dtype_size(out->dtype);
    job.rows = dt_product(out->ndim - 2, out->shape);
    job.tiles = in[DT_TILED_CODES].shape[0];
    job.blocks = in[DT_TILED_CODES].shape[1];
    if (job.blocks > 0) {
        const dt_array *x = &in[DT_TILED_X];
        rounding_job rounding = {(const char *)x->data,
                                 x->dtype,
                                 dt_dtype_size(x->dtype),
                                 nullptr,
                                 job.rows * job.blocks * DT_BLOCK_COLUMNS,
                                 narrow ? DT_INT4_OFFSET : 0};
        DT_TRY(memory.take(job.rows * job.blocks, &rounding.out));
        DT_TRY(launch_items("quantized_linear", round_inputs, rounding.elements, rounding));
        job.inputs = rounding.out;
    }
    auto one_row = narrow ? multiply<4, 1> : multiply<8, 1>;
    auto many_rows = narrow ? multiply<4, BAND> : multiply<8, BAND>;
    return launch("quantized_linear", job.rows == 1 ? one_row : many_rows,
                  dt_ceil_div(job.rows, BAND) * job.tiles, BLOCK, job);
}

} // namespace

DT_FAST_KERNEL(cuda, tiled_product, tiled_product, NULL, 0)
