/* The inner loops for quantized matrices, whose format is in device/quantized.h. */
#ifndef DT_DEVICE_CPU_QUANTIZED_H
#define DT_DEVICE_CPU_QUANTIZED_H

#include "device/quantized.h"

/* out [rows, tiles * 32] = bias + inputs [rows, blocks] times the weights of consecutive tiles. */
typedef struct dt_tile_product {
    float *out;
    int64_t out_step;  /* from row to row */
    const float *bias; /* or NULL */
    const dt_input_block *inputs;
    const uint8_t *codes;
    const uint16_t *scales;
    int64_t rows, tiles, blocks;
    int bits;
} dt_tile_product;

typedef struct dt_quantized_kernels {
    /* Quantizes `count` blocks of inputs, for weights of so many bits. */
    void (*round_inputs)(dt_input_block *out, const float *x, int64_t count, int bits);

    void (*multiply)(const dt_tile_product *product);

    /* Quantizes one block of a tile, whose weights are [column, row]. */
    void (*pack)(uint8_t *codes, float *scales, const float *weights, int bits);
} dt_quantized_kernels;

#endif
