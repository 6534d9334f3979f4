/* Choosing how a rank writes large frames to shared memory: through its cache, or past it.
 *
 * Between cores that share a cache the first is 1.4 times faster. Between others, as on two
 * chiplets or sockets, each line must be taken back from the reader first, and the second is twice
 * as fast. Ranks and virtual processors move, so now and then a frame tries the other way. */
#ifndef DT_COMM_STORES_H
#define DT_COMM_STORES_H

#include <stdbool.h>

/* All zeros is the start. */
typedef struct dt_stores {
    bool streaming; /* the usual way is past the cache */
    bool doubted;   /* the latest trial spoke for the other way */
    int patience;   /* the logarithm of the number of frames between trials */
    int written;    /* since the latest trial */
    double usual;   /* the cost of the latest of those */
} dt_stores;

static inline bool dt_stores_on_trial(const dt_stores *stores) {
    return stores->written == 1 << stores->patience;
}

static inline bool dt_stores_stream_next(const dt_stores *stores) {
    return stores->streaming != dt_stores_on_trial(stores);
}

/* Takes the time per byte that the frame cost. Streaming must win by a margin, since the reader
 * then has to go to memory; and two trials must agree, since any one may have been interrupted. */
static inline void dt_stores_note(dt_stores *stores, double cost) {
    const double margin = 1.25;
    const int most_patience = 6;
    if (!dt_stores_on_trial(stores)) {
        stores->usual = cost;
        stores->written++;
        return;
    }
    stores->written = 0;
    if (stores->streaming ? cost > margin * stores->usual : margin * cost > stores->usual) {
        stores->doubted = false;
        stores->patience += stores->patience < most_patience;
    } else {
        stores->streaming ^= stores->doubted;
        stores->doubted = !stores->doubted;
        stores->patience = 0;
    }
}

#endif
