/* Advancing exchanges frame by frame, and checking their signatures. */
#include "comm/exchange.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/context.h"
#include "comm/comm.h"
#include "comm/link.h"
#include "comm/peer_memory.h"
#include "comm/progress.h"
#include "device/cpu/threads.h"

/* Messages are numbered per peer. One may use a link only when those before it are through. */
typedef struct peer {
    const dt_transport *transport;
    uint64_t posted;
    uint64_t sending;
    uint64_t receiving;
    uint64_t frames_sent; /* these two run on from epoch to epoch */
    uint64_t frames_read;
    int described_lane; /* in the exchange being described, if that lane has this rank */
    int lane;           /* in the exchange being advanced */
} peer;

int64_t dt_messages_sent;
int64_t dt_direct_bytes;

static peer *peers;

/* For the intake that is being advanced, with room for all ranks. */
static const void **chunks;
static const char **memories;

/* The posted exchanges, oldest first. Those at the back mostly wait for those in front, so a turn
 * looks at the front, and at all of them once the turns have saved up for it. */
enum {
    FRONT = 64
};

static struct {
    dt_exchange *first;
    dt_exchange **end;
    int64_t length;
    int64_t credit;
} queue = {.end = &queue.first};

static dt_report *report; /* with room for all ranks */

/* The latest frame whose signature was wrong. */
static struct {
    const dt_exchange *exchange;
    const dt_frame *frame;
    int rank;
    dt_difference difference;
} dispute;

static dt_status failure;
static char failure_text[DT_MAX_DIAGNOSIS];

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static bool shared;

void dt_exchanges_share(void) {
    shared = true;
}

void dt_exchanges_lock(void) {
    if (shared) {
        pthread_mutex_lock(&lock);
    }
}

bool dt_exchanges_try_lock(void) {
    return pthread_mutex_trylock(&lock) == 0;
}

void dt_exchanges_unlock(void) {
    if (shared) {
        pthread_mutex_unlock(&lock);
    }
}

dt_status dt_exchanges_open(void) {
    peers = calloc((size_t)dt_world.size, sizeof *peers);
    chunks = calloc((size_t)dt_world.size, sizeof *chunks);
    memories = calloc((size_t)dt_world.size, sizeof *memories);
    report = malloc(dt_report_bytes(dt_world.size));
    if (!peers || !chunks || !memories || !report) {
        return dt_no_memory();
    }
    for (int rank = 0; rank < dt_world.size; rank++) {
        peers[rank].transport =
            dt_window_reaches(rank) ? &dt_window_transport : &dt_message_transport;
    }
    return DT_OK;
}

void dt_exchanges_give_up(dt_status status) {
    failure = status;
    snprintf(failure_text, sizeof failure_text, "%s", dt_last_error());
    dt_exchanges_lock();
    dt_window_revoke();
    queue.first = NULL;
    queue.end = &queue.first;
    queue.length = 0;
    dt_exchanges_unlock();
}

dt_status dt_exchanges_failure(void) {
    return failure;
}

const char *dt_exchanges_failure_text(void) {
    return failure_text;
}

void dt_exchanges_close(void) {
    dt_exchanges_give_up(dt_fail(DT_ERROR_TRANSPORT, "this rank has left the job"));
}

/* ---- Describing ---- */

dt_status dt_exchange_init(dt_exchange *exchange, int messages) {
    memset(exchange, 0, offsetof(dt_exchange, few_lanes));
    exchange->lanes = exchange->few_lanes;
    exchange->intakes = exchange->few_intakes;
    if (messages > DT_EXCHANGE_INLINE) {
        dt_lane *lanes = malloc((size_t)messages * (sizeof(dt_lane) + sizeof(dt_intake)));
        if (!lanes) {
            return dt_no_memory();
        }
        exchange->lanes = lanes;
        exchange->intakes = (dt_intake *)(lanes + messages);
    }
    return DT_OK;
}

void dt_exchange_destroy(dt_exchange *exchange) {
    if (exchange->lanes != exchange->few_lanes) {
        free(exchange->lanes);
    }
}

static dt_lane *lane_to(dt_exchange *exchange, int32_t rank) {
    int *known = &peers[rank].described_lane;
    if (*known >= exchange->lane_count || exchange->lanes[*known].rank != rank) {
        *known = exchange->lane_count++;
        exchange->lanes[*known] = (dt_lane){.rank = rank};
    }
    return &exchange->lanes[*known];
}

void dt_exchange_send(dt_exchange *exchange, int index, int32_t rank, size_t bytes) {
    dt_lane *lane = lane_to(exchange, rank);
    lane->send = index;
    lane->bytes = bytes;
}

