/* The CPU as a device: its table, and the choice of instruction set. */
#include <stdlib.h>
#include <string.h>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <cblas.h>

#include "base/numbers.h"
#include "device/cpu/cpu.h"
#include "device/cpu/kernels.h"
#include "device/cpu/threads.h"

dt_kernels dt_cpu_kernels;

enum {
    PORTABLE,
    AVX2,
    AVX512
};

static int best_instruction_set(void) {
#ifdef __x86_64__
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    if (f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                    __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
        return wide ? AVX512 : AVX2;
    }
#endif
    return PORTABLE;
}

static dt_status choose_instruction_set(int *set) {
    static const char *const names[] = {"portable", "avx2", "avx512"};
    const char *limit = getenv("DTLUA_CPU_ISA");
    *set = best_instruction_set();
    if (!limit || !*limit) {
        return DT_OK;
    }
    for (int i = 0; i < DT_COUNT(names); i++) {
        if (strcmp(limit, names[i]) == 0) {
            *set = (int)dt_min(*set, i);
            return DT_OK;
        }
    }
    return dt_invalid("DTLUA_CPU_ISA is \"%s\", but must be portable, avx2 or avx512", limit);
}

#define INSTALL(file, set) dt_install_##file##_##set(&dt_cpu_kernels);

static dt_status start(int threads) {
    int set = PORTABLE;
    DT_TRY(choose_instruction_set(&set));
    switch (set) {
#ifdef __x86_64__
    case AVX512:
        DT_KERNEL_FILES(INSTALL, avx512)
        break;
    case AVX2:
        DT_KERNEL_FILES(INSTALL, avx2)
        break;
#endif
    default:
        DT_KERNEL_FILES(INSTALL, portable)
    }
    /* Our threads share out the tiles of a product, so OpenBLAS must not add its own. */
    openblas_set_num_threads(1);
    return dt_cpu_start_threads(threads);
}

static dt_status transfer(void *to, const void *from, size_t bytes) {
    if (bytes > 0) {
        memcpy(to, from, bytes);
    }
    return DT_OK;
}

static dt_status synchronize(void) {
    return DT_OK;
}

dt_fast_kernel *dt_cpu_fast_kernels;

const dt_device dt_cpu_device = {
    .name = "cpu",
    .fast_kernels = &dt_cpu_fast_kernels,
    .start = start,
    .allocate = dt_cpu_allocate,
    .release = dt_cpu_release,
    .cached_bytes = dt_cpu_cached_bytes,
    .upload = transfer,
    .download = transfer,
    .synchronize = synchronize,
    .copy = dt_cpu_copy,
    .fill = dt_cpu_fill,
    .map = dt_cpu_map,
    .map_fused = dt_cpu_map_fused,
    .fused_sides = dt_cpu_fused_sides,
    .combine = dt_cpu_combine,
    .reduce = dt_cpu_reduce,
    .locate = dt_cpu_locate,
    .matmul = dt_cpu_matmul,
    .take = dt_cpu_take,
    .put = dt_cpu_put,
    .gather = dt_cpu_gather,
    .scatter = dt_cpu_scatter,
    .scan = dt_cpu_scan,
    .sort = dt_cpu_sort,
    .generate = dt_cpu_generate,
    .update = dt_cpu_update,
    .add_powers = dt_cpu_add_powers,
    .scale = dt_cpu_scale,
};
