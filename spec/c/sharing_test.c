/* A block that is sent often moves into the shared file, and keeps its address and its values. */
#include "device/cpu/sharing.h"

#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)
#define FILE_BYTES (16 * MIB)
#define CHECK(condition) \
    (void)((condition) || (printf("line %d: %s\n", __LINE__, #condition), ++failures))

static int failures;
static int file;

static char *add_block(char *block, size_t size) {
    for (size_t i = 0; i < size; i++) {
        block[i] = (char)(i % 251);
    }
    dt_sharing_add(block, size);
    return block;
}

static bool is_intact(const char *block, size_t size) {
    size_t i = 0;
    while (i < size && block[i] == (char)(i % 251)) {
        i++;
    }
    return i == size;
}

static int64_t offer_often(const char *address, size_t bytes) {
    for (int send = 0; send < 4; send++) {
        CHECK(dt_sharing_offer(address, bytes, 1) == DT_NOT_SHARED);
    }
    return dt_sharing_offer(address, bytes, 1);
}

static char in_file(int64_t offset) {
    char byte = -1;
    CHECK(pread(file, &byte, 1, offset) == 1);
    return byte;
}

static bool file_is_empty(void) {
    struct stat facts;
    return fstat(file, &facts) == 0 && facts.st_blocks == 0;
}

static void remove_block(char *block, size_t size) {
    dt_sharing_remove(block);
    munmap(block, size);
}

/* The child reads a block after its parent has written it, then writes it and frees it. */
static void check_fork(char *block, size_t size) {
    int written[2];
    CHECK(pipe(written) == 0);
    pid_t child = fork();
    char byte = 0;
    if (child == 0) {
        bool kept = read(written[0], &byte, 1) == 1 && is_intact(block, size);
        memset(block, 9, size);
        remove_block(block, size);
        _exit(!kept);
    }
    block[0] = 1;
    int status = -1;
    CHECK(write(written[1], &byte, 1) == 1 && waitpid(child, &status, 0) == child && status == 0);
    CHECK(block[0] == 1);
    block[0] = 0;
    CHECK(is_intact(block, size));
    close(written[0]);
    close(written[1]);
}

int main(void) {
    file = dt_sharing_start(FILE_BYTES);
    char *space =
        mmap(NULL, 3 * FILE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (file < 0 || space == MAP_FAILED) {
        perror("no memory to test with");
        return 1;
    }
    space += -(uintptr_t)space % FILE_BYTES;

    char *block = add_block(space + MIB, MIB);
    int64_t offset = offer_often(block + 100, MIB);
    CHECK(offset >= 0 && in_file(offset) == 100 && is_intact(block, MIB));
    check_fork(block, MIB);
    block[100] = 7;
    CHECK(in_file(offset) == 7);

    CHECK(dt_sharing_offer(block + 100, MIB, 2) == DT_NOT_SHARED); /* a new user's first */
    CHECK(dt_sharing_offer(block + 100, MIB, 2) == offset);

    char *colliding = add_block(block + FILE_BYTES, MIB);
    CHECK(offer_often(colliding, MIB) == DT_NOT_SHARED);
    remove_block(colliding, MIB);
    CHECK(in_file(offset) == 7);

    char *pinned = add_block(space + 2 * MIB, MIB);
    dt_sharing_pin(pinned + 5);
    CHECK(offer_often(pinned, MIB) == DT_NOT_SHARED);
    CHECK(offer_often(space + 3 * MIB, MIB) == DT_NOT_SHARED); /* in no block */
    CHECK(offer_often(add_block(space + 15 * MIB, 2 * MIB), 2 * MIB) == DT_NOT_SHARED); /* wraps */

    char *large = add_block(space + 4 * MIB, 5 * MIB); /* shared only if it gets huge pages */
    int64_t last = offer_often(large + 5 * MIB - 1, 5 * MIB);
    CHECK(is_intact(large, 5 * MIB));
    CHECK(last == DT_NOT_SHARED || in_file(last) == large[5 * MIB - 1]);

    check_fork(large, 5 * MIB);

    CHECK(!file_is_empty());
    remove_block(large, 5 * MIB);
    remove_block(block, MIB);
    CHECK(file_is_empty());
    return failures > 0;
}
