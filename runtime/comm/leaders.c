/* Running a broadcast or an all-gather as a series of MPI's nonblocking collectives. */
#include "comm/leaders.h"

#include <limits.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "comm/world_mpi.h"

/* A collective shows no progress until it ends, and a wait that shows none times out. So each
 * takes at most this much from a host. */
enum {
    SLICE_BYTES = 1 << 20
};

struct dt_leaders_call {
    const dt_team *team;
    const size_t *bounds;
    int root;
    char *data;
    uint64_t ticket;
    size_t longest; /* of the hosts' parts */
    size_t started; /* of each part */
    MPI_Request request;
    int lists[]; /* a slice's counts, and then its displacements, by the job's hosts */
};

static MPI_Comm leaders = MPI_COMM_NULL;
static bool retired;
static uint64_t tickets_taken;
static uint64_t tickets_served;

dt_status dt_leaders_open(MPI_Comm world) {
    if (dt_hosts.count == 1) {
        return DT_OK;
    }
    bool leads = dt_hosts.lowest_rank[dt_hosts.of_rank[dt_world.rank]] == dt_world.rank;
    return dt_mpi(MPI_Comm_split(world, leads ? 0 : MPI_UNDEFINED, dt_world.rank, &leaders));
}

void dt_leaders_close(void) {
    if (leaders != MPI_COMM_NULL) {
        MPI_Comm_free(&leaders);
    }
}

void dt_leaders_retire(void) {
    retired = true;
}

bool dt_leaders_can_carry(const dt_team *team, size_t bytes) {
    bool can = !retired && bytes <= INT_MAX && team->host_count == dt_hosts.count;
    for (int host = 0; can && host < team->host_count; host++) {
        int32_t leader = team->leaders[host];
        can = leader == dt_hosts.lowest_rank[dt_hosts.of_rank[leader]];
    }
    return can;
}

dt_status dt_leaders_prepare(const dt_team *team, const size_t *bounds, int root, char *data,
                             dt_leaders_call **result) {
    dt_leaders_call *call = malloc(sizeof *call + 2 * (size_t)team->host_count * sizeof(int));
    if (!call) {
        return dt_no_memory();
    }
    *call = (dt_leaders_call){team, bounds, root, .request = MPI_REQUEST_NULL};
    call->data = data;
    for (int host = 0; host < team->host_count; host++) {
        size_t bytes = bounds[host + 1] - bounds[host];
        call->longest = bytes > call->longest ? bytes : call->longest;
    }
    *result = call;
    return DT_OK;
}

uint64_t dt_leaders_take_ticket(dt_leaders_call *call) {
    call->ticket = tickets_taken++;
    return call->ticket;
}

static dt_status start_slice(dt_leaders_call *call) {
    const dt_team *team = call->team;
    int *counts = call->lists;
    int *displacements = counts + team->host_count;
    for (int host = 0; host < team->host_count; host++) {
        int64_t end = (int64_t)call->bounds[host + 1];
        int64_t start = dt_min((int64_t)(call->bounds[host] + call->started), end);
        counts[dt_hosts.of_rank[team->leaders[host]]] = (int)dt_min(end - start, SLICE_BYTES);
        displacements[dt_hosts.of_rank[team->leaders[host]]] = (int)start;
    }
    call->started += SLICE_BYTES;
    if (call->root < 0) {
        return dt_mpi(MPI_Iallgatherv(MPI_IN_PLACE, 0, MPI_BYTE, call->data, counts, displacements,
                                      MPI_BYTE, leaders, &call->request));
    }
    int root = dt_hosts.of_rank[team->leaders[call->root]];
    return dt_mpi(MPI_Ibcast(call->data + displacements[root], counts[root], MPI_BYTE, root,
                             leaders, &call->request));
}

dt_status dt_leaders_advance(dt_leaders_call *call, bool *moved, bool *done) {
    int idle = 0;
    if (call->ticket == tickets_served) {
        DT_TRY(dt_mpi(MPI_Test(&call->request, &idle, MPI_STATUS_IGNORE)));
    }
    *moved = idle;
    *done = idle && call->started >= call->longest;
    tickets_served += *done;
    return idle && !*done ? start_slice(call) : DT_OK;
}

bool dt_leaders_destroy(dt_leaders_call *call) {
    bool is_over = !call || call->request == MPI_REQUEST_NULL;
    if (is_over) {
        free(call);
    }
    return is_over;
}
