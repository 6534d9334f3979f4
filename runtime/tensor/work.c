/* Showing work to its observer. */
#include "tensor/work.h"

dt_observer dt_work_observer;
bool dt_work_is_implicit;
bool dt_capturing;

dt_status dt_perform_observed(const dt_work *work) {
    dt_observer observer = dt_work_observer;
    dt_work_observer = NULL;
    dt_status status = observer(work);
    dt_work_observer = observer;
    return status;
}

dt_status dt_check_not_capturing(const char *what) {
    return dt_capturing ? dt_invalid("cannot %s inside dt.capture: later calls replay the ops "
                                     "without running the function, so they would miss it. Pass "
                                     "tensors in as arguments, and read those that it returns",
                                     what)
                        : DT_OK;
}
