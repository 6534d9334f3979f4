/* One rank's part of a save: its safetensors file, and the receipt that describes it. */
#ifndef DT_IO_CHECKPOINT_PART_H
#define DT_IO_CHECKPOINT_PART_H

#include "base/list.h"
#include "io/checkpoint/folder.h"
#include "io/checkpoint/save_plan.h"

/* The elements of a tensor that this rank stores. */
typedef struct dt_portion {
    const dt_item *item;
    dt_array array;
} dt_portion;

/* All zeros is an empty one. */
typedef struct dt_part {
    int rank;
    DT_LIST(dt_portion) portions; /* in the file's order */
    json_t *ranges;               /* of each portion, by key */
    char *header;
    size_t header_bytes;
    int64_t bytes;  /* of the file; 0 if this rank stores nothing */
    char *snapshot; /* all of the file, or NULL */
} dt_part;

/* The items are as dt_plan_save left them. Destroy the part afterwards, whatever happens. */
dt_status dt_part_init(dt_part *part, int rank, const dt_item *items, int64_t count);
void dt_part_destroy(dt_part *part);

/* Copies the data to the host. From then on the part needs neither the items nor a device, so that
 * another thread may write it. */
dt_status dt_part_snapshot(dt_part *part);

/* Puts the file on the disk, and then fills in the receipt. */
dt_status dt_part_write(dt_part *part, const dt_folder *folder);

/* A rank that cannot do its work says so in its receipt, for ranks that it cannot talk to. */
void dt_part_report_failure(const dt_folder *folder, int rank);
bool dt_part_has_failed(const dt_folder *folder, int rank);

/* Adds a rank's file and pieces to the manifest's, if its receipt is filled in. */
dt_status dt_part_collect(const dt_folder *folder, int rank, json_t *files, json_t *entries,
                          bool *collected);

#endif
