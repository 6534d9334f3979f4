/* Showing work to its observer. */
#include "tensor/work.h"

#include "base/context.h"

dt_status dt_perform_observed(const dt_work *work) {
    dt_observer observer = dt_context.observers.work;
    dt_context.observers.work = NULL;
    dt_status status = observer(work);
    dt_context.observers.work = observer;
    return status;
}

dt_status dt_check_not_capturing(const char *what) {
    return dt_context.capturing
               ? dt_invalid("cannot %s inside dt.capture: later calls replay the ops "
                            "without running the function, so they would miss it. Pass "
                            "tensors in as arguments, and read those that it returns",
                            what)
               : DT_OK;
}
