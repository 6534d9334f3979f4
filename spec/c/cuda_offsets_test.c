/* CUDA kernels on an input whose rows are gigabytes apart, so that offsets need 64 bits. Only the
 * rows themselves are ever touched. */
#include "cuda_support.h"
#include "launches.h"

enum {
    ROWS = 3,
    COLUMNS = 24
};

static const int64_t row_stride = (INT64_C(1) << 30) + 64;
static const shape matrix = {2, {ROWS, COLUMNS}};

static dt_array near_rows; /* on the CPU */
static dt_array far_rows;  /* the same values on the GPU */

static const dt_array *rows(void) {
    return side == ON_CPU ? &near_rows : &far_rows;
}

static void check_elements(void) {
    dt_array out = new_array(DT_BFLOAT16, matrix, DENSE);
    ON_EACH_SIDE(copy(on(&out), rows()));
    agree("copy", &out, 0, 0);
    ON_EACH_SIDE(map(DT_FORMULA_neg, DT_FLOAT32, on(&out), rows()));
    agree("map", &out, 0, 0);
    dt_array wide = new_array(DT_FLOAT64, matrix, DENSE);
    ON_EACH_SIDE(copy(on(&wide), rows()));
    agree("conversion", &wide, 0, 0);
    RUN_ON_EACH_SIDE(run_normalize(device, on(&out), rows(), NULL, NULL, 0.05, true));
    agree("normalize", &out, 1e-5, 0);
}

static void check_along(int dim) {
    shape one_each = matrix;
    one_each.size[dim] = 1;
    dt_array out = new_array(DT_BFLOAT16, matrix, DENSE);
    dt_array order = new_array(DT_INT64, matrix, DENSE);
    dt_array largest = new_array(DT_BFLOAT16, one_each, DENSE);
    dt_array first = new_array(DT_INT64, one_each, DENSE);
    dt_piece piece;
    whole_piece(&piece, matrix);
    ON_EACH_SIDE(reduce(DT_MAX, 1, on(&largest), rows()));
    agree("max", &largest, 0, 0);
    ON_EACH_SIDE(locate(on(&first), rows(), on(&largest), 1U << dim, &piece));
    agree("locate", &first, 0, 0);
    ON_EACH_SIDE(sort(on(&order), rows(), dim, true));
    agree("sort", &order, 0, 0);
    ON_EACH_SIDE(gather(on(&out), rows(), on(&order), dim, &piece));
    agree("gather", &out, 0, 0);
    ON_EACH_SIDE(scan(on(&out), rows(), dim, true));
    agree("scan", &out, 1e-5, 0);
    RUN_ON_EACH_SIDE(run_softmax(device, on(&out), rows(), dim, false));
    agree("softmax", &out, 1e-5, 0);
}

static dt_array as_one_head(const dt_array *array) {
    return (dt_array){array->data, array->dtype,          4,
                      false,       {1, 1, ROWS, COLUMNS}, {0, 0, array->stride[0], 1},
                      NULL};
}

static void check_attention(void) {
    dt_array out = new_array(DT_BFLOAT16, (shape){4, {1, 1, ROWS, COLUMNS}}, DENSE);
    dt_array results[] = {out, new_array(DT_FLOAT32, (shape){4, {1, 1, ROWS, 2}}, DENSE)};
    dt_array heads[] = {as_one_head(&far_rows), as_one_head(&far_rows), as_one_head(&near_rows)};
    RUN_ON_EACH_SIDE(run_attention(device, all_on(results, 2), &heads[side], &heads[side],
                                   &heads[side], NULL, 0.2, false));
    agree("attention", &out, 1e-5, 0);
}

static void test(void) {
    far_rows = near_rows = filled_array(DT_BFLOAT16, matrix, DENSE, plain_value);
    far_rows.stride[0] = row_stride;
    if (gpu->allocate(extent(&far_rows), &far_rows.data) != DT_OK) {
        CHECK(false, "%s", dt_last_error());
        return;
    }
    for (int64_t row = 0; row < ROWS; row++) {
        SUCCEEDS(gpu->upload(address(&far_rows, row * COLUMNS), address(&near_rows, row * COLUMNS),
                             COLUMNS * sizeof(uint16_t)));
    }
    check_elements();
    check_along(0);
    check_along(1);
    check_attention();
    gpu->release(far_rows.data, extent(&far_rows));
    end_case();
}

int main(void) {
    setenv("DTLUA_EMULATED_MEMORY_MIB", "8192", 1);
    return run_on_gpu(test);
}
