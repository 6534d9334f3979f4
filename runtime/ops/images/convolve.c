/* The three primitives of convolution, of which each two are the derivatives of the third:
 *
 *     convolve            x [n, g, c, image], weight [g, o, c, kernel]  ->  y [n, g, o, windows]
 *     convolve_transposed y, weight  ->  x
 *     correlate           x, y  ->  weight
 *
 * They have a batch, groups, and the input and output channels of a group. The image dims are
 * local: where they are cut, x is a halo that includes its padding. An outline gives the last dims
 * of the result. The fallbacks unfold a bounded part of x at a time, and multiply matrices. */
#include "ops/images/convolve.h"

#include "dispatch/derivative.h"
#include "dispatch/steps.h"
#include "ops/images/halo.h"

enum {
    FIRST,
    SECOND,
    OUTLINE,
    STRIDE,
    PADDING,
    DILATION,
    BIAS,
    IMAGE = DT_FIRST_IMAGE_DIM,
    FEWEST_ELEMENTS = 1 << 22 /* that may be unfolded at a time */
};

/* Which of x, the weight and y a primitive makes. */
typedef enum role {
    X,
    WEIGHT,
    Y
} role;

static const char *const names[] = {"convolve_transposed", "correlate", "convolve"};

/* By what is made, the roles of the two operands. */
static const role operand_roles[][2] = {{Y, WEIGHT}, {X, Y}, {X, WEIGHT}};

static role made_by(const dt_call *call) {
    return !strcmp(call->op->name, names[Y]) ? Y : !strcmp(call->op->name, names[X]) ? X : WEIGHT;
}

static dt_status signature(const dt_call *call, dt_text *text) {
    static const char *const terms[] = {"ngc@#$", "gocKLM", "ngo@#$"};
    int ndim = (int)dt_input(call, FIRST)->ndim;
    role made = made_by(call);
    dt_text_add(text, "%.*s,%.*s,Z%.*s%s->%.*s", ndim, terms[operand_roles[made][0]], ndim,
                terms[operand_roles[made][1]], ndim - IMAGE, terms[made] + IMAGE,
                made == Y ? ",go" : "", ndim, terms[made]);
    return DT_OK;
}

static dt_status typing(const dt_call *call, dt_typing *result) {
    dt_dtype dtype = dt_input(call, FIRST)->dtype;
    *result = (dt_typing){dtype, dt_math_dtype(dtype), dtype};
    return DT_OK;
}

dt_operand dt_chain_image_outline(dt_chain *c, const dt_spec *like) {
    dt_spec draft = {like->mesh, like->device, DT_BOOL, .ndim = like->ndim - IMAGE + 1};
    for (int d = IMAGE; d < like->ndim; d++) {
        draft.shape[d - IMAGE + 1] = like->shape[d];
        dt_copy_cuts(&draft, d - IMAGE + 1, like, d);
    }
    return dt_chain_full(c, &draft, dt_integer(0));
}

/* ---- Fallbacks ---- */

/* One rank's work, a part at a time. A part has some samples, and some rows of their windows. */
typedef struct unfolding {
    dt_chain *chain;
    const dt_call *call;
    role made;
    dt_spec specs[3];     /* by role */
    dt_operand values[3]; /* likewise, with the image and the kernel flattened */
    int64_t taps, image, row;
    dt_range samples, rows;
} unfolding;

static int64_t attribute(const unfolding *u, int position, int d) {
    return ((const int64_t *)u->call->arguments[position].data)[d];
}

/* For the taps and the windows along one image dim, the offsets into a flat image. A dim of the
 * kernel comes before all those of the windows. Padding is at the image's size or beyond. */
static dt_operand offsets_along(const unfolding *u, int d) {
    dt_chain *c = u->chain;
    const dt_spec *x = &u->specs[X];
    int dims = (int)x->ndim - IMAGE;
    dt_spec grid = {.device = x->device, .ndim = 2 * (int64_t)dims};
    grid.shape[d] = u->specs[WEIGHT].shape[IMAGE + d];
    grid.shape[dims + d] = d == 0 ? u->rows.hi - u->rows.lo : u->specs[Y].shape[IMAGE + d];
    int64_t stride = attribute(u, STRIDE, d);
    int64_t first = (d == 0 ? u->rows.lo * stride : 0) - attribute(u, PADDING, d);
    dt_operand at = DT_DO(c, "add", dt_chain_arange(c, &grid, d, 0, attribute(u, DILATION, d)),
                          dt_chain_arange(c, &grid, dims + d, first, stride));
    dt_operand inside = DT_DO(c, "logical_and", DT_DO(c, "ge", at, dt_whole(0)),
                              DT_DO(c, "lt", at, dt_whole(x->shape[IMAGE + d])));
    int64_t step = dt_product(dims - d - 1, x->shape + IMAGE + d + 1);
    return DT_DO(c, "where", inside, DT_DO(c, "mul", at, dt_whole(step)), dt_whole(u->image));
}

