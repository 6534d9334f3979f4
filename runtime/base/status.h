/* Reporting failure: a status for the caller, and a sentence for the user. */
#ifndef DT_BASE_STATUS_H
#define DT_BASE_STATUS_H

#include "dtlua.h"

/* Records the text that dt_last_error returns. The arguments may include that text itself. */
void dt_set_error(const char *format, ...) __attribute__((format(printf, 1, 2), cold));

/* These are macros so that analysers can see which status comes back. */
#define dt_fail(status, ...) (dt_set_error(__VA_ARGS__), (dt_status)(status))
#define dt_invalid(...) dt_fail(DT_ERROR_ARGUMENT, __VA_ARGS__)
#define dt_no_memory() dt_fail(DT_ERROR_MEMORY, "out of memory")

/* Returns from the enclosing function if a call fails. */
#define DT_TRY(call)                                      \
    do {                                                  \
        dt_status tried_status = (call);                  \
        if (__builtin_expect(tried_status != DT_OK, 0)) { \
            return tried_status;                          \
        }                                                 \
    } while (0)

#endif
