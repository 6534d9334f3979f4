/* A checkpoint's folder: its manifest, its generations, and the step from one to the next. */
#include "io/checkpoint/folder.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/numbers.h"
#include "io/file.h"

/* The first thing that a save makes, so it marks the folder as ours even if that save is killed. */
#define LOCK_NAME ".dtlua-checkpoint"
#define DRAFT_NAME "manifest.draft"
#define GENERATION_PREFIX "data-"

enum {
    FOLDER_FLAGS = O_RDONLY | O_DIRECTORY | O_CLOEXEC,
    CREATE_FLAGS = O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC
};

dt_name dt_data_name(int rank) {
    dt_name name;
    snprintf(name.chars, sizeof name.chars, "rank-%d.safetensors", rank);
    return name;
}

dt_name dt_receipt_name(int rank) {
    dt_name name;
    snprintf(name.chars, sizeof name.chars, "rank-%d.receipt", rank);
    return name;
}

static dt_status in_folder(const dt_folder *folder, const char *name, dt_status status) {
    return status == DT_OK
               ? DT_OK
               : dt_fail(status, "\"%.1000s/%s\": %s", folder->path, name, dt_last_error());
}

dt_status dt_in_generation(const dt_folder *folder, const char *name, dt_status status) {
    return status == DT_OK ? DT_OK
                           : dt_fail(status, "\"%.1000s/%s/%s\": %s", folder->path,
                                     folder->generation, name, dt_last_error());
}

/* ---- Reading ---- */

dt_status dt_folder_open(dt_folder *folder, const char *path) {
    *folder = DT_CLOSED_FOLDER;
    size_t length = strlen(path);
    while (length > 1 && path[length - 1] == '/') {
        length--;
    }
    folder->path = strndup(path, length);
    if (!folder->path) {
        return dt_no_memory();
    }
    folder->top = dt_open_shared(path, FOLDER_FLAGS);
    if (folder->top < 0 && errno == ENOTDIR) {
        return dt_in_file(path, dt_bad_file("a checkpoint is a folder, and this is not one"));
    }
    if (folder->top < 0) {
        return dt_in_file(path, dt_system_failure("open it"));
    }
    dt_refresh_folder(folder->top); /* another host may have just saved */
    return DT_OK;
}

static bool has(int folder, const char *name) {
    struct stat facts;
    return fstatat(folder, name, &facts, AT_SYMLINK_NOFOLLOW) == 0 || errno != ENOENT;
}

static DIR *list_folder(int parent, const char *name) {
    int descriptor = openat(parent, name, FOLDER_FLAGS | O_NOFOLLOW);
    DIR *listing = descriptor < 0 ? NULL : fdopendir(descriptor);
    if (!listing && descriptor >= 0) {
        close(descriptor);
    }
    return listing;
}

static bool is_generation(const char *name) {
    size_t prefix = strlen(GENERATION_PREFIX);
    return strlen(name) == prefix + DT_CHECKSUM_DIGITS &&
           !memcmp(name, GENERATION_PREFIX, prefix) &&
           strspn(name + prefix, "0123456789abcdef") == DT_CHECKSUM_DIGITS;
}

static bool is_data(const char *name) {
    return fnmatch("rank-+([0-9]).safetensors", name, FNM_EXTMATCH) == 0;
}

/* A generation has one of these two files from before its first data until its manifest is in
 * place. The draft is made before the receipts go, so they are looked for in this order. */
static bool is_unfinished(int generation) {
    return has(generation, dt_receipt_name(0).chars) || has(generation, DRAFT_NAME);
}

static bool holds_finished_data(int top, const char *generation) {
    DIR *listing = list_folder(top, generation);
    if (!listing) {
        return false;
    }
    bool finished = !is_unfinished(dirfd(listing));
    bool found = false;
    for (const struct dirent *entry; finished && !found && (entry = readdir(listing));) {
        found = is_data(entry->d_name);
    }
    closedir(listing);
    return found;
}

