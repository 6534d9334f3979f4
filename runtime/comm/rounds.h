/* The rounds of messages of one rank, in a collective that goes through the leaders of hosts.
 *
 * Each rank sends its data to its host's leader. The leaders swap what they have, and each then
 * sends its ranks their results. Any rank's rounds can be worked out, with no communication. */
#ifndef DT_COMM_ROUNDS_H
#define DT_COMM_ROUNDS_H

#include "base/dtype.h"
#include "base/list.h"
#include "comm/hosts.h"

/* Up to this many bytes for each host, a collective is small: its messages cost more than its
 * bytes do. */
enum {
    DT_SMALL_BYTES = 32 << 10
};

typedef struct dt_span {
    size_t start;
    size_t bytes;
} dt_span;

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

/* A collective on a stream of bytes, in which each of the team's ranks has a span.
 *
 * In a gather, which a broadcast is too, the spans follow each other. A rank gives its span, and
 * takes all the others. In a reduction a rank gives a term of the whole stream, and takes its span
 * of the result. */
typedef struct dt_team_call {
    dt_team_member member;
    size_t bytes;
    const dt_span *spans;
    const dt_reduction_order *terms; /* NULL for a gather */
    bool scatters;                   /* the spans of a reduction follow each other too */

    /* One rank of a gather gives, and no other need hear from all. So empty messages are left out,
     * and those that remain form a tree. */
    bool broadcasts;
} dt_team_call;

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
    size_t at;   /* in the staging buffer */
    dt_span gap; /* bytes after `at` that it skips, since the receiver has them */
    size_t own;
} dt_message;

typedef struct dt_rounds {
    DT_LIST(dt_message) messages; /* in the order of their rounds */
    int count;                    /* of rounds */
    size_t staging_bytes;
    size_t *bounds; /* of the hosts' parts, in what leaders gather */
    int root;       /* the only host that has a part, or -1 */

    int64_t bytes_sent;
    int64_t bytes_received;
    int64_t messages_in_mpi;
} dt_rounds;

/* Destroy them afterwards, whether or not this succeeds. */
dt_status dt_rounds_init(dt_rounds *rounds, const dt_team_call *call);
void dt_rounds_destroy(dt_rounds *rounds);

#endif
