/* The CUDA kernels that read and add at ids, against the CPU's. */
#include "cuda_support.h"

static int64_t id_limit;

static dt_scalar any_id(dt_dtype dtype) {
    return dt_integer(random_below((int)dt_min(id_limit, dt_dtype_size(dtype) == 1 ? 128 : 32768)));
}

/* A table of shape `whole`, and the array of shape `picked` that its ids select. */
typedef struct lookup {
    shape whole, picked;
    int dim;
    bool slices;
    dt_piece piece;
    dt_array ids;
} lookup;

static void plan_lookup(lookup *made, shape whole, int dim, shape of_ids, bool slices) {
    *made = (lookup){.whole = whole, .picked = of_ids, .dim = dim, .slices = slices};
    whole_piece(&made->piece, whole);
    cut_dim(&made->piece, dim);
    id_limit = made->piece.global[dim] += whole.size[dim] == 0;
    made->ids = input(any_integer_dtype(), of_ids, any_id);
    if (slices) {
        made->picked.ndim = whole.ndim - 1 + of_ids.ndim;
        for (int d = 0; d < made->picked.ndim; d++) {
            made->picked.size[d] = d < dim                 ? whole.size[d]
                                   : d < dim + of_ids.ndim ? of_ids.size[d - dim]
                                                           : whole.size[d + 1 - of_ids.ndim];
        }
    }
}

static void any_lookup(lookup *made, bool slices) {
    for (;;) {
        shape whole = gpu_shape(1, 3000);
        int dim = random_below(whole.ndim);
        shape of_ids = slices ? gpu_shape(0, 70) : whole;
        if (!slices) {
            of_ids.size[dim] = 1 + random_below(40);
        }
        int64_t picked = dt_product(of_ids.ndim, of_ids.size) *
                         (slices ? dt_product(whole.ndim, whole.size) / whole.size[dim] : 1);
        if (picked <= 3000) {
            whole.size[dim] = random_below(15) ? whole.size[dim] : 0;
            plan_lookup(made, whole, dim, of_ids, slices);
            return;
        }
    }
}

static void check_read(const lookup *at) {
    dt_array table = input(any_dtype(), at->whole, awkward_value);
    dt_array out = new_array(table.dtype, at->picked, DENSE);
    if (at->slices) {
        ON_EACH_SIDE(take(on(&out), on(&table), on(&at->ids), at->dim, &at->piece));
    } else {
        ON_EACH_SIDE(gather(on(&out), on(&table), on(&at->ids), at->dim, &at->piece));
    }
    agree(at->slices ? "take" : "gather", &out, 0, 0);
    end_case();
}

/* Even floats must be equal, because both devices add in the order of the ids. */
static void check_add(const lookup *at, dt_dtype dtype) {
    dt_array values = input(dtype, at->picked, plain_value);
    dt_array out = new_array(random_below(2) ? dtype : dt_math_dtype(dtype), at->whole, DENSE);
    if (numel(&out) > 0 && at->slices) {
        ON_EACH_SIDE(put(on(&out), on(&values), on(&at->ids), at->dim, &at->piece));
    } else if (numel(&out) > 0) {
        ON_EACH_SIDE(scatter(on(&out), on(&values), on(&at->ids), at->dim, &at->piece));
    }
    agree(at->slices ? "put" : "scatter", &out, 0, 0);
    end_case();
}

static void test_bad_ids(void) {
    shape four = {1, {4}};
    dt_piece piece;
    whole_piece(&piece, four);
    side = ALIGNED;
    for (int i = 0; i < 8; i++) {
        dt_array table = filled_array(DT_FLOAT32, four, DENSE, plain_value);
        dt_array out = new_array(DT_FLOAT32, four, DENSE);
        dt_array ids = new_array(DT_INT64, four, DENSE);
        memcpy(ids.data, (int64_t[]){0, 3, i < 4 ? 4 : -5000000000, 1}, 4 * sizeof(int64_t));
        dt_status (*entries[])(const dt_array *, const dt_array *, const dt_array *, int,
                               const dt_piece *) = {gpu->take, gpu->gather, gpu->put, gpu->scatter};
        SUCCEEDS(entries[i % 4](on(&out), on(&table), on(&ids), 0, &piece));
        expect_fault(i < 4 ? "index 4 is out of range for a dim of size 4" : "index -5000000000 ");
        end_case();
    }
}

static void test(void) {
    lookup at;
    for (int trial = 0; trial < trials(40); trial++) {
        any_lookup(&at, trial % 2);
        check_read(&at);
        any_lookup(&at, trial % 2);
        check_add(&at, random_below(3) ? PICK(float_dtypes) : any_integer_dtype());
    }
    plan_lookup(&at, (shape){2, {50, 64}}, 0, (shape){2, {3, 30}}, true); /* an embedding */
    check_read(&at);
    plan_lookup(&at, (shape){2, {3, 4}}, 0, (shape){1, {4500}}, true); /* long runs of one id */
    check_add(&at, DT_FLOAT32);
    plan_lookup(&at, (shape){2, {3, 4}}, 0, (shape){1, {0}}, true);
    check_add(&at, DT_FLOAT32);
    test_bad_ids();
}

int main(void) {
    return run_on_gpu(test);
}
