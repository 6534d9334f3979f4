/* Recognising the files that people pass by mistake. */
#ifndef DT_IO_FOREIGN_H
#define DT_IO_FOREIGN_H

#include "io/stored.h"

enum {
    DT_FOREIGN_BYTES = 32
}; /* enough of a file's start to recognise it */

/* Fails if `start` begins a well-known kind of file, saying that it is that and not `expected`.
 * This goes by a few bytes, so ask only about a file that has been refused already. */
dt_status dt_refuse_foreign(const char *start, size_t bytes, const char *expected);

#endif