void dt_exchange_receive(dt_exchange *exchange, int index, const int32_t *ranks, int count,
                         size_t bytes) {
    for (int i = 0; i < count; i++) {
        if (ranks[i] != dt_world.rank) {
            lane_to(exchange, ranks[i])->expected = true;
        }
    }
    exchange->intakes[exchange->intake_count++] =
        (dt_intake){.ranks = ranks, .count = count, .receive = index, .bytes = bytes};
}

void dt_exchange_greet(dt_exchange *exchange, int32_t rank) {
    if (rank != dt_world.rank) {
        lane_to(exchange, rank);
    }
}

bool dt_exchange_may_point(int32_t rank) {
    return dt_peer_memory(rank) != NULL;
}

void dt_exchange_post(dt_exchange *exchange) {
    for (dt_lane *lane = exchange->lanes; lane < exchange->lanes + exchange->lane_count; lane++) {
        lane->sequence = peers[lane->rank].posted++;
        if (dt_context.observers.message) {
            dt_context.observers.message(lane->rank);
        }
        if (!lane->expected) {
            exchange->intakes[exchange->intake_count++] =
                (dt_intake){.ranks = &lane->rank, .count = 1};
        }
    }
    exchange->unfinished = exchange->lane_count + exchange->intake_count + 1;
    exchange->site = dt_context.call_site;
    dt_messages_sent += exchange->lane_count;
    if (failure == DT_OK) {
        dt_exchanges_lock();
        *queue.end = exchange;
        queue.end = &exchange->next;
        queue.length++;
        dt_exchanges_unlock();
    }
}

bool dt_exchange_is_finished(const dt_exchange *exchange) {
    dt_exchanges_lock();
    bool finished = !exchange->unfinished;
    dt_exchanges_unlock();
    return finished;
}

/* ---- Advancing ---- */

static size_t next_chunk(size_t bytes, size_t done) {
    return bytes - done < dt_setup.frame_capacity ? bytes - done : dt_setup.frame_capacity;
}

static dt_status send_frame(dt_exchange *exchange, dt_lane *lane, dt_frame *frame) {
    size_t bytes = next_chunk(lane->bytes, lane->sent);
    bool direct = bytes > 0 && exchange->point &&
                  exchange->point(exchange->context, lane->send, bytes, frame->data);
    if (bytes > 0 && !direct) {
        DT_TRY(exchange->fill(exchange->context, lane->send, lane->sent, bytes, frame->data));
    }
    if (!lane->started) {
        size_t length = strnlen(exchange->signature.text, sizeof frame->text - 1);
        memcpy(frame->text, exchange->signature.text, length);
        frame->text[length] = '\0';
    }
    frame->sequence = (uint32_t)lane->sequence;
    atomic_store_explicit(&frame->form, direct ? DT_FRAME_DIRECT : DT_FRAME_PACKED,
                          memory_order_relaxed);
    frame->digest = exchange->signature.digest;
    frame->identity = exchange->signature.identity;
    frame->site = exchange->site;
    peers[lane->rank].frames_sent++;
    lane->started = true;
    lane->sent += bytes;
    return peers[lane->rank].transport->send(lane->rank, direct ? 0 : bytes);
}

static dt_status advance_lane(dt_exchange *exchange, dt_lane *lane, bool *moved) {
    peer *to = &peers[lane->rank];
    if (lane->finished || to->sending != lane->sequence) {
        return DT_OK;
    }
    if (!lane->started || lane->sent < lane->bytes) {
        dt_frame *frame;
        DT_TRY(to->transport->reserve(lane->rank, next_chunk(lane->bytes, lane->sent), &frame));
        if (!frame) {
            return DT_OK;
        }
        DT_TRY(send_frame(exchange, lane, frame));
        *moved = true;
    }
    if (lane->sent == lane->bytes) {
        DT_TRY(to->transport->flush(lane->rank, &lane->finished));
        to->sending += lane->finished;
        exchange->unfinished -= lane->finished;
        *moved = *moved || lane->finished;
    }
    return DT_OK;
}

/* The coordinator has more to say. This error stands if it does not answer. */
static dt_status disagree(const dt_exchange *exchange, int rank, const dt_frame *theirs,
                          dt_difference difference) {
    static const char *const what[] = {"calls", "tensors", "lines"};
    dispute.exchange = exchange;
    dispute.frame = theirs;
    dispute.rank = rank;
    dispute.difference = difference;
    return dt_fail(DT_ERROR_MISMATCH,
                   "ranks disagree, with different %s\n  rank %d: %s\n  rank %d: %s",
                   what[difference], dt_world.rank, exchange->signature.text, rank, theirs->text);
}

