/* What dt.linalg is built on: decompositions, triangular solves, and an error for a matrix that one
 * of those failed on. A rank holds whole matrices, and works on them on the host. */
#include <inttypes.h>
#include <limits.h>
#include <string.h>

#include "comm/comm.h"
#include "device/cpu/lapack.h"
#include "dispatch/steps.h"
#include "tensor/coherence.h"
#include "tensor/work.h"

/* ---- Staging ---- */

/* A column-major copy of a batch of matrices. On the CPU, both arrays are the same memory. */
typedef struct staged {
    dt_array on_device;
    void *on_host;
    size_t bytes;
} staged;

static dt_status make_room(const dt_device *device, const dt_array *like, dt_dtype dtype,
                           staged *s) {
    dt_array *array = &s->on_device;
    int last = like->ndim - 1;
    int64_t step = like->shape[last - 1] * like->shape[last];
    if (like->shape[last - 1] > INT_MAX || like->shape[last] > INT_MAX || step > INT_MAX) {
        return dt_invalid("a matrix of %s is too large for LAPACK, which counts in 32 bits",
                          dt_shape_text(2, like->shape + last - 1).chars);
    }
    *array = *like;
    array->data = NULL;
    array->dtype = dtype;
    array->stride[last - 1] = 1;
    array->stride[last] = like->shape[last - 1];
    step = step == 1 ? 1 : (step + 15) / 16 * 16; /* which aligns every matrix alike */
    for (int d = last - 2; d >= 0; d--) {
        array->stride[d] = step;
        step *= like->shape[d];
    }
    s->bytes = (size_t)(dt_max(step, 1) * dt_dtype_size(dtype));
    DT_TRY(device->allocate(s->bytes, &array->data));
    s->on_host = device->backend ? NULL : array->data;
    return s->on_host ? DT_OK : dt_cpu_device.allocate(s->bytes, &s->on_host);
}

static bool is_empty(const dt_array *array) {
    return dt_product(array->ndim, array->shape) == 0;
}

static dt_status copy_in(const dt_device *device, const dt_array *input, const staged *s) {
    if (is_empty(input)) {
        return DT_OK;
    }
    DT_TRY(device->copy(&s->on_device, input));
    return device->backend ? device->download(s->on_host, s->on_device.data, s->bytes) : DT_OK;
}

static dt_status copy_out(const dt_device *device, const dt_array *result, const staged *s) {
    if (is_empty(result)) {
        return DT_OK;
    }
    DT_TRY(device->backend ? device->upload(s->on_device.data, s->on_host, s->bytes) : DT_OK);
    return device->copy(result, &s->on_device);
}

static void release(const dt_device *device, const staged *s) {
    if (s->on_host && device->backend) {
        dt_cpu_device.release(s->on_host, s->bytes);
    }
    if (s->on_device.data) {
        device->release(s->on_device.data, s->bytes);
    }
}

/* The host's copy, with the batch dims of the results. */
static dt_array host_array(const staged *s, const dt_array *result) {
    dt_array array = s->on_device;
    int64_t shape[DT_MAX_DIMS];
    memcpy(shape, result->shape, sizeof shape);
    memcpy(shape + result->ndim - 2, array.shape + array.ndim - 2, 2 * sizeof *shape);
    dt_array_broadcast(&array, result->ndim, shape);
    array.data = s->on_host;
    return array;
}

/* Gives `routine` the results and then the first inputs, as device/cpu/lapack.h wants them. */
static dt_status run_on_host(const dt_launch *launch, int input_count,
                             dt_status (*routine)(const dt_call *call, const dt_array *arrays)) {
    const dt_device *device = launch->device;
    int result_count = launch->call->op->result_count;
    int count = result_count + input_count;
    staged copies[DT_MAX_RESULTS + 1] = {0};
    dt_array arrays[DT_MAX_RESULTS + 1] = {0};
    dt_status status = DT_OK;
    for (int i = 0; status == DT_OK && i < count; i++) {
        const dt_array *given =
            i < result_count ? &launch->results[i] : dt_launch_input(launch, i - result_count);
        status = given ? make_room(device, given, launch->math, &copies[i]) : DT_OK;
        if (status == DT_OK && copies[i].on_host) {
            memset(copies[i].on_host, 0, i < result_count ? copies[i].bytes : 0);
            arrays[i] = host_array(&copies[i], launch->results);
            status = i < result_count ? DT_OK : copy_in(device, given, &copies[i]);
        }
    }
    status = status == DT_OK ? routine(launch->call, arrays) : status;
    for (int i = 0; i < count; i++) {
        if (status == DT_OK && i < result_count) {
            status = copy_out(device, &launch->results[i], &copies[i]);
        }
        release(device, &copies[i]);
    }
    return status;
}

