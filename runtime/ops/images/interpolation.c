/* Resizing an image, as a weighted sum of windows along one dim after another. */
#include <inttypes.h>

#include "dispatch/steps.h"
#include "ops/images/pooling.h"

typedef enum mode {
    NEAREST,
    NEAREST_EXACT,
    AREA,
    LINEAR,
    BILINEAR,
    TRILINEAR,
    BICUBIC,
    LANCZOS
} mode;

enum {
    FIRST_SCALE = 5 /* among the parameters */
};

typedef struct resizing {
    mode how;
    bool align_corners;
    bool single;  /* positions are rounded to float32, as PyTorch's are for all but float64 */
    double scale; /* of the input, for each position of the result */
} resizing;

static double rounded(const resizing *r, double value) {
    return r->single ? (float)value : value;
}

/* Where the middle of a result's element lies in the input. */
static double source_of(const resizing *r, int64_t window) {
    return r->align_corners ? rounded(r, r->scale * (double)window)
                            : rounded(r, rounded(r, r->scale * ((double)window + 0.5)) - 0.5);
}

static int64_t confined(const dt_windows *w, double index) {
    return (int64_t)fmin(fmax(index, 0), (double)(w->size - 1));
}

static dt_tap nearest(const dt_windows *w, int64_t window, int64_t tap) {
    const resizing *r = w->context;
    double middle = r->how == NEAREST_EXACT ? 0.5 : 0;
    if (r->how == NEAREST && (w->count == w->size || w->count == 2 * w->size)) {
        return (dt_tap){window / (w->count / w->size) + tap, 1};
    }
    return (dt_tap){confined(w, floorf((float)(((double)window + middle) * r->scale))), 1};
}

static dt_tap linear(const dt_windows *w, int64_t window, int64_t tap) {
    double source = w->count == w->size ? (double)window : fmax(source_of(w->context, window), 0);
    double below = (double)confined(w, floor(source));
    double past = fmin(source - below, 1);
    return (dt_tap){confined(w, below + (double)tap), tap ? past : 1 - past};
}

/* Keys' cubic, with a slope of `a` at a distance of 1. */
static double cubic_weight(double distance, double a) {
    double x = fabs(distance);
    return x < 1   ? ((a + 2) * x - (a + 3)) * x * x + 1
           : x < 2 ? a * (((x - 5) * x + 8) * x - 4)
                   : 0;
}

static dt_tap cubic(const dt_windows *w, int64_t window, int64_t tap) {
    double source = source_of(w->context, window);
    double index = floor(source) - 1 + (double)tap;
    return (dt_tap){confined(w, index), cubic_weight(source - index, -0.75)};
}

/* ---- Antialiasing stretches a filter over all that an element of the result covers. ---- */

static double sinc(double x) {
    return x == 0 ? 1 : sin(M_PI * x) / (M_PI * x);
}

static double filter_weight(mode how, double x) {
    if (how == LANCZOS) {
        return fabs(x) < 3 ? sinc(x) * sinc(x / 3) : 0;
    }
    return how == BICUBIC ? cubic_weight(x, -0.5) : fmax(1 - fabs(x), 0);
}

static double filter_radius(const resizing *r) {
    return (r->how == LANCZOS ? 3 : r->how == BICUBIC ? 2 : 1) * fmax(r->scale, 1);
}

static dt_tap filtered(const dt_windows *w, int64_t window, int64_t tap) {
    const resizing *r = w->context;
    double middle = r->scale * ((double)window + 0.5);
    int64_t lo = dt_max((int64_t)(middle - filter_radius(r) + 0.5), 0);
    int64_t hi = dt_min((int64_t)(middle + filter_radius(r) + 0.5), w->size);
    dt_tap found = {DT_NO_TAP, 0};
    double total = 0;
    for (int64_t i = lo; i < hi && lo + tap < hi; i++) {
        double weight = filter_weight(r->how, ((double)i + 0.5 - middle) / fmax(r->scale, 1));
        found = i == lo + tap ? (dt_tap){i, weight} : found;
        total += weight;
    }
    found.weight /= total != 0 ? total : 1;
    return found;
}

/* ---- The row ---- */

