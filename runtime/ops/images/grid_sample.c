/* Sampling an image at positions that a tensor gives. Those may lie anywhere, so this is a formula
 * of lookups, and has no halo. */
#include "dispatch/expression.h"
#include "dispatch/steps.h"
#include "ops/images/images.h"

typedef enum mode {
    BILINEAR,
    NEAREST,
    BICUBIC
} mode;

typedef enum border {
    ZEROS,
    BORDER,
    REFLECTION
} border;

enum {
    MOST_TAPS = 4
};

/* Along one image dim. Each is [batch, 1, samples]. */
typedef struct tap {
    dt_operand offset; /* in the flat image */
    dt_operand inside;
    dt_operand weight;
} tap;

typedef struct sampling {
    dt_chain *chain;
    mode how;
    border outside;
    bool align_corners;
    int dims;
    int taps;
    tap along[DT_IMAGE_DIMS][MOST_TAPS];
    dt_operand image; /* [batch, channels, flat] */
} sampling;

#define DO(name, ...) DT_DO(s->chain, name, __VA_ARGS__)

/* Brings a position into the image, unless the border is zeros. On an edge it has no gradient. */
static dt_operand confined(const sampling *s, dt_operand at, int64_t size) {
    dt_operand span = dt_number((double)(size - s->align_corners));
    dt_operand edge = dt_number(s->align_corners ? 0 : -0.5);
    dt_operand last = dt_whole(size - 1);
    if (s->outside == REFLECTION && size > s->align_corners) {
        at = DT_EVALUATE(s->chain, "span + edge - abs(remainder(abs(at - edge), 2 * span) - span)",
                         at, span, edge);
    }
    return s->outside == ZEROS
               ? at
               : DT_EVALUATE(s->chain, "up = where(at > 0, at, 0); where(up < last, up, last)", at,
                             last);
}

/* By mode, the weight of tap i, for a position that is `past` the pixel below it. */
static const char *const weights[] = {
    [BILINEAR] = "past * (2 * i - 1) + (1 - i)",
    [NEAREST] = "past * 0 + 1",
    [BICUBIC] = "x = i < 2 ? past + (1 - i) : (i - 1) - past;" /* Keys' cubic */
                "i == 1 | i == 2 ? (x * 1.25 - 2.25) * x * x + 1"
                "                : ((x * -0.75 + 3.75) * x - 6) * x + 3"};

static void find_taps(sampling *s, int d, dt_operand at, int64_t size, int64_t step) {
    dt_chain *c = s->chain;
    dt_operand half = dt_number((double)(size - s->align_corners) / 2);
    dt_operand edge = dt_number(s->align_corners ? 0 : -0.5);
    dt_operand end = dt_whole(size);
    at = DT_EVALUATE(c, "(at + 1) * half + edge", at, half, edge);
    at = s->how == BICUBIC ? at : confined(s, at, size);
    dt_operand below = DO(s->how == NEAREST ? "round" : "floor", dt_chain_detach(c, at));
    dt_operand past = DO("sub", at, below);
    for (int place = 0; place < s->taps; place++) {
        dt_operand i = dt_whole(place);
        dt_operand index = DO("add", below, dt_whole(place - (s->how == BICUBIC)));
        index = s->how == BICUBIC ? confined(s, index, size) : index;
        dt_operand inside = DT_EVALUATE(c, "index >= 0 & index < end", index, end);
        dt_operand weight = DT_EVALUATE(c, weights[s->how], past, i);
        index = dt_chain_cast(c, DO("where", inside, index, dt_whole(0)), DT_INT64);
        s->along[d][place] = (tap){DO("mul", index, dt_whole(step)), inside,
                                   DO("where", inside, weight, dt_whole(0))};
    }
}

/* The term that takes one tap along each dim. They are the digits of its number. */
static dt_operand term(const sampling *s, int number, const int64_t *shape) {
    tap all = s->along[0][number % s->taps];
    for (int d = 1; d < s->dims; d++) {
        number /= s->taps;
        const tap *t = &s->along[d][number % s->taps];
        all = (tap){DO("add", all.offset, t->offset), DO("logical_and", all.inside, t->inside),
                    DO("mul", all.weight, t->weight)};
    }
    dt_operand ids = DO("expand", all.offset, DT_INTS(shape[0], shape[1], -1));
    dt_operand values = DO("gather", s->image, dt_whole(2), ids);
    return DO("mul", DO("where", all.inside, values, dt_whole(0)), all.weight);
}

