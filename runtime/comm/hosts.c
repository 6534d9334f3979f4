/* Numbering the job's hosts, and sorting the groups of a mesh by them. */
#include "comm/hosts.h"

#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "base/numbers.h"

dt_job_hosts dt_hosts = {.count = 1};

static dt_table known_teams;

dt_status dt_hosts_set(const int32_t *labels) {
    dt_job_hosts found = {.of_rank = calloc((size_t)dt_world.size, sizeof(int)),
                          .lowest_rank = calloc((size_t)dt_world.size, sizeof(int32_t))};
    bool allocated = found.of_rank && found.lowest_rank;
    for (int32_t rank = 0; allocated && rank < dt_world.size; rank++) {
        int host = 0;
        while (host < found.count && labels[found.lowest_rank[host]] != labels[rank]) {
            host++;
        }
        if (host == found.count) {
            found.lowest_rank[found.count++] = rank;
        }
        found.of_rank[rank] = host;
    }
    if (found.count > 1) {
        dt_hosts = found;
        return DT_OK;
    }
    free(found.of_rank);
    free(found.lowest_rank);
    return allocated ? DT_OK : dt_no_memory();
}

/* Adds the host of the rank at positions[first], with all of the group's ranks on it. */
static void add_host(dt_teams *teams, dt_team *team, const int *positions, int first) {
    const int32_t *ranks = teams->mesh->ranks;
    int host = team->host_count++;
    int32_t leader = ranks[positions[first]];
    for (int n = first; n < teams->size; n++) {
        int32_t rank = ranks[positions[n]];
        if (dt_hosts.of_rank[rank] == dt_hosts.of_rank[leader]) {
            teams->members[positions[n]] = (dt_team_member){team, team->size, host};
            team->indices[n] = team->size;
            team->ranks[team->size++] = rank;
            leader = (int32_t)dt_min(leader, rank);
        }
    }
    team->leaders[host] = leader;
    team->starts[host + 1] = team->size;
}

/* `first` is the lowest position of the team, and `positions` is room for all of them. */
static void make_team(dt_teams *teams, dt_team *team, int first, int *positions) {
    const dt_mesh *mesh = teams->mesh;
    unsigned fixed = ((1U << mesh->grid.ndim) - 1) & ~teams->axes;
    for (int position = first, n = 0; n < teams->size; position++) {
        if (dt_mesh_aligned(mesh, position, first, fixed)) {
            positions[n++] = position;
        }
    }
    for (int n = 0; n < teams->size; n++) {
        if (!teams->members[positions[n]].team) {
            add_host(teams, team, positions, n);
        }
    }
    teams->most_hosts = (int)dt_max(teams->most_hosts, team->host_count);
}

static bool are_alike(const dt_team *a, const dt_team *b) {
    size_t bytes = (size_t)a->size * sizeof(int);
    return memcmp(a->starts + 1, b->starts + 1, bytes) == 0 &&
           memcmp(a->indices, b->indices, bytes) == 0;
}

/* One allocation, in which the teams follow the members, and their lists follow them. */
static dt_teams *make_teams(const dt_mesh *mesh, unsigned axes) {
    size_t size = (size_t)dt_ranks_along(mesh, axes);
    size_t count = (size_t)mesh->size / size;
    size_t numbers = 4 * size + 1; /* in the lists of a team */
    dt_teams *teams =
        calloc(1, sizeof *teams + (size_t)mesh->size * sizeof(dt_team_member) +
                      count * sizeof(dt_team) + (count * numbers + size) * sizeof(int));
    if (!teams) {
        return NULL;
    }
    *teams = (dt_teams){.mesh = mesh, .axes = axes, .size = (int)size, .alike = true};
    dt_team *team = (dt_team *)(teams->members + mesh->size);
    int *positions = (int *)(team + count);
    int *lists = positions + size;
    for (int position = 0; position < mesh->size; position++) {
        if (!teams->members[position].team) {
            *team = (dt_team){.ranks = lists,
                              .leaders = lists + size,
                              .indices = lists + 2 * size,
                              .starts = lists + 3 * size};
            make_team(teams, team, position, positions);
            teams->alike = teams->alike && (position == 0 || are_alike(team, team - 1));
            team++;
            lists += numbers;
        }
    }
    return teams;
}

dt_status dt_teams_along(const dt_mesh *mesh, unsigned axes, const dt_teams **result) {
    uint64_t hash = dt_mix(mesh->entry.hash, axes);
    for (dt_entry *entry = dt_table_chain(&known_teams, hash); entry; entry = entry->next) {
        *result = (dt_teams *)entry;
        if ((*result)->mesh == mesh && (*result)->axes == axes) {
            return DT_OK;
        }
    }
    dt_teams *teams = make_teams(mesh, axes);
    if (!teams) {
        return dt_no_memory();
    }
    teams->entry.hash = hash;
    dt_status status = dt_table_insert(&known_teams, &teams->entry);
    if (status == DT_OK) {
        *result = teams;
    } else {
        free(teams);
    }
    return status;
}
