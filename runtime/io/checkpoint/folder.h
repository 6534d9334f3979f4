/* A checkpoint's folder: its manifest, its generations, and the step from one to the next.
 *
 * A save writes a new generation beside the one that the manifest names, and then renames a new
 * manifest into place. That rename is the only change that a reader can see. */
#ifndef DT_IO_CHECKPOINT_FOLDER_H
#define DT_IO_CHECKPOINT_FOLDER_H

#include "io/checkpoint/manifest.h"

typedef struct dt_name {
    char chars[48];
} dt_name;

/* What a rank writes in a generation: its pieces, and a receipt that tells rank 0 about them. */
dt_name dt_data_name(int rank);
dt_name dt_receipt_name(int rank);

/* The descriptors are -1 when closed. */
typedef struct dt_folder {
    char *path;
    int top;
    int inside; /* the generation */
    int lock;
    char *generation;
    bool draft; /* this process made the generation, and no manifest names it */
} dt_folder;

#define DT_CLOSED_FOLDER ((dt_folder){.top = -1, .inside = -1, .lock = -1})

/* Whether a save has finished there, even if its manifest was deleted later. */
bool dt_folder_was_saved_to(const char *path);

/* These put the path in their errors. Close the folder afterwards, whether or not they succeed. */
dt_status dt_folder_open(dt_folder *folder, const char *path);
dt_status dt_folder_read_manifest(const dt_folder *folder, dt_manifest *manifest);
dt_status dt_folder_enter(dt_folder *folder, const char *generation);

/* Opens the folder for the one rank that commits: makes it if need be, locks out other saves,
 * removes leftovers, and enters a new generation with an empty receipt for each rank. */
dt_status dt_folder_claim(dt_folder *folder, const char *path, int ranks);

/* Makes the new generation the checkpoint, on the disk, and removes the old one. */
dt_status dt_folder_commit(dt_folder *folder, int ranks, const char *manifest, size_t bytes);

/* For the other ranks: whether that has happened yet. It fails if the generation was given up. */
dt_status dt_folder_poll_commit(const dt_folder *folder, bool *committed);

/* Also removes a generation that was not committed. */
void dt_folder_close(dt_folder *folder);

/* dt_in_file, for a file of the generation. */
dt_status dt_in_generation(const dt_folder *folder, const char *name, dt_status status);

#endif