/* Fails if a save has finished here, and its manifest has gone. */
static dt_status check_manifest_not_lost(int top) {
    DIR *listing = has(top, DT_MANIFEST_NAME) ? NULL : list_folder(top, ".");
    if (!listing) {
        return DT_OK;
    }
    dt_status status = DT_OK;
    for (const struct dirent *entry; status == DT_OK && (entry = readdir(listing));) {
        if (is_generation(entry->d_name) && holds_finished_data(top, entry->d_name)) {
            status = dt_bad_file("it has no " DT_MANIFEST_NAME ", though %s holds the data of a "
                                 "finished save; put the manifest back, or use another folder, or "
                                 "delete this one to give that data up",
                                 entry->d_name);
        }
    }
    closedir(listing);
    return status;
}

/* What cannot be looked at may well be there, and must not pass for a reason to start afresh. */
bool dt_folder_was_saved_to(const char *path) {
    int top = dt_open_shared(path, FOLDER_FLAGS);
    if (top < 0) {
        return errno != ENOENT;
    }
    dt_refresh_folder(top);
    bool saved = check_manifest_not_lost(top) != DT_OK || has(top, DT_MANIFEST_NAME);
    close(top);
    return saved;
}

static dt_status parse_manifest(const dt_input_file *input, dt_manifest *manifest) {
    if (input->bytes > DT_MANIFEST_MAX_BYTES) {
        return dt_bad_file("it has %" PRId64 " bytes, over the limit of %d", input->bytes,
                           DT_MANIFEST_MAX_BYTES);
    }
    char *text;
    DT_TRY(dt_input_load(input, 0, (size_t)input->bytes, &text));
    dt_status status = dt_manifest_parse(text, (size_t)input->bytes, manifest);
    free(text);
    return status;
}

dt_status dt_folder_read_manifest(const dt_folder *folder, dt_manifest *manifest) {
    *manifest = (dt_manifest){0};
    DT_TRY(dt_in_file(folder->path, check_manifest_not_lost(folder->top)));
    if (!has(folder->top, DT_MANIFEST_NAME)) {
        const char *reason =
            has(folder->top, LOCK_NAME) ? "no save to it has finished" : "this is not a checkpoint";
        return dt_in_file(folder->path, dt_bad_file("it has no " DT_MANIFEST_NAME ": %s", reason));
    }
    dt_input_file input = {0};
    dt_status status = dt_input_open_in(&input, folder->top, DT_MANIFEST_NAME);
    if (status == DT_OK) {
        status = parse_manifest(&input, manifest);
    }
    dt_input_close(&input);
    return in_folder(folder, DT_MANIFEST_NAME, status);
}

dt_status dt_folder_enter(dt_folder *folder, const char *generation) {
    folder->generation = strdup(generation);
    if (!folder->generation) {
        return dt_no_memory();
    }
    folder->inside = openat(folder->top, generation, FOLDER_FLAGS | O_NOFOLLOW);
    if (folder->inside < 0 && (errno == ENOTDIR || errno == ELOOP)) {
        return in_folder(folder, generation, dt_bad_file("this is a link or a file, not a folder"));
    }
    return folder->inside < 0 ? in_folder(folder, generation, dt_system_failure("open it")) : DT_OK;
}

/* ---- Removing ---- */

static bool is_receipt_or_draft(const char *name) {
    return fnmatch("rank-+([0-9]).receipt", name, FNM_EXTMATCH) == 0 ||
           strcmp(name, DRAFT_NAME) == 0;
}

static void remove_files(DIR *listing, bool (*chosen)(const char *name)) {
    rewinddir(listing);
    for (const struct dirent *entry; (entry = readdir(listing));) {
        if (chosen(entry->d_name)) {
            (void)unlinkat(dirfd(listing), entry->d_name, 0);
        }
    }
}

/* Anything that a save did not write stays, and so then does the generation's folder. A failure
 * here loses nothing, and the next save tries again. The data goes first, so that a kill cannot
 * make an unfinished generation look finished. */
static void remove_generation(int top, const char *name) {
    DIR *listing = list_folder(top, name);
    if (!listing) {
        return;
    }
    remove_files(listing, is_data);
    remove_files(listing, is_receipt_or_draft);
    closedir(listing);
    (void)unlinkat(top, name, AT_REMOVEDIR);
}

