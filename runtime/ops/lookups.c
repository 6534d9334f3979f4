/* Lookups by id. When the table is sharded, each rank looks up the ids that it holds, and the
 * result is a Partial sum. */
#include "ops/op.h"

static dt_status taking(const dt_spec *table, const dt_spec *ids, dt_typing *typing) {
    if (dt_dtype_kind(ids->dtype) != DT_KIND_INTEGER) {
        return dt_invalid("ids must be integers, not %s; make them with {dtype = \"int64\"}",
                          dt_dtype_name(ids->dtype));
    }
    *typing = (dt_typing){table->dtype, table->dtype, table->dtype};
    return DT_OK;
}

static dt_status embedding_signature(const dt_call *call, dt_text *text) {
    (void)call;
    dt_text_add(text, "...,vd->...d");
    return DT_OK;
}

static dt_status embedding_typing(const dt_call *call, dt_typing *typing) {
    return taking(dt_input(call, 1), dt_input(call, 0), typing);
}

static dt_status embedding(dt_launch *work) {
    return work->device->take(&work->out, &work->inputs[1], &work->inputs[0], 0, work->pieces[1]);
}

/* ints: the dim. "abc,z->azc" */
static dt_status index_select_signature(const dt_call *call, dt_text *text) {
    int ndim = (int)dt_input(call, 0)->ndim;
    int dim;
    DT_TRY(dt_check_dim(call->attributes->ints[0], ndim, &dim));
    dt_add_factors(text, 'a', ndim);
    dt_text_add(text, ",z->");
    for (int d = 0; d < ndim; d++) {
        dt_add_factors(text, d == dim ? 'z' : (char)('a' + d), 1);
    }
    return DT_OK;
}

static dt_status index_select_typing(const dt_call *call, dt_typing *typing) {
    return taking(dt_input(call, 0), dt_input(call, 1), typing);
}

static dt_status index_select(dt_launch *work) {
    int dim;
    DT_TRY(dt_check_dim(work->call->attributes->ints[0], work->inputs[0].ndim, &dim));
    return work->device->take(&work->out, &work->inputs[0], &work->inputs[1], dim, work->pieces[0]);
}

static const dt_op rows[] = {
    {.name = "embedding",
     .domain = "ids",
     .inputs = 2,
     .self_contained = true,
     .signature = embedding_signature,
     .typing = embedding_typing,
     .kernel = embedding,
     .passes = DT_ANY_REDUCTION,
     .scales = 2,
     .exact = true},
    {.name = "index_select",
     .domain = "ids",
     .inputs = 2,
     .signature = index_select_signature,
     .typing = index_select_typing,
     .kernel = index_select,
     .passes = DT_ANY_REDUCTION,
     .scales = 1,
     .exact = true},
};

const dt_family dt_lookup_ops = {"lookup", rows, DT_COUNT(rows)};
