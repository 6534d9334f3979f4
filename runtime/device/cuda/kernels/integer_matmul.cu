/* Matrix products of integers, which cuBLAS lacks. They are summed in 64 bits, and wrap. */
#include "device/cuda/kernels/elements.cuh"

using namespace dt;

namespace {

constexpr int TILE = 16;
static_assert(TILE * TILE == BLOCK);

struct matrix {
    char *data;
    dt_dtype dtype;
    int64_t row_stride, column_stride;

    DEVICE char *at(int64_t batch_offset, int64_t row, int64_t column) const {
        return data + batch_offset + row * row_stride + column * column_stride;
    }

    DEVICE uint64_t get(int64_t batch_offset, int64_t row, int64_t column) const {
        return load_one<int64_t, any_integer>(at(batch_offset, row, column), dtype);
    }
};

struct product_job {
    dt_sweep batches; /* over out, a and b */
    matrix out, a, b, bias;
    int64_t m, n, k;
    int64_t tiles;
    dt_divider down, across;
};

__global__ void __launch_bounds__(BLOCK) multiply_tiles(JOB(product_job)) {
    __shared__ uint64_t a[TILE][TILE], b[TILE][TILE];
    int x = threadIdx.x % TILE;
    int y = threadIdx.x / TILE;
    FOR_EACH_BLOCK (block, job.tiles) {
        int64_t batch = block;
        int64_t column = divide(batch, job.across) * TILE + x;
        int64_t row = divide(batch, job.down) * TILE + y;
        place<3> at(job.batches, batch);
        uint64_t sum = job.bias.data && column < job.n ? job.bias.get(0, 0, column) : 0;
        ROLLED for (int64_t i = 0; i < job.k; i += TILE) {
            a[y][x] = row < job.m && i + x < job.k ? job.a.get(at.offset[1], row, i + x) : 0;
            b[y][x] = i + y < job.k && column < job.n ? job.b.get(at.offset[2], i + y, column) : 0;
            __syncthreads();
            UNROLLED for (int j = 0; j < TILE; j++) {
                sum += a[y][j] * b[j][x];
            }
            __syncthreads();
        }
        if (row < job.m && column < job.n) {
            store_one<any_integer>(job.out.at(at.offset[0], row, column), job.out.dtype, sum);
        }
    }
}

matrix matrix_of(const dt_array *array) {
    int last = array->ndim - 1;
    return {(char *)array->data, array->dtype, last > 0 ? byte_stride(array, last - 1) : 0,
            byte_stride(array, last)};
}

} // namespace

dt_status dt_cuda_integer_matmul(const dt_array *out, const dt_array *a, const dt_array *b,
                                 const dt_array *bias) {
    int batch_dims = out->ndim - 2;
    dt_loops batches = loops_over((1U << batch_dims) - 1, out, a, b);
    product_job job;
    dt_sweep_init(&job.batches, &batches, 1);
    job.out = matrix_of(out);
    job.a = matrix_of(a);
    job.b = matrix_of(b);
    job.bias = bias ? matrix_of(bias) : matrix();
    job.m = out->shape[batch_dims];
    job.n = out->shape[batch_dims + 1];
    job.k = a->shape[batch_dims + 1];
    job.down = dt_make_divider(dt_ceil_div(job.m, TILE));
    job.across = dt_make_divider(dt_ceil_div(job.n, TILE));
    job.tiles = job.batches.items * job.down.value * job.across.value;
    return launch("matmul", multiply_tiles, job.tiles, BLOCK, job);
}
