/* A static program: the work of one call, as instructions on views of numbered buffers.
 *
 * Its graph is recorded while the call runs eagerly, so there is no second set of rules: dispatch
 * has already partitioned it, by inserting the reshards that each op needs. Passes then fold and
 * merge those, fuse kernels, prune it to this rank, and place its buffers. */
#ifndef DT_IR_PROGRAM_H
#define DT_IR_PROGRAM_H

#include "autograd/node.h"
#include "base/list.h"
#include "ir/graph.h"
#include "tensor/transfer.h"

typedef enum dt_role {
    DT_TEMPORARY,
    DT_OUTPUT,  /* of a result or a new gradient: each call makes another */
    DT_BOUND,   /* of an argument, or of a gradient that a leaf has at the start */
    DT_CAPTURED /* of an older tensor, such as a parameter */
} dt_role;

typedef struct dt_buffer {
    dt_role role;
    const dt_device *device;
    size_t bytes;
    dt_tensor *anchor;   /* holds its storage: a captured one's always, others' during a call */
    int32_t twin;        /* of a bound one: an earlier or captured buffer with its origin, or -1 */
    const dt_mesh *mesh; /* of the first distributed tensor on it that the program uses, or NULL */
    uint64_t label;      /* that tensor's */
    bool written;
    bool twin_written;     /* it, or a buffer whose twin it is; only on a device with graphs */
    bool written_alone;    /* through a plain tensor */
    bool written_together; /* through a distributed one */
    bool read_as_replica;  /* through a replicated tensor */
    bool replicas_written; /* when it was recorded: see tensor/replica_writes.h */
    bool mirrored;
    bool evictable;
    bool holds_leaf;
    bool holds_gradient; /* that a call leaves in a leaf */
    bool changes;        /* its values may differ from call to call */
    bool resident;       /* it is no temporary, but lies in the arena for a CUDA graph's sake */
    size_t place;        /* of a temporary or a resident one, in its device's arena */
    dt_tensor *borrower; /* the storage that the last call gave a resident gradient */
    const dt_spec *spec; /* of an output's anchor, from the first replay on */
} dt_buffer;

typedef struct dt_instruction {
    dt_work work; /* without its tensors */
    dt_view views[DT_WORK_TENSORS];
    bool implicit;
    int32_t bucket; /* the members of one have the same number and follow each other; 0 for none */
} dt_instruction;

typedef DT_LIST(dt_instruction) dt_code;

/* A tensor that a call gives out. */
typedef struct dt_export {
    dt_view view;
    int64_t global_stride[DT_MAX_DIMS];
    bool tracked;
    bool varies;
} dt_export;

typedef struct dt_argument_use {
    dt_view view; /* of a bound buffer */
    int64_t global_stride[DT_MAX_DIMS];
    int tracking; /* see dt_tracking_of */
} dt_argument_use;

/* What a call needs of a leaf's gradient, and what it leaves there. */
typedef struct dt_leaf_use {
    dt_node *leaf;
    int32_t argument; /* whose leaf it is in later calls, or -1 */
    bool read;        /* before being set */
    dt_view before;
    dt_tensor *object; /* that was the gradient; only while recording */
    bool changed;
    bool same_object;
    dt_export after;
} dt_leaf_use;

/* A random stream. Its draws are counted from where it stands at the start, until it is seeded. */
typedef struct dt_stream_use {
    dt_generator *generator;
    uint64_t start;
    dt_generator end;
    int64_t seeded_at; /* the number of draws in the program before that, or INT64_MAX */
} dt_stream_use;

/* A tensor that the function made or was given, and that the script may still hold. */
typedef struct dt_leftover {
    dt_handle handle;
    int32_t buffer;
} dt_leftover;

/* What must be the same along the mesh axes in a mask: a plain tensor if the view has a spec, or a
 * random stream, or else the local work that is done with those. */
typedef struct dt_shared_input {
    const dt_mesh *mesh; /* NULL if it only goes into the identities of written replicas */
    unsigned axes;
    dt_view view;
    const dt_generator *generator;
    uint64_t hash;    /* of that work, or of the tensor's values when they were last read */
    uint64_t version; /* of its storage then */
} dt_shared_input;

