/* Files on disk: reading at an offset, and replacing a file all at once. */
#include "io/file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/numbers.h"
#include "comm/comm.h"

dt_status dt_in_file(const char *path, dt_status status) {
    return status == DT_OK ? DT_OK : dt_fail(status, "\"%.1000s\": %s", path, dt_last_error());
}

/* Running out of descriptors counts as running out of memory, because it has the same cure: the
 * owner of the handles collects the dead ones and tries again. */
dt_status dt_system_failure(const char *action) {
    dt_status status = errno == EMFILE || errno == ENOMEM ? DT_ERROR_MEMORY : DT_ERROR_FILE;
    return dt_fail(status, "cannot %s: %s", action, strerror(errno));
}

static dt_status check_regular(const struct stat *facts) {
    if (S_ISDIR(facts->st_mode)) {
        return dt_bad_file("this is a folder, not a file");
    }
    return S_ISREG(facts->st_mode) ? DT_OK : dt_bad_file("this is not a regular file");
}

char *dt_path_folder(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? strndup(path, (size_t)(slash - path) + 1) : strdup(".");
}

char *dt_path_join(const char *folder, const char *name) {
    size_t length = strlen(folder);
    const char *slash = length > 0 && folder[length - 1] == '/' ? "" : "/";
    char *path;
    return asprintf(&path, "%s%s%s", folder, slash, name) < 0 ? NULL : path;
}

void dt_refresh_folder(int descriptor) {
    struct statx facts;
    (void)statx(descriptor, "", AT_EMPTY_PATH | AT_STATX_FORCE_SYNC, STATX_MTIME | STATX_CTIME,
                &facts);
}

static void refresh_folder_at(const char *path) {
    int folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder >= 0) {
        dt_refresh_folder(folder);
        close(folder);
    }
}

/* NFS remembers that a name was missing until it sees that the name's folder has changed, which by
 * default takes up to a minute: see lookupcache in nfs(5). Any part of the path may be that name.
 */
int dt_open_shared(const char *path, int flags) {
    int descriptor = open(path, flags);
    if (descriptor >= 0 || errno != ENOENT) {
        return descriptor;
    }
    refresh_folder_at(".");
    for (const char *slash = strchr(path, '/'); slash; slash = strchr(slash + 1, '/')) {
        char *above = strndup(path, (size_t)(slash - path) + 1);
        if (above) {
            refresh_folder_at(above);
        }
        free(above);
    }
    return open(path, flags);
}

static dt_status open_input(dt_input_file *input, int folder, const char *path, int flags) {
    /* Without O_NONBLOCK, opening a pipe would wait for a writer. */
    flags |= O_RDONLY | O_CLOEXEC | O_NONBLOCK;
    int descriptor = folder == AT_FDCWD ? dt_open_shared(path, flags) : openat(folder, path, flags);
    if (descriptor < 0 && errno == ELOOP && flags & O_NOFOLLOW) {
        return dt_bad_file("this is a symbolic link; put the file itself in its place");
    }
    if (descriptor < 0) {
        return dt_system_failure("open it");
    }
    struct stat facts;
    dt_status status =
        fstat(descriptor, &facts) == 0 ? check_regular(&facts) : dt_system_failure("open it");
    char *copy = status == DT_OK ? strdup(path) : NULL;
    if (!copy) {
        close(descriptor);
        return status == DT_OK ? dt_no_memory() : status;
    }
    *input = (dt_input_file){copy, descriptor, facts.st_size, facts.st_mtim};
    return DT_OK;
}

dt_status dt_input_open(dt_input_file *input, const char *path) {
    return open_input(input, AT_FDCWD, path, 0);
}

dt_status dt_input_open_in(dt_input_file *input, int folder, const char *name) {
    return open_input(input, folder, name, O_NOFOLLOW);
}

dt_status dt_input_read(const dt_input_file *input, int64_t offset, size_t bytes, void *to) {
    for (size_t done = 0; done < bytes;) {
        ssize_t count =
            pread(input->descriptor, (char *)to + done, bytes - done, offset + (off_t)done);
        if (count > 0) {
            done += (size_t)count;
        } else if (count == 0) {
            return dt_bad_file("the file was cut short after it was opened");
        } else if (errno != EINTR) {
            return dt_system_failure("read it");
        }
    }
    return DT_OK;
}