static dt_operand resize_dim(dt_chain *c, const dt_call *call, dt_operand x, int d, int64_t count) {
    const dt_spec *spec = dt_input(call, 0);
    resizing r = {(mode)dt_integer_of(call, "mode"), dt_integer_of(call, "align_corners"),
                  spec->dtype != DT_FLOAT64, 0};
    dt_windows w = {2 + d, count, 1, nearest, .size = spec->shape[2 + d], .context = &r};
    double factor = dt_scalar_real(call->arguments[FIRST_SCALE + d].scalar);
    r.single |= r.how <= NEAREST_EXACT;
    r.scale = rounded(&r, r.align_corners
                              ? (double)(w.size - 1) * (count > 1) / (double)dt_max(count - 1, 1)
                          : factor > 0 ? 1 / factor
                                       : (double)w.size / (double)count);
    if (r.how <= NEAREST_EXACT) {
        return dt_chain_pick(c, x, &w);
    }
    w.tap = r.how == BICUBIC ? cubic : linear;
    w.taps = r.how == BICUBIC ? 4 : 2;
    if (dt_integer_of(call, "antialias")) {
        w.tap = count == w.size ? linear : filtered;
        w.taps = count == w.size ? 1 : 2 * (int64_t)ceil(filter_radius(&r)) + 1;
    }
    return dt_chain_window_sums(c, x, &w, true);
}

static dt_status check(const dt_call *call, mode how) {
    static const int needed_dims[] = {0, 0, 0, 1, 2, 3, 2, 2};
    const dt_spec *x = dt_input(call, 0);
    int dims = (int)x->ndim - 2;
    bool antialias = dt_integer_of(call, "antialias");
    if (dims < 1 || dims > DT_IMAGE_DIMS || (needed_dims[how] && dims != needed_dims[how])) {
        return dt_invalid(
            "needs [batch, channels] and then an image, of 1 dim for \"linear\", 2 for "
            "\"bilinear\", \"bicubic\" and \"lanczos\", 3 for \"trilinear\", and "
            "otherwise 1 to 3, but the shape is %s",
            dt_shape_text_of(x).chars);
    }
    if (dt_integer_of(call, "align_corners") && (how <= AREA || how == LANCZOS)) {
        return dt_invalid("align_corners is only for the linear modes and \"bicubic\"");
    }
    if (antialias ? needed_dims[how] != 2 : how == LANCZOS) {
        return dt_invalid(
            "antialias is for \"bilinear\" and \"bicubic\", and \"lanczos\" needs it");
    }
    DT_TRY(how <= NEAREST_EXACT ? DT_OK : dt_check_floats(x));
    return dt_check_image(x, dims);
}

static dt_status interpolate(const dt_call *call, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    mode how = (mode)dt_integer_of(call, "mode");
    int dims = (int)spec->ndim - 2;
    int64_t sizes[DT_IMAGE_DIMS] = {0};
    DT_TRY(check(call, how));
    DT_TRY(dt_per_dim(call, "size", dims, NULL, 1, sizes));
    dt_chain c = {0};
    dt_operand x = call->arguments[0];
    if (how == AREA) {
        return dt_chain_end(&c, dt_chain_adaptive_means(&c, x, dims, sizes), result);
    }
    x = how <= NEAREST_EXACT ? x : dt_chain_widen(&c, x);
    for (int d = dims - 1; d >= 0; d--) {
        x = resize_dim(&c, call, x, d, sizes[d]);
    }
    return dt_chain_end(&c, dt_chain_cast(&c, x, spec->dtype), result);
}

static dt_op rows[] = {
    {.name = "resize_image",
     .doc = "`interpolate` to a given size.",
     .parameters = DT_PARAMETERS(
         DT_TENSOR("x", .doc = "[batch, channels, image]"), DT_PER_DIM("size", NULL),
         DT_CHOICE("mode", DT_EITHER,
                   .choices =
                       "nearest|nearest-exact|area|linear|bilinear|trilinear|bicubic|lanczos"),
         DT_BOOLEAN("align_corners", .keyword = true), DT_BOOLEAN("antialias", .keyword = true),
         DT_REAL("scale0", .hidden = true), DT_REAL("scale1", .hidden = true),
         DT_REAL("scale2", .hidden = true)),
     .compose = interpolate},
};

DT_OPS("convolution", rows)
