/* Asks the real cuDNN, which needs no GPU for that, whether it has plans for an H100 for the
 * launches that matter most. `make check-cudnn` runs it on the emulated GPU, whose double passes
 * each problem on. The kernels only choose, so the launches have shapes but no memory. */
#include <dlfcn.h>

#include "../c/cuda_support.h"
#include "../c/launches.h"

enum {
    TIME = 8192,
    HEADS = 32,
    STRIPES = 16
};

static void ask(const char *op, const dt_launch *launch) {
    const dt_fast_kernel *kernel = *device->fast_kernels;
    while (strcmp(kernel->op, op) != 0) {
        kernel = kernel->next;
    }
    if (!kernel->accepts(launch)) {
        printf("    FAILED: %s does not use cuDNN\n", op);
        failures++;
    }
}

static dt_array dense(dt_array array) {
    dt_dense_strides(array.ndim, array.shape, array.stride);
    return array;
}

typedef struct attention {
    const char *name;
    int64_t depth, groups;
    int64_t window;
    bool documents;
    bool ring; /* the second of two ranks, with the stripes of the first one's keys */
} attention;

/* As a model has them: [batch, time, heads, depth], transposed. */
static dt_array heads(int64_t count, int64_t depth) {
    return (dt_array){NULL, DT_BFLOAT16, 4, .shape = {1, count, TIME, depth},
                      .stride = {TIME * count * depth, depth, count * depth, 1}};
}

static void stripe(dt_piece *piece, dt_range *ranges, int rank) {
    for (int64_t i = 0, width = TIME / STRIPES; i < STRIPES; i++) {
        ranges[i] = (dt_range){(2 * i + rank) * width, (2 * i + rank + 1) * width};
    }
    piece->global[2] *= 2;
    piece->count[2] = STRIPES;
    piece->ranges[2] = ranges;
}

static void ask_attention(attention a) {
    dt_launch launch = {0};
    dt_piece queries;
    dt_piece keys;
    dt_range ranges[2][STRIPES];
    dt_array *in = launch.inputs;
    in[DT_ATTENTION_Q] = in[DT_ATTENTION_GRAD] = heads(HEADS, a.depth);
    in[DT_ATTENTION_K] = in[DT_ATTENTION_V] = heads(a.groups, a.depth);
    in[DT_ATTENTION_DOCUMENTS] = dense((dt_array){NULL, DT_INT64, 2, .shape = {1, TIME}});
    launch.pieces[DT_ATTENTION_Q] = uncut_piece(&queries, &in[DT_ATTENTION_Q]);
    launch.pieces[DT_ATTENTION_K] = uncut_piece(&keys, &in[DT_ATTENTION_K]);
    launch.pieces[DT_ATTENTION_DOCUMENTS] = a.documents ? &keys : NULL;
    if (a.ring) {
        stripe(&queries, ranges[1], 1);
        stripe(&keys, ranges[0], 0);
    }
    launch.numbers[DT_ATTENTION_WINDOW] = dt_integer(a.window);
    launch.numbers[DT_ATTENTION_SCALE].kind = launch.numbers[DT_ATTENTION_LENGTH].kind =
        DT_KIND_NONE;
    launch.results[0] = in[DT_ATTENTION_OUT] = dense(in[DT_ATTENTION_Q]);
    launch.results[1] = in[DT_ATTENTION_LSE] =
        dense((dt_array){NULL, DT_FLOAT32, 4, .shape = {1, HEADS, TIME, 2}});
    printf("%s\n", a.name);
    ask("attention_forward", &launch);
    for (int i = DT_ATTENTION_Q; i <= DT_ATTENTION_V; i++) {
        launch.results[i] = dense(in[i]);
        launch.results[i].dtype = a.ring ? DT_FLOAT32 : DT_BFLOAT16;
    }
    ask("attention_backward", &launch);
}

/* A 3x3 layer of ResNet, or a depthwise one. */
static void ask_convolution(const char *name, dt_dtype dtype, int64_t groups) {
    static const char *const ops[] = {"convolve", "convolve_transposed", "correlate"};
    static int64_t ones[] = {1, 1};
    int64_t channels = 64 / groups;
    dt_array image = dense((dt_array){NULL, dtype, 5, .shape = {32, groups, channels, 56, 56}});
    dt_array weight =
        dense((dt_array){NULL, dtype, 5, .shape = {groups, channels, channels, 3, 3}});
    dt_array list = {ones, DT_INT64, 1, true, .shape = {2}, .stride = {1}};
    printf("%s\n", name);
    for (int i = 0; i < DT_COUNT(ops); i++) {
        dt_launch launch = {.inputs = {image, i == 2 ? image : weight, {0}, list, list, list},
                            .results = {i == 2 ? weight : image}};
        launch.results[0].dtype = i == 1 ? DT_FLOAT32 : dtype;
        ask(ops[i], &launch);
    }
}

int main(void) {
    static const attention cases[] = {
        {"causal, head size 128", 128, HEADS, .window = DT_ENDLESS_WINDOW},
        {"causal, head size 64", 64, HEADS, .window = DT_ENDLESS_WINDOW},
        {"causal, head size 128, GQA", 128, 8, .window = DT_ENDLESS_WINDOW},
        {"causal, head size 64, GQA", 64, 8, .window = DT_ENDLESS_WINDOW},
        {"documents, head size 128, GQA", 128, 8, DT_ENDLESS_WINDOW, .documents = true},
        {"documents, head size 64, GQA", 64, 8, DT_ENDLESS_WINDOW, .documents = true},
        {"a window, head size 128, GQA", 128, 8, .window = 4096},
        {"a step of the ring, head size 128, GQA", 128, 8, DT_ENDLESS_WINDOW, .ring = true},
        {"all keys, head size 64", 64, HEADS, .window = 0},
    };
    if (start_alone() != DT_OK) {
        printf("%s\n", dt_last_error());
        return 1;
    }
    device = dt_device_of(DT_DEVICE_CUDA);
    for (int i = 0; i < DT_COUNT(cases); i++) {
        ask_attention(cases[i]);
    }
    ask_convolution("convolution, float32", DT_FLOAT32, 1);
    ask_convolution("convolution, bfloat16", DT_BFLOAT16, 1);
    ask_convolution("convolution, bfloat16, groups", DT_BFLOAT16, 2);
    int (*version)(void) =
        dlsym(dlopen(getenv("DTLUA_CUDA_MODULE"), RTLD_NOW), "dt_module_cudnn_version");
    if (version() >= 92400) { /* dtlua gives older ones none */
        ask_convolution("convolution, bfloat16, depthwise", DT_BFLOAT16, 64);
    }
    return failures > 0;
}
