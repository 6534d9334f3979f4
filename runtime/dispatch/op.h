/* The op table. An op is one row, from which all else follows: its shapes and layouts, the identity
 * that ranks compare, its FLOPs, its Lua function and reference entry, and dt_apply_with.
 *
 * A row is a composite, which is a formula of other ops on global tensors, or a primitive. A
 * primitive's signature names each dim of its operands with a factor, as in "mk,kn->mn":
 *   a-z    may be sharded. One that a result lacks is reduced, and sharding it gives a Partial.
 *   A-Z    must be whole on every rank.
 *   1      a dim of size 1.
 *   2      a dim of size 2, for a pair of values.
 *   ...    any leading dims, which broadcast. */
#ifndef DT_DISPATCH_OP_H
#define DT_DISPATCH_OP_H

#include <math.h>

#include "cost/cost.h"
#include "device/fused.h"
#include "device/launch.h"
#include "dispatch/parameters.h"
#include "tensor/tensor.h"

/* ---- Arguments ---- */

/* A tensor, or else a number. A list has its length as the number. */
typedef struct dt_operand {
    dt_tensor *tensor;
    dt_scalar scalar;
    void *data; /* the entries of a list of integers, or a generator */
} dt_operand;

static inline dt_operand dt_of(dt_tensor *tensor) {
    return (dt_operand){.tensor = tensor};
}

static inline dt_operand dt_number(double value) {
    return (dt_operand){.scalar = dt_real(value)};
}

/* Also a boolean, a choice or a dtype. */
static inline dt_operand dt_whole(int64_t value) {
    return (dt_operand){.scalar = dt_integer(value)};
}

static inline dt_operand dt_list(int64_t count, const int64_t *entries) {
    return (dt_operand){.scalar = dt_integer(count), .data = (void *)entries};
}

#define DT_INTS(...) dt_list(DT_COUNT(((int64_t[]){__VA_ARGS__})), (int64_t[]){__VA_ARGS__})

/* An optional argument that is left out. */
static inline dt_operand dt_none(void) {
    return (dt_operand){.scalar.kind = DT_KIND_NONE};
}

static inline bool dt_is_given(const dt_operand *argument) {
    return argument->tensor || argument->scalar.kind != DT_KIND_NONE;
}

/* It has an argument for each parameter, in their order. */
typedef struct dt_call {
    const struct dt_op *op;
    int count;
    const dt_operand *arguments;
    const dt_spec *goal; /* the layout that a reshard is to give */
    bool wide; /* a half-type Partial is left as its float32 terms, for the caller to reduce */
} dt_call;

#define DT_ARGUMENTS(...) \
    .arguments = (const dt_operand[]){__VA_ARGS__}, .count = DT_COUNT(((dt_operand[]){__VA_ARGS__}))

/* NULL if the op has no such parameter. */
const dt_operand *dt_argument_of(const dt_call *call, const char *name);

/* Also of a boolean, a choice or a dtype. */
static inline int64_t dt_integer_of(const dt_call *call, const char *name) {
    return dt_argument_of(call, name)->scalar.integer;
}

static inline double dt_real_of(const dt_call *call, const char *name) {
    return dt_scalar_real(dt_argument_of(call, name)->scalar);
}

/* Gives the length. A list that is left out is empty. */
static inline int dt_list_of(const dt_call *call, const char *name, const int64_t **entries) {
    const dt_operand *list = dt_argument_of(call, name);
    *entries = list->data;
    return (int)list->scalar.integer;
}

static inline const dt_spec *dt_input(const dt_call *call, int position) {
    return call->arguments[position].tensor->spec;
}

/* ---- Rows ---- */

/* The fields of dt_parameter follow the name, as in DT_INTEGER("dim", .optional = true). */
#define DT_PARAMETER(kind, ...) \
    { .type = (kind), .name = __VA_ARGS__ }