/* ---- Decompositions ---- */

/* The dims of left, values and right, where K is the smaller of M and N. */
static const char *const result_dims[] = {
    [DT_ROUTINE_LU] = "MN K1 11",         [DT_ROUTINE_CHOLESKY] = "MN 11 11",
    [DT_ROUTINE_QR] = "MK K1 KN",         [DT_ROUTINE_COMPLETE_QR] = "MM K1 MN",
    [DT_ROUTINE_EIGH] = "MN K1 11",       [DT_ROUTINE_EIGH_VALUES] = "11 K1 11",
    [DT_ROUTINE_SVD] = "MK K1 KN",        [DT_ROUTINE_COMPLETE_SVD] = "MM K1 NN",
    [DT_ROUTINE_SVD_VALUES] = "11 K1 11", [DT_ROUTINE_EXP] = "MN 11 11"};

static dt_status decompose_signature(const dt_call *call, dt_text *text) {
    const dt_spec *a = dt_input(call, 0);
    dt_routine routine = (dt_routine)dt_integer_of(call, "routine");
    bool is_square = routine == DT_ROUTINE_CHOLESKY || routine == DT_ROUTINE_EIGH ||
                     routine == DT_ROUTINE_EIGH_VALUES || routine == DT_ROUTINE_EXP;
    bool is_wide = a->ndim >= 2 && a->shape[a->ndim - 2] < a->shape[a->ndim - 1];
    if (routine == DT_ROUTINE_EXP && a->dtype != DT_FLOAT64) {
        return dt_invalid("needs float64, not %s", dt_dtype_name(a->dtype));
    }
    dt_text_add(text, is_square ? "...NN->..." : "...MN->...");
    for (const char *at = result_dims[routine]; *at; at++) {
        int letter = *at != 'K' && *at != 'M' ? *at
                     : is_square              ? 'N'
                     : *at == 'M' || is_wide  ? 'M'
                                              : 'N';
        dt_text_add(text, letter == ' ' ? ",..." : "%c", letter);
    }
    dt_text_add(text, ",...11");
    return DT_OK;
}

static dt_status decompose_on_host(const dt_call *call, const dt_array *arrays) {
    return dt_lapack_decompose((dt_routine)dt_integer_of(call, "routine"),
                               dt_integer_of(call, "upper"), arrays);
}

static dt_status decompose(dt_launch *launch) {
    return run_on_host(launch, 1, decompose_on_host);
}

/* Roughly, since some routines iterate: a multiple of m * n * k. */
static double decompose_flops(const dt_launch *launch) {
    static const double factors[] = {[DT_ROUTINE_LU] = 0.7,         [DT_ROUTINE_CHOLESKY] = 0.3,
                                     [DT_ROUTINE_QR] = 3,           [DT_ROUTINE_COMPLETE_QR] = 3,
                                     [DT_ROUTINE_EIGH] = 4,         [DT_ROUTINE_EIGH_VALUES] = 1.3,
                                     [DT_ROUTINE_SVD] = 10,         [DT_ROUTINE_COMPLETE_SVD] = 10,
                                     [DT_ROUTINE_SVD_VALUES] = 2.7, [DT_ROUTINE_EXP] = 40};
    const dt_array *a = launch->inputs;
    return factors[dt_integer_of(launch->call, "routine")] * (double)dt_product(a->ndim, a->shape) *
           (double)dt_min(a->shape[a->ndim - 2], a->shape[a->ndim - 1]);
}

/* ---- Triangular solves ---- */

static dt_status substitute_on_host(const dt_call *call, const dt_array *arrays) {
    dt_substitution how = {dt_integer_of(call, "upper"), dt_integer_of(call, "unit"),
                           dt_integer_of(call, "undo")};
    return dt_lapack_substitute(how, arrays);
}

static dt_status substitute(dt_launch *launch) {
    return run_on_host(launch, 3, substitute_on_host);
}

static double substitute_flops(const dt_launch *launch) {
    const dt_array *x = launch->results;
    return (double)dt_product(x->ndim, x->shape) * (double)x->shape[x->ndim - 2];
}

/* ---- Failures ---- */

static const char *const faults[] = {
    "is singular; for a least-squares answer, use dt.linalg.lstsq or dt.linalg.pinv",
    "is not positive definite, or is not finite; if rounding is the cause, add a small multiple of "
    "the identity",
    "has a NaN or an infinity, or LAPACK did not converge on it",
    "has a pivot that names no row; give the pivots of dt.linalg.lu_factor, which count from 1"};

