/* Blocks that the other ranks of a host can read where they lie.
 *
 * A rank has one sparse file in memory, which those ranks map. A block is shared by copying it into
 * that file and mapping the copy in its place, so its address stays. That costs about what four
 * transfers save, so only a block that has been sent that often moves. It never moves back.
 * A child of fork gets private copies of the blocks that have moved. */
#ifndef DT_DEVICE_CPU_SHARING_H
#define DT_DEVICE_CPU_SHARING_H

#include <stddef.h>
#include <stdint.h>

enum {
    DT_HUGE_PAGE = 2 << 20,
    DT_NOT_SHARED = -1
};

/* Makes the file, whose size is a multiple of a huge page. Gives its descriptor, or -1. */
int dt_sharing_start(size_t bytes);

/* For the allocator: a block has been mapped, or is about to be unmapped. A rank that still reads
 * one that is gone finds zeros. */
void dt_sharing_add(char *block, size_t size);
void dt_sharing_remove(const char *block);

/* Notes that a transfer is about to send `bytes` from the block that holds an address. Gives the
 * address's offset in the file, or DT_NOT_SHARED. Any address will do, here and below.
 *
 * Only what one `user` has sent counts, and a user's first transfer gets no offset. */
int64_t dt_sharing_offer(const char *address, size_t bytes, uint64_t user);

/* Keeps a block from being moved, since other code may use it at any time. */
void dt_sharing_pin(const char *address);

#endif