/* [taps, windows], for take_taps and put_taps. */
static dt_operand ids_of_rows(const unfolding *u) {
    dt_chain *c = u->chain;
    dt_operand ids = offsets_along(u, 0);
    for (int d = 1; d < u->specs[X].ndim - IMAGE; d++) {
        ids = DT_DO(c, "add", ids, offsets_along(u, d));
    }
    return DT_DO(c, "reshape", DT_DO(c, "minimum", ids, dt_whole(u->image)), DT_INTS(u->taps, -1));
}

static dt_operand part_of(const unfolding *u, role r) {
    dt_operand part = dt_chain_slice(u->chain, u->values[r], 0, u->samples.lo, u->samples.hi);
    return r == Y ? dt_chain_slice(u->chain, part, IMAGE, u->rows.lo * u->row, u->rows.hi * u->row)
                  : part;
}

/* [n, g, c * taps, windows] */
static dt_operand patches(const unfolding *u, dt_operand ids) {
    dt_chain *c = u->chain;
    dt_operand taken = DT_DO(c, "take_taps", part_of(u, X), ids, dt_whole(IMAGE));
    return dt_chain_cast(c, DT_DO(c, "flatten", taken, dt_whole(2), dt_whole(IMAGE)),
                         u->specs[u->made].dtype);
}

/* [n, g, channels, windows] as [g, channels, n * windows] */
static dt_operand side_by_side(dt_chain *c, dt_operand x) {
    return DT_DO(c, "flatten", DT_DO(c, "permute", x, DT_INTS(1, 2, 0, 3)), dt_whole(2));
}

static void add_part(const unfolding *u, dt_operand ids) {
    dt_chain *c = u->chain;
    dt_operand weight = u->values[WEIGHT];
    if (u->made == Y) {
        DT_DO_IN_PLACE(c, "add", part_of(u, Y), DT_DO(c, "matmul", weight, patches(u, ids)));
        return;
    }
    dt_operand y = dt_chain_cast(c, part_of(u, Y), u->specs[u->made].dtype);
    if (u->made == WEIGHT) {
        dt_operand columns = dt_chain_transpose(c, side_by_side(c, patches(u, ids)));
        DT_DO_IN_PLACE(c, "add", weight, DT_DO(c, "matmul", side_by_side(c, y), columns));
        return;
    }
    const int64_t *x = u->specs[X].shape;
    dt_operand terms = DT_DO(c, "reshape", DT_DO(c, "matmul", dt_chain_transpose(c, weight), y),
                             DT_INTS(u->samples.hi - u->samples.lo, x[1], x[2], u->taps, -1));
    dt_operand outline = dt_chain_outline(c, &u->specs[X], -1, u->image);
    DT_DO_IN_PLACE(c, "add", part_of(u, X),
                   DT_DO(c, "put_taps", terms, ids, dt_whole(IMAGE), outline));
}

/* A part may be as large as a sample, since the transposed primitive passes over that for each. */
static void add_parts(unfolding u) {
    dt_chain *outer = u.chain;
    const int64_t *x = u.specs[X].shape;
    const int64_t *y = u.specs[Y].shape;
    int64_t per_row = x[1] * dt_max(x[2] * u.taps, y[2]) * u.row;
    int64_t rows = dt_max(dt_max(FEWEST_ELEMENTS, x[1] * x[2] * u.image) / dt_max(per_row, 1), 1);
    int64_t samples = dt_max(rows / dt_max(y[IMAGE], 1), 1);
    for (int64_t row = 0; row < y[IMAGE] && outer->status == DT_OK; row += rows) {
        dt_chain of_rows = {0};
        u.chain = &of_rows;
        u.rows = (dt_range){row, dt_min(row + rows, y[IMAGE])};
        dt_operand ids = ids_of_rows(&u);
        for (int64_t sample = 0; sample < x[0] && of_rows.status == DT_OK; sample += samples) {
            dt_chain of_part = {0};
            u.chain = &of_part;
            u.samples = (dt_range){sample, dt_min(sample + samples, x[0])};
            add_part(&u, ids);
            of_rows.status = dt_chain_end(&of_part, dt_none(), NULL);
        }
        outer->status = dt_chain_end(&of_rows, dt_none(), NULL);
    }
}

