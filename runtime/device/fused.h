/* A fused map: several element-wise formulas, applied in one pass over their arrays.
 *
 * It is a short program for a machine with a few registers. `(x * 2 + y):relu()` is
 *
 *     register 0 = mul(array 1, array 2)       where array 2 is the immediate 2
 *     register 0 = add(register 0, array 3)
 *     register 0 = relu(register 0)            stored in array 0
 *
 * Each step rounds as a kernel of its own would, so the results have the same bits. */
#ifndef DT_DEVICE_FUSED_H
#define DT_DEVICE_FUSED_H

#include "device/device.h"

enum {
    DT_FUSED_ARRAYS = 24,
    DT_FUSED_REGISTERS = 8,
    DT_FUSED_STEPS = 32,

    /* A value is an array, by its index, or a register, which are numbered from there on. */
    DT_FUSED_VALUES = DT_FUSED_ARRAYS + DT_FUSED_REGISTERS
};

/* The formula that gives its input. With a step's rounding, that is a cast. */
#define DT_FORMULA_identity DT_FORMULA_COUNT

static inline int dt_input_count(dt_formula formula) {
#define DT_INPUT_COUNT(name, inputs, dtypes) inputs,
    static const int counts[] = {DT_FORMULAS(DT_INPUT_COUNT) 1};
#undef DT_INPUT_COUNT
    return counts[formula];
}

typedef struct dt_fused_step {
    dt_formula formula;
    dt_dtype rounding; /* the result is converted to this and back: a narrower float, or bool */
    uint8_t inputs[3]; /* values; those that the formula lacks repeat the first */
    uint8_t result;    /* a register's value, which may be among the inputs */
    int8_t stored;     /* the array that the result is also written to, or -1 */
    bool hands_on;     /* the next step reads the result, and nothing else needs it */
} dt_fused_step;

/* Where a map stands beside another kernel, which gets it as the `fused` of an array. */
enum {
    DT_PROLOGUE = 1, /* it computes the kernel's first input */
    DT_EPILOGUE = 2  /* it takes the kernel's result */
};

/* All arrays have one shape, which is not empty. One that is stored overlaps no other, is stored
 * once, and is read only before that. Values are converted to `math` as they are read. */
typedef struct dt_fused_map {
    dt_dtype math; /* float32 or float64 */
    int array_count;
    int step_count;
    uint32_t reads; /* a mask of the arrays */
    const dt_array *arrays;
    const dt_fused_step *steps;

    /* The value that a prologue leaves for the kernel, or the array, which has no data, as which an
     * epilogue gets the kernel's result. Otherwise -1. */
    int link;
} dt_fused_map;

#endif
