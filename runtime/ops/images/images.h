/* The arguments that the ops on images share. An image has 1 to 3 dims, which come last. */
#ifndef DT_OPS_IMAGES_IMAGES_H
#define DT_OPS_IMAGES_IMAGES_H

#include "dispatch/op.h"

enum {
    DT_IMAGE_DIMS = 3
};

/* A list has one entry, or one for each image dim. */
#define DT_PER_DIM(name, text) DT_INTEGERS(name, DT_EITHER, .doc = (text))

/* The number in the op's name, as in conv2d. */
static inline int dt_image_dims(const dt_call *call) {
    return call->op->name[strcspn(call->op->name, "123")] - '0';
}

/* In place of a list, Lua may give one of its parameter's `choices`. That arrives as one entry,
 * which counts the choices from here. */
#define DT_FIRST_CHOICE (-((int64_t)1 << 53))

/* -1 for a true list. */
static inline int dt_choice_in_list(const dt_operand *list) {
    const int64_t *entries = list->data;
    bool chosen = list->scalar.integer == 1 && (uint64_t)entries[0] - DT_FIRST_CHOICE < 2;
    return chosen ? (int)(entries[0] - DT_FIRST_CHOICE) : -1;
}

/* Checks that x is [channels, image] or [batch, channels, image], with an image of some size. */
dt_status dt_check_image(const dt_spec *x, int dims);

/* Reads a list, whose entries must be `least` or more. Without a `fallback` it must be given. */
dt_status dt_per_dim(const dt_call *call, const char *name, int dims, const int64_t *fallback,
                     int64_t least, int64_t values[DT_IMAGE_DIMS]);

/* How a kernel slides over an image. */
typedef struct dt_sliding {
    int dims;
    int64_t kernel[DT_IMAGE_DIMS];
    int64_t stride[DT_IMAGE_DIMS];
    int64_t padding[DT_IMAGE_DIMS]; /* before the image */
    int64_t dilation[DT_IMAGE_DIMS];
    int64_t counts[DT_IMAGE_DIMS]; /* of the places where it stops */
} dt_sliding;

/* From its first tap to its last. */
static inline int64_t dt_extent(const dt_sliding *s, int d) {
    return s->dilation[d] * (s->kernel[d] - 1) + 1;
}

/* Reads those of "kernel_size", "stride", "padding" and "dilation" that the op has. A pool's stride
 * is by default its kernel size. */
dt_status dt_read_sliding(const dt_call *call, bool pools, dt_sliding *s);

/* Sets the counts, for an image that is padded alike at both ends. With `ceil_mode`, a last window
 * may reach past the padding. */
dt_status dt_count_windows(dt_sliding *s, const int64_t *image, bool ceil_mode);

#endif
