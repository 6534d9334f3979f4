/* Joining and leaving the MPI job. A process that no launcher started never calls MPI. */
#include <dlfcn.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"
#include "base/settings.h"
#include "comm/comm.h"
#include "comm/communicators.h"
#include "comm/hosts.h"
#include "comm/link.h"
#include "comm/postmortem.h"
#include "comm/progress.h"
#include "comm/watchdog/watchdog.h"

static bool owns_mpi;
static void (*before_mpi_ends)(void);

static bool was_launched(void) {
    return getenv("OMPI_COMM_WORLD_SIZE") || getenv("PMIX_RANK") || getenv("PMI_SIZE");
}

/* Open MPI speaks only PMIx. Under another launcher it makes each process a job of one rank, and
 * all of those would do the same work and write the same files. The innermost launcher counts. */
static dt_status check_all_have_joined(int joined) {
    static const char *const sizes[] = {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"};
    for (int i = 0; i < DT_COUNT(sizes); i++) {
        const char *started = getenv(sizes[i]);
        if (started && strtol(started, NULL, 10) > joined) {
            return dt_invalid(
                "%s says that %s processes were started, but only %d joined this job, so they "
                "would work apart. Start them with srun --mpi=pmix, or with the mpirun of the Open "
                "MPI that dtlua was built with",
                sizes[i], started, joined);
        }
        if (started) {
            break;
        }
    }
    return DT_OK;
}

static cpu_set_t allowed_cores(void) {
    cpu_set_t set;
    if (sched_getaffinity(0, sizeof set, &set) != 0) {
        CPU_ZERO(&set);
        CPU_SET(0, &set);
    }
    return set;
}

/* PMIx talks to mpirun over TCP with Nagle's algorithm on, so its last requests in MPI_Finalize
 * wait 40 ms for a delayed acknowledgement. It does not tell its socket, but MPI has just opened
 * it. */
static void hasten_pmix(void) {
    enum {
        MOST_DESCRIPTORS = 256
    };
    const char *server = getenv("PMIX_SERVER_URI2");
    const char *port = server ? strrchr(server, ':') : NULL;
    for (int descriptor = 0; port && descriptor < MOST_DESCRIPTORS; descriptor++) {
        struct sockaddr_in peer = {0};
        socklen_t length = sizeof peer;
        if (getpeername(descriptor, (struct sockaddr *)&peer, &length) == 0 &&
            peer.sin_family == AF_INET && ntohl(peer.sin_addr.s_addr) == INADDR_LOOPBACK &&
            ntohs(peer.sin_port) == strtol(port + 1, NULL, 10)) {
            (void)setsockopt(descriptor, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
            return;
        }
    }
}

static dt_status start_mpi(void) {
    /* Open MPI's plugins may need libmpi's symbols, which a library loaded by the FFI hides. */
    Dl_info library;
    if (dladdr((void *)MPI_Init_thread, &library)) {
        (void)dlopen(library.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL);
    }
    /* By default Open MPI sets up a peer at its first message. If the watchdog's thread takes that
     * peer's connection meanwhile, it finds no address for it, warns, and drops the connection. */
    (void)setenv("OMPI_MCA_mpi_add_procs_cutoff", "1048576", 0);
    int provided;
    DT_TRY(dt_mpi(MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &provided)));
    owns_mpi = true;
    hasten_pmix();
    int size;
    DT_TRY(dt_mpi(MPI_Comm_size(MPI_COMM_WORLD, &size)));
    return check_all_have_joined(size);
}

static int notice_finalize(MPI_Comm self, int key, void *value, void *state) {
    (void)self, (void)key, (void)value, (void)state;
    before_mpi_ends();
    return MPI_SUCCESS;
}

/* MPI_Finalize deletes the attributes of MPI_COMM_SELF first, while MPI still works. */
static dt_status await_finalize(void (*leave)(void)) {
    int key;
    before_mpi_ends = leave;
    DT_TRY(dt_mpi(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, notice_finalize, &key, NULL)));
    return dt_mpi(MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL));
}

/* The host's cores and GPUs also serve the program's ranks that are not in the job. */
static void count_neighbours(int *count, int *position) {
    const char *size = getenv("OMPI_COMM_WORLD_LOCAL_SIZE");
    const char *rank = getenv("OMPI_COMM_WORLD_LOCAL_RANK");
    if (!owns_mpi && size && rank && strtol(size, NULL, 10) > *count) {
        *count = (int)strtol(size, NULL, 10);
        *position = (int)strtol(rank, NULL, 10);
    }
}

