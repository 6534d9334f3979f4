/* What the user can set through DTLUA_* environment variables. */
#ifndef DT_BASE_SETTINGS_H
#define DT_BASE_SETTINGS_H

#include <stdbool.h>

#include "base/status.h"

typedef struct dt_settings {
    const char *device;      /* "auto", "cpu" or "cuda" */
    int threads;             /* 0 divides the host's cores among its ranks */
    double timeout;          /* seconds that a rank waits for another */
    double warn_after;       /* and that it waits before a warning */
    bool check;              /* compare replicas and call sites */
    bool shared_memory;      /* between the ranks of a host */
    int pretend_hosts;       /* how many hosts the ranks take themselves to be on, or 0 */
    size_t chunk_bytes;      /* the most data in one message */
    const char *trace;       /* the file, or NULL */
    const char *cuda_module; /* NULL for the one beside the library */
    bool fast_kernels;       /* off, the ops that have a fallback run that */
    bool tf32;               /* whether float32 products on CUDA may use TF32 */
    bool cuda_cache;         /* off, every block has its own bounds, for a memory checker */
    bool cudnn;              /* whether CUDA may use cuDNN */
} dt_settings;

/* Valid after dt_settings_load. */
extern dt_settings dt_config;

dt_status dt_settings_load(void);

#endif
