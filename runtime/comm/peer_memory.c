/* Mapping the other ranks' files. They are opened through /proc, which needs no right to trace. */
#include "comm/peer_memory.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "base/numbers.h"
#include "device/cpu/sharing.h"

/* In another namespace the path may name another file, which the numbers tell. */
typedef struct file_name {
    char path[48];
    uint64_t device;
    uint64_t inode;
} file_name;

static char **views; /* by world rank */
static size_t file_size;

/* As large as the host's memory, unless that would take over a quarter of the address space. */
static size_t choose_file_size(int ranks) {
    struct sysinfo machine = {0};
    (void)sysinfo(&machine);
    int64_t bytes = dt_min((int64_t)(machine.totalram * machine.mem_unit), (1LL << 45) / ranks);
    return (size_t)(bytes / DT_HUGE_PAGE + 1) * DT_HUGE_PAGE;
}

/* The path stays empty if there is no file. Views take no memory, but would use up a limit on the
 * address space. */
static file_name make_file(void) {
    file_name name = {0};
    struct rlimit space;
    struct stat facts;
    bool unlimited = getrlimit(RLIMIT_AS, &space) == 0 && space.rlim_cur == RLIM_INFINITY;
    int file = unlimited ? dt_sharing_start(file_size) : -1;
    if (file >= 0 && fstat(file, &facts) == 0) {
        snprintf(name.path, sizeof name.path, "/proc/%d/fd/%d", (int)getpid(), file);
        name.device = facts.st_dev;
        name.inode = facts.st_ino;
    }
    return name;
}

static char *map_file(const file_name *name) {
    struct stat facts;
    bool found = stat(name->path, &facts) == 0 && facts.st_dev == name->device &&
                 facts.st_ino == name->inode && (size_t)facts.st_size == file_size;
    int file = found ? open(name->path, O_RDONLY | O_CLOEXEC) : -1;
    if (file < 0) {
        return NULL;
    }
    char *view = mmap(NULL, file_size, PROT_READ, MAP_SHARED, file, 0);
    close(file);
    if (view == MAP_FAILED) {
        return NULL;
    }
    (void)madvise(view, file_size, MADV_DONTDUMP); /* a core dump would fill its holes */
    return view;
}

static dt_status map_files(MPI_Comm host, int size, const int32_t *ranks, file_name *names) {
    file_size = choose_file_size(size);
    file_name mine = make_file();
    DT_TRY(dt_mpi(MPI_Allgather(&mine, sizeof mine, MPI_BYTE, names, sizeof mine, MPI_BYTE, host)));
    int mapped = mine.path[0] != '\0';
    for (int i = 0; mapped && i < size; i++) {
        if (ranks[i] != dt_world.rank) {
            views[ranks[i]] = map_file(&names[i]);
            mapped = views[ranks[i]] != NULL;
        }
    }
    DT_TRY(dt_mpi(MPI_Allreduce(MPI_IN_PLACE, &mapped, 1, MPI_INT, MPI_LAND, host)));
    if (!mapped) {
        dt_peer_memory_close();
    }
    return DT_OK;
}

dt_status dt_peer_memory_open(MPI_Comm host, int size, const int32_t *ranks) {
    views = calloc((size_t)dt_world.size, sizeof *views);
    file_name *names = malloc((size_t)size * sizeof *names);
    dt_status status = views && names ? map_files(host, size, ranks, names) : dt_no_memory();
    free(names);
    return status;
}

void dt_peer_memory_close(void) {
    for (int rank = 0; views && rank < dt_world.size; rank++) {
        if (views[rank]) {
            munmap(views[rank], file_size);
        }
    }
    free(views);
    views = NULL;
}

const char *dt_peer_memory(int rank) {
    return views ? views[rank] : NULL;
}
