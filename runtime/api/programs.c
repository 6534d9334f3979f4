/* Entry points for static programs. */
#include "api/entry.h"
#include "api/private_programs.h"
#include "comm/comm.h"
#include "ir/replay.h"
#include "ir/trace.h"

/* The tensors of the present call. */
static DT_LIST(dt_tensor *) scratch;

static dt_status get_tensors(const dt_handle *handles, int64_t count, int64_t more) {
    DT_TRY(DT_LIST_RESERVE(&scratch, count + more + 1));
    for (int64_t i = 0; i < count; i++) {
        DT_TRY(dt_handle_get(handles[i], &scratch.items[i]));
    }
    return DT_OK;
}

static dt_status publish_all(dt_tensor *const *tensors, int64_t count, dt_handle *handles) {
    dt_status status = DT_OK;
    for (int64_t i = 0; i < count; i++) {
        if (status == DT_OK) {
            status = dt_handle_new(tensors[i], &handles[i]);
        } else {
            dt_tensor_release(tensors[i]);
        }
    }
    dt_trim_caches();
    return status;
}

dt_status dt_capture_begin(dt_handle *arguments, int32_t count) {
    DT_TRY(get_tensors(arguments, count, 0));
    DT_TRY(dt_trace_begin(scratch.items, count));
    dt_status status = publish_all(scratch.items, count, arguments);
    if (status != DT_OK) {
        dt_trace_abandon();
    }
    return status;
}

dt_status dt_capture_end(dt_handle *results, int32_t count, int32_t fold, int32_t merge,
                         int32_t fuse, dt_program **program) {
    dt_status status = get_tensors(results, count, 0);
    if (status != DT_OK) {
        dt_trace_abandon();
        return status;
    }
    DT_TRY(dt_trace_end(scratch.items, count, (dt_passes){fold, merge, fuse}, program));
    (*program)->strict = dt_is_strict();
    return publish_all(scratch.items, count, results);
}

void dt_capture_abandon(void) {
    dt_trace_abandon();
}

dt_status dt_capture_pause(void) {
    return dt_trace_pause();
}

void dt_capture_resume(void) {
    dt_trace_resume();
}

dt_status dt_capture_stream(dt_generator *generator, int32_t seeding) {
    return dt_trace_stream(generator, seeding);
}

dt_status dt_capture_choose(dt_program *const *programs, int32_t program_count, uint32_t eligible,
                            const dt_handle *arguments, int32_t count, int32_t *chosen) {
    DT_TRY(get_tensors(arguments, count, 0));
    for (int32_t i = 0; dt_is_strict() && i < program_count; i++) {
        eligible &= ~((uint32_t)!programs[i]->strict << i);
    }
    return dt_program_choose(programs, program_count, eligible, scratch.items, count, chosen);
}

dt_status dt_capture_replay(dt_program *program, dt_handle *handles) {
    int64_t count = program->arguments.count;
    DT_TRY(get_tensors(handles, count, program->results.count));
    DT_TRY(dt_program_replay(program, scratch.items, scratch.items + count));
    return publish_all(scratch.items + count, program->results.count, handles);
}

dt_status dt_graph_locate(const char *call, const char *line) {
    return dt_ir_recording() ? dt_ir_set_site(dt_ir_recording(), call, line) : DT_OK;
}

dt_status dt_capture_describe(const dt_program *program, int32_t stage, int32_t rank,
                              const char **text) {
    static char *returned;
    if (rank < 0 || rank >= dt_world.size) {
        return dt_invalid("there is no rank %d: the job has ranks 0 to %d", rank,
                          dt_world.size - 1);
    }
    free(returned);
    returned = NULL;
    DT_TRY(dt_program_describe(program, (dt_stage)stage, rank, &returned));
    *text = returned;
    return DT_OK;
}

double dt_capture_bytes(const dt_program *program) {
    return (double)dt_program_bytes(program);
}

void dt_capture_retire(dt_program *program) {
    dt_program_retire(program);
}

void dt_capture_free(dt_program *program) {
    dt_program_destroy(program);
}
