/* Running a broadcast or an all-gather as one of MPI's nonblocking collectives. */
#include "comm/leaders.h"

#include <stdlib.h>

#include "comm/world_mpi.h"

struct dt_leaders_calls {
    const dt_team *team;
    char *data;
    uint64_t ticket; /* of the next call */
    MPI_Request request;
    int lists[]; /* its counts, and then its displacements, by the job's hosts */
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

bool dt_leaders_can_carry(const dt_team *team) {
    bool can = !retired && team->host_count == dt_hosts.count;
    for (int host = 0; can && host < team->host_count; host++) {
        int32_t leader = team->leaders[host];
        can = leader == dt_hosts.lowest_rank[dt_hosts.of_rank[leader]];
    }
    return can;
}

dt_status dt_leaders_prepare(const dt_team *team, char *data, dt_leaders_calls **result) {
    dt_leaders_calls *calls = malloc(sizeof *calls + 2 * (size_t)team->host_count * sizeof(int));
    if (!calls) {
        return dt_no_memory();
    }
    *calls = (dt_leaders_calls){team, .request = MPI_REQUEST_NULL};
    calls->data = data;
    *result = calls;
    return DT_OK;
}

uint64_t dt_leaders_take_tickets(dt_leaders_calls *calls, int count) {
    calls->ticket = tickets_taken;
    tickets_taken += (uint64_t)count;
    return calls->ticket;
}

static dt_status start_call(dt_leaders_calls *calls, const size_t *bounds, int root) {
    const dt_team *team = calls->team;
    if (root >= 0) {
        return dt_mpi(MPI_Ibcast(calls->data + bounds[root], (int)(bounds[root + 1] - bounds[root]),
                                 MPI_BYTE, dt_hosts.of_rank[team->leaders[root]], leaders,
                                 &calls->request));
    }
    int *counts = calls->lists;
    int *displacements = counts + team->host_count;
    for (int host = 0; host < team->host_count; host++) {
        counts[dt_hosts.of_rank[team->leaders[host]]] = (int)(bounds[host + 1] - bounds[host]);
        displacements[dt_hosts.of_rank[team->leaders[host]]] = (int)bounds[host];
    }
    return dt_mpi(MPI_Iallgatherv(MPI_IN_PLACE, 0, MPI_BYTE, calls->data, counts, displacements,
                                  MPI_BYTE, leaders, &calls->request));
}

dt_status dt_leaders_advance(dt_leaders_calls *calls, const size_t *bounds, int root, bool *done) {
    int ended = 0;
    if (calls->ticket == tickets_served) {
        DT_TRY(calls->request == MPI_REQUEST_NULL ? start_call(calls, bounds, root) : DT_OK);
        DT_TRY(dt_mpi(MPI_Test(&calls->request, &ended, MPI_STATUS_IGNORE)));
    }
    *done = ended;
    calls->ticket += *done;
    tickets_served += *done;
    return DT_OK;
}

bool dt_leaders_destroy(dt_leaders_calls *calls) {
    bool is_over = !calls || calls->request == MPI_REQUEST_NULL;
    if (is_over) {
        free(calls);
    }
    return is_over;
}