#define DT_TENSOR(...) DT_PARAMETER(DT_TYPE_TENSOR, __VA_ARGS__)
#define DT_OPERAND(...) DT_PARAMETER(DT_TYPE_OPERAND, __VA_ARGS__)
#define DT_TENSORS(...) DT_PARAMETER(DT_TYPE_TENSORS, __VA_ARGS__)
#define DT_INTEGER(...) DT_PARAMETER(DT_TYPE_INTEGER, __VA_ARGS__)
#define DT_INTEGERS(...) DT_PARAMETER(DT_TYPE_INTEGERS, __VA_ARGS__)
#define DT_REAL(...) DT_PARAMETER(DT_TYPE_REAL, __VA_ARGS__)
#define DT_BOOLEAN(...) DT_PARAMETER(DT_TYPE_BOOLEAN, __VA_ARGS__)
#define DT_CHOICE(...) DT_PARAMETER(DT_TYPE_CHOICE, __VA_ARGS__)
#define DT_DTYPE(...) DT_PARAMETER(DT_TYPE_DTYPE, __VA_ARGS__)
#define DT_GENERATOR(...) DT_PARAMETER(DT_TYPE_GENERATOR, __VA_ARGS__)
#define DT_PARAMETERS(...)   \
    (const dt_parameter[]) { \
        __VA_ARGS__, {       \
            0                \
        }                    \
    }

/* Lua may give such a parameter by position or in the options, or leave it out. */
#define DT_EITHER .optional = true, .keyword = true
#define DT_SETTING(name, number) DT_REAL(name, DT_EITHER, .initial = (number))
#define DT_LAST_DIM DT_INTEGER("dim", DT_EITHER, .initial = -1)

typedef struct dt_typing {
    dt_dtype common; /* what the operands promote to */
    dt_dtype math;
    dt_dtype out;
} dt_typing;

#define DT_LINEAR (1U << DT_SUM | 1U << DT_AVG)
#define DT_ANY_REDUCTION ((1U << DT_REDUCTION_COUNT) - 1)

struct dt_backward;
struct dt_chain;

typedef struct dt_op {
    const char *name;    /* "linalg.solve" is dt.linalg.solve in Lua */
    const char *aliases; /* other names for callers, as in "absolute|special.abs" */
    const char *doc;     /* NULL for an op that only the library calls */
    const dt_parameter *parameters;
    dt_result results[DT_MAX_RESULTS]; /* may be left empty if there is one */
    bool in_place;                     /* it has a form that writes to its first operand */
    const char *domain; /* of test inputs: "positive", "nonzero", "ids", or NULL for any */

    /* A composite has one of these. */
    dt_status (*compose)(const dt_call *call, dt_tensor **results);
    dt_status (*write)(const dt_call *call); /* it runs only in place */

    /* A primitive has a signature, or a function that writes one. Attributes have no term in it. */
    const char *signature;
    dt_status (*write_signature)(const dt_call *call, dt_text *text);
    char grouped;        /* a factor whose size in some operands may divide that in the first */
    unsigned broadcasts; /* operands whose named dims may have size 1 too */
    dt_status (*typing)(const dt_call *call, dt_typing *typing);
    dt_status (*check_numbers)(const dt_call *call, const dt_typing *typing); /* at every call */
    double (*flops)(const dt_launch *launch); /* from the shapes; NULL if memory bounds it */
    bool positional; /* its FLOPs also depend on which indices the pieces hold */
    /* NULL for one launch that passes over each tensor once, at the rate of a product. */
    void (*adjust_demand)(const dt_launch *launch, dt_demand *demand);
    bool looks_up; /* it reads no more elements of its first operand than its result has */

    /* It runs as a call of the device's core kernels, or else as a fast kernel if one accepts it,
     * and otherwise as its fallback. That is a formula of other ops on this rank's pieces, which
     * are plain tensors there, so it never communicates. */
    dt_status (*kernel)(dt_launch *launch);
    void (*fallback)(struct dt_chain *c, const dt_call *call, const dt_launch *launch,
                     dt_operand *results);
    /* On which sides its kernel takes a fused map, as a mask: see device/fused.h. NULL for none. */
    unsigned (*sides)(const dt_launch *launch);
    bool on_host; /* its kernel copies the pieces to the host, so no CUDA graph can hold it */
    dt_formula formula;
    dt_reduction reduction; /* of the reduced factors */

    /* How a Partial can pass through. Masks are of the parameters' positions. */
    unsigned passes; /* the reductions that commute with the op */
    unsigned scales; /* it is linear in each of these while the others are replicated */
    unsigned joins;  /* these must be Partial whenever the result is, like the operands of a sum */
    bool multiplies; /* so only integers pass: a float term times infinity, or a large factor, could
                        be NaN where the sum is not */
    bool exact;      /* it only selects values, so half types lose nothing as Partials */

    /* That of the first result: see derivative.h. A composite without one is differentiated through
     * the ops that it runs. */
    void (*derivative)(struct dt_backward *b);
    uint16_t
        saves[DT_MAX_PARAMETERS]; /* by operand, a mask of the values that its gradient needs */
    bool any_precision;           /* the derivative takes a gradient of any float dtype */
    bool mixes_float16; /* it takes saved float16 values as they are, beside a float32 gradient */
    bool accumulates;   /* it makes a new tensor for the first operand, or adds to `so_far` */
    bool overwrites;    /* it makes a new tensor for the first operand, or reuses `so_far` */

    /* Set when the row is added to the table. */
    const char *family;
    int parameter_count;
    int result_count;
    struct dt_op *next; /* with the same hash */
} dt_op;