static dt_status check_signature(const dt_exchange *exchange, int rank, const dt_frame *theirs) {
    const dt_signature *mine = &exchange->signature;
    if (theirs->digest != mine->digest || theirs->sequence != (uint32_t)peers[rank].receiving) {
        return disagree(exchange, rank, theirs, DT_DIFFERENT_CALL);
    }
    if (theirs->identity && mine->identity && theirs->identity != mine->identity) {
        return disagree(exchange, rank, theirs, DT_DIFFERENT_TENSOR);
    }
    if (theirs->site != exchange->site && theirs->site && exchange->site) {
        return disagree(exchange, rank, theirs, DT_DIFFERENT_SITE);
    }
    return DT_OK;
}

static void index_lanes(const dt_exchange *exchange) {
    for (int i = 0; i < exchange->lane_count; i++) {
        peers[exchange->lanes[i].rank].lane = i;
    }
}

static dt_status collect_chunks(const dt_exchange *exchange, const dt_intake *intake, bool *ready) {
    *ready = true;
    for (int i = 0; i < intake->count; i++) {
        int rank = intake->ranks[i];
        const dt_frame *frame = NULL;
        chunks[i] = memories[i] = NULL;
        if (rank == dt_world.rank) {
            continue;
        }
        if (peers[rank].receiving == exchange->lanes[peers[rank].lane].sequence) {
            DT_TRY(peers[rank].transport->peek(rank, &frame));
        }
        if (frame) {
            DT_TRY(check_signature(exchange, rank, frame));
            chunks[i] = frame->data;
            memories[i] = frame->form == DT_FRAME_PACKED ? NULL : dt_peer_memory(rank);
        } else {
            *ready = false;
        }
    }
    return DT_OK;
}

const char *const *dt_exchange_chunk_memories(void) {
    return memories;
}

/* A revoked chunk counts as one that never came, even if it has just been drained. So the intake
 * never finishes, and nobody can use what was read. */
static bool has_revoked_chunk(const dt_intake *intake) {
    atomic_thread_fence(memory_order_acquire);
    for (int i = 0; i < intake->count; i++) {
        if (memories[i] && ((const dt_frame *)chunks[i] - 1)->form == DT_FRAME_REVOKED) {
            return true;
        }
    }
    return false;
}

static dt_status advance_intake(dt_exchange *exchange, dt_intake *intake, bool *moved) {
    bool ready = false;
    if (!intake->finished) {
        DT_TRY(collect_chunks(exchange, intake, &ready));
    }
    if (!ready || has_revoked_chunk(intake)) {
        return DT_OK;
    }
    size_t bytes = next_chunk(intake->bytes, intake->received);
    if (bytes > 0) {
        DT_TRY(
            exchange->drain(exchange->context, intake->receive, intake->received, bytes, chunks));
    }
    if (has_revoked_chunk(intake)) {
        return DT_OK;
    }
    intake->received += bytes;
    intake->finished = intake->received == intake->bytes;
    exchange->unfinished -= intake->finished;
    for (int i = 0; i < intake->count; i++) {
        int rank = intake->ranks[i];
        if (rank != dt_world.rank) {
            DT_TRY(peers[rank].transport->consume(rank));
            peers[rank].frames_read++;
            peers[rank].receiving += intake->finished;
            dt_direct_bytes += memories[i] ? (int64_t)bytes : 0;
        }
    }
    *moved = true;
    return DT_OK;
}

static int64_t exchanges_in_turn(void) {
    queue.credit += FRONT;
    if (queue.credit < queue.length) {
        return FRONT;
    }
    queue.credit = 0;
    return queue.length;
}

/* One frame per lane and intake, so that a chunk is read while it is still in the cache. */
static dt_status advance_queue(bool with_data, bool *moved) {
    dt_exchange **link = &queue.first;
    for (int64_t left = exchanges_in_turn(); left > 0 && *link; left--) {
        dt_exchange *exchange = *link;
        if ((exchange->after && exchange->after->unfinished) ||
            !(with_data || exchange->only_signs)) {
            link = &exchange->next;
            continue;
        }
        index_lanes(exchange);
        for (int i = 0; i < exchange->lane_count; i++) {
            DT_TRY(advance_lane(exchange, &exchange->lanes[i], moved));
        }
        for (int i = 0; i < exchange->intake_count; i++) {
            DT_TRY(advance_intake(exchange, &exchange->intakes[i], moved));
        }
        bool done = true;
        DT_TRY(exchange->drive ? exchange->drive(exchange->context, &done) : DT_OK);
        if (exchange->unfinished > 1 || !done) {
            link = &exchange->next;
        } else {
            exchange->unfinished = 0;
            *link = exchange->next;
            queue.end = *link ? queue.end : link;
            queue.length--;
            *moved = true;
        }
    }
    return DT_OK;
}

