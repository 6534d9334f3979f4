/* Each setting's variable, default and range. */
#include "base/settings.h"

#include <math.h>
#include <stdlib.h>

dt_settings dt_config;

/* Leaves the default in *value if the variable is unset or empty. */
static dt_status read_number(const char *name, double lo, double hi, bool whole, double *value) {
    const char *text = getenv(name);
    if (!text || !*text) {
        return DT_OK;
    }
    char *end;
    double number = strtod(text, &end);
    if (*end || !(number >= lo && number <= hi) || (whole && number != floor(number))) {
        return dt_invalid("%s is \"%s\", but must be a %snumber from %.10g to %.10g", name, text,
                          whole ? "whole " : "", lo, hi);
    }
    *value = number;
    return DT_OK;
}

dt_status dt_settings_load(void) {
    double threads = 0;
    double timeout = 600;
    double warn_after = 30;
    double check = 0;
    double shared_memory = 1;
    double pretend_hosts = 0;
    double chunk_bytes = 128 << 10;
    double fast_kernels = 1;
    double tf32 = 0;
    double cuda_cache = 1;
    double cudnn = 1;
    DT_TRY(read_number("DTLUA_THREADS", 1, 4096, true, &threads));
    DT_TRY(read_number("DTLUA_TIMEOUT", 0.001, 1e9, false, &timeout));
    DT_TRY(read_number("DTLUA_WARN_AFTER", 0.001, 1e9, false, &warn_after));
    DT_TRY(read_number("DTLUA_CHECK", 0, 1, true, &check));
    DT_TRY(read_number("DTLUA_SHARED_MEMORY", 0, 1, true, &shared_memory));
    DT_TRY(read_number("DTLUA_PRETEND_HOSTS", 1, 1 << 20, true, &pretend_hosts));
    DT_TRY(read_number("DTLUA_CHUNK_BYTES", 8, 1 << 28, true, &chunk_bytes));
    DT_TRY(read_number("DTLUA_FAST_KERNELS", 0, 1, true, &fast_kernels));
    DT_TRY(read_number("DTLUA_TF32", 0, 1, true, &tf32));
    DT_TRY(read_number("DTLUA_CUDA_CACHE", 0, 1, true, &cuda_cache));
    DT_TRY(read_number("DTLUA_CUDNN", 0, 1, true, &cudnn));
    const char *cuda_module = getenv("DTLUA_CUDA_MODULE");
    const char *device = getenv("DTLUA_DEVICE");
    const char *trace = getenv("DTLUA_TRACE");
    dt_config = (dt_settings){
        .device = device && *device ? device : "auto",
        .threads = (int)threads,
        .timeout = timeout,
        .warn_after = warn_after,
        .trace = trace && *trace ? trace : NULL,
        .check = check != 0,
        .shared_memory = shared_memory != 0,
        .pretend_hosts = (int)pretend_hosts,
        .chunk_bytes = (size_t)chunk_bytes / 8 * 8, /* no element straddles two chunks */
        .cuda_module = cuda_module && *cuda_module ? cuda_module : NULL,
        .fast_kernels = fast_kernels != 0,
        .tf32 = tf32 != 0,
        .cuda_cache = cuda_cache != 0,
        .cudnn = cudnn != 0,
    };
    return DT_OK;
}
