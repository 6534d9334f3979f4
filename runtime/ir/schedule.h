/* What this rank does in a replay: its own instructions, on memory that has been laid out.
 *
 * The tensors of the steps lie on stand-ins for the buffers, so a call only has to point those at
 * its memory. Temporaries share one block per device, in which those that are never alive together
 * overlap. But that block and the outputs take their memory for the whole call. Where that is much
 * more than is ever in use, each gets its memory only for its own tasks, as in an eager call. */
#ifndef DT_IR_SCHEDULE_H
#define DT_IR_SCHEDULE_H

#include "device/graphs.h"
#include "dispatch/factory.h"
#include "ir/program.h"

typedef struct dt_span dt_span;

typedef struct dt_task {
    dt_work work;           /* with no `run`, it waits for the transfer to its first tensor */
    int32_t stream;         /* of a draw, or -1 if that has been seeded */
    bool compares_streams;  /* it is the first draw from its stream on its mesh */
    uint64_t draw;          /* the offset, counted from the stream's start */
    dt_span *span;          /* that starts with it, or NULL: see cuda_graphs.h */
    struct dt_slot *ending; /* the temporaries and copies of arguments whose last task it is */
} dt_task;

/* One life of a buffer, from its being written as a whole to its last use. */
typedef struct dt_slot {
    dt_storage storage;
    int32_t buffer;
    int64_t first;
    int64_t last;
    size_t place;
    dt_range used; /* the bytes that its tensors cover */
    bool in_graph;
    bool on_demand; /* as its arena is, if it is a temporary or an output */
    struct dt_slot *next_ending;
} dt_slot;

typedef struct dt_arena {
    size_t bytes;
    dt_tensor *block; /* from the first call on */
    bool on_demand;   /* there is no block, and `bytes` is the most that is in use at once */
    bool lasting;     /* between calls, because graphs hold its addresses */
} dt_arena;

/* A hash of the identities of a call's arguments, as the ranks of a mesh know them. */
typedef struct dt_arguments_name {
    const dt_mesh *mesh;
    uint64_t name;
} dt_arguments_name;

typedef struct dt_schedule {
    DT_LIST(dt_task) tasks;
    DT_LIST(dt_slot) slots;
    DT_LIST(dt_tensor) tensors;
    dt_arena arenas[DT_DEVICE_COUNT];
    bool on_demand; /* as any arena is */
    bool has_graphs;
    bool moved; /* a slot in a graph lies elsewhere in this call than in the last */
    uint64_t calls;
    DT_LIST(dt_arguments_name) names; /* those that the present call has needed */
} dt_schedule;

/* Sets program->schedule from program->folded. */
dt_status dt_schedule_create(dt_program *program);

/* Sets, at the position of each async transfer of this rank, that of the instruction before which a
 * schedule would wait for it. */
dt_status dt_find_waits(dt_program *program, int64_t *waits);
void dt_schedule_destroy(dt_program *program);

/* Call before each task. A model's weights push the schedule out of the caches between calls, and
 * then a small task would take longer to read than to run. */
void dt_prefetch_tasks(const dt_schedule *schedule, int64_t present);

/* A draw's pattern in the present call, once the ranks are seen to agree on its stream. */
dt_status dt_next_drawing(const dt_program *program, const dt_task *task, dt_drawing *drawing);

#endif
