/* Showing work to its observer. */
#include "tensor/work.h"

#include "base/context.h"
#include "comm/signing.h"

dt_status dt_perform_observed(const dt_work *work) {
    dt_observer observer = dt_context.observers.work;
    dt_context.observers.work = NULL;
    dt_status status = observer(work);
    dt_context.observers.work = observer;
    return status;
}

void dt_track_float16(const dt_work *work) {
    if (work->agreed) { /* a replay's tensors are stand-ins, which the tape never sees */
        return;
    }
    unsigned sources = 0;
    for (int i = 0; i < DT_WORK_TENSORS; i++) {
        if (work->tensors[i] && (work->reads >> i & 1)) {
            sources |= dt_float16_sources(work->tensors[i]);
        }
    }
    for (int i = 0; sources && i < DT_WORK_TENSORS; i++) {
        const dt_tensor *tensor = work->tensors[i];
        if (tensor && (work->writes >> i & 1)) {
            tensor->storage->from_float16 |=
                tensor->spec->mesh ? sources & DT_FLOAT16_DISTRIBUTED : DT_FLOAT16_PLAIN;
        }
    }
}

dt_status dt_confirm_exposed_writes(const dt_work *work) {
    for (int i = 0; i < DT_WORK_TENSORS; i++) {
        const dt_storage *storage = work->tensors[i] ? work->tensors[i]->storage : NULL;
        if (storage && (work->writes >> i & 1) && storage->exposed && storage->device->backend) {
            return dt_signing_confirm();
        }
    }
    return DT_OK;
}

dt_status dt_check_not_capturing(const char *what) {
    return dt_context.capturing
               ? dt_invalid("cannot %s inside dt.capture: later calls replay the ops "
                            "without running the function, so they would miss it. Pass "
                            "tensors in as arguments, and read those that it returns",
                            what)
               : DT_OK;
}
