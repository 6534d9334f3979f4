/* The choice of how frames are written follows their costs, and wastes few frames on trials. */
#include "comm/stores.h"

#include <stdio.h>

static int failures;

/* How many of `frames` frames are streamed, if every `hiccup`-th takes a hundred times as long. */
static int streamed(dt_stores *stores, int frames, double cached_cost, double streamed_cost,
                    int hiccup) {
    int count = 0;
    for (int frame = 1; frame <= frames; frame++) {
        bool streams = dt_stores_stream_next(stores);
        count += streams;
        dt_stores_note(stores,
                       (streams ? streamed_cost : cached_cost) * (frame % hiccup ? 1 : 100));
    }
    return count;
}

static void expect_between(const char *what, int count, int least, int most) {
    if (count < least || count > most) {
        printf("%s: %d frames were streamed, not %d to %d\n", what, count, least, most);
        failures++;
    }
}

int main(void) {
    const int never = 1 << 30;
    dt_stores stores = {0};
    expect_between("a shared cache", streamed(&stores, 1000, 1, 1.4, never), 1, 25);
    expect_between("after moving apart", streamed(&stores, 1000, 2.5, 1, never), 900, 999);
    expect_between("apart, with hiccups", streamed(&stores, 10000, 2.5, 1, 97), 9500, 9999);
    expect_between("after moving back", streamed(&stores, 1000, 1, 1.4, never), 1, 100);
    expect_between("together, with hiccups", streamed(&stores, 10000, 1, 1.4, 97), 1, 500);
    expect_between("a small gain", streamed(&stores, 1000, 1.1, 1, never), 1, 25);
    return failures > 0;
}
