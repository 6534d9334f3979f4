/* dtlua-job runs a command on several ranks. It is started by bin/dtlua, not by hand:
 *
 *     dtlua-job RANKS mpirun [options] -- command [arguments]
 *
 * mpirun starts it again, once per rank, as `dtlua-job --keep FOLDER`. For several hosts it is:
 *
 *     dtlua-job --relay mpirun [options] command */
#include "protocol.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* If the caller closed a standard stream, the next socket would take its number. */
static void open_standard_streams(void) {
    for (int stream = 0; stream < DT_STANDARD_STREAMS; stream++) {
        if (fcntl(stream, F_GETFD) < 0) {
            open("/dev/null", O_RDWR);
        }
    }
}

int main(int argc, char **argv) {
    open_standard_streams();
    if (argc == 3 && strcmp(argv[1], DT_KEEPER_FLAG) == 0) {
        return dt_keep(argv[2]);
    }
    if (argc > 2 && strcmp(argv[1], DT_RELAY_FLAG) == 0) {
        return dt_relay(argv + 2);
    }
    int ranks = argc > 1 ? (int)strtol(argv[1], NULL, 10) : 0;
    for (int i = 3; ranks > 0 && i + 1 < argc; i++) {
        if (strcmp(argv[i], "--") == 0) {
            argv[i] = NULL;
            return dt_supervise(ranks, argv + 2, argv + i + 1);
        }
    }
    fputs("dtlua-job is a part of dtlua: run bin/dtlua instead\n", stderr);
    return 2;
}
