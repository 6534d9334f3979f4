/* Moving blocks into the file that a host's other ranks map. */
#include "device/cpu/sharing.h"

#include <fcntl.h>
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
    uint64_t user;
    size_t sent; /* by that user */
    enum {
        PRIVATE,
        PINNED,
        SHARED,
        FAILED /* any part of it may be in the file */
    } state;
} mapped_block;

static int file = -1;
static size_t file_size;
static void *blocks; /* a tree, by place in the file */
static int moved_count;

/* Going past a limit on the size of files would raise SIGXFSZ. */
static bool may_write_file(void) {
    struct rlimit limit;
    return getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur >= file_size;
}

int dt_sharing_start(size_t bytes) {
    file_size = bytes;
    file = may_write_file() ? memfd_create("dtlua", MFD_CLOEXEC) : -1;
    if (file >= 0 && ftruncate(file, (off_t)bytes) != 0) {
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
    mapped_block **placed =
        entry->offset + size <= file_size ? tsearch(entry, &blocks, compare_places) : NULL;
    if (!placed || *placed != entry) {
        free(entry);
    }
}

void dt_sharing_remove(const char *block) {
    mapped_block *entry = find(block);
    if (!entry) {
        return;
    }
    if (entry->state == SHARED || entry->state == FAILED) {
        (void)fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)entry->offset,
                        (off_t)entry->size);
        moved_count--;
    }
    tdelete(entry, &blocks, compare_places);
    free(entry);
}

/* Goes a huge page at a time, so that little is held twice. Shared memory has huge pages only if
 * it asks by MADV_COLLAPSE. Without them kernels would be slower, so the move then stops. A forked
 * child does not get the block, since its writes would reach this process. */
static bool move_to_file(const mapped_block *entry) {
    for (size_t done = 0; done < entry->size; done += DT_HUGE_PAGE) {
        char *start = entry->start + done;
        off_t offset = (off_t)(entry->offset + done);
        size_t bytes = entry->size - done < DT_HUGE_PAGE ? entry->size - done : DT_HUGE_PAGE;
        /* ASan would object to pwrite, for reading past the bytes that a tensor asked for. */
        if (syscall(SYS_pwrite64, file, start, bytes, offset) != (ssize_t)bytes ||
            mmap(start, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, offset) ==
                MAP_FAILED ||
            madvise(start, bytes, MADV_DONTFORK) != 0 ||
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
        entry->state = may_write_file() && move_to_file(entry) ? SHARED : FAILED;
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