static dt_status check(const dt_spec *x, const dt_spec *grid) {
    int dims = (int)x->ndim - 2;
    if (dims < 2 || dims > 3 || grid->ndim != x->ndim || grid->shape[0] != x->shape[0] ||
        grid->shape[dims + 1] != dims) {
        return dt_invalid("needs the shapes [n, c, h, w] and [n, h2, w2, 2], or "
                          "[n, c, d, h, w] and [n, d2, h2, w2, 3], not %s and %s",
                          dt_shape_text_of(x).chars, dt_shape_text_of(grid).chars);
    }
    DT_TRY(dt_check_floats(x));
    DT_TRY(dt_check_floats(grid));
    return dt_check_image(x, dims);
}

static dt_status grid_sample(const dt_call *call, dt_tensor **result) {
    static const int taps_of_mode[] = {2, 1, 4};
    const dt_operand *in = call->arguments;
    const dt_spec *x = dt_input(call, 0);
    dt_chain c = {0};
    sampling *s = &(sampling){&c, (mode)in[2].scalar.integer, (border)in[3].scalar.integer,
                              in[4].scalar.integer, .dims = (int)x->ndim - 2};
    if ((uint64_t)in[2].scalar.integer > BICUBIC || (uint64_t)in[3].scalar.integer > REFLECTION) {
        return dt_invalid("the two modes must be 0, 1 or 2");
    }
    DT_TRY(dt_check_mesh(call));
    DT_TRY(check(x, dt_input(call, 1)));
    s->taps = taps_of_mode[s->how];
    s->image = DO("flatten", dt_chain_widen(&c, in[0]), dt_whole(2));
    dt_operand grid = DO("flatten", dt_chain_widen(&c, in[1]), dt_whole(1), dt_whole(-2));
    grid = DO("unsqueeze", grid, dt_whole(1));
    int64_t shape[DT_MAX_DIMS] = {x->shape[0], x->shape[1]};
    int terms = 1;
    for (int d = 0; d < s->dims; d++, terms *= s->taps) { /* the grid lists the last dim first */
        find_taps(s, d, DO("select", grid, dt_whole(-1), dt_whole(d)), x->shape[x->ndim - 1 - d],
                  dt_product(d, x->shape + x->ndim - d));
        shape[2 + d] = dt_input(call, 1)->shape[1 + d];
    }
    dt_operand sum = term(s, 0, shape);
    for (int i = 1; i < terms; i++) {
        sum = DO("add", sum, term(s, i, shape));
    }
    sum = dt_chain_cast(&c, sum, x->dtype);
    return dt_chain_end(&c, dt_chain_reshape(&c, sum, x->ndim, shape), result);
}

#define X_AND_GRID                                     \
    DT_TENSOR("x", .doc = "[batch, channels, image]"), \
        DT_TENSOR("grid", .doc = "[batch, result's image, 2 or 3]: x, y and z, from -1 to 1")

static const dt_parameter by_number[] = {X_AND_GRID,
                                         DT_INTEGER("interpolation_mode"),
                                         DT_INTEGER("padding_mode"),
                                         DT_BOOLEAN("align_corners"),
                                         {0}};

static dt_op rows[] = {
    {.name = "grid_sample",
     .doc = "Samples a 2-D or 3-D image at the positions in a grid.",
     .parameters = DT_PARAMETERS(
         X_AND_GRID, DT_CHOICE("mode", DT_EITHER, .choices = "bilinear|nearest|bicubic"),
         DT_CHOICE("padding_mode", DT_EITHER, .choices = "zeros|border|reflection"),
         DT_BOOLEAN("align_corners", DT_EITHER,
                    .doc = "whether -1 and 1 are the middles of the outer pixels, or their edges")),
     .compose = grid_sample},
    {.name = "grid_sampler",
     .aliases = "grid_sampler_2d|grid_sampler_3d",
     .doc = "`grid_sample` with its modes as numbers, which count from 0.",
     .parameters = by_number,
     .compose = grid_sample},
};

DT_OPS("convolution", rows)