void dt_input_prefetch(const dt_input_file *input, int64_t offset, int64_t bytes) {
    const int64_t most = 128 << 10; /* Linux cuts a request to the disk's read-ahead size */
    for (int64_t done = 0; done < bytes; done += most) {
        (void)posix_fadvise(input->descriptor, offset + done, dt_min(most, bytes - done),
                            POSIX_FADV_WILLNEED);
    }
}

dt_status dt_input_check_unchanged(const dt_input_file *input) {
    struct stat facts;
    if (fstat(input->descriptor, &facts) != 0) {
        return dt_system_failure("read it");
    }
    if (facts.st_size != input->bytes) {
        return dt_bad_file("the file had %" PRId64
                           " bytes when it was opened, and now has %" PRId64,
                           input->bytes, (int64_t)facts.st_size);
    }
    bool same = facts.st_mtim.tv_sec == input->modified.tv_sec &&
                facts.st_mtim.tv_nsec == input->modified.tv_nsec;
    return same ? DT_OK : dt_bad_file("the file was changed after it was opened");
}

dt_status dt_input_load(const dt_input_file *input, int64_t offset, size_t bytes, char **result) {
    char *block = malloc(bytes + 1);
    if (!block) {
        return dt_no_memory();
    }
    dt_status status = dt_input_read(input, offset, bytes, block);
    if (status != DT_OK) {
        free(block);
        return status;
    }
    *result = block;
    return DT_OK;
}

void dt_input_close(dt_input_file *input) {
    if (input->path) {
        close(input->descriptor);
        free(input->path);
    }
    *input = (dt_input_file){0};
}

/* O_EXCL makes the name unique, even among hosts that share the folder and repeat process ids. */
static dt_status create_temporary(dt_output *output) {
    for (uint64_t attempt = 0;; attempt++) {
        char name[80];
        snprintf(name, sizeof name, ".dtlua-%d-%ld-%" PRIu64 ".tmp", dt_world.rank, (long)getpid(),
                 attempt);
        char *path = dt_path_join(output->folder, name);
        if (!path) {
            return dt_no_memory();
        }
        output->descriptor = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
        if (output->descriptor >= 0) {
            output->temporary = path;
            return DT_OK;
        }
        dt_status status = errno == EEXIST ? DT_OK : dt_system_failure("create it");
        free(path);
        DT_TRY(status);
    }
}

dt_status dt_output_open(dt_output *output, const char *path) {
    *output = (dt_output){0};
    struct stat old;
    bool exists = stat(path, &old) == 0;
    if (exists) {
        DT_TRY(check_regular(&old));
    } else if (errno != ENOENT) {
        return dt_system_failure("create it");
    }
    /* As if it were written in place, the old file keeps its mode, and a link to it stays one. */
    output->path = exists ? realpath(path, NULL) : strdup(path);
    output->folder = output->path ? dt_path_folder(output->path) : NULL;
    if (!output->folder) {
        return dt_system_failure("create it");
    }
    DT_TRY(create_temporary(output));
    if (exists) {
        (void)fchmod(output->descriptor, old.st_mode & 0777); /* some file systems have no modes */
    }
    return DT_OK;
}

dt_status dt_write_all(int descriptor, const void *data, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        ssize_t count = write(descriptor, (const char *)data + done, bytes - done);
        if (count >= 0) {
            done += (size_t)count;
        } else if (errno != EINTR) {
            return dt_system_failure("write it");
        }
    }
    return DT_OK;
}

dt_status dt_output_write(dt_output *output, const void *data, size_t bytes) {
    return dt_write_all(output->descriptor, data, bytes);
}

dt_status dt_output_commit(dt_output *output) {
    if (fsync(output->descriptor) != 0 || rename(output->temporary, output->path) != 0) {
        return dt_system_failure("write it");
    }
    close(output->descriptor);
    free(output->temporary);
    output->temporary = NULL;
    /* This makes the new name last too. Not every file system can, and the file is in place. */
    int folder = open(output->folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder >= 0) {
        (void)fsync(folder);
        close(folder);
    }
    return DT_OK;
}

void dt_output_close(dt_output *output) {
    if (output->temporary) {
        close(output->descriptor);
        unlink(output->temporary);
    }
    free(output->temporary);
    free(output->folder);
    free(output->path);
    *output = (dt_output){0};
}
