/* Which ranks share a host, in the job and in the groups of a mesh. */
#ifndef DT_COMM_HOSTS_H
#define DT_COMM_HOSTS_H

#include "comm/world.h"

/* The job's hosts, numbered in the order of their lowest ranks. A job on one host has no lists. */
typedef struct dt_job_hosts {
    int count;
    int *of_rank;
    int32_t *lowest_rank; /* by host */
} dt_job_hosts;

extern dt_job_hosts dt_hosts;

/* Fills that in from a number for each rank, which is the same for the ranks of one host. */
dt_status dt_hosts_set(const int32_t *labels);

/* A team is a group's ranks, sorted by host. Hosts come in the order of their first ranks in the
 * mesh, and the ranks of a host in the mesh's order. If ranks 0 and 1 share a host, and so do 2 and
 * 3, then a mesh of the ranks 3, 0, 2, 1 has
 *
 *     ranks = {3, 2, 0, 1}, starts = {0, 2, 4}, leaders = {2, 0} and indices = {0, 2, 1, 3}. */
typedef struct dt_team {
    int size;
    int host_count;
    int32_t *ranks;
    int *starts;      /* by host, the index of its first rank; and then `size` */
    int32_t *leaders; /* by host, its lowest rank */
    int *indices;     /* of the ranks, in the mesh's order */
} dt_team;

typedef struct dt_team_member {
    const dt_team *team;
    int index;
    int host;
} dt_team_member;

/* All the teams whose ranks differ only on some axes of a mesh. They last for ever. */
typedef struct dt_teams {
    dt_entry entry;
    const dt_mesh *mesh;
    unsigned axes;
    int size;       /* of each */
    int most_hosts; /* of any */
    bool alike;     /* they differ only in their ranks, not in which of those share a host */
    dt_team_member members[]; /* by position */
} dt_teams;

/* For a job on several hosts. */
dt_status dt_teams_along(const dt_mesh *mesh, unsigned axes, const dt_teams **result);

/* Whether leaders would save such teams any messages. Three ranks on three hosts need none. */
static inline bool dt_teams_need_leaders(const dt_teams *teams) {
    return teams->most_hosts > 1 && (teams->size > teams->most_hosts || teams->size > 3);
}

#endif
