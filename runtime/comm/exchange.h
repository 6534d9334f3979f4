/* Exchanges: the one way in which ranks communicate.
 *
 * Two ranks that have anything for each other swap exactly one message each way, even if one is
 * empty. Each message starts with its sender's signature, and the receiver compares that with its
 * own before it reads any data. Messages between two ranks match in the order they were posted.
 * Nothing blocks inside a transport, so every wait can be interrupted or time out.
 *
 * On one host a chunk may be *direct*: its frame only says where it lies, and the receiver reads it
 * from the sender's memory. The sender's exchange then lasts until it has been read.
 *
 * After a failure the links hold parts of messages, so all later communication fails too, until
 * the ranks start a new epoch. */
#ifndef DT_COMM_EXCHANGE_H
#define DT_COMM_EXCHANGE_H

#include "comm/world.h"

typedef struct dt_signature {
    uint64_t digest;   /* of the operation, dtype, shape and layouts */
    uint64_t identity; /* of the tensor; 0 if this rank cannot know it */
    const char *text;
} dt_signature;

/* The message to and from one peer. */
typedef struct dt_lane {
    int32_t rank;
    int32_t send;  /* the index given to `fill` */
    bool expected; /* whether an intake reads what the peer sends */
    bool started;  /* whether the first frame has left */
    bool finished; /* whether the last has */
    uint64_t sequence;
    size_t bytes;
    size_t sent;
} dt_lane;

/* Messages of one length that are read side by side, such as the terms of a sum. */
typedef struct dt_intake {
    const int32_t *ranks;
    int32_t count;
    int32_t receive; /* the index given to `drain` */
    bool finished;
    size_t bytes;
    size_t received;
} dt_intake;

enum {
    DT_EXCHANGE_INLINE = 8
};

typedef struct dt_exchange {
    /* Set by the owner. Data comes and goes in chunks, in order. In `chunks`, which follows the
     * intake's ranks, this rank's own entry is NULL. */
    dt_signature signature;
    dt_status (*fill)(void *context, int send, size_t offset, size_t bytes, void *chunk);
    dt_status (*drain)(void *context, int receive, size_t offset, size_t bytes,
                       const void *const *chunks);
    /* Optional: one turn of work beside the links. The exchange lasts until that is `done`. */
    dt_status (*drive)(void *context, bool *done);
    /* Optional, and tried before `fill`: writes where the chunk lies instead, if it can. */
    bool (*point)(void *context, int send, size_t bytes, void *chunk);
    void *context;
    const struct dt_exchange *after; /* must be finished first, or NULL */
    bool only_signs;                 /* it has no data, so any thread may advance it */
    bool outlives_call;              /* the script has gone on as if it were finished */

    struct dt_exchange *next;
    uint64_t site;
    int unfinished; /* lanes and intakes, plus one until it leaves the queue */
    int lane_count;
    int intake_count;
    dt_lane *lanes;
    dt_intake *intakes;
    dt_lane few_lanes[DT_EXCHANGE_INLINE];
    dt_intake few_intakes[DT_EXCHANGE_INLINE];
} dt_exchange;

/* `messages` bounds the sends plus the ranks of all receives. Describe one exchange at a time. */
dt_status dt_exchange_init(dt_exchange *exchange, int messages);
void dt_exchange_send(dt_exchange *exchange, int index, int32_t rank, size_t bytes);
void dt_exchange_receive(dt_exchange *exchange, int index, const int32_t *ranks, int count,
                         size_t bytes);

/* Swaps signatures with a rank, whether or not data goes either way. This rank itself is ignored.
 */
void dt_exchange_greet(dt_exchange *exchange, int32_t rank);

/* Whether this rank and another can read each other's shared blocks, and so take direct chunks. */
bool dt_exchange_may_point(int32_t rank);

/* During `drain`, for each of its chunks: the memory that it points into, or NULL if it is packed.
 */
const char *const *dt_exchange_chunk_memories(void);

/* The bytes that this rank has read from other ranks' memory. */
extern int64_t dt_direct_bytes;

/* Takes the exchange's place in the order of each link. It must not move or be destroyed until it
 * is finished or a wait has failed. */
void dt_exchange_post(dt_exchange *exchange);

/* Both advance every posted exchange. A failure during a poll is reported by the next wait. */
dt_status dt_exchange_wait(const dt_exchange *exchange);
void dt_exchanges_poll(void);

/* Polls, and tells whether the posted exchanges can be left to the watchdog's thread: they carry
 * only signatures, and there is no failure that a wait would report. */
bool dt_exchanges_can_be_left(void);

bool dt_exchange_is_finished(const dt_exchange *exchange);

/* The messages that this rank has posted. */
extern int64_t dt_messages_sent;

/* How often this rank has begun to wait for an exchange that was not finished. */
int64_t dt_exchange_wait_count(void);

/* From now on the watchdog's thread advances the exchanges that carry only signatures, so peers get
 * those whatever the script does. Gives false if there is no watchdog. */
bool dt_exchanges_serve_in_background(void);

/* Has the CPU's kernels poll as they go, until every posted exchange is finished. */
void dt_exchanges_poll_in_kernels(void);

/* One turn of a wait for something else: polls, and tells whether dt_interrupt or another
 * rank's failure has ended it. */
bool dt_exchanges_attend(void);

void dt_exchange_destroy(dt_exchange *exchange);

/* dt_comm_all_gather on a mesh that holds this rank, under the caller's own signature. */
dt_status dt_comm_all_gather_signed(const dt_mesh *mesh, const dt_signature *signature,
                                    const void *mine, size_t bytes, void *all);

/* For the job's start and end. */
dt_status dt_exchanges_open(void);
void dt_exchanges_close(void);

#endif
