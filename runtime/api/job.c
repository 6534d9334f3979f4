/* Entry points for the job as a whole. */
#include <stdio.h>
#include <unistd.h>

#include "api/entry.h"
#include "base/clock.h"
#include "base/context.h"
#include "base/exit.h"
#include "base/settings.h"
#include "comm/comm.h"
#include "comm/communicators.h"
#include "comm/exchange.h"
#include "comm/postmortem.h"
#include "comm/signing.h"
#include "comm/watchdog/watchdog.h"
#include "io/checkpoint/save.h"
#include "profile/timeline.h"
#include "tensor/interop.h"
#include "tensor/transfer.h"

static enum {
    NEW,
    RUNNING,
    ENDED
} phase;

const char *dt_version(void) {
    return DT_VERSION;
}

const char *dt_declarations(void) {
    static const unsigned char text[] = {
#include "declarations.inc"
    };
    return (const char *)text;
}

static void finish_save_after_failure(void) {
    if (dt_checkpoint_finish_alone() != DT_OK) {
        fprintf(stderr, "dtlua: %s\n", dt_last_error());
    }
}

/* For programs that never call dt_finalize. A rank that failed just exits, which ends the job. */
static void leave_job(int status, void *unused) {
    (void)unused;
    if (status == 0 && phase == RUNNING && dt_finalize() != DT_OK) {
        dt_watchdog_explain(DT_ERROR_TIMEOUT, "", "");
        fprintf(stderr, "dtlua: %s\n", dt_last_error());
        finish_save_after_failure();
        dt_comm_abort(1);
        fflush(NULL);
        _exit(1); /* a lone rank has no job to abort, and the status cannot otherwise be changed */
    }
    finish_save_after_failure();
    dt_postmortem_run();
    dt_watchdog_stop();
}

static int count_threads(void) {
    return dt_config.threads ? dt_config.threads : dt_setup.cores;
}

static dt_status start_devices(void) {
    dt_device_kind kind;
    DT_TRY(dt_devices_start(&(dt_device_job){
        .rank = dt_world.rank,
        .host_position = dt_setup.host_position,
        .threads = count_threads(),
        .attend = dt_exchanges_attend,
        .confirm_transfers = dt_signing_confirm,
        .find_least = dt_comm_find_least,
    }));
    DT_TRY(dt_device_find(NULL, &kind));
    const dt_collective_backend *backend = dt_device_of(kind)->backend;
    return backend ? dt_communicators_survey(backend) : DT_OK;
}

static void leave_before_mpi(void) {
    leave_job(0, NULL);
}

static dt_status start(const int32_t *communicator) {
    DT_TRY(dt_settings_load());
    if (dt_context.dry_run) {
        dt_config.check = false;
        phase = RUNNING;
        return dt_devices_choose_meta();
    }
    phase = ENDED; /* MPI cannot be started twice, even after a failure */
    DT_TRY(dt_comm_start(communicator, leave_before_mpi));
    DT_TRY(start_devices());
    DT_TRY(dt_config.trace ? dt_timeline_start(dt_config.trace) : DT_OK);
    phase = RUNNING;
    return dt_set_exit_handler(leave_job);
}

dt_status dt_init(void) {
    if (phase != NEW) {
        return phase == RUNNING ? DT_OK : dt_invalid("this rank has left the job");
    }
    return start(NULL);
}

dt_status dt_init_mpi(int32_t communicator) {
    if (phase != NEW) {
        return dt_invalid("a process joins one job, once; call dt_init_mpi before any other "
                          "function of dtlua");
    }
    DT_TRY(dt_comm_check(communicator));
    return start(&communicator);
}

dt_status dt_finalize(void) {
    if (phase != RUNNING || dt_context.dry_run) {
        return DT_OK;
    }
    dt_status recovered = dt_recover_before_leaving();
    phase = ENDED;
    DT_TRY(recovered);
    dt_context.call_site = 0;
    dt_status status = dt_checkpoint_finish();
    if (status != DT_OK) {
        return dt_fail(status, "an async checkpoint.save failed: %s", dt_last_error());
    }
    DT_TRY(dt_synchronize());
    DT_TRY(dt_timeline_finish());
    return dt_comm_stop();
}

void dt_abort(int32_t status) {
    dt_comm_abort(status);
}

int32_t dt_rank(void) {
    return dt_world.rank;
}

int32_t dt_world_size(void) {
    return dt_world.size;
}

dt_status dt_barrier(const dt_mesh *mesh) {
    DT_TRY(dt_init());
    return dt_comm_all_gather(mesh, "barrier", NULL, 0, NULL);
}

dt_status dt_all_gather_bytes(const char *what, const void *mine, size_t bytes, void *all) {
    return dt_comm_all_gather(NULL, what, mine, bytes, all);
}

double dt_clock(void) {
    return dt_seconds();
}

dt_status dt_synchronize(void) {
    DT_TRY(dt_transfers_finish_all());
    DT_TRY(dt_devices_synchronize());
    return dt_interop_drain();
}

dt_status dt_device_name(const char *wanted, const char **name) {
    dt_device_kind kind;
    DT_TRY(dt_device_find(wanted, &kind));
    *name = dt_device_of(kind)->name;
    return DT_OK;
}

const int32_t *dt_pressure_flag(void) {
    return &dt_tensor_memory.pressure;
}

const uint32_t *dt_effect_count(void) {
    return &dt_context.effects;
}

/* A GPU fills the usual allowance in less time than a collection takes, so it gets more. */
void dt_allow_growth(double bytes) {
    int64_t least = (int64_t)(dt_devices_memory_bytes() / 64);
    dt_tensor_memory.limit =
        dt_tensor_memory.live + dt_tensor_memory.unseen + dt_max((int64_t)bytes, least);
    dt_tensor_memory.pressure = 0;
    dt_handles_allow_growth((int64_t)bytes);
}

void dt_get_statistics(dt_statistics *statistics) {
    *statistics = (dt_statistics){
        .live = (double)dt_tensor_memory.live,
        .peak = (double)dt_tensor_memory.peak,
        .cached = (double)dt_devices_cached_bytes(),
        .direct_bytes = (double)dt_direct_bytes,
        .collectives = (double)dt_tensor_traffic.collectives,
        .bytes_sent = (double)dt_tensor_traffic.bytes_sent,
        .bytes_received = (double)dt_tensor_traffic.bytes_received,
        .messages = (double)dt_messages_sent,
    };
}

dt_status dt_get_machine(dt_machine *machine) {
    dt_device_kind kind;
    DT_TRY(dt_device_find(NULL, &kind));
    const dt_device *device = dt_device_of(kind);
    *machine =
        (dt_machine){(double)device->memory_bytes, dt_setup.host_position, count_threads(), ""};
    snprintf(machine->bus, sizeof machine->bus, "%s",
             device->backend ? device->backend->bus() : "");
    return DT_OK;
}