static void unfold(dt_chain *c, const dt_call *call, const dt_launch *launch, dt_operand *results) {
    const dt_array *out = launch->results;
    unfolding u = {c, call, .made = made_by(call)};
    u.specs[u.made] = (dt_spec){NULL, dt_input(call, FIRST)->device, out->dtype, .ndim = out->ndim};
    memcpy(u.specs[u.made].shape, out->shape, (size_t)out->ndim * sizeof *out->shape);
    results[0] = u.values[u.made] = dt_chain_full(c, &u.specs[u.made], dt_integer(0));
    bool empty = false;
    for (int i = FIRST; i <= SECOND; i++) {
        u.specs[operand_roles[u.made][i]] = *dt_input(call, i);
        u.values[operand_roles[u.made][i]] = call->arguments[i];
        empty |= dt_facts(dt_input(call, i))->numel == 0;
    }
    for (role r = X; r <= Y; r++) {
        u.values[r] = DT_DO(c, "flatten", u.values[r], dt_whole(r == WEIGHT ? 2 : IMAGE));
    }
    u.values[WEIGHT] = dt_chain_cast(c, u.values[WEIGHT], out->dtype);
    u.taps = dt_product(out->ndim - IMAGE, u.specs[WEIGHT].shape + IMAGE);
    u.image = dt_product(out->ndim - IMAGE, u.specs[X].shape + IMAGE);
    u.row = dt_product(out->ndim - IMAGE - 1, u.specs[Y].shape + IMAGE + 1);
    if (!empty) {
        add_parts(u);
    }
    if (u.made == Y && call->arguments[BIAS].tensor) {
        DT_DO_IN_PLACE(c, "add", u.values[Y],
                       DT_DO(c, "unsqueeze", call->arguments[BIAS], dt_whole(-1)));
    }
}

/* ---- Derivatives and rows ---- */

static void derivative(dt_backward *b) {
    dt_chain *c = b->chain;
    const dt_operand *in = b->call->arguments;
    role made = made_by(b->call);
    dt_operand grad = b->grad;
    for (int d = IMAGE; d < b->specs[FIRST]->ndim; d++) {
        grad = dt_chain_recut(c, grad, d, b->specs[OUTLINE], d - IMAGE + 1);
    }
    for (int i = FIRST; i <= SECOND; i++) {
        if (b->wanted[i]) {
            role wanted = operand_roles[made][i];
            dt_operand values[3] = {0};
            values[operand_roles[made][1 - i]] = in[1 - i];
            values[made] = dt_chain_cast(c, grad, dt_input(b->call, 1 - i)->dtype);
            dt_spec like = dt_spec_replicated(b->specs[i], wanted == WEIGHT ? ~0U : 0);
            b->grads[i] =
                DT_DO_WIDE(c, names[wanted], values[operand_roles[wanted][0]],
                           values[operand_roles[wanted][1]], dt_chain_image_outline(c, &like),
                           in[STRIDE], in[PADDING], in[DILATION]);
        }
    }
    if (made == Y && b->wanted[BIAS]) {
        int64_t dims[DT_MAX_DIMS];
        unsigned all = (1U << b->specs[FIRST]->ndim) - 1;
        b->grads[BIAS] = DT_DO_WIDE(c, "sum", grad, dt_dims_list(all & ~(1U << 1 | 1U << 2), dims));
    }
}

/* Two for each element of y, each input channel and each tap. */
static double flops(const dt_launch *work) {
    role made = made_by(work->call);
    const dt_array *y = made == Y ? work->results : &work->inputs[made == X ? FIRST : SECOND];
    const dt_array *weight = made == WEIGHT ? work->results : &work->inputs[SECOND];
    return 2 * (double)dt_product(y->ndim, y->shape) *
           (double)dt_product(weight->ndim - 2, weight->shape + 2);
}

#define OPERANDS(first, second)                                                       \
    DT_TENSOR(first), DT_TENSOR(second), DT_TENSOR("outline"), DT_INTEGERS("stride"), \
        DT_INTEGERS("padding"), DT_INTEGERS("dilation")
#define PRIMITIVE                                                                       \
    .write_signature = signature, .typing = typing, .fallback = unfold, .flops = flops, \
    .multiplies = true
#define DIFFERENTIABLE .derivative = derivative, .saves = {1 << SECOND, 1 << FIRST}

static dt_op rows[] = {
    {.name = "convolve",
     .parameters = DT_PARAMETERS(OPERANDS("x", "weight"), DT_TENSOR("bias", .optional = true)),
     .joins = 1 << BIAS,
     PRIMITIVE,
     DIFFERENTIABLE},
    {.name = "convolve_transposed",
     .parameters = DT_PARAMETERS(OPERANDS("y", "weight")),
     .results = {{.wide = true}}, /* a halo holds terms that are yet to be summed */
     PRIMITIVE,
     DIFFERENTIABLE},
    {.name = "correlate", .parameters = DT_PARAMETERS(OPERANDS("x", "y")), PRIMITIVE},
};

DT_OPS("convolution", rows)
