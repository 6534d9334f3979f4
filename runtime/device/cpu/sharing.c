/* Moving blocks into the file that a host's other ranks map. */
#include "device/cpu/sharing.h"

#include <fcntl.h>
#include <pthread.h>
#include <search.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* Linux 6.1 */
#endif

enum {
    SENDS_TO_REPAY = 4,
    MOST_MOVED = 8192 /* blocks; each may take two of a process's 65,530 mappings */
};

/* A block's offset in the file is its address modulo the file's size. So huge pages line up, and
 * nothing need manage the file's space. If two blocks collide, the later one stays private. */
typedef struct mapped_block {
    char *start;
    size_t offset;
    size_t size;
    size_t moved; /* how many of its first bytes are mapped from the file */
    char *copy;   /* of those, during a fork */
    uint64_t user;
    size_t sent; /* by that user */
    enum {
        PRIVATE,
        PINNED,
        SHARED,
        FAILED /* its move stopped part of the way */
    } state;
} mapped_block;

static int file = -1;
static size_t file_size;
static void *blocks; /* a tree, by place in the file */
static int moved_count;

/* Held to change the tree or to move a block, since any thread of the process may fork. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* ---- Forks ----
 *
 * A child must keep the values that it was forked with, and must not change its parent's. So it
 * inherits no mapping of the file, but copies that its parent makes just before. */

/* For twalk, which shows an inner node three times. Gives NULL unless there is something to do. */
static mapped_block *moved_block(const void *node, VISIT visit) {
    mapped_block *entry = *(mapped_block *const *)node;
    return (visit == leaf || visit == postorder) && entry->moved > 0 ? entry : NULL;
}

static char *read_copy(const mapped_block *entry) {
    char *copy =
        mmap(NULL, entry->moved, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (copy == MAP_FAILED) {
        return NULL;
    }
    (void)madvise(copy, entry->moved, MADV_HUGEPAGE);
    for (size_t done = 0; done < entry->moved;) {
        ssize_t got = pread(file, copy + done, entry->moved - done, (off_t)(entry->offset + done));
        if (got <= 0) {
            munmap(copy, entry->moved);
            return NULL;
        }
        done += (size_t)got;
    }
    return copy;
}

static void make_copy(const void *node, VISIT visit, int depth) {
    (void)depth;
    mapped_block *entry = moved_block(node, visit);
    if (entry) {
        entry->copy = read_copy(entry);
    }
}

static void drop_copy(const void *node, VISIT visit, int depth) {
    (void)depth;
    const mapped_block *entry = moved_block(node, visit);
    if (entry && entry->copy) {
        munmap(entry->copy, entry->moved);
    }
}

/* If memory was short, the block's addresses are barred, so that nothing else is read there. */
static void take_copy(const void *node, VISIT visit, int depth) {
    (void)depth;
    const mapped_block *entry = moved_block(node, visit);
    if (entry &&
        (!entry->copy || mremap(entry->copy, entry->moved, entry->moved,
                                MREMAP_MAYMOVE | MREMAP_FIXED, entry->start) == MAP_FAILED)) {
        (void)mmap(entry->start, entry->moved, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED,
                   -1, 0);
    }
}

static void before_fork(void) {
    pthread_mutex_lock(&lock);
    twalk(blocks, make_copy);
}

static void resume_parent(void) {
    twalk(blocks, drop_copy);
    pthread_mutex_unlock(&lock);
}

static void start_child(void) {
    twalk(blocks, take_copy);
    tdestroy(blocks, free);
    blocks = NULL;
    if (file >= 0) {
        close(file);
        file = -1;
    }
    pthread_mutex_unlock(&lock);
}

/* ---- The file and its blocks ---- */

/* Going past a limit on the size of files would raise SIGXFSZ. */
static bool may_write_file(void) {
    struct rlimit limit;
    return getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur >= file_size;
}

int dt_sharing_start(size_t bytes) {
    file_size = bytes;
    file = may_write_file() ? memfd_create("dtlua", MFD_CLOEXEC) : -1;
    if (file >= 0 && (ftruncate(file, (off_t)bytes) != 0 ||
                      pthread_atfork(before_fork, resume_parent, start_child) != 0)) {
        close(file);
        file = -1;
    }
    return file;
}

static int compare_places(const void *first, const void *second) {
    const mapped_block *a = first;
    const mapped_block *b = second;
    return (a->offset >= b->offset + b->size) - (b->offset >= a->offset + a->size);
}

static mapped_block *find(const char *address) {
    mapped_block key = {.offset = blocks ? (uintptr_t)address % file_size : 0, .size = 1};
    mapped_block **found = tfind(&key, &blocks, compare_places);
    return found && (uintptr_t)address - (uintptr_t)(*found)->start < (*found)->size ? *found
                                                                                     : NULL;
}

void dt_sharing_add(char *block, size_t size) {
    mapped_block *entry = file >= 0 ? malloc(sizeof *entry) : NULL;
    if (!entry) {
        return;
    }
    size += -size % (size_t)getpagesize();
    *entry = (mapped_block){block, (uintptr_t)block % file_size, .size = size};
    pthread_mutex_lock(&lock);
    mapped_block **placed =
        entry->offset + size <= file_size ? tsearch(entry, &blocks, compare_places) : NULL;
    pthread_mutex_unlock(&lock);
    if (!placed || *placed != entry) {
        free(entry);
    }
}

void dt_sharing_remove(const char *block) {
    mapped_block *entry = find(block);
    if (!entry) {
        return;
    }
    pthread_mutex_lock(&lock);
    tdelete(entry, &blocks, compare_places);
    pthread_mutex_unlock(&lock);
    if (entry->state == SHARED || entry->state == FAILED) {
        (void)fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)entry->offset,
                        (off_t)entry->size);
        moved_count--;
    }
    free(entry);
}

