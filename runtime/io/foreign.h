/* Recognising the files that people pass by mistake. */
#ifndef DT_IO_FOREIGN_H
#define DT_IO_FOREIGN_H

#include "io/stored.h"

/* How much of a file's start each of the two functions needs. */
enum {
    DT_FOREIGN_BYTES = 32,
    DT_FOREIGN_LONG_BYTES = 512
};

/* Fails if `start` begins a well-known kind of file, saying that it is that and not `expected`.
 * This goes by a few bytes, so ask only about a file that has been refused already. */
dt_status dt_refuse_foreign(const char *start, size_t bytes, const char *expected);

/* The same for a file that may hold any bytes. It fails only if a whole header is there. With
 * `skips_header`, it allows the kinds in which plain data may follow that header. */
dt_status dt_refuse_surely_foreign(const char *start, size_t bytes, bool skips_header,
                                   const char *expected);

#endif
