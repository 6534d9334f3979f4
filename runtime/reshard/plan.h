/* The one planner: how a rank takes part in moving a value from any layout to any other.
 *
 * A plan is one or two steps of the same form. In a step, each rank receives the elements that it
 * needs and lacks, as one term from each rank of the Partial axes that go away, and reduces the
 * terms in the order of their mesh positions. Slicing is a step in which nothing is lacking. */
#ifndef DT_RESHARD_PLAN_H
#define DT_RESHARD_PLAN_H

#include "reshard/collective.h"

/* Local indices along one dim. */
typedef struct dt_segment {
    int64_t start;
    int64_t length;
} dt_segment;

/* Elements of a rank's piece: the product of one list of segments per dim. They travel box by box,
 * each in row-major order. Sender and receiver have segments of the same lengths. */
typedef struct dt_region {
    int64_t numel;
    int64_t count[DT_MAX_DIMS];
    dt_segment *segments[DT_MAX_DIMS];
} dt_region;

typedef struct dt_send {
    int32_t rank;
    dt_region region; /* of the source piece */
} dt_send;

typedef struct dt_receive {
    int32_t *ranks;   /* one per term; this rank may be among them */
    dt_region region; /* of the destination piece */
    dt_region own;    /* of the source piece, if this rank has a term */
} dt_receive;

typedef struct dt_step {
    const dt_spec *from;
    const dt_spec *to;
    int terms;
    dt_reduction reduction; /* of the terms */
    int64_t divisor;        /* for DT_AVG */
    bool padded;            /* whatever is not received holds the identity of `padding` */
    dt_reduction padding;
    int send_count;
    int receive_count;
    dt_send *sends;
    dt_receive *receives;
    int64_t bytes_sent;
    int64_t bytes_received;
    dt_collective collective; /* see dt_plan_find_collectives */
} dt_step;

static inline bool dt_step_communicates(const dt_step *step) {
    return step->bytes_sent > 0 || step->bytes_received > 0;
}

typedef struct dt_plan {
    dt_entry entry; /* the hash is the same on every rank */
    int64_t references;
    size_t bytes; /* of its memory */
    int32_t rank;
    int step_count;
    dt_step steps[2];
    dt_text text;    /* "all-gather of float32 [4], [Shard(0)] to [Replicate()] on mesh(2)" */
    dt_step *direct; /* two steps as one, once that has been asked for */

    /* Set by dt_plan_find_collectives. */
    bool has_collectives;
    const dt_mesh
        *group; /* holds the groups of both steps; NULL if no group of the mesh moves data */
    dt_step *all_reduce; /* `direct`, if that is an all-reduce */
} dt_plan;

/* The cached plan of one world rank. The interned specs have the same shape and dtype. The plan
 * lasts until the next sweep, unless `references` is raised. */
dt_status dt_plan_for(const dt_spec *from, const dt_spec *to, int32_t rank, dt_plan **result);

/* The whole move as one step, even if the plan takes two. It lasts as long as the plan. */
dt_status dt_plan_direct_step(dt_plan *plan, dt_step **result);

/* Adds what a library of collectives needs to know, unless the plan has it already. */
dt_status dt_plan_find_collectives(dt_plan *plan);

void dt_plans_sweep(void);

typedef struct dt_rank_bytes {
    int64_t sent;
    int64_t received;
} dt_rank_bytes;

/* The steps, with the bytes of each rank. For a move that goes through the leaders of hosts in
 * place of those, give its bytes by rank, and otherwise NULL. The caller frees the text. */
dt_status dt_plan_explain(const dt_spec *from, const dt_spec *to,
                          const dt_rank_bytes *through_leaders, char **text);

#endif