/* The row-major index in the whole tensor of an element of a piece. */
static int64_t global_index(const dt_piece *piece, int64_t local) {
    int64_t index = 0;
    int64_t step = 1;
    for (int d = piece->ndim - 1; d >= 0; d--) {
        const dt_range *range = piece->ranges[d];
        int64_t place = local % piece->shape[d];
        for (; place >= range->hi - range->lo; range++) {
            place -= range->hi - range->lo;
        }
        index += (range->lo + place) * step;
        step *= piece->global[d];
        local /= piece->shape[d];
    }
    return index;
}

/* Lowers *first to the index of the first true element of this rank's piece, which is dense. */
static dt_status search_piece(const dt_tensor *failed, int64_t *first) {
    const dt_piece *piece = dt_tensor_piece(failed);
    size_t count = (size_t)piece->numel;
    if (count == 0) {
        return DT_OK;
    }
    char *flags = malloc(count);
    if (!flags) {
        return dt_no_memory();
    }
    dt_array array;
    dt_tensor_array(failed, &array);
    dt_status status = failed->storage->device->download(flags, array.data, count);
    const char *found = status == DT_OK ? memchr(flags, 1, count) : NULL;
    *first = found ? global_index(piece, found - flags) : *first;
    free(flags);
    return status;
}

/* Lowers *first to the least of all ranks. */
static dt_status search_mesh(const dt_mesh *mesh, int64_t *first) {
    int64_t *all = malloc((size_t)mesh->size * sizeof *all);
    if (!all) {
        return dt_no_memory();
    }
    dt_context.effects++;
    dt_status status = dt_comm_all_gather(mesh, "checking matrices", first, sizeof *first, all);
    for (int i = 0; status == DT_OK && i < mesh->size; i++) {
        *first = dt_min(*first, all[i]);
    }
    free(all);
    return status;
}

static dt_status report_failure(const dt_work *work) {
    const dt_spec *spec = work->tensors[0]->spec;
    const char *fault = faults[*(const int64_t *)work->details];
    int64_t first = INT64_MAX;
    DT_TRY(search_piece(work->tensors[0], &first));
    if (spec->mesh && spec->mesh->home >= 0 && dt_spec_varies(spec)) {
        DT_TRY(search_mesh(spec->mesh, &first));
    }
    if (first == INT64_MAX) {
        return DT_OK;
    }
    int64_t place[DT_MAX_DIMS];
    for (int64_t d = spec->ndim - 1; d >= 0; d--) {
        place[d] = first % spec->shape[d];
        first /= spec->shape[d];
    }
    return spec->ndim == 0 ? dt_invalid("the matrix %s", fault)
                           : dt_invalid("matrix %s of the batch %s",
                                        dt_shape_text((int)spec->ndim, place).chars, fault);
}

/* It is work, so that a replay repeats it. */
static dt_status check_matrices(const dt_call *call, dt_tensor **result) {
    dt_chain c = {0};
    int64_t fault = dt_integer_of(call, "fault");
    dt_operand failed = DT_DO(&c, "ne", call->arguments[0], dt_whole(0));
    if (c.status == DT_OK) {
        c.status = dt_perform(&(dt_work){DT_WORK_CHECK,
                                         "check matrices",
                                         report_failure,
                                         {failed.tensor},
                                         .reads = 1,
                                         .details = &fault,
                                         .detail_bytes = sizeof fault});
    }
    return dt_chain_end(&c, failed, result);
}

static dt_op rows[] = {
    {.name = "decompose",
     .parameters = DT_PARAMETERS(
         DT_TENSOR("a"),
         DT_CHOICE("routine", .choices = "lu|cholesky|qr|complete_qr|eigh|eigh_values|svd|"
                                         "complete_svd|svd_values|exp"),
         DT_BOOLEAN("upper", .optional = true)),
     .results = {{.name = "left"}, {.name = "values"}, {.name = "right"}, {.name = "info"}},
     .write_signature = decompose_signature,
     .typing = dt_float_typing,
     .flops = decompose_flops,
     .kernel = decompose,
     .on_host = true},
    {.name = "substitute",
     .parameters =
         DT_PARAMETERS(DT_TENSOR("b"), DT_TENSOR("triangle", .optional = true),
                       DT_TENSOR("pivots", .optional = true), DT_BOOLEAN("upper", .optional = true),
                       DT_BOOLEAN("unit", .optional = true), DT_BOOLEAN("undo", .optional = true)),
     .signature = "...Nk,...NN,...P1->...Nk",
     .typing = dt_float_typing,
     .flops = substitute_flops,
     .kernel = substitute,
     .on_host = true},
    {.name = "check_matrices",
     .parameters = DT_PARAMETERS(
         DT_TENSOR("info"), DT_CHOICE("fault", .choices = "singular|indefinite|diverged|pivots")),
     .compose = check_matrices},
};

DT_OPS("linalg", rows)
