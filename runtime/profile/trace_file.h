/* A rank's record of its work, and the Chrome trace that is written from all ranks' records. */
#ifndef DT_PROFILE_TRACE_FILE_H
#define DT_PROFILE_TRACE_FILE_H

#include <stdio.h>

#include "io/file.h"

typedef enum dt_trace_category {
    DT_TRACE_OP,
    DT_TRACE_COLLECTIVE,
    DT_TRACE_WAIT,
    DT_TRACE_UNFINISHED /* work that failed, or was under way when the job did */
} dt_trace_category;

/* The totals of one kind of work. */
typedef struct dt_trace_row {
    char name[32];
    int64_t category;
    double calls;
    double seconds;
    double bytes;
} dt_trace_row;

typedef struct dt_trace_event {
    int32_t row;
    int32_t ndim;
    double start;
    double seconds;
    double bytes;
    int64_t shape[DT_MAX_DIMS];
} dt_trace_event;

/* Plain data, which travels as it is. The events follow the rows. */
typedef struct dt_trace_record {
    int64_t row_count;
    int64_t event_count;
    dt_trace_row rows[];
} dt_trace_record;

static inline size_t dt_trace_record_bytes(int64_t rows, int64_t events) {
    return sizeof(dt_trace_record) + (size_t)rows * sizeof(dt_trace_row) +
           (size_t)events * sizeof(dt_trace_event);
}

/* It replaces an earlier file only when it is committed. All zeros is a closed one. */
typedef struct dt_trace_file {
    dt_output output; /* unused for a device or a pipe, which is written directly */
    FILE *stream;
} dt_trace_file;

/* Fails if a trace could not be written there, and changes nothing. */
dt_status dt_trace_file_check(const char *path);

/* Close the file afterwards, whether or not this succeeds. */
dt_status dt_trace_file_open(dt_trace_file *file, const char *path);

/* For each rank in order. The record is NULL for a rank that gave none. */
void dt_trace_file_add(dt_trace_file *file, int32_t rank, const dt_trace_record *record);
dt_status dt_trace_file_commit(dt_trace_file *file);
void dt_trace_file_close(dt_trace_file *file);

#endif
