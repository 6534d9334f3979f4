/* The caching allocator: a free list per size class, and huge pages for large blocks.
 *
 * A training step frees gigabytes that the next step takes again, and fresh pages would cost it a
 * tenth of its time. So the cache's limit grows by each block that was given back and then missed.
 * That does not raise the process's peak: with the blocks in use, the cache stays within
 * CACHE_LIMIT of the most that ever were in use. */
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "device/cpu/cpu.h"
#include "device/cpu/sharing.h"

#if defined(__has_feature)
#if __has_feature(address_sanitizer)
#define SANITIZED
#endif
#endif
#if defined(__SANITIZE_ADDRESS__) || defined(SANITIZED)
#include <sanitizer/asan_interface.h>
#define POISON ASAN_POISON_MEMORY_REGION
#define UNPOISON ASAN_UNPOISON_MEMORY_REGION
#else
#define POISON(block, bytes) ((void)0)
#define UNPOISON(block, bytes) ((void)0)
#endif

#define ALIGNMENT ((size_t)64)
#define SMALLEST_MAPPED ((size_t)32 << 10)
#define ALWAYS_MAPPED ((size_t)256 << 10)
#define HUGE_PAGE ((size_t)DT_HUGE_PAGE)
#define STOCK ((size_t)32 << 20)
#define UNCACHEABLE ((size_t)16 << 20)
#define COLD_BATCH ((size_t)24 << 20)
#define CACHE_LIMIT ((size_t)512 << 20)
#define LARGEST_BLOCK ((size_t)1 << 48)

enum {
    CLASS_COUNT = 8 * 48,
    MOST_MAPPED = 16384, /* blocks, for one under ALWAYS_MAPPED to join them */
    REMEMBERED = 8
};

typedef struct cached_block {
    struct cached_block *next;
    uint64_t release; /* its number */
} cached_block;

static struct {
    cached_block *first;
    uint64_t last_release;
    uint64_t given_back; /* and not yet missed */
} classes[CLASS_COUNT];

static size_t cached;
static size_t limit = CACHE_LIMIT;
static size_t held;        /* by the blocks in use and the cached ones */
static size_t most_in_use; /* at any time that a block came from the system */
static uint64_t releases;
static int64_t mapped_count;

/* When much is freed in a row, as by a collection, the processor's caches can have little of it. */
static size_t freed_in_a_row;
static uint64_t last_cold_release;
static const void *latest_cold; /* the latest block that was handed out, if it is one of those */

/* The latest uncacheable blocks, and then the stretch that was named. Forgetting one costs only
 * speed. */
static struct {
    uintptr_t start;
    size_t bytes;
} latest[REMEMBERED + 1];

static unsigned latest_count;

/* Sizes go up in steps of 64 bytes to 1 KiB, and then in eight steps per doubling. */
static inline int class_of(size_t bytes) {
    size_t units = (bytes - 1) / ALIGNMENT;
    if (units < 16) {
        return (int)units;
    }
    int shift = 60 - __builtin_clzll(units);
    return 8 * shift + (int)(units >> shift);
}

static inline size_t class_size(int index) {
    if (index < 16) {
        return (size_t)(index + 1) * ALIGNMENT;
    }
    return ((size_t)(index % 8 + 9) << (index / 8 - 1)) * ALIGNMENT;
}

/* The kernel may promise more than it has, and kill the process when the pages are touched. */
static bool fits_machine(size_t bytes) {
    struct sysinfo machine;
    return sysinfo(&machine) != 0 ||
           bytes / machine.mem_unit <= machine.totalram + machine.totalswap;
}

static char *map_huge_pages(size_t size) {
    char *mapping =
        mmap(NULL, size + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) {
        return NULL;
    }
    size_t before = -(uintptr_t)mapping % HUGE_PAGE;
    if (before > 0) {
        munmap(mapping, before);
    }
    munmap(mapping + before + size, HUGE_PAGE - before);
    madvise(mapping + before, size, MADV_HUGEPAGE);
    return mapping + before;
}

/* Middle-sized blocks share huge pages: they are cut one after another from a larger mapping, and
 * each is unmapped alone. */
static void *cut_from_stock(size_t size) {
    static char *stock;
    static size_t left;
    size += -size % (size_t)getpagesize();
    if (size > left) {
        if (left > 0) {
            munmap(stock, left);
        }
        stock = map_huge_pages(STOCK);
        left = stock ? STOCK : 0;
    }
    if (size > left) {
        return map_huge_pages(size);
    }
    left -= size;
    stock += size;
    return stock - size;
}

/* Unmapping a block splits its mapping, and a process may have only 65,530. So when there are many,
 * further small ones come from the heap. Those start off a page boundary, which tells them apart.
 */