/* The kernels that fill and drain frames must not start another turn. */
dt_status dt_exchanges_advance(bool *moved) {
    dt_cpu_poll *poll = dt_cpu_set_poll(NULL);
    dt_status status = advance_queue(true, moved);
    dt_cpu_set_poll(queue.first ? poll : NULL);
    return status;
}

dt_status dt_exchanges_advance_signatures(bool *moved) {
    return advance_queue(false, moved);
}

bool dt_exchanges_carry_data(void) {
    dt_exchanges_lock();
    const dt_exchange *exchange = queue.first;
    while (exchange && exchange->only_signs) {
        exchange = exchange->next;
    }
    dt_exchanges_unlock();
    return exchange != NULL;
}

/* ---- Reporting ---- */

/* A frame that has come may lie unread, until those that are read beside it come too. */
static bool is_late(const dt_lane *lane) {
    const peer *from = &peers[lane->rank];
    const dt_frame *frame = NULL;
    if (from->receiving > lane->sequence) {
        return !lane->finished;
    }
    return from->receiving < lane->sequence || from->transport->peek(lane->rank, &frame) != DT_OK ||
           !frame || frame->form == DT_FRAME_REVOKED;
}

/* What holds a wait up is the first unfinished exchange of its chain. Those after it cannot start,
 * so their messages are not on offer. */
static const dt_exchange *list_peer_progress(const dt_exchange *exchange) {
    dt_peer_progress *by_rank = report->peers;
    for (int rank = 0; rank < dt_world.size; rank++) {
        by_rank[rank] = (dt_peer_progress){.rank = rank, .offered = peers[rank].posted};
    }
    for (; exchange->after && exchange->after->unfinished; exchange = exchange->after) {
        for (int i = 0; i < exchange->lane_count; i++) {
            by_rank[exchange->lanes[i].rank].offered = exchange->lanes[i].sequence;
        }
    }
    for (int i = 0; i < exchange->lane_count; i++) {
        const dt_lane *lane = &exchange->lanes[i];
        by_rank[lane->rank].needed = is_late(lane) ? lane->sequence + 1 : 0;
    }
    for (int rank = 0; rank < dt_world.size; rank++) {
        if (peers[rank].posted > 0) {
            report->peers[report->peer_count++] = by_rank[rank];
        }
    }
    return exchange;
}

const dt_report *dt_exchange_report(const dt_exchange *exchange, dt_stage stage) {
    memset(report, 0, sizeof *report);
    report->stage = stage;
    exchange = list_peer_progress(exchange);
    if (stage == DT_STAGE_DISPUTED) {
        exchange = dispute.exchange;
        report->difference = dispute.difference;
        report->other_rank = dispute.rank;
        memcpy(report->other_text, dispute.frame->text, sizeof report->other_text - 1);
    }
    snprintf(report->text, sizeof report->text, "%s%s", exchange->signature.text,
             stage == DT_STAGE_DISPUTED && exchange->outlives_call ? ", from an earlier call" : "");
    report->identity = exchange->signature.identity;
    return report;
}

/* ---- Starting again ---- */

void dt_exchanges_count_frames(uint64_t *frames) {
    for (int rank = 0; rank < dt_world.size; rank++) {
        frames[rank] = peers[rank].frames_sent;
    }
}

dt_status dt_exchanges_discard(const uint64_t *frames, bool *done) {
    *done = true;
    for (int rank = 0; rank < dt_world.size; rank++) {
        peer *other = &peers[rank];
        const dt_frame *frame = NULL;
        bool flushed = true;
        if (other->frames_read < frames[rank]) {
            DT_TRY(other->transport->peek(rank, &frame));
        }
        if (frame) {
            DT_TRY(other->transport->consume(rank));
            other->frames_read++;
        }
        if (other->frames_sent > 0) {
            DT_TRY(other->transport->flush(rank, &flushed));
        }
        *done = *done && flushed && other->frames_read == frames[rank];
    }
    return DT_OK;
}

void dt_exchanges_reopen(void) {
    for (peer *other = peers; other < peers + dt_world.size; other++) {
        other->posted = other->sending = other->receiving = 0;
    }
    failure = DT_OK;
}
