/* The rounds of messages of one rank, in a collective that goes through the leaders of hosts.
 *
 * Each rank sends its data to its host's leader. The leaders swap what they have, and each then
 * sends its ranks their results. A long collective does that several times, each time for one
 * *slice* of every rank's data. Any rank's rounds can be worked out, with no communication. */
#ifndef DT_COMM_ROUNDS_H
#define DT_COMM_ROUNDS_H

#include "base/dtype.h"
#include "base/list.h"
#include "comm/hosts.h"

enum {
    /* Up to this many bytes for each host, a collective is small: its messages cost more than its
     * bytes do. */
    DT_SMALL_BYTES = 32 << 10,

    /* A slice has about this many bytes at most, from all ranks together. That bounds what a leader
     * stages, and how long its ranks wait without a sign of progress. */
    DT_SLICE_BYTES = 4 << 20
};

typedef struct dt_byte_range {
    size_t start;
    size_t bytes;
} dt_byte_range;

/* How terms are reduced. */
typedef struct dt_reduction_order {
    dt_reduction reduction;
    dt_dtype dtype;
    int64_t divisor;

    /* Each host first reduces its own terms, in `wide`, and those subtotals are then reduced in the
     * team's order. Otherwise all terms are reduced in the mesh's order, as on one host. */
    bool by_host;
    dt_dtype wide;
} dt_reduction_order;

/* A collective on data that has a section for each of the team's ranks.
 *
 * In a gather, which a broadcast is too, a rank gives its section and takes all the others. In a
 * reduction it gives a term of every section, and takes one section of the result. */
typedef struct dt_team_call {
    dt_team_member member;
    const size_t *sizes;             /* of the sections, in bytes */
    const dt_reduction_order *terms; /* NULL for a gather */

    /* For a reduction in which several ranks want the same elements: by rank, the section that it
     * takes. Sections that nobody takes are empty. If this is NULL, each takes its own. */
    const int *taken;

    /* One rank of a gather gives, and no other need hear from all. So empty messages are left out,
     * and those that remain form a tree. */
    bool broadcasts;
} dt_team_call;

static inline int dt_section_taken(const dt_team_call *call, int index) {
    return call->taken ? call->taken[index] : index;
}

/* What a rank does with a message. A leader keeps data in its staging buffer. */
typedef enum dt_action {
    DT_SEND_GIVEN,
    DT_SEND_STAGED,

    /* The rest receive. Where the sender is this rank, the first two use what it gives, and the
     * others what it has staged at `own`. */
    DT_STAGE,
    DT_STAGE_SUBTOTAL, /* of its host's terms */
    DT_STAGE_TOTAL,    /* of the leaders' subtotals */
    DT_STAGE_GATHERED, /* the total of the terms or subtotals that it has gathered */
    DT_TAKE,

    DT_CALL_MPI /* see leaders.h */
} dt_action;

typedef struct dt_message {
    int round; /* the same number on both sides */
    dt_action action;
    const int32_t *ranks; /* several for a sum */
    int count;
    size_t bytes;
    size_t at;         /* in the staging buffer */
    dt_byte_range gap; /* bytes after `at` that it skips, since the receiver has them */
    size_t own;
    const size_t *bounds; /* for MPI: of the hosts' parts in the staging buffer */
    int root;             /* likewise: the only host that has a part, or -1 */
} dt_message;

typedef struct dt_rounds {
    DT_LIST(dt_message) messages; /* in the order of their rounds */
    int count;                    /* of rounds */
    int slices;
    size_t staging_bytes;
    size_t *bounds; /* a leader's, for each slice */
    int calls_of_mpi;

    int64_t bytes_sent;
    int64_t bytes_received;
    int64_t messages_in_mpi;
} dt_rounds;

/* Destroy them afterwards, whether or not this succeeds. */
dt_status dt_rounds_init(dt_rounds *rounds, const dt_team_call *call);
void dt_rounds_destroy(dt_rounds *rounds);

/* What one slice has of a section of this size. It is whole elements of any dtype. */
dt_byte_range dt_slice_of(const dt_rounds *rounds, int slice, size_t size);

#endif
