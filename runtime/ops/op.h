/* The op table. A row is either a primitive, from which one engine derives shapes, layouts and
 * communication, or a composite of views and other rows.
 *
 * A primitive's signature names each dim with a factor: "mk,kn->mn".
 *   a-z    may be sharded. One that the result lacks is reduced, and sharding it gives a Partial.
 *   A-Z    must be whole on every rank.
 *   1      a dim of size 1.
 *   ...    any leading dims, which broadcast. */
#ifndef DT_OPS_OP_H
#define DT_OPS_OP_H

#include "ops/attributes.h"
#include "tensor/tensor.h"

enum {
    DT_MAX_OPERANDS = 4
}; /* of a primitive */

/* A tensor, or else a number. */
typedef struct dt_operand {
    dt_tensor *tensor;
    dt_scalar scalar;
} dt_operand;

typedef struct dt_call {
    const struct dt_op *op;
    int count;
    const dt_operand *operands;
    const dt_attributes *attributes;
    const dt_spec *goal;          /* for "redistribute" */
    const dt_selector *selectors; /* for "index" and "assign", whose flag counts them */
    bool wide; /* a half-type Partial is left as its float32 terms, for the caller to reduce */
} dt_call;

typedef struct dt_typing {
    dt_dtype common; /* what the inputs promote to */
    dt_dtype math;
    dt_dtype out;
} dt_typing;

/* One rank's work. `out` is not empty. */
typedef struct dt_launch {
    const dt_call *call; /* its numbers are only in `inputs` */
    const dt_device *device;
    dt_dtype math;
    dt_array out;
    dt_array inputs[DT_MAX_OPERANDS];
    const dt_piece *pieces[DT_MAX_OPERANDS];
    const dt_piece *out_piece;
} dt_launch;

#define DT_LINEAR (1U << DT_SUM | 1U << DT_AVG)
#define DT_ANY_REDUCTION ((1U << DT_REDUCTION_COUNT) - 1)

struct dt_backward;

typedef struct dt_op {
    const char *name;
    const char *domain; /* of test inputs: "positive", "nonzero", "ids", or NULL for any */
    bool internal;
    bool self_contained; /* it is meaningful with no attributes, so dt_apply may run it */
    bool numbers; /* operands may be numbers, and plain 0-d tensors may join distributed ones */
    int inputs;   /* 0 for a list */
    int optional; /* how many of them may be left out */

    dt_status (*compose)(const dt_call *call, dt_tensor **result);
    dt_status (*write)(const dt_call *call); /* for a row that runs only in place */

    dt_status (*signature)(const dt_call *call, dt_text *text);
    dt_status (*typing)(const dt_call *call, dt_typing *typing);
    dt_status (*kernel)(dt_launch *launch);
    dt_status (*check_numbers)(const dt_call *call, const dt_typing *typing); /* at every call */
    dt_formula formula;
    dt_reduction reduction; /* of the reduced factors */
    char grouped;           /* a factor whose size in some inputs may divide that in the first */
    unsigned broadcasts;    /* inputs whose named dims may have size 1 too */
    int64_t (*packed_length)(const dt_call *call); /* the size of a factor P that no input has */

    /* How a Partial can pass through. Masks are of inputs. */
    unsigned passes; /* the reductions that commute with the op */
    unsigned scales; /* it is linear in each of these while the others are replicated */
    unsigned joins;  /* these must be Partial whenever the result is, like the operands of a sum */
    bool multiplies; /* so only integers pass: a float term times infinity, or a large factor, could
                        be NaN where the sum is not */
    bool exact;      /* it only selects values, so half types lose nothing as Partials */
    bool scatters;   /* two ints may name a mesh axis, and the dim to cut as half-type terms are
                        reduced on it */

    /* See derivative.h. A composite without one is differentiated through the rows that it runs. */
    void (*derivative)(struct dt_backward *b);
    uint8_t saves[DT_MAX_OPERANDS]; /* by operand, the mask of the values that its gradient needs */
    bool any_precision;             /* the derivative takes a gradient of any float dtype */
    bool mixes_float16; /* it takes saved float16 values as they are, beside a float32 gradient */
    bool accumulates;   /* it makes a new tensor for the first operand, or adds to `so_far` */
} dt_op;

typedef struct dt_family {
    const char *name;
    const dt_op *rows;
    int count;
} dt_family;

extern const dt_family dt_elementwise_ops, dt_reduction_ops, dt_product_ops, dt_shape_ops,
    dt_lookup_ops, dt_network_ops, dt_attention_ops, dt_statistic_ops, dt_order_ops, dt_loss_ops;

/* NULL past the end of the table. */
const dt_op *dt_op_at(int index, const char **family);
const dt_op *dt_op_find(const char *name);

/* For a hot path, which keeps the row in a static variable. */
static inline const dt_op *dt_op_cached(const dt_op **row, const char *name) {
    return *row = *row ? *row : dt_op_find(name);
}

dt_status dt_dispatch(const dt_call *call, dt_tensor **result);

/* Writes an element-wise op's result to its first operand. */
dt_status dt_dispatch_in_place(const dt_call *call);

/* Gets every call whose operands are of the right number and kind, in place of the two below. */
typedef struct dt_recorder {
    dt_status (*run)(const dt_call *call, dt_tensor **result);
    dt_status (*run_in_place)(const dt_call *call);
} dt_recorder;

dt_status dt_execute(const dt_call *call, dt_tensor **result);
dt_status dt_execute_in_place(const dt_call *call);

/* Whether the result would fit the first operand. */
dt_status dt_check_in_place(const dt_call *call);

/* Drops cached decisions, plans and specs once there are many. Call only between ops. */
void dt_trim_caches(void);

/* ---- For the rows themselves ---- */

extern const dt_attributes dt_no_attributes;

/* Dispatches a call after setting its `op` from a name, and its attributes if they are NULL. */
dt_status dt_dispatch_named(const char *name, dt_call *call, dt_tensor **result);

/* `attributes` may be NULL. */
dt_status dt_run(const char *name, const dt_operand *operands, int count,
                 const dt_attributes *attributes, dt_tensor **result);

/* The tensor itself, if it has that dtype. */
dt_status dt_cast(dt_tensor *tensor, dt_dtype dtype, dt_tensor **result);

static inline const dt_spec *dt_input(const dt_call *call, int index) {
    return call->operands[index].tensor->spec;
}

/* Folds an operand into the identity of a result on a mesh, or of a plain one if that is NULL:
 * x * 2 and x * 3 are different tensors. A plain result's may become unknown, and then stays so. */
dt_status dt_mix_operand(const dt_operand *operand, const dt_mesh *mesh, uint64_t *identity);

/* The device that the operands share. A plain 0-d tensor on the CPU goes with any. */
dt_status dt_common_device(const dt_call *call, dt_device_kind *device);

/* The mesh that the operands share, or NULL if all are plain. It checks their devices too. */
dt_status dt_common_mesh(const dt_call *call, const dt_mesh **mesh);

/* Stretches an array to a shape, aligning their last dims. */
void dt_array_broadcast(dt_array *array, int ndim, const int64_t *shape);
void dt_array_insert_dim(dt_array *array, int dim);

/* Appends `count` consecutive letters. */
void dt_add_factors(dt_text *text, char first, int count);

#endif
