/* The tape: a node for each tensor that a gradient can pass through, pointing to those of its
 * operands. Nodes hold values only as aliases with no history, so there are no cycles. */
#ifndef DT_AUTOGRAD_NODE_H
#define DT_AUTOGRAD_NODE_H

#include "autograd/saved.h"
#include "dispatch/op.h"

typedef enum dt_node_kind {
    DT_NODE_LEAF,
    DT_NODE_OP,
    DT_NODE_TO_LOCAL,
    DT_NODE_FROM_LOCAL, /* inputs after the first are only kept in the graph: see local.h */
    DT_NODE_CUSTOM,     /* it has no tensor of its own */
    DT_NODE_OUTPUT,     /* one result of its input, a custom node */
    DT_NODE_SEALED      /* a result of a captured program, which backward cannot enter */
} dt_node_kind;

typedef struct dt_edge {
    struct dt_node *node; /* NULL if the operand needs no gradient */
    const dt_spec *spec;  /* NULL for a number */
    dt_scalar scalar;
} dt_edge;

typedef struct dt_node {
    dt_history history;
    dt_node_kind kind;
    uint64_t birth;       /* a node is younger than its inputs */
    const dt_spec *spec;  /* of its tensor */
    unsigned reduce_axes; /* where a Partial gradient is reduced, though the tensor is replicated */
    dt_dtype reduce_dtype; /* in which its terms are sent, if that is a float */
    bool spent;            /* backward has freed what it needs */
    uint8_t from_float16;  /* of its operands that need no gradient: see tensor/work.h */
    int64_t slot;          /* -1, except while a backward lists its nodes */
    struct dt_node *next_dead;

    union {
        struct {
            dt_tensor *grad;
            bool frozen;      /* it holds a gradient, but requires none */
            bool unsynced;    /* it is on the list of those that the next backward must reduce */
            bool float16;     /* it is of that dtype, or has had a gradient from a tensor that is */
            uint64_t reached; /* the mark of the latest reducer that gave it a gradient */
            uint64_t serial;  /* of its tensor's storage */
            uint32_t binding; /* of its tensor */
            uint32_t unit;    /* names the parameters that it is gathered with; 0 for none */
            int32_t unit_leaves; /* how many of those have gradients, itself included */
        } leaf;
        struct {
            const dt_op *op;
            int64_t *lists; /* the entries of its lists, in `few` if they fit */
            int64_t few[DT_MAX_DIMS];
        } call;
        struct {
            const dt_spec *declared; /* by grad_placements, or NULL */
            bool anchored;           /* getting no gradient counts as getting zeros */
        } border;
        struct {
            dt_callback *callback;
            int count;
            const dt_spec **results; /* NULL for one that takes no gradient */
        } custom;
        int output;
    };

    /* An op has one place per argument and then its result's, or none if it saves nothing. */
    int saved_count;
    dt_saved *saved;
    int count;
    dt_edge inputs[];
} dt_node;

/* NULL unless the tensor requires a gradient. */
static inline dt_node *dt_node_of(const dt_tensor *tensor) {
    dt_node *node = tensor ? (dt_node *)tensor->history : NULL;
    return node && node->kind == DT_NODE_LEAF && node->leaf.frozen ? NULL : node;
}

/* With one reference, and edges to the operands' nodes. `spec` may be NULL. */
dt_status dt_node_new(dt_node_kind kind, const dt_spec *spec, const dt_operand *operands, int count,
                      int saved_count, dt_node **result);

static inline dt_node *dt_node_retain(dt_node *node) {
    node->history.references++;
    return node;
}

void dt_node_release(dt_node *node);

/* Hands the caller's reference to the tensor, in place of the history that it had. */
void dt_node_attach(dt_node *node, dt_tensor *tensor);

/* Replaces a leaf's gradient, which may be NULL, and retains the new one. */
void dt_node_set_grad(dt_node *leaf, dt_tensor *grad);

/* Frees what only the node's backward needs. */
void dt_node_spend(dt_node *node);

/* The call of an op's node, without its tensors. `room` has a place for each argument. */
dt_call dt_node_call(const dt_node *node, dt_operand *room);

/* How many have been made. */
uint64_t dt_node_births(void);

/* For messages. */
const char *dt_node_name(const dt_node *node);

#endif
