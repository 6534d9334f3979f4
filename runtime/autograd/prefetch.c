/* Listing the units that a backward needs, and holding two at a time. */
#include "autograd/prefetch.h"

/* Turns that need one unit, and no other in between. */
typedef struct use {
    dt_unit *unit;
    dt_tensor *alias; /* keeps the unit alive */
    int64_t last_turn;
} use;

/* The uses [released, held) hold their units. */
typedef struct dt_unit_queue {
    const dt_mesh *mesh;
    DT_LIST(use) uses;
    int64_t released;
    int64_t held;
} queue;

/* Those that have a queue, innermost first. */
static dt_prefetcher *running;

static dt_status find_queue(dt_prefetcher *prefetcher, const dt_mesh *mesh, queue **result) {
    int64_t i = 0;
    while (i < prefetcher->queues.count && prefetcher->queues.items[i].mesh != mesh) {
        i++;
    }
    if (i == prefetcher->queues.count) {
        DT_TRY(DT_LIST_ADD(&prefetcher->queues, (queue){.mesh = mesh}));
        if (i == 0) {
            prefetcher->outer = running;
            running = prefetcher;
        }
    }
    *result = &prefetcher->queues.items[i];
    return DT_OK;
}

dt_status dt_prefetcher_add(dt_prefetcher *prefetcher, const dt_node *node, int64_t turn) {
    for (int i = 0; i < node->saved_count; i++) {
        dt_tensor *saved = node->saved[i].tensor;
        dt_unit *unit = saved && saved->spec->mesh ? dt_unit_of(saved) : NULL;
        if (!unit) {
            continue;
        }
        queue *q;
        DT_TRY(find_queue(prefetcher, unit->copies[0]->spec->mesh, &q));
        if (q->uses.count == 0 || q->uses.items[q->uses.count - 1].unit != unit) {
            use next = {.unit = unit};
            DT_TRY(DT_LIST_RESERVE(&q->uses, 1));
            DT_TRY(dt_tensor_alias(unit->copies[0], unit->copies[0]->spec, &next.alias));
            q->uses.items[q->uses.count++] = next;
        }
        q->uses.items[q->uses.count - 1].last_turn = turn;
    }
    return DT_OK;
}

/* A unit that is needed again is held first, so that it is not gathered twice. Any other is held
 * last, so that it can take the memory of the one before. */
static dt_status advance(const dt_prefetcher *prefetcher, queue *q, int64_t turn) {
    const use *uses = q->uses.items;
    for (;;) {
        bool is_over = q->released < q->held && uses[q->released].last_turn < turn;
        bool is_due = q->held < dt_min(q->released + 2 + is_over, q->uses.count);
        if (is_due && (!is_over || uses[q->held].unit->holds > 0)) {
            DT_TRY(dt_unit_hold(uses[q->held].unit));
            q->held++;
        } else if (is_over) {
            dt_unit *unit = uses[q->released++].unit;
            unit->kept &= !prefetcher->ends_keeping || unit->holds > 1;
            dt_unit_release(unit);
        } else {
            return DT_OK;
        }
    }
}

dt_status dt_prefetcher_advance(dt_prefetcher *prefetcher, int64_t turn) {
    for (int64_t i = 0; i < prefetcher->queues.count; i++) {
        DT_TRY(advance(prefetcher, &prefetcher->queues.items[i], turn));
    }
    return DT_OK;
}

void dt_prefetcher_destroy(dt_prefetcher *prefetcher) {
    for (dt_prefetcher **link = &running; *link; link = &(*link)->outer) {
        if (*link == prefetcher) {
            *link = prefetcher->outer;
            break;
        }
    }
    for (int64_t i = 0; i < prefetcher->queues.count; i++) {
        const queue *q = &prefetcher->queues.items[i];
        for (int64_t j = q->released; j < q->held; j++) {
            dt_unit_release(q->uses.items[j].unit);
        }
        for (int64_t j = 0; j < q->uses.count; j++) {
            dt_tensor_release(q->uses.items[j].alias);
        }
        free(q->uses.items);
    }
    free(prefetcher->queues.items);
}

dt_unit *dt_find_prefetched(const dt_unit_member *members, int count) {
    for (const dt_prefetcher *prefetcher = running; prefetcher; prefetcher = prefetcher->outer) {
        for (int64_t i = 0; i < prefetcher->queues.count; i++) {
            const queue *q = &prefetcher->queues.items[i];
            for (int64_t j = q->released; j < q->held; j++) {
                if (dt_unit_has_members(q->uses.items[j].unit, members, count)) {
                    return q->uses.items[j].unit;
                }
            }
        }
    }
    return NULL;
}