static dt_status open_links(MPI_Comm world, MPI_Comm host) {
    int host_ranks;
    DT_TRY(dt_mpi(MPI_Comm_size(host, &host_ranks)));
    DT_TRY(dt_mpi(MPI_Comm_rank(host, &dt_setup.host_position)));
    int neighbours = host_ranks;
    count_neighbours(&neighbours, &dt_setup.host_position);
    cpu_set_t mine = allowed_cores();
    cpu_set_t all;
    DT_TRY(dt_mpi(MPI_Allreduce(&mine, &all, sizeof all, MPI_BYTE, MPI_BOR, host)));
    dt_setup.cores = (int)dt_max(dt_min(CPU_COUNT(&all) / neighbours, CPU_COUNT(&mine)), 1);

    bool share = dt_config.shared_memory && host_ranks > 1;
    int fits = share ? (int)dt_window_fit(host_ranks, dt_config.chunk_bytes) : 0;
    DT_TRY(dt_mpi(MPI_Allreduce(MPI_IN_PLACE, &fits, 1, MPI_INT, MPI_MIN, host)));
    int capacity = fits ? fits : (int)dt_config.chunk_bytes;
    DT_TRY(dt_mpi(MPI_Allreduce(MPI_IN_PLACE, &capacity, 1, MPI_INT, MPI_MIN, world)));
    dt_setup.frame_capacity = (size_t)capacity;

    DT_TRY(dt_messages_open(world));
    if (fits) {
        DT_TRY(dt_window_open(host));
    }
    dt_setup.oversubscribed = neighbours > CPU_COUNT(&all);
    return dt_exchanges_open();
}

/* Pretended hosts take the ranks in order, as evenly as they can. */
static dt_status find_hosts(MPI_Comm world, MPI_Comm host) {
    int32_t label = dt_world.rank;
    DT_TRY(dt_mpi(MPI_Bcast(&label, 1, MPI_INT32_T, 0, host)));
    if (dt_config.pretend_hosts) {
        label = (int32_t)((int64_t)dt_world.rank * dt_config.pretend_hosts / dt_world.size);
    }
    int32_t *labels = malloc((size_t)dt_world.size * sizeof *labels);
    if (!labels) {
        return dt_no_memory();
    }
    dt_status status = dt_mpi(MPI_Allgather(&label, 1, MPI_INT32_T, labels, 1, MPI_INT32_T, world));
    status = status == DT_OK ? dt_hosts_set(labels) : status;
    free(labels);
    return status == DT_OK ? dt_leaders_open(world) : status;
}

static dt_status is_running(int *running) {
    int ended;
    DT_TRY(dt_mpi(MPI_Initialized(running)));
    DT_TRY(dt_mpi(MPI_Finalized(&ended)));
    return ended ? dt_invalid("the program has finalized MPI already") : DT_OK;
}

dt_status dt_comm_check(int32_t communicator) {
    int running;
    DT_TRY(is_running(&running));
    if (!running) {
        return dt_invalid("MPI is not running; call MPI_Init_thread first, and link the program "
                          "to the MPI that dtlua was built with");
    }
    MPI_Comm given = MPI_Comm_f2c(communicator);
    if (!given || given == MPI_COMM_NULL) {
        return dt_invalid("%d names no communicator; pass MPI_Comm_c2f of one that this rank is in",
                          communicator);
    }
    int joins_two_groups;
    DT_TRY(dt_mpi(MPI_Comm_test_inter(given, &joins_two_groups)));
    return joins_two_groups ? dt_invalid("a job cannot be an intercommunicator; merge it first")
                            : DT_OK;
}

dt_status dt_comm_start(const int32_t *communicator, void (*leave)(void)) {
    int running;
    DT_TRY(is_running(&running));
    if (!running && !was_launched()) {
        DT_TRY(check_all_have_joined(1));
        cpu_set_t mine = allowed_cores();
        dt_setup.cores = CPU_COUNT(&mine);
        dt_setup.frame_capacity = dt_config.chunk_bytes;
        return dt_exchanges_open();
    }
    DT_TRY(running ? await_finalize(leave) : start_mpi());
    MPI_Comm world;
    DT_TRY(dt_world_open(communicator ? MPI_Comm_f2c(*communicator) : MPI_COMM_WORLD, &world));
    MPI_Comm host;
    DT_TRY(dt_mpi(MPI_Comm_split_type(world, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host)));
    dt_status status = open_links(world, host);
    status = status == DT_OK ? find_hosts(world, host) : status;
    MPI_Comm_free(&host);
    return status == DT_OK ? dt_watchdog_start() : status;
}

dt_status dt_comm_stop(void) {
    if (!dt_world_is_open()) {
        return DT_OK;
    }
    /* MPI_Finalize cannot be cancelled, so ranks first agree that all of them are done. One that
     * still waits for this rank gets this signature in place of the one that it expects. */
    DT_TRY(dt_comm_all_gather(NULL, "the end of the program", NULL, 0, NULL));
    dt_communicators_close();
    dt_watchdog_stop();
    dt_exchanges_close();
    dt_leaders_close();
    dt_messages_close();
    dt_window_close();
    DT_TRY(dt_world_close());
    return owns_mpi ? dt_mpi(MPI_Finalize()) : DT_OK;
}

void dt_comm_abort(int status) {
    dt_postmortem_run();
    if (dt_world_is_open()) {
        MPI_Abort(MPI_COMM_WORLD, status);
    }
}