static void remove_all_but(int top, const char *kept) {
    DIR *listing = list_folder(top, ".");
    if (!listing) {
        return;
    }
    for (const struct dirent *entry; (entry = readdir(listing));) {
        if (is_generation(entry->d_name) && strcmp(entry->d_name, kept) != 0) {
            remove_generation(top, entry->d_name);
        }
    }
    closedir(listing);
}

/* ---- Saving ---- */

/* Some file systems cannot flush a folder, and say EINVAL. */
static dt_status flush_folder(int descriptor) {
    return fsync(descriptor) == 0 || errno == EINVAL ? DT_OK : dt_system_failure("flush it");
}

/* Makes one folder, if it is missing, and makes its name last. */
static dt_status make_folder(const char *path) {
    struct stat facts;
    if (stat(path, &facts) == 0 || errno != ENOENT) {
        return DT_OK;
    }
    if (mkdir(path, 0777) != 0) {
        return errno == EEXIST ? DT_OK : dt_system_failure("create it");
    }
    char *above = dt_path_join(path, "..");
    int parent = above ? open(above, FOLDER_FLAGS) : -1;
    free(above);
    if (parent < 0) {
        return DT_OK; /* a folder may be writable and yet not readable */
    }
    dt_status status = flush_folder(parent);
    close(parent);
    return status;
}

static dt_status make_folders(const char *path) {
    char *partial = strdup(path);
    dt_status status = partial ? DT_OK : dt_no_memory();
    for (size_t end = 1; status == DT_OK && end <= strlen(path); end++) {
        if (path[end] == '/' || path[end] == '\0') {
            partial[end] = '\0';
            status = make_folder(partial);
            partial[end] = path[end];
        }
    }
    free(partial);
    return status;
}

static bool has_our_manifest(const dt_folder *folder) {
    dt_input_file input = {0};
    char start[DT_MANIFEST_START_BYTES];
    bool ours = dt_input_open_in(&input, folder->top, DT_MANIFEST_NAME) == DT_OK &&
                dt_input_read(&input, 0, sizeof start, start) == DT_OK &&
                dt_is_manifest(start, sizeof start);
    dt_input_close(&input);
    return ours;
}

static dt_status check_empty(const dt_folder *folder) {
    DIR *listing = list_folder(folder->top, ".");
    if (!listing) {
        return dt_system_failure("list it");
    }
    dt_status status = DT_OK;
    for (const struct dirent *entry; status == DT_OK && (entry = readdir(listing));) {
        if (fnmatch("@(.|..|lost+found)", entry->d_name, FNM_EXTMATCH) != 0) {
            status = dt_bad_file("the folder holds \"%s\" and is not a checkpoint; save to a new "
                                 "or empty folder",
                                 entry->d_name);
        }
    }
    closedir(listing);
    return status;
}

