/* Files on disk: reading at an offset, and replacing a file all at once. */
#ifndef DT_IO_FILE_H
#define DT_IO_FILE_H

#include <time.h>

#include "io/stored.h"

/* Puts a path before the text of a failure, and passes the status on. The other functions here
 * leave that to their callers. */
dt_status dt_in_file(const char *path, dt_status status);

/* The failure that errno tells of, as "cannot <action>: <reason>". */
dt_status dt_system_failure(const char *action);

/* Has a network file system drop what it has cached about an open folder's entries. */
void dt_refresh_folder(int descriptor);

/* open(2), which also finds what another host has just made. */
int dt_open_shared(const char *path, int flags);

dt_status dt_write_all(int descriptor, const void *data, size_t bytes);

/* A regular file that is open for reading. All zeros is a closed one. */
typedef struct dt_input_file {
    char *path;
    int descriptor;
    int64_t bytes;
    struct timespec modified;
} dt_input_file;

dt_status dt_input_open(dt_input_file *input, const char *path);

/* The same for a name in an open folder. It refuses a symbolic link. */
dt_status dt_input_open_in(dt_input_file *input, int folder, const char *name);

dt_status dt_input_read(const dt_input_file *input, int64_t offset, size_t bytes, void *to);

/* Has the system start reading into its cache, and does not wait for that. */
void dt_input_prefetch(const dt_input_file *input, int64_t offset, int64_t bytes);

/* Fails if the file has been written to since it was opened. */
dt_status dt_input_check_unchanged(const dt_input_file *input);

/* Reads into a new block, which the caller frees. */
dt_status dt_input_load(const dt_input_file *input, int64_t offset, size_t bytes, char **result);
void dt_input_close(dt_input_file *input);

/* A new file that takes its name only when it is complete. All zeros is a closed one. */
typedef struct dt_output {
    char *path;
    char *folder;
    char *temporary; /* NULL unless that file exists */
    int descriptor;
} dt_output;

/* Close the output afterwards, whether or not this succeeds. */
dt_status dt_output_open(dt_output *output, const char *path);
dt_status dt_output_write(dt_output *output, const void *data, size_t bytes);

/* Puts the data on the disk, then moves it into place. */
dt_status dt_output_commit(dt_output *output);

/* Removes what was not committed. */
void dt_output_close(dt_output *output);

/* These give a new string, or NULL without memory. The folder of "name" is ".". */
char *dt_path_folder(const char *path);
char *dt_path_join(const char *folder, const char *name);

#endif
