/* Writing the ranks' records in the JSON format of Chrome's traces. */
#include "profile/trace_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/text.h"

static const char *const CATEGORIES[] = {"op", "collective", "wait", "unfinished"};

static bool is_stream(const char *path) {
    struct stat facts;
    return stat(path, &facts) == 0 && !S_ISREG(facts.st_mode) && !S_ISDIR(facts.st_mode);
}

dt_status dt_trace_file_check(const char *path) {
    if (is_stream(path)) { /* closing a pipe would end its reader */
        return access(path, W_OK) == 0 ? DT_OK : dt_system_failure("open it");
    }
    dt_output output;
    dt_status status = dt_output_open(&output, path);
    dt_output_close(&output);
    return status;
}

dt_status dt_trace_file_open(dt_trace_file *file, const char *path) {
    *file = (dt_trace_file){0};
    if (is_stream(path)) {
        file->stream = fopen(path, "we");
    } else {
        DT_TRY(dt_output_open(&file->output, path));
        file->stream = fdopen(fcntl(file->output.descriptor, F_DUPFD_CLOEXEC, 0), "w");
    }
    return file->stream ? DT_OK : dt_system_failure("open it");
}

static void write_event(FILE *out, int32_t rank, const dt_trace_row *kind,
                        const dt_trace_event *event) {
    fprintf(out,
            ",\n{\"ph\":\"X\",\"name\":\"%s\",\"cat\":\"%s\",\"pid\":%d,\"tid\":0,\"ts\":%.3f,"
            "\"dur\":%.3f",
            kind->name, CATEGORIES[kind->category], rank, event->start * 1e6, event->seconds * 1e6);
    if (kind->category != DT_TRACE_WAIT) {
        fprintf(out, ",\"args\":{\"shape\":%s", dt_shape_text(event->ndim, event->shape).chars);
        fprintf(out, kind->category == DT_TRACE_COLLECTIVE ? ",\"bytes_received\":%.0f}" : "}",
                event->bytes);
    }
    fputc('}', out);
}

void dt_trace_file_add(dt_trace_file *file, int32_t rank, const dt_trace_record *record) {
    fprintf(file->stream,
            "%s{\"ph\":\"M\",\"name\":\"process_name\",\"pid\":%d,\"tid\":0,\"args\":{\"name\":"
            "\"rank %d%s\"}}",
            rank ? ",\n" : "{\"traceEvents\":[\n", rank, rank, record ? "" : " (no answer)");
    if (!record) {
        return;
    }
    const dt_trace_event *events = (const dt_trace_event *)(record->rows + record->row_count);
    for (int64_t i = 0; i < record->event_count; i++) {
        write_event(file->stream, rank, &record->rows[events[i].row], &events[i]);
    }
}

dt_status dt_trace_file_commit(dt_trace_file *file) {
    fputs("\n]}\n", file->stream);
    if (fflush(file->stream) != 0 || ferror(file->stream)) {
        return dt_system_failure("write it");
    }
    return file->output.temporary ? dt_output_commit(&file->output) : DT_OK;
}

void dt_trace_file_close(dt_trace_file *file) {
    if (file->stream) {
        fclose(file->stream);
    }
    dt_output_close(&file->output);
    *file = (dt_trace_file){0};
}