/* Goes a huge page at a time, so that little is held twice. Shared memory has huge pages only if
 * it asks by MADV_COLLAPSE. Without them kernels would be slower, so the move then stops. */
static bool move_to_file(mapped_block *entry) {
    while (entry->moved < entry->size) {
        char *start = entry->start + entry->moved;
        off_t offset = (off_t)(entry->offset + entry->moved);
        size_t left = entry->size - entry->moved;
        size_t bytes = left < DT_HUGE_PAGE ? left : DT_HUGE_PAGE;
        /* ASan would object to pwrite, for reading past the bytes that a tensor asked for. */
        if (syscall(SYS_pwrite64, file, start, bytes, offset) != (ssize_t)bytes ||
            mmap(start, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, offset) ==
                MAP_FAILED) {
            return false;
        }
        entry->moved += bytes;
        if (madvise(start, bytes, MADV_DONTFORK) != 0 ||
            (bytes == DT_HUGE_PAGE && madvise(start, bytes, MADV_COLLAPSE) != 0)) {
            return false;
        }
    }
    return true;
}

int64_t dt_sharing_offer(const char *address, size_t bytes, uint64_t user) {
    mapped_block *entry = find(address);
    if (!entry) {
        return DT_NOT_SHARED;
    }
    if (entry->user != user) {
        entry->user = user;
        entry->sent = bytes;
        return DT_NOT_SHARED;
    }
    if (entry->state == PRIVATE && entry->sent >= SENDS_TO_REPAY * entry->size &&
        moved_count < MOST_MOVED) {
        pthread_mutex_lock(&lock);
        entry->state = may_write_file() && move_to_file(entry) ? SHARED : FAILED;
        pthread_mutex_unlock(&lock);
        moved_count++;
    }
    entry->sent += bytes;
    return entry->state == SHARED ? (int64_t)entry->offset + (address - entry->start)
                                  : DT_NOT_SHARED;
}

void dt_sharing_pin(const char *address) {
    mapped_block *entry = find(address);
    if (entry && entry->state == PRIVATE) {
        entry->state = PINNED;
    }
}
