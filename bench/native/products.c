/* The floor of a training step: its matrix products alone, by OpenBLAS, with the batch shared among
 * the ranks. The work is "products:LAYERS:WIDTH:HEADS:CONTEXT:BATCH:SYMBOLS". */
#include "native.h"

#include <cblas.h>
#include <stdio.h>

enum {
    PRODUCTS = 7
};

/* y = x w^T, for x of [rows, inputs]. Its backward pass makes the gradients of both factors. */
typedef struct {
    int repeats;
    int rows;
    int inputs;
    int outputs;
} Product;

static Product products[PRODUCTS];
static size_t largest;
static float *ones[3];
static float *results[3];

static void forward_and_backward(Product p) {
    const float *x = ones[0];
    const float *w = ones[1];
    const float *y_gradient = ones[2];
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, p.rows, p.outputs, p.inputs, 1, x,
                p.inputs, w, p.inputs, 0, results[0], p.outputs);
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, p.rows, p.inputs, p.outputs, 1,
                y_gradient, p.outputs, w, p.inputs, 0, results[1], p.inputs);
    cblas_sgemm(CblasRowMajor, CblasTrans, CblasNoTrans, p.outputs, p.inputs, p.rows, 1, y_gradient,
                p.outputs, x, p.inputs, 0, results[2], p.inputs);
}

static void run(int way) {
    (void)way;
    for (int i = 0; i < PRODUCTS; i++) {
        for (int repeat = 0; repeat < products[i].repeats; repeat++) {
            forward_and_backward(products[i]);
        }
    }
}

static bool is_all(const float *values, int count, int expected) {
    bool right = true;
    for (int i = 0; i < count; i++) {
        right &= values[i] == (float)expected;
    }
    return right;
}

/* A product of ones counts its terms. */
static bool take_result(void) {
    bool right = true;
    for (int i = 0; i < PRODUCTS; i++) {
        Product p = products[i];
        forward_and_backward(p);
        right &= is_all(results[0], p.rows * p.outputs, p.inputs);
        right &= is_all(results[1], p.rows * p.inputs, p.outputs);
        right &= is_all(results[2], p.outputs * p.inputs, p.rows);
    }
    return right;
}

static void make_room(int rows, int columns) {
    size_t count = (size_t)rows * (size_t)columns;
    largest = count > largest ? count : largest;
}

Work prepare_products(const char *name) {
    int layers, width, heads, context, batch, symbols;
    if (sscanf(name, "products:%d:%d:%d:%d:%d:%d", &layers, &width, &heads, &context, &batch,
               &symbols) != 6) {
        fail(name, "needs six sizes");
    }
    int tokens = batch / ranks * context;
    int all_heads = layers * batch / ranks * heads;
    products[0] = (Product){layers, tokens, width, 3 * width};           /* queries, keys, values */
    products[1] = (Product){all_heads, context, width / heads, context}; /* scores */
    products[2] = (Product){all_heads, context, context, width / heads}; /* mixed values */
    products[3] = (Product){layers, tokens, width, width};               /* attention's output */
    products[4] = (Product){layers, tokens, width, 4 * width};           /* up */
    products[5] = (Product){layers, tokens, 4 * width, width};           /* down */
    products[6] = (Product){1, tokens, width, symbols};                  /* logits */
    for (int i = 0; i < PRODUCTS; i++) {
        make_room(products[i].rows, products[i].inputs);
        make_room(products[i].rows, products[i].outputs);
        make_room(products[i].outputs, products[i].inputs);
    }
    for (int i = 0; i < 3; i++) {
        ones[i] = allocate(largest);
        results[i] = allocate(largest);
        for (size_t k = 0; k < largest; k++) {
            ones[i][k] = 1;
        }
    }
    return (Work){1, run, take_result, 1};
}
