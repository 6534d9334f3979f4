/* Small CUDA programs, each with a fault that can be planted in it. emulation_spec.lua runs them.
 *
 *     scenarios NAME [planted]
 *
 * Each prints what it has computed. */
#include <cublasLt.h>
#include <cublas_v2.h>
#include <curand_kernel.h>
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

namespace {

bool planted;
cudaStream_t first, second;

#define MUST(call)                                                                      \
    if (int code = (call)) {                                                            \
        printf("%.*s: error %d\n", static_cast<int>(strcspn(#call, "(")), #call, code); \
        exit(1);                                                                        \
    }

template <typename... Parameters, typename... Arguments>
void launch(cudaStream_t stream, int blocks, int threads, void (*kernel)(Parameters...),
            Arguments... arguments) {
    cudaLaunchConfig_t config = {dim3(blocks), dim3(threads), 0, stream, nullptr, 0};
    MUST(cudaLaunchKernelEx(&config, kernel, arguments...));
}

float *allocate(int count) {
    float *block;
    MUST(cudaMalloc(&block, count * sizeof(float)));
    return block;
}

__global__ void count_from(float *out, float start, int count) {
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
        out[i] = start + i;
    }
}

float *sequence(float start, int count) {
    float *block = allocate(count);
    launch(first, 2, 32, count_from, block, start, count);
    return block;
}

void print(const float *values, int count) {
    for (int i = 0; i < count; i++) {
        printf(i + 1 < count ? "%g " : "%g\n", isnan(values[i]) ? NAN : values[i]);
    }
}

float *start_download(const float *values, int count, cudaStream_t stream) {
    float *pinned;
    MUST(cudaMallocHost(&pinned, count * sizeof(float)));
    MUST(cudaMemcpyAsync(pinned, values, count * sizeof(float), cudaMemcpyDeviceToHost, stream));
    return pinned;
}

void show(const float *values, int count, cudaStream_t stream = first) {
    float *pinned = start_download(values, count, stream);
    while (cudaStreamQuery(stream) == cudaErrorNotReady) {
    }
    print(pinned, count);
}

void follow(cudaStream_t follower, cudaStream_t leader) {
    cudaEvent_t event;
    MUST(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    MUST(cudaEventRecord(event, leader));
    MUST(cudaStreamWaitEvent(follower, event));
    MUST(cudaEventDestroy(event));
}

/* Streams. */

void host_sync() {
    float *pinned = start_download(sequence(1, 3), 3, first);
    if (!planted) {
        MUST(cudaStreamSynchronize(first));
    }
    print(pinned, 3);
}

void stream() {
    show(sequence(1, 3), 3, planted ? second : first);
}

/* The host waits for both streams in the end, so only their order can reveal the fault. */
void read_after_write() {
    float *in = sequence(1, 3), *out = allocate(3);
    if (!planted) {
        follow(second, first);
    }
    MUST(cudaMemcpyAsync(out, in, 3 * sizeof(float), cudaMemcpyDeviceToDevice, second));
    follow(first, second);
    show(out, 3);
}

void write_after_read() {
    float *in = sequence(1, 3), *out = allocate(3);
    follow(second, first);
    MUST(cudaMemcpyAsync(out, in, 3 * sizeof(float), cudaMemcpyDeviceToDevice, second));
    if (!planted) {
        follow(first, second);
    }
    launch(first, 1, 32, count_from, in, 7, 3);
    follow(first, second);
    show(out, 3);
}

void staging() {
    float *pinned, *out = allocate(1);
    MUST(cudaMallocHost(&pinned, sizeof(float)));
    *pinned = 1;
    MUST(cudaMemcpyAsync(out, pinned, sizeof(float), cudaMemcpyHostToDevice, first));
    if (!planted) {
        MUST(cudaStreamSynchronize(first));
    }
    *pinned = 2;
    show(out, 1);
}

/* Threads. */

__global__ void sum(float *out, const float *in, int collector, bool barrier) {
    __shared__ float partials[4];
    float value = in[threadIdx.x];
    for (int distance = 16; distance > 0; distance /= 2) {
        value += __shfl_down_sync(~0U, value, distance);
    }
    if (threadIdx.x % 32 == 0) {
        partials[threadIdx.x / 32] = value;
    }
    if (barrier) {
        __syncthreads();
    }
    if (static_cast<int>(threadIdx.x) == collector) {
        out[blockIdx.x] = partials[0] + partials[1] + partials[2] + partials[3];
    }
}

template <int collector> void barrier() {
    float *out = allocate(2);
    launch(first, 2, 128, sum, out, sequence(1, 128), collector, !planted);
    show(out, 2);
}

__global__ void branch(int split) {
    if (static_cast<int>(threadIdx.x) < split) {
        __syncthreads();
    } else {
        __syncthreads();
    }
}

void divergence() {
    launch(first, 1, 64, branch, planted ? 32 : 64);
    show(sequence(1, 1), 1);
}

__global__ void shuffles(float *out, unsigned upper_mask) {
    int lane = threadIdx.x;
    float results[] = {__shfl_sync(~0U, float(lane), 3, 8),
                       __shfl_up_sync(~0U, float(lane), 2, 8),
                       __shfl_down_sync(~0U, float(lane), 7, 8),
                       __shfl_xor_sync(~0U, float(lane), 5),
                       float(__ballot_sync(~0U, lane % 8 == 1 && lane < 16)),
                       float(__any_sync(lane < 16 ? 0xFFFFU : upper_mask, lane == 20))};
    if (lane == 17) {
        memcpy(out, results, sizeof results);
    }
}

void warp() {
    float *out = allocate(6);
    launch(first, 1, 32, shuffles, out, planted ? ~0U << 18 : ~0U << 16);
    show(out, 6);
}

void grid() {
    launch(first, planted ? 0 : 1, 32, branch, 0);
    show(sequence(1, 1), 1);
}

__global__ void draw(float *out) {
    curandStatePhilox4_32_10_t state;
    curand_init(42, 1, 0, &state);
    *out = (curand4(&state).x >> 8) * 0x1p-24F;
}

void philox() {
    float *out = allocate(1);
    launch(first, 1, 1, draw, out);
    show(out, 1);
}

/* Memory. */

__global__ void copy_vector(float *out, const float *in) {
    *reinterpret_cast<float4 *>(out) = *reinterpret_cast<const float4 *>(in);
}

void copy_and_show(const float *in) {
    float *out = allocate(4);
    launch(first, 1, 1, copy_vector, out, in);
    show(out, 4);
}

void overrun() {
    float *out = allocate(3);
    launch(first, 1, 32, count_from, out, 1, planted ? 4 : 3);
    show(out, 3);
}

void overread() {
    copy_and_show(sequence(1, planted ? 3 : 4));
}

void alignment() {
    copy_and_show(sequence(1, 8) + (planted ? 2 : 4));
}

void host_pointer() {
    alignas(16) float values[] = {1, 2, 3, 4};
    copy_and_show(planted ? values : sequence(1, 4));
}

void freed() {
    float *in = sequence(1, 4);
    MUST(cudaFree(planted ? in : nullptr));
    copy_and_show(in);
}

void host_read() {
    float *values = sequence(1, 3);
    MUST(cudaStreamSynchronize(first));
    planted ? print(values, 3) : show(values, 3);
}

void direction() {
    float values[3];
    MUST(cudaMemcpyAsync(values, sequence(1, 3), sizeof values,
                         planted ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost, first));
    print(values, 3);
}

/* cuBLAS: [1 3 5; 2 4 6] times [1; 2; 3]. */

void product() {
    cublasHandle_t handle;
    MUST(cublasCreate(&handle));
    MUST(cublasSetStream(handle, first));
    float one = 1, zero = 0, *out = allocate(2);
    MUST(cublasGemmEx(handle, CUBLAS_OP_N, CUBLAS_OP_N, 2, 1, 3, &one, sequence(1, 6), CUDA_R_32F,
                      2, sequence(1, 3), CUDA_R_32F, planted ? 1 : 3, &zero, out, CUDA_R_32F, 2,
                      CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
    one = 5; /* it has been read */
    show(out, 2);
}

void product_with_bias() {
    cublasLtHandle_t handle;
    cublasLtMatmulDescOpaque_t product;
    cublasLtMatrixLayoutOpaque_t a, b, c;
    cublasLtEpilogue_t epilogue = CUBLASLT_EPILOGUE_BIAS;
    float one = 1, zero = 0, on_host[] = {10, 11};
    float *out = allocate(2), *bias = planted ? on_host : sequence(10, 2);
    MUST(cublasLtCreate(&handle));
    MUST(cublasLtMatmulDescInit(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    MUST(cublasLtMatmulDescSetAttribute(&product, CUBLASLT_MATMUL_DESC_EPILOGUE, &epilogue,
                                        sizeof epilogue));
    MUST(cublasLtMatmulDescSetAttribute(&product, CUBLASLT_MATMUL_DESC_BIAS_POINTER, &bias,
                                        sizeof bias));
    MUST(cublasLtMatrixLayoutInit(&a, CUDA_R_32F, 2, 3, 2));
    MUST(cublasLtMatrixLayoutInit(&b, CUDA_R_32F, 3, 1, 3));
    MUST(cublasLtMatrixLayoutInit(&c, CUDA_R_32F, 2, 1, 2));
    MUST(cublasLtMatmul(handle, &product, &one, sequence(1, 6), &a, sequence(1, 3), &b, &zero, out,
                        &c, out, &c, nullptr, nullptr, 0, first));
    show(out, 2);
}

/* NCCL, on two processes. Only rank 0 prints. */

int rank;
ncclComm_t comm;

bool is_patient(int polls) {
    usleep(polls > 10 ? 1000 : 0);
    return polls < 1000;
}

ncclResult_t await_result(ncclResult_t result) {
    for (int polls = 0; result == ncclInProgress && is_patient(polls); polls++) {
        MUST(ncclCommGetAsyncError(comm, &result));
    }
    return result;
}

/* Waits until rank 0 has finished, and makes no CUDA call meanwhile. */
int lifeline[2];
void idle() {
    char nothing;
    exit(read(lifeline[0], &nothing, 1));
}

void make_streams() {
    MUST(cudaStreamCreateWithFlags(&first, cudaStreamNonBlocking));
    MUST(cudaStreamCreateWithFlags(&second, cudaStreamNonBlocking));
}

void join(bool share_gpu = false) {
    ncclUniqueId id;
    MUST(ncclGetUniqueId(&id));
    MUST(pipe(lifeline));
    rank = fork() == 0;
    close(lifeline[rank]);
    if (rank == 1) {
        MUST(!freopen("/dev/null", "w", stdout));
    }
    if (getenv("SEPARATE_HOSTS")) {
        setenv("NCCL_HOSTID", rank ? "one" : "zero", 1);
    }
    MUST(cudaSetDevice(share_gpu ? 0 : rank));
    make_streams();
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    MUST(await_result(ncclCommInitRankConfig(&comm, 2, id, rank, &config)));
}

/* Rank 1 never waits for its stream, and yet its GPU must serve rank 0. */
void show_on_rank_0(const float *values, int count) {
    if (rank == 1) {
        idle();
    }
    float *pinned = start_download(values, count, first);
    ncclResult_t error = ncclSuccess;
    for (int polls = 0; !error && cudaStreamQuery(first) == cudaErrorNotReady; polls++) {
        MUST(ncclCommGetAsyncError(comm, &error));
        error = is_patient(polls) ? error : ncclInProgress;
    }
    if (error) {
        puts(error == ncclInProgress ? "never finishes" : ncclGetErrorString(error));
        MUST(ncclCommAbort(comm));
        MUST(cudaStreamSynchronize(first));
    } else {
        print(pinned, count);
    }
}

void counts() {
    join();
    float *values = sequence(10 * rank, 3);
    MUST(await_result(
        ncclAllReduce(values, values, planted && rank ? 2 : 3, ncclFloat, ncclSum, comm, first)));
    show_on_rank_0(values, 3);
}

void in_progress() {
    join();
    float *out = allocate(4);
    ncclResult_t result = ncclAllGather(sequence(10 * rank, 2), out, 2, ncclFloat, comm, first);
    if (planted && rank == 0) {
        show(out, 4);
    } else {
        MUST(await_result(result));
        show_on_rank_0(out, 4);
    }
}

float *swap(bool grouped) {
    float *in = sequence(10 * rank, 2), *out = allocate(2);
    MUST(grouped ? ncclGroupStart() : ncclSuccess);
    MUST(await_result(ncclSend(in, 2, ncclFloat, 1 - rank, comm, first)));
    MUST(await_result(ncclRecv(out, 2, ncclFloat, 1 - rank, comm, first)));
    MUST(grouped ? await_result(ncclGroupEnd()) : ncclSuccess);
    return out;
}

void group() {
    join();
    swap(true);
    show_on_rank_0(swap(!planted), 2);
}

void first_use() {
    join();
    show_on_rank_0(swap(!planted), 2);
}

void host_buffer() {
    join();
    float on_host[] = {1, 2}, *values = planted ? on_host : sequence(1 + rank, 2);
    MUST(await_result(ncclBroadcast(values, values, 2, ncclFloat, 1, comm, first)));
    show_on_rank_0(values, 2);
}

void maximum() {
    join();
    float *out = allocate(2);
    MUST(await_result(
        ncclReduceScatter(sequence(rank ? NAN : 1, 4), out, 2, ncclFloat, ncclMax, comm, first)));
    show_on_rank_0(out, 2);
}

void shared_gpu() {
    join(planted);
    float *values = sequence(1, 1);
    MUST(await_result(ncclAllReduce(values, values, 1, ncclFloat, ncclSum, comm, first)));
    show_on_rank_0(values, 1);
}

#define SCENARIO(name) \
    { #name, name }
const struct {
    const char *name;
    void (*run)();
} scenarios[] = {
    SCENARIO(host_sync),
    SCENARIO(stream),
    SCENARIO(read_after_write),
    SCENARIO(write_after_read),
    SCENARIO(staging),
    {"barrier_first", barrier<0>},
    {"barrier_last", barrier<127>},
    SCENARIO(divergence),
    SCENARIO(warp),
    SCENARIO(grid),
    SCENARIO(philox),
    SCENARIO(overrun),
    SCENARIO(overread),
    SCENARIO(alignment),
    SCENARIO(host_pointer),
    SCENARIO(freed),
    SCENARIO(host_read),
    SCENARIO(direction),
    SCENARIO(product),
    SCENARIO(product_with_bias),
    SCENARIO(counts),
    SCENARIO(in_progress),
    SCENARIO(group),
    SCENARIO(first_use),
    SCENARIO(host_buffer),
    SCENARIO(maximum),
    SCENARIO(shared_gpu),
};

} // namespace

int main(int argc, char **argv) {
    planted = argc > 2;
    for (const auto &scenario : scenarios) {
        if (argc > 1 && strcmp(argv[1], scenario.name) == 0) {
            make_streams();
            scenario.run();
            return 0;
        }
    }
    fputs("usage: scenarios NAME [planted]\n", stderr);
    return 2;
}