typedef struct dt_program {
    DT_LIST(dt_buffer) buffers;
    dt_ir graph;
    dt_code traced; /* the work of the graph, in the form that passes change */
    dt_code folded; /* merged and fused; all ranks have the same transfers */
    DT_LIST(dt_argument_use) arguments;
    DT_LIST(dt_export) results;
    DT_LIST(dt_leaf_use) leaves;
    DT_LIST(dt_stream_use) streams;
    DT_LIST(dt_leftover) leftovers; /* until the first replay */
    DT_LIST(dt_shared_input) shared;
    DT_LIST(struct dt_updating *) updates;
    DT_LIST(const dt_spec *) specs; /* retained */
    int64_t draws;
    int64_t unsynced; /* how many leaves were, at the start */
    bool recorded_gradients;
    bool has_external;    /* some buffer's memory is other code's, and so may lie under any other */
    bool strict;          /* its ops have passed the check of a strict scope */
    const dt_mesh *group; /* the ranks that call it together; NULL if it is only this one */
    uint64_t name;        /* the same on all of them */
    bool optimizes;       /* any of them has an optimizer step */
    struct dt_schedule *schedule;
} dt_program;

void dt_program_destroy(dt_program *program);

/* Frees all but what a rank needs to tell its process group that it cannot replay the program. */
void dt_program_retire(dt_program *program);

/* About how much host memory the recording takes, apart from tensors. */
size_t dt_program_bytes(const dt_program *program);

dt_status dt_program_add_buffer(dt_program *program, dt_buffer buffer, int32_t *index);
dt_status dt_program_hold_spec(dt_program *program, const dt_spec *spec);

/* A view of the first elements of a buffer, in row-major order. */
dt_view dt_dense_view(const dt_spec *spec, int32_t buffer);

/* Whether a view is all of its buffer, in row-major order. */
bool dt_view_is_whole(const dt_program *program, const dt_view *view);

bool dt_same_view(const dt_view *a, const dt_view *b);

/* Whether an instruction may touch a buffer's memory through the tensors in a mask. Arguments and
 * captured tensors may overlap each other. */
bool dt_touches(const dt_program *program, const dt_instruction *instruction, unsigned mask,
                int32_t buffer);

/* Whether an instruction gives an evictable temporary its values. That is gathered several times,
 * and takes no memory in between. */
bool dt_refills(const dt_program *program, const dt_instruction *instruction);

/* Whether two buffers may share memory in any call that the program fits. */
bool dt_may_overlap(const dt_program *program, int32_t a, int32_t b);

/* A number that buffers share if they may overlap as for dt_touches, from 0 to the count of
 * buffers. */
static inline int64_t dt_overlap_class(const dt_program *program, int32_t buffer) {
    return program->buffers.items[buffer].role >= DT_BOUND ? program->buffers.count : buffer;
}

/* Whether an instruction must wait for an earlier transfer: it touches what the transfer writes, or
 * writes what the transfer reads. */
bool dt_depends_on_transfer(const dt_program *program, const dt_instruction *instruction,
                            const dt_instruction *transfer);

/* Whether a rank has a part in an instruction. Local work is known only for this rank. */
bool dt_concerns(const dt_instruction *instruction, int32_t rank);

/* The instruction that gives `to` the value of `from`. */
dt_instruction dt_move_instruction(dt_view from, dt_view to, bool wait);

static inline bool dt_waits(const dt_instruction *transfer) {
    return dt_mode_of(&transfer->work)->wait;
}

/* Sets `changes` in the buffers that depend on a bound one, a draw, or state that the program
 * writes. */
void dt_find_changes(dt_program *program);

/* Makes it an error to use the leftovers, whose values a replay does not renew. */
dt_status dt_outdate_leftovers(dt_program *program);

/* ---- Passes, from `traced` to `folded` ---- */

typedef struct dt_passes {
    bool fold, merge, fuse;
} dt_passes;

/* Removes reshards that change nothing, repeat another, can be joined, or are never read. */
dt_status dt_fold(dt_program *program);

/* Puts small collectives of one kind that are ready together into buckets. */
dt_status dt_merge(dt_program *program);

/* Joins element-wise kernels to each other, and to the products, norms and reductions beside them.
 * The program owns the details of what it makes, which the second function frees. */
dt_status dt_fuse(dt_program *program);
void dt_free_fusions(dt_program *program);

/* Makes the last member that is left of each bucket start it. */
void dt_close_buckets(dt_code *code);

/* Finds the process group, and says whether its ranks have made the same transfers of their
 * programs. */
dt_status dt_find_process_group(dt_program *program);
dt_status dt_process_group_agrees(dt_program *program, bool *agrees);

typedef enum dt_stage {
    DT_TRACED,
    DT_PARTITIONED,
    DT_LOWERED
} dt_stage;

/* The caller frees the text. */
dt_status dt_program_describe(const dt_program *program, dt_stage stage, int32_t rank, char **text);

#endif
