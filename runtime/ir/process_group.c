/* Which ranks call a program together, and whether their passes came to the same transfers.
 *
 * A rank knows only the meshes in its own trace. Others may have more, as the stages of a pipeline
 * do, so the process group is everyone that a chain of shared instructions leads to. */
#include "base/hash.h"
#include "comm/comm.h"
#include "ir/program.h"

/* Marks the ranks of the views' meshes. *latest spares that for a mesh just marked. */
static void mark_ranks(const dt_view *views, int count, const dt_mesh **latest, char *marks) {
    for (int i = 0; i < count; i++) {
        const dt_mesh *mesh = views[i].spec ? views[i].spec->mesh : NULL;
        for (int position = 0; mesh && mesh != *latest && position < mesh->size; position++) {
            marks[mesh->ranks[position]] = 1;
        }
        *latest = mesh ? mesh : *latest;
    }
}

/* Gives true if one of the meshes is the whole job, whose ranks know that there is nobody to find.
 * A result counts too, since from_local agrees on its shape without any instruction. */
static bool mark_neighbours(const dt_program *program, char *marks) {
    const dt_mesh *latest = NULL;
    for (int64_t i = 0; i < program->traced.count; i++) {
        if (dt_concerns(&program->traced.items[i], dt_world.rank)) {
            mark_ranks(program->traced.items[i].views, DT_WORK_TENSORS, &latest, marks);
        }
        if (latest && latest->size == dt_world.size) {
            return true;
        }
    }
    for (int64_t i = 0; i < program->results.count; i++) {
        const dt_view *view = &program->results.items[i].view;
        if (view->spec->mesh && view->spec->mesh->home >= 0) {
            mark_ranks(view, 1, &latest, marks);
        }
        if (latest && latest->size == dt_world.size) {
            return true;
        }
    }
    return false;
}

static dt_status mesh_of(const char *marks, const dt_mesh **mesh) {
    int32_t *ranks = malloc((size_t)dt_world.size * sizeof *ranks);
    if (!ranks) {
        return dt_no_memory();
    }
    int32_t size = 0;
    for (int32_t rank = 0; rank < dt_world.size; rank++) {
        if (marks[rank]) {
            ranks[size++] = rank;
        }
    }
    *mesh = NULL;
    dt_status status =
        size > 1 ? dt_mesh_intern(dt_world, 1, &size, ranks, size, NULL, DT_DEVICE_CPU, mesh)
                 : DT_OK;
    free(ranks);
    return status;
}

/* A breadth-first search, in which a rank swaps lists of neighbours with each rank that it finds.
 * Two ranks find each other in the same round, and pairs meet in ascending order, so none waits for
 * ever. `rounds` gets, for each rank found, one more than its distance. */
static dt_status search(const char *neighbours, int *rounds, char *pair) {
    size_t size = (size_t)dt_world.size;
    for (size_t rank = 0; rank < size; rank++) {
        rounds[rank] = (int)rank == dt_world.rank ? 1 : 2 * neighbours[rank];
    }
    bool found = true;
    for (int round = 2; found; round++) {
        found = false;
        for (int32_t peer = 0; peer < dt_world.size; peer++) {
            if (rounds[peer] != round) {
                continue;
            }
            const dt_mesh *two;
            int32_t ranks[] = {(int32_t)dt_min(peer, dt_world.rank),
                               (int32_t)dt_max(peer, dt_world.rank)};
            DT_TRY(
                dt_mesh_intern(dt_world, 1, (int32_t[]){2}, ranks, 2, NULL, DT_DEVICE_CPU, &two));
            DT_TRY(dt_comm_all_gather(two, "the end of a dt.capture", neighbours, size, pair));
            const char *theirs = pair + (peer > dt_world.rank ? size : 0);
            for (size_t rank = 0; rank < size; rank++) {
                rounds[rank] = rounds[rank] || !theirs[rank] ? rounds[rank] : round + 1;
            }
            found = true;
        }
    }
    return DT_OK;
}

dt_status dt_find_process_group(dt_program *program) {
    size_t size = (size_t)dt_world.size;
    char *marks = calloc(3, size);
    int *rounds = calloc(size, sizeof *rounds);
    dt_status status = marks && rounds ? DT_OK : dt_no_memory();
    if (status == DT_OK && !mark_neighbours(program, marks)) {
        status = search(marks, rounds, marks + size);
        for (size_t rank = 0; rank < size; rank++) {
            marks[rank] = (char)(rounds[rank] != 0);
        }
    }
    status = status == DT_OK ? mesh_of(marks, &program->group) : status;
    free(marks);
    free(rounds);
    return status;
}

/* Two ranks hash the transfers that they share. The lower adds that to a total and the higher takes
 * it away, so the totals of the process group cancel if every pair agrees. */
static uint64_t balance(const dt_program *program) {
    uint64_t total = 0;
    for (int position = 0; position < program->group->size; position++) {
        int32_t peer = program->group->ranks[position];
        uint64_t digest = dt_mix((uint64_t)dt_min(peer, dt_world.rank) + 1,
                                 (uint64_t)dt_max(peer, dt_world.rank));
        for (int64_t i = 0; i < program->folded.count; i++) {
            const dt_instruction *next = &program->folded.items[i];
            if (next->work.kind == DT_WORK_TRANSFER && next->views[0].spec->mesh &&
                dt_concerns(next, peer) && dt_concerns(next, dt_world.rank)) {
                const dt_view *from = &next->views[1];
                const dt_mesh *source = from->spec->mesh;
                bool named = source->home >= 0 && source->positions[peer] >= 0;
                digest = dt_mix(dt_mix(digest, named ? from->identity : 0),
                                dt_mix(dt_facts(from->spec)->entry.hash,
                                       dt_facts(next->views[0].spec)->entry.hash));
            }
        }
        total += peer == dt_world.rank ? 0 : peer > dt_world.rank ? digest : 0 - digest;
    }
    return total;
}

dt_status dt_process_group_agrees(dt_program *program, bool *agrees) {
    static uint64_t programs_made;
    const dt_mesh *group = program->group;
    *agrees = true;
    if (!group) {
        return DT_OK;
    }
    uint64_t mine[] = {balance(program), ++programs_made, (uint64_t)program->updates.count};
    uint64_t *all = calloc((size_t)group->size, sizeof mine);
    if (!all) {
        return dt_no_memory();
    }
    dt_status status = dt_comm_all_gather(group, "the end of a dt.capture", mine, sizeof mine, all);
    uint64_t total = 0;
    for (size_t position = 0; position < (size_t)group->size; position++) {
        const uint64_t *theirs = all + position * DT_COUNT(mine);
        total += theirs[0];
        program->name = dt_mix(program->name + 1, theirs[1]);
        program->optimizes |= theirs[2] > 0;
    }
    free(all);
    *agrees = total == 0;
    return status;
}