/* The system drops the lock when its holder dies, so none is ever stale. */
static dt_status take_lock(dt_folder *folder) {
    /* The mark is looked for last, since another job's first save may be making it right now. */
    dt_status status = has_our_manifest(folder) ? DT_OK : check_empty(folder);
    if (status != DT_OK && !has(folder->top, LOCK_NAME)) {
        return status;
    }
    folder->lock = openat(folder->top, LOCK_NAME, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (folder->lock < 0) {
        return dt_system_failure("write in it");
    }
    if (flock(folder->lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        return dt_bad_file("another job is saving to this folder; give each job its own");
    }
    return flush_folder(folder->top);
}

/* Before writing, so that killed saves cannot fill the disk. If the manifest cannot be read, nobody
 * knows which generation matters, and all stay until the new one is in place. */
static void remove_leftovers(const dt_folder *folder) {
    dt_manifest current = {0};
    if (!has(folder->top, DT_MANIFEST_NAME)) {
        remove_all_but(folder->top, "");
    } else if (dt_folder_read_manifest(folder, &current) == DT_OK) {
        remove_all_but(folder->top, current.generation);
    }
    dt_manifest_destroy(&current);
}

/* The name is random, so ranks that outlive a killed job can never write into a later save. */
static dt_status begin_generation(dt_folder *folder) {
    uint64_t number;
    if (getrandom(&number, sizeof number, 0) != sizeof number) {
        return dt_system_failure("draw a name");
    }
    dt_name name;
    snprintf(name.chars, sizeof name.chars, GENERATION_PREFIX "%016" PRIx64, number);
    if (mkdirat(folder->top, name.chars, 0777) != 0) {
        return in_folder(folder, name.chars, dt_system_failure("create it"));
    }
    folder->draft = true;
    return dt_folder_enter(folder, name.chars);
}

dt_status dt_folder_claim(dt_folder *folder, const char *path, int ranks) {
    *folder = DT_CLOSED_FOLDER;
    DT_TRY(dt_in_file(path, make_folders(path)));
    DT_TRY(dt_folder_open(folder, path));
    DT_TRY(dt_in_file(path, take_lock(folder)));
    DT_TRY(dt_in_file(path, check_manifest_not_lost(folder->top)));
    remove_leftovers(folder);
    DT_TRY(begin_generation(folder));
    /* Made here, because NFS may go on saying that a file is missing after another host made it. */
    for (int rank = 0; rank < ranks; rank++) {
        dt_name name = dt_receipt_name(rank);
        int receipt = openat(folder->inside, name.chars, CREATE_FLAGS, 0666);
        if (receipt < 0) {
            return dt_in_generation(folder, name.chars, dt_system_failure("create it"));
        }
        close(receipt);
    }
    /* After a power cut too, they show that the generation was not finished. */
    return in_folder(folder, folder->generation, flush_folder(folder->inside));
}

static dt_status write_draft(const dt_folder *folder, const char *text, size_t bytes) {
    int descriptor = openat(folder->inside, DRAFT_NAME, CREATE_FLAGS, 0666);
    if (descriptor < 0) {
        return dt_system_failure("create it");
    }
    dt_status status = dt_write_all(descriptor, text, bytes);
    if (status == DT_OK && fsync(descriptor) != 0) {
        status = dt_system_failure("write it");
    }
    close(descriptor);
    return status;
}

dt_status dt_folder_commit(dt_folder *folder, int ranks, const char *manifest, size_t bytes) {
    DT_TRY(in_folder(folder, DT_MANIFEST_NAME, write_draft(folder, manifest, bytes)));
    for (int rank = 0; rank < ranks; rank++) {
        (void)unlinkat(folder->inside, dt_receipt_name(rank).chars, 0);
    }
    DT_TRY(in_folder(folder, folder->generation, flush_folder(folder->inside)));
    DT_TRY(dt_in_file(folder->path, flush_folder(folder->top)));
    /* Over a network a rename can fail and yet have happened, so from here both generations stay.
     */
    folder->draft = false;
    if (renameat(folder->inside, DRAFT_NAME, folder->top, DT_MANIFEST_NAME) != 0) {
        return in_folder(folder, DT_MANIFEST_NAME, dt_system_failure("write it"));
    }
    DT_TRY(dt_in_file(folder->path, flush_folder(folder->top)));
    remove_all_but(folder->top, folder->generation);
    return DT_OK;
}

dt_status dt_folder_poll_commit(const dt_folder *folder, bool *committed) {
    dt_refresh_folder(folder->inside);
    *committed = !is_unfinished(folder->inside);
    if (!*committed) {
        return DT_OK;
    }
    dt_refresh_folder(folder->top);
    dt_manifest manifest;
    *committed = dt_folder_read_manifest(folder, &manifest) == DT_OK && manifest.generation &&
                 strcmp(manifest.generation, folder->generation) == 0;
    dt_manifest_destroy(&manifest);
    return *committed ? DT_OK : dt_bad_file("rank 0 has given it up");
}

void dt_folder_close(dt_folder *folder) {
    if (folder->draft && folder->generation) {
        remove_generation(folder->top, folder->generation);
    }
    const int descriptors[] = {folder->inside, folder->top, folder->lock};
    for (int i = 0; i < DT_COUNT(descriptors); i++) {
        if (descriptors[i] >= 0) {
            close(descriptors[i]);
        }
    }
    free(folder->generation);
    free(folder->path);
    *folder = DT_CLOSED_FOLDER;
}