void dt_add_ops(const char *family, dt_op *rows, int count);

/* Adds a file's rows to the table when the library is loaded. */
#define DT_OPS(family, rows)                                  \
    __attribute__((constructor)) static void add_rows(void) { \
        dt_add_ops(family, rows, DT_COUNT(rows));             \
    }

/* NULL if there is none. */
const dt_op *dt_op_find(const char *name);

/* The row after one, or the first after NULL. */
const dt_op *dt_op_next(const dt_op *op);

static inline bool dt_is_operand(const dt_parameter *parameter) {
    return parameter->type <= DT_TYPE_TENSORS;
}

/* Whether its value, and not only its kind, may change a call's shapes or layouts. */
static inline bool dt_decides(const dt_parameter *parameter) {
    return !dt_is_operand(parameter) && !parameter->run_time;
}

/* ---- Calling ---- */

/* Gives the defaults to the arguments that are left out, or that come after the first `count`. */
void dt_fill_defaults(const dt_op *op, dt_operand *arguments, int count);

/* A call's lists of integers, laid end to end, so that they can outlive it. */
int64_t dt_lists_length(const dt_call *call);
void dt_lists_store(const dt_call *call, int64_t *entries);
void dt_lists_restore(const dt_op *op, dt_operand *arguments, const int64_t *entries);

static inline int dt_result_count(const dt_call *call) {
    const char *request = call->op->results[call->op->result_count - 1].requested_by;
    return call->op->result_count - (request && !dt_integer_of(call, request));
}

/* `results` has room for those of the op. */
dt_status dt_dispatch(const dt_call *call, dt_tensor **results);

/* The same for a call that lacks its `op`, and may lack its last arguments. */
dt_status dt_dispatch_named(const char *name, dt_call call, dt_tensor **results);

/* Writes the result to the first operand. */
dt_status dt_dispatch_in_place(const dt_call *call);

typedef enum dt_call_kind {
    DT_CALL_PLAIN,
    DT_CALL_IN_PLACE,
    DT_CALL_DERIVATIVE /* its results are the gradients of the arguments */
} dt_call_kind;

/* What the context's call observer is told. */
typedef struct dt_called {
    dt_call_kind kind;
    const dt_call *call;
    const dt_operand *results;
    int result_count;
    const dt_tensor *given[2]; /* to a derivative: the gradient, and the result if it was saved */
} dt_called;

/* Gets every call whose arguments are of the right kinds, in place of the two below. */
typedef struct dt_recorder {
    dt_status (*run)(const dt_call *call, dt_tensor **results);
    dt_status (*run_in_place)(const dt_call *call);
} dt_recorder;

dt_status dt_execute(const dt_call *call, dt_tensor **results);
dt_status dt_execute_in_place(const dt_call *call);

/* dt_execute, past the context's executor. The ops that a composite runs go to that again. */
dt_status dt_execute_row(const dt_call *call, dt_tensor **results);

/* Whether the result would fit the first operand. */
dt_status dt_check_in_place(const dt_call *call);

/* Drops cached decisions, plans and specs once there are many. Call only between ops. */
void dt_trim_caches(void);

/* The tensor itself, if it has that dtype. */
dt_status dt_cast(dt_tensor *tensor, dt_dtype dtype, dt_tensor **result);

/* The device that the tensors share. A plain 0-d tensor on the CPU goes with any. */
dt_status dt_common_device(const dt_call *call, dt_device_kind *device);

/* The mesh that the tensors share, or NULL if all are plain. It checks their devices too. */
dt_status dt_common_mesh(const dt_call *call, const dt_mesh **mesh);

/* For a composite whose steps would not see all its tensors together. */
static inline dt_status dt_check_mesh(const dt_call *call) {
    const dt_mesh *mesh;
    return dt_common_mesh(call, &mesh);
}

#endif