static void *from_system(size_t size) {
    if (size < SMALLEST_MAPPED) {
        return aligned_alloc(ALIGNMENT, size);
    }
    if (size < ALWAYS_MAPPED && mapped_count >= MOST_MAPPED) {
        char *memory = aligned_alloc(2 * ALIGNMENT, size + 2 * ALIGNMENT);
        return memory ? memory + ALIGNMENT : NULL;
    }
    void *block = size < HUGE_PAGE ? cut_from_stock(size) : map_huge_pages(size);
    if (block) {
        mapped_count++;
        dt_sharing_add(block, size);
    }
    return block;
}

static void to_system(void *block, size_t size) {
    UNPOISON(block, size);
    held -= size;
    if (size < SMALLEST_MAPPED) {
        free(block);
    } else if ((uintptr_t)block % (2 * ALIGNMENT) != 0) {
        free((char *)block - ALIGNMENT);
    } else {
        mapped_count--;
        dt_sharing_remove(block);
        munmap(block, size);
        for (int i = 0; i < REMEMBERED; i++) {
            latest[i].bytes = latest[i].start == (uintptr_t)block ? 0 : latest[i].bytes;
        }
    }
}

static inline void *pop(int index) {
    cached_block *block = classes[index].first;
    classes[index].first = block->next;
    __builtin_prefetch(block->next); /* a collection leaves cold blocks */
    cached -= class_size(index);
    return block;
}

/* Gives back blocks, from the classes that have rested longest, until `kept` bytes remain. */
static void trim(size_t kept) {
    while (cached > kept) {
        int oldest = 0;
        for (int i = 1; i < CLASS_COUNT; i++) {
            if (classes[i].first && (!classes[oldest].first ||
                                     classes[i].last_release < classes[oldest].last_release)) {
                oldest = i;
            }
        }
        while (cached > kept && classes[oldest].first) {
            to_system(pop(oldest), class_size(oldest));
            classes[oldest].given_back++;
        }
    }
}

static void *take_from_system(int index) {
    size_t size = class_size(index);
    size_t in_use = held - cached + size;
    size_t most = in_use > most_in_use ? in_use : most_in_use;
    trim(most - in_use + CACHE_LIMIT);
    void *fresh = from_system(size);
    if (!fresh) {
        trim(0);
        fresh = from_system(size);
    }
    if (fresh && classes[index].given_back > 0) {
        classes[index].given_back--;
        limit += size;
    }
    if (fresh) {
        held += size;
        most_in_use = most;
    }
    return fresh;
}

static __attribute__((noinline)) dt_status allocate_new(size_t bytes, void **block) {
    bool is_possible = bytes <= LARGEST_BLOCK && (bytes < HUGE_PAGE || fits_machine(bytes));
    void *fresh = is_possible ? take_from_system(class_of(bytes)) : NULL;
    if (!fresh) {
        trim(0);
        return dt_fail(DT_ERROR_MEMORY, "out of memory: cannot allocate %zu bytes", bytes);
    }
    POISON((char *)fresh + bytes, class_size(class_of(bytes)) - bytes);
    *block = fresh;
    return DT_OK;
}

dt_status dt_cpu_allocate(size_t bytes, void **block) {
    freed_in_a_row = 0;
    latest_cold = NULL;
    if (bytes > CACHE_LIMIT || !classes[class_of(bytes)].first) {
        DT_TRY(allocate_new(bytes, block));
    } else {
        cached_block *reused = *block = pop(class_of(bytes));
        latest_cold = reused->release <= last_cold_release ? reused : NULL;
        POISON(*block, sizeof(cached_block));
        UNPOISON(*block, bytes);
    }
    if (bytes >= UNCACHEABLE) {
        unsigned slot = latest_count++ % REMEMBERED;
        latest[slot].start = (uintptr_t)*block;
        latest[slot].bytes = bytes;
    }
    return DT_OK;
}

bool dt_cpu_take_cold(const void *block) {
    bool cold = block && block == latest_cold;
    latest_cold = cold ? NULL : latest_cold;
    return cold;
}

void dt_cpu_write_past_caches(const void *start, size_t bytes) {
    latest[REMEMBERED].start = (uintptr_t)start;
    latest[REMEMBERED].bytes = bytes;
}

bool dt_cpu_is_uncacheable(const void *address) {
    for (int i = 0; i < DT_COUNT(latest); i++) {
        if ((uintptr_t)address - latest[i].start < latest[i].bytes) {
            return true;
        }
    }
    return false;
}

void dt_cpu_release(void *block, size_t bytes) {
    int index = class_of(bytes);
    size_t size = class_size(index);
    if (size > CACHE_LIMIT) {
        to_system(block, size);
        return;
    }
    if (cached + size > limit) {
        trim(limit - size);
    }
    /* The link stays readable, or the leak checker would not follow it. */
    POISON(block, size);
    UNPOISON(block, sizeof(cached_block));
    *(cached_block *)block = (cached_block){classes[index].first, ++releases};
    classes[index].first = block;
    classes[index].last_release = releases;
    cached += size;
    freed_in_a_row += size;
    last_cold_release = freed_in_a_row >= COLD_BATCH ? releases : last_cold_release;
}

size_t dt_cpu_cached_bytes(void) {
    return cached;
}
