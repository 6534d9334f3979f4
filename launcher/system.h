/* Small services of the operating system, for both the supervisor and the keepers. */
#ifndef DT_LAUNCHER_SYSTEM_H
#define DT_LAUNCHER_SYSTEM_H

#include "protocol.h"

#include <stdbool.h>
#include <stddef.h>
#include <sys/un.h>

/* Bytes that grow at the end. All zeros is an empty buffer. */
typedef struct dt_buffer {
    char *data;
    size_t size;
    size_t capacity;
} dt_buffer;

void dt_append(dt_buffer *buffer, const char *data, size_t size);
void dt_append_format(dt_buffer *buffer, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Zeroed memory. Like the functions above, it ends the process if there is none. */
void *dt_allocate(size_t count, size_t size);

/* Says what could not be done and why (errno), and ends the process. */
_Noreturn void dt_die(const char *action);

/* Monotonic seconds. */
double dt_now(void);

/* The address of a file in the job's folder; `sun_path` is its path. */
struct sockaddr_un dt_address(const char *folder, const char *name);

void dt_remove_folder(const char *folder);

/* Pass a rank's stdin, stdout and stderr over a connection. */
bool dt_send_streams(int connection, const int streams[DT_STANDARD_STREAMS]);
bool dt_receive_streams(int connection, int streams[DT_STANDARD_STREAMS]);

#endif
